"""The supported model families, and the `Architecture` that a `config.json` of each describes."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from etils import epath

from rpt_jax import files
from rpt_jax.errors import UserError
from rpt_jax.model.architecture import Architecture, AttentionKind, NormNames
from rpt_jax.model.rope import ROPE_TYPES, Rope
from rpt_jax.model.transformer import ACTIVATIONS
from rpt_jax.model.transformers_config import InvalidConfigError, resolve_config


class Family(NamedTuple):
    class_name: str
    config_keys: tuple[str, ...]  # Those that its class in `transformers` reads, beside the ones that all read.
    fixed_fields: Mapping[str, Any] = {}  # Of `Architecture`. Its class determines them, whatever the config says.


_WINDOW_KEYS = ("sliding_window", "layer_types")
_QWEN_WINDOW_KEYS = (*_WINDOW_KEYS, "use_sliding_window", "max_window_layers")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob")
_GEMMA_KEYS = ("hidden_activation", "query_pre_attn_scalar", "sliding_window_pattern", "rope_local_base_freq")
_OUTPUT_NORMS = NormNames("", "post_attention_layernorm", "", "post_feedforward_layernorm")
_SANDWICH_NORMS = _OUTPUT_NORMS._replace(before_attention="input_layernorm", before_mlp="pre_feedforward_layernorm")
FAMILIES = {
    "llama": Family("LlamaForCausalLM", ("hidden_act", "attention_bias", "mlp_bias")),
    "mistral": Family("MistralForCausalLM", ("hidden_act", *_WINDOW_KEYS)),
    "qwen2": Family("Qwen2ForCausalLM", ("hidden_act", *_QWEN_WINDOW_KEYS), {"qkv_bias": True}),
    "qwen3": Family("Qwen3ForCausalLM", ("hidden_act", "attention_bias", *_QWEN_WINDOW_KEYS), {"qk_norm": "head"}),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        ("hidden_act", "attention_bias", "sliding_window", "use_sliding_window", *_EXPERT_KEYS),
        {"qk_norm": "head"},
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        (
            "hidden_act",
            "attention_bias",
            "mlp_bias",
            "no_rope_layers",
            "no_rope_layer_interval",
            *_WINDOW_KEYS,
            "use_sliding_window",
        ),
    ),
    "olmo3": Family(
        "Olmo3ForCausalLM",
        ("hidden_act", "attention_bias", *_WINDOW_KEYS),
        {"qk_norm": "projection", "norm_names": _OUTPUT_NORMS},
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        ("attention_bias", *_GEMMA_KEYS, *_WINDOW_KEYS),
        {"qk_norm": "head", "norm_names": _SANDWICH_NORMS, "norm_offset": 1.0, "scales_embedding": True},
    ),
}
_MULTIMODAL_GEMMA = "gemma3", "Gemma3ForConditionalGeneration"
# `transformers` would default these to the sizes of a 7B model.
_REQUIRED_SIZE_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_OPTIONAL_SIZE_KEYS = ("num_key_value_heads", "head_dim", "max_position_embeddings", "query_pre_attn_scalar")
_EXPERT_SIZE_KEYS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
# Any true value of these enables a feature that `Transformer` does not implement.
_UNSUPPORTED_KEYS = (
    *("quantization_config", "per_layer_config", "mlp_only_layers"),
    *("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
)


def read_architecture(directory: epath.Path) -> Architecture:
    path = directory / "config.json"
    return parse_architecture(files.read_json(path), str(path))


def parse_architecture(config: dict[str, Any], source: str) -> Architecture:
    """Returns the architecture that the parsed `config.json` describes. `source` names the file in error messages."""
    config = get_text_config(config, source)
    _check_model_type(config, source)
    _check_sizes(config, source)
    for key in filter(config.get, _UNSUPPORTED_KEYS):
        _raise_unsupported(key, source)
    if config.get("decoder_sparse_step") not in (None, 1):
        _raise_unsupported("decoder_sparse_step above 1", source)
    family, config = FAMILIES[config["model_type"]], resolve_family_config(config, source)
    head_count, kv_head_count = config["num_attention_heads"], config["num_key_value_heads"]
    if head_count % kv_head_count:
        raise UserError(
            f"{source}: num_attention_heads={head_count} must be a multiple of num_key_value_heads={kv_head_count}. "
            "Set both keys."
        )
    activation_key = "hidden_act" if "hidden_act" in config else "hidden_activation"
    if config[activation_key] not in ACTIVATIONS:
        _raise_unsupported(f"{activation_key}={config[activation_key]!r}", source)
    head_dim = config.get("head_dim") or config["hidden_size"] // head_count
    pattern = _parse_attention_pattern(config, source)
    # YaRN is usually enabled without raising `max_position_embeddings`.
    yarn_ropes = [rope for _, rope in pattern if rope and rope.rope_type == "yarn"]
    yarn_lengths = [int(rope.factor * rope.original_max_position_embeddings) for rope in yarn_ropes]
    fields = {
        "layer_count": config["num_hidden_layers"],
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["intermediate_size"],
        "head_count": head_count,
        "kv_head_count": kv_head_count,
        "head_dim": head_dim,
        "padded_vocab_size": config["vocab_size"],
        "tied_head": config["tie_word_embeddings"],
        "qkv_bias": config.get("attention_bias", False),
        "output_bias": config.get("attention_bias", False),
        "mlp_bias": config.get("mlp_bias", False),
        "activation": config[activation_key],
        "attention_pattern": pattern,
        "query_scale": (head_dim / config.get("query_pre_attn_scalar", head_dim)) ** 0.5,
        "norm_epsilon": config["rms_norm_eps"],
        "max_positions": max([config["max_position_embeddings"], *yarn_lengths]),
        "initializer_range": config["initializer_range"],
    }
    return Architecture(**fields | _parse_experts(config, source) | dict(family.fixed_fields))


def get_text_config(config: dict[str, Any], source: str) -> dict[str, Any]:
    """Returns `config`, or for a multimodal Gemma 3 the config of its language model as a model of its own."""
    model_type, class_name = _MULTIMODAL_GEMMA
    if config.get("model_type") != model_type or config.get("architectures") not in (None, [], [class_name]):
        return config
    if not isinstance(text_config := config.get("text_config"), dict):
        raise UserError(f"{source} lacks the key 'text_config'.")
    shared_keys = ("tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id", "pad_token_id")
    text_config = text_config | {key: config[key] for key in shared_keys if config.get(key) is not None}
    text_config |= {"model_type": "gemma3_text", "architectures": [FAMILIES["gemma3_text"].class_name]}
    resolved = resolve_family_config(text_config, source)  # The published files omit the sizes that are defaults.
    return text_config | {key: resolved[key] for key in _REQUIRED_SIZE_KEYS}


def resolve_family_config(config: dict[str, Any], source: str) -> dict[str, Any]:
    """Returns the keys that the family's forward pass reads, with the values that `transformers` uses."""
    keys = FAMILIES[config["model_type"]].config_keys
    if "use_sliding_window" in keys and not config.get("use_sliding_window"):
        keys = tuple(key for key in keys if key not in _QWEN_WINDOW_KEYS)
    try:
        return resolve_config(config, keys)
    except InvalidConfigError as error:
        raise UserError(f"{source} is not a valid {config['model_type']} config: {error}") from None


