"""The `price` command: what a run's thinking costs, beside what else that compute would buy."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from rpt_jax import files
from rpt_jax.assembly.corpus import CorpusExperiment
from rpt_jax.assembly.experiment import initialize_config
from rpt_jax.assembly.inputs import find_latest_step, open_model_files
from rpt_jax.assembly.policy import Policy
from rpt_jax.commands.report import report
from rpt_jax.commands.train import run_experiment
from rpt_jax.config.options import Config, flatten_config
from rpt_jax.config.validation import freeze_config, reset_ignored_options
from rpt_jax.distributed import failures, hosts
from rpt_jax.distributed.sharding import PyTree
from rpt_jax.errors import UserError
from rpt_jax.evaluation.predictors import Measurement, Predictors
from rpt_jax.evaluation.price import INITIAL_DIRECT_ROW, TRAINED_DIRECT_ROW, build_price_result, build_price_row
from rpt_jax.reporting import console, tables
from rpt_jax.storage.compute_log import ComputeLog, read_training_flops
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.tracker import ComputeTracker, track_stage
from rpt_jax.training.next_token_trainer import Passages

logger = logging.getLogger(__name__)

Row = dict[str, Any]
LoadParams = Callable[[], PyTree]


@failures.translate_errors()
def price(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Measures accuracy against compute for the run's latest checkpoint and its controls. Run again, it resumes."""
    frozen_config = initialize_config(config)
    directory = RunDirectory(files.as_path(workdir))
    if frozen_config.train.method != "rpt" or frozen_config.eval.positions < 2:
        raise UserError("The price command needs train.method=rpt and eval.positions of 2 or more.")
    if not (step := find_latest_step(directory)):
        raise UserError(f"{directory.path} has no trained checkpoint to price. Train first, or check --workdir.")
    directory.check_replaceable("price.json", "report.html")
    experiment = CorpusExperiment(frozen_config, directory)
    larger_models = [
        Policy(frozen_config, open_model_files(frozen_config, "price.larger_model", name, directory), is_trained=False)
        for name in filter(None, [frozen_config.price.larger_model])
    ]

    compute_log = ComputeLog(directory)
    rows = _PriceRows(experiment, directory, compute_log, step)
    all_rows = [
        *rows.measure_initial(),
        *map(rows.measure_larger, larger_models),
        rows.measure_control(),
        *rows.measure_trained(),
    ]
    result = build_price_result(step, all_rows, experiment.eval_task.describe_eval_problems())
    compute_log.write_totals()
    console.log_table(tables.build_price_table(result), directory.write_result("price", result))
    logger.info("\n" + "\n".join(result["findings"]))
    if hosts.is_leader():
        report(workdir)
    return result


