"""The decode loop. It knows nothing of protocols: each slot is fed its forced tokens, then samples until it stops."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from rpt_jax.distributed.hardware import jit_with_model
from rpt_jax.distributed.sharding import PyTree, replicate_tree
from rpt_jax.model import head
from rpt_jax.model.transformer import Transformer
from rpt_jax.rollout.cache import AttentionMetadata, KVCache, attend_in_cache
from rpt_jax.rollout.sampling import sample_token

NOT_SAMPLED = -1
# Stands for temperature 0. Logits stay finite in float32, and any difference between two outweighs the noise.
_GREEDY_TEMPERATURE = 1e-30


class DecodeInputs(NamedTuple):
    """What each slot does in one chunk. There is a row per replica."""

    forced_ids: Int[ArrayLike, "*row slot step"]  # The first tokens to feed. Later ones are the slot's own samples.
    forced_counts: Int[ArrayLike, "*row slot"]  # At least 1. Sampling starts after the last, maybe in a later chunk.
    max_steps: Int[ArrayLike, "*row slot"]  # 0 for an empty slot.
    can_stop: Bool[ArrayLike, "*row slot"]
    key_paths: Int[ArrayLike, "*row slot 4"]  # The rollout's identity, which is folded into the PRNG key.
    positions: Int[ArrayLike, "*row slot"]  # Of the first token fed.
    metadata: AttentionMetadata


class _LoopState(NamedTuple):
    step: Int[Array, ""]
    is_live: Bool[Array, "row slot"]
    last_ids: Int[Array, "row slot"]
    sampled_ids: Int[Array, "row slot step"]
    logprobs: Float[Array, "row slot step"]
    route_hashes: UInt32[Array, "row slot step"] | None
    kv_cache: KVCache


@jit_with_model(donate="kv_cache", static=("stop_ids",))
def decode_chunk(
    model: Transformer,
    params: PyTree,
    kv_cache: KVCache,
    inputs: DecodeInputs,
    seed: ArrayLike,
    temperature: ArrayLike,
    stop_ids: tuple[int, ...],
) -> tuple[list[Array], KVCache]:
    """Returns arrays of shape `[row, slot, step]`, and the cache.

    They hold the token sampled after each one fed (or `NOT_SAMPLED`), its log-probability, and for a model with experts
    the hash of the route that gave it.
    """
    forced_ids, forced_counts, max_steps, can_stop, key_paths, positions, metadata = jax.tree.map(jnp.asarray, inputs)
    temperature = jnp.maximum(temperature, _GREEDY_TEMPERATURE)
    is_static = model.block_sizes.has_static_decode_loop
    model = model.clone(unrolls_layers=model.block_sizes.unrolls_decode_layers)

    @jax.vmap
    @jax.vmap
    def derive_key(key_path: Array) -> Array:
        """A token's key depends on its identity, never on the slot, device or chunk that computes it."""
        return jax.lax.scan(lambda key, part: (jax.random.fold_in(key, part), None), jax.random.key(seed), key_path)[0]

    rollout_keys = derive_key(key_paths)

    @jax.vmap
    @jax.vmap
    def sample_slot(rollout_key: Array, position: Array, logits: Array) -> tuple[Array, Array]:
        token, logprob = sample_token(jax.random.fold_in(rollout_key, position), logits)
        return jnp.minimum(token, model.vocab_size - 1), logprob  # NaN logits must not give a padding row.

    def decode_step(state: _LoopState) -> _LoopState:
        step, is_live = state.step, state.is_live
        input_ids = jnp.where(step < forced_counts, forced_ids[..., step], state.last_ids)
        responses = metadata.responses._replace(lengths=jnp.where(is_live, metadata.responses.lengths + step + 1, 0))
        attend = functools.partial(attend_in_cache, model, metadata._replace(responses=responses))
        hidden, kv_cache, route_hashes = model.compute_forward(
            params, input_ids, positions + step, attend, state.kv_cache
        )

        is_sampling = is_live & (step + 1 >= forced_counts)

        def sample_tokens() -> tuple[Array, Array]:
            logits = head.compute_logits(model, model.get_head(params), hidden, temperature)
            return sample_slot(rollout_keys, positions + step, logits)

        # The head is not needed while every slot is fed forced tokens.
        zeros = jnp.zeros_like(input_ids), jnp.zeros(input_ids.shape)
        ids, logprobs = sample_tokens() if is_static else jax.lax.cond(is_sampling.any(), sample_tokens, lambda: zeros)
        has_stopped = is_sampling & can_stop & jnp.isin(ids, jnp.array(stop_ids, jnp.int32))
        return _LoopState(
            step + 1,
            is_live & ~has_stopped & (step + 1 < max_steps),
            ids,
            state.sampled_ids.at[..., step].set(jnp.where(is_sampling, ids, NOT_SAMPLED)),
            state.logprobs.at[..., step].set(logprobs),
            jax.tree.map(lambda array, values: array.at[..., step].set(values), state.route_hashes, route_hashes),
            kv_cache.constrain_sharding(model),
        )

    outputs = jnp.full_like(forced_ids, NOT_SAMPLED), jnp.zeros(forced_ids.shape)
    route_hashes = jnp.zeros(forced_ids.shape, jnp.uint32) if model.architecture.expert_count else None
    initial = _LoopState(jnp.int32(0), max_steps > 0, forced_ids[..., 0], *outputs, route_hashes, kv_cache)
    if is_static:
        final = jax.lax.fori_loop(0, forced_ids.shape[-1], lambda _, state: decode_step(state), initial)
    else:
        final = jax.lax.while_loop(lambda state: state.is_live.any(), decode_step, initial)
    arrays = jax.tree.leaves((final.sampled_ids, final.logprobs, final.route_hashes))
    return replicate_tree(arrays, model.mesh), final.kv_cache
