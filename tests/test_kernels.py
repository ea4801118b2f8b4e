"""Each attention back end against the reference implementation. Pallas is interpreted, and cuDNN is only lowered."""

import dataclasses
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import reference
import runs
import tiny

import rpt_jax
from rpt_jax.algorithms.examples import Example
from rpt_jax.algorithms.loss import LossInputs
from rpt_jax.assembly.corpus import CorpusExperiment
from rpt_jax.assembly.experiment import initialize_config
from rpt_jax.distributed.hardware import BLOCK_SIZES, Device, resolve_dtype
from rpt_jax.forest import Forest, pack_rows, stack_rows
from rpt_jax.kernels import cudnn, pallas, parity, xla
from rpt_jax.kernels.backends import get_backend, select_backend
from rpt_jax.main import main
from rpt_jax.model import checking
from rpt_jax.model.architecture import AttentionKind
from rpt_jax.planning.catalogue import ARCHITECTURES
from rpt_jax.rollout import cache
from rpt_jax.rollout.capacity import Capacity

ARCHITECTURE_1P5B = next(iter(ARCHITECTURES.values()))


def build_examples(groups):
    return [
        Example.from_sequence(group_id, rollout.sequences[0], LossInputs(policy_weights=0.1), temperature=0.8)
        for group_id, rollouts in enumerate(groups)
        for rollout in rollouts
    ]


def make_abstract_attention_inputs(token_count, queries_per_kv_head, dtype):
    """Returns the queries, keys, values and forest of one device, for 2 KV heads of dimension 128."""
    q = jax.ShapeDtypeStruct((token_count, 2, queries_per_kv_head, 128), dtype)
    kv = jax.ShapeDtypeStruct((token_count, 2, 128), dtype)
    return q, kv, kv, Forest(*[jax.ShapeDtypeStruct((token_count,), jnp.int32)] * 4)


@pytest.mark.parametrize(
    ("name", "dtype", "block_size"),
    [("xla", "float32", 16), ("xla", "bfloat16", 16), ("pallas", "float32", 128), ("pallas", "bfloat16", 128)],
)
def test_kernel_values_and_gradients_match_reference(name, dtype, block_size):
    block_sizes = dataclasses.replace(tiny.BLOCK_SIZES, attention=block_size, row_multiple=3 * block_size)
    errors = parity.measure_kernel_errors(get_backend(name), (2, 3, 16), 4, block_sizes, dtype, has_window=True)
    assert len(errors) == 12
    assert max(errors.values()) < {"float32": 1e-6, "bfloat16": 1e-2}[dtype]


def test_pallas_on_mesh_matches_xla_in_rollouts_and_gradient():
    prompts = [np.arange(3, 25, dtype=np.int32), np.array([7], np.int32)]
    xla_model = tiny.make_model()
    pallas_model = tiny.make_model(mesh=tiny.make_test_mesh(fsdp=2), attention="pallas")
    xla_groups = tiny.sample_rollouts(xla_model, tiny.make_params(xla_model), prompts)
    pallas_groups = tiny.sample_rollouts(pallas_model, tiny.make_params(pallas_model), prompts)
    actual_ids, expected_ids = (
        [[rollout.response_ids.tolist() for rollout in group] for group in groups]
        for groups in (pallas_groups, xla_groups)
    )
    assert actual_ids == expected_ids

    examples = build_examples(pallas_groups)
    expected_gradient, _ = tiny.compute_gradient(xla_model, tiny.make_params(xla_model), examples)
    gradient, metrics = tiny.compute_gradient(pallas_model, tiny.make_params(pallas_model), examples)
    reference.assert_trees_close(gradient, expected_gradient, 1e-5)
    assert metrics["logprob_gap_max"] < 1e-4


@pytest.mark.parametrize(("is_hopper", "kernel_count"), [(True, 3), (False, 0)])
def test_gpu_programs_lower_for_cuda(monkeypatch, is_hopper, kernel_count):
    monkeypatch.setattr(cudnn.fused, "check_cudnn_version", lambda: 91900)
    monkeypatch.setattr(cudnn.fused, "check_compute_capability", lambda _: is_hopper)
    mesh = tiny.make_test_mesh(fsdp=2 if is_hopper else 1)
    model = tiny.make_model(
        ARCHITECTURE_1P5B, 151_665, mesh, block_sizes=BLOCK_SIZES["gpu"], dtype="bfloat16", attention="cudnn"
    )

    def count_kernels(traced):
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("__cudnn$fmha")

    assert count_kernels(programs.trace_gradient(model, 8192)) == kernel_count
    assert count_kernels(programs.trace_decode(model, Capacity(512, 256, 1000, 128, 17, 64, 32, 8, (512,)))) == 2


