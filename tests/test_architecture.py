"""Parsing of `config.json`, the logical axes of params, and sharded reading of safetensors files."""

import copy
import dataclasses
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from etils import epath
from flax import traverse_util
from jax.sharding import PartitionSpec

from rpt_jax import UserError
from rpt_jax.distributed.sharding import make_abstract_mesh
from rpt_jax.model import layout, safetensor_files
from rpt_jax.model.families import parse_architecture
from rpt_jax.model.rope import Rope
from rpt_jax.planning.catalogue import ARCHITECTURES, build_qwen2_config

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_attention_heads": 64,
    "vocab_size": 300,
}
LLAMA3_FACTORS = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ALL_PARAMS_ARCHITECTURE = dataclasses.replace(
    tiny.ARCHITECTURE, output_bias=True, mlp_bias=True, qk_norm="head", lora_rank=4
)


@pytest.mark.parametrize(
    ("model_type", "kv_head_count", "head_dim", "max_positions"),
    [("llama", 64, 4, 2048), ("qwen2", 32, 4, 32_768), ("qwen3", 32, 128, 32_768)],
)
def test_absent_keys_take_transformers_defaults(model_type, kv_head_count, head_dim, max_positions):
    arch = parse_architecture(SIZES | {"model_type": model_type}, "config.json")
    assert (arch.kv_head_count, arch.head_dim, arch.max_positions) == (kv_head_count, head_dim, max_positions)
    assert (arch.tied_head, arch.norm_epsilon, arch.initializer_range) == (False, 1e-6, 0.02)
    assert arch.attention_pattern == ((0, Rope(1e4)),)


def test_null_values_and_unused_keys_are_accepted():
    null_keys = ("num_key_value_heads", "head_dim", "tie_word_embeddings", "max_position_embeddings", "rope_scaling")
    unused_values = {"pad_token_id": "none", "dtype": "auto", "auto_map": {"AutoConfig": "absent.Config"}}
    arch = parse_architecture(SIZES | {"model_type": "qwen3"} | dict.fromkeys(null_keys) | unused_values, "config.json")
    assert (arch.kv_head_count, arch.head_dim, arch.tied_head, arch.max_positions) == (64, 128, False, 32_768)


