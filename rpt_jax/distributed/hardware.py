"""Device-dependent values: block sizes, compiler options, the compute dtype, memory and peak throughput."""

import functools
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class BlockSizes:
    """Sizes that change speed and memory but not results."""

    attention: int  # Queries and keys per attention block.
    row_multiple: int  # Of `attention`. Forest rows are padded to a multiple of it, and each length is a program.
    head_chunk: int  # Tokens per device in a chunk of the output head.
    microbatch: int  # Tokens per device in a forward or backward pass.
    page_size: int  # Tokens per KV page.
    queries: int  # Queries per KV head in a block of the XLA backend's paged attention.
    max_slots: int  # The maximum decode batch size.
    slot_multiple: int  # The decode batch shrinks in multiples of this as rollouts finish. Each size is a program.
    decode_chunk: int  # Decode steps between synchronizations with the host.
    tail_slot_counts: tuple[int, ...] = ()  # Batch sizes below `slot_multiple`, where those are still faster.
    lane_count: int = 1  # The device pads an array's last axis to a multiple of this.
    unstack_threshold: float = math.inf  # Decoding uses an unstacked copy of layer matrices with more elements.
    unrolls_decode_layers: bool = False  # Every slice of a stacked array is then static, but compilation is slower.
    has_static_decode_loop: bool = False  # A chunk then runs all its steps, and has no branch that waits for data.

    @property
    def inference_row_multiple(self) -> int:
        """Scoring and evaluation fill all rows but their last, so they need fewer lengths."""
        return self.row_multiple * (1 if self.microbatch <= self.row_multiple else 2)

    def minimize_programs(self) -> Self:
        """Returns sizes with one row length and decode batch size, for a model that runs faster than it compiles."""
        row_length = 2 * self.row_multiple
        return replace(
            self, row_multiple=row_length, microbatch=row_length, slot_multiple=self.max_slots, tail_slot_counts=()
        )


BLOCK_SIZES = {
    "cpu": BlockSizes(
        attention=64,
        row_multiple=256,
        head_chunk=128,
        microbatch=2048,
        page_size=64,
        queries=48,
        max_slots=64,
        slot_multiple=8,
        decode_chunk=8,
        tail_slot_counts=(2, 4),
        unstack_threshold=2**18,
    ),
    "gpu": BlockSizes(
        attention=1024,
        row_multiple=2048,
        head_chunk=2048,
        microbatch=8192,
        page_size=128,
        queries=1024,
        max_slots=512,
        slot_multiple=64,
        decode_chunk=32,
    ),
    "tpu": BlockSizes(
        attention=512,
        row_multiple=1024,
        head_chunk=1024,
        microbatch=8192,
        page_size=256,
        queries=1024,
        max_slots=512,
        slot_multiple=32,
        decode_chunk=32,
        lane_count=128,
    ),
}

# With these, cuBLAS reads each layer's matrices directly from the stacked array. Otherwise XLA first copies them.
COMPILER_OPTIONS = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_dot_merger_threshold_mb": 0,
    "xla_gpu_enable_dynamic_slice_fusion": True,
}


def jit_with_model(donate: str | tuple[str, ...] = (), static: tuple[str, ...] = ()) -> Callable[..., Any]:
    """Returns a `jax.jit` decorator with the static arguments `model` and `static`, and the donated ones `donate`."""
    return functools.partial(
        jax.jit, static_argnames=("model", *static), donate_argnames=donate, compiler_options=COMPILER_OPTIONS
    )


class Device(NamedTuple):
    platform: str
    memory: int  # Usable bytes.
    compute_capability: float = 0  # 0 unless it is an NVIDIA GPU.


def resolve_dtype(requested_dtype: str, device: Device) -> str:
    """Resolves "auto" to bfloat16, except on devices that emulate it: CPUs, and GPUs below compute capability 8."""
    if requested_dtype != "auto":
        return requested_dtype
    return "float32" if device.platform == "cpu" or 0 < device.compute_capability < 8 else "bfloat16"


def get_local_device() -> Device:
    """Returns the properties of this host's first device. CPU devices divide the host's memory equally."""
    device = jax.local_devices()[0]
    if memory_stats := device.memory_stats():
        memory = memory_stats["bytes_limit"]
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()
    return Device(device.platform, memory, float(device.compute_capability) if "cuda" in str(device) else 0)


@functools.cache
def measure_matmul_flops(dtype: str) -> float:
    """Returns the measured FLOP/s of one device in a large matmul of `dtype`."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    matmul = jax.jit(lambda a, b: jnp.matmul(a, b, precision="highest" if dtype == "float32" else None))
    return 2 * size**3 / measure_min_seconds(lambda: matmul(matrix, matrix))


class Ceilings(NamedTuple):
    """The peak compute and memory bandwidth of one device, as in a roofline model."""

    flops_per_second: float
    bytes_per_second: float


def measure_ceilings(dtype: str) -> Ceilings:
    """Measures one device's FLOP/s in a large matmul of `dtype`, and its bandwidth in a sum over 1 GiB."""
    values = jnp.ones((2**14, 2**14), jnp.float32)
    sum_rows = jax.jit(lambda values: values.sum(-1))
    return Ceilings(measure_matmul_flops(dtype), values.nbytes / measure_min_seconds(lambda: sum_rows(values)))


def measure_min_seconds(function: Callable[[], jax.Array]) -> float:
    """Returns the seconds per call in the fastest of four rounds. Each queues four calls, to hide dispatch latency."""

    def time_round() -> float:
        start_time = time.perf_counter()
        jax.block_until_ready([function() for _ in range(4)])
        return (time.perf_counter() - start_time) / 4

    return min(time_round() for _ in range(4))
