"""Formats results as rows of strings, for both the terminal and the report. The first row is the header."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from rpt_jax.evaluation.intervals import get_widest_split
from rpt_jax.evaluation.summaries import BASELINE_MODES

Table = list[list[str]]


def format_estimate(estimate: Mapping[str, Any], key: str = "accuracy", sign: str = "") -> str:
    """Returns `estimate[key]` and its 95% interval in percent. `sign` is the sign option of the format spec."""
    if estimate[key] is None:
        return "-"
    value, low, high = (f"{100 * estimate[field]:{sign}.1f}" for field in (key, "low", "high"))
    return f"{value} [{low}, {high}]"


def format_log_likelihood(estimate: Mapping[str, Any]) -> str:
    value, low, high = (estimate.get(f"log_likelihood{suffix}") for suffix in ("", "_low", "_high"))
    if value is None:
        return "-"
    return f"{value:+.3f}" + ("" if low is None else f" [{low:+.3f}, {high:+.3f}]")


def format_document_count(estimate: Mapping[str, Any]) -> str:
    """Returns the number of documents of `estimate`, or "-" for a result of version 0.1.0, which lacks it."""
    return str(estimate.get("documents", "-"))


def build_accuracy_table(*evaluations: Mapping[str, Any]) -> Table:
    """Returns a row per mode and split, with a column for each of `evaluations` and the last one's paired gain."""
    last_evaluation = evaluations[-1]
    gain = last_evaluation.get("gain")
    step_names = [f"step {evaluation['step']}" for evaluation in evaluations]
    rows = [["accuracy, % [95%]", "count", "documents", *step_names, *(["paired gain"] if gain else [])]]
    sample_count = last_evaluation.get("samples", 1)
    mode_labels = {"reasoning": "reasoning", "empty_thought": "empty thought", "direct": "direct"}
    if sample_count > 1:
        mode_labels |= {"reasoning": "reasoning, Random@1", "pass_at_k": f"reasoning, Pass@{sample_count}"}
    for mode, label in mode_labels.items():
        for split, estimate in last_evaluation.get(mode, {}).items():
            cells = [format_estimate(evaluation[mode][split]) for evaluation in evaluations]
            cells += [format_estimate(gain[mode][split], "gain", "+")] if gain else []
            rows.append([f"{label}, {split}", str(estimate["positions"]), format_document_count(estimate), *cells])
    return rows


def build_mode_table(*evaluations: Mapping[str, Any]) -> Table:
    """Returns each mode's log-likelihood over all positions, and the paired differences between the modes."""
    rows = [["all positions [95%]", *(f"step {evaluation['step']}" for evaluation in evaluations)]]

    def add_row(label: str, results: list[Mapping[str, Any]], format_cell: Callable[[Mapping[str, Any]], str]) -> None:
        cells = [format_cell(get_widest_split(by_split)) for by_split in results]
        if set(cells) != {"-"}:
            rows.append([label, *cells])

    for mode in filter(evaluations[-1].__contains__, ("reasoning", *BASELINE_MODES)):
        add_row(
            f"{mode.replace('_', ' ')}, nats", [evaluation[mode] for evaluation in evaluations], format_log_likelihood
        )
    for mode in evaluations[-1].get("difference", ()):
        label, differences = f"reasoning less {mode.replace('_', ' ')}", [e["difference"][mode] for e in evaluations]
        add_row(f"{label}, points", differences, functools.partial(format_estimate, key="value", sign="+"))
        add_row(f"{label}, nats", differences, format_log_likelihood)
    losses = [evaluation.get("heldout_loss") for evaluation in evaluations]
    return rows + [["held-out loss, nats per token", *map(_format_loss, losses)]] * any(losses)


def build_source_table(evaluation: Mapping[str, Any]) -> Table:
    """Returns a row per source, if there are several."""
    modes = [mode for mode in ("reasoning", "direct") if mode in evaluation]
    rows = [
        [f"by source, step {evaluation['step']}", "count", *(f"{mode}, % [95%]" for mode in modes), "held-out loss"]
    ]
    for name, summary in evaluation.get("by_source", {}).items():
        estimates = [get_widest_split(summary[mode]) for mode in modes]
        rows.append(
            [
                name,
                str(estimates[0]["positions"]),
                *map(format_estimate, estimates),
                _format_loss(summary.get("heldout_loss")),
            ]
        )
    return rows if len(rows) > 2 else rows[:1]


def _format_loss(loss: float | None) -> str:
    return "-" if loss is None else f"{loss:.4f}"


