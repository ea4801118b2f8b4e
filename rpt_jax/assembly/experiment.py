"""What every kind of run assembles: the policy, the identity of its inputs, its state, trainer and evaluator."""

import abc
import functools
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ml_collections import ConfigDict

from rpt_jax.algorithms.advantages import load_advantage_fn
from rpt_jax.algorithms.state import TrainState, update_average
from rpt_jax.assembly.inputs import SNAPSHOT_DIRECTORY
from rpt_jax.assembly.policy import Policy
from rpt_jax.batch import SamplingParams
from rpt_jax.config.options import HOOK_KEYS, Config, flatten_config, is_hook
from rpt_jax.config.unused_options import find_unused_options
from rpt_jax.config.validation import freeze_config
from rpt_jax.corpus.split import Split
from rpt_jax.distributed import hardware, hosts, runtime
from rpt_jax.distributed.sharding import PyTree
from rpt_jax.errors import UserError
from rpt_jax.hooks import compute_hook_digest
from rpt_jax.rollout.engine import RolloutEngine
from rpt_jax.rollout.staleness import StalenessSchedule
from rpt_jax.storage.checkpoints import Checkpoints
from rpt_jax.storage.compute_log import ComputeLog
from rpt_jax.storage.run_directory import RunDirectory
from rpt_jax.storage.stored_config import RunInputs
from rpt_jax.task.interface import BaseTask
from rpt_jax.task.length_limits import fit_lengths
from rpt_jax.task.prompting import Prompting
from rpt_jax.tracker import ComputeTracker
from rpt_jax.training import programs
from rpt_jax.training.evaluator import Evaluator
from rpt_jax.training.trainer import StepFn, Trainer

logger = logging.getLogger(__name__)

ALL_KEYS = ("",)
SPLIT_KEYS = ("seed", "data.", "proxy.", "train.demonstrations_path")  # They decide what a checkpoint trained on.


def initialize_config(options: ConfigDict) -> Config:
    """Validates `options` and initializes the process. Every command that uses a device begins here."""
    config = freeze_config(options.to_dict())
    runtime.initialize_runtime(config.cluster)
    for message in find_unused_options(config):
        logger.warning(message)
    return resolve_dtype_option(config)


def resolve_dtype_option(config: Config) -> Config:
    dtype = hardware.resolve_dtype(config.model.dtype, hardware.get_local_device())
    return replace(config, model=replace(config.model, dtype=dtype))


