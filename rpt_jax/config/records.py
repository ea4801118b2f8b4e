"""Reads the config in a run's `config.json`, of any released format version."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from etils import epath

from rpt_jax import files
from rpt_jax.config.options import flatten_config
from rpt_jax.errors import UserError

FORMAT_VERSION = 2
_MODEL_KEYS = ("model.name", "proxy.name", "proxy.heldout_name", "price.larger_model")
_PATH_KEYS = (*_MODEL_KEYS, "task.template", "data.path", "train.demonstrations_path", "eval.path", "zeroshot.path")


def read_record(path: epath.Path) -> dict[str, Any]:
    """Returns the content of `path`, migrated to `FORMAT_VERSION`."""
    record = files.read_json(path)
    if not isinstance(record.get("config"), dict) or "fingerprints" not in record:
        raise UserError(f"{path} is not the config.json of a run.")
    if record.get("format_version") == 1:
        return _migrate_version_1(record)
    files.check_format_version(record.get("format_version"), FORMAT_VERSION, path)
    return record


def _migrate_version_1(record: dict[str, Any]) -> dict[str, Any]:
    """In version 1, `seed` selected the split, and `eval.temperature=0` stood for `rollout.temperature`."""
    config = record["config"]
    config["data"]["split_seed"] = config["seed"]
    config["eval"]["temperature"] = config["eval"]["temperature"] or -1.0
    return record | {"split_version": 1, "revisions": {}, "template_name": config["task"]["template"]}


def resolve_paths(record: dict[str, Any], path: epath.Path) -> dict[str, Any]:
    """Returns the flat config of `record`, with relative paths made valid from the current directory.

    They are looked up in the run's working directory, the current one, and then the directories above `path`.
    """
    flat, current = flatten_config(record["config"]), Path.cwd()
    bases = [Path(record.get("working_directory", current)), current]
    bases += [] if files.is_remote(path) else Path(path).parents
    for key in filter(flat.get, _PATH_KEYS):
        if isinstance(flat[key], list):
            flat[key] = tuple(_resolve_path(name, bases) or name for name in flat[key])
        elif (resolved := _resolve_path(flat[key], bases)) is not None:
            flat[key] = resolved
        elif key not in _MODEL_KEYS:  # A list of sources.
            flat[key] = ",".join(_resolve_path(name.strip(), bases) or name for name in flat[key].split(","))
    return flat


def _resolve_path(name: str, bases: list[Path]) -> str | None:
    """Returns None if `name` is under none of `bases`, as for a hub id, a URL or a built-in template."""
    if re.fullmatch(r"v\d|\w+:.*|~.*", name) or os.path.isabs(name):
        return None
    for base in bases:
        if os.path.exists(base / name):
            return name if base == Path.cwd() else str(base / name)
        if next(glob.iglob(name, root_dir=base, recursive=True), None):
            return name if base == Path.cwd() else os.path.join(glob.escape(str(base)), name)
    return None
