"""Prints the GPU tables: a step against TRL, and a paper-sized step against the roofline. It downloads nothing."""

import argparse
import dataclasses
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import step_rpt_jax
import workload
from decode_variants import VARIANTS

from rpt_jax.algorithms.advantages import build_grpo_examples
from rpt_jax.algorithms.memory import fit_model, get_free_bytes
from rpt_jax.algorithms.state import initialize_state
from rpt_jax.algorithms.update import compute_update_cost, update_policy
from rpt_jax.distributed import hardware
from rpt_jax.distributed.sharding import make_mesh
from rpt_jax.model import layout
from rpt_jax.planning.catalogue import ARCHITECTURES, build_qwen2_config
from rpt_jax.planning.roofline import compute_roofline_fraction
from rpt_jax.tracker import ComputeTracker, compute_slot_occupancy, track_stage
from rpt_jax.training.metrics import get_peak_flops


class StepSize(NamedTuple):
    prompt_count: int
    mean_prompt_length: int
    mean_response_length: int
    max_new_tokens: int


MODEL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
# TRL would take too long at the paper's size.
SIZES = {"comparison": StepSize(32, 400, 300, 1024), "paper": StepSize(256, 400, 900, 4096)}
TOY_SIZES = {"comparison": StepSize(1, 12, 4, 8), "paper": StepSize(2, 12, 12, 40)}
TOY_SHAPE = {
    "layer_count": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "head_count": 4,
    "head_dim": 8,
    "padded_vocab_size": 256,
}


def build_rows(arch, size):
    return workload.build_random_rows(*size, arch.padded_vocab_size)


def time_trl(arch, size, microbatch):
    """Returns the metrics of TRL's second step. The first is a warm-up with responses of 8 tokens."""
    rows = build_rows(arch, size)
    warm_up_rows = [row | {"lengths": [8] * workload.GROUP_SIZE} for row in rows]
    flags = (
        "--steps=2",
        f"--cap={size.max_new_tokens}",
        f"--prompts={size.prompt_count}",
        f"--microbatch={microbatch}",
        f"--random={json.dumps(build_qwen2_config(arch))}",
    )
    with tempfile.TemporaryDirectory() as directory:
        path = workload.write_rows(Path(directory, "rows.jsonl"), warm_up_rows + rows)
        return workload.run_script("step_trl.py", path, *flags)[-1]


def make_trainer(arch, size, slot_count):
    config = step_rpt_jax.make_config(MODEL, rollout={"max_tokens": size.max_new_tokens, "slots": slot_count})
    device = hardware.get_local_device()
    model = fit_model(config, arch, arch.padded_vocab_size, make_mesh(config.mesh, jax.devices()[:1]), device)
    free_bytes = get_free_bytes(config, model, device.memory)
    return step_rpt_jax.make_trainer(config, model, free_bytes, build_rows(arch, size), size.prompt_count)


def compare_with_trl(trainer, state, trl_metrics):
    """Runs a step twice, prints the table, and returns the new state. Speeds are relative to the first row."""
    rows = []
    if trl_metrics:
        sample_seconds, update_seconds = trl_metrics["sample"], trl_metrics["update"]
        rows.append(["TRL", sample_seconds + update_seconds, sample_seconds, update_seconds, trl_metrics["tokens"]])
    for name in ("rpt_jax, compiling", "rpt_jax"):
        state, result = trainer.run_step(state, 1)
        keys = "step_seconds", "sample_seconds", "update_seconds", "response_tokens"
        rows.append([name, *(result.metrics[key] for key in keys)])
    header = ["", "step, s", "sampling, s", "update, s", "response tokens", "speed"]
    baseline_seconds = rows[0][1]
    workload.print_table(header, *([*row, f"{baseline_seconds / row[1]:.1f}x"] for row in rows))
    return state


