"""cuDNN's fused attention, for NVIDIA GPUs of compute capability 8.0 (Ampere) or higher.

This is the only module that imports private JAX APIs. It is first imported inside the start-up kernel check, so a JAX
release that breaks it makes `model.attention=auto` fall back to XLA.
"""

import functools
import types
from typing import Any

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused  # JAX has no public API for packed or paged attention.
from jaxtyping import Array

from rpt_jax.distributed.hardware import BlockSizes
from rpt_jax.forest import Forest
from rpt_jax.kernels import paths, xla
from rpt_jax.kernels.common import CUDNN_WORKSPACE_BYTES, AttentionOutput, Pages


def forest_attention(q: Array, k: Array, v: Array, forest: Forest, block_sizes: BlockSizes, window: int = 0) -> Array:
    if not fused.check_compute_capability("9.0"):  # JAX supports packed sequences only on Hopper and later.
        return xla.forest_attention(q, k, v, forest, block_sizes, window)
    buffer_length = 3 * len(q) // 2
    # The backward pass reserves 8 bytes per query element for every path, as if each path filled the packed buffer.
    workspace_bytes_per_path = 8 * buffer_length * q[0].size
    max_paths = min(max(CUDNN_WORKSPACE_BYTES // workspace_bytes_per_path, 4), 32)
    return paths.forest_attention(
        paths.PackedKernel(functools.partial(_attend_packed, window), buffer_length, max_paths), q, k, v, forest
    )


def _attend_packed(window: int, lengths: Array, q: Array, k: Array, v: Array) -> Array:
    token_count, _, _, head_dim = q.shape
    offsets = jnp.cumulative_sum(lengths, include_initial=True)[None]
    output = fused.dot_product_attention(
        q.reshape(1, token_count, -1, head_dim),
        k[None],
        v[None],
        q_seqlen=lengths[None],
        kv_seqlen=lengths[None],
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=head_dim**-0.5,
        mask_type=fused.MaskType.PADDING_CAUSAL,
        sliding_window_length=window or None,
    )
    return output.reshape(q.shape)


def paged_attention(
    q: Array, key_pages: Pages, value_pages: Pages, page_table: Array, lengths: Array, block_sizes: BlockSizes
) -> AttentionOutput:
    sequence_count, _, query_count, head_dim = q.shape
    cudnn_page_table = page_table[:, None, :, None]
    # Up to 16 queries are passed as heads of one token, for which cuDNN selects a kernel that parallelizes over keys.
    query_length = 1 if query_count <= 16 else query_count
    output, logsumexp = _skip_layout_check(fused.paged_attention)(
        q.reshape(sequence_count, -1, query_length, head_dim),
        key_pages,
        value_pages,
        jnp.where(lengths > 0, query_length, 0),
        lengths,
        cudnn_page_table,
        cudnn_page_table,
        scale=head_dim**-0.5,
        mask_type=fused.MaskType.PADDING,
        qkv_layout="BNTH",
        return_residual=True,
    )
    return AttentionOutput(output.reshape(q.shape), logsumexp.reshape(q.shape[:-1]))


def _skip_layout_check(function: Any) -> Any:
    """Returns a copy of JAX's `function` that skips `check_layout`. JAX itself is not modified.

    That check requires as many pages as the page table has entries. A shared KV cache has more, which cuDNN accepts.
    """
    namespace = function.__globals__ | {"check_layout": lambda *_: None}
    unchecked_function = types.FunctionType(function.__code__, namespace, argdefs=function.__defaults__)
    unchecked_function.__kwdefaults__ = function.__kwdefaults__
    return unchecked_function
