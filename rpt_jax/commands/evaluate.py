"""The `eval` command."""

import logging
import os
from dataclasses import replace
from typing import Any

from ml_collections import ConfigDict

from rpt_jax import files
from rpt_jax.assembly.experiment import SPLIT_KEYS, initialize_config
from rpt_jax.assembly.factory import open_experiment
from rpt_jax.assembly.inputs import find_run_to_evaluate
from rpt_jax.distributed import failures
from rpt_jax.errors import UserError
from rpt_jax.reporting import console, tables
from rpt_jax.storage.compute_log import ComputeLog
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.task.interface import Task

logger = logging.getLogger(__name__)


@failures.translate_errors()
def evaluate(
    config: ConfigDict, workdir: str | os.PathLike[str], step: int | None = None, *, task: Task | None = None
) -> dict[str, Any]:
    """Evaluates the run's checkpoint at `step`, by default the latest, or `model.name` if it has none.

    `task` is as in `train`.
    """
    frozen_config = initialize_config(config)
    directory = RunDirectory(files.as_path(workdir))
    if not frozen_config.eval.positions:
        raise UserError("eval.positions=0 leaves nothing to evaluate. Raise it.")
    if not (run := find_run_to_evaluate(config, directory, step)):
        frozen_config = replace(frozen_config, train=replace(frozen_config.train, format_steps=0))
    experiment = open_experiment(frozen_config, run, SPLIT_KEYS, task)
    compute_log = ComputeLog(directory)
    evaluator = experiment.build_evaluator(directory, compute_log)
    step, params = experiment.policy.load_params(run, step)
    compute_log.record_work(f"scoring {evaluator.config_hash}" if run else "scoring", 0, experiment.scoring_tracker)
    evaluation = evaluator.evaluate_step(params, step)
    compute_log.write_totals()
    console.log_evaluation(evaluation)
    for table in tables.build_evaluation_tables(evaluation):
        console.log_table(table)
    logger.info(f"\nWritten to {directory.log_evaluation(evaluation, rename_existing=False)}")
    del evaluation["records"]
    return evaluation
