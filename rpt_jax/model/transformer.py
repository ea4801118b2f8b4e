"""One decoder for every family.

Modules and matrices are named and laid out as in Hugging Face files, except that the layers are stacked. The
caller supplies attention, which is the only part that differs between training, prefill and decoding.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Float, Int, UInt32

from rpt_jax.distributed.hardware import BlockSizes
from rpt_jax.distributed.sharding import AnyMesh, PyTree, constrain_axes
from rpt_jax.kernels.common import SAVED_ACTIVATION, contract
from rpt_jax.model.architecture import Architecture
from rpt_jax.model.experts import Experts, Router
from rpt_jax.model.rope import Rope

Hidden = Float[Array, "row token width"]
Queries = Float[Array, "row token kv_head query_head head_dim"]
Keys = Float[Array, "row token kv_head head_dim"]
# (q, k, v, layer_index, state) -> (output, state). `state` is a KV cache or None, carried through all layers.
Attend = Callable[[Queries, Keys, Keys, Array, Any], tuple[Queries, Any]]

ACTIVATIONS = {"silu": nn.silu, "gelu_pytorch_tanh": nn.gelu}
_SHORT_ROW_LENGTH = 64


class ForwardOutput(NamedTuple):
    hidden: Hidden
    state: Any
    route_hashes: UInt32[Array, "row token"] | None  # Of the experts that all layers chose. None for a dense model.


def project(x: Float[Array, "row token input"], matrix: Float[Array, "output input"], dtype: Any = None) -> Array:
    """Returns `x @ matrix.T` in `dtype`, with the operand order that is fastest on CPU. Accelerators are unaffected."""
    matrix = matrix.astype(x.dtype)
    if x.shape[1] <= _SHORT_ROW_LENGTH:
        return _project_transposed(matrix, x, dtype).transpose(1, 2, 0)
    # With a 3D `x`, the backward pass would transpose its operands first.
    return contract("ti,oi->to", x.reshape(-1, x.shape[-1]), matrix, dtype).reshape(*x.shape[:2], -1)


def _project_transposed(matrix: Array, x: Array, dtype: Any = None) -> Float[Array, "output row token"]:
    """Returns `matrix @ x.T`. XLA's CPU kernel repacks the right operand on every call, so that one should be small."""
    return contract("oi,rti->ort", matrix, x, dtype)


