"""Pallas kernels for TPUs. Other platforms run them in interpret mode, which is slow but allows testing."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Int

from rpt_jax.distributed.hardware import BlockSizes
from rpt_jax.forest import Forest
from rpt_jax.kernels import paths
from rpt_jax.kernels.common import MASK_VALUE, AttentionOutput, Pages, contract

_LANE_COUNT = 128
_SUBLANE_COUNT = 16
_MAX_PATHS_PER_BUFFER = 32
_CORE_COUNT = 2  # Of a v4 or v5p chip. Other chips run the two halves of a grid in turn.
_PAGES_PER_STEP = 2  # With 8 KV heads in float32, their double buffers take 8 MiB of VMEM.


def _call_kernel(kernel: Callable[..., Any], *inputs: Array) -> Any:
    """Calls `kernel` compiled on a TPU, and in interpret mode on any other platform."""
    return jax.lax.platform_dependent(
        *inputs, tpu=functools.partial(kernel, interpret=False), default=functools.partial(kernel, interpret=True)
    )


def forest_attention(q: Array, k: Array, v: Array, forest: Forest, block_sizes: BlockSizes, window: int = 0) -> Array:
    block_size = max(block_sizes.attention, _LANE_COUNT)
    buffer_length = pl.cdiv(len(q), block_size) * block_size
    attend = functools.partial(_call_kernel, functools.partial(_attend_packed, block_size, window))
    return paths.forest_attention(paths.PackedKernel(attend, buffer_length, _MAX_PATHS_PER_BUFFER), q, k, v, forest)


def _attend_packed(
    block_size: int, window: int, lengths: Array, q: Array, k: Array, v: Array, *, interpret: bool
) -> Array:
    """Returns causal splash attention over concatenated sequences of `lengths` tokens."""
    token_count, _, query_head_count, head_dim = q.shape
    shape = token_count, token_count
    head_mask = splash.LocalMask(shape, (window - 1, 0), 0) if window else splash.CausalMask(shape)
    mask = splash.MultiHeadMask([head_mask] * query_head_count)
    splash_block_sizes = splash.BlockSizes(
        block_q=block_size,
        block_kv=block_size,
        block_q_dkv=block_size,
        block_kv_dkv=block_size,
        block_q_dq=block_size,
        block_kv_dq=block_size,
    )
    kernel = splash.make_splash_mqa_single_device(mask, block_sizes=splash_block_sizes, interpret=interpret)
    segment_ids = jnp.sum(jnp.cumsum(lengths) <= jnp.arange(token_count)[:, None], axis=-1)
    _skip_blocks_between_segments(kernel, segment_ids.reshape(-1, block_size))
    attend = jax.vmap(functools.partial(kernel, segment_ids=splash.SegmentIds(segment_ids, segment_ids)))
    head_major_inputs = [jnp.moveaxis(x, 0, -2) for x in (q * head_dim**-0.5, k, v)]
    return jnp.moveaxis(attend(*head_major_inputs), -2, 0)


def _skip_blocks_between_segments(kernel: Any, segment_ids: Int[Array, "block token"]) -> None:
    """Makes `kernel` skip each pair of a query block and a key block that have no segment in common.

    Splash skips only the blocks that its static mask excludes, but its `block_mask` is an array and can be dynamic.
    """
    first_segment_ids = segment_ids[:, 0]
    last_segment_ids = segment_ids[:, -1]
    block_indices = jnp.arange(len(segment_ids))

    def prune_blocks(mask_info: Any, query_blocks: Array, key_blocks: Array) -> Any:
        overlaps = first_segment_ids[query_blocks] <= last_segment_ids[key_blocks]
        return mask_info._replace(block_mask=mask_info.block_mask * overlaps)

    kernel.fwd_mask_info = prune_blocks(kernel.fwd_mask_info, block_indices[:, None], kernel.fwd_mask_info.data_next)
    kernel.dq_mask_info = prune_blocks(kernel.dq_mask_info, block_indices[:, None], kernel.dq_mask_info.data_next)
    kernel.dkv_mask_info = prune_blocks(kernel.dkv_mask_info, kernel.dkv_mask_info.data_next, block_indices)


def paged_attention(
    q: Array, key_pages: Pages, value_pages: Pages, page_table: Array, lengths: Array, block_sizes: BlockSizes
) -> AttentionOutput:
    """Unlike JAX's paged kernel, this returns the logsumexp, which lets a group attend to its prompt in one call."""
    query_count = q.shape[2]
    padded_q = jnp.pad(q, ((0, 0), (0, 0), (0, -query_count % _SUBLANE_COUNT), (0, 0)))
    padded_outputs = _call_kernel(_attend_paged, padded_q, key_pages, value_pages, page_table, lengths)
    numerator, max_score, denominator = (output[:, :, :query_count] for output in padded_outputs)
    return AttentionOutput(numerator / denominator[..., :1], max_score[..., 0] + jnp.log(denominator[..., 0]))