def test_attention_memory_is_linear_in_length():
    def measure_temporary_bytes(token_count):
        gradient_fn = jax.grad(lambda *inputs: xla.forest_attention(*inputs, BLOCK_SIZES["cpu"]).sum(), (0, 1, 2))
        lowered = jax.jit(gradient_fn).lower(*make_abstract_attention_inputs(token_count, 6, jnp.float32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(12_288) < 4.2 * measure_temporary_bytes(3072)


@pytest.mark.parametrize("name", ["xla", "pallas"])
def test_forest_window_reads_no_block_outside_it(name):
    block_sizes = dataclasses.replace(tiny.BLOCK_SIZES, attention=128)
    forest = jax.tree.map(lambda rows: jnp.array(rows[0]), stack_rows(pack_rows([np.zeros(512, np.int32)], 512), 128))
    q, k = jnp.ones((512, 1, 1, 8)), jnp.ones((512, 1, 8))
    output = get_backend(name).forest_attention(q, k, k.at[:128].set(jnp.nan), forest, block_sizes, 100)
    np.testing.assert_allclose(output[256:], 1, rtol=1e-5)


@pytest.mark.parametrize("name", ["xla", "pallas"])
def test_decoding_window_reads_no_page_outside_it(name):
    arch = dataclasses.replace(tiny.ARCHITECTURE, layer_count=1, attention_pattern=(AttentionKind(6),))
    model = tiny.make_model(arch, attention=name)
    # A prompt of 12 tokens in pages 1 to 3, and responses of 1 and 11 tokens. Their windows start in pages 2 and 6.
    prompts = cache.PageTable(np.array([[[1, 2, 3]]]), np.array([[12]]))
    responses = cache.PageTable(np.array([[[5, 6, 7], [4, 0, 0]]]), np.array([[11, 1]]))
    metadata = cache.AttentionMetadata(prompts, responses, np.array([[[0, 1]]]), np.array([[[0, 0], [0, 1]]]))
    pages = jnp.ones((1, 1, 8, 2, 4, 8))
    kv_cache = cache.KVCache(pages, pages.at[:, :, [1, 5]].set(jnp.nan))
    q, k = jnp.ones((1, 2, 2, 2, 8)), jnp.ones((1, 2, 2, 8))
    output, _ = jax.jit(cache.attend_in_cache, static_argnums=0)(model, metadata, q, k, k, 0, kv_cache)
    np.testing.assert_allclose(output, 1, rtol=1e-5)


def test_backend_follows_platform_unless_configured():
    cpu, tpu, turing, ampere = Device("cpu", 0), Device("tpu", 0), Device("gpu", 0, 7.5), Device("gpu", 0, 8.0)
    backends = [select_backend("auto", device, "bfloat16", 128) for device in (cpu, tpu, turing, ampere)]
    assert backends == ["xla", "pallas", "xla", "cudnn"]
    assert select_backend("auto", ampere, "float32", 128) == "xla"
    assert select_backend("xla", ampere, "bfloat16", 128) == "xla"
    with pytest.raises(rpt_jax.UserError, match=r"model\.attention=cudnn needs an NVIDIA GPU"):
        select_backend("cudnn", cpu, "bfloat16", 128)


def test_check_compares_kernels_and_times_step_with_update(config, capsys):
    result = rpt_jax.check(config)
    assert "last KV pages" in result["errors"]
    assert max(result["errors"].values()) < 1e-6
    assert result["step"]["mixed_groups"] == 1
    assert result["step"]["grad_norm"] > 0
    assert "update_mfu" in capsys.readouterr().out


@pytest.mark.parametrize(
    "corrupt_lengths", [lambda lengths: lengths - 1, lambda lengths: 0 * lengths], ids=["off by one", "NaN"]
)
def test_check_fails_on_incorrect_kernel(config, capsys, monkeypatch, corrupt_lengths):
    paged_attention = xla.paged_attention

    def attend_incorrectly(q, keys, values, pages, lengths, block_sizes):
        return paged_attention(q, keys, values, pages, corrupt_lengths(lengths), block_sizes)

    monkeypatch.setattr(xla, "paged_attention", attend_incorrectly)
    assert main(["check", *tiny.format_flags(config)]) == 1
    assert "paged response output" in capsys.readouterr().err


def test_incorrect_fused_kernel_prevents_training(config, tmp_path, monkeypatch):
    config.model.attention = "pallas"
    monkeypatch.setattr(parity, "measure_kernel_errors", lambda *_: {"forest output": 0.5})
    with pytest.raises(rpt_jax.UserError, match=r"Attention by pallas.*forest output"):
        rpt_jax.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("attention", ["xla", "pallas"])
def test_bfloat16_sampler_logprobs_match_update(attention):
    model = tiny.make_model(dtype="bfloat16", attention=attention)
    params = tiny.make_params(model)
    examples = build_examples(tiny.sample_rollouts(model, params, [np.arange(3, 25)]))
    _, bfloat16_metrics = tiny.compute_gradient(model, params, examples)
    _, float32_metrics = tiny.compute_gradient(tiny.make_model(), params, examples)
    assert bfloat16_metrics["logprob_gap_mean"] < 0.03
    assert 0 < float32_metrics["logprob_gap_mean"] < 0.03


@pytest.mark.parametrize(("dtype", "has_highest_precision"), [("float32", True), ("bfloat16", False)])
def test_splash_products_have_highest_precision_only_in_float32(dtype, has_highest_precision):
    def sum_attention(*inputs):
        return pallas.forest_attention(*inputs, BLOCK_SIZES["tpu"]).sum()

    gradient_fn = jax.jit(jax.value_and_grad(sum_attention, (0, 1, 2)))
    traced = gradient_fn.trace(*make_abstract_attention_inputs(1024, 3, dtype))
    products = re.findall(r"dot_general\[(.*?)preferred_element_type", str(traced.jaxpr), re.DOTALL)
    assert len(products) >= 10
    assert {"HIGHEST" in product for product in products} == {has_highest_precision}
    assert "@tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_auto_dtype_is_bfloat16_only_on_supporting_devices():
    devices = [Device("cpu", 0), Device("gpu", 0, 7.5), Device("gpu", 0, 8.0), Device("tpu", 0)]
    assert [resolve_dtype("auto", device) for device in devices] == ["float32", "float32", "bfloat16", "bfloat16"]
    assert resolve_dtype("bfloat16", devices[1]) == "bfloat16"


@pytest.mark.parametrize("failure", ["import", "compilation", "values", "another host"])
def test_failed_backend_falls_back_to_xla_if_auto_and_raises_if_configured(config, capsys, monkeypatch, failure):
    monkeypatch.setattr("rpt_jax.algorithms.memory.select_backend", lambda *_: "cudnn")  # It cannot compile for a CPU.
    if failure == "import":
        monkeypatch.setitem(sys.modules, "rpt_jax.kernels.cudnn", None)
    elif failure == "values":
        monkeypatch.setattr(parity, "measure_kernel_errors", lambda *_: {"forest output": float("nan")})
    elif failure == "another host":
        monkeypatch.setattr(parity, "measure_kernel_errors", lambda *_: {"forest output": 0.0})
        monkeypatch.setattr(checking, "hosts", mock.Mock(all_gather_json=lambda message: [message, "failed"]))
    assert CorpusExperiment(initialize_config(config)).policy.model.attention == "xla"
    [warning] = capsys.readouterr().err.splitlines()
    assert "Attention by cudnn" in warning and "model.attention=xla" in warning
    config.model.attention = "cudnn"
    with pytest.raises(rpt_jax.UserError, match="Attention by cudnn"):
        CorpusExperiment(initialize_config(config))


def test_only_cudnn_module_uses_private_jax_and_nothing_is_patched():
    sources = {path.name: path.read_text() for path in Path(rpt_jax.__file__).parent.rglob("*.py")}
    assert [name for name, source in sources.items() if "jax._src" in source] == ["cudnn.py"]
    assert not [name for name, source in sources.items() if re.search(r"^from .* import (mock|cudnn)", source, re.M)]


@pytest.fixture
def overflowing_kernel(monkeypatch):
    """A paged kernel whose page indices wrap at 37, the page count of the small parity check."""
    attend = xla.paged_attention
    monkeypatch.setattr(xla, "paged_attention", lambda q, k, v, pages, *rest: attend(q, k, v, pages % 37, *rest))
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_page_index_overflow_fails_check_and_stops_training(config, tmp_path, capsys, overflowing_kernel):
    config.train.positions_per_step = 8
    config.rollout.slots = 32
    config.eval.positions = 0
    assert main(["check", *tiny.format_flags(config)]) == 1
    assert capsys.readouterr().err.endswith("in: last KV pages.\n")
    with pytest.raises(rpt_jax.UserError, match=r"In step 1.*max_logprob_gap=0.02\. Attention by xla or the KV cache"):
        rpt_jax.train(config, tmp_path)
    assert runs.list_checkpoint_steps(tmp_path) == [0]
    config.train.max_logprob_gap = 100.0
    assert len(rpt_jax.train(config, tmp_path)) == 3