def compute_rotation(
    positions: Int[Array, "row token"], rope: Rope | None, head_dim: int
) -> tuple[Float[Array, "row token 1 half"], Float[Array, "row token 1 half"]]:
    """Returns the cosines and sines, always in float32: bfloat16 cannot tell position 4,095 from 4,096."""
    frequencies = rope.compute_frequencies(head_dim) if rope else np.zeros(head_dim // 2, np.float32)
    angles, scale = positions[..., None, None].astype(jnp.float32) * frequencies, rope.attention_factor if rope else 1
    return scale * jnp.cos(angles), scale * jnp.sin(angles)


def get_layer_value(values: Sequence[int], layer_index: Array) -> Any:
    """Returns `values[layer_index]`, as a Python integer if all layers have the same."""
    return values[0] if len(set(values)) == 1 else jnp.asarray(values)[layer_index]


def apply_rope(x: Float[Array, "row token head head_dim"], cos: Array, sin: Array) -> Array:
    first_half, second_half = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    rotated_halves = [first_half * cos - second_half * sin, second_half * cos + first_half * sin]
    return jnp.concatenate(rotated_halves, axis=-1).astype(x.dtype)


class Linear(nn.Module):
    """A dense layer with an (output, input) weight matrix, an optional bias and an optional LoRA adapter."""

    architecture: Architecture
    features: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.has_variable("unstacked", "weight"):  # See `layout.add_unstacked_matrices`.
            matrices: list[Array] = self.get_variable("unstacked", "weight")
            branches = [functools.partial(_project_transposed, matrix) for matrix in matrices]
            y = jax.lax.switch(self.get_variable("layer", "weight"), branches, x).transpose(1, 2, 0)
        else:
            initializer = nn.initializers.normal(self.architecture.initializer_range)
            y = project(x, self.param("weight", initializer, (self.features, x.shape[-1])))
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        if (rank := self.architecture.lora_rank) and self.is_initializing():
            self.put_variable("lora", "a", jax.random.normal(self.make_rng(), (rank, x.shape[-1])) / x.shape[-1] ** 0.5)
            self.put_variable("lora", "b", jnp.zeros((self.features, rank)))
        if self.has_variable("lora", "a"):
            low_rank = project(x, self.get_variable("lora", "a")) * self.architecture.lora_scale
            y += project(low_rank, self.get_variable("lora", "b"))
        return checkpoint_name(y, SAVED_ACTIVATION)


class RMSNorm(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: Array) -> Array:
        arch = self.architecture
        weight = self.param("weight", nn.initializers.constant(1 - arch.norm_offset), x.shape[-1:])
        x_float32 = x.astype(jnp.float32)
        x_float32 *= jax.lax.rsqrt(jnp.mean(x_float32**2, axis=-1, keepdims=True) + arch.norm_epsilon)
        return (x_float32 * (weight.astype(jnp.float32) + arch.norm_offset)).astype(x.dtype)


class Embedding(nn.Module):
    """A matrix with one row per token ID: the input embedding, or an untied output head."""

    architecture: Architecture

    @nn.compact
    def __call__(self) -> Float[Array, "vocab width"]:
        arch = self.architecture
        return self.param(
            "weight", nn.initializers.normal(arch.initializer_range), (arch.padded_vocab_size, arch.hidden_size)
        )


class SelfAttention(nn.Module):
    architecture: Architecture
    mesh: AnyMesh
    attend: Attend

    @nn.compact
    def __call__(self, x: Hidden, rope: tuple[Array, Array], layer_index: Array, state: Any) -> tuple[Hidden, Any]:
        arch = self.architecture
        batch_shape = x.shape[:2]

        def project_heads(name: str, head_count: int, qk_norm: str = "") -> Array:
            y = Linear(arch, head_count * arch.head_dim, arch.qkv_bias, name=f"{name}_proj")(x)
            if qk_norm == "projection":
                y = RMSNorm(arch, name=f"{name}_norm")(y)
            y = constrain_axes(y, self.mesh, "row token head").reshape(*batch_shape, head_count, arch.head_dim)
            return RMSNorm(arch, name=f"{name}_norm")(y) if qk_norm == "head" else y

        cos, sin = rope
        q = apply_rope(
            project_heads("q", arch.head_count, arch.qk_norm), cos * arch.query_scale, sin * arch.query_scale
        )
        k = apply_rope(project_heads("k", arch.kv_head_count, arch.qk_norm), cos, sin)
        v = project_heads("v", arch.kv_head_count)
        q = q.reshape(*batch_shape, arch.kv_head_count, -1, arch.head_dim)
        attention_output, state = self.attend(q, k, v, layer_index, state)
        attention_output = attention_output.reshape(*batch_shape, -1)
        return Linear(arch, arch.hidden_size, arch.output_bias, name="o_proj")(attention_output), state


class Mlp(nn.Module):
    architecture: Architecture
    mesh: AnyMesh

    @nn.compact
    def __call__(self, x: Hidden) -> Hidden:
        arch = self.architecture
        gate = Linear(arch, arch.intermediate_size, arch.mlp_bias, name="gate_proj")(x)
        up = Linear(arch, arch.intermediate_size, arch.mlp_bias, name="up_proj")(x)
        intermediate = constrain_axes(ACTIVATIONS[arch.activation](gate) * up, self.mesh, "row token mlp")
        return Linear(arch, arch.hidden_size, arch.mlp_bias, name="down_proj")(intermediate)


class SparseMlp(nn.Module):
    architecture: Architecture
    mesh: AnyMesh

    @nn.compact
    def __call__(self, x: Hidden, layer_index: Array) -> tuple[Hidden, UInt32[Array, "row token"]]:
        """Also returns a hash of each token's experts."""
        arch = self.architecture
        routes = Router(arch, name="gate")(x)
        experts = Experts(arch, self.mesh, ACTIVATIONS[arch.activation], name="experts")
        return experts(x, routes), routes.compute_hashes(layer_index)


class Layer(nn.Module):
    architecture: Architecture
    mesh: AnyMesh
    attend: Attend

    @nn.compact
    def __call__(self, carry: ForwardOutput, layer_index: Array, rotations: tuple[Array, ...]) -> tuple[Any, None]:
        """`rotations` has the cosines and the sines of each distinct RoPE, in the order of the layers."""
        arch, norms = self.architecture, self.architecture.norm_names
        x, state, route_hashes = carry

        def normalize(name: str, x: Hidden) -> Hidden:
            return RMSNorm(arch, name=name)(x) if name else x

        ropes = _list_ropes(arch)
        rope_index = get_layer_value([ropes.index(kind.rope) for kind in arch.layer_kinds], layer_index)
        rope = rotations[0][rope_index], rotations[1][rope_index]
        self_attention = SelfAttention(arch, self.mesh, self.attend, name="self_attn")
        y, state = self_attention(normalize(norms.before_attention, x), rope, layer_index, state)
        x = constrain_axes(x + normalize(norms.after_attention, y), self.mesh, "row")
        y = normalize(norms.before_mlp, x)
        if route_hashes is None:
            y = Mlp(arch, self.mesh, name="mlp")(y)
        else:
            y, layer_hashes = SparseMlp(arch, self.mesh, name="mlp")(y, layer_index)
            route_hashes += layer_hashes
        x = constrain_axes(x + normalize(norms.after_mlp, y), self.mesh, "row")
        return ForwardOutput(x, state, route_hashes), None


def _list_ropes(arch: Architecture) -> list[Rope | None]:
    return list(dict.fromkeys(kind.rope for kind in arch.layer_kinds))


class Transformer(nn.Module):
    """The decoder and its execution options. It is hashable, so jitted functions take it as a static argument."""

    architecture: Architecture
    vocab_size: int  # The tokenizer's size. Further rows of the output head are padding.
    mesh: AnyMesh
    block_sizes: BlockSizes
    dtype: str = "float32"
    remat_threshold: float = math.inf  # For longer rows, the backward pass recomputes each layer entirely.
    attention: str = "xla"
    unrolls_layers: bool = False

    @nn.compact
    def __call__(
        self, tokens: Int[ArrayLike, "row token"], positions: Int[ArrayLike, "row token"], attend: Attend, state: Any
    ) -> ForwardOutput:
        """Returns the final hidden states. Callers apply the output head at the positions they need."""
        arch = self.architecture
        embedding = constrain_axes(Embedding(arch, name="embed_tokens")(), self.mesh, "vocab")
        x = constrain_axes(embedding[tokens].astype(self.dtype), self.mesh, "row")
        if arch.scales_embedding:
            x *= arch.hidden_size**0.5
        if self.is_initializing() and not arch.tied_head:
            Embedding(arch, name="lm_head")()
        rotations = [compute_rotation(jnp.asarray(positions), rope, arch.head_dim) for rope in _list_ropes(arch)]
        use_full_remat = x.shape[1] > self.remat_threshold
        remat_policy = None if use_full_remat else jax.checkpoint_policies.save_only_these_names(SAVED_ACTIVATION)
        layers = nn.scan(
            nn.remat(Layer, prevent_cse=False, policy=remat_policy),
            variable_axes={"params": 0, "lora": 0, "layer": 0},
            variable_broadcast="unstacked",
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            unroll=arch.layer_count if self.unrolls_layers else 1,
            check_constancy_invariants=False,  # The check would trace every layer twice.
        )(arch, self.mesh, attend, name="layers")
        carry = ForwardOutput(x, state, jnp.zeros(x.shape[:2], jnp.uint32) if arch.expert_count else None)
        output, _ = layers(carry, jnp.arange(arch.layer_count), tuple(map(jnp.stack, zip(*rotations, strict=True))))
        return output._replace(hidden=RMSNorm(arch, name="norm")(output.hidden))

    @nn.nowrap
    def compute_forward(self, params: PyTree, *arguments: Any) -> ForwardOutput:
        return cast(ForwardOutput, self.apply(params, *arguments))

    @nn.nowrap
    def get_head(self, params: PyTree) -> Float[Array, "vocab width"]:
        return params["params"]["embed_tokens" if self.architecture.tied_head else "lm_head"]["weight"]
