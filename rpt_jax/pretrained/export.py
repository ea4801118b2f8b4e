"""Writes a trained model as a Hugging Face directory and an Orbax export."""

import contextlib
import functools
import json
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from etils import epath

from rpt_jax import files, hub
from rpt_jax.distributed import hosts
from rpt_jax.distributed.sharding import PyTree
from rpt_jax.errors import UserError
from rpt_jax.model import layout, safetensor_files
from rpt_jax.pretrained.export_description import SourceModel, build_description, list_legacy_contents
from rpt_jax.pretrained.export_directory import ORBAX_WEIGHTS, ExportDirectory, compute_signature
from rpt_jax.storage import lock, orbax_files
from rpt_jax.task.prompting import Prompting

logger = logging.getLogger(__name__)

_LOCK_RETRY_SECONDS = 0.2


def write_export(
    output_directory: epath.Path,
    source: SourceModel,
    params: PyTree,
    step: int,
    method: str,
    provenance: dict[str, Any],
    prompting: Prompting | None,
) -> None:
    """Writes `params` to `output_directory/hf` and `output_directory/orbax`, skipping either if it is current."""
    description = build_description(source, jax.tree.leaves(params)[0].dtype.name, step, method, prompting)
    # The JSON round trip converts tuples to lists and keys to strings, for comparison with a stored manifest.
    fields = {"step": step, "training": provenance, "prompting": prompting and vars(prompting)}
    manifest_fields = json.loads(json.dumps(fields, allow_nan=False))
    source_paths = hub.list_description_files(source.directory)
    get_digest = functools.cache(lambda: safetensor_files.compute_weights_digest([params]))

    def write_safetensors(directory: epath.Path) -> dict[str, Any]:
        weights_digest = safetensor_files.write_params(directory, params, hosts.is_leader())
        manifest_fields["weights_digest"] = hosts.all_gather_json(weights_digest)[0]
        return manifest_fields

    def write_orbax(directory: epath.Path) -> dict[str, Any]:
        orbax_files.write_orbax(directory / ORBAX_WEIGHTS, params)
        return manifest_fields | {"weights_digest": manifest_fields.get("weights_digest") or get_digest()}

    with _wait_for_lock(output_directory):
        hf = ExportDirectory(output_directory / "hf", description)
        orbax = ExportDirectory(output_directory / "orbax", description)
        legacy_digests = _upgrade_legacy_manifests(hf, orbax, source, params, description)
        for export, write_params in ((hf, write_safetensors), (orbax, write_orbax)):
            if export in legacy_digests:  # Runs that started from it store a fingerprint that a rewrite would change.
                has_all_files = all((export.path / path.name).exists() for path in source_paths)
                may_be_current = has_all_files and export.manifest.get("step") == step
                stored_digest = legacy_digests[export]
            else:
                has_same_fields = all(export.manifest.get(key) == manifest_fields[key] for key in fields)
                may_be_current = hosts.is_leader() and has_same_fields and export.is_intact()
                stored_digest = export.manifest.get("weights_digest")
            may_be_current, stored_digest = hosts.all_gather_json([may_be_current, stored_digest])[0]
            if not may_be_current or stored_digest != get_digest():
                export.write(write_params)


@contextlib.contextmanager
def _wait_for_lock(output_directory: epath.Path) -> Iterator[None]:
    """Waits for other exports to `output_directory`. The lock file is outside it, because users publish it."""
    lock_path = output_directory.with_name(f".{output_directory.name}.lock")
    with contextlib.ExitStack() as stack:
        has_logged = False
        while True:
            try:
                stack.enter_context(lock.lock_directory(lock_path))
                break
            except lock.LockHeldError:
                if not has_logged:
                    logger.info(f"Waiting for another export to {output_directory}")
                has_logged = True
            time.sleep(_LOCK_RETRY_SECONDS)
        yield


def _upgrade_legacy_manifests(
    hf: ExportDirectory, orbax: ExportDirectory, source: SourceModel, params: PyTree, description: Mapping[str, bytes]
) -> dict[ExportDirectory, str | None]:
    """Adds `files`, in memory, to each manifest of version 0.1.0, and returns the weights digest of each such export.

    `files` lists only unedited files: description files whose content can be regenerated, and the weight files if
    `hf` and `orbax` have the same digest.
    """
    legacy_exports = [export for export in (hf, orbax) if export.manifest and "files" not in export.manifest]
    digests = {export: export.manifest.get("weights_digest") for export in (hf, orbax)}
    if hf in legacy_exports:
        digests[hf] = safetensor_files.read_weights_digest(hf.path) if hosts.is_leader() else None
    if orbax in legacy_exports:
        digests[orbax] = _read_orbax_digest(orbax.path, params)
    for export in legacy_exports if hosts.is_leader() else ():
        contents = [*description.items(), *list_legacy_contents(source, export.manifest.get("step", 0))]
        names = [name for name, content in contents if _has_content(export.path / name, content)]
        if digests[hf] and digests[hf] == digests[orbax]:
            names += _list_generated_weight_files(export, is_orbax=export is orbax)
        export.manifest["files"] = {name: compute_signature(export.path / name) for name in names}
    return {export: digests[export] for export in legacy_exports}


def _has_content(path: epath.Path, content: bytes) -> bool:
    """JSON is compared by value, because the order of the keys that `transformers` fills in depends on its version."""
    parse = json.loads if path.suffix == ".json" else bytes
    try:
        return path.exists() and parse(path.read_bytes()) == parse(content)
    except ValueError:
        return False


def _list_generated_weight_files(export: ExportDirectory, is_orbax: bool) -> list[str]:
    if not is_orbax:
        return safetensor_files.list_checkpoint_files(export.path)
    return [name for name in export.list_weight_files() if orbax_files.is_output_name(name.partition("/")[2])]


def _read_orbax_digest(directory: epath.Path, params: PyTree) -> str | None:
    """Returns the digest of the Orbax export in `directory`, or None if it has no readable tree like `params`."""
    try:
        dtype = files.read_json(directory / "config.json").get("dtype", "float32")
        mesh = jax.tree.leaves(params)[0].sharding.mesh
        subtrees = layout.split_leaves(layout.get_sharded_shapes(params, mesh, dtype))
        return safetensor_files.compute_weights_digest(
            orbax_files.read_orbax(directory / ORBAX_WEIGHTS, subtree, is_subtree=True) for subtree in subtrees
        )
    except UserError:
        return None
