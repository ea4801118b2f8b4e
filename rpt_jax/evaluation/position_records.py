"""What an evaluation stores for reading: each position's context, thought, predictions and ground truth."""

from collections.abc import Mapping, Sequence
from typing import Any

from rpt_jax.batch import Grade, RolloutGroup
from rpt_jax.evaluation.summaries import BASELINE_MODES, Outcomes
from rpt_jax.task.interface import BaseTask


def build_position_records(
    task: BaseTask,
    groups: Sequence[RolloutGroup],
    grades_by_mode: Mapping[str, Sequence[Grade]],
    outcomes: Outcomes,
    source_names: Sequence[str],
) -> list[dict[str, Any]]:
    """Returns a record per problem, in the order of `outcomes`. Of several samples, it describes the first."""
    records = []
    for index, group in enumerate(groups):
        record: dict[str, Any] = {
            key: outcomes[key][index] for key in ("document", "position", "entropy") if key in outcomes
        }
        if source_names:
            record["source"] = source_names[group.problem.source]
        record |= task.describe_eval_problem(group.problem)
        record["thought"] = task.tokenizer.decode(task.get_thought_ids(group.rollouts[0]))
        record |= _describe_grade(group.grades[0], "")
        for mode in filter(grades_by_mode.__contains__, BASELINE_MODES):
            record |= _describe_grade(grades_by_mode[mode][index], f"{mode}_")
        records.append(record)
    return records


def _describe_grade(grade: Grade, prefix: str) -> dict[str, Any]:
    values = {
        "prediction": None if grade.prediction is None else grade.prediction.decode(errors="replace"),
        "accuracy": grade.accuracy,
    }
    if "log_likelihood" in grade.components:
        values["log_likelihood"] = grade.components["log_likelihood"]
    return {prefix + key: value for key, value in values.items()}
