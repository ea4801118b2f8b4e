"""The memory and time estimates for a config on named hardware, from the same sizing rules as training."""

import functools
import math
from dataclasses import dataclass, replace

from rpt_jax.algorithms.memory import (
    fit_model,
    get_abstract_average,
    get_abstract_reference,
    get_bytes_per_device,
    get_free_bytes,
    get_max_row_length,
)
from rpt_jax.batch import SamplingParams
from rpt_jax.config.options import Config, MeshConfig
from rpt_jax.distributed.sharding import make_abstract_mesh, resolve_mesh_shape
from rpt_jax.model import layout
from rpt_jax.model.architecture import Architecture
from rpt_jax.model.transformer import Transformer
from rpt_jax.planning import compute, memory
from rpt_jax.planning.catalogue import CHIPS, Chip
from rpt_jax.planning.simulation import SamplingEstimate, simulate_sampling
from rpt_jax.rollout.capacity import Capacity, MemoryBudget, get_min_tensor_size
from rpt_jax.rollout.staleness import StalenessSchedule

_DEVICE_COUNTS = [2**exponent for exponent in range(9)]
_GPUS_PER_HOST = 8  # The links between hosts are much slower than those that `Chip` describes.


@dataclass(frozen=True)
class Plan:
    model: Transformer
    sampling_tensor: int  # Devices per sampling replica.
    capacity: Capacity
    memory: dict[str, dict[str, int]]  # Bytes per device, by phase and component.
    usable_bytes: int
    step_flops: dict[str, float]
    step_seconds: dict[str, float]
    decode_step_count: float  # Per step, on the busiest replica.
    dynamic_step_seconds: float  # Of a step with dynamic sampling, or 0.
    run_flops: float
    run_seconds: float

    @property
    def peak_bytes(self) -> int:
        return _get_peak_bytes(self.memory)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.usable_bytes


def make_plan(config: Config, arch: Architecture, chip: Chip, device_count: int, workload: compute.Workload) -> Plan:
    mesh = make_abstract_mesh(*resolve_mesh_shape(config.mesh, device_count))
    model = fit_model(config, arch, arch.padded_vocab_size, mesh, chip.device)
    free_bytes = get_free_bytes(config, model, chip.device.memory)
    tensor_size = config.rollout.tensor or choose_sampling_tensor(config, model, chip, free_bytes, workload)
    replica = _Replica(config, model, chip, free_bytes, workload, tensor_size)
    step_flops = compute.estimate_step_flops(config, model.architecture, workload)
    sampling = replica.simulate_step()
    step_seconds = _estimate_stage_seconds(config, model, chip, workload, sampling)
    dynamic_flops = dynamic_seconds = 0.0
    if dynamic_step_count := compute.count_dynamic_steps(config):
        sampled_count, trained_count = compute.get_dynamic_batch_counts(config, workload)
        scales = dict.fromkeys(step_flops, sampled_count) | {"update": trained_count}
        dynamic_flops = sum(scales[stage] * flops for stage, flops in step_flops.items())
        dynamic_sampling = replica.simulate_step(sampled_count - 1)
        dynamic_seconds = dynamic_sampling.prefill_seconds + dynamic_sampling.decode_seconds
        dynamic_seconds += sum(scales[stage] * step_seconds[stage] for stage in scales.keys() & {"reward", "update"})
    plain_step_count = config.train.steps - dynamic_step_count
    return Plan(
        model=model,
        sampling_tensor=tensor_size,
        capacity=replica.capacity,
        memory=_estimate_memory(config, model, tensor_size, replica.capacity),
        usable_bytes=chip.device.memory,
        step_flops=step_flops,
        step_seconds=step_seconds,
        decode_step_count=sampling.decode_step_count,
        dynamic_step_seconds=dynamic_seconds,
        run_flops=plain_step_count * sum(step_flops.values()) + dynamic_step_count * dynamic_flops,
        run_seconds=plain_step_count * sum(step_seconds.values()) + dynamic_step_count * dynamic_seconds,
    )


def _estimate_memory(
    config: Config, model: Transformer, tensor_size: int, capacity: Capacity
) -> dict[str, dict[str, int]]:
    extra_params = {
        "KL reference": get_abstract_reference(config, model),
        "moving average": get_abstract_average(config, model),
    }
    extra_bytes = {name: get_bytes_per_device(params) for name, params in extra_params.items() if params}
    prefill_length = max(model.block_sizes.microbatch, config.task.max_context + compute.TEMPLATE_TOKENS)
    return {
        "state": memory.estimate_state_memory(model) | extra_bytes,
        "update": memory.estimate_update_memory(model, get_max_row_length(config, model)),
        "sampling": memory.estimate_sampling_memory(model, tensor_size, capacity, prefill_length),
    }


def _get_peak_bytes(memory_by_phase: dict[str, dict[str, int]]) -> int:
    phase_bytes = {phase: sum(components.values()) for phase, components in memory_by_phase.items()}
    return phase_bytes["state"] + max(phase_bytes["update"], phase_bytes["sampling"])


