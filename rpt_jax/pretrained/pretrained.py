"""A stored model: a Hugging Face directory, an Orbax export, or a run's snapshot of either."""

import functools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from etils import epath

from rpt_jax import files, hub
from rpt_jax.distributed import hosts
from rpt_jax.distributed.sharding import AnyMesh, PyTree
from rpt_jax.errors import UserError
from rpt_jax.model import layout, lora, safetensor_files
from rpt_jax.model.architecture import Architecture
from rpt_jax.model.families import read_architecture
from rpt_jax.model.transformer import Transformer
from rpt_jax.pretrained.export import write_export
from rpt_jax.pretrained.export_description import SourceModel
from rpt_jax.pretrained.export_directory import FORMAT_VERSION, MANIFEST_FILE, ORBAX_WEIGHTS
from rpt_jax.pretrained.snapshot import Snapshot, link_or_copy_file, read_snapshot, write_snapshot
from rpt_jax.storage.orbax_files import read_orbax
from rpt_jax.task.prompting import Prompting
from rpt_jax.tokenizer.tokenizer import Tokenizer

# The OCDBT manifest refers to data files by random names, so these small files differ between any two saves.
_ORBAX_METADATA_FILES = ("_METADATA", "manifest.ocdbt")


class Pretrained:
    """A model's architecture, tokenizer and weight files. The constructor validates them without loading params."""

    architecture: Architecture
    _is_orbax: bool
    _snapshot_directory: epath.Path | None = None

    def __init__(
        self,
        name: str,
        key: str,
        revision: str | None = None,
        init_seed: int | None = None,
        stored_fingerprint: str | None = None,
    ) -> None:
        """Opens the directory or hub model `name`. `key` is the config key that error messages name.

        `revision` pins a hub model's commit. With `init_seed`, params are random and no weight file is read.

        `stored_fingerprint` is the fingerprint that a run with checkpoints recorded. The model is then read as that run
        read it: version 0.1.0 ignored a PEFT adapter, and ignored a stored output head under `tie_word_embeddings`.
        """
        patterns = (*hub.DESCRIPTION_FILES, hub.ADAPTER_CONFIG, MANIFEST_FILE)
        self.directory = hub.resolve_model_directory(name, key, patterns, revision)
        self._key = key
        self._init_seed = init_seed
        self._hub_id = None if files.as_path(name).is_dir() else name
        self._name = self._hub_id or str(self.directory)
        self.revisions = {name: self.directory.name} if self._hub_id else {}
        if (self.directory / hub.ADAPTER_CONFIG).exists() and init_seed is None and stored_fingerprint is None:
            raise UserError(
                f"{key}={name!r} has a PEFT adapter ({hub.ADAPTER_CONFIG}). Merge it with PEFT's merge_and_unload() "
                f"and set {key} to the saved result, or set {key} to a copy of the base model without the adapter."
            )
        self._read_description()  # Rejects an unsupported model before its weights are downloaded.
        self._overrides_tied_head = False
        if self._is_orbax or init_seed is not None:
            return
        if files.is_remote(self.directory):
            raise UserError(
                f"{key}={name!r} is remote, and safetensors reads only local files. "
                f"Copy the directory to a local disk, or set {key} to an Orbax export."
            )
        self.directory = hub.resolve_model_directory(
            name, key, hub.DESCRIPTION_FILES + hub.WEIGHT_FILES, self.revisions.get(name)
        )
        # As in `transformers`, a stored head that differs from the embedding overrides `tie_word_embeddings`.
        has_distinct_head = self.architecture.tied_head and safetensor_files.has_distinct_head(self.directory)
        if has_distinct_head and (stored_fingerprint is None or stored_fingerprint != self._hash_files()):
            self.architecture = replace(self.architecture, tied_head=False)
            self._overrides_tied_head = True
        safetensor_files.find_tensors(self.directory, self.param_shapes, self.architecture.tied_head)

    def _read_description(self) -> None:
        self.architecture = read_architecture(self.directory)
        self.tokenizer = Tokenizer(self.directory)
        if self.tokenizer.vocab_size > self.architecture.padded_vocab_size:
            raise UserError(
                f"{self._key}={self._name!r} has {self.tokenizer.vocab_size} tokens "
                f"but only {self.architecture.padded_vocab_size} embeddings."
            )
        self._manifest: dict[str, Any] = {}
        if (self.directory / MANIFEST_FILE).exists():
            self._manifest = files.read_json(self.directory / MANIFEST_FILE)
            files.check_format_version(self._manifest.get("format_version"), FORMAT_VERSION, self._name)
        if self._manifest.get("incomplete"):
            raise UserError(f"{self._key}={self._name!r} is an incomplete export. Run the export command again.")
        self._is_orbax = bool(self._manifest) and _has_orbax_weights(self.directory)

    @property
    def param_shapes(self) -> PyTree:
        return layout.get_param_shapes(self.architecture)

    @property
    def provenance(self) -> dict[str, Any]:
        """The `provenance` with which this model was exported, or {}."""
        return self._manifest.get("training") or {}

    @property
    def prompting(self) -> Prompting | None:
        """The `prompting` with which this model was exported."""
        stored = self._manifest.get("prompting")
        return Prompting().override(stored) if isinstance(stored, dict) else None

    @functools.cached_property
    def fingerprint(self) -> str:
        # The same files read with a tied head are another model, whose cached entropies must not be reused.
        if self._overrides_tied_head:
            return files.compute_fingerprint([self._hash_files(), "untied"])
        return self._hash_files()

    def _hash_files(self) -> str:
        description_files = hub.list_description_files(self.directory)
        if self._init_seed is not None:
            return files.compute_fingerprint([hub.compute_content_fingerprint(description_files), self._init_seed])
        if not self._is_orbax:
            weight_files = safetensor_files.list_weight_files(self.directory)
        elif weights_digest := self._manifest.get("weights_digest"):
            return files.compute_fingerprint([hub.compute_content_fingerprint(description_files), weights_digest])
        else:
            weight_files = _list_identifying_files(self.directory / ORBAX_WEIGHTS)
        return hub.compute_content_fingerprint([*description_files, *weight_files])

    def load_params(self, mesh: AnyMesh, dtype: str) -> PyTree:
        """Returns the params in `dtype`, sharded over `mesh`."""
        if self._init_seed is not None:
            return layout.initialize_params(self.architecture, mesh, dtype, self._init_seed)
        return self._find_weights()._read_params(layout.get_sharded_shapes(self.param_shapes, mesh, dtype))

    def _load_lazily(self, mesh: AnyMesh) -> Iterator[PyTree]:
        """Yields the params in float32, one leaf at a time if they are stored in files."""
        if self._init_seed is not None:
            yield self.load_params(mesh, "float32")
            return
        source = self._find_weights()
        for subtree in layout.split_leaves(layout.get_sharded_shapes(self.param_shapes, mesh, "float32")):
            yield source._read_params(subtree, is_subtree=True)

    def _read_params(self, abstract_params: PyTree, is_subtree: bool = False) -> PyTree:
        if self._is_orbax:
            return read_orbax(self.directory / ORBAX_WEIGHTS, abstract_params, is_subtree)
        return safetensor_files.read_params(self.directory, abstract_params, self.architecture.tied_head)

    def _find_weights(self) -> "Pretrained":
        """Returns a model with this fingerprint whose directory contains the weight files."""
        return self

    def _reopen_as_snapshot(self) -> "Pretrained":
        """Returns this model as a snapshot, which verifies the weight files: they may change during training."""
        snapshot_model = self.open_snapshot(self._snapshot_directory) if self._snapshot_directory else None
        return snapshot_model or _SnapshotPretrained(self.directory, self._build_snapshot(with_weights=False))

    def export(
        self,
        output_directory: epath.Path,
        model: Transformer,
        variables: PyTree,
        dtype: str,
        step: int,
        method: str,
        provenance: dict[str, Any] | None = None,
        prompting: Prompting | None = None,
    ) -> None:
        """Writes trained `variables` with this model's config and tokenizer to `hf` and `orbax` in `output_directory`.

        Under LoRA only `variables["lora"]` is used, so the caller can free the frozen base first. That copy is rounded
        to the compute dtype, and the adapters are merged into the stored weights instead.
        """
        original = self._reopen_as_snapshot()
        if "lora" in variables:
            params = lora.merge_adapters(model, original._load_lazily(model.mesh), variables["lora"], dtype)
        else:
            params = layout.cast_params(variables, dtype)
        is_random = self._init_seed is not None
        source = SourceModel(original.directory, self.tokenizer, self.architecture.tied_head, self._hub_id, is_random)
        write_export(output_directory, source, params, step, method, provenance or {}, prompting)

    def save_snapshot(self, directory: epath.Path, with_weights: bool) -> None:
        """Writes a snapshot of this model to `directory`, unless it is already there. Every host must call it.

        `with_weights` has no effect for a hub model, whose revision is pinned, or for random params.
        """
        if hosts.is_leader() and directory != self.directory:
            with_weights = with_weights and not self._hub_id and self._init_seed is None
            snapshot = read_snapshot(directory)
            if not snapshot or snapshot.fingerprint != self.fingerprint or (with_weights and not snapshot.weight_files):
                write_snapshot(directory, self._build_snapshot(with_weights), self.directory)
        hosts.wait_for_hosts()
        self._snapshot_directory = directory

    def _build_snapshot(self, with_weights: bool) -> Snapshot:
        # `Tokenizer.fingerprint` covers every file called `tokenizer.*`.
        names = {path.name for path in self.directory.iterdir() if path.name.startswith("tokenizer.")}
        names |= {name for name in (*hub.DESCRIPTION_FILES, MANIFEST_FILE) if (self.directory / name).exists()}
        if not with_weights:
            weight_names = []
        elif self._is_orbax:
            weight_names = [f"{ORBAX_WEIGHTS}/{name}" for name in files.list_files(self.directory / ORBAX_WEIGHTS)]
        else:
            weight_names = safetensor_files.list_checkpoint_files(self.directory)
        return Snapshot(
            name=self._name,
            key=self._key,
            hub_id=self._hub_id,
            revision=self.revisions.get(self._name),
            init_seed=self._init_seed,
            fingerprint=self.fingerprint,
            tied_head=self.architecture.tied_head,
            description_files=sorted(names),
            weight_files=weight_names,
        )

    @staticmethod
    def open_snapshot(directory: epath.Path) -> "Pretrained | None":
        """Returns the model that `save_snapshot` stored in `directory`, or None. Only `load` may need the original."""
        snapshot = read_snapshot(directory)
        return _SnapshotPretrained(directory, snapshot) if snapshot else None


