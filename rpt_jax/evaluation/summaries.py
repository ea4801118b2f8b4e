"""Summarizes an evaluation's outcomes as a mean and a 95% interval per split."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rpt_jax.evaluation.intervals import (
    ACCURACY_BOUNDS,
    DIFFERENCE_BOUNDS,
    compute_mean_interval,
    compute_unbounded_interval,
    get_split_masks,
)

BASELINE_MODES = ("empty_thought", "direct")
MODES = ("reasoning", *BASELINE_MODES, "pass_at_k")
Outcomes = dict[str, Any]


def summarize_outcomes(outcomes: Outcomes) -> dict[str, Any]:
    """Returns each mode's results by split, and under `difference` those of `reasoning` less each baseline mode."""
    summary = {
        mode: summarize_by_split("accuracy", np.array(outcomes[mode]), outcomes, outcomes.get(f"{mode}_log_likelihood"))
        for mode in MODES
        if mode in outcomes
    }
    differences = {
        mode: _summarize_difference("value", outcomes, "reasoning", outcomes, mode)
        for mode in BASELINE_MODES
        if mode in outcomes
    }
    return summary | ({"difference": differences} if differences else {})


def select_outcomes(outcomes: Outcomes, is_selected: np.ndarray) -> Outcomes:
    return {key: list(itertools.compress(column, is_selected)) for key, column in outcomes.items()}


def select_source(outcomes: Outcomes, source: int) -> Outcomes:
    return select_outcomes(outcomes, np.equal(outcomes["source"], source))


def add_paired_gains(initial: dict[str, Any], final: dict[str, Any]) -> dict[str, Any]:
    """Returns `final` with its `gain` since `initial`, in all and by source."""
    final = {"gain": compute_paired_gain(initial, final)} | final
    if "by_source" in initial:
        for source, summary in enumerate(final["by_source"].values()):
            pair = ({"outcomes": select_source(evaluation["outcomes"], source)} for evaluation in (initial, final))
            summary["gain"] = compute_paired_gain(*pair)
    return final


def compute_paired_gain(initial: dict[str, Any], final: dict[str, Any]) -> dict[str, Any]:
    """Returns the change in each mode from `initial` to `final`, two evaluations of the same positions."""
    return {
        mode: _summarize_difference("gain", final["outcomes"], mode, initial["outcomes"], mode)
        for mode in MODES
        if mode in final["outcomes"]
    }


def summarize_by_split(
    key: str, values: np.ndarray, outcomes: Outcomes, log_likelihoods: Sequence[float] | np.ndarray | None = None
) -> dict[str, Any]:
    """Returns, for each split of `outcomes`, the mean of `values` under `key`, its interval and the sample size.

    `values` are accuracies if `key` is `accuracy`, and differences of accuracies otherwise. `log_likelihoods`, or their
    differences, get a mean and an interval of their own.
    """
    bounds = ACCURACY_BOUNDS if key == "accuracy" else DIFFERENCE_BOUNDS
    summaries = {}
    for split, in_split in get_split_masks(outcomes).items():
        documents = np.array(outcomes["document"])[in_split]
        mean = low = high = None
        if in_split.any():
            split_values = values[in_split].astype(float)
            mean = float(split_values.mean())
            low, high = compute_mean_interval(split_values, documents, bounds)
        summary = {key: mean, "low": low, "high": high}
        if log_likelihoods is not None:
            split_values = np.asarray(log_likelihoods, float)[in_split]
            summary["log_likelihood"] = float(split_values.mean()) if in_split.any() else None
            summary["log_likelihood_low"], summary["log_likelihood_high"] = compute_unbounded_interval(
                split_values, documents
            )
        summaries[split] = summary | {"positions": len(documents), "documents": len(np.unique(documents))}
    return summaries


def recompute_intervals(evaluations: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns stored `evaluations` of one series, with intervals and counts recomputed from their `outcomes`.

    Version 0.1.0 stored bootstrap intervals, which are too narrow, and no document counts. A paired gain needs step 0
    among `evaluations`, and is otherwise returned as stored.
    """
    initial = next((evaluation for evaluation in evaluations if evaluation["step"] == 0), None)
    return [
        evaluation
        | summarize_outcomes(evaluation["outcomes"])
        | ({"gain": compute_paired_gain(initial, evaluation)} if initial and "gain" in evaluation else {})
        for evaluation in evaluations
    ]


def _summarize_difference(
    key: str, outcomes: Outcomes, mode: str, baseline: Outcomes, baseline_mode: str
) -> dict[str, Any]:
    log_likelihoods = outcomes.get(f"{mode}_log_likelihood"), baseline.get(f"{baseline_mode}_log_likelihood")
    difference = np.subtract(*map(np.array, log_likelihoods)) if all(log_likelihoods) else None
    return summarize_by_split(key, np.subtract(outcomes[mode], baseline[baseline_mode]), outcomes, difference)
