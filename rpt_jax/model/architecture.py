"""The hyperparameters of the decoder. Every model family is a value of `Architecture`."""

from dataclasses import dataclass
from typing import NamedTuple

from rpt_jax.model.rope import Rope


class AttentionKind(NamedTuple):
    window: int = 0  # A query sees this many tokens, itself included. 0 is all.
    rope: Rope | None = Rope()  # None for a layer without position embeddings.


class NormNames(NamedTuple):
    """The name of the RMSNorm at each place in a layer, or "" where there is none."""

    before_attention: str = "input_layernorm"
    after_attention: str = ""
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str = ""


@dataclass(frozen=True)
class Architecture:
    """The defaults apply only to direct construction. `parse_architecture` takes its defaults from `transformers`."""

    layer_count: int
    hidden_size: int
    intermediate_size: int  # Of the MLP, or of each expert.
    head_count: int
    kv_head_count: int
    head_dim: int
    padded_vocab_size: int
    tied_head: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    activation: str = "silu"
    attention_pattern: tuple[AttentionKind, ...] = (AttentionKind(),)  # It repeats over the layers.
    query_scale: float = 1.0  # Of the attention scores, beside `head_dim**-0.5`.
    qk_norm: str = ""  # Whether queries and keys are normalized by "head", or over the whole "projection".
    norm_names: NormNames = NormNames()  # noqa: RUF009 - A named tuple is immutable.
    norm_offset: float = 0.0  # A norm multiplies by its weight plus this.
    norm_epsilon: float = 1e-6
    scales_embedding: bool = False  # By the square root of `hidden_size`.
    expert_count: int = 0  # 0 for a dense MLP.
    experts_per_token: int = 1
    normalizes_expert_weights: bool = False  # Whether those of a token's chosen experts sum to 1.
    max_positions: int = 131_072
    initializer_range: float = 0.02  # The standard deviation of a randomly initialized matrix.
    lora_rank: int = 0
    lora_scale: float = 1.0

    @property
    def layer_kinds(self) -> list[AttentionKind]:
        return [self.attention_pattern[index % len(self.attention_pattern)] for index in range(self.layer_count)]

    @property
    def layer_windows(self) -> list[int]:
        return [kind.window for kind in self.layer_kinds]
