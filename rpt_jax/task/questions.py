"""The RLVR task: the model solves a question, and the grader compares its answer with the known ones."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rpt_jax.batch import Grade, Problem, Prompt, Rollout, SamplingParams
from rpt_jax.config.options import Config
from rpt_jax.corpus.order import DataOrder
from rpt_jax.grading.math_grader import MathGrader
from rpt_jax.grading.thinking import get_answer_text
from rpt_jax.task.interface import BaseTask, get_batch_key
from rpt_jax.task.rewards import RewardHook
from rpt_jax.tokenizer.tokenizer import Message, Tokenizer

logger = logging.getLogger(__name__)

SOLVING_INSTRUCTION = "\n\nWork it out step by step, then put the final answer in \\boxed{}."


def build_solving_prompt(tokenizer: Tokenizer, messages: Sequence[Message]) -> Prompt:
    """Asks for a box, unless the messages already say how to answer."""
    *earlier, last = messages
    if not any("\\boxed" in message["content"] or "####" in message["content"] for message in messages):
        last = last | {"content": last["content"] + SOLVING_INSTRUCTION}
    return Prompt(np.array(tokenizer.encode_chat([*earlier, last]), np.int32))


@dataclass
class QuestionTask(BaseTask):
    """A problem's `target` is its `Question`, and its `document` is that question's index."""

    config: Config
    tokenizer: Tokenizer
    sampling_params: SamplingParams
    training_problems: list[Problem]
    eval_problems: list[Problem]
    grader: MathGrader
    source_names: Sequence[str] = ()
    reward_hook: RewardHook | None = None
    eval_set_id: str = ""

    def sample_problems(self, step: int, retry_index: int = 0, state: Any = None) -> list[Problem]:
        train = self.config.train
        order = DataOrder([0, len(self.training_problems)], [], self.config.seed)
        key = get_batch_key(train, step, retry_index)
        return [self.training_problems[index] for index in order.sample_items(*key, train.positions_per_step)]

    def get_eval_problems(self) -> list[Problem]:
        return self.eval_problems

    def grade_rollout(self, problem: Problem, rollout: Rollout) -> Grade:
        messages, answers = problem.target
        text = get_answer_text(self.tokenizer, rollout, self.config.task.needs_think_end)
        try:
            prediction, is_correct = self.grader.grade(text, answers)
        except TimeoutError:
            logger.warning(
                f"An answer to question {problem.document + 1} took over task.grading_seconds, and is wrong."
            )
            prediction, is_correct = None, False
        grade = Grade(None if prediction is None else prediction.encode(), float(is_correct), float(is_correct))
        if not self.reward_hook:
            return grade
        return self.reward_hook.apply_reward(
            grade,
            [answer.encode() for answer in answers],
            thought=lambda: self.tokenizer.decode(self.get_thought_ids(rollout)),
            context=lambda: messages[-1]["content"],
            source=lambda: self.source_names[problem.source],
        )

    def for_evaluation(self) -> Self:
        return replace(self, reward_hook=None)

    def describe_problem(self, problem: Problem, prediction: bytes | None) -> dict[str, Any]:
        messages, answers = problem.target
        return {"context": messages[-1]["content"], "truth": " or ".join(answers), "target_ids": []}

    def get_eval_identity(self) -> Any:
        return [problem.target for problem in self.eval_problems]
