"""Blockwise attention with an online softmax, in pure XLA. Fully masked blocks are skipped."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from rpt_jax.distributed.hardware import BlockSizes
from rpt_jax.forest import Forest
from rpt_jax.kernels.common import MASK_VALUE, SAVED_ACTIVATION, AttentionOutput, Pages, contract


def forest_attention(q: Array, k: Array, v: Array, forest: Forest, block_sizes: BlockSizes, window: int = 0) -> Array:
    row_length, kv_head_count, query_head_count, head_dim = q.shape
    block_size = block_sizes.attention
    block_count = row_length // block_size

    def split_blocks(x: Array) -> Array:
        """The query heads of one KV head become rows of the same matmul."""
        head_major = x.reshape(block_count, block_size, kv_head_count, -1, head_dim).swapaxes(1, 2)
        return head_major.reshape(block_count, kv_head_count, -1, head_dim)

    q_blocks, k_blocks, v_blocks = map(split_blocks, (q, k, v))
    blocks = _ForestBlocks(*(jnp.reshape(array, (-1, block_size)) for array in (forest.ends, forest.positions)))
    output = _attend_blockwise(window, q_blocks, k_blocks, v_blocks, blocks)
    return output.reshape(-1, kv_head_count, block_size, query_head_count, head_dim).swapaxes(1, 2).reshape(q.shape)


def paged_attention(
    q: Array, key_pages: Pages, value_pages: Pages, page_table: Array, lengths: Array, block_sizes: BlockSizes
) -> AttentionOutput:
    """Processes sequences in blocks. The loop bounds depend on `lengths`, not on the shape of `page_table`."""
    sequence_count, _, query_count, _ = q.shape
    page_size = key_pages.shape[-2]
    block_size = min(sequence_count, max(block_sizes.queries // query_count, 1))

    def attend_block(block_index: Array, outputs: AttentionOutput) -> AttentionOutput:
        start = block_index * block_size  # Dynamic slices are clamped, so the last block may repeat some sequences.
        block_q, block_page_table, block_lengths = (
            jax.lax.dynamic_slice_in_dim(x, start, block_size) for x in (q, page_table, lengths)
        )

        def attend_page(page_index: Array, softmax: _OnlineSoftmax) -> _OnlineSoftmax:
            mask = page_index * page_size + jnp.arange(page_size) < block_lengths[:, None, None, None]
            page_ids = block_page_table[:, page_index]
            return softmax.add_keys(block_q, key_pages[page_ids], value_pages[page_ids], mask)

        page_count = (block_lengths.max() + page_size - 1) // page_size
        softmax = jax.lax.fori_loop(0, page_count, attend_page, _OnlineSoftmax.make_empty(block_q.shape))
        write_block = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write_block, outputs, softmax.compute_output())

    active_end = jnp.max(jnp.where(lengths > 0, jnp.arange(sequence_count) + 1, 0))
    initial_outputs = AttentionOutput(jnp.zeros(q.shape), jnp.zeros(q.shape[:-1]))
    return jax.lax.fori_loop(0, (active_end + block_size - 1) // block_size, attend_block, initial_outputs)


class _OnlineSoftmax(NamedTuple):
    """Running attention over the keys added so far. Both sums are scaled by `exp(-max_score)`."""

    max_score: Float[Array, "*batch query"]
    denominator: Float[Array, "*batch query"]
    numerator: Float[Array, "*batch query head_dim"]

    @classmethod
    def make_empty(cls, query_shape: tuple[int, ...]) -> "_OnlineSoftmax":
        return cls(jnp.full(query_shape[:-1], MASK_VALUE / 2), jnp.zeros(query_shape[:-1]), jnp.zeros(query_shape))

    def add_keys(self, q: Array, k: Array, v: Array, mask: Bool[Array, "*#batch #query key"]) -> "_OnlineSoftmax":
        scores = _compute_scores(q, k, mask)
        max_score = jnp.maximum(self.max_score, scores.max(-1))
        exp_scores = jnp.exp(scores - max_score[..., None])
        correction = jnp.exp(self.max_score - max_score)
        block_numerator = contract("...qk,...kd->...qd", exp_scores.astype(v.dtype), v, jnp.float32)
        return _OnlineSoftmax(
            max_score=max_score,
            denominator=self.denominator * correction + exp_scores.sum(-1),
            numerator=self.numerator * correction[..., None] + block_numerator,
        )

    def compute_output(self) -> AttentionOutput:
        return AttentionOutput(self.numerator / self.denominator[..., None], self.max_score + jnp.log(self.denominator))


def _compute_scores(q: Array, k: Array, mask: Array) -> Array:
    return jnp.where(mask, contract("...qd,...kd->...qk", q, k, jnp.float32) * q.shape[-1] ** -0.5, MASK_VALUE)


class _ForestBlocks(NamedTuple):
    ends: Int[Array, "block token"]
    positions: Int[Array, "block token"]


def _fold_key_blocks(
    blocks: _ForestBlocks,
    window: int,
    query_block: Array,
    query_count: int,
    update_carry: Callable[..., Any],
    carry: Any,
) -> Any:
    """Folds `update_carry(carry, key_block, mask)` over the key blocks that are not fully masked for `query_block`."""
    ends, positions = blocks
    block_count, block_size = ends.shape
    # The queries that descend from a key of an earlier block are the first ones of the query block.
    descendant_counts = jnp.minimum(ends - query_block * block_size, block_size)
    is_seen = descendant_counts > 0
    if window:
        is_seen &= jax.lax.cummin(positions[query_block])[descendant_counts - 1] - positions < window
    is_attended = (jnp.arange(block_count) <= query_block) & is_seen.any(-1)
    key_blocks = jnp.flatnonzero(is_attended, size=block_count)
    query_offsets = jnp.arange(query_count)[:, None] // (query_count // block_size)
    query_indices = query_block * block_size + query_offsets

    def process_block(iteration: Array, carry: Any) -> Any:
        key_block = key_blocks[iteration]
        mask = (key_block * block_size + jnp.arange(block_size) <= query_indices) & (query_indices < ends[key_block])
        if window:
            mask &= positions[query_block, query_offsets] - positions[key_block] < window
        return update_carry(carry, key_block, mask)

    return jax.lax.fori_loop(0, is_attended.sum(), process_block, carry)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_blockwise(
    window: int, q: Float[Array, "block kv_head query head_dim"], k: Array, v: Array, blocks: _ForestBlocks
) -> Array:
    return _attend_forward(window, q, k, v, blocks)[0]


def _attend_forward(window: int, q: Array, k: Array, v: Array, blocks: _ForestBlocks) -> tuple[Array, Any]:
    def attend_query_block(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        query_block, q = inputs

        def add_key_block(softmax: _OnlineSoftmax, key_block: Array, mask: Array) -> _OnlineSoftmax:
            return softmax.add_keys(q, k[key_block], v[key_block], mask)

        softmax = _fold_key_blocks(
            blocks, window, query_block, q.shape[1], add_key_block, _OnlineSoftmax.make_empty(q.shape)
        )
        output, logsumexp = softmax.compute_output()
        return output.astype(q.dtype), logsumexp

    output, logsumexp = checkpoint_name(jax.lax.map(attend_query_block, (jnp.arange(len(q)), q)), SAVED_ACTIVATION)
    return output, (q, k, v, blocks, output, logsumexp)


def _attend_backward(window: int, residuals: Any, d_output: Array) -> tuple[Array, Array, Array, None]:
    """Recomputes each block's attention probabilities from the logsumexp, as FlashAttention does."""
    q, k, v, blocks, output, logsumexp = residuals
    contract_float32 = functools.partial(contract, dtype=jnp.float32)

    def process_query_block(d_kv: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        query_block, q, output, logsumexp, d_output = inputs
        mean_d_probs = jnp.sum(output.astype(jnp.float32) * d_output, -1, keepdims=True)

        def add_key_block(gradients: tuple[Array, ...], key_block: Array, mask: Array) -> tuple[Array, ...]:
            d_q, d_k, d_v = gradients
            probs = jnp.exp(_compute_scores(q, k[key_block], mask) - logsumexp[..., None])
            d_probs = contract_float32("hqd,hkd->hqk", d_output, v[key_block])
            d_scores = (probs * (d_probs - mean_d_probs) * q.shape[-1] ** -0.5).astype(q.dtype)
            return (
                d_q + contract_float32("hqk,hkd->hqd", d_scores, k[key_block]),
                d_k.at[key_block].add(contract_float32("hqk,hqd->hkd", d_scores, q)),
                d_v.at[key_block].add(contract_float32("hqk,hqd->hkd", probs.astype(q.dtype), d_output)),
            )

        d_q, d_k, d_v = _fold_key_blocks(
            blocks, window, query_block, q.shape[1], add_key_block, (jnp.zeros(q.shape), *d_kv)
        )
        return (d_k, d_v), d_q.astype(q.dtype)

    initial_d_kv = jnp.zeros(k.shape), jnp.zeros(v.shape)
    scan_inputs = jnp.arange(len(q)), q, output, logsumexp, d_output
    (d_k, d_v), d_q = jax.lax.scan(process_query_block, initial_d_kv, scan_inputs)
    return d_q, d_k.astype(k.dtype), d_v.astype(v.dtype), None


_attend_blockwise.defvjp(_attend_forward, _attend_backward)
