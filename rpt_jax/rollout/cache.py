"""The KV cache: fixed-size pages, which the scheduler allocates and attention reads in place.

A prompt's pages are written once, and read once for its whole group. Each response gets pages of its own as it grows.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from rpt_jax.distributed.hardware import jit_with_model
from rpt_jax.distributed.sharding import PyTree, constrain_axes, get_partition_spec, get_shard_count
from rpt_jax.forest import Forest
from rpt_jax.kernels.backends import get_backend
from rpt_jax.kernels.common import AttentionOutput
from rpt_jax.kernels.windows import attend_after_page, attend_within_page
from rpt_jax.model.attention import forest_attention
from rpt_jax.model.transformer import Keys, Queries, Transformer, get_layer_value

# Padding and idle slots write to this page, so that no write needs a mask. Nothing attends to it.
SCRATCH_PAGE = 0
CACHE_AXES = "row layer page head"
PROMPT_KV_AXES = "row layer token head"
PromptKV = Float[Array, "row layer token kv_head 2 head_dim"]


class KVCache(NamedTuple):
    keys: Float[Array, "row layer page kv_head token head_dim"]
    values: Float[Array, "row layer page kv_head token head_dim"]

    def constrain_sharding(self, model: Transformer) -> Self:
        return jax.tree.map(lambda array: constrain_axes(array, model.mesh, CACHE_AXES), self)


class PageTable(NamedTuple):
    """The pages of each sequence, longest sequence first."""

    pages: Int[ArrayLike, "*row sequence page"]
    lengths: Int[ArrayLike, "*row sequence"]  # 0 for padding.


class AttentionMetadata(NamedTuple):
    """What each slot attends to: a prompt, which it shares with its group, and its own response."""

    prompts: PageTable
    responses: PageTable  # One per slot.
    prompt_to_slots: Int[ArrayLike, "*row prompt rollout"]
    slot_to_prompt: Int[ArrayLike, "*row slot 2"]  # The inverse: each slot's index in `prompt_to_slots`.


@functools.partial(jax.jit, static_argnames=("model", "page_count"))
def allocate_cache(model: Transformer, page_count: int) -> KVCache:
    arch = model.architecture
    page_shape = arch.kv_head_count, model.block_sizes.page_size, arch.head_dim
    shape = get_shard_count(model.mesh, "row"), arch.layer_count, page_count, *page_shape
    return KVCache(jnp.zeros(shape, model.dtype), jnp.zeros(shape, model.dtype)).constrain_sharding(model)


@jit_with_model()
def prefill(model: Transformer, params: PyTree, forest: Forest) -> PromptKV:
    """Returns the keys and values of a forest of prompts."""

    def attend(q: Queries, k: Keys, v: Keys, layer: Array, prompt_kv: PromptKV) -> tuple[Queries, PromptKV]:
        prompt_kv = jax.lax.dynamic_update_index_in_dim(prompt_kv, jnp.stack([k, v], axis=-2), layer, axis=1)
        return forest_attention(model, q, k, v, forest, layer), constrain_axes(prompt_kv, model.mesh, PROMPT_KV_AXES)

    arch = model.architecture
    row_count, length = jnp.shape(forest.tokens)
    prompt_kv = jnp.zeros((row_count, arch.layer_count, length, arch.kv_head_count, 2, arch.head_dim), model.dtype)
    return model.compute_forward(params, forest.tokens, forest.positions, attend, prompt_kv).state


@functools.partial(jax.jit, static_argnames="model", donate_argnames="kv_cache")
def store_prompts(
    model: Transformer,
    kv_cache: KVCache,
    prompt_kv: PromptKV,
    pages: Int[Array, "row page"],
    packed_indices: Int[Array, "row page token"],
) -> KVCache:
    """Fills each of `pages` with the tokens of `prompt_kv` at its `packed_indices`."""
    in_specs = tuple(map(get_partition_spec, (CACHE_AXES, PROMPT_KV_AXES, "row", "row")))

    @jax.shard_map(mesh=model.mesh, in_specs=in_specs, out_specs=in_specs[0], check_vma=False)
    def store_on_device(kv_cache: KVCache, prompt_kv: PromptKV, pages: Array, packed_indices: Array) -> KVCache:
        def write_page(index: Array, kv_cache: KVCache) -> KVCache:
            page = KVCache(*jnp.moveaxis(prompt_kv[:, :, packed_indices[0, index]], (4, 2), (0, 4)))
            write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=pages[0, index], axis=2)
            return jax.tree.map(write, kv_cache, page)

        return jax.lax.fori_loop(0, jnp.sum(pages != SCRATCH_PAGE), write_page, kv_cache)

    return store_on_device(kv_cache, prompt_kv, pages, packed_indices)


def attend_in_cache(
    model: Transformer, metadata: AttentionMetadata, q: Queries, k: Keys, v: Keys, layer: Array, kv_cache: KVCache
) -> tuple[Queries, KVCache]:
    """Writes each slot's newest token as the last of its response, then attends to its prompt and its response."""
    in_specs = tuple(map(get_partition_spec, ("row", "row slot head", "", CACHE_AXES)))

    @jax.shard_map(mesh=model.mesh, in_specs=in_specs, out_specs=(in_specs[1], in_specs[3]), check_vma=False)
    def attend_on_device(metadata: PyTree, qkv: PyTree, layer: Array, kv_cache: KVCache) -> tuple[Queries, KVCache]:
        metadata, (q, k, v) = jax.tree.map(lambda array: array[0], (metadata, qkv))
        kv_cache = _append_token(kv_cache, layer, metadata.responses, k, v)
        pages = _LayerPages.build(model, kv_cache, layer)
        if any(model.architecture.layer_windows):
            output = _attend_to_window(pages, metadata, q, get_layer_value(model.architecture.layer_windows, layer))
        else:
            output = pages.attend(q, *metadata.responses).mask_output(metadata.responses.lengths[:, None, None] > 0)
            output = _attend_to_shared_prompts(pages, metadata, q).merge_with(output)
        return output.output.astype(q.dtype)[None], kv_cache

    return attend_on_device(metadata, (q, k, v), layer, kv_cache)


