"""Accelerators and model shapes that `plan` knows by name."""

import re
from dataclasses import dataclass
from typing import Any

from rpt_jax.distributed.hardware import Device
from rpt_jax.errors import UserError
from rpt_jax.model.architecture import Architecture, AttentionKind
from rpt_jax.model.families import FAMILIES
from rpt_jax.model.rope import Rope


@dataclass(frozen=True)
class Chip:
    """An accelerator's published specifications."""

    platform: str
    device_kind_pattern: str  # A regular expression for JAX's `device_kind`.
    memory_gib: float
    tflops: float  # Dense, in the compute dtype that `model.dtype=auto` selects.
    bandwidth_gb_per_second: float
    link_gb_per_second: float  # To a neighbouring device, in one direction.
    units_per_chip: int = 1  # The names of v4 and v5p slices count cores, two to a chip.
    compute_capability: float = 0

    @property
    def device(self) -> Device:
        """The chip as a `Device`. By default JAX preallocates 75% of a GPU's memory. The TPU runtime reserves some."""
        usable_bytes = int(self.memory_gib * 2**30 * (0.75 if self.platform == "gpu" else 0.95))
        return Device(self.platform, usable_bytes, self.compute_capability)


CHIPS = {
    "v4": Chip("tpu", "TPU v4", 32, 275, 1200, 45, units_per_chip=2),
    "v5e": Chip("tpu", "TPU v5( lite|e)", 16, 197, 800, 45),
    "v5p": Chip("tpu", "TPU v5p?", 95, 459, 2765, 90, units_per_chip=2),
    "v6e": Chip("tpu", "TPU v6( lite|e)", 32, 918, 1600, 90),
    "t4": Chip("gpu", "Tesla T4", 15, 8.1, 320, 16, compute_capability=7.5),
    "l4": Chip("gpu", "NVIDIA L4", 22.5, 121, 300, 32, compute_capability=8.9),
    "a100": Chip("gpu", "NVIDIA A100.*", 80, 312, 2039, 300, compute_capability=8),
    "h100": Chip("gpu", "NVIDIA H100 80GB HBM3", 80, 989, 3350, 450, compute_capability=9),
    "h200": Chip("gpu", "NVIDIA H200", 140, 989, 4800, 450, compute_capability=9),
}

_GEMMA_3_27B = Architecture(
    *(62, 5376, 21_504, 32, 16, 128, 262_208),
    tied_head=True,
    activation="gelu_pytorch_tanh",
    attention_pattern=(*[AttentionKind(1024)] * 5, AttentionKind(0, Rope(1e6, "linear", 8.0))),
    query_scale=(128 / 168) ** 0.5,
    **FAMILIES["gemma3_text"].fixed_fields,
)
_QWEN3_30B_A3B = Architecture(
    *(48, 2048, 768, 32, 4, 128, 151_936),
    attention_pattern=(AttentionKind(0, Rope(1e6)),),
    expert_count=128,
    experts_per_token=8,
    normalizes_expert_weights=True,
    max_positions=40_960,
    **FAMILIES["qwen3_moe"].fixed_fields,
)
ARCHITECTURES = {
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": Architecture(28, 1536, 8960, 12, 2, 128, 151_936, qkv_bias=True),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": Architecture(28, 3584, 18_944, 28, 4, 128, 152_064, qkv_bias=True),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-14B": Architecture(48, 5120, 13_824, 40, 8, 128, 152_064, qkv_bias=True),
    "google/gemma-3-27b-it": _GEMMA_3_27B,
    "google/gemma-3-27b-pt": _GEMMA_3_27B,
    "Qwen/Qwen3-30B-A3B": _QWEN3_30B_A3B,
}


def build_qwen2_config(arch: Architecture) -> dict[str, Any]:
    """Returns the `config.json` of one of the Qwen2 models in `ARCHITECTURES`."""
    return {
        "model_type": "qwen2",
        "num_hidden_layers": arch.layer_count,
        "hidden_size": arch.hidden_size,
        "intermediate_size": arch.intermediate_size,
        "num_attention_heads": arch.head_count,
        "num_key_value_heads": arch.kv_head_count,
        "vocab_size": arch.padded_vocab_size,
        "tie_word_embeddings": arch.tied_head,
        "max_position_embeddings": arch.max_positions,
    }


def find_chip(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if re.fullmatch(chip.device_kind_pattern, device_kind)), None)


def find_hardware(name: str) -> tuple[Chip, int]:
    """Returns the chip and the device count for a `name` such as `v5p-128`, `h100` or `h100-8`."""
    match = re.fullmatch(r"([a-z0-9]+?)(?:[-x]([1-9]\d*))?", name.lower().replace("v5litepod", "v5e"))
    if match and (chip := CHIPS.get(match[1])):
        unit_count = int(match[2] or chip.units_per_chip)
        if unit_count % chip.units_per_chip == 0:
            return chip, unit_count // chip.units_per_chip
    raise UserError(
        f"--hardware={name!r} is unknown. Use one of {', '.join(CHIPS)} and a size, as in v5p-128, v6e-64 or h100-8."
    )
