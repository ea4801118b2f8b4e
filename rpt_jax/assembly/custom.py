"""Assembles a run on the user's own `Task`."""

import logging

from rpt_jax.assembly.experiment import Experiment
from rpt_jax.assembly.inputs import open_policy
from rpt_jax.config.options import OPTIONS, Config, flatten_config
from rpt_jax.config.validation import freeze_config, reset_ignored_options
from rpt_jax.hooks import compute_code_digest
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.storage.stored_config import CUSTOM_TASK_KEY, RunInputs
from rpt_jax.task.custom import CustomTask, get_task_hooks
from rpt_jax.task.interface import Task

logger = logging.getLogger(__name__)

# The options that describe a corpus, a protocol or a built-in reward, less those that apply to any task.
_UNUSED_PREFIXES = (
    "data.",
    "proxy.",
    "task.",
    "train.method",
    "train.format_",
    "train.curriculum",
    "train.positions_per_document",
    "rollout.force_answer",
    "eval.force_answer",
    "eval.path",
)
_USED_KEYS = ("data.split_seed", "data.heldout_documents", "task.max_context")


class CustomExperiment(Experiment):
    prompting = None  # Only the user's task knows its prompts.

    def __init__(self, config: Config, run: RunDirectory | None, checked_keys: tuple[str, ...], task: Task) -> None:
        get_task_hooks(task)
        super().__init__(config := _reset_unused_options(config), run, checked_keys)
        self.policy = open_policy(config, run)
        fingerprints = {"model.name": self.policy.files.fingerprint, CUSTOM_TASK_KEY: compute_code_digest(type(task))}
        self.inputs = self._check_inputs(RunInputs(fingerprints, self.policy.files.revisions))
        sampling_params = self._fit_plain_responses()
        self._task = CustomTask(task, self.config, self.policy.files.tokenizer, sampling_params)
        if config.eval.positions:  # An invalid problem then fails before the model is loaded.
            logger.info(
                f"Task: {type(task).__name__}, with {len(self._task.get_eval_problems()):,} problems to evaluate"
            )

    @property
    def task(self) -> CustomTask:
        return self._task


def _reset_unused_options(config: Config) -> Config:
    flat = flatten_config(config)
    defaults = {key: OPTIONS[key].default for key in flat if key.startswith(_UNUSED_PREFIXES) and key not in _USED_KEYS}
    if changed_keys := [key for key, default in defaults.items() if flat[key] != default]:
        logger.warning(f"With your own task, these options have no effect: {', '.join(changed_keys)}.")
    return freeze_config(reset_ignored_options(flat | defaults))
