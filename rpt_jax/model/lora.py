"""LoRA: each projection `W` of a layer or expert acts as `W + scale * b @ a`, and only `a` and `b` are trained."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import traverse_util

from rpt_jax.distributed.sharding import PyTree
from rpt_jax.model import layout
from rpt_jax.model.transformer import Transformer


@functools.partial(jax.jit, static_argnames="model")
def initialize_adapters(model: Transformer, seed: int) -> PyTree:
    """Returns a random `a` and a zero `b` for each matrix, so that the initial model equals the base model."""
    adapters = {"lora": layout.initialize_variables(model.architecture, jax.random.key(seed))["lora"]}
    return layout.constrain_sharding(adapters, layout.get_sharded_shapes(adapters, model.mesh, jnp.float32))


def merge_variables(model: Transformer, variables: PyTree, dtype: str) -> PyTree:
    """Returns the params of `variables` in `dtype`, with the LoRA adapters, if any, merged in."""
    if "lora" not in variables:
        return layout.cast_params(variables, dtype)
    return merge_adapters(model, [{"params": variables["params"]}], variables["lora"], dtype)


def merge_adapters(model: Transformer, base_subtrees: Iterable[PyTree], adapters: PyTree, dtype: str) -> PyTree:
    """Returns the union of `base_subtrees` with `adapters` added in float32, and then rounded once to `dtype`.

    If `base_subtrees` is lazy, device memory holds only the result and one subtree.
    """
    factors = traverse_util.flatten_dict(adapters)
    params = {}
    for subtree in base_subtrees:
        for path, param in traverse_util.flatten_dict(subtree["params"]).items():
            *module, name = path
            if name == "weight" and (*module, "a") in factors:
                a, b = factors[*module, "a"], factors[*module, "b"]
                params[path] = jax.block_until_ready(_merge_matrix(model, path, param, a, b, dtype))
            else:
                params[path] = param.astype(layout.get_param_dtype(path, dtype))
    return {"params": traverse_util.unflatten_dict(params)}


@functools.partial(jax.jit, static_argnames=("model", "path", "dtype"))
def _merge_matrix(
    model: Transformer, path: tuple[str, ...], param: jax.Array, a: jax.Array, b: jax.Array, dtype: str
) -> jax.Array:
    # By default, accelerators round the operands of a float32 matmul to bfloat16 or TF32.
    delta = jnp.einsum("...or,...ri->...oi", b, a, precision="highest")
    merged_param = (param.astype(jnp.float32) + model.architecture.lora_scale * delta).astype(dtype)
    subtree = traverse_util.unflatten_dict({path: merged_param})
    subtree = layout.constrain_sharding(subtree, layout.get_sharded_shapes(subtree, model.mesh, dtype))
    return jax.tree.leaves(subtree)[0]
