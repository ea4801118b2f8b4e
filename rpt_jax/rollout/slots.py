"""The running responses of one replica, as arrays with a row each, so that a chunk costs no Python per response."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from numpy.lib.stride_tricks import sliding_window_view

from rpt_jax.rollout.cache import SCRATCH_PAGE, AttentionMetadata, PageTable
from rpt_jax.rollout.capacity import Capacity
from rpt_jax.rollout.decode import NOT_SAMPLED, DecodeInputs
from rpt_jax.rollout.response import Response

Rows = Int[np.ndarray, "response"]


class PageRows:
    """The KV pages of each row, and how many tokens they hold."""

    def __init__(self, row_count: int, max_pages: int) -> None:
        self.pages = np.full((row_count, max_pages), SCRATCH_PAGE, np.int32)
        self.page_counts, self.lengths = np.zeros((2, row_count), np.int32)

    def append_pages(self, rows: Rows, counts: np.ndarray, pages: list[int]) -> None:
        """Gives `counts[i]` of `pages` to `rows[i]`."""
        columns = np.repeat(self.page_counts[rows] + counts - counts.cumsum(), counts) + np.arange(len(pages))
        self.pages[np.repeat(rows, counts), columns] = pages
        self.page_counts[rows] += counts

    def assign_pages(self, row: int, pages: list[int], length: int) -> None:
        self.pages[row, : len(pages)] = pages
        self.page_counts[row], self.lengths[row] = len(pages), length

    def release_pages(self, row: int) -> list[int]:
        pages = self.pages[row, : self.page_counts[row]].tolist()
        self.pages[row] = SCRATCH_PAGE
        self.page_counts[row] = self.lengths[row] = 0
        return pages

    def build_table(self, rows: Rows, row_count: int) -> PageTable:
        return PageTable(_pad_rows(self.pages[rows], row_count), _pad_rows(self.lengths[rows], row_count))


class SlotTable:
    """A row buffers the tokens that a response samples, until `store_response` hands them to it."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.prompts = PageRows(capacity.prompts, capacity.prompt_pages)
        self.responses = PageRows(capacity.slots, capacity.response_pages)

        shape = capacity.slots, capacity.response_pages * capacity.page_size + capacity.chunk + 1
        self._input_ids = np.zeros(shape, np.int32)
        self._id_windows = sliding_window_view(self._input_ids, capacity.chunk, axis=1, writeable=True)
        self._token_values: list[np.ndarray] = []  # Aligned with the IDs: one for each further array of a chunk.
        self._lengths, self._loaded_lengths, self._remaining_counts = np.zeros((3, capacity.slots), np.int32)
        self._prompt_rows, self._rollout_indices = np.zeros((2, capacity.slots), np.int32)
        self._key_paths = np.zeros((capacity.slots, 4), np.int32)
        self._can_stop = np.zeros(capacity.slots, bool)

    def set_identity(self, row: int, prompt_row: int, rollout_index: int, key_path: tuple[int, ...]) -> None:
        self._prompt_rows[row], self._rollout_indices[row], self._key_paths[row] = prompt_row, rollout_index, key_path

    def load_response(self, row: int, response: Response) -> None:
        input_ids = response.input_ids
        self._input_ids[row, : len(input_ids)] = input_ids
        self._lengths[row] = self._loaded_lengths[row] = len(input_ids)
        self._remaining_counts[row], self._can_stop[row] = response.remaining_count, response.is_thinking

    def store_response(self, row: int, response: Response) -> None:
        span = row, slice(self._loaded_lengths[row], self._lengths[row])
        if self._lengths[row] > self._loaded_lengths[row]:
            response.extend(self._input_ids[span], *(values[span] for values in self._token_values))

    def count_steps(self, rows: Rows) -> np.ndarray:
        """Returns the decode steps that each of `rows` takes in the next chunk, unless it samples a stop token."""
        pending_counts = self._lengths[rows] - self.responses.lengths[rows]
        return np.minimum(pending_counts + self._remaining_counts[rows] - 1, self._capacity.chunk)

    def build_inputs(self, rows: Rows, slot_count: int) -> DecodeInputs:
        """Returns the chunk in which slot `i` runs `rows[i]`."""
        cached_counts = self.responses.lengths[rows]
        columns = (
            self._id_windows[rows, cached_counts],
            self._lengths[rows] - cached_counts,
            self.count_steps(rows),
            self._can_stop[rows],
            self._key_paths[rows],
            self.prompts.lengths[self._prompt_rows[rows]] + cached_counts,
        )
        padded_columns = [_pad_rows(column, slot_count) for column in columns]
        return DecodeInputs._make([*padded_columns, self._build_metadata(rows, slot_count)])

    def _build_metadata(self, rows: Rows, slot_count: int) -> AttentionMetadata:
        prompt_rows, inverse = np.unique(self._prompt_rows[rows], return_inverse=True)
        order = np.argsort(-self.prompts.lengths[prompt_rows], kind="stable")
        slot_to_prompt = np.stack([order.argsort()[inverse], self._rollout_indices[rows]], axis=-1, dtype=np.int32)
        prompt_count = min(slot_count, self._capacity.prompts)
        prompt_to_slots = np.zeros((prompt_count, self._capacity.group_size), np.int32)
        prompt_to_slots[*slot_to_prompt.T] = np.arange(len(rows))
        return AttentionMetadata(
            self.prompts.build_table(prompt_rows[order], prompt_count),
            self.responses.build_table(rows, slot_count),
            prompt_to_slots,
            _pad_rows(slot_to_prompt, slot_count),
        )

    def record_chunk(
        self, rows: Rows, sampled_ids: np.ndarray, token_values: Sequence[np.ndarray], end_ids: np.ndarray
    ) -> Rows:
        """Takes the result of `build_inputs(rows)`, and returns the rows whose thought or answer ended in it."""
        sampled_ids = sampled_ids[: len(rows)]
        self._token_values = self._token_values or [np.zeros(self._input_ids.shape, v.dtype) for v in token_values]
        is_sampled, cached_counts = sampled_ids != NOT_SAMPLED, self.responses.lengths[rows]
        window = rows, cached_counts + 1  # A step's sample is the next step's input.
        self._id_windows[window] = np.where(is_sampled, sampled_ids, self._id_windows[window])
        for buffer, values in zip(self._token_values, token_values, strict=True):
            sliding_window_view(buffer, self._capacity.chunk, axis=1, writeable=True)[window] = values[: len(rows)]

        counts = np.count_nonzero(is_sampled, axis=-1)
        lengths = self._lengths[rows] + counts
        self.responses.lengths[rows] = np.where(counts, lengths - 1, cached_counts + self.count_steps(rows))
        self._lengths[rows] = lengths
        self._remaining_counts[rows] -= counts
        has_stopped = self._can_stop[rows] & (self._input_ids[rows, lengths - 1, None] == end_ids).any(-1)
        return rows[(counts > 0) & (has_stopped | (self._remaining_counts[rows] == 0))]


def _pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((row_count - len(array), *array.shape[1:]), array.dtype)])
