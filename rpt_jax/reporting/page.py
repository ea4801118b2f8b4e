"""Renders a self-contained HTML report of one or more runs. It has no JavaScript, and all text is escaped."""

import base64
import contextlib
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import jinja2
import numpy as np
from matplotlib.colors import to_hex

from rpt_jax.config.options import ENTROPY_TOP_K, flatten_config
from rpt_jax.errors import UserError
from rpt_jax.evaluation.intervals import get_widest_split
from rpt_jax.evaluation.price import recompute_price
from rpt_jax.evaluation.scaling import fit_scaling
from rpt_jax.evaluation.summaries import recompute_intervals, summarize_outcomes
from rpt_jax.reporting import plots, tables
from rpt_jax.reporting.verdict import build_verdict, select_examples
from rpt_jax.storage.compute_log import read_totals, read_training_flops
from rpt_jax.storage.run_directory import RunDirectory

_MAX_ROLLOUT_STEPS = 8
_MAX_GROUPS_PER_STEP = 4
_MAX_TEXT_LENGTH = 6000
_WHITESPACE_SYMBOLS = {
    " ": "\N{OPEN BOX}",
    "\n": "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}",
    "\t": "\N{RIGHTWARDS ARROW TO BAR}",
}


def render_page(directories: Sequence[RunDirectory]) -> str:
    """Returns the HTML of the report, with the runs in `directories` overlaid in each plot."""
    runs = [_read_run(directory, run_index) for run_index, directory in enumerate(directories)]
    if len({run["name"] for run in runs}) < len(runs):
        runs = [run | {"name": str(directory.path)} for run, directory in zip(runs, directories, strict=True)]
    plot_functions: dict[str, Callable[[Any], bytes]] = {
        "metrics": plots.plot_learning_curves,
        "evaluations": plots.plot_accuracy_curves,
        "scaling": plots.plot_scaling_curves,
        "price": plots.plot_price_points,
    }
    images = {
        key: base64.b64encode(plot([run[key] for run in runs])).decode()
        for key, plot in plot_functions.items()
        if any(run[key] for run in runs)
    }
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    environment.filters |= {"show_whitespace": _show_whitespace, "format_opacity": _format_opacity}
    template = environment.get_template("page.html")
    return template.render(runs=runs, images=images, config_table=_build_config_table(runs))


def _show_whitespace(text: str, keep_layout: bool = False) -> str:
    """Returns `text`, truncated in the middle if long, with symbols for whitespace and escapes for control characters.

    With `keep_layout`, spaces stay spaces and a line break follows each newline symbol.
    """
    if len(text) > _MAX_TEXT_LENGTH:
        text = f"{text[: _MAX_TEXT_LENGTH // 2]} [...] {text[-_MAX_TEXT_LENGTH // 2 :]}"
    symbols = _WHITESPACE_SYMBOLS
    if keep_layout:
        symbols = symbols | {" ": " ", "\n": symbols["\n"] + "\n"}
    return "".join(
        symbols.get(character) or (character if character.isprintable() else json.dumps(character)[1:-1])
        for character in text
    )


def _format_opacity(entropy: float | None) -> str:
    """Returns the CSS opacity of the highlight for a token with `entropy`."""
    return f"{0.85 * ((entropy or 0) / math.log(ENTROPY_TOP_K)) ** 2:.2f}"


def _read_run(directory: RunDirectory, run_index: int) -> dict[str, Any]:
    """Returns the template context of one run. `run_index` selects its color."""
    config = directory.config.read_config()
    metrics = directory.read_metrics()
    series = list(map(recompute_intervals, directory.read_evaluation_series()))
    patterns = directory.read_result("patterns")
    templates = directory.read_result("templates")
    zeroshot = directory.read_zeroshot_results()
    price = directory.read_result("price")
    compute_totals = read_totals(directory)
    if not (config or series or patterns or templates or zeroshot):
        raise UserError(f"{directory.path} holds no run. Pass the directory that was the run's --workdir.")

    if price:
        price = recompute_price(price)
    if templates:
        for result in templates["templates"].values():
            result |= summarize_outcomes(result["outcomes"])
    scaling = None
    with contextlib.suppress(UserError):  # Too few evaluations.
        scaling = fit_scaling(max(series, key=len, default=[]), metrics, config.get("seed", 0))
    latest_series = series[0] if series else []
    first_and_last_evaluations = latest_series[:1] + latest_series[1:][-1:]
    return {
        "name": directory.path.name,
        "color": to_hex(f"C{run_index}"),
        "config": flatten_config(config),
        "metrics": metrics,
        **(_summarize_last_evaluation(directory, latest_series, metrics) if latest_series else {}),
        "evaluations": series,
        "scaling": scaling,
        "price": price,
        "tables": {
            "price": [tables.build_price_table(price)] if price else [],
            "compute": [tables.build_compute_table(compute_totals)] if compute_totals["total"]["needed_flops"] else [],
            "accuracy": tables.build_evaluation_tables(*first_and_last_evaluations) if series else [],
            "scaling": [tables.build_scaling_table(scaling)] if scaling else [],
            "patterns": [tables.build_patterns_table(patterns)] if patterns else [],
            "templates": [tables.build_templates_table(templates)] if templates else [],
            "zeroshot": list(map(tables.build_zeroshot_table, zeroshot)),
        },
        "document": directory.read_result("document"),
        "rollouts": _read_example_rollouts(directory),
    }


def _summarize_last_evaluation(
    directory: RunDirectory, series: Sequence[dict[str, Any]], metrics: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    evaluation = series[-1]
    training_flops = read_training_flops(directory, min(evaluation["step"], len(metrics)))
    return {
        "step": evaluation["step"],
        "sample": get_widest_split(evaluation["reasoning"]),
        "verdict": build_verdict(series, training_flops),
        "examples": select_examples(directory.read_position_records(evaluation)),
    }


def _read_example_rollouts(directory: RunDirectory) -> dict[int, list[dict[str, Any]]]:
    """Returns the rollouts of the first groups of up to `_MAX_ROLLOUT_STEPS` evenly spaced steps, keyed by step."""
    steps = directory.list_rollout_steps()
    if not steps:
        return {}
    selected_steps = sorted({steps[round(index)] for index in np.linspace(0, len(steps) - 1, _MAX_ROLLOUT_STEPS)})
    return {
        step: [rollout for rollout in directory.read_rollouts(step) if rollout["group"] < _MAX_GROUPS_PER_STEP]
        for step in selected_steps
    }


def _build_config_table(runs: Sequence[dict[str, Any]]) -> tables.Table:
    """Returns every option of a single run, or the options that differ between several `runs`."""
    keys = dict.fromkeys(key for run in runs for key in run["config"])
    rows = [[key, *(str(run["config"].get(key, "-")) for run in runs)] for key in keys]
    return [
        ["option", *(run["name"] for run in runs)],
        *(row for row in rows if len(runs) == 1 or len(set(row[1:])) > 1),
    ]
