"""The RPT task: positions of a corpus become prompts, and the corpus itself grades the responses."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rpt_jax.batch import Grade, Problem, ProblemOrigin, Prompt, Rollout, RolloutGroup, SamplingParams, Tokens
from rpt_jax.config.options import INFORMATION_GAIN, LIKELIHOOD_REWARDS, Config
from rpt_jax.grading.verifier import prefix_reward
from rpt_jax.index.index import Index
from rpt_jax.task import likelihood_rewards, priorities
from rpt_jax.task.interface import BaseTask, LogprobFn, PredictFn
from rpt_jax.task.positions import Positions
from rpt_jax.task.protocols import PredictionProtocol
from rpt_jax.task.rewards import RewardHook
from rpt_jax.tokenizer.tokenizer import Tokenizer

_MIN_TARGET_TOKENS = 16
_LOGGED_CONTEXT_TOKENS, _LOGGED_TARGET_TOKENS = 32, 4
# The paper's variants. Each gives 1 if the prediction's first token is correct, and they differ if it is not.
_DENSE_REWARDS = ("dense", "conditional_dense")
_FIRST_TOKEN_REWARDS = ("first_token", *_DENSE_REWARDS)


@dataclass
class NextTokenTask(BaseTask):
    config: Config
    index: Index
    positions: Positions
    protocol: PredictionProtocol
    source_names: Sequence[str]
    reward_hook: RewardHook | None = None
    is_evaluation: bool = False
    eval_set_id: str = ""

    has_direct_mode = True
    zero_variance_remedies = (
        "teach the format (train.format_steps=30), use task.protocol=thought_prefix, raise rollout.max_tokens or "
        "rollout.group_size, or lower task.entropy_threshold"
    )

    def __post_init__(self) -> None:
        self.tokenizer = self.protocol.tokenizer
        self.sampling_params = self.protocol.sampling_params
        # Evaluation takes the argmax answer wherever the protocol gives it a position.
        self.samples_answer = (
            not self.protocol.has_answer_position if self.is_evaluation else self.config.task.samples_answer
        )
        self.rewards_need_model = not self.config.task.samples_answer or self.config.task.reward in _DENSE_REWARDS
        if not self.samples_answer:
            self.sampling_params = replace(self.sampling_params, answer_tokens=0)
        source_bounds = np.array(self.positions.source_bounds)
        self._priorities = priorities.Priorities(self.index, source_bounds, self.tokenizer.vocab_size)

    def sample_problems(self, step: int, retry_index: int = 0, state: Any = None) -> list[Problem]:
        weigh = functools.partial(self._priorities.compute_probabilities, state["priorities"]) if state else None
        return self.build_training_problems(self.positions.sample_offsets(step, retry_index, weigh))

    def restore_problems(self, origins: Sequence[ProblemOrigin]) -> list[Problem]:
        return self.build_training_problems(np.array([self.index.starts[o.document] + o.position for o in origins]))

    def initialize_state(self) -> dict[str, np.ndarray] | None:
        is_prioritized = self.config.task.selection == "prioritized"
        return {"priorities": self._priorities.initialize_table()} if is_prioritized else None

    def update_state(self, state: Any, groups: Sequence[RolloutGroup]) -> Any:
        if not state:
            return state
        offsets = np.array([self.index.starts[group.problem.document] + group.problem.position for group in groups])
        signals = np.array([priorities.compute_signal(group, self.sampling_params.answer_tokens) for group in groups])
        return {"priorities": self._priorities.update_table(state["priorities"], offsets, signals)}

    def build_training_problems(self, offsets: np.ndarray) -> list[Problem]:
        documents, positions = self.index.locate_offsets(offsets)
        return self._build_problems(documents, positions, self.positions.get_context_starts(positions))

    def get_eval_problems(self) -> list[Problem]:
        documents, positions = self.index.locate_offsets(self.positions.heldout)
        return self._build_problems(documents, positions, np.zeros_like(positions))

    def grade_rollout(self, problem: Problem, rollout: Rollout) -> Grade:
        if not self.samples_answer:
            return Grade()
        prediction = self.protocol.extract_prediction(rollout)
        continuation = self.get_continuation(problem, prediction)
        accuracy = prefix_reward(prediction, continuation)
        grade = Grade(prediction, accuracy, accuracy)
        if self.reward_hook:
            return self.reward_hook.apply_reward(
                grade,
                continuation,
                thought=lambda: self.tokenizer.decode(self.get_thought_ids(rollout)),
                context=lambda: self.tokenizer.decode(self.get_context_ids(problem)),
                source=lambda: self.source_names[problem.source],
            )
        if self.config.task.reward in _FIRST_TOKEN_REWARDS:
            token = self._get_first_token(rollout, prediction)
            return replace(
                grade, reward=float(token is not None and self.tokenizer.token_bytes(token) == continuation[0])
            )
        return grade

    def compute_rewards(
        self, groups: list[RolloutGroup], compute_logprobs: LogprobFn, compute_average_logprobs: LogprobFn
    ) -> list[RolloutGroup]:
        if self.config.task.reward == INFORMATION_GAIN:
            return self._compute_information_gains(groups, compute_logprobs, compute_average_logprobs)
        if self.config.task.reward in LIKELIHOOD_REWARDS:
            return self._compute_likelihood_rewards(groups, compute_logprobs)
        if self.config.task.reward in _DENSE_REWARDS:
            return self._compute_dense_rewards(groups, compute_logprobs)
        return groups

    def for_evaluation(self) -> Self:
        task_config = replace(self.config.task, reward="prefix", reward_kwargs={})
        return replace(self, config=replace(self.config, task=task_config), reward_hook=None, is_evaluation=True)

    def get_baseline_inputs(self, problem: Problem) -> dict[str, Tokens]:
        inputs = {"direct": self.get_direct_input_ids(problem)}
        if self.protocol.has_answer_position:
            inputs["empty_thought"] = self.protocol.build_answer_input(problem.prompt, np.zeros(0, np.int32))
        return inputs

    def get_answer_input_ids(self, rollout: Rollout) -> Tokens | None:
        if not self.protocol.has_answer_position:
            return None
        return rollout.sequences[-1].get_context_ids()[: -self.sampling_params.answer_tokens or None]

    def grade_answers(
        self,
        problems: Sequence[Problem],
        input_ids: Sequence[Tokens],
        predict: PredictFn,
        tokenizer: Tokenizer | None = None,
    ) -> list[Grade]:
        """If the model behind `predict` has another `tokenizer`, the grades have no log-likelihood."""
        tokenizer = tokenizer or self.tokenizer
        has_likelihood = tokenizer.fingerprint == self.tokenizer.fingerprint
        token_count = self.config.task.answer_tokens if self.protocol.has_answer_position else 1
        true_ids = [self._get_true_ids(p, token_count) if has_likelihood else np.zeros(1, np.int32) for p in problems]
        grades = []
        for problem, answer_ids, logprob in zip(problems, *predict(input_ids, true_ids), strict=True):
            token_bytes = list(map(tokenizer.token_bytes, answer_ids))
            prediction = b"".join(token_bytes) if all(token_bytes) else None
            accuracy = prefix_reward(prediction, self.get_continuation(problem, prediction))
            grades.append(
                Grade(prediction, accuracy, accuracy, {"log_likelihood": float(logprob)} if has_likelihood else {})
            )
        return grades

    def get_prediction_length(self, sampling_params: SamplingParams) -> int:
        is_fixed = self.protocol.has_answer_position or sampling_params.force_answer != "never"
        return self.config.task.answer_tokens if is_fixed else 1

    def get_thought_ids(self, rollout: Rollout) -> Tokens:
        return self.protocol.get_thought_ids(rollout)

    def get_context_span(self, prompt: Prompt) -> tuple[int, int]:
        return self.protocol.get_context_span(prompt)

    def describe_problem(self, problem: Problem, prediction: bytes | None) -> dict[str, Any]:
        target_ids = self.get_target_ids(problem, prediction)
        return {
            "context": self.tokenizer.decode(self.get_context_ids(problem)[-_LOGGED_CONTEXT_TOKENS:]),
            "truth": self.tokenizer.decode(target_ids[:_LOGGED_TARGET_TOKENS]),
            "target_ids": target_ids,
        }

    def describe_eval_problems(self) -> dict[str, list[Any]]:
        documents, positions = self.index.locate_offsets(self.positions.heldout)
        entropies = self.index.get_entropies_at(self.positions.heldout)
        return {"document": documents.tolist(), "position": positions.tolist(), "entropy": entropies.tolist()}

    def describe_eval_problem(self, problem: Problem) -> dict[str, Any]:
        target_ids = self.get_target_ids(problem)
        return {
            "context": self.tokenizer.decode(self.get_context_ids(problem)),
            "true_token": self.tokenizer.decode(target_ids[:1]),
            "truth": self.tokenizer.decode(target_ids[:_LOGGED_TARGET_TOKENS]),
        }

    def get_heldout_documents(self) -> list[list[Tokens]]:
        documents = np.flatnonzero(self.positions.is_evaluated)
        parts = np.split(documents, documents.searchsorted(self.positions.source_bounds[1:-1]))
        return [list(map(self.index.document, part.tolist())) for part in parts]

    def get_eval_identity(self) -> Any:
        offsets = self.positions.heldout
        locations = zip(*self.index.locate_offsets(offsets), strict=True)
        target_ids = [int(self.index.document(document)[position]) for document, position in locations]
        return [offsets.tolist(), target_ids, *([self.protocol.template] if self.config.task.template else [])]

    def get_context_ids(self, problem: Problem) -> Tokens:
        """Returns the corpus tokens that the problem's prompt holds."""
        preceding_ids = self._get_document(problem)[problem.context_start : problem.position]
        return self.protocol.truncate_context(preceding_ids, self.config.task.max_context)

    def get_direct_input_ids(self, problem: Problem, tokenizer: Tokenizer | None = None) -> Tokens:
        """Returns the context as a model's whole input, with no template. Another `tokenizer` encodes it again."""
        tokenizer = tokenizer or self.tokenizer
        ids = self.get_context_ids(problem).tolist()
        if tokenizer.fingerprint != self.tokenizer.fingerprint:
            ids = tokenizer.encode(self.tokenizer.decode(ids))
        return np.array(tokenizer.bos + ids, np.int32)

    def get_target_ids(self, problem: Problem, prediction: bytes | None = None) -> list[int]:
        """Returns enough of the following tokens to grade `prediction`. They end before a token without bytes."""
        count = max(_MIN_TARGET_TOKENS, len(prediction or b""))
        following_ids = self._get_document(problem)[problem.position :][:count]
        return list(itertools.takewhile(self.tokenizer.token_bytes, following_ids.tolist()))

    def get_continuation(self, problem: Problem, prediction: bytes | None = None) -> list[bytes]:
        return list(map(self.tokenizer.token_bytes, self.get_target_ids(problem, prediction)))

    def _compute_information_gains(
        self, groups: list[RolloutGroup], compute_logprobs: LogprobFn, compute_average_logprobs: LogprobFn
    ) -> list[RolloutGroup]:
        """RLP's reward: by how many nats a thought raises the probability of the next `rlp.lookahead` tokens."""
        queries = [self._build_answer_query(group, self.config.rlp.lookahead) for group in groups]
        direct_inputs = [self.get_direct_input_ids(group.problem) for group in groups]
        baselines = compute_average_logprobs(direct_inputs, [query.true_ids for query in queries])
        all_scores = likelihood_rewards.score_answers(queries, compute_logprobs)
        return [
            likelihood_rewards.apply_rewards(group, scores, scores.true_logprobs - baseline)
            for group, scores, baseline in zip(groups, all_scores, baselines, strict=True)
        ]

    def _compute_likelihood_rewards(
        self, groups: list[RolloutGroup], compute_logprobs: LogprobFn
    ) -> list[RolloutGroup]:
        task = self.config.task
        token_count = 0 if task.reward == "expected_accuracy" else task.answer_tokens
        queries = [self._build_answer_query(group, token_count) for group in groups]
        scores = likelihood_rewards.score_answers(queries, compute_logprobs)
        return list(map(likelihood_rewards.REWARD_FUNCTIONS[task.reward], groups, queries, scores))

    def _build_answer_query(self, group: RolloutGroup, true_token_count: int) -> likelihood_rewards.AnswerQuery:
        return likelihood_rewards.AnswerQuery(
            [rollout.sequences[-1].get_context_ids() for rollout in group.rollouts],
            self._get_true_ids(group.problem, true_token_count),
            self.tokenizer.find_prefix_tokens(self.get_continuation(group.problem)),
            self.config.rollout.temperature,
        )

    def _compute_dense_rewards(self, groups: list[RolloutGroup], compute_logprobs: LogprobFn) -> list[RolloutGroup]:
        """A wrong first token earns its probability under direct prediction."""
        wrong_tokens = [
            (group, index, token)
            for group in groups
            if self.config.task.reward == "dense" or any(group.rewards)
            for index, (rollout, grade) in enumerate(zip(group.rollouts, group.grades, strict=True))
            if not grade.reward and (token := self._get_first_token(rollout, grade.prediction)) is not None
        ]
        contexts = [self.get_direct_input_ids(group.problem) for group, _, _ in wrong_tokens]
        logprobs = compute_logprobs(contexts, [[token] for _, _, token in wrong_tokens])
        for (group, index, _), logprob in zip(wrong_tokens, logprobs, strict=True):
            group.grades[index] = replace(group.grades[index], reward=math.exp(logprob))
        return groups

    def _get_first_token(self, rollout: Rollout, prediction: bytes | None) -> int | None:
        return self.protocol.get_first_token(rollout, prediction) if prediction else None

    def _get_true_ids(self, problem: Problem, count: int) -> Tokens:
        return np.array(self._get_document(problem)[problem.position :][:count], np.int32)

    def _get_document(self, problem: Problem) -> Tokens:
        return self.index.document(problem.document)

    def _build_problems(self, documents: np.ndarray, positions: np.ndarray, starts: np.ndarray) -> list[Problem]:
        sources = np.searchsorted(self.positions.source_bounds, documents, side="right") - 1
        return [
            Problem(
                self.protocol.build_prompt(self.index.document(document)[start:position]),
                None,
                document,
                position,
                start,
                source,
            )
            for document, position, start, source in np.transpose([documents, positions, starts, sources]).tolist()
        ]
