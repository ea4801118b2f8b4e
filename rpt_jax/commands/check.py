"""The `check` command: verifies the kernels on these devices and times a step. It writes no run."""

import itertools
import logging
from dataclasses import replace

from ml_collections import ConfigDict

from rpt_jax.algorithms.state import cast_for_compute
from rpt_jax.assembly.corpus import CorpusExperiment
from rpt_jax.assembly.experiment import initialize_config
from rpt_jax.config.options import flatten_config
from rpt_jax.config.validation import freeze_config, reset_ignored_options
from rpt_jax.distributed import failures
from rpt_jax.hooks import Hook
from rpt_jax.model.checking import check_kernel_errors, compare_kernels
from rpt_jax.reporting import console, tables
from rpt_jax.rollout.cache_parity import measure_cache_error
from rpt_jax.rollout.staleness import StalenessSchedule
from rpt_jax.task.rewards import RewardHook
from rpt_jax.training.divergence import check_logprob_gap
from rpt_jax.training.trainer import StepResult

logger = logging.getLogger(__name__)

_MAX_DOCUMENTS = 1000


@failures.translate_errors()
def check(config: ConfigDict) -> dict[str, dict[str, float]]:
    """Returns each kernel's relative error under "errors", and the timed step's metrics under "step"."""
    experiment = open_timing_experiment(config)
    errors = check_kernels(experiment, max(config.eval.positions, 1))
    logger.info("\nRunning a step twice, on unscored positions and with reward variance in every group")
    first, second = run_step_twice(experiment)
    console.log_table(tables.build_speed_table({"with compiles": first.metrics, "again": second.metrics}))
    return {"errors": errors, "step": second.metrics}


def open_timing_experiment(options: ConfigDict) -> CorpusExperiment:
    """Returns an experiment that scores no entropies, and whose step changes no parameter."""
    config = initialize_config(options)
    overrides = {
        "task.selection": "random",
        "task.reward": "prefix" if config.task.samples_answer else config.task.reward,
        "data.max_documents": min(config.data.max_documents or _MAX_DOCUMENTS, _MAX_DOCUMENTS),
        "data.heldout_documents": 0,
        "eval.positions": 0,
        "eval.path": "",
        "optim.learning_rate": 0.0,  # The second step then has the first one's shapes, and compiles nothing.
    }
    return CorpusExperiment(freeze_config(reset_ignored_options(flatten_config(config) | overrides)))


def check_kernels(experiment: CorpusExperiment, eval_position_count: int) -> dict[str, float]:
    """Returns the relative errors on small inputs and in the run's largest KV cache. Raises if one is too large."""
    config, policy = experiment.config, experiment.policy
    errors = compare_kernels(policy.model, config.rollout.group_size)
    sampler, eval_sampler = (
        policy.build_engine(experiment.task.sampling_params, rollout_config).sampler
        for rollout_config in (config.rollout, config.evaluation_rollout)
    )
    page_count = max(
        sampler.get_capacity(StalenessSchedule.from_config(config).max_group_count, config.rollout.group_size).pages,
        eval_sampler.get_capacity(eval_position_count, config.eval.samples).pages,
    )
    model = sampler.placement.model
    logger.info(f"In a KV cache of {page_count * model.block_sizes.page_size:,} tokens")
    cache_errors = {"last KV pages": measure_cache_error(model, page_count)}
    check_kernel_errors(model, cache_errors)
    return errors | cache_errors


def run_step_twice(experiment: CorpusExperiment) -> tuple[StepResult, StepResult]:
    """The first result includes compilation."""
    config, policy = experiment.config, experiment.policy
    reference_params = config.grpo.kl_coefficient and cast_for_compute(policy.model, policy.load_initial_params())
    # An untrained model may have no reward variance, which would leave the update untimed.
    rewards = itertools.cycle([0.0, 1.0])
    task = replace(experiment.task, reward_hook=RewardHook(Hook("check", lambda *_: next(rewards)), {}))
    trainer = replace(experiment.build_trainer(reference_params), task=task)
    state, first = trainer.run_step(policy.initialize_state(), 1)
    _, second = trainer.run_step(state, 1)
    check_logprob_gap(config, policy.model, second.metrics)
    return first, second
