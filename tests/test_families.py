"""Each model family against `transformers`, and through sampling, meshes, LoRA and whole runs."""

import dataclasses
import functools
import json
import shutil

import families
import huggingface_hub
import jax
import numpy as np
import pytest
import reference
import runs
import tiny
import tokenizers
from etils import epath

import rpt_jax
from rpt_jax.algorithms import update
from rpt_jax.algorithms.examples import Example, build_text_examples
from rpt_jax.algorithms.loss import LossInputs
from rpt_jax.batch import Prompt, SamplingParams
from rpt_jax.model import lora, safetensor_files
from rpt_jax.model.families import parse_architecture
from rpt_jax.model.inference import compute_token_logprobs
from rpt_jax.planning.catalogue import ARCHITECTURES
from rpt_jax.pretrained.pretrained import Pretrained
from rpt_jax.rollout.placement import Placement

IDS = np.random.default_rng(0).integers(400, size=60, dtype=np.int32)
# The keys of the published files that determine the decoder.
PUBLISHED_CONFIGS = {
    "google/gemma-3-27b-it": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": {
            **{"model_type": "gemma3_text", "num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504},
            **{"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168},
            **{"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        },
    },
    "Qwen/Qwen3-30B-A3B": {
        **{"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144},
        **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
        **{"mlp_only_layers": [], "decoder_sparse_step": 1, "sliding_window": None, "use_sliding_window": False},
        **{"rope_theta": 1000000.0, "rope_scaling": None, "max_position_embeddings": 40960},
    },
}


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    return functools.cache(
        lambda model_type: families.write_family_model(tmp_path_factory.mktemp(model_type), model_type)
    )


def load_model(directory, **options):
    pretrained = Pretrained(str(directory), "model.name")
    model = tiny.make_model(pretrained.architecture, 403, **options)
    return pretrained, model, pretrained.load_params(model.mesh, "float32")


def compute_logprobs(model, params):
    return compute_token_logprobs(model, params, [IDS[:-1]], [np.arange(len(IDS) - 1)], [IDS[1:]], [1.0])[0]


def sample_examples(model, params, **options):
    """In each group the windows start at different places of the shared prompt, since there are too few slots."""
    prompts = [Prompt(IDS[:length], max_new_tokens=(3, 30, 17, 9)) for length in (22, 2, 5)]
    groups = tiny.sample_rollouts(model, params, prompts, SamplingParams(24, 30, frozenset()), slots=6, **options)
    return [
        Example.from_sequence(index, rollout.sequences[0], LossInputs(policy_weights=0.01), temperature=0.8)
        for index, group in enumerate(groups)
        for rollout in group
    ]


@pytest.mark.parametrize("model_type", families.OPTIONS)
def test_logprobs_gradients_and_exports_match_transformers(model_type, get_directory, tmp_path):
    pretrained, model, params = load_model(get_directory(model_type))
    torch_model, logits = families.compute_transformers_logits(get_directory(model_type), IDS[:-1])
    expected_logprobs = logits.log_softmax(-1)[np.arange(len(logits)), IDS[1:]]
    (-expected_logprobs.mean()).backward()
    gradient, [outputs] = update.compute_gradient(model, params, build_text_examples([IDS]))
    np.testing.assert_allclose(outputs["logprob"], expected_logprobs.detach(), rtol=0, atol=1e-4)
    actual_gradients = dict(safetensor_files._gather_tensors(gradient))
    reference.assert_trees_close(actual_gradients, families.get_named_gradients(torch_model), 1e-3)

    pretrained.export(epath.Path(tmp_path), model, params, "float32", 0, "rpt")
    _, exported_logits = families.compute_transformers_logits(tmp_path / "hf", IDS[:-1])
    np.testing.assert_allclose(exported_logits.detach(), logits.detach(), rtol=0, atol=1e-6)
    for name in ("hf", "orbax"):
        _, exported_model, exported_params = load_model(tmp_path / name)
        assert exported_model.architecture == model.architecture
        jax.tree.map(np.testing.assert_array_equal, exported_params, params)
    config = json.loads((tmp_path / "hf/config.json").read_text())
    del config["rope_parameters"]  # What remains is what version 4 of `transformers` reads.
    assert parse_architecture(config, "") == model.architecture


@pytest.mark.parametrize(
    ("model_type", "attention"),
    [*((name, "xla") for name in families.OPTIONS if name not in ("gemma3", "qwen2")), ("gemma3_text", "pallas")],
)
def test_sampler_matches_trainer(model_type, attention, get_directory):
    _, model, params = load_model(get_directory(model_type), attention=attention)
    _, metrics = tiny.compute_gradient(model, params, sample_examples(model, params))
    assert metrics["logprob_gap_max"] < 1e-4
    assert metrics.get("routing_mismatch") == (0 if model_type == "qwen3_moe" else None)


def test_routing_mismatch_shows_another_router_and_router_stays_float32(get_directory):
    pretrained, model, params = load_model(get_directory("qwen3_moe"))
    examples = sample_examples(model, params)
    params["params"]["layers"]["mlp"]["gate"]["weight"] += 0.02 * np.random.default_rng(0).standard_normal((3, 6, 32))
    assert 0.05 < tiny.compute_gradient(model, params, examples)[1]["routing_mismatch"] < 0.7
    placement = Placement.build(model.clone(dtype="bfloat16"), 1)
    for copy in (pretrained.load_params(model.mesh, "bfloat16"), placement.copy_params(params)):
        mlp = copy["params"]["layers"]["mlp"]
        assert (mlp["gate"]["weight"].dtype, mlp["experts"]["up_proj"]["weight"].dtype) == ("float32", "bfloat16")


def test_no_token_is_dropped_when_all_choose_the_same_experts(tmp_path):
    families.write_family_model(tmp_path, "qwen3_moe", norm_topk_prob=False, num_experts=2)
    _, model, params = load_model(tmp_path)
    logits = families.compute_transformers_logits(tmp_path, IDS[:-1])[1].detach()
    expected_logprobs = logits.log_softmax(-1)[np.arange(len(logits)), IDS[1:]]
    np.testing.assert_allclose(compute_logprobs(model, params), expected_logprobs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_moe"])
def test_mesh_gives_one_devices_rollouts_and_gradient(model_type, get_directory):
    _, model, params = load_model(get_directory(model_type))
    _, mesh_model, mesh_params = load_model(get_directory(model_type), mesh=tiny.make_test_mesh(2, 2, 2))
    examples, mesh_examples = sample_examples(model, params), sample_examples(mesh_model, mesh_params, tensor=2)
    assert [e.target_ids.tolist() for e in mesh_examples] == [e.target_ids.tolist() for e in examples]
    expected_gradient, _ = tiny.compute_gradient(model, params, examples)
    reference.assert_trees_close(tiny.compute_gradient(mesh_model, mesh_params, examples)[0], expected_gradient, 1e-4)
    if model_type == "qwen3_moe":
        matrix = mesh_params["params"]["layers"]["mlp"]["experts"]["down_proj"]["weight"]
        assert matrix.addressable_shards[0].data.size == matrix.size // 4


def test_expert_adapters_act_as_their_merged_matrices_on_a_mesh(get_directory):
    _, model, params = load_model(get_directory("qwen3_moe"), mesh=tiny.make_test_mesh(tensor=2))
    adapted = model.clone(architecture=dataclasses.replace(model.architecture, lora_rank=2, lora_scale=0.5))
    variables = params | {"lora": tiny.make_params(adapted)["lora"]}
    expected_logprobs = compute_logprobs(model, lora.merge_variables(adapted, variables, "float32"))
    assert np.abs(expected_logprobs - compute_logprobs(model, params)).max() > 0.1
    np.testing.assert_allclose(compute_logprobs(adapted, variables), expected_logprobs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gemma3", {"task.protocol": "thought_prefix", "task.cue_tokens": 8, "model.lora_rank": 2}),
        ("qwen3_moe", {"rollout.max_tokens": 20, "train.max_staleness": 1}),
    ],
)
def test_run_scores_trains_resumes_and_exports(model_type, options, get_directory, tmp_path):
    config = tiny.make_config(get_directory(model_type))
    config.update_from_flattened_dict(options)
    metrics = rpt_jax.train(config, tmp_path / "whole")
    assert any(line["grad_norm"] for line in metrics) and max(line["logprob_gap_max"] for line in metrics) < 1e-4
    assert any("routing_mismatch" in line for line in metrics) == (model_type == "qwen3_moe")
    for config.train.steps in (2, 3):
        rpt_jax.train(config, tmp_path / "resumed")
    assert runs.read_exported_weights(tmp_path / "resumed") == runs.read_exported_weights(tmp_path / "whole")
    logits = families.compute_transformers_logits(tmp_path / "whole/export/hf", IDS[:-1])[1].detach()
    expected_logprobs = logits.log_softmax(-1)[np.arange(len(logits)), IDS[1:]]
    np.testing.assert_allclose(
        rpt_jax.load_model(tmp_path / "whole").compute_logprobs(IDS), expected_logprobs, atol=1e-4
    )


@pytest.mark.parametrize("name", PUBLISHED_CONFIGS)
def test_built_in_architecture_is_that_of_the_published_config(name):
    assert parse_architecture(PUBLISHED_CONFIGS[name], name) == ARCHITECTURES[name]


def test_null_window_means_none_and_yarn_extends_the_positions():
    def parse_config(model_type, **options):
        return parse_architecture(families.SIZES | {"model_type": model_type} | options, "")

    assert parse_config("mistral").layer_windows == [4096] * 3
    assert parse_config("mistral", sliding_window=None).layer_windows == [0] * 3
    assert parse_config("llama", sliding_window=8).layer_windows == [0] * 3
    assert parse_config("qwen3", **families.OPTIONS["qwen3"]).max_positions == 256


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("qwen3_moe", "mlp_only_layers", [0]),
        ("qwen3_moe", "decoder_sparse_step", 2),
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "hidden_activation", "relu"),
        ("gemma3", "quantization_config", {"bits": 4}),
    ],
)
def test_unimplemented_feature_is_refused_before_weights_download(
    model_type, key, value, get_directory, tmp_path, monkeypatch
):
    shutil.copy(get_directory(model_type) / "config.json", tmp_path)
    tiny.update_json(tmp_path / "config.json", **{key: value})
    patterns = []
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda _, allow_patterns, **__: patterns.extend(allow_patterns) or tmp_path,
    )
    with pytest.raises(rpt_jax.UserError, match=f"{key}.* is not supported"):
        rpt_jax.load_model("someone/model")
    assert "config.json" in patterns and not any("safetensors" in pattern for pattern in patterns)


