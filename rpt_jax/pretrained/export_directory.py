"""Updates `export/hf` or `export/orbax` in place, without deleting or overwriting a file that the user wrote.

The manifest's `files` maps each exported file to its signature. A file that is not listed, or whose signature differs,
is a user file. It is left unchanged, or moved to a backup directory if it would collide with the new weights.

While files are replaced, the manifest has `incomplete: true`, and no old weight file remains beside a new one. An
interrupted export therefore cannot load as a mixture of two steps, and the next export completes it.
"""

import hashlib
import itertools
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from rpt_jax import files, hub
from rpt_jax.distributed import hosts
from rpt_jax.errors import UserError
from rpt_jax.model import safetensor_files
from rpt_jax.pretrained.model_card import MODEL_CARD_FILE

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST_FILE = "rpt_jax.json"
ORBAX_WEIGHTS = "weights"
_MANIFEST_KEYS = (
    "format_version",
    "step",
    "weights_digest",
    "training",
    "prompting",
    "files",
    "previous_files",
    "incomplete",
)
_SAMPLE_BYTES = 2**24


class ExportDirectory:
    """One format of an export. Every host must call `write`. Only the leader writes files other than Orbax's."""

    def __init__(self, path: epath.Path, description: Mapping[str, bytes]) -> None:
        """`description` maps the names of the files to write beside the weights to their contents."""
        self.path = path
        self._description = description
        self._signatures = {name: hashlib.sha256(content).hexdigest() for name, content in description.items()}
        try:
            self.manifest = files.read_json(path / MANIFEST_FILE)
        except UserError:
            self.manifest = {}
        if self.manifest:
            files.check_format_version(self.manifest.get("format_version"), FORMAT_VERSION, path)

    def list_weight_files(self, directory: epath.Path | None = None) -> list[str]:
        """Returns the relative paths of the files that new weights would replace or be shadowed by."""
        directory = directory or self.path
        if self.path.name == "orbax":
            return [f"{ORBAX_WEIGHTS}/{name}" for name in files.list_files(directory / ORBAX_WEIGHTS)]
        names = [path.name for path in directory.iterdir()] if directory.exists() else []
        return sorted(filter(safetensor_files.is_output_name, names))

    def is_intact(self) -> bool:
        """Returns whether the export is complete, was made with this description, and has unmodified weights."""
        signatures = self.manifest.get("files", {})
        return (
            not self.manifest.get("incomplete")
            and all(signatures.get(name) == signature for name, signature in self._signatures.items())
            and all((self.path / name).exists() for name in signatures)
            and all(self._matches_manifest(name) for name in signatures if name not in self._signatures)
        )

    def write(self, write_params: Callable[[epath.Path], dict[str, Any]]) -> None:
        """Replaces the export. `write_params(directory)` runs on every host and returns the manifest's fields."""
        is_remote = files.is_remote(self.path)  # An object store cannot rename, so files are written in place.
        staging_directory = self.path if is_remote else self.path.with_name(f"{self.path.name}.partial")
        if hosts.is_leader() and is_remote:
            self._remove_old_weights()
        elif hosts.is_leader():
            staging_directory.rmtree(missing_ok=True)
            staging_directory.mkdir(parents=True)
        hosts.wait_for_hosts()
        fields = write_params(staging_directory)
        hosts.wait_for_hosts()
        if hosts.is_leader():
            self._commit_files(staging_directory, fields)
        hosts.wait_for_hosts()

    def _commit_files(self, staging_directory: epath.Path, fields: dict[str, Any]) -> None:
        """Moves the staged weights to `self.path`, and writes the description and a manifest with `fields`."""
        names = self.list_weight_files(staging_directory)
        weight_signatures = {name: compute_signature(staging_directory / name) for name in names}
        fields = fields | {"files": self._signatures | weight_signatures}
        if staging_directory == self.path:
            self._update_description()
        elif self.path.exists():
            self._remove_old_weights()
            self._update_description()
            for name in names:
                _move_file(staging_directory / name, self.path / name)
            staging_directory.rmtree()
        else:
            for name, content in self._description.items():
                files.write_atomically(staging_directory / name, content)
            self._write_manifest(staging_directory, fields)
            staging_directory.rename(self.path)
            return
        self._write_manifest(self.path, fields)

    def _remove_old_weights(self) -> None:
        """Backs up user files that would collide, marks the manifest as incomplete and deletes the weight files."""
        weight_names = self.list_weight_files()
        user_names = []
        if not self.manifest.get("incomplete"):
            user_names += [name for name in weight_names if not self._matches_manifest(name)]
        if not self.manifest:  # The existing files may describe another model.
            names = {MANIFEST_FILE, *hub.DESCRIPTION_FILES}
            user_names += sorted(name for name in names if (self.path / name).exists())
        self._back_up_files(user_names)
        generated_names = filter(self._matches_manifest, {MODEL_CARD_FILE, *hub.DESCRIPTION_FILES, *self._description})
        previous_files = {name: compute_signature(self.path / name) for name in generated_names}
        self._write_manifest(
            self.path, {"incomplete": True, "files": self._signatures, "previous_files": previous_files}
        )
        for name in weight_names:
            (self.path / name).unlink(missing_ok=True)
        if self.path.name == "orbax":
            (self.path / ORBAX_WEIGHTS).rmtree(missing_ok=True)

    def _update_description(self) -> None:
        for name in self.manifest["previous_files"].keys() - self._description.keys():
            (self.path / name).unlink()
        for name, content in self._description.items():
            if not (self.path / name).exists() or self._matches_manifest(name):
                files.write_atomically(self.path / name, content)
            else:
                logger.warning(f"Skipped the edited {self.path / name}. To regenerate it, delete it and export again.")

    def _write_manifest(self, directory: epath.Path, fields: dict[str, Any]) -> None:
        user_fields = {key: value for key, value in self.manifest.items() if key not in _MANIFEST_KEYS}
        self.manifest = {"format_version": FORMAT_VERSION} | fields | user_fields
        files.write_json(directory / MANIFEST_FILE, self.manifest)

    def _matches_manifest(self, name: str) -> bool:
        signatures = {self.manifest.get(key, {}).get(name) for key in ("files", "previous_files")} - {None}
        path = self.path / name
        return bool(signatures) and path.exists() and compute_signature(path) in signatures

    def _back_up_files(self, names: list[str]) -> None:
        if not names:
            return
        candidates = (self.path.with_name(f"{self.path.name}.backup-{index}") for index in itertools.count(1))
        backup_directory = next(candidate for candidate in candidates if not candidate.exists())
        for name in names:
            _move_file(self.path / name, backup_directory / name)
        logger.warning(
            f"Moved {len(names)} file(s) that may have been edited, such as {names[0]}, "
            f"from {self.path} to {backup_directory}. Delete that directory if you do not need them."
        )


def compute_signature(path: epath.Path) -> str:
    """Returns the SHA-256 of `path`. For a large remote file, only its size and its first and last bytes are read."""
    if not files.is_remote(path) or (size := path.stat().length) <= 4 * _SAMPLE_BYTES:
        return hub.compute_file_digest(path)
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
        file.seek(size - _SAMPLE_BYTES)
        return f"{size}:{hashlib.sha256(start + file.read()).hexdigest()}"


def _move_file(source: epath.Path, destination: epath.Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if files.is_remote(source):
        source.replace(destination)
    else:
        shutil.move(os.fspath(source), os.fspath(destination))  # A symlinked directory may be on another device.
