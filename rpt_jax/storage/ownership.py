"""Distinguishes a run's outputs, which may be replaced or deleted, from foreign files, which rpt_jax did not write.

An output is recognized by its name together with its content. This needs no manifest, so it also works after a run was
killed between two writes, and for commands that run concurrently in one directory.
"""

import json
from collections.abc import Collection, Iterable
from typing import Any

from etils import epath

from rpt_jax.errors import UserError
from rpt_jax.storage.paths import list_directory
from rpt_jax.tracker import TRAINING_STAGES

_EVALUATION_KEYS = ("step", "settings", "outcomes")
_POSITION_KEYS = ("document", "position", "context", "thought", "prediction", "accuracy")
_ROLLOUT_KEYS = ("group", "prompt_ids", "response_ids")
# By file name, the keys that every version of a JSON file has.
REQUIRED_KEYS = {
    "compare.json": ("rows", "differing_keys"),
    "config.json": ("config", "fingerprints"),
    "document.json": ("document", "tokens"),
    "index.json": ("format_version", "shards", "rescored"),
    "ledger.json": (*TRAINING_STAGES, "total"),
    "patterns.json": ("kinds", "next_token", "solving"),
    "price.json": ("rows", "findings", "outcomes"),
    "scaling.json": ("compute", "unit", "splits"),
    "split.json": ("document_count", "heldout"),
    "sweep.json": ("sweep_runs",),
    "templates.json": ("samples", "templates"),
    "wandb.json": ("id",),
}
# By file name, a substring that every version of a non-JSON file contains.
_REQUIRED_BYTES = {"report.html": b" - rpt_jax</title>", "scaling.svg": b"training compute, "}
_ORBAX_ENTRY = r"_[A-Z_]+|_sharding|array_metadatas|commit_success\.txt|d|manifest\.ocdbt|ocdbt\.process_\d+"


def read_json_object(path: epath.Path) -> dict[str, Any]:
    """Returns the object in a JSON file, or the first one in a JSONL file. Returns {} for any other content."""
    if path.is_dir():
        return {}
    with path.open("rb") as file:
        try:
            content = json.loads(file.readline() if path.suffix == ".jsonl" else file.read())
        except ValueError:
            return {}
    return content if isinstance(content, dict) else {}


def is_run_output(path: epath.Path, name: str = "") -> bool:
    """Returns whether the existing `path` has the content that a run writes to `name` (default: `path.name`)."""
    name = name or path.name
    if name in _REQUIRED_BYTES:
        return not path.is_dir() and _REQUIRED_BYTES[name] in path.read_bytes()
    record_keys = _POSITION_KEYS if path.parent.name == "eval" else _ROLLOUT_KEYS
    step_keys = record_keys if path.suffix == ".jsonl" else _EVALUATION_KEYS
    required_keys = step_keys if name.startswith("step_") else REQUIRED_KEYS[name]
    return set(read_json_object(path)).issuperset(required_keys)


def check_replaceable(*paths: epath.Path) -> None:
    """Raises `UserError` if any of `paths` is a foreign file. `is_run_output` must support their names."""
    check_no_foreign_files(path for path in paths if path.exists() and not is_run_output(path))


def check_result_replaceable(path: epath.Path, keys: Collection[str]) -> None:
    """As `check_replaceable`, for any JSON file that is about to be written with `keys`."""
    if path.name in REQUIRED_KEYS:
        check_replaceable(path)
    elif path.exists():
        stored_keys = set(read_json_object(path))
        is_same_schema = stored_keys and (stored_keys.issubset(keys) or stored_keys.issuperset(keys))
        check_no_foreign_files([] if is_same_schema else [path])


def list_foreign_orbax_entries(directory: epath.Path) -> list[epath.Path]:
    """Returns the entries of the Orbax tree in `directory` that Orbax did not write."""
    return list_directory(directory, rf"(?s)(?!({_ORBAX_ENTRY})\Z).*")


def check_no_foreign_files(foreign_paths: Iterable[epath.Path]) -> None:
    """Raises `UserError` for the first of `foreign_paths`, if there is any."""
    for path in foreign_paths:
        raise UserError(
            f"{path} is not an output of rpt_jax, and this command would overwrite or delete it. "
            "Move it, or use another directory."
        )
