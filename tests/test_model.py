"""The decoder against `transformers`, through imported and exported model files."""

import fnmatch
import json
import shutil

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import safetensors.torch
import tiny
import torch
import transformers
from etils import epath

from rpt_jax import UserError, hub
from rpt_jax.algorithms.examples import build_supervised_examples
from rpt_jax.algorithms.state import initialize_state
from rpt_jax.algorithms.update import update_policy
from rpt_jax.config.options import OptimConfig
from rpt_jax.forest import pack_rows, stack_rows
from rpt_jax.model import head, safetensor_files
from rpt_jax.model.attention import compute_forest_forward
from rpt_jax.model.families import parse_architecture
from rpt_jax.model.rope import Rope
from rpt_jax.model.transformer import compute_rotation
from rpt_jax.pretrained.pretrained import Pretrained

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 32
SIZES = {key: value for key, value in tiny.MODEL_CONFIG.items() if key.endswith(("_size", "_layers", "_heads"))}
VARIANTS = {
    "qwen2": ("qwen2", {"sliding_window": 4, "use_sliding_window": False}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}, "tie_word_embeddings": True}),
}
TOKENS = np.random.default_rng(0).integers(400, size=45, dtype=np.int32)


def save_random_model(directory, variant, dtype=torch.float32, **options):
    model_type, changes = VARIANTS[variant]
    torch.manual_seed(0)
    model_config = transformers.AutoConfig.for_model(model_type, **SIZES, **changes)
    model = transformers.AutoModelForCausalLM.from_config(model_config)
    for name, param in model.named_parameters():
        param.data = torch.randn_like(param) * 0.2 + ("norm" in name)
    model.to(dtype).save_pretrained(directory, **options)
    tiny.write_chatml_tokenizer(directory)


def compute_transformers_logits(name, tokens=TOKENS):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model(torch.tensor(tokens)[None].long()).logits[0].detach().numpy()


def load_pretrained(name):
    pretrained = Pretrained(str(name), "model.name")
    model = tiny.make_model(pretrained.architecture, pretrained.architecture.padded_vocab_size)
    return pretrained, model, pretrained.load_params(model.mesh, "float32")


def compute_logits(model, params, tokens=TOKENS):
    forest = stack_rows(pack_rows([tokens], 64), 16)
    return np.asarray(compute_forest_logits(model, params, forest), np.float32)[0, : len(tokens)]


def compute_loaded_logits(directory):
    _, model, params = load_pretrained(directory)
    return compute_logits(model, params)


