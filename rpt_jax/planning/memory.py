"""Estimates of bytes per device, by component. The train state is resident, and the update and sampling alternate."""

import jax.numpy as jnp

from rpt_jax.algorithms.memory import get_bytes_per_device
from rpt_jax.algorithms.state import get_abstract_state
from rpt_jax.kernels.common import CUDNN_WORKSPACE_BYTES
from rpt_jax.model import layout
from rpt_jax.model.flops import count_head_params, count_layer_params
from rpt_jax.model.transformer import Transformer
from rpt_jax.rollout.capacity import Capacity

_FLOAT32_BYTES = 4


def estimate_state_memory(model: Transformer) -> dict[str, int]:
    params, optimizer, frozen_params, *_ = get_abstract_state(model)
    return {"weights": get_bytes_per_device((params, frozen_params)), "optimiser": get_bytes_per_device(optimizer)}


def estimate_update_memory(model: Transformer, row_length: int) -> dict[str, int]:
    """Returns the temporary bytes of a forward and backward pass over rows of `row_length` tokens."""
    arch = model.architecture
    tensor_size = model.mesh.shape["tensor"]
    itemsize = jnp.dtype(model.dtype).itemsize
    bytes_per_token = layout.get_activation_bytes_per_token(arch, model.dtype, tensor_size)
    layer_input_bytes = row_length * arch.layer_count * arch.hidden_size * itemsize
    activation_bytes = max(min(row_length, model.remat_threshold) * bytes_per_token, layer_input_bytes)

    # FSDP all-gathers each matrix while it is in use, and its float32 gradient is unsharded until it is reduced.
    gradient_itemsize = 0 if arch.lora_rank else _FLOAT32_BYTES
    bytes_per_param = (itemsize + gradient_itemsize) / tensor_size
    layer_bytes = 2 * row_length * bytes_per_token / arch.layer_count + _estimate_dispatch_bytes(model, row_length)
    layer_bytes += count_layer_params(arch, arch.expert_count or 1) * bytes_per_param
    if model.attention == "cudnn":
        layer_bytes += CUDNN_WORKSPACE_BYTES
    head_bytes = (
        2 * _FLOAT32_BYTES * model.block_sizes.head_chunk * arch.padded_vocab_size / tensor_size
        + count_head_params(arch) * bytes_per_param
        + 2 * _FLOAT32_BYTES * row_length * arch.hidden_size
    )
    return {
        "gradients": 2 * get_bytes_per_device(get_abstract_state(model).params),  # The running sum and a microbatch's.
        "activations": int(activation_bytes),
        "workspace": int(max(layer_bytes, head_bytes)),
    }


def estimate_sampling_memory(
    model: Transformer, tensor_size: int, capacity: Capacity, prefill_length: int
) -> dict[str, int]:
    """Returns the bytes of a replica on `tensor_size` devices that prefills rows of `prefill_length` tokens."""
    arch = model.architecture
    kv_bytes_per_token = layout.get_kv_bytes_per_token(model) // tensor_size
    layer_bytes_per_token = layout.get_activation_bytes_per_token(arch, model.dtype, tensor_size) // arch.layer_count
    prefill_bytes = prefill_length * (kv_bytes_per_token + layer_bytes_per_token)
    prefill_bytes += _estimate_dispatch_bytes(model, prefill_length)
    logit_bytes = 2 * _FLOAT32_BYTES * capacity.slots * arch.padded_vocab_size // tensor_size
    return {
        "model copy": layout.get_replica_bytes(arch, model.dtype) // tensor_size,
        "KV pool": capacity.pages * capacity.page_size * kv_bytes_per_token,
        "workspace": max(prefill_bytes, logit_bytes),
    }


def _estimate_dispatch_bytes(model: Transformer, row_length: int) -> int:
    """A layer of experts holds a sorted input, a sorted output and an unsorted output for each choice of each token."""
    arch = model.architecture
    choice_count = row_length * arch.experts_per_token if arch.expert_count else 0
    return 3 * choice_count * arch.hidden_size * jnp.dtype(model.dtype).itemsize
