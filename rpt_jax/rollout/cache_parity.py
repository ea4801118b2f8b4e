"""Writes and reads the last pages of a full-size KV cache, where a kernel's 32-bit offsets would overflow."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from rpt_jax.distributed.sharding import PyTree, get_shard_count, replicate_tree, shard_rows
from rpt_jax.kernels.parity import compute_relative_error
from rpt_jax.model.architecture import AttentionKind
from rpt_jax.model.transformer import Transformer
from rpt_jax.rollout import cache

_SLOT_COUNT, _PROMPT_PAGE_COUNT = 4, 2
_USED_PAGE_COUNT = _PROMPT_PAGE_COUNT + _SLOT_COUNT
# Qwen2's key biases give scores in the hundreds, at which a bfloat16 log-sum-exp could not merge two attentions.
_KEY_BIAS = 100.0


def measure_cache_error(model: Transformer, page_count: int) -> float:
    """Returns the relative error of a decode step's attention in the last layer and pages of `page_count` pages."""
    model = model.clone(architecture=replace(model.architecture, attention_pattern=(AttentionKind(),)))
    actual = _attend_in_last_pages(model, max(page_count, 1 + _USED_PAGE_COUNT))
    expected = _attend_in_last_pages(model.clone(attention="reference"), 1 + _USED_PAGE_COUNT)
    return compute_relative_error(actual, expected)


def _attend_in_last_pages(model: Transformer, page_count: int) -> jax.Array:
    """Stores one prompt and a response per slot, then appends a token to each response and attends to both."""
    arch, page_size, rng = model.architecture, model.block_sizes.page_size, np.random.default_rng(0)

    def sample_normal(*shape: int, bias: float = 0.0) -> np.ndarray:
        return (bias + rng.standard_normal((*shape, arch.head_dim), np.float32)).astype(jnp.dtype(model.dtype))

    def put_on_each_replica(tree: PyTree) -> PyTree:
        return shard_rows(
            jax.tree.map(lambda array: np.stack([array] * get_shard_count(model.mesh, "row")), tree), model.mesh
        )

    stored_shape = arch.layer_count, _USED_PAGE_COUNT * page_size, arch.kv_head_count
    stored = np.stack([sample_normal(*stored_shape, bias=_KEY_BIAS), sample_normal(*stored_shape)], axis=-2)
    pages = np.arange(page_count - _USED_PAGE_COUNT, page_count, dtype=np.int32)
    packed_indices = np.arange(_USED_PAGE_COUNT * page_size, dtype=np.int32).reshape(-1, page_size)
    kv_cache = cache.store_prompts(
        model, cache.allocate_cache(model, page_count), *put_on_each_replica((stored, pages, packed_indices))
    )

    slots = np.arange(_SLOT_COUNT, dtype=np.int32)
    metadata = cache.AttentionMetadata(
        prompts=cache.PageTable(pages[None, :_PROMPT_PAGE_COUNT], np.array([page_size + 1], np.int32)),
        responses=cache.PageTable(pages[_PROMPT_PAGE_COUNT:, None], page_size - slots),
        prompt_to_slots=slots[None],
        slot_to_prompt=np.stack([np.zeros_like(slots), slots], axis=-1),
    )
    q = sample_normal(_SLOT_COUNT, arch.kv_head_count, arch.head_count // arch.kv_head_count)
    k, v = (
        sample_normal(_SLOT_COUNT, arch.kv_head_count, bias=_KEY_BIAS),
        sample_normal(_SLOT_COUNT, arch.kv_head_count),
    )
    return _attend_in_last_layer(model, kv_cache, *put_on_each_replica((metadata, (q, k, v))))[0]


@functools.partial(jax.jit, static_argnames="model", donate_argnames="kv_cache")
def _attend_in_last_layer(
    model: Transformer,
    kv_cache: cache.KVCache,
    metadata: cache.AttentionMetadata,
    qkv: tuple[jax.Array, jax.Array, jax.Array],
) -> tuple[jax.Array, cache.KVCache]:
    """The cache is returned so that it is updated in place; a copy would not fit."""
    output, kv_cache = cache.attend_in_cache(
        model, metadata, *qkv, jnp.int32(model.architecture.layer_count - 1), kv_cache
    )
    return replicate_tree(output, model.mesh), kv_cache.constrain_sharding(model)
