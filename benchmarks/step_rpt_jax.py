"""Times rpt_jax's training step on a workload."""

import itertools
import sys
import time
from dataclasses import replace

import numpy as np
import workload

import rpt_jax
from rpt_jax.assembly.experiment import initialize_config
from rpt_jax.assembly.inputs import open_policy
from rpt_jax.batch import Grade, Problem, Prompt, SamplingParams
from rpt_jax.rollout.engine import RolloutEngine
from rpt_jax.rollout.staleness import StalenessSchedule
from rpt_jax.task.interface import BaseTask
from rpt_jax.training import programs
from rpt_jax.training.precompiler import Precompiler
from rpt_jax.training.trainer import Trainer


class FixedRewardTask(BaseTask):
    """Cycles through the rows of a workload. A problem's `target` is its row's `mixed`."""

    def __init__(self, rows, prompts_per_step):
        self._problems = [
            Problem(Prompt(np.array(row["ids"], np.int32), max_new_tokens=tuple(row.get("lengths", ()))), row["mixed"])
            for row in rows
        ]
        self._prompts_per_step = prompts_per_step
        self._is_odd = itertools.cycle([False, True])

    def sample_problems(self, step, retry_index=0, state=None):
        indices = range((step - 1) * self._prompts_per_step, step * self._prompts_per_step)
        return [self._problems[index % len(self._problems)] for index in indices]

    def grade_rollout(self, problem, rollout):
        return Grade(b"", reward=float(next(self._is_odd) and problem.target))

    def get_thought_ids(self, rollout):
        return rollout.response_ids

    def get_eval_problems(self):
        return []

    def get_eval_identity(self):
        return None

    def describe_problem(self, problem, prediction):
        return {"context": "", "truth": "", "target_ids": []}


def make_config(model_name, **overrides):
    """Returns the workload's `Config`, and initializes the process."""
    options = rpt_jax.default_config()
    options.model.name = model_name
    options.rollout.update(group_size=workload.GROUP_SIZE, temperature=workload.TEMPERATURE)
    options.optim.update(learning_rate=workload.LEARNING_RATE, clip_norm=0.0)
    options.update(overrides)
    return initialize_config(options)


def make_trainer(config, model, free_bytes, rows, prompts_per_step, stop_ids=()):
    config = replace(config, train=replace(config.train, positions_per_step=prompts_per_step))
    max_prompt_tokens = max(len(row["ids"]) for row in rows)
    sampling_params = SamplingParams(max_prompt_tokens, config.rollout.max_tokens, frozenset(stop_ids))
    engine = RolloutEngine(model, sampling_params, config.rollout, config.seed, free_bytes)
    return Trainer(config, model, FixedRewardTask(rows, prompts_per_step), engine)


def report_step(metrics, **extra_metrics):
    workload.report_metrics(
        sample=metrics["sample_seconds"],
        update=metrics["update_seconds"],
        tokens=metrics["response_tokens"],
        mfu=metrics["mfu"],
        decode_steps=metrics["decode_step_count"],
        **extra_metrics,
    )


def main():
    sys.modules["torch"] = None  # As in a default install. `transformers` would import it, and add 0.5 GiB.
    parser = workload.build_step_parser(__doc__)
    parser.add_argument("--max-staleness", type=int, default=0)
    arguments = parser.parse_args()
    options = {"rollout": {"max_tokens": arguments.cap}, "train": {"max_staleness": arguments.max_staleness}}
    config = make_config(arguments.model, **options)
    policy = open_policy(config, None)
    tokenizer = policy.files.tokenizer
    rows = arguments.workload
    for row in rows:
        row["ids"] = tokenizer.encode_template(tokenizer.render_chat(row["prompt"][0]["content"]), is_prompt_start=True)
    stop_ids = () if "lengths" in rows[0] else tokenizer.stop_ids
    trainer = make_trainer(config, policy.model, policy.free_bytes, rows, arguments.prompts, stop_ids)
    config, engine, start_time = trainer.config, trainer.engine, time.perf_counter()
    with Precompiler(policy.model) as precompiler:  # As `train` uses it.
        precompiler.submit_programs(programs.list_update_programs(config, policy.model, engine.sampling_params))
        max_group_count = StalenessSchedule.from_config(config).max_group_count
        precompiler.submit_programs(programs.list_sampling_programs(engine, max_group_count, workload.GROUP_SIZE))
        state, run_step = policy.initialize_state(), precompiler.wrap_step_fn(trainer.run_step)
        for step in range(1, arguments.steps + 1):
            state, result = run_step(state, step)
            report_step(result.metrics, elapsed=time.perf_counter() - start_time)


if __name__ == "__main__":
    main()
