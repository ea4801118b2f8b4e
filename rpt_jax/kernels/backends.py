"""The interface of an attention backend, and the selection of one."""

import importlib
from typing import Protocol

from jaxtyping import Array, Float, Int

from rpt_jax.distributed.hardware import BlockSizes, Device
from rpt_jax.errors import UserError
from rpt_jax.forest import Forest
from rpt_jax.kernels.common import AttentionOutput, Pages


class Backend(Protocol):
    """A module of this package. Only `reference` materializes the full score matrix."""

    def forest_attention(
        self,
        q: Float[Array, "token kv_head query_head head_dim"],
        k: Float[Array, "token kv_head head_dim"],
        v: Float[Array, "token kv_head head_dim"],
        forest: Forest,
        block_sizes: BlockSizes,
        window: int = 0,
    ) -> Float[Array, "token kv_head query_head head_dim"]:
        """Returns the attention output for one row of `forest`. It is differentiable in `q`, `k` and `v`.

        With a `window`, a query sees only that many tokens of its path, itself included.
        """

    def paged_attention(
        self,
        q: Float[Array, "sequence kv_head query head_dim"],
        key_pages: Pages,
        value_pages: Pages,
        page_table: Int[Array, "sequence page"],
        lengths: Int[Array, "sequence"],
        block_sizes: BlockSizes,
    ) -> AttentionOutput:
        """Returns the attention of `q[i]` over the first `lengths[i]` tokens of the pages in `page_table[i]`.

        It is fastest when `lengths` is in descending order.
        """


def get_backend(name: str) -> Backend:
    """Imports the backend `name` on first use, because importing Pallas takes a second."""
    return importlib.import_module(f"rpt_jax.kernels.{name}")


def select_backend(requested_backend: str, device: Device, dtype: str, head_dim: int) -> str:
    """Returns the backend name for `requested_backend`, the value of `model.attention`, with "auto" resolved."""
    supports_cudnn = device.compute_capability >= 8 and dtype == "bfloat16" and head_dim <= 128 and head_dim % 8 == 0
    if requested_backend == "cudnn" and not supports_cudnn:
        raise UserError(
            "model.attention=cudnn needs an NVIDIA GPU of compute capability 8.0 (Ampere) or higher, "
            "model.dtype=bfloat16, and a head_dim that is a multiple of 8 and at most 128. Use model.attention=auto."
        )
    if requested_backend != "auto":
        return requested_backend
    if supports_cudnn:
        return "cudnn"
    return "pallas" if device.platform == "tpu" else "xla"