@jax.jit(static_argnames="model")
def compute_forest_logits(model, params, forest):
    return head.compute_logits(model, model.get_head(params), compute_forest_forward(model, params, forest).hidden, 1.0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    save_random_model(tmp_path, variant, torch.bfloat16, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    _, model, params = load_pretrained(tmp_path)
    assert {param.dtype for param in jax.tree.leaves(params)} == {jnp.dtype("float32")}
    np.testing.assert_allclose(compute_logits(model, params), compute_transformers_logits(tmp_path), rtol=0, atol=1e-4)


def test_logits_match_transformers_on_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    pretrained, model, params = load_pretrained(name)
    tokens = np.array(pretrained.tokenizer.encode(tiny.TEXTS[0])[:48], np.int32)
    expected_logits = compute_transformers_logits(name, tokens)
    np.testing.assert_allclose(compute_logits(model, params, tokens), expected_logits, rtol=0, atol=1e-3)


def test_bfloat16_logits_are_close_to_float32():
    model = tiny.make_model()
    params = tiny.make_params(model)
    float32_logits = compute_logits(model, params, TOKENS % 30)[:, :30]
    bfloat16_logits = compute_logits(model.clone(dtype="bfloat16"), params, TOKENS % 30)[:, :30]
    assert 0 < np.abs(float32_logits - bfloat16_logits).mean() < 0.03


@pytest.mark.parametrize(("variant", "has_stored_head"), [("qwen2", False), ("llama3", False), ("llama3", True)])
def test_tied_and_untied_heads_train_export_and_reload(tmp_path, monkeypatch, variant, has_stored_head):
    save_random_model(tmp_path, variant)
    if has_stored_head:
        store_head(tmp_path, torch.clone)
    pretrained, model, params = load_pretrained(tmp_path)
    assert pretrained.architecture.tied_head == (variant == "llama3")
    initial_logits = compute_logits(model, params)
    examples = build_supervised_examples([tiny.make_rollout([5, 6], prompt_ids=TOKENS[:4])])
    state, _ = update_policy(model, initialize_state(model, params), examples, OptimConfig(), 1e-2)
    trained_logits = compute_logits(model, state.params)
    assert np.abs(trained_logits - initial_logits).max() > 0.1

    monkeypatch.setattr(safetensor_files, "_FILE_BYTES", 60_000 if has_stored_head else 2**30)
    pretrained.export(epath.Path(tmp_path / "out"), model, state.params, "float32", step=1, method="rpt")
    assert (tmp_path / "out/hf/model.safetensors.index.json").exists() == has_stored_head
    np.testing.assert_allclose(compute_transformers_logits(tmp_path / "out/hf"), trained_logits, rtol=0, atol=1e-4)
    for export_format in ("hf", "orbax"):
        np.testing.assert_array_equal(compute_loaded_logits(tmp_path / "out" / export_format), trained_logits)


def store_head(directory, make_head):
    """Adds `make_head(embedding)` as `lm_head.weight`, although the config in `directory` says that it is tied."""
    tensors = safetensors.torch.load_file(directory / "model.safetensors")
    tensors["lm_head.weight"] = make_head(tensors["model.embed_tokens.weight"].clone())
    safetensors.torch.save_file(tensors, directory / "model.safetensors")


@pytest.mark.parametrize("changed_row", [0, 415])
def test_distinct_stored_head_overrides_tied_config(tmp_path, monkeypatch, changed_row):
    monkeypatch.setattr(safetensor_files, "_COMPARED_ROW_COUNT", 100)
    save_random_model(tmp_path, "llama3")
    store_head(tmp_path, lambda embedding: embedding.index_fill(0, torch.tensor(changed_row), 1.0))
    pretrained, model, params = load_pretrained(tmp_path)
    expected_logits = compute_transformers_logits(tmp_path)
    np.testing.assert_allclose(compute_logits(model, params), expected_logits, rtol=0, atol=1e-4)

    pretrained.save_snapshot(epath.Path(tmp_path / "snapshot"), with_weights=False)
    reopened = Pretrained.open_snapshot(epath.Path(tmp_path / "snapshot"))
    reopened_params = reopened.load_params(model.mesh, "float32")
    reopened.export(epath.Path(tmp_path / "out"), model, reopened_params, "float32", 0, "rpt")
    assert json.loads((tmp_path / "out/hf/config.json").read_text())["tie_word_embeddings"] is False
    np.testing.assert_array_equal(compute_transformers_logits(tmp_path / "out/hf"), expected_logits)
    np.testing.assert_array_equal(compute_loaded_logits(tmp_path / "out/orbax"), compute_logits(model, params))


def test_run_that_ignored_distinct_head_keeps_tied_head(tmp_path):
    save_random_model(tmp_path, "llama3")
    store_head(tmp_path, torch.neg)
    directory = epath.Path(tmp_path)
    fingerprint = hub.compute_content_fingerprint(
        [*hub.list_description_files(directory), directory / "model.safetensors"]
    )
    untied = Pretrained(str(tmp_path), "")
    tied = Pretrained(str(tmp_path), "", stored_fingerprint=fingerprint)
    assert tied.fingerprint == fingerprint != untied.fingerprint
    assert "lm_head" not in tied.load_params(tiny.make_test_mesh(), "float32")["params"]
    assert Pretrained(str(tmp_path), "", stored_fingerprint=untied.fingerprint).architecture == untied.architecture


def test_tied_matrix_stored_only_as_head_loads(tmp_path):
    save_random_model(tmp_path, "llama3")
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    expected_logits = compute_transformers_logits(tmp_path)
    np.testing.assert_allclose(compute_loaded_logits(tmp_path), expected_logits, rtol=0, atol=1e-4)


def test_export_has_rope_keys_of_transformers_4_and_5(tmp_path):
    save_random_model(tmp_path, "llama3")
    pretrained, model, params = load_pretrained(tmp_path)
    pretrained.export(epath.Path(tmp_path / "out"), model, params, "bfloat16", step=0, method="rpt")
    exported = json.loads((tmp_path / "out/hf/config.json").read_text())
    assert (exported["rope_theta"], exported["rope_scaling"], exported["torch_dtype"]) == (500.0, LLAMA3, "bfloat16")
    tensors = safetensors.torch.load_file(tmp_path / "out/hf/model.safetensors")
    assert tensors["model.norm.weight"].dtype == torch.bfloat16
    for removed_keys in (["rope_parameters"], ["rope_theta", "rope_scaling"]):
        config = {key: value for key, value in exported.items() if key not in removed_keys}
        assert parse_architecture(config, "") == pretrained.architecture


def test_exported_tokenizer_keeps_spaces_and_bos_despite_wrong_tokenizer_class(r1_directory, r1, tmp_path):
    pretrained, model, params = load_pretrained(r1_directory)
    pretrained.export(epath.Path(tmp_path), model, params, "float32", step=0, method="rpt")
    exported_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    text = "a != b , c ."
    assert exported_tokenizer.encode(text) == r1.bos + r1.encode(text)
    assert exported_tokenizer.decode(r1.encode(text)) == text


def test_rope_angles_have_float32_precision():
    cosines, _ = compute_rotation(jnp.array([[4095]]), Rope(), 8)
    assert cosines[0, 0, 0, 0] == pytest.approx(-0.066, abs=1e-3)


def test_logits_ignore_padding_and_other_sequences_in_row():
    model = tiny.make_model()
    params = tiny.make_params(model)
    tokens = TOKENS[:16] % 30
    expected = compute_logits(model, params, tokens)
    [row] = pack_rows([np.zeros(37, np.int32), tokens], 64)
    assert row.paths[1][0] == 37
    packed_logits = np.asarray(compute_forest_logits(model, params, stack_rows([row], 96)))[0, row.paths[1]]
    np.testing.assert_allclose(packed_logits, expected, atol=1e-5)
    np.testing.assert_allclose(reference.compute_logits(model, params, tokens[None])[0], expected[:, :30], atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}, "MixtralForCausalLM"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"hidden_size": "32"}, "hidden_size is '32'"),
        ({"vocab_size": 300}, "only 300 embeddings"),
    ],
)
def test_unsupported_model_raises_error_naming_the_cause(chat_directory, tmp_path, changes, expected_message):
    shutil.copytree(chat_directory, tmp_path, dirs_exist_ok=True)
    tiny.update_json(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=expected_message):
        load_pretrained(tmp_path)


