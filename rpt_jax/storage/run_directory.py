"""The layout of a run directory, and access to its config, logs and evaluations."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from etils import epath

from rpt_jax import files
from rpt_jax.distributed import hosts
from rpt_jax.errors import UserError
from rpt_jax.index.index import Index
from rpt_jax.index.shards import find_shard
from rpt_jax.storage import ownership
from rpt_jax.storage.paths import as_literal_path, check_orbax_support, list_directory
from rpt_jax.storage.stored_config import StoredConfig

# Regexes for the names of a run's outputs. Other files in the same directories are ignored.
_STEP = r"step_(\d{6}|[1-9]\d{6,})"
_EVALUATION_NAME = rf"{_STEP}(_[0-9a-f]{{8}})?\.json"
_ROLLOUTS_NAME = rf"{_STEP}\.jsonl"
_COMPUTE_LOG_NAME = r"\d{19}(_[0-9a-f]{8})?\.jsonl"
_ZEROSHOT_NAME = r"(?s).*_(direct|reasoning)_[0-9a-f]{8}\.json"
_SHARD_NAME = r"\d{6}\.safetensors"
_TEMPORARY_NAME = r"\.[0-9a-f]{32}\.partial"
_SUBDIRECTORIES = ("checkpoints", "eval", "index", "index/heldout", "ledger", "reference", "rollouts", "tensorboard")


class RunDirectory:
    """The files under `--workdir`. Every host may read them. Methods that write are no-ops except on the leader."""

    def __init__(self, path: epath.Path, uses_checkpoints: bool = True) -> None:
        """If `uses_checkpoints`, raises `UserError` for a `path` under which Orbax cannot save or restore."""
        if uses_checkpoints:
            check_orbax_support(path)
        if not files.is_remote(path) and path.exists() and not path.is_dir():
            raise UserError(f"--workdir={path} is a file, but must be a directory.")
        self.path = as_literal_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.export = self.path / "export"
        self.profile = self.path / "profile"
        self.reference = self.path / "reference"
        self.tensorboard = self.path / "tensorboard"
        self.report = self.path / "report.html"
        self._config_path = self.path / "config.json"
        self._metrics_path = self.path / "metrics.jsonl"
        self._index_directory = self.path / "index"
        self.config = StoredConfig(self._config_path)

    def write_index(self, index: Index) -> None:
        """Stores `index` with the run: entropies recomputed on other devices could select different positions."""
        if hosts.is_leader():
            index.save(self._index_directory)

    def read_index(self) -> Index | None:
        return Index.load(self._index_directory)

    def check_replaceable(self, *names: str) -> None:
        """Raises if a foreign file has one of `names`. Commands call it before they compute the content."""
        ownership.check_replaceable(*(self.path / name for name in names))

    def check_unused(self) -> None:
        """Raises `UserError` if a new run would overwrite an earlier run's results or a foreign file."""
        if self._metrics_path.exists() or self.export.exists():
            raise UserError(f"{self.path} contains earlier results but no checkpoint to resume. Use a new --workdir.")
        self.check_replaceable("config.json", "split.json", "index/index.json", "index/heldout/index.json")
        self._check_training_outputs(first_step=0)
        for directory in (self._index_directory, self._index_directory / "heldout"):
            if not (directory / "index.json").exists():  # It is written last, so a killed run may have left shards.
                shard_paths = list_directory(directory, _SHARD_NAME)
                ownership.check_no_foreign_files(path for path in shard_paths if path.is_dir() or not find_shard(path))
        ownership.check_no_foreign_files(ownership.list_foreign_orbax_entries(self.reference))
        if not self._config_path.exists():  # It is written before `reference`.
            ownership.check_no_foreign_files(list_directory(self.reference))
        hosts.wait_for_hosts()  # No host may still be reading a file that the leader replaces.

    def _check_training_outputs(self, first_step: int) -> None:
        """Raises `UserError` if a foreign file has the path of an output of training from `first_step` on."""
        subdirectories = (self.path / name for name in _SUBDIRECTORIES)
        ownership.check_no_foreign_files(path for path in subdirectories if path.exists() and not path.is_dir())
        self.check_replaceable("document.json", "report.html")
        ownership.check_replaceable(
            *(self._get_rollouts_path(step) for step in self.list_rollout_steps() if step >= first_step)
        )
        self._read_evaluations()  # Raises for a foreign file.

    def rewind(self, step: int) -> None:
        """Deletes the metrics, rollouts and evaluations after `step`, the checkpoint from which training resumes."""
        self._check_training_outputs(first_step=step + 1)
        hosts.wait_for_hosts()  # No host may still be reading a file that the leader deletes.
        if not hosts.is_leader():
            return
        if self._metrics_path.exists():
            lines = self._metrics_path.read_bytes().splitlines(keepends=True)
            files.write_atomically(self._metrics_path, b"".join(lines[:step]))
        later_steps = [rollout_step for rollout_step in self.list_rollout_steps() if rollout_step > step]
        stale_paths = [self._get_rollouts_path(later_step) for later_step in later_steps]
        later_paths = [path for path, result in self._read_evaluations().items() if result["step"] > step]
        stale_paths += [*filter(_has_position_records, map(_get_records_path, later_paths)), *later_paths]
        for name in ("rollouts", "eval"):
            stale_paths += list_directory(self.path / name, _TEMPORARY_NAME)
        for path in stale_paths:
            path.unlink(missing_ok=True)

    def read_metrics(self) -> list[dict[str, Any]]:
        return _read_jsonl(self._metrics_path)

    def read_step_flops(self) -> list[float]:
        """Returns the `flops` of each line of `read_metrics`, in a tenth of the time that parsing them all takes."""
        content = self._metrics_path.read_bytes() if self._metrics_path.exists() else b""
        return list(map(float, re.findall(rb'"flops": ?([-+.\deE]+).*\n', content)))

    def log_metrics(self, metrics: dict[str, float]) -> None:
        self.append_records(
            "metrics", [{key: value if math.isfinite(value) else None for key, value in metrics.items()}]
        )

    def append_records(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        if hosts.is_leader():
            files.append_bytes(self.path / f"{name}.jsonl", _encode_jsonl(records))

    def recover_records(self, name: str) -> list[dict[str, Any]]:
        """Returns the records in `name`.jsonl, and removes a truncated last line so that appending can continue."""
        path = self.path / f"{name}.jsonl"
        records = _read_jsonl(path)
        if hosts.is_leader():
            files.write_atomically(path, _encode_jsonl(records))
        return records

    def write_result(self, name: str, result: dict[str, Any]) -> epath.Path:
        path = self.path / f"{name}.json"
        ownership.check_result_replaceable(path, result.keys())
        if hosts.is_leader():
            files.write_json(path, result)
        return path

    def read_result(self, name: str) -> dict[str, Any] | None:
        """Returns the content of `name`.json, or None if that file is missing or foreign."""
        path = self.path / f"{name}.json"
        if not path.exists():
            return None
        if path.name in ownership.REQUIRED_KEYS and not ownership.is_run_output(path):
            if name == "split":  # Without it, the run could evaluate on documents that it did not hold out.
                raise UserError(f"{path} is damaged, or is not a run's split. Restore the original file.")
            return None
        return files.read_json(path)

    def read_compute_log(self) -> list[dict[str, Any]]:
        """Returns the entries of the compute log, oldest first."""
        paths = list_directory(self.path / "ledger", _COMPUTE_LOG_NAME)
        return [entry for path in paths for entry in _read_jsonl(path)]

    def read_zeroshot_results(self) -> list[dict[str, Any]]:
        return list(map(files.read_json, list_directory(self.path / "zeroshot", _ZEROSHOT_NAME)))

    def list_rollout_steps(self) -> list[int]:
        return sorted(map(_parse_step, list_directory(self.path / "rollouts", _ROLLOUTS_NAME)))

    def read_rollouts(self, step: int) -> list[dict[str, Any]]:
        return _read_jsonl(self._get_rollouts_path(step))

    def log_rollouts(self, step: int, records: list[dict[str, Any]]) -> None:
        if hosts.is_leader() and records:
            files.write_atomically(self._get_rollouts_path(step), _encode_jsonl(records))

    def find_evaluation(self, step: int, config_hash: str) -> dict[str, Any] | None:
        """Returns the evaluation of `step` with `config_hash`, which is stored under the key `settings`, or None."""
        paths = self._get_evaluation_path(step), self._get_evaluation_path(step, config_hash)
        results = (files.read_json(path) for path in paths if path.exists())
        return next((result for result in results if result.get("settings") == config_hash), None)

    def read_longest_evaluation_series(self) -> list[dict[str, Any]]:
        """Returns the largest group of evaluations with the same config hash, sorted by step."""
        return max(self.read_evaluation_series(), key=len, default=[])

    def read_evaluation_series(self) -> list[list[dict[str, Any]]]:
        """Returns all evaluations, grouped by config hash and sorted by step.

        The series that reaches the latest step comes first. Ties go to the longer series.
        """
        series: dict[str, list[dict[str, Any]]] = {}
        for result in sorted(self._read_evaluations().values(), key=lambda result: result["step"]):
            series.setdefault(result["settings"], []).append(result)
        return sorted(series.values(), key=lambda results: (-results[-1]["step"], -len(results)))

    def _read_evaluations(self) -> dict[epath.Path, dict[str, Any]]:
        """Returns all evaluations by path. Raises `UserError` if a foreign file has the default path of one."""
        results = {}
        for path in list_directory(self.path / "eval", _EVALUATION_NAME):
            step = _parse_step(path)
            result = ownership.read_json_object(path)
            default_path = self._get_evaluation_path(step)
            suffixed_path = self._get_evaluation_path(step, str(result.get("settings")))
            if result.get("step") == step and "settings" in result and path in (default_path, suffixed_path):
                results[path] = result
            elif path == default_path:
                ownership.check_no_foreign_files([path])
        return results

    def log_evaluation(self, result: dict[str, Any], rename_existing: bool) -> epath.Path:
        """Writes `result`, with any `records` in a JSONL file beside it, and returns its path.

        If the step already has an evaluation with another config hash, one of the two files gets its hash as a
        suffix: the existing one if `rename_existing`, and otherwise the new one.
        """
        path = self._get_evaluation_path(result["step"])
        if not hosts.is_leader():
            return path
        ownership.check_replaceable(path)
        if path.exists() and (stored_hash := files.read_json(path)["settings"]) != result["settings"]:
            if rename_existing:
                new_path = self._get_evaluation_path(result["step"], stored_hash)
                if _has_position_records(_get_records_path(path)):
                    _get_records_path(path).replace(_get_records_path(new_path))
                path.replace(new_path)
            else:
                path = self._get_evaluation_path(result["step"], result["settings"])
        if "records" in result:
            ownership.check_replaceable(_get_records_path(path))
            files.write_atomically(_get_records_path(path), _encode_jsonl(result["records"]))
        files.write_json(path, {key: value for key, value in result.items() if key != "records"})
        return path

    def read_position_records(self, evaluation: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns the records of a stored `evaluation`. Version 0.1.0 wrote none."""
        path = self._get_evaluation_path(evaluation["step"])
        if not path.exists() or files.read_json(path)["settings"] != evaluation["settings"]:
            path = self._get_evaluation_path(evaluation["step"], evaluation["settings"])
        return _read_jsonl(_get_records_path(path)) if _has_position_records(_get_records_path(path)) else []

    def _get_rollouts_path(self, step: int) -> epath.Path:
        return self.path / "rollouts" / f"step_{step:06d}.jsonl"

    def _get_evaluation_path(self, step: int, config_hash: str = "") -> epath.Path:
        suffix = f"_{config_hash[:8]}" if config_hash else ""
        return self.path / "eval" / f"step_{step:06d}{suffix}.json"


def _get_records_path(evaluation_path: epath.Path) -> epath.Path:
    return evaluation_path.with_suffix(".jsonl")


def _has_position_records(path: epath.Path) -> bool:
    return path.exists() and ownership.is_run_output(path)


def _parse_step(path: epath.Path) -> int:
    return int(path.stem.split("_")[1])


def _read_jsonl(path: epath.Path) -> list[dict[str, Any]]:
    """Returns the records in `path`, if it exists. A last line without a line feed is incomplete and is skipped."""
    try:
        return list(map(json.loads, path.read_bytes().split(b"\n")[:-1])) if path.exists() else []
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None


def _encode_jsonl(records: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()
