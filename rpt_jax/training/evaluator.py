"""A run's evaluations, and which of them can be paired."""

import dataclasses
import functools
import logging
from dataclasses import dataclass
from typing import Any

from rpt_jax import files
from rpt_jax.config.options import OPTIONS, Config
from rpt_jax.distributed.sharding import PyTree
from rpt_jax.evaluation.accuracy import add_heldout_losses, evaluate_task
from rpt_jax.evaluation.summaries import add_paired_gains
from rpt_jax.model.transformer import Transformer
from rpt_jax.rollout.engine import RolloutEngine
from rpt_jax.storage.compute_log import ComputeLog
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.storage.stored_config import RunInputs
from rpt_jax.task.interface import BaseTask
from rpt_jax.tracker import ComputeTracker, track_stage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluator:
    config: Config
    model: Transformer
    task: BaseTask
    engine: RolloutEngine
    inputs: RunInputs
    directory: RunDirectory
    compute_log: ComputeLog

    def find_evaluation(self, step: int) -> dict[str, Any] | None:
        """Returns the stored evaluation of `step` that has this `config_hash`, if there is one."""
        return self.directory.find_evaluation(step, self.config_hash) if self.config.eval.positions else None

    def evaluate_step(self, params: PyTree, step: int) -> dict[str, Any]:
        config = self.config
        logger.info(f"Evaluating step {step}")
        with ComputeTracker() as tracker, track_stage("evaluation"):
            result = evaluate_task(self.model, params, self.task, self.engine, config.eval.samples)
            add_heldout_losses(result, self.model, params, self.task, config.proxy.window)
        self.compute_log.record_work(f"evaluation {self.config_hash}", step, tracker)
        if step and (initial := self.find_evaluation(0)):
            result = add_paired_gains(initial, result)
        name = config.model.name + " with random weights" * (config.model.init == "random")
        description = f"step {step} of a run from {name}" if step or config.train.format_steps else name
        return {"step": step, "settings": self.config_hash, "weights": description} | result

    @functools.cached_property
    def config_hash(self) -> str:
        """Equal for evaluations that can be paired by position.

        Stored evaluations are found by it, so an option that most of them lack enters it only where it is used.
        """
        config, rollout = self.config, self.config.evaluation_rollout
        task_options = dataclasses.asdict(config.task) | {"template": self.inputs.template_name}
        del task_options["selection"], task_options["reward_kwargs"]
        for name in ("template", "grading_seconds"):
            if task_options[name] == OPTIONS[f"task.{name}"].default:
                del task_options[name]
        sampling = [config.seed, rollout.temperature, rollout.max_tokens, task_options]
        sampling += [config.eval.samples] * (config.eval.samples > 1)
        sampling += [rollout.force_answer] * (rollout.force_answer != "never")
        sampling += ["direct too"] * (self.task.get_prediction_length(self.engine.sampling_params) > 1)
        sampling += ["argmax answer"] * (not self.task.samples_answer)  # Version 0.1.0 sampled it.
        sampling += [self.task.eval_set_id] * bool(self.task.eval_set_id)
        model = [self.inputs.fingerprints["model.name"], config.model.dtype, config.train.format_steps]
        return files.compute_fingerprint([self.task.get_eval_identity(), sampling, model])