def _attend_paged(
    q: Array, key_pages: Pages, value_pages: Pages, page_table: Array, lengths: Array, *, interpret: bool
) -> list[Array]:
    """Returns the online softmax's numerator, maximum score and denominator, the last two broadcast over lanes.

    Sequences alternate between two halves of the grid, which run at once on a chip with two cores. A half has one step
    per `_PAGES_PER_STEP` pages in use, so the run time is proportional to the sum of `lengths`.
    """
    sequence_count, page_size = len(q), key_pages.shape[-2]
    sequence_padding = 0, -sequence_count % _CORE_COUNT
    q = jnp.pad(q, (sequence_padding, (0, 0), (0, 0), (0, 0)))
    page_table = jnp.pad(page_table, (sequence_padding, (0, -page_table.shape[1] % _PAGES_PER_STEP)))
    schedule_steps = jax.vmap(
        functools.partial(_schedule_steps, page_table, jnp.pad(lengths, sequence_padding), page_size)
    )
    step_counts, *schedule = schedule_steps(jnp.arange(_CORE_COUNT))
    max_steps = schedule[0].shape[1]

    def make_sequence_spec(last_dim: int) -> pl.BlockSpec:
        block_shape = (None, *q.shape[1:3], last_dim)
        return pl.BlockSpec(block_shape, lambda core, step, indices, *_: (indices[core * max_steps + step], 0, 0, 0))

    def make_page_spec(offset: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, *key_pages.shape[1:]),
            lambda core, step, _, __, ids: (ids[(core * max_steps + step) * _PAGES_PER_STEP + offset], 0, 0, 0),
        )

    output_dims = q.shape[-1], _LANE_COUNT, _LANE_COUNT
    kernel = pl.pallas_call(
        functools.partial(_accumulate_pages, max_steps),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(_CORE_COUNT, jnp.maximum(step_counts.max(), 1)),
            in_specs=[make_sequence_spec(q.shape[-1]), *[list(map(make_page_spec, range(_PAGES_PER_STEP)))] * 2],
            out_specs=[make_sequence_spec(last_dim) for last_dim in output_dims],
        ),
        out_shape=[jax.ShapeDtypeStruct((*q.shape[:3], last_dim), jnp.float32) for last_dim in output_dims],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
    )
    outputs = kernel(*map(jnp.ravel, schedule), q, [key_pages] * _PAGES_PER_STEP, [value_pages] * _PAGES_PER_STEP)
    return [output[:sequence_count] for output in outputs]


def _schedule_steps(page_table: Array, lengths: Array, page_size: int, core: Array) -> tuple[Array, ...]:
    """Returns the core's number of steps, and each step's sequence, remaining length and pages."""
    page_table, lengths = (array.reshape(-1, _CORE_COUNT, *array.shape[1:])[:, core] for array in (page_table, lengths))
    step_pages = page_table.reshape(len(lengths), -1, _PAGES_PER_STEP)
    remaining_lengths = lengths[:, None] - jnp.arange(step_pages.shape[1]) * _PAGES_PER_STEP * page_size
    step_count, steps = jnp.sum(remaining_lengths > 0), jnp.arange(remaining_lengths.size)
    # A core that has finished repeats its last step with no keys, which fetches nothing.
    used_indices = jnp.flatnonzero(remaining_lengths > 0, size=len(steps))[
        jnp.clip(steps, 0, jnp.maximum(step_count - 1, 0))
    ]
    rows, columns = jnp.divmod(used_indices, step_pages.shape[1])
    remaining_lengths = jnp.where(steps < step_count, remaining_lengths[rows, columns], 0)
    # So does a page past a sequence's end, which takes the ID that its position had in the step before.
    is_needed = jnp.arange(_PAGES_PER_STEP) * page_size < remaining_lengths[:, None]
    last_needed_steps = jax.lax.cummax(steps[:, None] * is_needed)
    page_ids = jnp.take_along_axis(step_pages[rows, columns], last_needed_steps, axis=0)
    return step_count, rows * _CORE_COUNT + core, remaining_lengths, page_ids


def _accumulate_pages(
    max_steps: int, sequence_indices: Any, remaining_lengths: Any, _: Any, q: Any, keys: Any, values: Any, *outputs: Any
) -> None:
    """Adds a step's pages to the online softmax in `outputs`, which stay in VMEM until the next sequence begins."""
    step = pl.program_id(1)
    index, page_size = pl.program_id(0) * max_steps + step, keys[0].shape[1]

    @pl.when((step == 0) | (sequence_indices[index] != sequence_indices[jnp.maximum(index - 1, 0)]))
    def initialize_outputs() -> None:
        for output, initial_value in zip(outputs, (0.0, MASK_VALUE / 2, 0.0), strict=True):
            output[...] = jnp.full(output.shape, initial_value)

    for offset, (k, v) in enumerate(zip(keys, values, strict=True)):
        key_count = remaining_lengths[index] - offset * page_size
        pl.when(key_count > 0)(functools.partial(_accumulate_page, key_count, q, k, v, *outputs))


def _accumulate_page(
    key_count: Array, q: Any, k: Any, v: Any, numerator: Any, max_score: Any, denominator: Any
) -> None:
    kv_head_count, _, head_dim = k.shape
    for head in range(kv_head_count):
        scores = contract("qd,kd->qk", q[head], k[head], jnp.float32) * head_dim**-0.5
        scores = jnp.where(jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1) < key_count, scores, MASK_VALUE)
        new_max_score = jnp.maximum(max_score[head], scores.max(-1, keepdims=True))
        exp_scores = jnp.exp(scores - new_max_score[:, :1])
        correction = jnp.exp(max_score[head] - new_max_score)
        page_numerator = contract("qk,kd->qd", exp_scores.astype(v.dtype), v[head], jnp.float32)
        numerator[head] = numerator[head] * correction[:, :1] + page_numerator
        denominator[head] = denominator[head] * correction + exp_scores.sum(-1, keepdims=True)
        max_score[head] = new_max_score