class _LayerPages(NamedTuple):
    """One layer's pages on a device. Slicing them out would copy them, so a kernel gets every layer's."""

    model: Transformer
    keys: Array
    values: Array
    first_page: Array

    @classmethod
    def build(cls, model: Transformer, kv_cache: KVCache, layer: Array) -> Self:
        keys, values = (array.reshape(-1, *array.shape[3:]) for array in kv_cache)
        return cls(model, keys, values, layer * kv_cache.keys.shape[2])

    def attend(self, q: Array, page_table: Any, lengths: Any) -> AttentionOutput:
        paged_attention = get_backend(self.model.attention).paged_attention
        return paged_attention(q, self.keys, self.values, self.first_page + page_table, lengths, self.model.block_sizes)


def _attend_to_shared_prompts(pages: _LayerPages, metadata: Any, q: Array) -> AttentionOutput:
    """The queries of a prompt's slots become the rows of one product (Hydragen, arXiv 2402.05099)."""
    prompts, _, prompt_to_slots, slot_to_prompt = metadata
    prompt_indices, rollout_indices = slot_to_prompt.T

    def gather_by_slot(by_prompt: Array) -> Array:
        by_rollout = by_prompt.reshape(*by_prompt.shape[:2], prompt_to_slots.shape[1], -1, *by_prompt.shape[3:])
        return by_rollout[prompt_indices, :, rollout_indices]

    group_q = q[prompt_to_slots].swapaxes(1, 2).reshape(len(prompt_to_slots), q.shape[1], -1, q.shape[-1])
    output = jax.tree.map(gather_by_slot, pages.attend(group_q, *prompts))
    return output.mask_output(prompts.lengths[prompt_indices, None, None] > 0)


def _attend_to_window(pages: _LayerPages, metadata: Any, q: Array, window: Any) -> AttentionOutput:
    """`window` may be traced, with 0 for a full layer, so that a mix of layers needs no branch.

    Slots share the read of their prompt for as long as their windows hold all of it. After that, each reads its part.
    """
    prompts, responses, _, slot_to_prompt = metadata
    page_size, is_live = pages.keys.shape[-2], responses.lengths > 0
    prompt_pages, prompt_lengths = (array[slot_to_prompt[:, 0]] for array in prompts)
    starts = jnp.where(is_live & (window > 0), jnp.maximum(prompt_lengths + responses.lengths - window, 0), 0)
    response_starts = jnp.maximum(starts - prompt_lengths, 0)

    starts_in_prompt = starts < prompt_lengths
    first_starts = jnp.where(starts_in_prompt, starts, response_starts)
    first_lengths = jnp.where(starts_in_prompt, prompt_lengths, responses.lengths)
    prompt_ids, response_ids = (
        table.at[jnp.arange(len(q)), first_starts // page_size].get(mode="clip")
        for table in (prompt_pages, responses.pages)
    )
    first_ids = pages.first_page + jnp.where(starts_in_prompt, prompt_ids, response_ids)
    sees_whole_prompt = is_live & (starts == 0)
    is_shared = jnp.zeros(len(prompts.lengths), bool).at[slot_to_prompt[:, 0]].max(sees_whole_prompt)
    shared_metadata = metadata._replace(prompts=prompts._replace(lengths=prompts.lengths * is_shared))
    parts = (
        _attend_to_shared_prompts(pages, shared_metadata, q).mask_output(sees_whole_prompt[:, None, None]),
        attend_within_page(q, pages.keys, pages.values, first_ids, first_starts, first_lengths),
        attend_after_page(pages.attend, q, prompt_pages, starts, jnp.where(starts > 0, prompt_lengths, 0), page_size),
        attend_after_page(pages.attend, q, responses.pages, response_starts, responses.lengths, page_size),
    )
    return functools.reduce(AttentionOutput.merge_with, parts)


def _append_token(kv_cache: KVCache, layer: Array, responses: Any, k: Array, v: Array) -> KVCache:
    page_index, offset = jnp.divmod(responses.lengths - 1, kv_cache.keys.shape[-2])
    page = jnp.where(responses.lengths > 0, responses.pages[jnp.arange(len(k)), page_index], SCRATCH_PAGE)
    # With every leading axis indexed, XLA writes whole rows in place and has no reason to transpose the cache.
    index = 0, layer, page[:, None], jnp.arange(k.shape[1]), offset[:, None]
    return KVCache(kv_cache.keys.at[index].set(k), kv_cache.values.at[index].set(v))
