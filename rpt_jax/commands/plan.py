"""The `plan` command. It needs no weights and no accelerator."""

import functools
import logging
import math

from ml_collections import ConfigDict

from rpt_jax import hub, terminal
from rpt_jax.config.options import Config
from rpt_jax.config.validation import freeze_config
from rpt_jax.errors import UserError
from rpt_jax.model import layout
from rpt_jax.model.architecture import Architecture
from rpt_jax.model.families import read_architecture
from rpt_jax.planning import catalogue, compute
from rpt_jax.planning.plan import Plan, list_smallest_hardware, make_plan, suggest_plan

logger = logging.getLogger(__name__)

_GIB = 2**30


def plan(
    config: ConfigDict,
    hardware: str,
    prompt_tokens: int | None = None,
    response_tokens: int | None = None,
    mixed_groups: float | None = None,
    response_sigma: float | None = None,
    corpus_tokens: int | None = None,
) -> Plan:
    """Logs and returns the estimated memory, FLOPs and time of `config` on `hardware`, such as "v5p-128".

    `prompt_tokens` and `response_tokens` are the mean lengths to assume. `mixed_groups` is the assumed fraction of
    groups with reward variance, `response_sigma` the standard deviation of the logarithm of a response's length, and
    `corpus_tokens` the size of the corpus to score.
    """
    frozen_config = freeze_config(config.to_dict())
    if frozen_config.train.method == "ntp":
        raise UserError(
            "plan predicts GRPO steps. train.method=ntp needs no more memory than the same config with rpt."
        )
    name = frozen_config.model.name
    arch = _find_architecture(name)
    workload = compute.Workload.from_config(
        frozen_config,
        prompt_tokens=prompt_tokens,
        response_tokens=response_tokens,
        reward_variance_fraction=mixed_groups,
        response_sigma=response_sigma,
        corpus_tokens=corpus_tokens,
    )

    if not hardware:
        raise UserError(f"--hardware is missing. {_describe_smallest_hardware(frozen_config, arch, workload)}")
    chip, device_count = catalogue.find_hardware(hardware)
    run_plan = make_plan(frozen_config, arch, chip, device_count, workload)
    param_count = layout.count_params(layout.get_param_shapes(arch))
    logger.info(
        f"{name} ({param_count / 1e9:.2f}B parameters, {run_plan.model.dtype}) on {hardware} "
        f"(devices: {device_count})\n"
    )
    _log_memory(run_plan, suggested_plan := suggest_plan(frozen_config, arch, chip, device_count, workload))
    if not suggested_plan:
        logger.info(_describe_smallest_hardware(frozen_config, arch, workload))
    _log_time(run_plan, frozen_config)
    _log_scoring(run_plan, frozen_config, chip, workload)
    if frozen_config.train.method == "rpt":
        _log_price(run_plan, frozen_config, workload)
    _log_assumptions(frozen_config, workload, chip)
    return run_plan


def _find_architecture(name: str) -> Architecture:
    if name in catalogue.ARCHITECTURES:
        return catalogue.ARCHITECTURES[name]
    return read_architecture(hub.resolve_model_directory(name, patterns=["config.json"]))


def _describe_smallest_hardware(config: Config, arch: Architecture, workload: compute.Workload) -> str:
    names = list_smallest_hardware(config, arch, workload)
    return (
        f"The smallest hardware of each kind that holds this config: {', '.join(names) or 'none of up to 256 devices'}."
    )


def _log_memory(plan: Plan, suggested_plan: Plan | None) -> None:
    remat_threshold = plan.model.remat_threshold
    remat = "off" if remat_threshold == math.inf else f"in rows of over {remat_threshold:,.0f} tokens"
    logger.info(f"Memory per device, with {_format_mesh(plan)} and remat {remat}")
    for phase, components in plan.memory.items():
        breakdown = ", ".join(f"{name} {byte_count / _GIB:.1f}" for name, byte_count in components.items())
        logger.info(f"  {phase:<9}{sum(components.values()) / _GIB:6.1f} GiB  ({breakdown})")
    status = "fits" if plan.fits else "does not fit"
    logger.info(
        f"  {'peak':<9}{plan.peak_bytes / _GIB:6.1f} GiB  of {plan.usable_bytes / _GIB:.1f} usable: it {status}"
    )
    if suggested_plan:
        logger.info(
            f"Suggested: {_format_mesh(suggested_plan)}, at {sum(suggested_plan.step_seconds.values()):.1f} s a step"
        )
    else:
        logger.info(
            "No mesh fits. Use more devices or model.lora_rank, or lower train.microbatch_tokens, task.max_context and "
            "rollout.max_tokens."
        )


