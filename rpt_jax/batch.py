"""The records that pass between the task, the rollout engine and the update."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

Tokens = Int[np.ndarray, "token"]
TokensLike = Tokens | Sequence[int]
NO_DOCUMENT = -1
NO_ROUTES = np.zeros(0, np.uint32)


def count_leading(mask: Bool[np.ndarray, "token"]) -> int:
    """Returns the index of the first False in `mask`, or its length."""
    return index if len(mask) and not mask[index := int(mask.argmin())] else len(mask)


class Stream(enum.IntEnum):
    """Each use of randomness has its own stream, so that a sample depends only on (seed, stream, identity)."""

    TRAIN = 0
    FORMAT = 1
    EVAL = 2
    BOOTSTRAP = 3
    RETRY = 4
    POSITION = 5
    SURPLUS = 6
    PRIORITY = 7


class RequestKey(NamedTuple):
    """With the seed, a rollout's index and a token's position, this determines the token's PRNG key."""

    stream: int
    step: int
    group_index: int
    first_rollout_id: int = 0


@dataclass(frozen=True, eq=False)
class Prompt:
    """The model samples a thought after `ids`. If there is an `answer_prefix`, it then reads that and answers."""

    ids: Tokens
    answer_prefix: tuple[int, ...] = ()
    max_new_tokens: tuple[int, ...] = ()  # If given, a lower limit than `max_thought_tokens` for each rollout.


@dataclass(frozen=True, eq=False)
class Problem:
    """A prompt, and what its task needs to reward the responses."""

    prompt: Prompt
    target: Any = None  # Only the task reads it.
    document: int = NO_DOCUMENT  # Confidence intervals treat the problems of one document as correlated.
    position: int = 0  # Of the token to predict, in its document.
    context_start: int = 0  # The prompt holds nothing of the document before this token.
    source: int = 0  # The index of its entry in `data.path`.


class ProblemOrigin(NamedTuple):
    """What a checkpoint stores of a problem: the batch that it was sampled in, its index there, and its location."""

    step: int
    retry_index: int
    problem_index: int
    document: int
    position: int


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """A prompt and the response that follows it. A response holds sampled tokens and forced ones."""

    prompt_ids: Tokens
    response_ids: Tokens
    response_mask: Bool[np.ndarray, "token"]  # False for a forced token, which has no loss.
    logprobs: Float[np.ndarray, "token"]  # The sampler's, and 0 for a forced token.
    dropped_stop_index: int | None = None  # Of a stop token that ended the thought. Later tokens do not attend to it.
    stale_count: int = 0  # How many of the first sampled tokens are from the parameters of an earlier step.
    # With experts, the sampler's routes for the last sampled tokens: those since the sequence was last carried over.
    route_hashes: UInt32[np.ndarray, "token"] = field(default_factory=lambda: NO_ROUTES)

    @classmethod
    def build(
        cls,
        prompt_ids: TokensLike,
        response_ids: TokensLike,
        response_mask: Sequence[int] | None = None,
        logprobs: Sequence[float] | None = None,
        dropped_stop_index: int | None = None,
    ) -> Self:
        """Converts lists to arrays. By default every token counts as sampled, with log-probability 0."""
        length = len(response_ids)
        return cls(
            np.asarray(prompt_ids, np.int32),
            np.asarray(response_ids, np.int32),
            np.ones(length, bool) if response_mask is None else np.asarray(response_mask, bool),
            np.zeros(length, np.float32) if logprobs is None else np.asarray(logprobs, np.float32),
            dropped_stop_index,
        )

    @property
    def sampled_ids(self) -> Tokens:
        return self.response_ids[self.response_mask]

    def get_context_ids(self) -> Tokens:
        """Returns what a further token would attend to: the prompt and the response, less a dropped stop token."""
        if (index := self.dropped_stop_index) is None:
            return np.concatenate([self.prompt_ids, self.response_ids])
        return np.concatenate([self.prompt_ids, self.response_ids[:index], self.response_ids[index + 1 :]])

    def get_logit_positions(self) -> Tokens:
        """Returns the index in `get_context_ids()` of the token whose logits gave each of `sampled_ids`."""
        indices = np.flatnonzero(self.response_mask)
        if self.dropped_stop_index is not None:
            indices -= indices > self.dropped_stop_index
        return len(self.prompt_ids) - 1 + indices

    def get_input_ids(self) -> Tokens:
        """Returns the part of `get_context_ids()` that the model reads to sample this response."""
        context_ids, mask = self.get_context_ids(), self.response_mask
        if not mask.any():
            return context_ids[:0]
        last_index = len(mask) - 1 - int(mask[::-1].argmax())
        follows_dropped_stop = self.dropped_stop_index is not None and self.dropped_stop_index < last_index
        return context_ids[: len(self.prompt_ids) + last_index - follows_dropped_stop]


