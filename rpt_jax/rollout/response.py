"""A response in progress: its tokens so far, how many to sample next, and when it is complete."""

from dataclasses import replace

import numpy as np

from rpt_jax.batch import Prompt, Rollout, SamplingParams, Tokens, TokenSequence, TokensLike


class Response:
    """Samples a thought. Then, if the prompt has an answer prefix or a box is forced, feeds that and samples an answer.

    The prompt's last token is not prefilled. Each response feeds it, so its first token is sampled like any other.
    """

    def __init__(
        self, prompt: Prompt, sampling_params: SamplingParams, rollout_index: int, partial: Rollout | None = None
    ) -> None:
        """`partial` is an earlier result of `to_rollout`, to continue from."""
        self._prompt = prompt
        self._sampling_params = sampling_params
        self._sequence = TokenSequence.build(prompt.ids, [])
        self._is_truncated = False

        self.is_thinking = True
        limits = prompt.max_new_tokens
        self.remaining_count = limits[rollout_index] if limits else sampling_params.max_thought_tokens  # To sample.
        if not self.remaining_count:
            self._end_thought()
        if partial:
            self._replay_sequence(partial.sequences[0])

    @property
    def is_complete(self) -> bool:
        return not self.remaining_count

    @property
    def input_ids(self) -> Tokens:
        """All that the model has read after the prompt's prefill, or reads next."""
        return self._sequence.get_context_ids()[len(self._prompt.ids) - 1 :]

    def extend(self, sampled_ids: Tokens, logprobs: np.ndarray, route_hashes: np.ndarray | None = None) -> None:
        """Appends sampled tokens, which must all belong to the thought or all to the answer."""
        if not len(sampled_ids):
            return
        self._append_tokens(sampled_ids, logprobs)
        if route_hashes is not None:
            self._sequence = replace(self._sequence, route_hashes=np.append(self._sequence.route_hashes, route_hashes))
        self.remaining_count -= len(sampled_ids)
        if self.is_thinking and (sampled_ids[-1] in self._sampling_params.thought_end_ids or not self.remaining_count):
            self._end_thought()
        elif not self.remaining_count and self._sampling_params.box:
            self._append_tokens(self._sampling_params.box.closing_ids)

    def to_rollout(self) -> Rollout:
        return Rollout((self._sequence,), self._is_truncated)

    def _replay_sequence(self, sequence: TokenSequence) -> None:
        """The forced tokens follow from the sampled ones, and separate the thought from the answer."""
        is_thought = np.logical_and.accumulate(sequence.response_mask)
        for mask in (is_thought, sequence.response_mask & ~is_thought):
            self.extend(sequence.response_ids[mask], sequence.logprobs[mask])
        self._sequence = replace(self._sequence, stale_count=sequence.stale_count)

    def _append_tokens(self, ids: TokensLike, logprobs: np.ndarray | None = None) -> None:
        """Appends sampled tokens with their `logprobs`, or forced tokens without."""
        sequence, is_sampled = self._sequence, logprobs is not None
        new_logprobs = np.zeros(len(ids)) if logprobs is None else logprobs
        self._sequence = replace(
            sequence,
            response_ids=np.concatenate([sequence.response_ids, np.asarray(ids, np.int32)]),
            response_mask=np.concatenate([sequence.response_mask, np.full(len(ids), is_sampled)]),
            logprobs=np.concatenate([sequence.logprobs, new_logprobs], dtype=np.float32),
        )

    def _end_thought(self) -> None:
        params, ids = self._sampling_params, self._sequence.response_ids
        last_id = int(ids[-1]) if len(ids) else None
        self._is_truncated = last_id not in params.thought_end_ids
        self.is_thinking = False
        self.remaining_count = 0
        forces_answer = params.force_answer == "always" or (params.force_answer == "at_cap" and self._is_truncated)
        if forced_ids := list(self._prompt.answer_prefix):
            if params.think_end is not None and params.think_end != last_id:
                forced_ids.insert(0, params.think_end)
            self.remaining_count = params.answer_tokens
        elif forces_answer and params.box and (forced_ids := params.box.get_opening_ids(ids)):
            self.remaining_count = params.box.answer_tokens
        else:
            return
        if last_id in params.stop_ids and last_id != params.think_end:
            self._sequence = replace(self._sequence, dropped_stop_index=len(ids) - 1)
        self._append_tokens(forced_ids)