def list_smallest_hardware(config: Config, arch: Architecture, workload: compute.Workload) -> list[str]:
    """Returns, for each chip, the name of the smallest power of two of them on which some mesh fits."""

    def fits(chip: Chip, device_count: int, tensor_size: int) -> bool:
        mesh = make_abstract_mesh(1, device_count // tensor_size, tensor_size)
        model = fit_model(config, arch, arch.padded_vocab_size, mesh, chip.device)
        free_bytes = get_free_bytes(config, model, chip.device.memory)
        replica_size = get_min_tensor_size(model, free_bytes)
        capacity = _Replica(config, model, chip, free_bytes, workload, replica_size).capacity
        return _get_peak_bytes(_estimate_memory(config, model, replica_size, capacity)) <= chip.device.memory

    config = replace(config, model=replace(config.model, attention="auto"))
    names = []
    for name, chip in CHIPS.items():
        meshes = ((count, size) for count in _DEVICE_COUNTS for size in layout.list_tensor_sizes(arch, count))
        if mesh := next((mesh for mesh in meshes if fits(chip, *mesh)), None):
            names.append(f"{name}-{mesh[0] * chip.units_per_chip}")
    return names


def _estimate_stage_seconds(
    config: Config, model: Transformer, chip: Chip, workload: compute.Workload, sampling: SamplingEstimate
) -> dict[str, float]:
    stage_flops = compute.estimate_step_flops(config, model.architecture, workload)
    stage_flops["update"] += compute.estimate_remat_flops(config, model, workload)
    seconds = {stage: compute.estimate_matmul_seconds(model, chip, flops) for stage, flops in stage_flops.items()}
    # Only the simulation counts restored responses, and only the FLOPs count the second sequence of `thought_prefix`.
    return seconds | {"prefill": max(seconds["prefill"], sampling.prefill_seconds), "decode": sampling.decode_seconds}


def suggest_plan(
    config: Config, arch: Architecture, chip: Chip, device_count: int, workload: compute.Workload
) -> Plan | None:
    """Returns the fastest plan that fits, of those with FSDP over the devices that `mesh.tensor` leaves, or None."""
    config = replace(config, rollout=replace(config.rollout, tensor=0))
    meshes = (MeshConfig(tensor=size) for size in layout.list_tensor_sizes(arch, device_count))
    plans = (make_plan(replace(config, mesh=mesh), arch, chip, device_count, workload) for mesh in meshes)
    # A larger `mesh.tensor` only adds communication, so the first that fits is the fastest.
    return next((plan for plan in plans if plan.fits), None)


def choose_sampling_tensor(
    config: Config, model: Transformer, chip: Chip, free_bytes: int, workload: compute.Workload
) -> int:
    """Returns the `rollout.tensor` with the lowest predicted sampling time, of those that leave room for a KV cache."""
    min_size = get_min_tensor_size(model, free_bytes)
    max_size = max(min_size, _GPUS_PER_HOST) if chip.platform == "gpu" else model.mesh.size
    sizes = [s for s in layout.list_tensor_sizes(model.architecture, model.mesh.size) if min_size <= s <= max_size]

    def predict_seconds(size: int) -> float:
        estimate = _Replica(config, model, chip, free_bytes, workload, size).simulate_step()
        return estimate.prefill_seconds + estimate.decode_seconds

    return min(sizes, key=predict_seconds) if len(sizes) > 1 else min_size


class _Replica:
    """One sampling replica on `tensor_size` devices, with its share of each batch."""

    def __init__(
        self,
        config: Config,
        model: Transformer,
        chip: Chip,
        free_bytes: int,
        workload: compute.Workload,
        tensor_size: int,
    ) -> None:
        max_prompt_tokens = config.task.max_context + compute.TEMPLATE_TOKENS
        params = SamplingParams(max_prompt_tokens, max(compute.get_max_response_length(config), 1), frozenset())
        budget = MemoryBudget(model, params, replace(config.rollout, tensor=tensor_size), free_bytes)
        replica_count, schedule = model.mesh.size // tensor_size, StalenessSchedule.from_config(config)
        self.capacity = budget.get_capacity(
            math.ceil(schedule.max_group_count / replica_count), config.rollout.group_size
        )
        self._group_count = config.train.positions_per_step / replica_count
        schedule = schedule if replica_count > 1 else replace(schedule, min_decode_steps=0)
        replica = model.clone(mesh=make_abstract_mesh(1, 1, tensor_size))
        self._simulate = functools.partial(simulate_sampling, replica, chip, self.capacity, workload, schedule)

    def simulate_step(self, extra_batch_count: float = 0) -> SamplingEstimate:
        """Dynamic sampling takes its `extra_batch_count` in a second round."""
        return self._simulate(tuple(math.ceil(count * self._group_count) for count in (1, extra_batch_count) if count))