@dataclass(frozen=True, eq=False)
class Rollout:
    """One attempt at a problem. The first sequence holds the thought, and the last holds the answer."""

    sequences: tuple[TokenSequence, ...]
    truncated: bool = False  # Whether the thought reached its maximum length.

    @property
    def response_ids(self) -> Tokens:
        return np.concatenate([sequence.response_ids for sequence in self.sequences])

    @property
    def sampled_token_count(self) -> int:
        return sum(int(np.count_nonzero(sequence.response_mask)) for sequence in self.sequences)

    @property
    def logprob(self) -> float:
        """The sampler's log-probability of the whole rollout."""
        return sum(float(sequence.logprobs.sum(dtype=np.float64)) for sequence in self.sequences)


@dataclass(frozen=True, eq=False)
class PendingGroup:
    """A problem to sample a group of rollouts for."""

    key: RequestKey
    problem: Problem
    rollouts: Sequence[Rollout] = ()  # What earlier calls have sampled, to continue from.
    deadline: int = 0  # How many further training steps it may take.


@dataclass(frozen=True)
class Grade:
    """A task's judgement of one rollout."""

    prediction: bytes | None = None
    reward: float = 0.0
    # The verifier's 0 or 1, whatever the reward. If no answer was sampled, the probability of a correct one.
    accuracy: float = 0.0
    components: Mapping[str, float] = field(default_factory=dict)  # Each is logged as `reward_<key>`.


@dataclass(frozen=True, eq=False)
class AnswerTerm:
    """Adds `weight * log p(target_ids | input_ids)` to the objective, on the scale of one rollout's advantage."""

    input_ids: Tokens
    target_ids: Tokens
    weight: float
    temperature: float = 1.0


@dataclass(frozen=True, eq=False)
class RolloutGroup:
    """A problem, its rollouts, and a grade for each."""

    problem: Problem
    rollouts: list[Rollout]
    grades: list[Grade]
    answer_terms: Sequence[AnswerTerm] = ()  # Of a reward that depends on the parameters.

    @property
    def rewards(self) -> list[float]:
        return [grade.reward for grade in self.grades]

    @property
    def sampled_token_count(self) -> int:
        return sum(rollout.sampled_token_count for rollout in self.rollouts)

    @property
    def has_reward_variance(self) -> bool:
        return max(self.rewards) > min(self.rewards)


@dataclass(frozen=True)
class ForcedBox:
    """How to force an answer out of a response whose prompt has no answer prefix."""

    get_opening_ids: Callable[[Tokens], list[int]]  # From the response's IDs. Empty if they hold a prediction.
    answer_tokens: int
    closing_ids: list[int]
    max_tokens: int  # Of the opening, the answer and the closing together.


@dataclass(frozen=True)
class SamplingParams:
    """How the responses of a task end, and the maximum length of their parts."""

    max_prompt_tokens: int
    max_thought_tokens: int
    stop_ids: frozenset[int]
    think_end: int | None = None  # Ends the thought too, and precedes the answer prefix whether sampled or not.
    max_answer_prefix_tokens: int = 0
    answer_tokens: int = 0
    box: ForcedBox | None = None
    force_answer: str = "never"  # When `box` is used.
    # If set, the answer is read in a second sequence, whose prompt this builds from the first.
    build_answer_prompt: Callable[[TokenSequence], Tokens] | None = None

    @functools.cached_property
    def thought_end_ids(self) -> frozenset[int]:
        return self.stop_ids if self.think_end is None else self.stop_ids | {self.think_end}

    @property
    def max_response_tokens(self) -> int:
        box_tokens = self.box.max_tokens if self.box and self.force_answer != "never" else 0
        answer_tokens = (self.think_end is not None) + self.max_answer_prefix_tokens + self.answer_tokens
        return self.max_thought_tokens + answer_tokens + box_tokens
