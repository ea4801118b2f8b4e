"""The reference implementation of both kernels, with full score matrices in float32, for `check` and the tests."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rpt_jax.distributed.hardware import BlockSizes
from rpt_jax.forest import Forest
from rpt_jax.kernels.common import MASK_VALUE, AttentionOutput, Pages, contract


def forest_attention(q: Array, k: Array, v: Array, forest: Forest, block_sizes: BlockSizes, window: int = 0) -> Array:
    key_indices = jnp.arange(len(q))
    query_indices = jnp.arange(len(q))[:, None]
    mask = (key_indices <= query_indices) & (query_indices < jnp.asarray(forest.ends))
    if window:
        positions = jnp.asarray(forest.positions)
        mask &= positions[:, None] - positions < window
    return _compute_attention("qhgd,khd->hgqk", "hgqk,khd->qhgd", q, k, v, mask).output.astype(q.dtype)


def paged_attention(
    q: Array, key_pages: Pages, value_pages: Pages, page_table: Array, lengths: Array, block_sizes: BlockSizes
) -> AttentionOutput:
    def gather_pages(pages: Pages) -> Array:
        return pages[page_table].swapaxes(1, 2).reshape(*q.shape[:2], -1, q.shape[-1])

    k, v = gather_pages(key_pages), gather_pages(value_pages)
    mask = jnp.arange(k.shape[2]) < lengths[:, None, None, None]
    return _compute_attention("shqd,shkd->shqk", "shqk,shkd->shqd", q, k, v, mask)


def _compute_attention(
    score_equation: str, output_equation: str, q: Array, k: Array, v: Array, mask: Array
) -> AttentionOutput:
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    scores = jnp.where(mask, contract(score_equation, q, k) * q.shape[-1] ** -0.5, MASK_VALUE)
    return AttentionOutput(contract(output_equation, jax.nn.softmax(scores), v), jax.nn.logsumexp(scores, axis=-1))
