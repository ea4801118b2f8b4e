"""`Task` is what a user writes. `BaseTask` is all that the trainer and the evaluation call."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from rpt_jax.batch import (
    Grade,
    Problem,
    ProblemOrigin,
    Prompt,
    Rollout,
    RolloutGroup,
    SamplingParams,
    Stream,
    Tokens,
    TokensLike,
    count_leading,
)
from rpt_jax.config.options import TrainConfig
from rpt_jax.tokenizer.tokenizer import Tokenizer

# (contexts, true IDs) -> the argmax answer after each context, and the log-probability of the true IDs.
PredictFn = Callable[[Sequence[Tokens], Sequence[Tokens]], tuple[np.ndarray, np.ndarray]]


class LogprobFn(Protocol):
    def __call__(
        self,
        contexts: Sequence[TokensLike],
        continuations: Sequence[TokensLike],
        temperature: float | Sequence[float] = 1.0,
    ) -> np.ndarray:
        """Returns the policy's log-probability of each whole continuation after its context."""


class Task(Protocol):
    """The argument of `rpt_jax.train(..., task=...)`. Every host calls each method with the same arguments."""

    def sample_problems(self, step: int, count: int, rng: np.random.Generator) -> list[Problem]:
        """Returns `count` training problems. They must depend only on the arguments, so that a run can resume."""

    def get_eval_problems(self) -> list[Problem]:
        """Returns the held-out problems."""

    def compute_rewards(self, group: RolloutGroup, compute_logprobs: LogprobFn) -> ArrayLike | Mapping[str, ArrayLike]:
        """Returns a reward per rollout, or a dictionary of such arrays that holds `reward`."""


class BaseTask(abc.ABC):
    """The defaults suit a task whose rollouts are plain responses to a prompt."""

    tokenizer: Tokenizer
    sampling_params: SamplingParams
    source_names: Sequence[str] = ()
    # Under `eval.path`, it identifies the problems from which those that the model trains on were then removed.
    eval_set_id = ""
    samples_answer = True  # False if a rollout ends where its answer would be read.
    rewards_need_model = False  # Whether `compute_rewards` calls `compute_logprobs`.
    has_direct_mode = False  # Whether `get_baseline_inputs` has the mode `direct`.
    zero_variance_remedies = (
        "raise rollout.max_tokens or rollout.group_size, or use problems that the model solves only sometimes"
    )

    @abc.abstractmethod
    def sample_problems(self, step: int, retry_index: int = 0, state: Any = None) -> list[Problem]:
        """Returns the problems of `step`. Dynamic sampling asks for further batches, with `retry_index` from 1."""

    @abc.abstractmethod
    def get_eval_problems(self) -> list[Problem]: ...

    @abc.abstractmethod
    def get_eval_identity(self) -> Any:
        """Returns JSON data that differs between tasks whose evaluations cannot be paired."""

    @abc.abstractmethod
    def describe_problem(self, problem: Problem, prediction: bytes | None) -> dict[str, Any]:
        """Returns `context` and `truth` as text, and `target_ids`, for a rollout's log record."""

    def restore_problems(self, origins: Sequence[ProblemOrigin]) -> list[Problem]:
        """Returns problems that `sample_problems` returned earlier. A task with a state must override it."""
        sample_problems = functools.cache(self.sample_problems)
        return [sample_problems(origin.step, origin.retry_index)[origin.problem_index] for origin in origins]

    def grade_rollout(self, problem: Problem, rollout: Rollout) -> Grade:
        """Runs on the host that sampled `rollout`, while other rollouts are being decoded."""
        return Grade()

    def compute_rewards(
        self, groups: list[RolloutGroup], compute_logprobs: LogprobFn, compute_average_logprobs: LogprobFn
    ) -> list[RolloutGroup]:
        """Completes the grades that need the model or the whole group. It runs on every host.

        `compute_average_logprobs` uses the moving average of the parameters, if the run keeps one.
        """
        return groups

    def initialize_state(self) -> dict[str, np.ndarray] | None:
        """Returns what the task learns from step to step. Checkpoints store it, and `sample_problems` gets it."""
        return None

    def update_state(self, state: Any, groups: Sequence[RolloutGroup]) -> Any:
        """Returns `state` after a step that sampled `groups`. It does not modify `state`."""
        return state

    def for_evaluation(self) -> Self:
        """Returns the task with no reward but its verifier's."""
        return self

    def describe_eval_problems(self) -> dict[str, list[Any]]:
        """Returns the columns of an evaluation's `outcomes` that identify its problems."""
        problems = self.get_eval_problems()
        return {"document": [p.document for p in problems], "position": [p.position for p in problems]}

    def describe_eval_problem(self, problem: Problem) -> dict[str, Any]:
        """Returns the texts of `problem` for an evaluation's records."""
        description = self.describe_problem(problem, None)
        return {"context": description["context"], "truth": description["truth"]}

    def get_heldout_documents(self) -> list[list[Tokens]]:
        """Returns each source's evaluated documents, if the task has a corpus."""
        return []

    def get_baseline_inputs(self, problem: Problem) -> dict[str, Tokens]:
        """Returns, for each mode without a thought, the sequence after which `grade_answers` reads the answer."""
        return {}

    def get_answer_input_ids(self, rollout: Rollout) -> Tokens | None:
        """Returns the sequence after which the rollout's answer is read, if the answer has a position of its own."""
        return None

    def grade_answers(
        self, problems: Sequence[Problem], input_ids: Sequence[Tokens], predict: PredictFn
    ) -> list[Grade]:
        """Grades the argmax answer after each of `input_ids`. A grade has the component `log_likelihood`."""
        raise NotImplementedError

    def get_prediction_length(self, sampling_params: SamplingParams) -> int:
        """Returns how many tokens the answers of `grade_answers` need, to compare with rollouts of these params."""
        return 1

    def get_thought_ids(self, rollout: Rollout) -> Tokens:
        ids = rollout.sequences[0].response_ids
        return ids[: count_leading(~self.tokenizer.is_think_end(ids))]

    def get_context_span(self, prompt: Prompt) -> tuple[int, int]:
        """Returns the range of `prompt.ids` that `train.next_token_weight` trains on."""
        return 0, len(prompt.ids)


def get_batch_key(config: TrainConfig, step: int, retry_index: int) -> tuple[Stream, int]:
    """Returns the stream of a training batch, and its index in that stream from 1."""
    return (Stream.RETRY, (step - 1) * config.dynamic_retries + retry_index) if retry_index else (Stream.TRAIN, step)
