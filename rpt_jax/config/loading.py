"""Presets and config files, as the `ml_collections` objects that users edit."""

import copy
import os
import runpy
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FieldReference

from rpt_jax import files
from rpt_jax.config import records
from rpt_jax.config.options import OPTIONS, find_option
from rpt_jax.errors import UserError, suggest_name

_PACKAGE = Path(__file__).parents[1]
# An installed copy holds the presets inside the package; a checkout holds them beside it.
_PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_RUN_MODEL_NAME = "_run_model_name"
SAMPLE_CORPUS = str(_PACKAGE / "corpus" / "worked_maths.jsonl")


def list_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_PRESETS.glob("*.py"))}


def default_config() -> ConfigDict:
    """Returns every option at its default. The keys are locked, so assigning to a misspelled one raises."""
    config = ConfigDict()
    for key, option in OPTIONS.items():
        section_name, _, name = key.rpartition(".")
        if section_name and section_name not in config:
            config[section_name] = ConfigDict()
        value = copy.copy(option.default)
        if option.item_type or isinstance(value, dict):  # It takes a string, as its flag does, or a collection.
            value = FieldReference(value, field_type=object)
        (config[section_name] if section_name else config)[name] = value
    return config.lock()


def load_config(name: str | os.PathLike[str]) -> ConfigDict:
    """Returns a preset, the result of `get_config()` in a Python file, or the options in a run's `config.json`."""
    name = os.fspath(name)
    config = default_config()
    is_run = name.endswith(".json")
    for key, value in (_read_run_config(name) if is_run else _list_references(_run_config_file(name))).items():
        set_option(config, key, value)
    if is_run:
        vars(config)[_RUN_MODEL_NAME] = config.model.name  # An attribute, since the keys are locked.
    return config


def is_config_of_run(config: ConfigDict) -> bool:
    """Whether `config` was loaded from a run's `config.json` and `model.name` has not been given since."""
    return vars(config).get(_RUN_MODEL_NAME) == config.model.name


def _read_run_config(name: str) -> dict[str, Any]:
    path = files.as_path(name)
    flat = records.resolve_paths(records.read_record(path), path)
    # With the proxy named, another `model.name` is evaluated on the same positions.
    if flat["train.method"] != "rlvr" and flat.get("model.init") != "random":
        flat["proxy.name"] = flat["proxy.name"] or flat["model.name"]
    # `cluster` describes the first of the processes that wrote the file.
    return {key: value for key, value in flat.items() if not key.startswith("cluster.")}


def _list_references(config: ConfigDict, prefix: str = "") -> dict[str, FieldReference]:
    """Flattens `config` without resolving its references, so that they follow later overrides."""
    references: dict[str, FieldReference] = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict) and prefix + name not in OPTIONS:
            references |= _list_references(value, f"{prefix}{name}.")
        else:
            references[prefix + name] = config.get_ref(name)
    return references


def _run_config_file(name: str) -> ConfigDict:
    path = list_presets().get(name, Path(name))
    if not path.is_file():
        presets = list_presets()
        raise UserError(
            f"The config {name!r} is neither a file nor a preset ({', '.join(presets)}).{suggest_name(name, presets)}"
        )
    try:
        config = runpy.run_path(str(path))["get_config"]()
        return config if isinstance(config, ConfigDict) else ConfigDict(config)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path} must define a get_config() that runs; got {type(error).__name__}: {cause}") from error


def apply_flag(config: ConfigDict, key: str, text: str) -> None:
    """Applies the flag `--config.<key>=<text>`."""
    value_type: type = type(find_option(key).default)
    if key == "model.name":
        vars(config).pop(_RUN_MODEL_NAME, None)
    try:
        set_option(config, key, value_type(text) if value_type in (int, float) else text)
    except ValueError:
        raise UserError(
            f"--config.{key} takes {'a whole' if value_type is int else 'a'} number, not {text!r}."
        ) from None


def set_option(config: ConfigDict, key: str, value: object) -> None:
    find_option(key)
    section, _, name = key.rpartition(".")
    with config.ignore_type():  # `freeze_config` checks types, with a message that names the key.
        (config[section] if section else config)[name] = value
