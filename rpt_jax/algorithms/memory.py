"""Fits a config's model to its devices' memory. Training and `plan` share these choices."""

import math
from dataclasses import replace

import jax

from rpt_jax.algorithms.state import cast_for_compute, get_abstract_state
from rpt_jax.config.options import Config
from rpt_jax.distributed import hardware
from rpt_jax.distributed.sharding import AnyMesh, PyTree
from rpt_jax.kernels.backends import select_backend
from rpt_jax.model import layout
from rpt_jax.model.architecture import Architecture
from rpt_jax.model.transformer import Transformer

_MAX_SHARED_ROW_TOKENS = 8192
_SMALL_MODEL_PARAMS = 2**21


def fit_model(
    config: Config, arch: Architecture, vocab_size: int, mesh: AnyMesh, device: hardware.Device
) -> Transformer:
    """Returns the model with the dtype, block sizes, attention back end and remat threshold that suit `device`."""
    layout.check_tensor_size("mesh.tensor", mesh.shape["tensor"], arch, mesh.size)
    dtype = hardware.resolve_dtype(config.model.dtype, device)
    block_sizes = hardware.BLOCK_SIZES[device.platform]
    if layout.count_params(layout.get_param_shapes(arch)) < _SMALL_MODEL_PARAMS:
        block_sizes = block_sizes.minimize_programs()
    microbatch_tokens = block_sizes.microbatch
    if config.train.positions_per_document > 1:  # They share their context only if their responses fit in its row.
        microbatch_tokens = max(microbatch_tokens, min(4 * config.task.max_context, _MAX_SHARED_ROW_TOKENS))
    block_sizes = replace(block_sizes, microbatch=config.train.microbatch_tokens or microbatch_tokens)
    if rank := config.model.lora_rank:
        arch = replace(arch, lora_rank=rank, lora_scale=config.model.lora_alpha / rank)
    attention = select_backend(config.model.attention, device, dtype, arch.head_dim)
    model = Transformer(arch, vocab_size, mesh, block_sizes, dtype, attention=attention)

    gradient_bytes = 2 * get_bytes_per_device(get_abstract_state(model).params)  # A microbatch's, and the total.
    activation_bytes = (get_free_bytes(config, model, device.memory) - gradient_bytes) / 2
    max_tokens = activation_bytes / layout.get_activation_bytes_per_token(arch, dtype, mesh.shape["tensor"])
    auto_threshold = math.inf if max_tokens >= get_max_row_length(config, model) else max(max_tokens, 0)
    return model.clone(remat_threshold={"auto": auto_threshold, "on": 0, "off": math.inf}[config.model.remat])


def get_max_row_length(config: Config, model: Transformer) -> int:
    """Returns the approximate maximum number of tokens in a device's forward pass."""
    return max(model.block_sizes.microbatch, config.task.max_context + config.rollout.max_tokens)


def get_free_bytes(config: Config, model: Transformer, device_bytes: int) -> int:
    """Returns what the training state leaves of `device_bytes`. Sampling and the update use it in turn."""
    copies = get_abstract_reference(config, model), get_abstract_average(config, model)
    return device_bytes - get_bytes_per_device((get_abstract_state(model), copies))


def get_abstract_average(config: Config, model: Transformer) -> PyTree:
    return get_abstract_state(model).params if config.rlp.ema_decay else {}


def get_abstract_reference(config: Config, model: Transformer) -> PyTree:
    """Describes the KL term's copy of the trained parameters, in the update's dtypes so that the initial KL is 0.

    Under LoRA it shares the frozen base, and needs adapters only if a warm-up trained them.
    """
    if not config.grpo.kl_coefficient or (config.model.lora_rank and not config.train.format_steps):
        return {}
    return cast_for_compute(model, get_abstract_state(model).params)


def get_bytes_per_device(abstract_tree: PyTree) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(abstract_tree))
