"""The description of an export: its config, tokenizer and model card, but not its weights or manifest."""

import re
from dataclasses import dataclass
from typing import Any

from etils import epath

from rpt_jax import files, hub
from rpt_jax.model.families import FAMILIES, get_text_config, resolve_family_config
from rpt_jax.pretrained.model_card import MODEL_CARD_FILE, format_model_card, format_usage_section, list_possible_cards
from rpt_jax.pretrained.usage_snippet import format_usage_snippet
from rpt_jax.task.prompting import Prompting
from rpt_jax.tokenizer.export import build_tokenizer_files
from rpt_jax.tokenizer.tokenizer import Tokenizer

# `transformers` records where it loaded a model, in keys such as `_name_or_path`, `tokenizer_file` and `cache_dir`.
_PATH_KEY = re.compile(r"_(path|file|dir)$")
_CONFIG_FILES = ("config.json", "generation_config.json", "tokenizer_config.json")


@dataclass(frozen=True)
class SourceModel:
    """The model that training started from."""

    directory: epath.Path
    tokenizer: Tokenizer
    tied_head: bool
    hub_id: str | None
    from_scratch: bool


def build_description(
    source: SourceModel, dtype: str, step: int, method: str, prompting: Prompting | None
) -> dict[str, bytes]:
    """Returns the contents of the description files, by file name."""
    contents = _read_source_files(source.directory)
    json_files = build_tokenizer_files(source.directory, source.tokenizer)
    config = _build_model_config(source.directory, dtype)
    if resolve_family_config(config, "config.json")["tie_word_embeddings"] and not source.tied_head:
        config["tie_word_embeddings"] = False
    json_files["config.json"] = config
    for name in _CONFIG_FILES:
        if name in json_files or name in contents:
            original = json_files[name] if name in json_files else files.read_json(source.directory / name)
            if (without_paths := _remove_paths(original)) != original:
                json_files[name] = without_paths
    contents |= {name: files.encode_json(content) for name, content in json_files.items()}
    model_card = format_model_card(source.hub_id, method, step, source.from_scratch)
    if prompting:
        model_card += format_usage_section(format_usage_snippet(prompting, source.tokenizer), prompting.temperature)
    return contents | {MODEL_CARD_FILE: model_card.encode()}


def list_legacy_contents(source: SourceModel, step: int) -> list[tuple[str, bytes]]:
    """Returns the (name, content) pairs that version 0.1.0, whose manifest lists no files, could export at `step`."""
    contents = list(_read_source_files(source.directory).items())
    cards = list_possible_cards(source.hub_id, step, source.from_scratch)
    contents += [(MODEL_CARD_FILE, card.encode()) for card in cards]
    for dtype in ("float32", "bfloat16"):
        contents.append(("config.json", files.encode_json(_build_model_config(source.directory, dtype))))
    path = source.directory / "tokenizer_config.json"
    tokenizer_config = files.read_json(path) if path.exists() else {}
    tokenizer_config.pop("auto_map", None)
    tokenizer_config |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return [*contents, (path.name, files.encode_json(tokenizer_config))]


def _read_source_files(directory: epath.Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in hub.list_description_files(directory)}


def _remove_paths(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _remove_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (_PATH_KEY.search(key) and isinstance(value, str))
    }


def _build_model_config(directory: epath.Path, dtype: str) -> dict[str, Any]:
    """Sets the dtype and RoPE under both sets of keys: `transformers` 4 silently ignores those of version 5."""
    path = directory / "config.json"
    config = get_text_config(files.read_json(path), str(path))
    config.pop("auto_map", None)
    return config | {
        "architectures": [FAMILIES[config["model_type"]].class_name],
        "dtype": dtype,
        "torch_dtype": dtype,
        **_build_rope_keys(resolve_family_config(config, str(path))["rope_parameters"]),
    }


def _build_rope_keys(parameters: dict[str, Any]) -> dict[str, Any]:
    rope = parameters.get("full_attention", parameters)
    rope.pop("type", None)  # Version 4's name for `rope_type`.
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    keys = {
        "rope_parameters": parameters,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }
    if sliding_rope := parameters.get("sliding_attention"):
        keys["rope_local_base_freq"] = sliding_rope["rope_theta"]
    return keys
