"""The `sweep` command. Its runs share one process, and so their compiled programs."""

import dataclasses
import gc
import json
import logging
import os

from ml_collections import ConfigDict

from rpt_jax import files, terminal
from rpt_jax.assembly.experiment import resolve_dtype_option
from rpt_jax.commands.compare import compare
from rpt_jax.commands.train import train
from rpt_jax.config.sweep import SweepEntry, expand_sweep
from rpt_jax.config.validation import freeze_config
from rpt_jax.distributed import hosts, runtime
from rpt_jax.errors import UserError
from rpt_jax.pretrained.export_directory import MANIFEST_FILE
from rpt_jax.storage import ownership
from rpt_jax.storage.run_directory import RunDirectory

logger = logging.getLogger(__name__)


def sweep(config: ConfigDict, workdir: str | os.PathLike[str], index: int | None = None) -> list[str]:
    """Trains each entry of the config's sweep, or only the one at `index`. Run again, it resumes.

    Once all are finished, it compares them in `workdir/comparison`. Returns the run directories of all entries.
    """
    entries = expand_sweep(config)
    if index is not None and not 0 <= index < len(entries):
        raise UserError(f"--index={index}, but the sweep's entries are 0 to {len(entries) - 1}.")
    runtime.initialize_runtime(freeze_config(entries[0].options.to_dict()).cluster)
    directory = RunDirectory(files.as_path(workdir))
    directory.write_result("sweep", {"sweep_runs": [entry.name for entry in entries]})
    paths = [str(directory.path / entry.name) for entry in entries]
    logger.info(terminal.format_table([["run", "index"], *([e.name, str(i)] for i, e in enumerate(entries))]))
    failures = []
    for entry_index in range(len(entries)) if index is None else [index]:
        entry, path = entries[entry_index], paths[entry_index]
        is_finished = _is_finished(entry, path)
        logger.info(f"\nSweep entry {entry_index}: {entry.name}" + " is finished" * is_finished)
        try:
            if not is_finished:
                train(entry.options, path)
        except UserError as error:  # One diverged run must not stop the others.
            failures.append(f"{entry.name}: {error}")
            logger.warning(failures[-1])
        gc.collect()  # Reference cycles may hold the last run's device memory.
    if failures:
        raise UserError(f"{len(failures)} of the sweep's runs failed. The same command retries them. {failures[0]}")
    has_evaluations = all(entry.options.eval.positions for entry in entries)
    if has_evaluations and all(map(_is_finished, entries, paths)) and hosts.is_leader():
        try:
            compare(paths, directory.path / "comparison")
        except UserError as error:
            logger.warning(f"The runs are finished, but were not compared. {error}")
    return paths


def _is_finished(entry: SweepEntry, path: str) -> bool:
    """Returns whether the run has the entry's config and its last export, which follows its last evaluation."""
    run = RunDirectory(files.as_path(path))
    manifest_path = run.export / "orbax" / MANIFEST_FILE
    is_finished = manifest_path.exists()
    if is_finished:
        expected = json.loads(
            json.dumps(dataclasses.asdict(resolve_dtype_option(freeze_config(entry.options.to_dict()))))
        )
        is_same_config = run.config.read_config() | {"cluster": None} == expected | {"cluster": None}
        is_finished = (
            is_same_config and ownership.read_json_object(manifest_path).get("step") == entry.options.train.steps
        )
    return hosts.broadcast_json(is_finished)
