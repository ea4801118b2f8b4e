"""Training state in Orbax checkpoints, written in the background and atomically."""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from etils import epath

from rpt_jax import files
from rpt_jax.algorithms.state import TrainState
from rpt_jax.distributed import hosts
from rpt_jax.distributed.sharding import PyTree
from rpt_jax.errors import Interrupted, UserError
from rpt_jax.storage import ownership
from rpt_jax.storage.paths import as_literal_path, list_directory

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_ITEMS = ("weights", "optimizer", "average", "task_state", "partial_rollouts")
_METADATA_FILE = "_CHECKPOINT_METADATA"
_STEP_NAME = r"(0|[1-9]\d*)"
_TEMPORARY_SUFFIX = r"(\.orbax-checkpoint-tmp(-\d+)?)?"
# TensorStore's status codes for corrupt, truncated and missing data. It reports all errors as ValueError.
_CORRUPTION_STATUS = r"DATA_LOSS|OUT_OF_RANGE|NOT_FOUND|FAILED_PRECONDITION: .*(Invalid JSON|Not enough data)"


class Checkpoints:
    """The checkpoints of one run.

    Params and optimizer state are separate items, so that evaluation and export read a third of the bytes.
    """

    def __init__(self, directory: epath.Path, keep: int = 0, writable: bool = False) -> None:
        """Saving deletes all but the newest `keep` steps, unless `keep` is 0. It requires `writable`."""
        directory = as_literal_path(directory)
        self._directory = directory
        if writable:
            _delete_incomplete_steps(directory)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=_PreservationPolicy(directory, keep), create=writable, read_only=not writable
        )
        # Trained float32 params barely compress, so compression is disabled.
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for item in _ITEMS:
            handler = ocp.PyTreeCheckpointHandler(use_compression=False)
            registry.add(item, ocp.args.PyTreeSave, handler)
            registry.add(item, ocp.args.PyTreeRestore, handler)
        self._manager = ocp.CheckpointManager(directory, options=options, handler_registry=registry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        # After any other exception, a peer host may have exited, and `close` would block on a pending save.
        if exception_type in (None, UserError, Interrupted):
            self._manager.close()

    @property
    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def select_step(self, step: int | None) -> int:
        """Returns `step`, the value of `--step`, or by default the latest. Raises if it has no checkpoint."""
        if not self.steps:
            raise UserError(f"{self._directory.parent} has no checkpoint. Train first, or check --workdir.")
        if step is not None and step not in self.steps:
            raise UserError(
                f"--step={step}: {self._directory.parent} has checkpoints only at steps {self.steps}. "
                "checkpoint.keep=0 keeps all."
            )
        return self.steps[-1] if step is None else step

    def save(self, step: int, state: TrainState) -> None:
        if step not in self.steps:
            optional_trees = state.average, state.task_state, state.partial_rollouts
            trees = zip(_ITEMS, (state.params, state.optimizer, *optional_trees), strict=True)
            items = ocp.args.Composite(**{name: ocp.args.PyTreeSave(tree) for name, tree in trees if tree is not None})
            self._manager.save(step, args=items, force=True, custom_metadata={"format_version": FORMAT_VERSION})

    def wait_until_finished(self) -> None:
        self._manager.wait_until_finished()

    def restore(self, step: int, **abstract_items: PyTree) -> dict[str, Any]:
        """Restores each named item with the shapes and shardings in `abstract_items`, whichever mesh saved it."""
        items = {
            name: ocp.args.PyTreeRestore(tree, restore_args=ocp.checkpoint_utils.construct_restore_args(tree))
            for name, tree in abstract_items.items()
        }
        directory = self._directory / str(step)
        try:
            # Orbax returns empty metadata for a file that it cannot read, whatever the cause.
            metadata = json.loads((directory / _METADATA_FILE).read_bytes()).get("custom_metadata") or {}
            if "format_version" not in metadata:
                raise UserError(f"{directory} is not a checkpoint of rpt_jax. Check --workdir.")
            files.check_format_version(metadata["format_version"], FORMAT_VERSION, directory)
            if missing_items := [name for name in items if not (directory / name).exists()]:
                raise FileNotFoundError(f"{missing_items[0]} is missing")
            return dict(self._manager.restore(step, args=ocp.args.Composite(**items)))
        except UserError:
            raise
        except Exception as error:  # Orbax wraps read errors in a bare Exception.
            cause = get_root_cause(error)
            if isinstance(cause, jax.errors.JaxRuntimeError):
                raise cause from None
            raise UserError(self._describe_restore_error(step, cause)) from error

    def _describe_restore_error(self, step: int, cause: BaseException) -> str:
        directory = self._directory / str(step)
        detail = summarize_error(cause)
        if not is_data_corruption(cause):
            return f"Could not restore {directory}, which is left unchanged. Fix the cause and run again. ({detail})"
        # A training run deletes old steps, file by file, once it has saved a new one.
        paths = list_directory(self._directory, _STEP_NAME)
        current_steps = [int(path.name) for path in paths if not ocp.utils.is_tmp_checkpoint(path)]
        if step not in current_steps or max(current_steps) > max(self.steps, default=0):
            return (
                f"The checkpoint {directory} was deleted while it was being read, as a training run does under "
                "checkpoint.keep. Run again to read the latest one."
            )
        has_earlier_step = min(current_steps) < step
        remedy = "Move it to restore an earlier one." if has_earlier_step else "Copy it again from its source."
        return f"The checkpoint {directory} is damaged. {remedy} ({detail})"


def get_root_cause(error: BaseException) -> BaseException:
    """Returns the error that Orbax wrapped in a bare Exception."""
    return get_root_cause(error.__cause__) if type(error) is Exception and error.__cause__ else error


def is_data_corruption(cause: BaseException) -> bool:
    """Returns whether `cause` shows that stored data is corrupt or missing, unlike a timeout or denied access."""
    if isinstance(cause, FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError):
        return True
    return isinstance(cause, ValueError) and bool(re.match(_CORRUPTION_STATUS, str(cause)))


def summarize_error(error: BaseException) -> str:
    """Returns the type of `error` and at most 300 characters of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


class _PreservationPolicy:
    """Preserves the newest `keep` steps, and any step whose directory contains a file that Orbax did not write."""

    def __init__(self, directory: epath.Path, keep: int) -> None:
        self._directory = directory
        self._keep = keep
        self._reported_steps: set[int] = set()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: object) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step in steps[-self._keep :] or self._has_foreign_entry(step) for step in steps]

    def _has_foreign_entry(self, step: int) -> bool:
        paths = _list_foreign_entries(self._directory / str(step))
        if paths and step not in self._reported_steps:
            self._reported_steps.add(step)
            logger.warning(f"Checkpoint {step} is preserved despite checkpoint.keep, because it contains {paths[0]}.")
        return bool(paths)


def _list_foreign_entries(step_directory: epath.Path) -> list[epath.Path]:
    item_directories = list_directory(step_directory, f"({'|'.join(_ITEMS)}){_TEMPORARY_SUFFIX}")
    return [
        path
        for directory in (step_directory, *item_directories)
        for path in ownership.list_foreign_orbax_entries(directory)
        if path not in item_directories
    ]


def _delete_incomplete_steps(directory: epath.Path) -> None:
    """Deletes the output of interrupted saves. In a bucket, Orbax's cleanup would also delete user subdirectories."""
    incomplete_paths = []
    for path in list_directory(directory, _STEP_NAME + _TEMPORARY_SUFFIX):
        if not path.name.isdigit():
            incomplete_paths.append(path)
        elif not path.is_dir():
            ownership.check_no_foreign_files([path])
        elif ocp.utils.is_tmp_checkpoint(path):  # In a bucket, a step has its final name from the start.
            ownership.check_no_foreign_files(_list_foreign_entries(path))
            incomplete_paths.append(path)
        elif not (path / _METADATA_FILE).exists():  # Orbax would count it as a step.
            ownership.check_no_foreign_files(_list_foreign_entries(path))
    hosts.wait_for_hosts()
    if hosts.is_leader():
        for path in incomplete_paths:
            path.rmtree()
    hosts.wait_for_hosts()
