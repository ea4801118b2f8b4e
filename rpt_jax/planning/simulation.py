"""Predicts the time of sampling: the real scheduler runs one replica, and a cost model stands in for its devices."""

import functools
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rpt_jax.batch import Prompt, RequestKey, SamplingParams
from rpt_jax.model import flops
from rpt_jax.model.transformer import Transformer
from rpt_jax.planning.catalogue import Chip
from rpt_jax.planning.compute import MATMUL_EFFICIENCY, ROOFLINE_EFFICIENCY, Workload, estimate_all_reduce_seconds
from rpt_jax.planning.roofline import estimate_kv_bytes, estimate_param_bytes
from rpt_jax.rollout.capacity import Capacity
from rpt_jax.rollout.decode import NOT_SAMPLED, DecodeInputs
from rpt_jax.rollout.loop import Quota, complete_requests
from rpt_jax.rollout.response import Response
from rpt_jax.rollout.scheduler import Prefill, Request
from rpt_jax.rollout.staleness import StalenessSchedule
from rpt_jax.tracker import ComputeTracker, DecodeChunk

_CHUNKS_PER_LONGEST_RESPONSE = 128  # Longer chunks keep the simulation of long responses quick.


class StubExecutor:
    """Samples token 0 until each response reaches its `max_new_tokens`, and records what it was asked to prefill."""

    replica_count = 1
    end_ids = frozenset[int]()

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.prefill_token_count = self.prefill_key_count = 0

    def prefill(self, prefills: list[list[Prefill]]) -> None:
        for ids, start, _ in prefills[0]:
            self.prefill_token_count += len(ids) - start
            self.prefill_key_count += (len(ids) ** 2 - start**2) // 2

    def decode(self, inputs: DecodeInputs) -> Sequence[np.ndarray]:
        steps = np.arange(self.capacity.chunk)
        forced_counts, max_steps = (np.asarray(array)[..., None] for array in (inputs.forced_counts, inputs.max_steps))
        is_sampled = (steps + 1 >= forced_counts) & (steps < max_steps)
        return np.where(is_sampled, np.int32(0), np.int32(NOT_SAMPLED)), np.zeros(is_sampled.shape, np.float32)


class SamplingEstimate(NamedTuple):
    """Means over the simulated steps."""

    prefill_seconds: float
    decode_seconds: float
    decode_step_count: float


@functools.cache
def simulate_sampling(
    replica: Transformer,
    chip: Chip,
    capacity: Capacity,
    workload: Workload,
    schedule: StalenessSchedule,
    group_counts: tuple[int, ...],
) -> SamplingEstimate:
    """`group_counts` are the groups to complete in each round of a step. Dynamic sampling has several rounds."""
    chunk = max(capacity.chunk, workload.longest_response_tokens // _CHUNKS_PER_LONGEST_RESPONSE)
    executor, rng = StubExecutor(replace(capacity, chunk=chunk)), np.random.default_rng(0)
    warm_up_step_count, step_count = 2 * schedule.max_steps, 1 + 3 * schedule.max_steps
    pool: list[Request] = []
    chunks: list[DecodeChunk] = []
    for step in range(1, warm_up_step_count + step_count + 1):
        if step == warm_up_step_count + 1:
            executor, chunks = StubExecutor(executor.capacity), []
        for round_index, group_count in enumerate(group_counts):
            due_steps = map(schedule.get_due_step, schedule.list_entering_batches(step))
            for deadline in [schedule.max_steps] if round_index else [due_step - step for due_step in due_steps]:
                pool += _sample_requests(workload, group_count, capacity.group_size, deadline, rng)
            quota = Quota(max(group_count, sum(not request.deadline for request in pool)), schedule.min_decode_steps)
            with ComputeTracker() as tracker:
                completed = set(complete_requests(executor, pool, quota))
            chunks += tracker.chunks
            pool = [request for request in pool if request not in completed]
        pool = [replace(request, deadline=request.deadline - 1) for request in pool]

    token_count, arch = executor.prefill_token_count, replica.architecture
    prefill_flops = flops.compute_forward_flops(arch, token_count, executor.prefill_key_count, 0)
    prefill_seconds = prefill_flops / (MATMUL_EFFICIENCY * replica.mesh.size * chip.tflops * 1e12)
    return SamplingEstimate(
        (prefill_seconds + estimate_all_reduce_seconds(replica, chip, token_count, 0)) / step_count,
        sum(_estimate_chunk_seconds(replica, chip, chunk) for chunk in chunks) / step_count,
        sum(chunk.passes for chunk in chunks) / step_count,
    )


def _sample_requests(
    workload: Workload, group_count: int, group_size: int, deadline: int, rng: np.random.Generator
) -> list[Request]:
    """The lengths are evenly spaced quantiles. The busiest replica has the batch's longest response, so this does."""
    count, sigma = group_count * group_size, workload.response_sigma
    normal_quantiles = np.array([statistics.NormalDist().inv_cdf((index + 0.5) / count) for index in range(count)])
    lengths = np.ceil(workload.response_tokens * np.exp(sigma * normal_quantiles - sigma**2 / 2))
    lengths = np.append(np.minimum(lengths[:-1], workload.longest_response_tokens), workload.longest_response_tokens)
    params = SamplingParams(workload.prompt_tokens, workload.longest_response_tokens, frozenset())
    requests = []
    for limits in rng.permutation(lengths.astype(int)).reshape(group_count, group_size).tolist():
        prompt = Prompt(rng.integers(2**16, size=workload.prompt_tokens, dtype=np.int32), max_new_tokens=tuple(limits))
        responses = [Response(prompt, params, index) for index in range(group_size)]
        requests.append(Request(RequestKey(0, 0, 0), prompt, responses, deadline))
    return requests


def _estimate_chunk_seconds(replica: Transformer, chip: Chip, chunk: DecodeChunk) -> float:
    """A decode step reads the replica's matrices and its live KV once. Idle slots cost FLOPs, but no KV reads."""
    arch, device_count, token_count = replica.architecture, replica.mesh.size, chunk.slots * chunk.passes
    bytes_per_second = device_count * chip.bandwidth_gb_per_second * 1e9
    matmul_seconds = max(
        chunk.passes * estimate_param_bytes(replica, chunk.tokens / chunk.passes) / bytes_per_second,
        flops.compute_forward_flops(arch, token_count, 0, token_count) / (device_count * chip.tflops * 1e12),
    )
    attention_seconds = estimate_kv_bytes(replica, chunk) / bytes_per_second
    communication_seconds = estimate_all_reduce_seconds(replica, chip, token_count, chunk.passes)
    return (matmul_seconds + attention_seconds) / ROOFLINE_EFFICIENCY + communication_seconds
