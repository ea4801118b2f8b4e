"""Held-out accuracy and log-likelihood in each mode, on the same problems.

`reasoning` answers after a sampled thought, `empty_thought` in the same protocol with no thought, and `direct` after
the context alone. Wherever the answer has a position of its own, it is the argmax, so that the modes are comparable.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rpt_jax.batch import Grade, Problem, RolloutGroup
from rpt_jax.distributed.sharding import PyTree
from rpt_jax.errors import UserError
from rpt_jax.evaluation.position_records import build_position_records
from rpt_jax.evaluation.summaries import Outcomes, select_source, summarize_outcomes
from rpt_jax.index.scoring import sum_token_losses
from rpt_jax.model.flops import compute_model_cost
from rpt_jax.model.inference import compute_continuation_logprobs, predict_answers
from rpt_jax.model.transformer import Transformer
from rpt_jax.rollout.engine import RolloutEngine
from rpt_jax.task.interface import BaseTask


def evaluate_task(
    model: Transformer, params: PyTree, task: BaseTask, engine: RolloutEngine, sample_count: int
) -> dict[str, Any]:
    """Reasoning accuracy is Random@1, the mean of `sample_count` rollouts. The verifier grades, whatever the reward.

    The result's `records` are those of `build_position_records`.
    """
    task = task.for_evaluation()
    problems = task.get_eval_problems()
    # Every evaluation of a run uses the same random numbers, which tightens comparisons between steps.
    with engine.load_params(params):
        groups = engine.generate_groups(problems, task.grade_rollout, sample_count)
    _check_finite([rollout.logprob for group in groups for rollout in group.rollouts])
    compute_logprobs = functools.partial(compute_continuation_logprobs, model, params)
    groups = task.compute_rewards(groups, compute_logprobs, compute_logprobs)

    # All modes share one pass, in which equal sequences are computed once.
    queries: list[tuple[str, Problem, Any]] = [
        (mode, problem, ids) for problem in problems for mode, ids in task.get_baseline_inputs(problem).items()
    ]
    if not task.samples_answer:
        queries += [("reasoning", g.problem, task.get_answer_input_ids(r)) for g in groups for r in g.rollouts]
    answers: dict[str, list[Grade]] = {mode: [] for mode, _, _ in queries}
    if queries:
        modes, query_problems, input_ids = zip(*queries, strict=True)
        predict = functools.partial(predict_answers, model, params, task.get_prediction_length(engine.sampling_params))
        for mode, grade in zip(modes, task.grade_answers(query_problems, input_ids, predict), strict=True):
            answers[mode].append(grade)
    if grades := answers.get("reasoning"):
        groups = [
            replace(group, grades=grades[i * sample_count : (i + 1) * sample_count]) for i, group in enumerate(groups)
        ]

    accuracies = np.array([[grade.accuracy for grade in group.grades] for group in groups])
    outcomes = task.describe_eval_problems() | {"reasoning": accuracies.mean(-1).tolist()}
    if task.source_names:
        outcomes["source"] = [problem.source for problem in problems]
    if sample_count > 1:
        outcomes["pass_at_k"] = accuracies.max(-1).tolist()
    for mode, grades in answers.items():
        values = np.reshape(
            [(grade.accuracy, grade.components["log_likelihood"]) for grade in grades], (len(problems), -1, 2)
        )
        outcomes[mode], outcomes[f"{mode}_log_likelihood"] = values.mean(1).T.tolist()
        _check_finite(outcomes[f"{mode}_log_likelihood"])

    def summarize_groups(groups: Sequence[RolloutGroup], outcomes: Outcomes) -> dict[str, Any]:
        if not groups:
            return summarize_outcomes(outcomes)
        return {
            **summarize_outcomes(outcomes),
            "mean_reward": float(np.mean([group.rewards for group in groups])),
            **compute_response_metrics(groups),
            **compute_thought_metrics(task, groups),
        }

    source_names = _make_unique(task.source_names)
    by_source = {
        name: summarize_groups([g for g in groups if g.problem.source == source], select_source(outcomes, source))
        for source, name in enumerate(source_names)
    }
    return {
        **summarize_groups(groups, outcomes),
        "samples": sample_count,
        **_compute_prediction_flops(model, task, groups),
        **({"by_source": by_source} if by_source else {}),
        **({"eval_set": task.eval_set_id} if task.eval_set_id else {}),
        "outcomes": outcomes,
        "records": build_position_records(task, groups, answers, outcomes, source_names),
    }


def add_heldout_losses(
    result: dict[str, Any], model: Transformer, params: PyTree, task: BaseTask, window_size: int
) -> None:
    """Sets `heldout_loss`, the mean next-token loss over all tokens of the evaluated documents, also by source."""
    window_size = min(window_size, model.architecture.max_positions)
    sums = [
        sum_token_losses(model, params, documents, task.tokenizer.bos, window_size)
        for documents in task.get_heldout_documents()
    ]
    if not sums:
        return
    _check_finite([total for total, _ in sums])
    summaries = [result, *result["by_source"].values()]
    for summary, (total, token_count) in zip(summaries, [np.sum(sums, 0).tolist(), *sums], strict=True):
        summary |= {"heldout_loss": total / token_count if token_count else None, "heldout_tokens": int(token_count)}


def _compute_prediction_flops(model: Transformer, task: BaseTask, groups: Sequence[RolloutGroup]) -> dict[str, Any]:
    """Returns the mean model FLOPs of one prediction on its own, by mode, under the key `prediction_flops`."""
    if not task.has_direct_mode:
        return {}
    costs = []
    for group in groups:
        rollout, direct_ids = group.rollouts[0], task.get_baseline_inputs(group.problem)["direct"]
        inputs = [sequence.get_context_ids() for sequence in rollout.sequences]
        passes = (inputs, rollout.sampled_token_count + (not task.samples_answer)), ([direct_ids], 1)
        costs.append([compute_model_cost(model.architecture, *arguments).flops for arguments in passes])
    return {"prediction_flops": dict(zip(("reasoning", "direct"), np.mean(costs, 0).tolist(), strict=True))}


def _make_unique(names: Sequence[str]) -> list[str]:
    """A file can be several sources, with different fields."""
    return [name if names.count(name) == 1 else f"{name} ({index})" for index, name in enumerate(names, 1)]


def compute_response_metrics(groups: Sequence[RolloutGroup]) -> dict[str, float]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    return {
        "format_failures": float(np.mean([grade.prediction is None for group in groups for grade in group.grades])),
        "truncated": float(np.mean([rollout.truncated for rollout in rollouts])),
        "response_tokens": float(np.mean([rollout.sampled_token_count for rollout in rollouts])),
    }


def compute_thought_metrics(task: BaseTask, groups: Sequence[RolloutGroup]) -> dict[str, float]:
    """Thoughts that have collapsed are empty, or the same for every problem."""
    thoughts = [task.get_thought_ids(group.rollouts[0]).tobytes() for group in groups]
    lengths = [len(task.get_thought_ids(rollout)) for group in groups for rollout in group.rollouts]
    return {"thought_tokens": float(np.mean(lengths)), "distinct_thoughts": len(set(thoughts)) / len(thoughts)}


def _check_finite(logprobs: Sequence[float]) -> None:
    if not all(map(math.isfinite, logprobs)):
        raise UserError("The model's log-probabilities are not finite, so it cannot be evaluated. It has diverged.")
