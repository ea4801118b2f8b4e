"""Compares the estimates of `plan` with XLA and PyTorch, and lowers the paper's programs for abstract TPU meshes."""

import dataclasses
import math
import re

import programs
import pytest
import tiny
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import rpt_jax
from rpt_jax.distributed.hardware import BLOCK_SIZES
from rpt_jax.distributed.sharding import make_abstract_mesh
from rpt_jax.kernels import cudnn
from rpt_jax.main import main
from rpt_jax.model import flops, layout
from rpt_jax.model.families import parse_architecture
from rpt_jax.planning import catalogue, compute, memory
from rpt_jax.rollout.capacity import Capacity

ARCHITECTURE_1P5B, _, ARCHITECTURE_14B, *_ = catalogue.ARCHITECTURES.values()
CAPACITY = Capacity(
    slots=256,
    prompts=64,
    pages=1000,
    page_size=256,
    prompt_pages=17,
    response_pages=32,
    chunk=32,
    group_size=8,
    slot_counts=(256,),
)


def make_cpu_model(arch, remat=True, **mesh):
    """Uses float32, because XLA's CPU backend upcasts bfloat16, which distorts its memory analysis."""
    return tiny.make_model(
        arch,
        arch.padded_vocab_size,
        tiny.make_test_mesh(**mesh),
        block_sizes=BLOCK_SIZES["tpu"],
        remat_threshold=0 if remat else math.inf,
    )


def check_update_memory(model, token_count):
    """Returns the compiled update's bytes per device, after asserting that the estimate is within 20% of them."""
    compiled_bytes = programs.get_bytes_per_device(programs.trace_gradient(model, token_count).lower().compile())
    update_bytes = sum(memory.estimate_update_memory(model, token_count).values())
    planned_bytes = memory.estimate_state_memory(model)["weights"] + update_bytes
    assert planned_bytes == pytest.approx(compiled_bytes, rel=0.2)
    return compiled_bytes


def test_14b_update_memory_per_device_decreases_with_device_count():
    meshes = [{"fsdp": 2}, {"fsdp": 4}, {"fsdp": 4, "tensor": 2}]
    two_device_bytes, four_device_bytes, eight_device_bytes = (
        check_update_memory(make_cpu_model(ARCHITECTURE_14B, **mesh), 12_288) for mesh in meshes
    )
    assert eight_device_bytes < 0.7 * four_device_bytes < 0.49 * two_device_bytes


@pytest.mark.parametrize(("rank", "remat"), [(0, False), (16, True)])
def test_planned_memory_matches_xla_without_remat_and_with_lora(rank, remat):
    model = make_cpu_model(dataclasses.replace(ARCHITECTURE_1P5B, lora_rank=rank), remat)
    assert check_update_memory(model, 4096) > 4 * 1.7e9


def test_optimizer_step_memory_is_close_to_state_plus_gradient():
    model = make_cpu_model(ARCHITECTURE_14B, fsdp=8)
    compiled_bytes = programs.get_bytes_per_device(programs.trace_optimizer_step(model).lower().compile())
    state = memory.estimate_state_memory(model)
    gradient_bytes = state["weights"]
    assert 1 <= compiled_bytes / (sum(state.values()) + gradient_bytes) < 1.25  # The plan counts a second gradient.


def test_decode_gathers_no_params_and_matches_planned_memory():
    compiled_bytes = []
    for tensor in (2, 4):
        model = make_cpu_model(ARCHITECTURE_14B, data=2, tensor=tensor)
        compiled = programs.trace_decode(model, CAPACITY).lower().compile()
        gather_types = re.findall(r"= ([^=]*) all-gather(?:-start)?\(", compiled.as_text())
        shapes = [shape for gather_type in gather_types for shape in re.findall(r"\[([\d,]+)\]", gather_type)]
        max_element_count = max(math.prod(map(int, shape.split(","))) for shape in shapes)
        # Only the sampled tokens are gathered. Any matrix is much larger.
        assert max_element_count <= 2 * CAPACITY.slots * CAPACITY.chunk
        compiled_bytes.append(programs.get_bytes_per_device(compiled))
        planned_bytes = sum(memory.estimate_sampling_memory(model, tensor, CAPACITY, 8192).values())
        assert planned_bytes == pytest.approx(compiled_bytes[-1], rel=0.2)
    assert compiled_bytes[1] < 0.55 * compiled_bytes[0]


