"""The `train` and `score` commands."""

import logging
import os
from typing import Any

from ml_collections import ConfigDict

from rpt_jax import files
from rpt_jax.assembly.corpus import CorpusExperiment
from rpt_jax.assembly.experiment import Experiment, initialize_config
from rpt_jax.assembly.factory import open_experiment
from rpt_jax.assembly.inputs import find_run
from rpt_jax.commands.report import report
from rpt_jax.config.options import SweepConfig
from rpt_jax.config.validation import check_learning_rate_schedule
from rpt_jax.distributed import failures, hosts
from rpt_jax.errors import UserError
from rpt_jax.evaluation.summaries import recompute_intervals
from rpt_jax.index.index import Index
from rpt_jax.reporting import console, tables
from rpt_jax.reporting.dashboards import Dashboards, check_dashboards
from rpt_jax.storage.checkpoints import Checkpoints
from rpt_jax.storage.compute_log import ComputeLog
from rpt_jax.storage.lock import lock_directory
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.task.interface import Task
from rpt_jax.training.callbacks import Callback, MetricsCallback, OnStep, RunLogger
from rpt_jax.training.divergence import DivergenceGuard
from rpt_jax.training.loop import TrainingLoop
from rpt_jax.training.precompiler import Precompiler
from rpt_jax.training.programs import list_update_programs

logger = logging.getLogger(__name__)


@failures.translate_errors()
def score(config: ConfigDict) -> Index:
    """Builds the entropy index, or finds it in the cache, and prints a summary."""
    experiment = CorpusExperiment(initialize_config(config))
    task = experiment.build_task(experiment.score_corpus())
    console.log_scores(task)
    return task.index


@failures.translate_errors()
def train(
    config: ConfigDict, workdir: str | os.PathLike[str], on_step: OnStep | None = None, *, task: Task | None = None
) -> list[dict[str, Any]]:
    """Scores, trains, evaluates, exports and reports, resuming if `workdir` has a checkpoint. Returns all metrics.

    `on_step` is called with each step's metrics, on every host. `task` replaces the corpus and its reward.
    """
    frozen_config = initialize_config(config)
    directory = RunDirectory(files.as_path(workdir))
    if frozen_config.sweep != SweepConfig():
        raise UserError("The config lists a sweep. Run it with the sweep command, or empty the sweep options.")
    check_learning_rate_schedule(frozen_config)
    experiment = open_experiment(frozen_config, find_run(directory), task=task)
    return run_experiment(experiment, directory, *([MetricsCallback(on_step)] if on_step else []))


def run_experiment(experiment: Experiment, directory: RunDirectory, *user_callbacks: Callback) -> list[dict[str, Any]]:
    config, policy = experiment.config, experiment.policy
    compute_log = ComputeLog(directory)
    check_dashboards(config)
    experiment.check_engines_fit()
    with (
        lock_directory(directory.path),
        Checkpoints(directory.checkpoints, config.checkpoint.keep, True) as checkpoints,
        Precompiler(policy.model) as precompiler,
    ):
        is_new_run = not checkpoints.steps
        has_later_steps = config.train.steps > max(checkpoints.steps, default=0) + 1
        if has_later_steps:
            precompiler.submit_programs(list_update_programs(config, policy.model, experiment.sampling_params))
        state = (
            experiment.start_run(directory, compute_log)
            if is_new_run
            else experiment.resume_run(directory, checkpoints)
        )
        run_step = experiment.build_step_fn(policy.load_reference_params(state, directory, is_new_run))
        evaluator = experiment.build_evaluator(directory, compute_log)
        if has_later_steps:
            precompiler.submit_programs(experiment.list_step_programs(evaluator))
            run_step = precompiler.wrap_step_fn(run_step)
        guard = DivergenceGuard(config, policy.model, checkpoints)
        with Dashboards(directory, config) as dashboards:
            run_logger = RunLogger(directory, compute_log, experiment.task, config.log.rollouts)
            callbacks = [run_logger, dashboards, console.Progress(config, experiment.task), *user_callbacks]
            loop = TrainingLoop(config, run_step, evaluator, directory, checkpoints, guard, callbacks)
            state = loop.run(state, max(checkpoints.steps, default=0))
        params = state.params
        del state, loop, run_step  # The export may need the memory of the optimizer and of the frozen parameters.
        description = config.train.steps, config.train.method, experiment.provenance, experiment.prompting
        policy.files.export(directory.export, policy.model, params, config.export.dtype, *description)

    if evaluations := list(filter(None, map(evaluator.find_evaluation, sorted({0, config.train.steps})))):
        for table in tables.build_evaluation_tables(*recompute_intervals(evaluations)):
            console.log_table(table)
    console.log_table(tables.build_compute_table(compute_log.write_totals()))
    logger.info(f"\nExported to {directory.export}/hf and {directory.export}/orbax")
    if hosts.is_leader():
        report(directory.path)
    return directory.read_metrics()
