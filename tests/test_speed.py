"""Performance properties that need no timing: prefix sharing, slot occupancy, program size and speed metrics."""

import dataclasses
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import programs
import pytest
import runs
import tiny

import rpt_jax
from rpt_jax.algorithms.memory import fit_model
from rpt_jax.algorithms.state import initialize_state
from rpt_jax.batch import Prompt, SamplingParams
from rpt_jax.config.validation import freeze_config
from rpt_jax.distributed import hardware
from rpt_jax.distributed.hardware import Device
from rpt_jax.model import flops
from rpt_jax.planning.catalogue import ARCHITECTURES, CHIPS, find_chip
from rpt_jax.rollout.capacity import Capacity
from rpt_jax.tracker import ComputeTracker, compute_slot_occupancy
from rpt_jax.training.precompiler import Precompiler
from rpt_jax.training.programs import list_update_programs

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
MODEL = tiny.make_model()
NO_STOP_SAMPLING_PARAMS = SamplingParams(max_prompt_tokens=40, max_thought_tokens=60, stop_ids=frozenset())


def test_slots_are_refilled_immediately_and_batch_shrinks_when_queue_is_empty():
    lengths = np.random.default_rng(0).integers(20, 60, size=(12, 4))
    prompts = [Prompt(np.full(9, index, np.int32), max_new_tokens=tuple(row)) for index, row in enumerate(lengths)]
    with ComputeTracker() as tracker:
        groups = tiny.sample_rollouts(MODEL, tiny.make_params(MODEL), prompts, NO_STOP_SAMPLING_PARAMS, slots=16)
    chunks = tracker.chunks
    assert [[len(rollout.response_ids) for rollout in group] for group in groups] == lengths.tolist()
    assert compute_slot_occupancy([chunk for chunk in chunks if chunk.has_backlog]) > 0.9
    assert (chunks[0].slots, chunks[-1].slots) == (16, 8)

    assert sum(chunk.tokens for chunk in chunks) == lengths.sum()
    response_keys = np.sum(lengths * (lengths + 1) // 2)
    prompt_keys = 8 * lengths.sum()  # Each prompt has 8 prefilled tokens.
    assert sum(chunk.keys_seen for chunk in chunks) == response_keys + prompt_keys
    prompt_keys_read = sum(chunk.keys_read for chunk in chunks) - response_keys
    assert 8 * lengths.max(-1).sum() <= prompt_keys_read < prompt_keys / 2


@pytest.mark.parametrize(
    "options",
    [
        {"unstack_threshold": 600},
        {"unrolls_decode_layers": True, "unstack_threshold": 0},
        {"has_static_decode_loop": True},
    ],
    ids=str,
)
def test_decode_variants_give_identical_rollouts(options):
    variant_model = tiny.make_model(block_sizes=dataclasses.replace(tiny.BLOCK_SIZES, **options))
    [expected] = tiny.sample_rollouts(MODEL, tiny.make_params(MODEL), [[5, 6, 7]])
    [actual] = tiny.sample_rollouts(variant_model, tiny.make_params(variant_model), [[5, 6, 7]])
    for actual_rollout, expected_rollout in zip(actual, expected, strict=True):
        assert actual_rollout.response_ids.tolist() == expected_rollout.response_ids.tolist()
    np.testing.assert_allclose(actual[0].sequences[0].logprobs, expected[0].sequences[0].logprobs, atol=1e-5)


def test_batch_shrinks_to_tail_slot_counts_with_identical_rollouts():
    prompts = [Prompt(np.arange(9, dtype=np.int32), max_new_tokens=(3, 9, 17, 30))]
    model = tiny.make_model(block_sizes=dataclasses.replace(tiny.BLOCK_SIZES, tail_slot_counts=(2,)))
    [expected] = tiny.sample_rollouts(MODEL, tiny.make_params(MODEL), prompts, NO_STOP_SAMPLING_PARAMS)
    with ComputeTracker() as tracker:
        [actual] = tiny.sample_rollouts(model, tiny.make_params(model), prompts, NO_STOP_SAMPLING_PARAMS)
    assert [chunk.slots for chunk in tracker.chunks] == [8] * 3 + [2] * 5
    assert [r.response_ids.tolist() for r in actual] == [r.response_ids.tolist() for r in expected]


def test_small_model_compiles_one_row_length_and_batch_size(config):
    config.rollout.update(max_tokens=40, slots=0)
    config.train.positions_per_step = 64
    trainer, _ = tiny.make_trainer(config)
    assert len(list(list_update_programs(trainer.config, trainer.model, trainer.engine.sampling_params))) == 1
    assert trainer.engine.sampler.get_capacity(64, 4).slot_counts == (64,)


def test_program_size_is_independent_of_layer_count():
    def count_program_lines(layer_count):
        model = tiny.make_model(dataclasses.replace(tiny.ARCHITECTURE, layer_count=layer_count))
        traced = (
            programs.trace_gradient(model, 64),
            programs.trace_decode(model, Capacity(8, 2, 9, 4, 2, 2, 4, 4, (8,))),
        )
        return [program.lower().as_text().count("\n") for program in traced]

    assert count_program_lines(2) == count_program_lines(48)


@pytest.fixture
def grouped_config(config):
    config.train.update(positions_per_step=8, positions_per_document=4)
    return config


def test_positions_of_document_are_sampled_together_and_once_per_epoch(grouped_config):
    trainer, _ = tiny.make_trainer(grouped_config)
    task = trainer.task
    position_count = len(task.positions.training)
    steps = range(1, position_count // 8 + 2)
    offsets = np.concatenate([task.positions.sample_offsets(step) for step in steps])[:position_count]
    assert sorted(offsets) == sorted(task.positions.training)
    documents, _ = task.index.locate_offsets(offsets[: position_count // 4 * 4])
    # Only the remainders of the 8 training documents form runs that span several documents.
    assert np.count_nonzero(np.ptp(documents.reshape(-1, 4), axis=-1)) <= 6
    for problem in task.sample_problems(1):
        context = task.get_context_ids(problem).tolist()
        preceding_ids = task.index.document(problem.document)[: problem.position].tolist()
        assert context == preceding_ids[-len(context) :]
        assert min(problem.position, 13) <= len(context) <= 16
        assert bytes(np.array(context, np.int32)) in bytes(problem.prompt.ids)


def test_positions_of_document_share_prefix_even_when_queued_for_slots(grouped_config, monkeypatch):
    grouped_config.task.update(max_context=512, min_context=64)
    trainer, params = tiny.make_trainer(grouped_config)
    forest_sizes = []
    monkeypatch.setattr(ComputeTracker, "add_padding", lambda _, real_count, __: forest_sizes.append(real_count))
    _, result = trainer.run_step(initialize_state(trainer.model, params), 1)
    prompt_token_count = sum(len(group.problem.prompt.ids) for group in result.groups)
    *prefill_sizes, update_size = forest_sizes
    assert 0 < sum(prefill_sizes) < 0.6 * prompt_token_count
    assert update_size < 0.6 * prompt_token_count + 32 * 11


def test_step_logs_speed_metrics_and_profile_step_writes_trace(config, tmp_path):
    config.train.steps = 2
    config.eval.positions = 0
    config.log.profile_step = 2
    metrics = rpt_jax.train(config, tmp_path)[-1]
    seconds = {key.removesuffix("_seconds"): value for key, value in metrics.items() if key.endswith("_seconds")}
    assert min(seconds.values()) > 0
    assert seconds["step"] >= seconds["sample"] + seconds["update"]
    assert seconds["sample"] >= seconds["prefill"] + seconds["decode"]
    assert seconds["update"] >= seconds["gradient"] + seconds["optimizer"]
    assert metrics["tokens_per_second"] == pytest.approx(8 * metrics["response_tokens"] / seconds["step"])
    assert all(0 < metrics[key] < 1 for key in ("mfu", "update_mfu", "padding_share"))
    assert 0 < metrics["slot_occupancy"] <= 1
    assert len(list(tmp_path.glob("profile/**/*.xplane.pb"))) == 1


def test_model_flops_count_shared_prefix_once():
    sequences = [np.array(ids, np.int32) for ids in ([1, 2, 3], [5], [1, 2, 4], [1, 2])]
    expected_flops = flops.compute_forward_flops(tiny.ARCHITECTURE, token_count=5, key_count=10, target_count=3)
    assert flops.compute_model_cost(tiny.ARCHITECTURE, sequences, 3) == (5, expected_flops)


def test_peak_flops_come_from_chip_catalogue_or_measurement():
    device_kinds = "TPU v5 lite", "TPU v5", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe"
    assert list(map(find_chip, device_kinds)) == [CHIPS["v5e"], CHIPS["v5p"], CHIPS["h100"], None]
    assert hardware.measure_matmul_flops("float32") > 0


def test_peak_flops_are_measured_before_background_compilation():
    hardware.measure_matmul_flops.cache_clear()
    with Precompiler(MODEL):
        assert hardware.measure_matmul_flops.cache_info().currsize == 1


@pytest.mark.parametrize(
    ("remat", "memory_gib", "expected_remat"),
    [("auto", 60, [False, True]), ("auto", 140, [False, False]), ("on", 140, [True, True]), ("off", 1, [False, False])],
)
def test_auto_remat_applies_only_to_rows_that_exceed_memory(remat, memory_gib, expected_remat):
    config = freeze_config({"model": {"name": "1.5B", "remat": remat}, "rollout": {"max_tokens": 12_288}})
    architecture = next(iter(ARCHITECTURES.values()))
    model = fit_model(config, architecture, 9, tiny.make_test_mesh(), Device("gpu", memory_gib * 2**30, 9))
    assert [token_count > model.remat_threshold for token_count in (8192, 12_288)] == expected_remat


def run_gpu_benchmark(flag):
    command = [sys.executable, BENCHMARKS / "gpu.py", "--toy", flag]
    return subprocess.run(command, env=runs.make_environment(), capture_output=True, text=True, check=True).stdout


def test_gpu_benchmark_runs_at_toy_size():
    output = run_gpu_benchmark("--trl-microbatch=0")
    assert "| rpt_jax |" in output and "share of the roofline" in output


def test_decode_variants_give_the_same_logprobs_at_toy_size():
    logprobs = [
        float(line.split("|")[-2]) for line in run_gpu_benchmark("--decode-variants").splitlines() if "| 8 |" in line
    ]
    assert logprobs == pytest.approx([logprobs[0]] * 10, abs=1e-4)


def test_decode_variants_pass_no_blank_xla_flags(monkeypatch):
    """XLA reads a value that does not start with `--` as a file name, and aborts."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.delenv("XLA_FLAGS")
    gpu, flags = importlib.import_module("gpu"), []
    monkeypatch.setattr(gpu.workload, "run_script", lambda *_: flags.append(os.environ["XLA_FLAGS"]) or [])
    gpu.compare_decode_variants(ARCHITECTURES[gpu.MODEL], [8], 32)
    assert flags == ["", "--xla_cmd_buffer_trace_cache_size=128"]
