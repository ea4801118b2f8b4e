"""Rotary position embeddings: the frequencies of each supported `rope_type`."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from jaxtyping import Float

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    """The fields are the keys of `rope_parameters`. A scaled type divides the low frequencies by `factor`."""

    rope_theta: float = 10_000.0
    rope_type: str = "default"
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0  # Llama 3.
    high_freq_factor: float = 4.0
    beta_slow: float = 1.0  # YaRN.
    beta_fast: float = 32.0
    truncate: bool = True
    attention_factor: float = 1.0  # It multiplies both queries and keys.

    @classmethod
    def from_parameters(cls, parameters: dict[str, Any], max_positions: int) -> Self:
        values = {f.name: parameters[f.name] for f in fields(cls) if parameters.get(f.name) is not None}
        if values["rope_type"] == "default":
            return cls(float(values["rope_theta"]))
        if values["rope_type"] == "yarn":
            factor = values.setdefault("factor", max_positions / values["original_max_position_embeddings"])
            scales = [parameters.get(key) or 0 for key in ("mscale", "mscale_all_dim")]
            numerator, denominator = (
                1 + 0.1 * s * math.log(max(factor, 1)) for s in (scales if all(scales) else (1, 0))
            )
            values.setdefault("attention_factor", numerator / denominator)
        else:
            values.pop("attention_factor", None)
        return cls(**values)

    def compute_frequencies(self, head_dim: int) -> Float[np.ndarray, "half_head"]:
        """Returns the rotation in radians per position for each pair of dimensions."""
        frequencies = self.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
        unscaled_fraction: Any = 0.0
        if self.rope_type == "llama3":
            rotation_counts = self.original_max_position_embeddings * frequencies / (2 * math.pi)
            unscaled_fraction = np.interp(rotation_counts, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        elif self.rope_type == "yarn":
            low, high = (self._find_pair_index(count, head_dim) for count in (self.beta_fast, self.beta_slow))
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, head_dim - 1)
            unscaled_fraction = 1 - np.clip((np.arange(head_dim // 2) - low) / (high - low or 1e-3), 0, 1)
        return (frequencies * (unscaled_fraction + (1 - unscaled_fraction) / self.factor)).astype(np.float32)

    def _find_pair_index(self, rotation_count: float, head_dim: int) -> float:
        """Returns the index of the pair that rotates `rotation_count` times over the original context."""
        wavelength = self.original_max_position_embeddings / rotation_count
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), self.rope_theta)
