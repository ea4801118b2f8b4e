"""Verifies the attention kernels against the reference implementation on this run's devices."""

import logging

import jax

from rpt_jax.distributed import hosts
from rpt_jax.errors import UserError
from rpt_jax.kernels import parity
from rpt_jax.kernels.backends import get_backend
from rpt_jax.model.transformer import Transformer

logger = logging.getLogger(__name__)


class KernelError(UserError):
    """An attention kernel failed to import, compile or run, or gave wrong values. All hosts raise it."""


def verify_attention(model: Transformer, requested_backend: str, group_size: int) -> Transformer:
    """Returns `model` if its kernels pass. Otherwise falls back to XLA if `requested_backend` is "auto", or raises."""
    if model.attention == "xla":
        return model
    # Fused kernels depend on the driver and the device, and an incorrect one would fail silently.
    try:
        compare_kernels(model, group_size)
    except KernelError as error:
        if requested_backend != "auto":
            raise UserError(f"{error} Set model.attention to auto or xla, and please report this.") from error
        logger.warning(f"{error} Using model.attention=xla instead, which is slower. Please report this.")
        return model.clone(attention="xla")
    return model


def compare_kernels(model: Transformer, group_size: int) -> dict[str, float]:
    """Logs and returns each kernel's relative error on small inputs with the head shape of `model`."""
    arch = model.architecture
    logger.info(f"Attention by {model.attention} on {jax.devices()[0].device_kind}, in {model.dtype}")
    kv_heads_per_device = arch.kv_head_count // model.mesh.shape["tensor"]
    head_shape = kv_heads_per_device, arch.head_count // arch.kv_head_count, arch.head_dim
    errors = {}
    failure = ""
    try:
        errors = parity.measure_kernel_errors(
            get_backend(model.attention),
            head_shape,
            group_size,
            model.block_sizes,
            model.dtype,
            any(arch.layer_windows),
        )
    except Exception as error:  # Private JAX modules, Mosaic and cuDNN have no narrower common exception type.
        failure = f"failed with {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    _raise_if_any_host_failed(model, failure)
    check_kernel_errors(model, errors)
    return errors


def check_kernel_errors(model: Transformer, errors: dict[str, float]) -> None:
    """Logs `errors`, and raises `KernelError` if one exceeds the tolerance of `model.dtype`."""
    tolerance = parity.TOLERANCES[model.dtype]
    failed_names = [name for name, error in errors.items() if not error <= tolerance]
    for name, error in errors.items():
        logger.info(f"  {name:<28}relative error {error:.1e}  {'WRONG' if name in failed_names else 'ok'}")
    failure = f"differs from the reference implementation by more than {tolerance:g} in: {', '.join(failed_names)}"
    _raise_if_any_host_failed(model, failure if failed_names else "")


def _raise_if_any_host_failed(model: Transformer, failure: str) -> None:
    """Raises `KernelError` on all hosts if `failure` is not empty on any host."""
    if first_failure := next(filter(None, hosts.all_gather_json(failure)), None):
        raise KernelError(f"Attention by {model.attention} {first_failure}.")
