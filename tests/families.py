"""A small random model of each family, written by `transformers`. Every window is a fraction of a test's sequences."""

import tiny
import torch
import transformers

SIZES = {key: value for key, value in tiny.MODEL_CONFIG.items() if key.endswith(("_size", "_heads"))}
SIZES |= {"num_hidden_layers": 3, "pad_token_id": None, "bos_token_id": None, "eos_token_id": 402}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MIXED_LAYERS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA = MIXED_LAYERS | {
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "head_dim": 16}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}
OPTIONS = {
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
    "olmo3": MIXED_LAYERS | {"rope_scaling": YARN | {"attention_factor": 1.2, "beta_fast": 8.0}},
    "mistral": {"sliding_window": 9},
    "smollm3": {"no_rope_layer_interval": 2, "tie_word_embeddings": False},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3": {"head_dim": 16, "rope_scaling": YARN, "max_position_embeddings": 64},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
}


def write_family_model(directory, model_type, **changes):
    torch.manual_seed(0)
    options = SIZES | OPTIONS[model_type] | changes
    if model_type == "gemma3":
        options = {"text_config": options, "vision_config": VISION | {"patch_size": 4}, "mm_tokens_per_image": 4}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **options))
    for name, param in model.named_parameters():
        param.data = 0.2 * torch.randn_like(param) + ("norm" in name and not model_type.startswith("gemma"))
    model.save_pretrained(directory)
    tiny.write_chatml_tokenizer(directory)
    return directory


def compute_transformers_logits(directory, ids):
    """Returns the model, and its logits over the 403 tokens of the tokenizer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    return model, model(torch.tensor(ids)[None].long()).logits[0, :, :403]


def get_named_gradients(model):
    """Returns the decoder's gradients under the names of a checkpoint's tensors."""
    gradients = {}
    for name, param in model.named_parameters():
        name = name.replace("language_model.", "")
        module, _, projections = name.rpartition(".experts.")
        if module:
            names = projections.removesuffix("_proj").split("_")
            for expert, gradient in enumerate(param.grad):
                parts = zip(names, gradient.chunk(len(names)), strict=True)
                gradients |= {f"{module}.experts.{expert}.{part}_proj.weight": value.numpy() for part, value in parts}
        elif param.grad is not None:
            gradients[name] = param.grad.numpy()
    return gradients
