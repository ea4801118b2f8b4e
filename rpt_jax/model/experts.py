"""A mixture of experts. Tokens are sorted by expert for a grouped matmul, so no expert has a capacity or drops one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, UInt32

from rpt_jax.distributed.sharding import AnyMesh, get_partition_spec
from rpt_jax.kernels.common import SAVED_ACTIVATION, contract, get_matmul_precision
from rpt_jax.model.architecture import Architecture

# `[token, input]` times `[expert, output, input]`, where consecutive tokens share an expert.
_GROUPED_DIMENSIONS = jax.lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])


class Routes(NamedTuple):
    experts: Int[Array, "row token choice"]
    weights: Float[Array, "row token choice"]

    def compute_hashes(self, layer_index: Array) -> UInt32[Array, "row token"]:
        """Returns a hash of each token's set of experts. Those of all layers can be summed."""
        values = (self.experts + 1 + (layer_index << 16)).astype(jnp.uint32)
        for multiplier in (0x9E3779B1, 0x85EBCA77):
            values *= jnp.uint32(multiplier)
            values ^= values >> 15
        return values.sum(-1)


class Router(nn.Module):
    """It runs in float32, because rounding decides between experts with nearly equal scores."""

    architecture: Architecture

    @nn.compact
    def __call__(self, x: Float[Array, "row token width"]) -> Routes:
        arch = self.architecture
        weight = self.param("weight", nn.initializers.normal(arch.initializer_range), (arch.expert_count, x.shape[-1]))
        probabilities = nn.softmax(contract("rtw,ew->rte", x.astype(jnp.float32), weight.astype(jnp.float32)))
        # The backward pass must not choose again from recomputed scores.
        experts = checkpoint_name(jax.lax.top_k(probabilities, arch.experts_per_token)[1], SAVED_ACTIVATION)
        weights = jnp.take_along_axis(probabilities, experts, axis=-1)
        return Routes(experts, weights / weights.sum(-1, keepdims=True) if arch.normalizes_expert_weights else weights)


class Matrices(NamedTuple):
    """One projection of all experts, and its LoRA factors if it has them."""

    weight: Float[Array, "expert output input"]
    a: Float[Array, "expert rank input"] | None
    b: Float[Array, "expert output rank"] | None


class ExpertMatrices(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, output_size: int, input_size: int) -> Matrices:
        arch, count = self.architecture, self.architecture.expert_count
        weight = self.param("weight", nn.initializers.normal(arch.initializer_range), (count, output_size, input_size))
        if (rank := arch.lora_rank) and self.is_initializing():
            self.put_variable(
                "lora", "a", jax.random.normal(self.make_rng(), (count, rank, input_size)) / input_size**0.5
            )
            self.put_variable("lora", "b", jnp.zeros((count, output_size, rank)))
        return Matrices(weight, self.get_variable("lora", "a"), self.get_variable("lora", "b"))


class Experts(nn.Module):
    """Each device runs its own tokens through its `tensor` shard of every expert, so no token changes device."""

    architecture: Architecture
    mesh: AnyMesh
    activate: Callable[[Array], Array]

    @nn.compact
    def __call__(self, x: Float[Array, "row token width"], routes: Routes) -> Float[Array, "row token width"]:
        arch = self.architecture
        gate = ExpertMatrices(arch, name="gate_proj")(arch.intermediate_size, arch.hidden_size)
        up = ExpertMatrices(arch, name="up_proj")(arch.intermediate_size, arch.hidden_size)
        down = ExpertMatrices(arch, name="down_proj")(arch.hidden_size, arch.intermediate_size)
        if self.is_initializing():
            return x
        row, by_output, by_input, whole = map(get_partition_spec, ("row", "expert mlp", "expert output mlp", ""))
        up_specs, down_specs = Matrices(by_output, whole, by_output), Matrices(by_input, by_input, whole)  # type: ignore[arg-type]

        @jax.shard_map(
            mesh=self.mesh,
            in_specs=(row, row, up_specs, up_specs, down_specs),
            out_specs=get_partition_spec("mlp row"),
            check_vma=False,
        )
        def compute_partial_sums(x: Array, routes: Routes, gate: Matrices, up: Matrices, down: Matrices) -> Array:
            experts, weights = routes.experts.ravel(), routes.weights.ravel()
            order = jnp.argsort(experts)
            project = functools.partial(_project_by_expert, arch, jnp.bincount(experts, length=arch.expert_count))
            inputs = x[0, order // arch.experts_per_token]
            gate_output, up_output = checkpoint_name((project(inputs, gate), project(inputs, up)), SAVED_ACTIVATION)
            # Weighting before the last projection spares the backward pass its output for every choice.
            intermediate = (self.activate(gate_output) * up_output * weights[order, None]).astype(x.dtype)
            outputs = project(intermediate, down).at[jnp.argsort(order)].get(unique_indices=True)
            return outputs.reshape(1, *routes.experts.shape, -1).sum(-2, dtype=jnp.float32).astype(x.dtype)

        return checkpoint_name(compute_partial_sums(x, routes, gate, up, down).sum(0), SAVED_ACTIVATION)


def _project_by_expert(
    arch: Architecture, token_counts: Array, x: Float[Array, "token input"], matrices: Matrices
) -> Array:
    def multiply(x: Array, matrix: Array) -> Array:
        precision = get_matmul_precision(x.dtype)
        return jax.lax.ragged_dot_general(x, matrix.astype(x.dtype), token_counts, _GROUPED_DIMENSIONS, precision)

    y = multiply(x, matrices.weight)
    if matrices.a is None or matrices.b is None:
        return y
    return y + multiply(multiply(x, matrices.a) * arch.lora_scale, matrices.b)
