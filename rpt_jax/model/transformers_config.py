"""Applies the defaults and key conversions of `transformers` to a `config.json`."""

import copy
from typing import Any

# The keys that determine every family's forward pass and initialization. `transformers` gets no unused keys, because it
# would also validate token IDs and generation options, which are not read from it.
_MODEL_KEYS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
    "rms_norm_eps",
    "max_position_embeddings",
    "initializer_range",
    "rope_parameters",
)
# `transformers` moves these into `rope_parameters`.
_TOP_LEVEL_ROPE_KEYS = ("rope_scaling", "rope_theta", "partial_rotary_factor")
# For these a null means as many as `num_attention_heads`, and no window. For other keys it selects the default.
_NULLABLE_KEYS = ("num_key_value_heads", "sliding_window")


class InvalidConfigError(ValueError):
    """`transformers` rejected the config. The message is one line."""


def resolve_config(config: dict[str, Any], family_keys: tuple[str, ...]) -> dict[str, Any]:
    """Returns `_MODEL_KEYS` and `family_keys` with the values that `transformers` uses. It reads no file or network."""
    from transformers import AutoConfig  # The import takes a second, or several where PyTorch is installed.

    keys = *_MODEL_KEYS, *family_keys
    arguments = {
        key: config[key]
        for key in (*keys, *_TOP_LEVEL_ROPE_KEYS)
        if key in config and (config[key] is not None or key in _NULLABLE_KEYS)
    }
    try:
        # Its own token IDs may lie outside a small vocabulary, about which it would warn.
        token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        resolved = AutoConfig.for_model(**copy.deepcopy(arguments), **token_ids)
    except Exception as error:  # Its validators have no narrower common exception type.
        raise InvalidConfigError(" ".join(str(error).split())) from None
    return {key: getattr(resolved, key) for key in keys if hasattr(resolved, key)}
