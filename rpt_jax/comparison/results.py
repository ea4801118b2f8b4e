"""Builds the content of `compare.json`: a row per config, with its differences from the first."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpt_jax.comparison.pairing import Series, find_paired_series
from rpt_jax.comparison.runs import Run, describe_option, find_differing_keys, group_by_config
from rpt_jax.errors import UserError
from rpt_jax.evaluation.intervals import ACCURACY_BOUNDS, DIFFERENCE_BOUNDS, get_split_masks
from rpt_jax.evaluation.seed_intervals import Estimate, estimate_mean, estimate_unpaired_difference
from rpt_jax.evaluation.summaries import BASELINE_MODES, MODES

logger = logging.getLogger(__name__)


class _Config(NamedTuple):
    runs: list[Run]
    evaluations: dict[int, list[dict[str, Any]]]  # One per run, at each step that all of them have, in order.

    @property
    def step(self) -> int:
        return max(self.evaluations)

    def get_values(self, column: str, step: int | None = None) -> np.ndarray:
        """Returns a column of the outcomes as a `[seed, position]` array."""
        evaluations = self.evaluations[self.step if step is None else step]
        return np.array([evaluation["outcomes"][column] for evaluation in evaluations], float)

    def has_column(self, column: str) -> bool:
        return all(column in evaluation["outcomes"] for evaluation in self.evaluations[self.step])


def build_comparison(runs: Sequence[Run]) -> dict[str, Any]:
    differing_keys = find_differing_keys(runs)
    groups, series = group_by_config(runs, differing_keys), find_paired_series(runs)
    configs = [_align_steps(group, series) for group in groups]
    baseline = configs[0]
    first_evaluation = baseline.evaluations[baseline.step][0]
    outcomes = first_evaluation["outcomes"]
    documents = np.array(outcomes["document"])
    masks = get_split_masks(outcomes)  # The first run's entropies define them.
    source_names = list(first_evaluation.get("by_source", ()))
    rows = []
    for config in configs:
        row = {
            "options": {key: describe_option(config.runs[0], key, runs) for key in differing_keys},
            "runs": [str(run.path) for run in config.runs],
            "seeds": [run.seed for run in config.runs],
            "seed_count": len(config.runs),
            "step": config.step,
            "training_flops": _get_mean_flops(config, config.step),
            **_summarize_config(config, baseline, documents, masks),
            "heldout_loss": _get_mean_loss(config, None),
            "by_source": {},
            "curve": _build_curve(config, documents),
        }
        for source, name in enumerate(source_names if len(source_names) > 1 else ()):
            source_masks = {split: mask & np.equal(outcomes["source"], source) for split, mask in masks.items()}
            row["by_source"][name] = _summarize_config(config, baseline, documents, source_masks)
            row["by_source"][name]["heldout_loss"] = _get_mean_loss(config, source)
        rows.append(row)
    counts = {"positions": len(documents), "documents": len(np.unique(documents))}
    return {"differing_keys": differing_keys, **counts, "rows": rows}


def _align_steps(runs: list[Run], series: dict[Run, Series]) -> _Config:
    by_step = [{e["step"]: e for e in series[run] if e["step"] < len(run.flops)} for run in runs]
    if not (steps := sorted(set.intersection(*map(set, by_step)))):
        raise UserError(f"{runs[0].path} and the other seeds of its config share no evaluated step. Finish them first.")
    if steps[-1] < (last_step := runs[0].options["train.steps"]):
        logger.warning(
            f"The config of {runs[0].path} is compared at step {steps[-1]} of {last_step}, "
            "the last that all its seeds have evaluated."
        )
    return _Config(runs, {step: [evaluations[step] for evaluations in by_step] for step in steps})


def _summarize_config(
    config: _Config, baseline: _Config, documents: np.ndarray, masks: dict[str, np.ndarray]
) -> dict[str, Any]:
    def estimate_by_split(estimate: Callable[..., Estimate], *arrays: np.ndarray, bounds: Any) -> dict[str, Estimate]:
        return {
            split: estimate(*(a[:, mask] for a in arrays), documents[mask], bounds) for split, mask in masks.items()
        }

    def estimate_difference(column: str, bounds: Any) -> dict[str, Estimate]:
        values, baseline_values = config.get_values(column), baseline.get_values(column)
        if config is baseline:
            return {
                split: dict.fromkeys(("value", "low", "high"), 0.0 if m.any() else None) for split, m in masks.items()
            }
        if [run.seed for run in config.runs] == [run.seed for run in baseline.runs]:
            return estimate_by_split(estimate_mean, values - baseline_values, bounds=bounds)
        return estimate_by_split(estimate_unpaired_difference, values, baseline_values, bounds=bounds)

    modes = list(filter(config.has_column, MODES))
    likelihood_columns = {mode: f"{mode}_log_likelihood" for mode in modes}
    reasoning = config.get_values("reasoning")
    return {
        "accuracy": {
            mode: estimate_by_split(estimate_mean, config.get_values(mode), bounds=ACCURACY_BOUNDS) for mode in modes
        },
        "difference": {
            mode: estimate_difference(mode, DIFFERENCE_BOUNDS) for mode in filter(baseline.has_column, modes)
        },
        "log_likelihood_difference": {
            mode: estimate_difference(column, None)
            for mode, column in likelihood_columns.items()
            if config.has_column(column) and baseline.has_column(column)
        },
        "reasoning_less": {
            mode: estimate_by_split(estimate_mean, reasoning - config.get_values(mode), bounds=DIFFERENCE_BOUNDS)
            for mode in BASELINE_MODES
            if mode in modes
        },
    }


def _get_mean_loss(config: _Config, source: int | None) -> dict[str, float | None]:
    """Returns the held-out loss at step 0 and at the compared step, where every run has it."""
    losses = {}
    for name, step in {"initial": 0, "final": config.step}.items():
        summaries = config.evaluations.get(step, [{}])
        if source is not None:
            summaries = [dict(enumerate(s.get("by_source", {}).values())).get(source, {}) for s in summaries]
        values = [summary.get("heldout_loss") for summary in summaries]
        losses[name] = None if None in values else float(np.mean(np.array(values)))
    return losses


def _get_mean_flops(config: _Config, step: int) -> float:
    return float(np.mean([run.flops[step] for run in config.runs]))


def _build_curve(config: _Config, documents: np.ndarray) -> list[dict[str, Any]]:
    """Returns the accuracy over all positions at each step."""
    modes = list(filter(config.has_column, ("reasoning", "direct")))
    return [
        {"step": step, "training_flops": _get_mean_flops(config, step)}
        | {mode: estimate_mean(config.get_values(mode, step), documents, ACCURACY_BOUNDS) for mode in modes}
        for step in config.evaluations
    ]
