"""Counts model FLOPs, with each shared prefix once, and hardware FLOPs, with padding and recomputation."""

import statistics
from collections.abc import Sequence

import jax
import numpy as np

from rpt_jax.batch import Tokens
from rpt_jax.forest import Forest, get_common_prefix_length
from rpt_jax.model.architecture import Architecture
from rpt_jax.model.transformer import Transformer
from rpt_jax.tracker import ComputeCost


def compute_forward_flops(arch: Architecture, token_count: float, key_count: float, target_count: float) -> float:
    """The tokens attend to `key_count` keys in all, and the head runs at each target. A multiply-add counts two."""
    attention_multiply_adds = limit_to_windows(arch, token_count, key_count) * 2 * arch.head_count * arch.head_dim
    layer_multiply_adds = token_count * count_layer_params(arch, arch.experts_per_token) + attention_multiply_adds
    return 2 * (arch.layer_count * layer_multiply_adds + target_count * count_head_params(arch))


def limit_to_windows(arch: Architecture, token_count: float, key_count: float) -> float:
    """Returns the mean `key_count` of the layers, if no windowed layer's tokens see more than a window on average."""
    if not any(window for window, _ in arch.attention_pattern):
        return key_count
    return statistics.fmean(
        min(key_count, token_count * window) if window else key_count for window in arch.layer_windows
    )


def compute_model_cost(arch: Architecture, sequences: Sequence[Tokens], target_count: int) -> ComputeCost:
    """Returns the cost of a forward pass over `sequences`."""
    ordered = sorted(sequences, key=lambda ids: ids.tobytes())
    token_count = key_count = 0
    for index, ids in enumerate(ordered):
        shared_count = get_common_prefix_length(ids, ordered[index - 1]) if index else 0
        token_count += len(ids) - shared_count
        key_count += (len(ids) - shared_count) * (len(ids) + shared_count + 1) // 2
    return ComputeCost(token_count, compute_forward_flops(arch, token_count, key_count, target_count))


def compute_hardware_cost(model: Transformer, token_count: float, key_count: float, target_count: float) -> ComputeCost:
    """Returns this host's part of a forward pass on the model's devices."""
    fraction = np.mean([device.process_index == jax.process_index() for device in model.mesh.devices.flat]).item()
    total_flops = compute_forward_flops(model.architecture, token_count, key_count, target_count)
    return ComputeCost(fraction * token_count, fraction * total_flops)


def compute_forest_hardware_cost(
    model: Transformer, forest: Forest, target_counts: np.ndarray | int = 0, with_backward: bool = False
) -> ComputeCost:
    """Returns `compute_hardware_cost` for `forest`, with `target_counts` targets in its rows."""
    row_count, length = np.shape(forest.tokens)
    token_count = row_count * length
    key_count = int(np.sum(forest.positions, dtype=np.int64)) + token_count
    chunk_count = -(-int(np.max(target_counts)) // model.block_sizes.head_chunk)
    forward = compute_hardware_cost(
        model, token_count, key_count, row_count * chunk_count * model.block_sizes.head_chunk
    )
    if not with_backward:
        return forward
    remat_flops = compute_hardware_cost(model, token_count, key_count, 0).flops * (length > model.remat_threshold)
    return ComputeCost(forward.tokens, count_training_passes(model.architecture) * forward.flops + remat_flops)


def count_training_passes(arch: Architecture) -> int:
    """Returns an update's cost in forward passes. Frozen matrices need no gradient of their own."""
    return 2 if arch.lora_rank else 3


def count_layer_params(arch: Architecture, expert_count: float) -> float:
    """Counts the attention's projections, the router and `expert_count` MLPs. A dense layer has one."""
    attention_size = 2 * (arch.head_count + arch.kv_head_count) * arch.head_dim
    return arch.hidden_size * (attention_size + arch.expert_count + 3 * expert_count * arch.intermediate_size)


def count_head_params(arch: Architecture) -> int:
    return arch.padded_vocab_size * arch.hidden_size
