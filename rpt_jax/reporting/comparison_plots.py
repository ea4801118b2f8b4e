"""The figures of `compare`: accuracy against steps and against training FLOPs."""

import io
import itertools
import textwrap
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rpt_jax.reporting.comparison_tables import Comparison, format_option
from rpt_jax.terminal import quote_text

_X_LABELS = {"step": "step", "training_flops": "training compute, model FLOPs"}
_FILE_STEMS = {"step": "accuracy_by_step", "training_flops": "accuracy_by_flops"}
FIGURE_NAMES = [f"{stem}.{extension}" for stem in _FILE_STEMS.values() for extension in ("pdf", "png")]
_MAX_LEGEND_ROWS = 20
# Publishers reject the Type 3 fonts that are the default. A `$` in a label would start a formula.
_STYLE: Any = {"pdf.fonttype": 42, "text.parse_math": False, "text.usetex": False, "font.size": 9}


def render_figures(comparison: Comparison) -> Iterator[tuple[str, bytes]]:
    """Yields the name and content of each of `FIGURE_NAMES`."""
    for x_key, stem in _FILE_STEMS.items():
        with matplotlib.rc_context(_STYLE):
            figure, pdf, png = _plot_accuracy(comparison, x_key), io.BytesIO(), io.BytesIO()
            figure.savefig(png, format="png", dpi=200)
            figure.set_layout_engine("none")  # The layout is the slow part, and is done.
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        yield f"{stem}.pdf", pdf.getvalue()
        yield f"{stem}.png", png.getvalue()


def _plot_accuracy(comparison: Comparison, x_key: str) -> Figure:
    rows = comparison["rows"]
    labels = [_format_label(row["options"]) for row in rows[:_MAX_LEGEND_ROWS]]
    figure = Figure(figsize=(6.5, 3.2 + 0.17 * sum(label.count("\n") + 1 for label in labels)), layout="constrained")
    modes = [mode for mode in ("reasoning", "direct") if any(mode in row["curve"][0] for row in rows)]
    panels = figure.subplots(1, len(modes), sharey=True, squeeze=False)[0]
    for mode, panel in zip(modes, panels, strict=True):
        styles = itertools.cycle(itertools.product("os^D", range(10)))
        for row, (marker, color_index) in zip(rows, styles, strict=False):
            points = [(point[x_key], *point[mode].values()) for point in row["curve"] if mode in point]
            x, *estimates = np.reshape(points, (-1, 4)).T
            value, low, high = 100 * np.array(estimates)
            panel.plot(x, value, marker=marker, markersize=3, color=f"C{color_index}")
            panel.fill_between(x, low, high, color=f"C{color_index}", alpha=0.15, linewidth=0)
        panel.set(title=mode, xlabel=_X_LABELS[x_key])
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("held-out accuracy, %")
    if comparison["differing_keys"]:
        figure.legend(panels[0].lines[: len(labels)], labels, loc="outside lower center", frameon=False)
    return figure


def _format_label(options: dict[str, object]) -> str:
    text = ", ".join(f"{key}={format_option(value)}" for key, value in options.items())
    return textwrap.fill(quote_text(text)[1:-1], 90, max_lines=3)
