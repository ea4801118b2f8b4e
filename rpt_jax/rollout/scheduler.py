"""Continuous batching for one replica: which response has which pages, and which run in the next chunk."""

import collections
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rpt_jax.batch import Prompt, RequestKey, Rollout, Tokens
from rpt_jax.forest import get_common_prefix_length
from rpt_jax.rollout.cache import SCRATCH_PAGE
from rpt_jax.rollout.capacity import Capacity
from rpt_jax.rollout.decode import DecodeInputs
from rpt_jax.rollout.response import Response
from rpt_jax.rollout.slots import SlotTable


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt and its group of responses, which the scheduler extends."""

    key: RequestKey
    prompt: Prompt
    responses: list[Response]
    deadline: int = 0  # How many further training steps it may take.

    @property
    def prefill_ids(self) -> Tokens:
        return self.prompt.ids[:-1]

    @property
    def is_complete(self) -> bool:
        return all(response.is_complete for response in self.responses)

    @property
    def rollouts(self) -> list[Rollout]:
        return [response.to_rollout() for response in self.responses]


class Prefill(NamedTuple):
    """A forward pass over `ids`, which stores the KV of `ids[start:]` in `pages`."""

    ids: Tokens
    start: int
    pages: list[int]


class _Job(NamedTuple):
    request: Request
    prompt_row: int
    rollout_index: int

    @property
    def response(self) -> Response:
        return self.request.responses[self.rollout_index]


class Scheduler:
    """Takes requests from `queue`, which the schedulers of all replicas share, as slots and pages become free."""

    def __init__(self, queue: collections.deque[Request], end_ids: frozenset[int], capacity: Capacity) -> None:
        """`end_ids` are the tokens that end a thought."""
        self._queue = queue
        self._end_ids = np.array(sorted(end_ids), np.int32)
        self._capacity = capacity
        self._table = SlotTable(capacity)
        self._free_pages = [page for page in reversed(range(capacity.pages)) if page != SCRATCH_PAGE]
        self._free_rows, self._free_prompt_rows = list(range(capacity.slots)), list(range(capacity.prompts))
        self._waiting: collections.deque[_Job] = collections.deque()
        self._running: dict[int, _Job] = {}  # By row of the table, oldest first.
        self._slot_rows = np.zeros(0, int)  # Those of the last `build_inputs`.
        self._prefills: list[Prefill] = []

    @property
    def running_count(self) -> int:
        return len(self._running)

    @property
    def has_backlog(self) -> bool:
        return bool(self._queue or self._waiting)

    def admit_requests(self) -> bool:
        """If a slot is free, admits the next request, and returns whether it did.

        The following requests are admitted too while they share most of their prompt, to be prefilled together.
        """
        can_admit, has_admitted = len(self._running) + len(self._waiting) < self._capacity.slots, False
        while can_admit and (request := self._admit_next_request()):
            ids, has_admitted = request.prefill_ids, True
            can_admit = bool(self._queue) and 2 * get_common_prefix_length(ids, self._queue[0].prefill_ids) > len(ids)
        return has_admitted

    def _admit_next_request(self) -> Request | None:
        capacity, prompts = self._capacity, self._table.prompts
        if not self._queue or not self._free_prompt_rows:
            return None
        page_count = capacity.count_pages(len(self._queue[0].prefill_ids))
        # Prompts are never evicted, so they must leave room for the oldest response to reach its maximum length.
        if prompts.page_counts.sum() + page_count + capacity.response_pages >= capacity.pages:
            return None
        job_count = len(self._running) + len(self._waiting)
        if job_count and len(self._free_pages) < page_count + job_count + capacity.group_size:
            return None
        request, row, pages = self._queue.popleft(), self._free_prompt_rows.pop(), self._take_pages(page_count)
        prompts.assign_pages(row, pages, len(request.prefill_ids))
        self._prefills.append(Prefill(request.prefill_ids, 0, pages))
        self._waiting += [_Job(request, row, i) for i, r in enumerate(request.responses) if not r.is_complete]
        return request

    def fill_slots(self) -> list[Prefill]:
        """Allocates the next chunk's pages and starts waiting responses. Returns what must be prefilled before it."""
        while not self._allocate_pages():
            self._evict_job(next(reversed(self._running)))
        while self._waiting and self._free_rows and self._start_job(self._waiting[0]):
            self._waiting.popleft()
        prefills, self._prefills = self._prefills, []
        return prefills

    def _allocate_pages(self) -> bool:
        """Returns whether every running response now has the pages for its next chunk."""
        rows, responses = np.fromiter(self._running, int), self._table.responses
        required_counts = self._capacity.count_pages(responses.lengths[rows] + self._table.count_steps(rows))
        missing_counts = np.maximum(required_counts - responses.page_counts[rows], 0)
        if (total_count := missing_counts.sum()) > len(self._free_pages):
            return False
        responses.append_pages(rows, missing_counts, self._take_pages(total_count))
        return True

    def _start_job(self, job: _Job) -> bool:
        """A response that was evicted or carried over is restored by prefill, unless one chunk can feed it."""
        capacity, request, input_ids = self._capacity, job.request, job.response.input_ids
        cached_count = len(input_ids) - 1 if len(input_ids) > capacity.chunk else 0
        max_length = len(input_ids) + job.response.remaining_count - 1
        page_count = capacity.count_pages(min(cached_count + capacity.chunk, max_length))
        # A restored response leaves a page for each running one, or it would be evicted again at once.
        if len(self._free_pages) < page_count + len(self._running) * bool(cached_count):
            return False
        row, pages = self._free_rows.pop(), self._take_pages(page_count)
        self._running[row] = job
        key_path = *request.key[:3], request.key.first_rollout_id + job.rollout_index
        self._table.set_identity(row, job.prompt_row, job.rollout_index, key_path)
        self._table.load_response(row, job.response)
        self._table.responses.assign_pages(row, pages, cached_count)
        if cached_count:
            ids = np.concatenate([request.prefill_ids, input_ids[:-1]])
            self._prefills.append(Prefill(ids, len(request.prefill_ids), pages[: capacity.count_pages(cached_count)]))
        return True

    def build_inputs(self, slot_count: int) -> DecodeInputs:
        """Returns the next chunk. Slots are sorted by length, so that attention can skip the pages of short ones."""
        rows = np.fromiter(self._running, int)
        self._slot_rows = rows[np.argsort(-self._table.responses.lengths[rows], kind="stable")]
        return self._table.build_inputs(self._slot_rows, slot_count)

    def record_chunk(self, sampled_ids: np.ndarray, *token_values: np.ndarray) -> list[Request]:
        """Takes the result of the last `build_inputs`, and returns the requests that it completed."""
        completed = []
        for row in self._table.record_chunk(self._slot_rows, sampled_ids, token_values, self._end_ids).tolist():
            job = self._running[row]
            self._table.store_response(row, job.response)
            if not job.response.is_complete:
                self._table.load_response(row, job.response)
                continue
            self._release_row(row)
            if job.request.is_complete:
                self._free_pages += self._table.prompts.release_pages(job.prompt_row)
                self._free_prompt_rows.append(job.prompt_row)
                completed.append(job.request)
        return completed

    def evict_all_jobs(self) -> None:
        for row in reversed(list(self._running)):
            self._evict_job(row)

    def _evict_job(self, row: int) -> None:
        """Frees a response's KV. It keeps its tokens."""
        job = self._running[row]
        self._table.store_response(row, job.response)
        self._release_row(row)
        self._waiting.appendleft(job)

    def _release_row(self, row: int) -> None:
        del self._running[row]
        self._free_rows.append(row)
        self._free_pages += self._table.responses.release_pages(row)

    def _take_pages(self, count: int) -> list[int]:
        return [self._free_pages.pop() for _ in range(count)]