def build_evaluation_tables(*evaluations: Mapping[str, Any]) -> list[Table]:
    tables = build_accuracy_table(*evaluations), build_mode_table(*evaluations), build_source_table(evaluations[-1])
    return [table for table in tables if len(table) > 1]


def build_compute_table(totals: Mapping[str, Mapping[str, float]]) -> Table:
    rows = [["compute", "model FLOPs", "hardware FLOPs", "model tokens", "hardware tokens", "device-hours"]]
    for stage, cost in totals.items():
        if cost["needed_flops"] or cost["executed_flops"]:
            flops = (f"{cost[f'{kind}_flops']:.2e}" for kind in ("needed", "executed"))
            tokens = (f"{cost[f'{kind}_tokens']:,.0f}" for kind in ("needed", "executed"))
            rows.append([stage, *flops, *tokens, f"{cost['device_hours']:.4f}"])
    return rows


def build_price_table(price: Mapping[str, Any]) -> Table:
    document_count = len(set(price["outcomes"]["document"]))
    title = f"step {price['step']}, {price['positions']} positions in {document_count} documents"
    rows = [[title, "accuracy, % [95%]", "minus the policy's", "FLOPs per token", "training FLOPs"]]
    for row in price["rows"]:
        difference = "" if row["name"] == price["policy"] else format_estimate(row["difference"], "value", "+")
        training_flops = f"{row['training_flops']:.2e}" if row["training_flops"] else "0"
        rows.append([row["name"], format_estimate(row), difference, f"{row['inference_flops']:.2e}", training_flops])
    return rows


def build_scaling_table(scaling: Mapping[str, Any]) -> Table:
    rows = [[f"P = A / C^alpha + P*, C in {scaling['unit']}", "A", "alpha [95%]", "P*, % [95%]", "R^2", "documents"]]
    for split, fit in scaling["splits"].items():
        alpha = "{value:.2f} [{low:.2f}, {high:.2f}]".format(**fit["alpha"])
        r_squared = "-" if fit["r_squared"] is None else f"{fit['r_squared']:.3f}"
        limit = format_estimate(fit["limit"], "value")
        rows.append([split, f"{fit['A']['value']:.3g}", alpha, limit, r_squared, format_document_count(fit)])
    return rows


def build_patterns_table(patterns: Mapping[str, Any]) -> Table:
    rows = [["responses, % [95%]", "next-token reasoning", "problem solving", "relative change", "documents"]]
    for pattern, row in patterns["kinds"].items():
        change = "-" if row["change"] is None else f"{row['change']:+.0%}"
        columns = row["next_token"], row["solving"]
        document_counts = " and ".join(map(format_document_count, columns))
        rows.append([pattern, *(format_estimate(column, "share") for column in columns), change, document_counts])
    return rows


def build_templates_table(comparison: Mapping[str, Any]) -> Table:
    accuracy_names = "Random@1, % [95%]", f"Pass@{comparison['samples']}, % [95%]"
    rows = [["template", *accuracy_names, "no prediction", "truncated", "documents"]]
    for name, result in comparison["templates"].items():
        accuracies = (format_estimate(get_widest_split(result[mode])) for mode in ("reasoning", "pass_at_k"))
        fractions = (f"{result[key]:.0%}" for key in ("format_failures", "truncated"))
        rows.append([name, *accuracies, *fractions, format_document_count(get_widest_split(result["reasoning"]))])
    return rows


def build_zeroshot_table(result: Mapping[str, Any]) -> Table:
    title = f"{result['questions']}, {result['mode']}, step {result['step']}"
    rows = [[title, "count", "accuracy, % [95%]", "truncated", "unparsed"]]
    for name, estimate in [*result["categories"].items(), ("overall", result["overall"])]:
        fractions = (f"{estimate[key]:.0%}" for key in ("truncated", "unparsed"))
        rows.append([name, str(estimate["count"]), format_estimate(estimate), *fractions])
    return rows


def build_speed_table(metrics_by_label: Mapping[str, Mapping[str, float]]) -> Table:
    """Returns a row per performance metric and a column per entry of `metrics_by_label`."""
    key_substrings = ("second", "mfu", "share", "occupancy", "gap", "response_tokens")
    rows = [["", *metrics_by_label]]
    for key in next(iter(metrics_by_label.values())):
        if any(substring in key for substring in key_substrings):
            rows.append([key, *(f"{metrics[key]:.4g}" for metrics in metrics_by_label.values())])
    return rows