@pytest.mark.parametrize(
    "rope_keys",
    [
        {"rope_theta": 500, "rope_scaling": LLAMA3_FACTORS | {"type": "llama3"}},
        {"rope_theta": 500, "rope_scaling": LLAMA3_FACTORS | {"rope_type": "llama3"}},
        {"rope_parameters": LLAMA3_FACTORS | {"rope_type": "llama3", "rope_theta": 500}},
    ],
)
def test_rope_keys_of_transformers_4_and_5_are_equivalent(rope_keys):
    config = SIZES | {"model_type": "llama", "max_position_embeddings": 99} | rope_keys
    original_config = copy.deepcopy(config)
    arch = parse_architecture(config, "config.json")
    assert arch.attention_pattern == ((0, Rope(500.0, "llama3", 8.0, 99, 1.0, 4.0)),)
    assert config == original_config


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if "R1" in name])
def test_built_in_architecture_round_trips_through_config(name):
    assert parse_architecture(build_qwen2_config(ARCHITECTURES[name]), name) == ARCHITECTURES[name]


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"model_type": "custom"}, "model_type 'custom'.* is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "rope_type='dynamic' is not supported"),
        ({"rope_scaling": {"type": "custom"}}, "rope_type='custom' is not supported"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "rope_parameters per layer type is not"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        ({"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config is not supported"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "not a valid qwen2 config.*low_freq_factor"),
        ({"rms_norm_eps": "small"}, "not a valid qwen2 config.*rms_norm_eps"),
        ({"vocab_size": None}, "lacks the key 'vocab_size'"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0 but must be a positive integer"),
        ({"num_key_value_heads": 3}, "num_attention_heads=4 must be a multiple of num_key_value_heads=3"),
    ],
)
def test_unsupported_or_invalid_config_raises_one_line_error(changes, expected_message):
    with pytest.raises(UserError, match=rf"^config\.json.*{expected_message}") as error_info:
        parse_architecture(tiny.MODEL_CONFIG | changes, "config.json")
    assert "\n" not in str(error_info.value)


def test_layer_matrices_are_the_seven_projection_weights():
    paths = traverse_util.flatten_dict(layout.get_param_shapes(ALL_PARAMS_ARCHITECTURE))
    expected_paths = {("params", "layers", "self_attn", f"{name}_proj", "weight") for name in "qkvo"}
    expected_paths |= {("params", "layers", "mlp", f"{name}_proj", "weight") for name in ("gate", "up", "down")}
    assert {path for path in paths if layout.is_layer_matrix(path)} == expected_paths
    assert {path for path in paths if layout.is_layer_matrix(path[1:])} == expected_paths


@pytest.mark.parametrize(
    ("path", "expected_spec"),
    [
        ("params/lm_head/weight", PartitionSpec("tensor", "fsdp")),
        ("params/norm/weight", PartitionSpec(None)),
        ("params/layers/self_attn/q_norm/weight", PartitionSpec(None, None)),
        ("params/layers/self_attn/q_proj/weight", PartitionSpec(None, "tensor", "fsdp")),
        ("params/layers/self_attn/q_proj/bias", PartitionSpec(None, "tensor")),
        ("params/layers/mlp/down_proj/weight", PartitionSpec(None, "fsdp", "tensor")),
        ("lora/layers/mlp/down_proj/a", PartitionSpec(None, None, "tensor")),
        ("lora/layers/mlp/down_proj/b", PartitionSpec(None, "fsdp", None)),
    ],
)
def test_param_has_expected_partition_spec(path, expected_spec):
    shapes = layout.get_param_shapes(ALL_PARAMS_ARCHITECTURE)
    abstract_params = layout.get_sharded_shapes(shapes, make_abstract_mesh(1, 2, 2), "float32")
    assert traverse_util.flatten_dict(abstract_params, sep="/")[path].sharding.spec == expected_spec


@pytest.mark.parametrize(
    ("path", "shape", "expected_message"),
    [
        ("params/layers/mlp/router/weight", (2, 8, 32), "has no logical axes"),
        ("params/layers/mlp/up_proj/scale", (2, 64), "has no logical axes"),
        ("params/layers/mlp/up_proj/weight", (2, 8, 64, 32), r"has shape \(2, 8, 64, 32\)"),
    ],
)
def test_unknown_param_raises_instead_of_being_replicated(path, shape, expected_message):
    shapes = traverse_util.unflatten_dict({path: jax.ShapeDtypeStruct(shape, jnp.float32)}, sep="/")
    with pytest.raises(ValueError, match=f"{path} {expected_message}"):
        layout.get_sharded_shapes(shapes, make_abstract_mesh(1, 2, 2), "float32")


def test_only_large_layer_matrices_are_unstacked():
    router = {"weight": np.zeros((2, 64, 64))}
    mlp = {"router": router, "up_proj": {"weight": np.zeros((2, 8, 8))}, "down_proj": {"weight": np.zeros((2, 8, 4))}}
    params = jax.device_put({"params": {"layers": {"mlp": mlp}}}, jax.NamedSharding(tiny.make_test_mesh(), jax.P()))
    variables = layout.add_unstacked_matrices(params, 32)
    assert list(traverse_util.flatten_dict(variables["unstacked"])) == [("layers", "mlp", "up_proj", "weight")]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_bfloat16_files_are_read_into_sharded_params(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(safetensor_files, "_FILE_BYTES", 2**13)
    stored_params = layout.cast_params(tiny.make_params(tiny.make_model()), "bfloat16")
    safetensor_files.write_params(epath.Path(tmp_path), stored_params, True)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    abstract_params = layout.get_sharded_shapes(stored_params, tiny.make_test_mesh(fsdp=2, tensor=2), dtype)
    params = safetensor_files.read_params(epath.Path(tmp_path), abstract_params)
    assert layout.get_shardings(params) == layout.get_shardings(abstract_params)
    assert {param.dtype.name for param in jax.tree.leaves(params)} == {dtype}
    jax.tree.map(np.testing.assert_array_equal, params, layout.cast_params(stored_params, dtype))


def test_reading_a_slice_does_not_copy_the_whole_tensor(tmp_path):
    embedding = np.ones((4096, 1024), np.float32)
    params = tiny.shard_params(tiny.make_model(), {"params": {"embed_tokens": {"weight": embedding}}})
    safetensor_files.write_params(epath.Path(tmp_path), params, True)
    tracemalloc.start()
    try:
        rows = safetensor_files.find_tensors(epath.Path(tmp_path), params)["model.embed_tokens.weight"][:512]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rows.nbytes <= peak_bytes < embedding.nbytes / 2


@pytest.mark.parametrize(
    "damage_content",
    [lambda content: b"", lambda content: content[:-1], lambda content: content[:8] + b"?" + content[9:]],
    ids=["empty", "truncated", "invalid header"],
)
def test_damaged_file_raises_user_error_and_has_no_digest(tmp_path, damage_content):
    directory = epath.Path(tmp_path)
    params = tiny.make_params(tiny.make_model())
    safetensor_files.write_params(directory, params, True)
    path = directory / "model.safetensors"
    path.write_bytes(damage_content(path.read_bytes()))
    with pytest.raises(UserError, match=r"model\.safetensors is missing, cut off or damaged"):
        safetensor_files.find_tensors(directory, params)
    assert safetensor_files.read_weights_digest(directory) is None