class _PriceRows:
    """Measures each row once and stores it. It holds one model's parameters at a time."""

    def __init__(
        self, experiment: CorpusExperiment, directory: RunDirectory, compute_log: ComputeLog, step: int
    ) -> None:
        self._experiment = experiment
        self._config = experiment.config
        self._policy = experiment.policy
        self._directory = directory
        self._compute_log = compute_log
        self._step = step
        self._training_flops = read_training_flops(directory, step)
        self._config_hash = experiment.build_evaluator(directory, compute_log).config_hash
        self._predictors = Predictors(self._policy.model, experiment.eval_task, self._policy.build_engine)

    def measure_initial(self) -> list[Row]:
        trained = self._trained_thoughts["budgets"][-1]
        load_params = functools.cache(self._policy.load_initial_params)
        forced = self._measure_once("forced", [], load_params, self._predictors.measure_forced)
        measure_majority = functools.partial(self._predictors.measure_majority, forced=forced, policy=trained)
        majority_identity = [self._config.price.votes, trained["response_tokens"]]
        majority = self._measure_once("majority", majority_identity, load_params, measure_majority)
        majority_name = f"starting model, {majority['votes']} votes, thought of {majority['thought_budget']}"
        return [
            build_price_row(
                "direct", INITIAL_DIRECT_ROW, 0, self._measure_direct("start", [], self._policy, load_params)
            ),
            build_price_row(
                "forced", f"starting model, thought of {forced['thought_budget']}, forced answer", 0, forced
            ),
            build_price_row("majority", majority_name, 0, majority),
        ]

    def measure_larger(self, larger: Policy) -> Row:
        measurement = self._measure_direct("larger", [larger.files.fingerprint], larger, larger.load_inference_params)
        return build_price_row("direct", f"{self._config.price.larger_model}, direct", 0, measurement)

    def measure_control(self) -> Row:
        passages = Passages(self._experiment.task)
        step_count = passages.count_steps(self._policy.model.architecture, self._training_flops)
        config = make_control_config(self._experiment.requested_config, step_count)
        name = f"control_{step_count}_steps_rate_{config.optim.learning_rate:g}"
        directory = RunDirectory(self._directory.path / name)

        def train_control() -> PyTree:
            logger.info(f"Training the next-token control in {directory.path}")
            run_experiment(CorpusExperiment(config, self._directory, checked_keys=()), directory)
            return self._policy.load_params(directory)[1]

        measurement = self._measure_direct("control", [name], self._policy, train_control)
        measurement |= {"folder": name, "epochs": step_count * config.train.positions_per_step / len(passages)}
        return build_price_row(
            "next_token", "next-token training, direct", read_training_flops(directory, step_count), measurement
        )

    def measure_trained(self) -> list[Row]:
        flops, thoughts = self._training_flops, self._trained_thoughts
        return [
            build_price_row(
                "direct",
                TRAINED_DIRECT_ROW,
                flops,
                self._measure_direct("trained", [self._step], self._policy, self._load_trained_params),
            ),
            *(
                build_price_row("policy", f"trained policy, thought of {m['thought_budget']}", flops, m)
                for m in thoughts["budgets"]
            ),
            build_price_row("shuffled", "trained policy, shuffled thoughts", flops, thoughts["shuffled"]),
        ]

    @functools.cached_property
    def _trained_thoughts(self) -> dict[str, Any]:
        return self._measure_once("policy", [self._step], self._load_trained_params, self._predictors.measure_policy)

    def _load_trained_params(self) -> PyTree:
        return self._policy.load_params(self._directory, self._step)[1]

    def _measure_direct(self, name: str, identity: list[Any], policy: Policy, load_params: LoadParams) -> Measurement:
        token_count = self._config.task.answer_tokens
        measure = functools.partial(self._predictors.measure_direct, policy.model, tokenizer=policy.files.tokenizer)
        return self._measure_once(f"direct_{name}", identity + [token_count] * (token_count > 1), load_params, measure)

    def _measure_once(
        self, name: str, identity: list[Any], load_params: LoadParams, measure: Callable[[PyTree], Measurement]
    ) -> Measurement:
        key = f"price/{name}_{files.compute_fingerprint([self._config_hash, identity])[:8]}"
        if stored := hosts.broadcast_json(self._directory.read_result(key)):
            return stored
        params = load_params()
        logger.info(f"Measuring: {name.replace('_', ', ')}")
        with ComputeTracker() as tracker, track_stage("evaluation"):
            measurement = measure(params)
        self._compute_log.record_work(key, self._step, tracker)
        self._directory.write_result(key, measurement)
        return measurement


def make_control_config(config: Config, step_count: int) -> Config:
    """Returns the run's model, data and optimizer, for `step_count` steps of next-token training and nothing else."""
    overrides = {
        "train.method": "ntp",
        "task.selection": "entropy" if config.task.uses_threshold else config.task.selection,
        "train.steps": step_count,
        "train.format_steps": 0,
        "train.schedule_steps": 0,
        "optim.decay_steps": 0,
        "optim.learning_rate": config.price.control_learning_rate or config.optim.learning_rate,
        "checkpoint.keep": 1,
        "eval.positions": 0,
        "eval.path": "",
        "log.profile_step": 0,
        "log.wandb_project": "",
    }
    return freeze_config(reset_ignored_options(flatten_config(config) | overrides))
