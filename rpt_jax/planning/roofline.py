"""The lower bound on decoding time, from a device's measured peak FLOP/s and bandwidth."""

from collections.abc import Sequence

import jax.numpy as jnp

from rpt_jax.distributed.hardware import Ceilings
from rpt_jax.distributed.sharding import get_shard_count
from rpt_jax.model import flops, layout
from rpt_jax.model.transformer import Transformer
from rpt_jax.tracker import DecodeChunk


def estimate_param_bytes(model: Transformer, token_count: float) -> float:
    """Returns the bytes of the matrices that a replica reads to decode `token_count` tokens in one step.

    It reads only the experts that some token chose, which are taken to be uniformly random.
    """
    arch, expert_count = model.architecture, model.architecture.expert_count or 1
    chosen_count = expert_count * (1 - (1 - arch.experts_per_token / expert_count) ** max(token_count, 1))
    param_count = arch.layer_count * flops.count_layer_params(arch, chosen_count) + flops.count_head_params(arch)
    return param_count * jnp.dtype(model.dtype).itemsize


def estimate_kv_bytes(model: Transformer, chunk: DecodeChunk) -> float:
    """Returns the bytes of the KV cache that `chunk` reads."""
    key_count = flops.limit_to_windows(model.architecture, chunk.tokens, chunk.keys_read)
    return key_count * layout.get_kv_bytes_per_token(model)


def compute_roofline_fraction(model: Transformer, chunks: Sequence[DecodeChunk], ceilings: Ceilings) -> float:
    """Returns the roofline time of `chunks`, decoded on `model.mesh`, over their measured time.

    A decode step has matmuls with the params, and attention. Each is bound either by bandwidth or by compute.
    """
    arch = model.architecture
    replica_count = get_shard_count(model.mesh, "row")

    def compute_seconds(byte_count: float, flop_count: float) -> float:
        return max(byte_count / ceilings.bytes_per_second, flop_count / ceilings.flops_per_second) / model.mesh.size

    def compute_chunk_seconds(chunk: DecodeChunk) -> float:
        pass_count = replica_count * chunk.passes
        param_bytes = pass_count * estimate_param_bytes(model, chunk.tokens / pass_count)
        matmul_flops = flops.compute_forward_flops(arch, chunk.tokens, 0, chunk.tokens)
        attention_flops = flops.compute_forward_flops(arch, chunk.tokens, chunk.keys_seen, chunk.tokens) - matmul_flops
        return compute_seconds(param_bytes, matmul_flops) + compute_seconds(
            estimate_kv_bytes(model, chunk), attention_flops
        )

    return sum(map(compute_chunk_seconds, chunks)) / sum(chunk.seconds for chunk in chunks)
