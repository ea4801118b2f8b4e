"""The shape and sharding of every param, and the memory sizes of params, activations and the KV cache."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from rpt_jax.distributed.hardware import BLOCK_SIZES
from rpt_jax.distributed.sharding import AnyMesh, PyTree, get_sharding, make_abstract_mesh
from rpt_jax.errors import UserError
from rpt_jax.model.architecture import Architecture
from rpt_jax.model.transformer import Transformer

# The logical axes of each projection's (output, input) matrix.
_PROJECTION_AXES = {
    "q_proj": ("head", "width"),
    "k_proj": ("head", "width"),
    "v_proj": ("head", "width"),
    "o_proj": ("width", "head"),
    "gate_proj": ("mlp", "width"),
    "up_proj": ("mlp", "width"),
    "down_proj": ("width", "mlp"),
}
_NORM_MODULES = (
    *("norm", "q_norm", "k_norm", "input_layernorm", "post_attention_layernorm"),
    *("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
_ROUTER = "gate", "weight"
# The logical axes of every param, by (module, param name), without the leading axes of stacked layers and experts.
# "a" and "b" are LoRA's factors. An axis that is not in `LOGICAL_AXIS_RULES` is replicated.
_PARAM_AXES = {
    ("embed_tokens", "weight"): "vocab width",
    ("lm_head", "weight"): "vocab width",
    _ROUTER: "expert input",
    **{(module, "weight"): "norm" for module in _NORM_MODULES},
} | {
    (module, name): axes
    for module, (output_axis, input_axis) in _PROJECTION_AXES.items()
    for name, axes in {
        "weight": f"{output_axis} {input_axis}",
        "bias": output_axis,
        "a": f"rank {input_axis}",
        "b": f"{output_axis} rank",
    }.items()
}


def is_layer_matrix(path: tuple[str, ...]) -> bool:
    """Returns whether `path`, with or without its leading collection name, is the "weight" of a layer's projection."""
    return len(path) >= 2 and path[-2] in _PROJECTION_AXES and path[-1] == "weight"


def _get_logical_axes(path: tuple[str, ...], shape: tuple[int, ...]) -> str:
    """Returns the space-separated logical axes of the param at `path`. Raises unless they match the rank of `shape`."""
    if path[-2:] not in _PARAM_AXES:
        raise ValueError(f"The param {'/'.join(path)} has no logical axes. Add them to _PARAM_AXES in {__name__}.")
    axes = _PARAM_AXES[path[-2], path[-1]]
    if "experts" in path:
        axes = f"expert {axes}"
    if "layers" in path:
        axes = f"layer {axes}"
    if len(axes.split()) != len(shape):
        raise ValueError(f"The param {'/'.join(path)} has shape {shape}, but its logical axes are {axes!r}.")
    return axes


def get_param_dtype(path: tuple[Any, ...], dtype: Any) -> Any:
    """Returns `dtype`, except for a router, which is float32 in every copy of the model."""
    return jnp.float32 if path[-2:] == _ROUTER else dtype


def initialize_variables(architecture: Architecture, key: jax.Array) -> PyTree:
    """Returns random Flax variables: the collection "params", and "lora" if `architecture.lora_rank` is set."""

    def skip_attention(
        q: jax.Array, k: jax.Array, v: jax.Array, layer_index: jax.Array, state: Any
    ) -> tuple[jax.Array, Any]:
        return q, state

    model = Transformer(architecture, architecture.padded_vocab_size, make_abstract_mesh(1, 1, 1), BLOCK_SIZES["cpu"])
    zeros = jnp.zeros((1, 1), jnp.int32)
    return model.init(key, zeros, zeros, skip_attention, None)


@functools.partial(jax.jit, static_argnames=("architecture", "mesh", "dtype"))
def initialize_params(architecture: Architecture, mesh: AnyMesh, dtype: str, seed: int) -> PyTree:
    """Returns random params that depend only on `seed`. Each device computes only its shard."""
    params = cast_params({"params": initialize_variables(architecture, jax.random.key(seed))["params"]}, dtype)
    return constrain_sharding(params, get_sharded_shapes(params, mesh, dtype))


@functools.cache
def get_param_shapes(architecture: Architecture) -> PyTree:
    return jax.eval_shape(lambda: initialize_variables(architecture, jax.random.key(0)))


def get_sharded_shapes(shapes: PyTree, mesh: AnyMesh, dtype: Any) -> PyTree:
    """Returns a `ShapeDtypeStruct` of `dtype`, sharded over `mesh`, for each param in `shapes`."""

    def make_abstract_param(path: tuple[Any, ...], param: Any) -> jax.ShapeDtypeStruct:
        sharding = get_sharding(mesh, _get_logical_axes(path, param.shape), param.shape)
        return jax.ShapeDtypeStruct(param.shape, get_param_dtype(path, dtype), sharding=sharding)

    return traverse_util.path_aware_map(make_abstract_param, shapes)


