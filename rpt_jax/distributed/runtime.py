"""Process-wide set-up. Commands call it; importing the package changes nothing."""

import ctypes
import functools
import importlib.util
import logging
import os
import platform
import re

import jax

from rpt_jax import files, logs
from rpt_jax.config.options import ClusterConfig
from rpt_jax.distributed import cluster, hosts

# Parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_XLA_CACHES_OPTION = "jax_persistent_cache_enable_xla_caches"
_XLA_CACHES_DEFAULT = "xla_gpu_per_fusion_autotune_cache_dir"


def initialize_runtime(config: ClusterConfig) -> None:
    """Configures malloc, logging, `jax.distributed` and the compilation cache. Call it before any JAX computation."""
    # malloc must be configured before JAX starts its threads, so `jax.devices()` cannot be called yet.
    has_accelerator_support = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if jax.config.values["jax_platforms"] == "cpu" or not has_accelerator_support:
        _configure_malloc()
    logging.getLogger("absl").addFilter(_is_relevant_record)
    cluster.join_cluster(config)
    if jax.distributed.is_initialized() and not hosts.is_leader():  # The leader logs the same messages.
        logs.PACKAGE_LOGGER.setLevel(logging.ERROR)
    _configure_compilation_cache()


def _configure_compilation_cache() -> None:
    """Sets the options of JAX's persistent compilation cache that the user has not set."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(files.get_cache_directory() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    # JAX puts XLA's GPU caches under `jax_compilation_cache_dir`, but XLA can open only local paths.
    is_remote = files.is_remote(files.as_path(jax.config.values["jax_compilation_cache_dir"]))
    is_user_set = (
        _XLA_CACHES_OPTION.upper() in os.environ or jax.config.values[_XLA_CACHES_OPTION] != _XLA_CACHES_DEFAULT
    )
    if is_remote and not is_user_set:
        jax.config.update(_XLA_CACHES_OPTION, "none")


def _is_relevant_record(record: logging.LogRecord) -> bool:
    """Filters out Orbax's warnings about read-only checkpoints, and about the intended wait for step 0's save."""
    return not re.search("read.only|Waiting for previous save", record.getMessage())


@functools.cache
def _configure_malloc() -> None:
    """Makes glibc reuse large blocks. XLA's CPU programs otherwise fault in gigabytes of new pages per call."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # Other arenas use mmap for large blocks regardless of M_MMAP_MAX.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