def _parse_attention_pattern(config: dict[str, Any], source: str) -> tuple[AttentionKind, ...]:
    """Returns the shortest pattern whose repetition gives each layer's kind."""
    layer_count, window = config["num_hidden_layers"], config.get("sliding_window")
    layer_types = (
        config.get("layer_types") or ["full_attention" if window is None else "sliding_attention"] * layer_count
    )
    rope_flags = config.get("no_rope_layers") or [1] * layer_count  # Despite its name, 1 means that a layer has RoPE.
    if len(rope_flags) < layer_count:
        raise UserError(f"{source}: no_rope_layers has {len(rope_flags)} entries, for {layer_count} layers.")
    kinds = []
    for layer_type, has_rope in zip(layer_types, rope_flags, strict=False):
        if layer_type not in ("full_attention", "sliding_attention"):
            _raise_unsupported(f"the layer type {layer_type!r}", source)
        if (is_sliding := layer_type == "sliding_attention") and (window is None or window < 1):
            raise UserError(f"{source}: sliding_window is {window!r}, but a sliding layer needs a positive integer.")
        rope = _parse_rope(config, layer_type, source)
        kinds.append(AttentionKind(window if window and is_sliding else 0, rope if has_rope else None))
    period = next(size for size in range(1, layer_count + 1) if kinds[size:] == kinds[:-size])
    return tuple(kinds[:period])


def _parse_rope(config: dict[str, Any], layer_type: str, source: str) -> Rope:
    parameters = config["rope_parameters"]
    if any(isinstance(value, dict) for value in parameters.values()):
        if "layer_types" not in config or not parameters.get(layer_type):
            _raise_unsupported("rope_parameters per layer type", source)
        parameters = parameters[layer_type] | {"truncate": True}  # `transformers` does not read it from there.
    if parameters["rope_type"] not in ROPE_TYPES:
        _raise_unsupported(f"rope_type={parameters['rope_type']!r}", source)
    if parameters.get("partial_rotary_factor") not in (None, 1):
        _raise_unsupported("partial_rotary_factor", source)
    return Rope.from_parameters(parameters, config["max_position_embeddings"])


def _parse_experts(config: dict[str, Any], source: str) -> dict[str, Any]:
    if "num_experts" not in config:
        return {}
    if config["num_experts_per_tok"] > config["num_experts"]:
        raise UserError(f"{source}: num_experts_per_tok must be at most num_experts={config['num_experts']}.")
    return {
        "intermediate_size": config["moe_intermediate_size"],
        "expert_count": config["num_experts"],
        "experts_per_token": config["num_experts_per_tok"],
        "normalizes_expert_weights": config["norm_topk_prob"],
    }


def _check_model_type(config: dict[str, Any], source: str) -> None:
    model_type = config.get("model_type")
    class_names = config.get("architectures") or []
    if model_type not in FAMILIES or class_names not in ([], [FAMILIES[model_type].class_name]):
        raise UserError(
            f"{source}: the architecture {', '.join(class_names) or model_type} (model_type {model_type!r}) is not "
            f"supported. rpt_jax runs the causal language models of {', '.join([*FAMILIES, _MULTIMODAL_GEMMA[0]])}."
        )


def _check_sizes(config: dict[str, Any], source: str) -> None:
    for key in (*_REQUIRED_SIZE_KEYS, *_OPTIONAL_SIZE_KEYS, *_EXPERT_SIZE_KEYS):
        value = config.get(key)
        if value is None and key in _REQUIRED_SIZE_KEYS:
            raise UserError(f"{source} lacks the key {key!r}.")
        if value is not None and (type(value) is not int or value < 1):
            raise UserError(f"{source}: {key} is {value!r} but must be a positive integer.")


def _raise_unsupported(feature: str, source: str) -> NoReturn:
    raise UserError(f"{source}: {feature} is not supported.")