def compare_with_roofline(trainer, state, ceilings, min_active_rollouts):
    """To exclude compilation, the first decode chunk of each slot count is dropped and the update runs again."""
    model, config = trainer.model, trainer.config
    state, result = trainer.run_step(state, 1)
    metrics = result.metrics

    all_chunks = result.tracker.chunks
    slot_counts = [chunk.slots for chunk in all_chunks]
    chunks = [chunk for index, chunk in enumerate(all_chunks) if chunk.slots in slot_counts[:index]]
    busy_chunks = [chunk for chunk in chunks if chunk.tokens >= min_active_rollouts * chunk.passes]
    busy_throughput = sum(chunk.tokens for chunk in busy_chunks) / sum(chunk.seconds for chunk in busy_chunks)
    slot_occupancy = compute_slot_occupancy([chunk for chunk in all_chunks if chunk.has_backlog])

    examples = build_grpo_examples(result.groups, result.advantages, config.grpo, workload.TEMPERATURE)
    with ComputeTracker() as tracker, track_stage("update"):
        update_policy(model, state, examples, config.optim, workload.LEARNING_RATE)
    update_flops = compute_update_cost(model.architecture, examples).flops / tracker.seconds["update"]
    peak_flops = get_peak_flops(model)

    workload.print_table(
        [f"{len(result.groups) * workload.GROUP_SIZE:,} rollouts of {metrics['response_tokens']:.0f} tokens", ""],
        ["step with compilation, s", metrics["step_seconds"]],
        ["decoding, s", sum(chunk.seconds for chunk in chunks)],
        [f"decoding at {min_active_rollouts} or more active rollouts, tokens/s", busy_throughput],
        ["the same, share of the roofline", f"{compute_roofline_fraction(model, busy_chunks, ceilings):.1%}"],
        ["all decoding, share of the roofline", f"{compute_roofline_fraction(model, chunks, ceilings):.1%}"],
        ["slot occupancy until the queue is empty", f"{slot_occupancy:.1%}"],
        ["update, s", tracker.seconds["update"]],
        [f"update, MFU of {peak_flops / 1e12:.3g} TFLOP/s", f"{update_flops / peak_flops:.1%}"],
        ["update, fraction of measured matmul FLOP/s", f"{update_flops / ceilings.flops_per_second:.1%}"],
        ["update, padding", f"{tracker.padding_fraction:.1%}"],
        ["mean gap between sampler's and trainer's log-probabilities", f"{metrics['logprob_gap_mean']:.4f}"],
    )


def compare_decode_variants(arch, rollout_counts, length):
    """XLA reads the size of its trace cache only from the environment, so that variant needs a process of its own."""
    fields = {name: value for name, value in vars(arch).items() if value != getattr(type(arch), name, ...)}
    rows = []
    for flag, names in {"": list(VARIANTS), "--xla_cmd_buffer_trace_cache_size=128": ["default"]}.items():
        with mock.patch.dict(os.environ, XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} {flag}".strip()):
            results = workload.run_script("decode_variants.py", json.dumps([fields, names, rollout_counts, length]))
        rows += [
            [flag or r["name"], str(r["count"]), f"{r['milliseconds']:.2f}", r["compile"], f"{r['logprob']:.5f}"]
            for r in results
        ]
    workload.print_table(
        ["variant", "live rollouts", "decode step, ms", "compilation, s", "mean log-probability"], *rows
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="use a tiny model and few tokens, for a test on a CPU")
    parser.add_argument("--trl-microbatch", type=int, default=8, help="sequences per backward pass; 0 skips TRL")
    parser.add_argument("--decode-variants", action="store_true", help="only compare variants of the decode step")
    arguments = parser.parse_args()
    arch = dataclasses.replace(ARCHITECTURES[MODEL], **TOY_SHAPE if arguments.toy else {})
    if arguments.decode_variants:
        return compare_decode_variants(arch, *(([8], 32) if arguments.toy else ([8, 256], 896)))
    sizes = TOY_SIZES if arguments.toy else SIZES
    slot_count = 8 if arguments.toy else 0

    # TRL runs first, since JAX preallocates most of the GPU's memory.
    trl_metrics = time_trl(arch, sizes["comparison"], arguments.trl_microbatch) if arguments.trl_microbatch else None
    trainer = make_trainer(arch, sizes["comparison"], slot_count)
    model = trainer.model
    ceilings = hardware.measure_ceilings(model.dtype)
    print(
        f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {model.dtype}, {model.attention}: "
        f"{ceilings.flops_per_second / 1e12:.3g} TFLOP/s and {ceilings.bytes_per_second / 1e9:,.0f} GB/s measured"
    )
    params = layout.initialize_params(arch, model.mesh, "float32", seed=0)
    state = compare_with_trl(trainer, initialize_state(model, params), trl_metrics)
    paper_trainer = make_trainer(arch, sizes["paper"], slot_count)
    compare_with_roofline(paper_trainer, state, ceilings, min_active_rollouts=1 if arguments.toy else 256)


if __name__ == "__main__":
    main()