def split_leaves(tree: PyTree) -> list[PyTree]:
    """Returns one tree per leaf of `tree`, which holds only that leaf, at its original path."""
    return [traverse_util.unflatten_dict({path: leaf}) for path, leaf in traverse_util.flatten_dict(tree).items()]


def get_shardings(params: PyTree) -> PyTree:
    return jax.tree.map(lambda param: param.sharding, params)


def constrain_sharding(tree: PyTree, abstract_tree: PyTree) -> PyTree:
    """Inside `jit`, gives `tree` the shardings of `abstract_tree`, so that the next call on it does not recompile."""
    return jax.lax.with_sharding_constraint(tree, get_shardings(abstract_tree))


def cast_params(params: PyTree, dtype: str) -> PyTree:
    """Returns `params` in `dtype`. Arrays that already have that dtype are not copied."""
    return traverse_util.path_aware_map(lambda path, param: param.astype(get_param_dtype(path, dtype)), params)


def add_unstacked_matrices(variables: PyTree, size_threshold: float) -> PyTree:
    """Returns `variables` with a separate array for each layer matrix of over `size_threshold` elements, for decoding.

    XLA's CPU backend copies a matrix out of its stack before every matmul, which for few tokens takes about as long as
    the matmul. `Linear` instead switches on the layer index, in "layer", to a matmul with the array in "unstacked".
    """
    matrices = {}
    layer_indices = {}
    for path, stack in traverse_util.flatten_dict(variables["params"]).items():
        if is_layer_matrix(path) and "experts" not in path and stack.size > size_threshold * len(stack):
            matrices[path] = _unstack_matrices(stack)
            layer_indices[path] = np.arange(len(stack))
    return variables | {
        "unstacked": traverse_util.unflatten_dict(matrices),
        "layer": traverse_util.unflatten_dict(layer_indices),
    }


def _unstack_matrices(stack: Any) -> list[Any]:
    """Takes an array or a `ShapeDtypeStruct`."""
    sharding = stack.sharding.update(spec=jax.P(*stack.sharding.spec[1:]))
    if isinstance(stack, jax.ShapeDtypeStruct):
        return [jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype, sharding=sharding)] * len(stack)
    return jax.device_put(list(jnp.unstack(stack)), sharding)


def list_tensor_sizes(architecture: Architecture, device_count: int) -> list[int]:
    """Returns the tensor axis's sizes that divide the KV head count, the width of any experts and `device_count`."""
    expert_width = architecture.intermediate_size if architecture.expert_count else 0
    max_size = math.gcd(architecture.kv_head_count, expert_width, device_count)
    return [size for size in range(1, max_size + 1) if max_size % size == 0]


def check_tensor_size(key: str, size: int, architecture: Architecture, device_count: int) -> None:
    """Raises `UserError` unless `size`, the value of the config key `key`, is one of `list_tensor_sizes`."""
    valid_sizes = list_tensor_sizes(architecture, device_count)
    if size not in valid_sizes:
        raise UserError(
            f"{key}={size} must divide the model's {architecture.kv_head_count} KV heads, the width of its "
            f"experts if it has any, and the {device_count} devices. Valid sizes: {', '.join(map(str, valid_sizes))}."
        )


def count_params(shapes: PyTree) -> int:
    return sum(param.size for param in jax.tree.leaves(shapes))


def get_kv_bytes_per_token(model: Transformer) -> int:
    arch, multiple = model.architecture, model.block_sizes.lane_count
    padded_head_dim = -(-arch.head_dim // multiple) * multiple
    return 2 * arch.layer_count * arch.kv_head_count * padded_head_dim * jnp.dtype(model.dtype).itemsize


def get_activation_bytes_per_token(architecture: Architecture, dtype: str, tensor_size: int) -> int:
    """Returns the bytes per device that all layers save for the backward pass, without `remat`."""
    attention_size = 2 * (architecture.head_count + architecture.kv_head_count) * architecture.head_dim
    sharded_size = attention_size + 2 * architecture.experts_per_token * architecture.intermediate_size
    # A norm after the MLP needs the MLP's output.
    elements_per_layer = (
        3 if architecture.norm_names.after_mlp else 2
    ) * architecture.hidden_size + sharded_size // tensor_size
    return architecture.layer_count * elements_per_layer * jnp.dtype(dtype).itemsize


def get_replica_bytes(architecture: Architecture, dtype: str) -> int:
    return count_params(get_param_shapes(architecture)) * jnp.dtype(dtype).itemsize
