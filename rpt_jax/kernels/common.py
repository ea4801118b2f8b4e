"""Constants, types and matmul helpers for all attention backends."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

# The `checkpoint_name` of matmul and attention outputs. Without `remat`, only these are saved for the backward pass.
SAVED_ACTIVATION = "saved_activation"
# The score of a masked key. It is finite, so that a fully masked query does not produce NaN.
MASK_VALUE = -1e30
# The limit on the workspace of cuDNN's backward pass.
CUDNN_WORKSPACE_BYTES = 2**31

Pages = Float[Array, "page kv_head token head_dim"]


def get_matmul_precision(dtype: Any) -> str | None:
    """Returns "highest" for float32, whose operands accelerators otherwise round to bfloat16 or TF32."""
    return "highest" if dtype == jnp.float32 else None


def contract(equation: str, left: Array, right: Array, dtype: Any = None) -> Array:
    """Returns the `einsum` of `left` and `right` in `dtype`, at full precision for float32 operands."""
    return jnp.einsum(equation, left, right, precision=get_matmul_precision(left.dtype), preferred_element_type=dtype)


class AttentionOutput(NamedTuple):
    """The attention output over a subset of the keys, and the logsumexp of their scores."""

    output: Float[Array, "*query head_dim"]
    logsumexp: Float[Array, "*query"]

    def mask_output(self, has_keys: Array) -> "AttentionOutput":
        """Zeroes the queries for which `has_keys` is false. Kernels leave their results undefined."""
        return AttentionOutput(
            jnp.where(has_keys[..., None], self.output, 0), jnp.where(has_keys, self.logsumexp, MASK_VALUE)
        )

    def merge_with(self, other: "AttentionOutput") -> "AttentionOutput":
        """Returns the attention over the union of the disjoint keys of `self` and `other`."""
        logsumexp = jnp.logaddexp(self.logsumexp, other.logsumexp)
        fraction = jnp.exp(self.logsumexp - logsumexp)[..., None]
        return AttentionOutput(fraction * self.output + (1 - fraction) * other.output, logsumexp)
