"""The forward pass over a forest."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rpt_jax.distributed.sharding import PyTree, get_partition_spec
from rpt_jax.forest import Forest
from rpt_jax.kernels.backends import get_backend
from rpt_jax.model.transformer import ForwardOutput, Keys, Queries, Transformer, get_layer_value


def compute_forest_forward(model: Transformer, params: PyTree, forest: Forest) -> ForwardOutput:
    def attend(q: Queries, k: Keys, v: Keys, layer_index: Array, state: Any) -> tuple[Queries, Any]:
        return forest_attention(model, q, k, v, forest, layer_index), state

    return model.compute_forward(params, forest.tokens, forest.positions, attend, None)


def forest_attention(model: Transformer, q: Queries, k: Keys, v: Keys, forest: Forest, layer_index: Array) -> Queries:
    """Runs the backend's kernel per device, so that each device skips the masked blocks of its row independently.

    A fused kernel's window is static, so layers of different windows take different branches.
    """
    head_spec = get_partition_spec("row token head")
    layer_windows = [window if window < q.shape[1] else 0 for window in model.architecture.layer_windows]
    windows = sorted(set(layer_windows))
    attend = functools.partial(get_backend(model.attention).forest_attention, block_sizes=model.block_sizes)

    @jax.shard_map(
        mesh=model.mesh,
        in_specs=(get_partition_spec(""), head_spec, head_spec, head_spec, get_partition_spec("row")),
        out_specs=head_spec,
        check_vma=False,
    )
    def attend_row(window_index: Array, *rows: Any) -> Array:
        branches = [functools.partial(attend, window=window) for window in windows]
        return jax.lax.switch(window_index, branches, *jax.tree.map(lambda row: row[0], rows))[None]

    return attend_row(jnp.int32(get_layer_value(list(map(windows.index, layer_windows)), layer_index)), q, k, v, forest)
