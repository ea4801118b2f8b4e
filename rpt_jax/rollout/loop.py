"""Alternates prefill and decoding on a group of replicas, until enough requests are complete.

It computes nothing itself, so `plan` runs the same loop on a simulated `Executor`.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import ArrayLike

from rpt_jax.rollout.capacity import Capacity
from rpt_jax.rollout.decode import NOT_SAMPLED, DecodeInputs
from rpt_jax.rollout.scheduler import Prefill, Request, Scheduler
from rpt_jax.tracker import DecodeChunk, get_tracker, track_stage


class Executor(Protocol):
    replica_count: int
    capacity: Capacity
    end_ids: frozenset[int]  # The tokens that end a thought.

    def prefill(self, prefills: list[list[Prefill]]) -> None:
        """Takes a list per replica."""

    def decode(self, inputs: DecodeInputs) -> Sequence[ArrayLike]:
        """Returns the arrays of `decode_chunk`, which may still be running."""


class Quota(NamedTuple):
    """Decoding stops once `group_count` requests are complete, including all whose deadline is 0."""

    group_count: int
    min_decode_steps: int = 0  # Until then it continues with the other requests.


class _Selector:
    """Selects the requests that are due, and the first of the others to complete."""

    def __init__(self, requests: Sequence[Request], count: int) -> None:
        self._ranks = {request: rank for rank, request in enumerate(requests)}
        self._optional_count = count - sum(not request.deadline for request in requests)
        self.remaining_count = count

    def select_requests(self, completed: Iterable[Request]) -> list[Request]:
        selected = []
        for request in sorted(completed, key=self._ranks.__getitem__):
            self._optional_count -= bool(request.deadline)
            if not request.deadline or self._optional_count >= 0:
                selected.append(request)
        self.remaining_count -= len(selected)
        return selected


def complete_requests(executor: Executor, requests: Sequence[Request], quota: Quota) -> Iterator[Request]:
    """Yields the requests of `quota` as they complete. The others keep the tokens that they have sampled by then."""
    # Consecutive prompts in this order share the longest prefixes, which prefill computes once.
    order = sorted(requests, key=lambda request: (request.deadline, request.prompt.ids.tobytes()))
    queue = collections.deque(request for request in order if not request.is_complete)
    schedulers = [Scheduler(queue, executor.end_ids, executor.capacity) for _ in range(executor.replica_count)]
    selector = _Selector(requests, quota.group_count)
    selected = selector.select_requests(request for request in requests if request.is_complete)
    tracker, step_count = get_tracker(), 0
    while selector.remaining_count or step_count < quota.min_decode_steps:
        with track_stage("prefill"):
            while any([scheduler.admit_requests() for scheduler in schedulers]):  # noqa: C419 - Each gets a turn.
                pass
            executor.prefill([scheduler.fill_slots() for scheduler in schedulers])
        if not (running_count := max(scheduler.running_count for scheduler in schedulers)):
            break
        previous_seconds = tracker.seconds["decode"]
        with track_stage("decode"):
            slot_count = executor.capacity.get_slot_count(running_count)
            inputs = jax.tree.map(lambda *rows: np.stack(rows), *(s.build_inputs(slot_count) for s in schedulers))
            outputs = executor.decode(inputs)
            yield from selected  # The caller grades these while the devices decode.
            sampled_ids, *token_values = map(np.asarray, outputs)
            has_backlog = any(scheduler.has_backlog for scheduler in schedulers)
            rows = zip(schedulers, sampled_ids, *token_values, strict=True)
            selected = selector.select_requests([r for scheduler, *row in rows for r in scheduler.record_chunk(*row)])
        seconds = tracker.seconds["decode"] - previous_seconds
        tracker.chunks.append(_describe_chunk(inputs, sampled_ids, seconds, has_backlog))
        step_count += tracker.chunks[-1].passes
    for scheduler in schedulers:
        scheduler.evict_all_jobs()
    yield from selected


def _describe_chunk(inputs: Any, sampled_ids: np.ndarray, seconds: float, has_backlog: bool) -> DecodeChunk:
    """`inputs` are its `DecodeInputs`, as NumPy arrays."""
    is_sampled = sampled_ids != NOT_SAMPLED
    sampled_counts = np.count_nonzero(is_sampled, axis=-1)
    steps = np.where(sampled_counts, inputs.forced_counts - 1 + sampled_counts, inputs.max_steps)
    prompts, responses, _, slot_to_prompt = inputs.metadata
    new_keys = np.sum(steps * (steps + 1) // 2)
    steps_by_prompt = np.zeros(prompts.lengths.shape, steps.dtype)
    np.maximum.at(steps_by_prompt, (np.arange(len(steps))[:, None], slot_to_prompt[..., 0]), steps)
    return DecodeChunk(
        seconds=seconds,
        slots=steps.size,
        passes=int(steps.max()),
        head_passes=int(is_sampled.any((0, 1)).sum()),
        tokens=int(steps.sum()),
        keys_seen=int(np.sum(steps * inputs.positions) + new_keys),
        keys_read=int(np.sum(steps * responses.lengths) + new_keys + np.sum(steps_by_prompt * prompts.lengths)),
        has_backlog=has_backlog,
    )