def test_gemma_style_tokenizer_keeps_text_tokens_and_drops_the_image_token(tmp_path):
    pieces = [
        "<eos>",
        "<bos>",
        "\n",
        "\n\n",
        "<table>",
        "\u2581",
        "a",
        "\u2581a",
        *(f"<0x{byte:02X}>" for byte in range(256)),
    ]
    model = tokenizers.models.BPE(
        {piece: index for index, piece in enumerate(pieces)}, [("\u2581", "a")], byte_fallback=True
    )
    source = tokenizers.Tokenizer(model)
    source.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    source.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in pieces[2:5]])
    source.add_special_tokens(["<eos>", "<bos>", "<image_soft_token>"])
    source.save(str(tmp_path / "tokenizer.json"))
    tiny.write_json(tmp_path / "config.json", {"vocab_size": len(pieces)})
    tokenizer, text = rpt_jax.load_tokenizer(tmp_path), "a a\n\n<table> a\n\u00e9"
    assert tokenizer.vocab_size == len(pieces) == source.get_vocab_size() - 1
    assert tokenizer.encode(text) == source.encode(text).ids and {3, 4} <= set(tokenizer.encode(text))
    assert tokenizer.join_bytes(tokenizer.encode(text + "<eos>")) == (text + "<eos>").encode()
