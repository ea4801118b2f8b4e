"""Excludes rpt_jax's output from a source's files: run directories and the cache."""

import contextlib
import os
import posixpath
import re

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from rpt_jax import files

_RUN_ENTRY = re.compile(
    r"checkpoints|eval|export(\.partial)?|index|ledger|model|price|profile|reference|rollouts|tensorboard|wandb|zeroshot"
    r"|control_\d+_steps_rate_.*"
    r"|(config|document|ledger|patterns|price|scaling|templates|wandb)\.json|metrics\.jsonl|report\.html|scaling\.svg"
    r"|compare\.(json|csv|md|tex)|sweep\.json"
)
_CACHE_ENTRY = re.compile("digests|indexes|programs")
# Every command's first output matches one of these. `train` writes `.lock` and `index/` before `config.json`, and the
# other commands write no `config.json`.
_RUN_FILE_CONTENTS = {
    ".lock": rb"\A[0-9a-f]{32} \d+",
    "config.json": rb'(?s)"format_version".*"fingerprints"',
    "sweep.json": rb'\A{\s*"sweep_runs"',
    "patterns.json": rb'\A{\s*"step": \d+,\s*"kinds"',
    "compare.json": rb'\A{\s*"differing_keys"',
    "templates.json": rb'\A{\s*"samples": \d+,\s*"templates"',
}
_RUN_FILE_NAMES = {
    "eval": r"step_\d{6}(_[0-9a-f]{8})?\.json",
    "index": r"0{6}\.safetensors",
    "ledger": r"\d+_[0-9a-f]{8}\.jsonl",
    "zeroshot": r".*_(direct|reasoning)_[0-9a-f]{8}\.jsonl?",
}
_MAX_PROBE_BYTES = 2**18


def drop_output_files(filesystem: AbstractFileSystem, root: str, paths: list[str]) -> list[str]:
    """Returns `paths`, which are relative to `root`, without those in a run directory or in the cache.

    If `root` itself is one of these, only the entries that rpt_jax writes there are dropped.
    """
    candidate_directories = {
        "/".join(parts[:depth])
        for parts in (path.split("/") for path in paths)
        for depth, name in enumerate(parts)
        if _RUN_ENTRY.fullmatch(name)
    }
    entry_patterns = {
        name: _RUN_ENTRY for name in candidate_directories if _is_run_directory(filesystem, posixpath.join(root, name))
    }
    entry_patterns[_get_relative_cache_path(filesystem, root)] = _CACHE_ENTRY
    root_entries = entry_patterns.pop("", None)
    prefixes = tuple(f"{name}/" for name in entry_patterns)
    return [
        path
        for path in paths
        if not path.startswith(prefixes) and not (root_entries and root_entries.fullmatch(path.partition("/")[0]))
    ]


def _get_relative_cache_path(filesystem: AbstractFileSystem, root: str) -> str:
    """Returns the cache's path relative to `root`. It starts with `..` if the cache is not under `root`."""
    cache = str(files.get_cache_directory())
    if isinstance(filesystem, LocalFileSystem) == ("://" in cache):
        return ".."
    if "://" in cache:
        relative_path = posixpath.relpath(f"/{cache.partition('://')[2]}", f"/{root}")
    else:
        relative_path = os.path.relpath(os.path.realpath(cache), os.path.realpath(root))
    return "" if relative_path == "." else relative_path


def _is_run_directory(filesystem: AbstractFileSystem, directory: str) -> bool:
    for name, pattern in _RUN_FILE_CONTENTS.items():
        with contextlib.suppress(OSError), filesystem.open(posixpath.join(directory, name), "rb") as file:
            if re.search(pattern, file.read(_MAX_PROBE_BYTES)):
                return True
    for name, name_pattern in _RUN_FILE_NAMES.items():
        with contextlib.suppress(OSError):
            paths = filesystem.ls(posixpath.join(directory, name), detail=False)
            if any(re.fullmatch(name_pattern, posixpath.basename(path)) for path in paths):
                return True
    return False
