"""Finds evaluations of the same positions in all runs, or explains why there are none."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from rpt_jax.comparison.runs import Run
from rpt_jax.errors import UserError
from rpt_jax.evaluation.summaries import select_outcomes

logger = logging.getLogger(__name__)
Series = list[dict[str, Any]]
# The options that can change the positions. With `eval.path`, those of the corpus cannot.
_CORPUS_KEYS = (
    *("data.path", "data.fields", "data.split", "data.max_documents", "data.document_sampling"),
    *("data.heldout_documents", "train.demonstrations_path"),
)
_POSITION_KEYS = (
    *("eval.path", "eval.fields", "eval.split", "eval.positions", "data.split_seed", "data.text_unit", "proxy.window"),
    *("model.dtype", "task.min_context", "task.selection", "task.protocol", "train.method"),
)


def find_paired_series(runs: Sequence[Run]) -> dict[Run, Series]:
    """Returns a series of evaluations per run, all with the same positions in the same order."""
    series_by_id = [{_identify_positions(run, series[0]): series for series in reversed(run.series)} for run in runs]
    candidate_ids = [_identify_positions(runs[0], series[0]) for series in runs[0].series]
    for positions_id in candidate_ids:
        if all(positions_id in run_series for run_series in series_by_id):
            return _intersect_positions({run: s[positions_id] for run, s in zip(runs, series_by_id, strict=True)})
    other = next(run for run, run_series in zip(runs, series_by_id, strict=True) if candidate_ids[0] not in run_series)
    raise UserError(
        f"{runs[0].path} and {other.path} were evaluated on different positions, so they cannot be paired: "
        f"{_explain_mismatch(runs[0], other)}. Run eval on each with the same eval.path, data.split_seed and "
        "proxy.heldout_name."
    )


def _list_positions(evaluation: dict[str, Any]) -> list[tuple[int, int]]:
    documents = evaluation["outcomes"]["document"]
    return list(zip(documents, evaluation["outcomes"].get("position", [0] * len(documents)), strict=True))


def _identify_positions(run: Run, evaluation: dict[str, Any]) -> Any:
    return evaluation.get("eval_set") or (run.fingerprints.get("data.path"), tuple(_list_positions(evaluation)))


def _intersect_positions(series_by_run: dict[Run, Series]) -> dict[Run, Series]:
    """Each run leaves out the positions of `eval.path` whose text it trains on, so only the others are paired."""
    positions = {run: _list_positions(series[0]) for run, series in series_by_run.items()}
    common = set.intersection(*map(set, positions.values()))
    if not (dropped_count := len(set().union(*positions.values())) - len(common)):
        return series_by_run
    if not common:
        raise UserError("Every position of eval.path is in the training text of some run. Evaluate on other text.")
    logger.info(f"Left out: {dropped_count:,} positions of eval.path whose text some of the runs train on.")
    masks = {run: np.array([position in common for position in positions[run]]) for run in positions}
    return {
        run: [evaluation | {"outcomes": select_outcomes(evaluation["outcomes"], masks[run])} for evaluation in series]
        for run, series in series_by_run.items()
    }


def _explain_mismatch(first: Run, second: Run) -> str:
    has_eval_path = first.options["eval.path"] and second.options["eval.path"]
    causes = [
        f"{key} is {first.options[key]!r} and {second.options[key]!r}"
        if first.options[key] != second.options[key]
        else f"the content of {key} differs"
        for key in _POSITION_KEYS + (() if has_eval_path else _CORPUS_KEYS)
        if first.get_identity(key) != second.get_identity(key)
    ]
    if first.fingerprints.get("proxy.heldout_name") != second.fingerprints.get("proxy.heldout_name"):
        causes.append("different models chose the positions (proxy.heldout_name, proxy.name or else model.name)")
    if first.split_version != second.split_version:
        causes.append("one has the held-out documents of version 0.1.0")
    return "; ".join(causes) or (
        "their options agree, so the content of eval.path, the tokenizers, the documents that model.name was trained "
        "on, or the rounding of the proxy's entropies on other devices must differ"
    )