class _SnapshotPretrained(Pretrained):
    """A model opened from a snapshot. Its params come from the snapshot's weight files or the unchanged original."""

    def __init__(self, directory: epath.Path, snapshot: Snapshot) -> None:
        self.directory = directory
        self._snapshot = snapshot
        self._name = snapshot.name
        self._key = snapshot.key
        self._hub_id = snapshot.hub_id
        self._init_seed = snapshot.init_seed
        self.fingerprint = snapshot.fingerprint
        self.revisions = {snapshot.name: snapshot.revision} if snapshot.revision else {}
        self._read_description()
        self.architecture = replace(self.architecture, tied_head=snapshot.tied_head)

    def _reopen_as_snapshot(self) -> Pretrained:
        return self

    def _find_weights(self) -> Pretrained:
        snapshot = self._snapshot
        if snapshot.weight_files and self._is_orbax:
            return self
        # A hard link changes when its original is overwritten in place, so the copy's fingerprint is checked too.
        if snapshot.weight_files and (model := self._open_if_unchanged(self._local_directory)):
            return model
        if model := self._open_if_unchanged(snapshot.name):
            return model
        raise UserError(
            f"This run needs the weights that {snapshot.key}={snapshot.name!r} had when it started, but they are "
            "missing or changed, and the run has no intact copy. Restore the original model at that path."
        )

    def _open_if_unchanged(self, name: str) -> Pretrained | None:
        try:
            model = Pretrained(name, self._key, self._snapshot.revision, stored_fingerprint=self.fingerprint)
        except UserError:
            if self._hub_id:  # Its message names the commit and the network error.
                raise
            return None
        return model if model.fingerprint == self.fingerprint else None

    @functools.cached_property
    def _local_directory(self) -> str:
        """The snapshot's directory, or a temporary download of it: safetensors reads only local files."""
        if not files.is_remote(self.directory):
            return str(self.directory)
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="rpt_jax_snapshot_")
        for name in self._snapshot.description_files + self._snapshot.weight_files:
            link_or_copy_file(self.directory / name, epath.Path(self._temporary_directory.name) / name)
        return self._temporary_directory.name


def _has_orbax_weights(directory: epath.Path) -> bool:
    """Returns whether `directory` is an Orbax export. A Hugging Face export may have an unrelated `weights/`."""
    if (directory / ORBAX_WEIGHTS / "_METADATA").exists():
        return True
    return (directory / ORBAX_WEIGHTS).exists() and not safetensor_files.list_checkpoint_files(directory)


def _list_identifying_files(directory: epath.Path) -> list[epath.Path]:
    """Returns the files to hash for the Orbax weights in `directory` when the manifest has no `weights_digest`."""
    if files.is_remote(directory):
        return [directory / name for name in _ORBAX_METADATA_FILES]
    # Stored runs compare the fingerprint on resume, so this list must not change.
    return [parent / name for parent, _, names in directory.walk() for name in names]
