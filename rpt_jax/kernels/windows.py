"""Sliding windows in the KV cache, from any backend's paged kernel.

A window starts inside a page. The kernel gets the pages after that one, and the page itself is attended with a mask.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rpt_jax.kernels.common import MASK_VALUE, AttentionOutput, Pages, contract

# (q, page table, lengths) -> output. It is a paged kernel with the cache and the block sizes bound.
PagedKernel = Callable[[Array, Array, Array], AttentionOutput]


def attend_after_page(
    kernel: PagedKernel,
    q: Float[Array, "sequence kv_head query head_dim"],
    page_table: Int[Array, "sequence page"],
    starts: Int[Array, "sequence"],
    lengths: Int[Array, "sequence"],
    page_size: int,
) -> AttentionOutput:
    """Attends to the tokens from `starts` to `lengths`, less those in a page that also holds earlier tokens."""
    first_pages = -(-starts // page_size)
    page_indices = first_pages[:, None] + jnp.arange(page_table.shape[1])
    later_pages = jnp.take_along_axis(page_table, page_indices, axis=1, mode="clip")
    later_lengths = jnp.maximum(lengths - first_pages * page_size, 0)
    return kernel(q, later_pages, later_lengths).mask_output(later_lengths[:, None, None] > 0)


def attend_within_page(
    q: Float[Array, "sequence kv_head query head_dim"],
    key_pages: Pages,
    value_pages: Pages,
    page_ids: Int[Array, "sequence"],
    starts: Int[Array, "sequence"],
    lengths: Int[Array, "sequence"],
) -> AttentionOutput:
    """Attends to the tokens that `attend_after_page` leaves out. `page_ids` are the pages that hold `starts`."""
    page_size = key_pages.shape[-2]
    offsets = (starts % page_size)[:, None]
    token_indices = starts[:, None] - offsets + jnp.arange(page_size)
    mask = (offsets > 0) & (starts[:, None] <= token_indices) & (token_indices < lengths[:, None])
    scores = contract("shqd,shkd->shqk", q, key_pages[page_ids], jnp.float32) * q.shape[-1] ** -0.5
    scores = jnp.where(mask[:, None, None], scores, MASK_VALUE)
    output = contract("shqk,shkd->shqd", jax.nn.softmax(scores).astype(q.dtype), value_pages[page_ids], jnp.float32)
    return AttentionOutput(output, jax.nn.logsumexp(scores, axis=-1)).mask_output(mask.any(-1)[:, None, None])