class Experiment(abc.ABC):
    """Constructing one reads and validates the inputs. The slow work waits until `task` is first used.

    With a `run`, the model, split and index are the run's, and the options that start with `checked_keys` must match.
    """

    # A subclass's constructor sets these.
    policy: Policy
    inputs: RunInputs
    config: Config  # `requested_config`, with its lengths fitted to the model.
    sampling_params: SamplingParams  # Known before `task` is.
    split: Split | None = None

    def __init__(self, config: Config, run: RunDirectory | None, checked_keys: tuple[str, ...]) -> None:
        self.requested_config = config
        self.scoring_tracker = ComputeTracker()
        self._run = run
        self._checked_keys = checked_keys
        self._advantage_fn = load_advantage_fn(config)

    @property
    @abc.abstractmethod
    def task(self) -> BaseTask: ...

    @property
    def eval_task(self) -> BaseTask:
        return self.task.for_evaluation()

    @functools.cached_property
    def prompting(self) -> Prompting | None:
        return Prompting.from_config(self.config)

    @property
    def provenance(self) -> dict[str, Any]:
        """What an export records about the documents that it was trained on."""
        return self.split.to_provenance() if self.split else self.policy.files.provenance

    def check_engines_fit(self) -> list[SamplingParams]:
        """Raises if the training or evaluation engine does not fit the devices. Returns the sampling params of each."""
        rollout_configs = self.config.rollout, self.config.evaluation_rollout
        return [self.policy.build_engine(self.sampling_params, config).sampling_params for config in rollout_configs]

    def build_trainer(self, reference_params: PyTree = None) -> Trainer:
        return Trainer(self.config, self.policy.model, self.task, self._engine, self._advantage_fn, reference_params)

    def build_step_fn(self, reference_params: PyTree) -> StepFn:
        return self.build_trainer(reference_params).run_step

    def build_evaluator(self, directory: RunDirectory, compute_log: ComputeLog) -> Evaluator:
        task = self.eval_task
        engine = self.policy.build_engine(task.sampling_params, self.config.evaluation_rollout)
        return Evaluator(self.config, self.policy.model, task, engine, self.inputs, directory, compute_log)

    def list_step_programs(self, evaluator: Evaluator) -> Iterator[programs.TraceFn]:
        """Yields the programs of sampling, rewards and evaluation, whose shapes depend on the task."""
        config, task = self.config, self.task
        train, group_size = config.train, config.rollout.group_size
        sequence_counts = [train.positions_per_step * bool(config.log.direct_every)]
        if train.method != "ntp":
            max_group_count = StalenessSchedule.from_config(config).max_group_count
            yield from programs.list_sampling_programs(self._engine, max_group_count, group_size)
            sequence_counts.append(max_group_count * group_size * task.rewards_need_model)
        if config.eval.positions:
            problem_count = len(evaluator.task.get_eval_problems())
            yield from programs.list_sampling_programs(evaluator.engine, problem_count, config.eval.samples)
            sequence_counts.append(problem_count * (config.eval.samples + 2))  # With both modes without a thought.
        if task.has_direct_mode or task.rewards_need_model:
            params = evaluator.engine.sampling_params
            answer_token_count = task.get_prediction_length(params)
            yield from programs.list_inference_programs(
                self.policy.model, params, max(sequence_counts), answer_token_count
            )

    def start_run(self, directory: RunDirectory, compute_log: ComputeLog) -> TrainState:
        """Stores a new run's inputs in `directory`, and returns its state at step 0."""
        directory.check_unused()
        _ = self.eval_task  # It may score `eval.path`, which must fail before the warm-up does its work.
        self._store_inputs(directory, is_new=True)
        compute_log.record_work("scoring", 0, self.scoring_tracker)
        with ComputeTracker() as tracker:
            state = self._initialize_state()
        compute_log.record_work("format warm-up", 0, tracker)
        decay = self.config.rlp.ema_decay
        return update_average(self.policy.model, state, decay) if decay else state

    def resume_run(self, directory: RunDirectory, checkpoints: Checkpoints) -> TrainState:
        """Returns the state of the latest checkpoint, and deletes what `directory` logged after it."""
        step, last_step = checkpoints.steps[-1], self.config.train.steps
        if directory is not self._run:  # The constructor checked only `run`.
            directory.config.check_same_run(self.requested_config, self.inputs.fingerprints)
        if step > last_step:
            raise UserError(f"train.steps={last_step}, but {directory.path} is at step {step} already. Raise it.")
        logger.info(f"Resuming {directory.path} from step {step}")
        state = self.policy.restore_state(checkpoints, step, self.task.initialize_state())
        self._store_inputs(directory, is_new=False)
        directory.rewind(step)
        return state

    @functools.cached_property
    def _engine(self) -> RolloutEngine:
        return self.policy.build_engine(self.task.sampling_params, self.config.rollout)

    def _check_inputs(self, inputs: RunInputs) -> RunInputs:
        """Returns `inputs` with the digests of the hooks. Raises if they differ between hosts or from the run's."""
        config = self.requested_config
        options = {key: value for key, value in flatten_config(config).items() if not key.startswith("cluster.")}
        digests = {key: compute_hook_digest(options[key]) for key in HOOK_KEYS if is_hook(options[key])}
        inputs = replace(inputs, fingerprints=inputs.fingerprints | digests)
        hosts.check_agreement(options | inputs.fingerprints)
        if self._run and self._checked_keys:
            self._run.config.check_same_run(config, inputs.fingerprints, self._checked_keys)
        return inputs

    def _fit_plain_responses(self) -> SamplingParams:
        """Sets `config` for a task whose prompts are not built from a template, and returns its sampling params."""
        stop_ids = frozenset(self.policy.files.tokenizer.stop_ids)

        def build_params(config: Config) -> SamplingParams:
            return SamplingParams(config.task.max_context, config.rollout.max_tokens, stop_ids)

        max_positions = self.policy.model.architecture.max_positions
        self.config = fit_lengths(self.requested_config, build_params(self.requested_config), max_positions)
        self.sampling_params = build_params(self.config)
        return self.sampling_params

    def _initialize_state(self) -> TrainState:
        return self.policy.initialize_state()._replace(task_state=self.task.initialize_state())

    def _store_inputs(self, directory: RunDirectory, is_new: bool) -> None:
        config = self.config
        directory.config.write(
            self.requested_config, replace(self.inputs, prompting=vars(self.prompting) if self.prompting else {})
        )
        if self.split:
            directory.write_result("split", self.split.to_json())
        # The checkpoints hold neither LoRA's base nor a KL reference that equals the initial model.
        needs_weights = config.model.lora_rank or (config.grpo.kl_coefficient and not config.train.format_steps)
        self.policy.files.save_snapshot(directory.path / SNAPSHOT_DIRECTORY, bool(needs_weights))
