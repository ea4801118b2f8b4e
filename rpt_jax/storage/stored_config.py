"""A run's `config.json`: its config, and the identity of the inputs that it was started with."""

import dataclasses
import importlib.metadata
import os
import re
from dataclasses import dataclass, field
from typing import Any

from etils import epath

from rpt_jax import files
from rpt_jax.config import records
from rpt_jax.config.options import HOOK_KEYS, OPTIONS, Config, flatten_config
from rpt_jax.config.records import FORMAT_VERSION
from rpt_jax.config.validation import parse_value
from rpt_jax.corpus.split import SPLIT_VERSION
from rpt_jax.distributed import hosts
from rpt_jax.errors import UserError

_LIBRARIES = r"rpt-jax|jax|jaxlib|jax-cuda.*|libtpu|nvidia-cudnn.*|flax|optax|orbax-checkpoint|numpy|tokenizers"
CUSTOM_TASK_KEY = "task"  # The fingerprint of the code of a user's `Task`.
_CODE_KEYS = (*HOOK_KEYS, CUSTOM_TASK_KEY)


@dataclass
class RunInputs:
    """What identifies a run's inputs, beyond their names in the config."""

    fingerprints: dict[str, str]  # By config key.
    revisions: dict[str, str] = field(default_factory=dict)  # The commit of each hub model, by hub id.
    split_version: int = SPLIT_VERSION
    template_name: str = ""  # `task.template` as first given. Stored evaluations are found by it.
    prompting: dict[str, Any] = field(default_factory=dict)  # The fields of `Prompting`, unless the task is a user's.

    @property
    def began_with_format_1(self) -> bool:
        """Only a run whose first `config.json` had format 1 has split version 1."""
        return self.split_version == 1


class StoredConfig:
    def __init__(self, path: epath.Path) -> None:
        self._path = path

    def write(self, config: Config, inputs: RunInputs) -> None:
        if hosts.is_leader():
            record = {
                "format_version": FORMAT_VERSION,
                "config": dataclasses.asdict(config),
                "versions": get_library_versions(),
                "working_directory": os.getcwd(),
            }
            files.write_json(self._path, record | dataclasses.asdict(inputs))

    def read_config(self) -> dict[str, Any]:
        return records.read_record(self._path)["config"] if self._path.exists() else {}

    def read_inputs(self) -> RunInputs:
        record = records.read_record(self._path)
        return RunInputs(**{f.name: record[f.name] for f in dataclasses.fields(RunInputs) if f.name in record})

    def is_same_model_name(self, key: str, name: str) -> bool:
        """Whether `name` is the name or path that the run used for the model of `key`."""
        flat = records.resolve_paths(record := records.read_record(self._path), self._path)
        fallback_keys = {"proxy.heldout_name": ["proxy.name", "model.name"], "proxy.name": ["model.name"]}
        key = next(filter(flat.get, [key, *fallback_keys.get(key, [])]))
        return name == flatten_config(record["config"])[key] or files.as_path(name) == files.as_path(flat[key])

    def compute_identity(self) -> str:
        """Differs between runs, and stays the same when one resumes."""
        record = records.read_record(self._path)
        fixed_options = {
            key: value
            for key, value in flatten_config(record["config"]).items()
            if key in OPTIONS and not OPTIONS[key].resumable
        }
        return files.compute_fingerprint([self._path.parent.name, fixed_options, record["fingerprints"]])

    def check_same_run(self, config: Config, fingerprints: dict[str, str], prefixes: tuple[str, ...] = ("",)) -> None:
        """Raises if an option or input whose key has one of these `prefixes` would make this another run."""
        inputs = self.read_inputs()
        new_options = flatten_config(config)
        stored_options = flatten_config(self.read_config())
        old_options = {
            key: parse_value(key, stored_options.get(key, option.default)) for key, option in OPTIONS.items()
        }
        if inputs.began_with_format_1 and new_options["data.split_seed"] == 0:  # The run's own commands never set it.
            new_options["data.split_seed"] = old_options["data.split_seed"]
        changed_keys = sorted(
            key for key in fingerprints | inputs.fingerprints if fingerprints.get(key) != inputs.fingerprints.get(key)
        )
        changes = [
            f"{key} was {old_options[key]!r} and is now {value!r}"
            for key, value in new_options.items()
            if key.startswith(prefixes) and not OPTIONS[key].resumable and value != old_options[key]
        ] or [
            f"{key} holds something other than what {old_options[key]!r} held"
            for key in changed_keys
            if key not in _CODE_KEYS and key.startswith((*prefixes, "model."))
        ]
        if changes:
            raise UserError(
                f"{self._path.parent} holds another run: {'; '.join(changes)}. Undo that, or use a new --workdir."
            )
        # Format 1 stored no digest of a reward's code.
        edited_keys = [
            key for key in changed_keys if key in _CODE_KEYS and key.startswith(prefixes) and key in inputs.fingerprints
        ]
        digest = files.compute_fingerprint([fingerprints.get(key) for key in _CODE_KEYS])[:12]
        if edited_keys and config.train.accept_code != digest:
            names = " and ".join(f"{key}={new_options[key]!r}" if key in OPTIONS else "the task" for key in edited_keys)
            raise UserError(
                f"The code of {names} was edited after {self._path.parent} began. Undo that, or train on with the new "
                f"code by passing --config.train.accept_code={digest}."
            )


def get_library_versions() -> dict[str, str]:
    distributions = importlib.metadata.distributions()
    return {d.name: d.version for d in distributions if re.fullmatch(_LIBRARIES, d.name.replace("_", "-"))}
