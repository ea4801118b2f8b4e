"""Renders plots as SVG. It uses `Figure` directly, because `pyplot` would modify a notebook's global state."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rpt_jax.evaluation.scaling import evaluate_power_law

Records = Sequence[Mapping[str, Any]]
_PLOTTED_METRICS = (
    *("loss", "reward", "mixed_groups", "grad_norm", "policy_entropy", "thought_tokens", "thought_diversity"),
    *("direct_accuracy", "format_failures", "response_tokens", "next_token_loss", "kl", "entropy", "step_seconds"),
    "routing_mismatch",
)
_PRICE_MARKERS = "s^vD+ox*"  # Plotted hollow, because the points of the direct rows overlap.
_MAX_POINT_COUNT = 400
_COLUMN_COUNT = 3


def plot_learning_curves(runs: Sequence[Records]) -> bytes:
    """Plots one panel per metric in the per-step records of `runs`. Long runs are averaged in bins."""
    runs = [list(map(_drop_policy_loss, records)) for records in runs]
    keys = [key for key in _PLOTTED_METRICS if any(key in record for records in runs for record in records)]
    figure, panels = _create_panels([key.replace("_", " ") for key in keys])
    for key, panel in zip(keys, panels, strict=True):
        for run_index, records in enumerate(runs):
            if points := [(record["step"], record[key]) for record in records if record.get(key) is not None]:
                bins = np.array_split(np.array(points), min(len(points), _MAX_POINT_COUNT))
                steps, values = np.transpose([bin_points.mean(0) for bin_points in bins])
                panel.plot(steps, values, color=f"C{run_index}", marker="." if len(bins) < 20 else "")
    return _render_svg(figure)


def plot_accuracy_curves(runs: Sequence[Sequence[Records]]) -> bytes:
    """Plots one panel per split: reasoning accuracy with its interval, and the two modes without a thought.

    Each of `runs` has one series of evaluations per evaluation config. All but its first series have hollow markers.
    """
    curves = [
        (f"C{run_index}", "none" if series_index else "full", series)
        for run_index, run in enumerate(runs)
        for series_index, series in enumerate(run)
    ]
    splits = dict.fromkeys(split for *_, series in curves for evaluation in series for split in evaluation["reasoning"])
    figure, panels = _create_panels([f"{split}, %" for split in splits])
    for split, panel in zip(splits, panels, strict=True):
        for color, fill_style, series in curves:
            for mode, line_style in (("reasoning", "o-"), ("direct", "s--"), ("empty_thought", "x:")):
                estimates = {
                    evaluation["step"]: evaluation[mode][split]
                    for evaluation in series
                    if evaluation.get(mode, {}).get(split, {}).get("positions")
                }
                steps = list(estimates)
                accuracy, low, high = (
                    [100 * estimate[key] for estimate in estimates.values()] for key in ("accuracy", "low", "high")
                )
                panel.plot(steps, accuracy, line_style, color=color, markersize=4, fillstyle=fill_style)
                if mode == "reasoning":
                    panel.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)
    return _render_svg(figure)


def plot_scaling_curves(runs: Sequence[Mapping[str, Any] | None]) -> bytes:
    """Plots one panel per split, with the evaluations and the fitted law. `runs` are results of `fit_scaling`."""
    fits = {run_index: fit for run_index, fit in enumerate(runs) if fit}
    splits = dict.fromkeys(split for fit in fits.values() for split in fit["splits"])
    figure, panels = _create_panels([f"{split}, %" for split in splits])
    for split, panel in zip(splits, panels, strict=True):
        panel.set(xscale="log", xlabel="training compute, FLOPs")
        panel.tick_params(which="minor", labelbottom=False)
        for run_index, fit in fits.items():
            if split_fit := fit["splits"].get(split):
                compute_range = [fit["compute"][0], fit["compute"][-1]]
                compute = np.geomspace(*compute_range)
                fitted = evaluate_power_law(compute, *(split_fit[name]["value"] for name in ("A", "alpha", "limit")))
                panel.plot(fit["compute"], np.multiply(100, split_fit["accuracy"]), "o", color=f"C{run_index}")
                panel.plot(compute, 100 * fitted, color=f"C{run_index}")
                panel.set_xticks(compute_range, [f"{flops:.2g}" for flops in compute_range])
    return _render_svg(figure)


def plot_price_points(runs: Sequence[Mapping[str, Any] | None]) -> bytes:
    """Plots one panel per run. Each of `runs` is the content of a `price.json`, or None."""
    prices = {run_index: price for run_index, price in enumerate(runs) if price}
    figure = Figure(figsize=(11, 4 * len(prices)), layout="constrained")
    panels = figure.subplots(len(prices), squeeze=False).flat
    for panel, (run_index, price) in zip(panels, prices.items(), strict=True):
        plot_price_panel(panel, price)
        panel.legend(loc="center left", bbox_to_anchor=(1.02, 0.5), frameon=False)
        panel.spines[["left", "bottom"]].set(color=f"C{run_index}" if len(runs) > 1 else "black")
    return _render_svg(figure)


def plot_price_panel(panel: Any, price: Mapping[str, Any]) -> None:
    """Plots accuracy against inference FLOPs on the axes `panel`. The rows of kind `policy` form one line."""
    rows_by_label: dict[str, list[Mapping[str, Any]]] = {}
    for row in price["rows"]:
        label = "trained policy, by thought budget" if row["kind"] == "policy" else row["name"]
        rows_by_label.setdefault(label.replace("$", r"\$"), []).append(row)
    for marker, (label, rows) in zip(_PRICE_MARKERS, rows_by_label.items(), strict=False):
        flops, accuracy, low, high = np.transpose(
            [[row["inference_flops"], row["accuracy"], row["low"], row["high"]] for row in rows]
        )
        errors = 100 * np.abs([accuracy - low, high - accuracy])
        panel.errorbar(
            flops / 1e9, 100 * accuracy, errors, marker=marker, ms=8, mfc="none", label=label, elinewidth=0.8
        )
    panel.update_datalim([(0, 0)])
    panel.autoscale()
    panel.set(xlim=0, ylim=0, xlabel="GFLOPs per predicted token", ylabel="accuracy, %")
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25)


def _drop_policy_loss(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns `record` without `loss` if it has a `reward`. GRPO's loss does not measure training progress."""
    return {key: value for key, value in record.items() if key != "loss"} if "reward" in record else record


def _create_panels(titles: Sequence[str]) -> tuple[Figure, list[Any]]:
    row_count = math.ceil(len(titles) / _COLUMN_COUNT)
    figure = Figure(figsize=(11, 2.8 * row_count))
    figure.subplots_adjust(0.05, 0.18 / row_count, 0.97, 1 - 0.1 / row_count, wspace=0.22, hspace=0.45)
    panels = [
        figure.add_subplot(row_count, _COLUMN_COUNT, index, title=title, xlabel="step")
        for index, title in enumerate(titles, 1)
    ]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        panel.grid(alpha=0.25)
    return figure, panels


def _render_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