@pytest.mark.parametrize(("hardware", "device_count"), [("v5p-128", 64), ("v5e-256", 256)])
def test_paper_14b_programs_lower_for_tpu(hardware, device_count):
    config = rpt_jax.load_config("paper_14b")
    plan = rpt_jax.plan(config, hardware)
    assert plan.fits and (plan.model.mesh.size, plan.model.dtype) == (device_count, "bfloat16")
    replica_mesh = make_abstract_mesh(device_count // plan.sampling_tensor, 1, plan.sampling_tensor)
    traced_programs = [
        programs.trace_prefill(plan.model.clone(mesh=replica_mesh), 8192),
        programs.trace_decode(plan.model.clone(mesh=replica_mesh), plan.capacity),
        programs.trace_gradient(plan.model, 12_288),
        programs.trace_optimizer_step(plan.model),
    ]
    for program, min_kernel_count in zip(traced_programs, (1, 2, 4, 0), strict=True):
        text = program.lower(lowering_platforms=("tpu",)).as_text()
        assert f"mhlo.num_partitions = {device_count}" in text and text.count("@tpu_custom_call") >= min_kernel_count


@pytest.mark.parametrize("name", ["google/gemma-3-27b-it", "Qwen/Qwen3-30B-A3B"])
@pytest.mark.parametrize(("hardware", "platform"), [("v5p-64", "tpu"), ("h100-32", "cuda")])
def test_largest_models_fit_and_their_programs_lower(name, hardware, platform, monkeypatch):
    monkeypatch.setattr(cudnn.fused, "check_cudnn_version", lambda: 91900)
    monkeypatch.setattr(cudnn.fused, "check_compute_capability", lambda _: True)
    config = rpt_jax.load_config("paper_14b")
    config.model.name, config.train.dynamic_from = name, 0
    plan = rpt_jax.plan(config, hardware)
    assert plan.fits
    # cuDNN's primitives cannot be lowered for an abstract mesh.
    make_mesh, count = (make_abstract_mesh, 32) if platform == "tpu" else (tiny.make_test_mesh, 8)
    replica = plan.model.clone(mesh=make_mesh(count // plan.sampling_tensor, 1, plan.sampling_tensor))
    traced_programs = [programs.trace_prefill(replica, 8192), programs.trace_decode(replica, plan.capacity)]
    traced_programs.append(programs.trace_gradient(plan.model.clone(mesh=make_mesh(1, count, 1)), 12_288))
    for program in traced_programs:
        text = program.lower(lowering_platforms=(platform,)).as_text()
        assert {"tpu": "@tpu_custom_call", "cuda": "__cudnn$fmha"}[platform] in text
        assert ("ragged_dot" in text) == ("A3B" in name)


@pytest.mark.parametrize("name", ["google/gemma-3-27b-it", "Qwen/Qwen3-30B-A3B"])
def test_plan_names_the_smallest_hardware_that_fits(name, capsys):
    flags = ["plan", "--config=paper_14b", f"--config.model.name={name}", "--config.train.dynamic_from=0"]
    assert main(flags) == 1
    count = int(re.search(r"h100-(\d+)", capsys.readouterr().err)[1])
    assert main([*flags, f"--hardware=h100-{count // 2}"]) == 0
    assert re.search(rf"No mesh fits.*\n.*h100-{count}\b", capsys.readouterr().out)
    assert main([*flags, f"--hardware=h100-{count}"]) == 0
    assert re.search(r"Suggested: .* rollout.tensor=[1248],", capsys.readouterr().out)


def test_flops_count_active_experts_and_keys_within_the_window():
    experts, gemma = (catalogue.ARCHITECTURES[name] for name in ("Qwen/Qwen3-30B-A3B", "google/gemma-3-27b-it"))
    embedding_params = 151_936 * 2048
    assert flops.compute_forward_flops(experts, 1, 0, 1) / 2 + embedding_params == pytest.approx(3.35e9, rel=0.01)
    attention_flops = flops.compute_forward_flops(gemma, 1, 5000, 0) - flops.compute_forward_flops(gemma, 1, 0, 0)
    assert attention_flops == pytest.approx(4 * 32 * 128 * (52 * 1024 + 10 * 5000))


def test_flops_match_pytorch_flop_counter():
    model_config = tiny.MODEL_CONFIG | {"num_hidden_layers": 3, "attn_implementation": "eager"}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**model_config))
    with FlopCounterMode(display=False) as counter:
        logits = model(torch.zeros(1, 40, dtype=torch.long)).logits
        forward_flops = counter.get_total_flops()
        logits.sum().backward()
    # Eager attention multiplies every query by all 40 keys.
    actual_flops = flops.compute_forward_flops(parse_architecture(model_config, ""), 40, 40 * 40, 40)
    assert (actual_flops, 3 * actual_flops) == pytest.approx((forward_flops, counter.get_total_flops()), rel=1e-3)


def test_step_flops_match_2n_6n_approximation_and_dynamic_steps_cost_double():
    config = rpt_jax.load_config("paper_14b")
    plan = rpt_jax.plan(config, "v5p-128", mixed_groups=0.5)
    step_flops = sum(plan.step_flops.values())
    assert step_flops == pytest.approx((2 + 6 * 0.5) * 14e9 * 256 * (400 + 8 * 900), rel=0.05)
    assert plan.run_flops == pytest.approx((499 + 2 * 501) * step_flops)


def test_default_sampling_tensor_is_the_fastest_and_more_chips_or_staleness_save_time():
    def plan_step(hardware, **options):
        config = rpt_jax.load_config("paper_14b")
        config.update_from_flattened_dict({"train.dynamic_from": 0} | options)
        plan = rpt_jax.plan(config, hardware)
        return sum(plan.step_seconds.values()), plan.decode_step_count

    seconds, decode_step_count = plan_step("v5p-128")
    assert decode_step_count == 8192
    assert seconds == min(plan_step("v5p-128", **{"rollout.tensor": size})[0] for size in (1, 2, 4, 8))
    assert plan_step("h100-64")[0] < plan_step("h100-32")[0]
    stale_seconds, stale_decode_step_count = plan_step("v5p-128", **{"train.max_staleness": 4})
    assert stale_seconds < 0.6 * seconds and 8192 / 5 <= stale_decode_step_count < 8192 / 3


def test_tensor_axis_costs_latency_and_bandwidth():
    def estimate_seconds(tensor_size, token_count):
        model = tiny.make_model(ARCHITECTURE_14B, mesh=make_abstract_mesh(1, 1, tensor_size), dtype="bfloat16")
        return compute.estimate_all_reduce_seconds(model, catalogue.CHIPS["h100"], token_count, 1)

    assert estimate_seconds(1, 256) == 0
    assert estimate_seconds(4, 0) == pytest.approx(96e-5)
    assert estimate_seconds(4, 256) == pytest.approx(96 * (1e-5 + 1.5 * 256 * 5120 * 2 / 450e9))


def test_kv_cache_counts_tpu_padding_and_stays_below_32_bit_offsets_for_cudnn():
    def make_model(platform, head_dim):
        arch = dataclasses.replace(ARCHITECTURE_1P5B, head_dim=head_dim)
        return tiny.make_model(arch, block_sizes=BLOCK_SIZES[platform])

    sizes = [layout.get_kv_bytes_per_token(make_model(*case)) for case in [("gpu", 64), ("tpu", 64), ("tpu", 128)]]
    assert 2 * sizes[0] == sizes[1] == sizes[2]
    capacity = rpt_jax.plan(rpt_jax.load_config("paper_1p5b"), "h200").capacity
    assert 2**30 < capacity.pages * capacity.page_size * 28 * 2 * 128 < 2**31


def test_gradient_of_the_head_is_not_reduced_inside_a_loop():
    model = tiny.make_model(
        dataclasses.replace(tiny.ARCHITECTURE, padded_vocab_size=88), mesh=tiny.make_test_mesh(fsdp=4)
    )
    lines = programs.trace_gradient(model, 64).lower().compile().as_text().splitlines()
    reductions = [line for line in lines if re.search(r"f32\[[\d,]*88[\d,]*\].* (all-reduce|reduce-scatter)\(", line)]
    assert reductions and not [line for line in reductions if "/while/" in line]


def test_built_in_architectures_have_published_param_counts():
    param_counts = [layout.count_params(layout.get_param_shapes(arch)) for arch in catalogue.ARCHITECTURES.values()]
    assert [round(count / 1e9, 2) for count in param_counts] == [1.78, 7.62, 14.77, 27.01, 27.01, 30.53]


@pytest.mark.parametrize(
    ("preset", "hardware", "rank", "fits", "sampling_tensor"),
    [
        ("paper_1p5b", "H100", 0, True, 1),
        ("paper_1p5b", "v5e-1", 0, False, 1),
        ("paper_1p5b", "v5litepod-1", 16, True, 1),
        ("paper_1p5b", "l4", 16, True, 1),
        ("paper_1p5b", "t4", 0, False, 1),
        ("paper_14b", "a100", 0, False, 1),
        ("paper_14b", "v6e-64", 0, True, 8),
    ],
)
def test_plan_reports_fit_and_sampling_tensor_size(capsys, preset, hardware, rank, fits, sampling_tensor):
    config = rpt_jax.load_config(preset)
    config.model.lora_rank = rank
    plan = rpt_jax.plan(config, hardware)
    assert (plan.fits, plan.sampling_tensor) == (fits, sampling_tensor)
    assert ("Suggested: mesh.data=1" if fits else "No mesh fits") in capsys.readouterr().out


@pytest.mark.parametrize(("hardware", "dtype", "attention"), [("t4", "float32", "xla"), ("l4", "bfloat16", "cudnn")])
def test_plan_selects_dtype_and_attention_backend_by_gpu(hardware, dtype, attention):
    model = rpt_jax.plan(rpt_jax.load_config("automaton"), hardware).model
    assert (model.dtype, model.attention) == (dtype, attention)


def test_automaton_programs_lower_for_tpu():
    plan = rpt_jax.plan(rpt_jax.load_config("automaton"), "v5e-1")
    for program in (programs.trace_decode(plan.model, plan.capacity), programs.trace_gradient(plan.model, 1024)):
        assert "@tpu_custom_call" in program.lower(lowering_platforms=("tpu",)).as_text()


def test_plan_needs_only_config_json_and_logs_its_assumptions(tmp_path, capsys):
    tiny.write_json(tmp_path / "config.json", tiny.MODEL_CONFIG)
    flags = ["plan", "--config=quickstart", f"--config.model.name={tmp_path}"]
    assert main([*flags, "--hardware=v4-8", "--prompt-tokens=33", "--response-tokens=7", "--mixed-groups=0.25"]) == 0
    assert re.search(r"devices: 4.*prompts of 33 tokens, responses of 7.*25% of groups", capsys.readouterr().out, re.S)
    assert main([*flags, "--hardware=v4-8", "--response-sigma=0", "--corpus-tokens=1234"]) == 0
    assert re.search(r"scoring .* 1,234 tokens.*with sigma 0,", capsys.readouterr().out, re.S)
    assert main([*flags, "--hardware=v4-8", "--response-sigma=-1"]) == 1
    for invalid_flag in ("--hardware=v5p-3", "--hardware=b900"):
        assert main([*flags, invalid_flag]) == 1