def test_truncated_and_pickled_weight_files_raise_user_error(chat_directory, tmp_path):
    shutil.copytree(chat_directory, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is missing, cut off"):
        load_pretrained(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "dtype_name", "suffix", "values_per_element"),
    [
        (torch.int8, "I8", "weight", 1),
        (torch.float8_e4m3fn, "F8_E4M3", "weight", 1),
        (torch.float8_e5m2, "F8_E5M2", "weight", 1),
        (torch.uint8, "U8", "weight", 2),
        (torch.int32, "I32", "qweight", 8),
    ],
)
def test_quantized_tensor_raises_error_naming_its_dtype(
    chat_directory, tmp_path, dtype, dtype_name, suffix, values_per_element
):
    shutil.copytree(chat_directory, tmp_path, dirs_exist_ok=True)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    module = "model.layers.1.mlp.up_proj"
    tensors[f"{module}.{suffix}"] = tensors.pop(f"{module}.weight")[:, ::values_per_element].contiguous().to(dtype)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=f"quantised .* {module}.{suffix} of dtype {dtype_name}\\."):
        Pretrained(str(tmp_path), "model.name")


@pytest.mark.parametrize("has_base_model", [True, False])
def test_peft_adapter_raises_before_weights_download(chat_directory, tmp_path, monkeypatch, has_base_model):
    repository = shutil.copytree(chat_directory, tmp_path / "repository")
    tiny.write_json(repository / "adapter_config.json", {"peft_type": "LORA"})
    if not has_base_model:
        (repository / "config.json").unlink()
    cache = tmp_path / "cache"
    cache.mkdir()

    def download_snapshot(name, allow_patterns, **_):
        for path in repository.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    for name in (str(repository), "someone/model"):
        with pytest.raises(UserError, match=r"PEFT adapter \(adapter_config\.json\)"):
            Pretrained(name, "model.name")
    assert not (cache / "model.safetensors").exists()


def test_run_that_ignored_peft_adapter_still_opens(chat_directory, tmp_path):
    shutil.copytree(chat_directory, tmp_path, dirs_exist_ok=True)
    fingerprint = Pretrained(str(tmp_path), "model.name").fingerprint
    tiny.write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA"})
    assert Pretrained(str(tmp_path), "model.name", stored_fingerprint=fingerprint).fingerprint == fingerprint