def _log_time(plan: Plan, config: Config) -> None:
    logger.info(f"\n{'':<11}{'FLOPs':>9}{'time':>11}")
    for stage, flops in plan.step_flops.items():
        note = f"  ({plan.decode_step_count:,.0f} decode steps on the busiest replica)" * (stage == "decode")
        logger.info(f"  {stage:<9}{flops:9.2e}{plan.step_seconds[stage]:9.1f} s{note}")
    logger.info(f"  {'step':<9}{sum(plan.step_flops.values()):9.2e}{sum(plan.step_seconds.values()):9.1f} s")
    if plan.dynamic_step_seconds:
        logger.info(f"{plan.dynamic_step_seconds:29.1f} s  (with dynamic sampling, from {config.train.dynamic_from})")
    logger.info(f"  {'run':<9}{plan.run_flops:9.2e}{plan.run_seconds / 3600:9.1f} h  ({config.train.steps} steps)")


def _log_scoring(plan: Plan, config: Config, chip: catalogue.Chip, workload: compute.Workload) -> None:
    proxy = _find_architecture(config.proxy.name or config.model.name)
    if flops := compute.estimate_scoring_flops(config, proxy, workload):
        seconds = compute.estimate_matmul_seconds(plan.model.clone(architecture=proxy), chip, flops)
        logger.info(f"  {'scoring':<9}{flops:9.2e}{seconds:9.1f} s  (once, for {workload.corpus_tokens:,} tokens)")


def _log_price(plan: Plan, config: Config, workload: compute.Workload) -> None:
    """Logs the FLOP columns of the `price` command's table. Its accuracy columns require a real run."""
    arch = plan.model.architecture
    estimate_flops = functools.partial(compute.estimate_inference_flops, arch, workload.prompt_tokens)
    direct_flops = estimate_flops(1)
    reasoning_flops = estimate_flops(workload.response_tokens)
    costs = [
        ("starting model, direct", direct_flops, 0.0),
        ("starting model, forced answer or majority vote", reasoning_flops, 0.0),
        ("next-token training, direct", direct_flops, plan.run_flops),
        ("trained policy, direct", direct_flops, plan.run_flops),
    ]
    for length in sorted({math.ceil(workload.response_tokens / divisor) for divisor in (4, 2, 1)}):
        costs.append((f"trained policy, response of {length}", estimate_flops(length), plan.run_flops))
    rows = [
        [name, f"{inference_flops:.2e}", f"{training_flops:.2e}" if training_flops else "0"]
        for name, inference_flops, training_flops in costs
    ]
    logger.info("\n" + terminal.format_table([["price", "FLOPs per token", "training FLOPs"], *rows]))
    position_count = config.train.steps * config.train.positions_per_step
    equivalent_token_count = plan.run_flops / compute.estimate_next_token_flops(arch, workload.prompt_tokens)
    logger.info(
        f"A thought costs {reasoning_flops / direct_flops:.1f} times a direct prediction. The run trains on "
        f"{position_count:,} positions; with its FLOPs,\n"
        f"next-token training would read {equivalent_token_count:,.0f} tokens."
    )


def _log_assumptions(config: Config, workload: compute.Workload, chip: catalogue.Chip) -> None:
    batch_count, _ = compute.get_dynamic_batch_counts(config, workload)
    assumptions = [
        f"prompts of {workload.prompt_tokens} tokens, responses of {workload.response_tokens} on average, log-normal "
        f"with sigma {workload.response_sigma:g}, and the longest of a batch at {workload.longest_response_tokens:,}",
        f"{100 * workload.reward_variance_fraction:g}% of groups with reward variance"
        + f", so that dynamic sampling takes {batch_count:.1f} batches" * bool(compute.count_dynamic_steps(config)),
        f"{compute.MATMUL_EFFICIENCY:.0%} of {chip.tflops:g} TFLOP/s per device in scoring, prefill and the update",
        f"{compute.ROOFLINE_EFFICIENCY:.0%} of the roofline at {chip.bandwidth_gb_per_second:g} GB/s in decoding",
        f"{compute.ALL_REDUCE_LATENCY_SECONDS * 1e6:g} microseconds per all-reduce on a tensor axis, links of "
        f"{chip.link_gb_per_second:g} GB/s, and FSDP's transfers hidden by computation",
        "no time for evaluation, compilation, checkpoints or the hosts",
    ]
    logger.info("\nThese are predictions. They assume" + "".join(f"\n  {line}" for line in assumptions))


def _format_mesh(plan: Plan) -> str:
    axes = " ".join(f"mesh.{axis}={size}" for axis, size in plan.model.mesh.shape.items())
    return f"{axes} rollout.tensor={plan.sampling_tensor}"
