#!/usr/bin/env bash
# The batch script that slurm.sh submits: slurm_job.sh GRACE_SECONDS MAX_REQUEUES srun ...
# Slurm runs a copy from its spool directory, so it cannot source common.sh.

grace_seconds=$1 max_requeues=$2 signal_time=
shift 2
# One task of an array has the array's own job ID, which would address all of them.
job_id=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job_id=${job_id:-$SLURM_JOB_ID}

# Slurm sends USR1 to this shell only, GRACE_SECONDS before the time limit. scancel signals only the tasks.
trap 'signal_time=$SECONDS; scancel --signal=TERM "$job_id"' USR1

"$@" &
srun_pid=$!
while kill -0 "$srun_pid" 2>/dev/null; do
  # A job that reaches its limit is not requeued, so stop waiting just before it.
  [[ $signal_time ]] && ((SECONDS >= signal_time + grace_seconds - 20)) && break
  sleep 0.2
done

if kill -0 "$srun_pid" 2>/dev/null; then
  echo "The tasks did not exit in time. The run resumes from its last complete checkpoint." >&2
  exit_code=143
else
  wait "$srun_pid"
  exit_code=$?
fi

if [[ $signal_time ]] && ((exit_code != 0)); then
  if ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
    scontrol requeue "$job_id"
  else
    echo "Not requeued: the job has reached its limit of $max_requeues restarts. Resubmit it to resume." >&2
  fi
fi
exit "$exit_code"
