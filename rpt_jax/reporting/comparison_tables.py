"""The tables of `compare`, from the content of `compare.json`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from rpt_jax.evaluation.intervals import get_widest_split
from rpt_jax.reporting.tables import Table, format_estimate

Comparison = Mapping[str, Any]
# Each column's title, quantity and mode.
_COLUMNS = (
    ("reasoning, %", "accuracy", "reasoning"),
    ("less first row", "difference", "reasoning"),
    ("direct, %", "accuracy", "direct"),
    ("less first row", "difference", "direct"),
    ("reasoning less direct", "reasoning_less", "direct"),
)
_QUANTITIES = ("accuracy", "difference", "log_likelihood_difference", "reasoning_less")


def format_option(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def build_comparison_tables(comparison: Comparison) -> list[Table]:
    """Returns the table of all positions, and that by source if there are several. Each has the same columns."""
    rows = comparison["rows"]
    columns = [column for column in _COLUMNS if any(column[2] in row[column[1]] for row in rows)]
    header = [
        *comparison["differing_keys"],
        "source",
        "seeds",
        "step",
        *(title for title, _, _ in columns),
        "held-out loss",
    ]

    def build_row(row: Mapping[str, Any], source: str, summary: Mapping[str, Any]) -> list[str]:
        cells = [*map(format_option, row["options"].values()), source, str(row["seed_count"]), str(row["step"])]
        for _, quantity, mode in columns:
            is_empty = mode not in summary[quantity] or (quantity == "difference" and row is rows[0])
            sign = "" if quantity == "accuracy" else "+"
            cells.append("" if is_empty else format_estimate(get_widest_split(summary[quantity][mode]), "value", sign))
        initial, final = summary["heldout_loss"].values()
        return [
            *cells,
            "" if final is None else f"{final:.3f}" + ("" if initial is None else f" ({final - initial:+.3f})"),
        ]

    overall = [build_row(row, "all", row) for row in rows]
    by_source = [build_row(row, name, row["by_source"][name]) for name in rows[0]["by_source"] for row in rows]
    return [[header, *table] for table in (overall, by_source) if table]


def format_comparison_note(comparison: Comparison) -> str:
    note = (
        f"{comparison['positions']:,} positions in {comparison['documents']:,} documents. Intervals are 95%, count "
        "seeds and documents, and are not corrected for the number of comparisons. The held-out loss is a mean over "
        "seeds, with its change since step 0."
    )
    if any(row["seed_count"] == 1 for row in comparison["rows"]):
        note += " A row with one seed says nothing about the variation between seeds, which its intervals then omit."
    return note


def list_csv_rows(comparison: Comparison) -> Iterator[list[Any]]:
    """Yields the header, and a row per number. Accuracies are fractions."""
    yield [
        *comparison["differing_keys"],
        "seed_count",
        "step",
        "training_flops",
        "source",
        "quantity",
        "mode",
        "split",
        "value",
        "low",
        "high",
    ]
    for row in comparison["rows"]:
        labels = [*map(format_option, row["options"].values()), row["seed_count"], row["step"], row["training_flops"]]
        for source, summary in [("all", row), *row["by_source"].items()]:
            for quantity in _QUANTITIES:
                for mode, by_split in summary[quantity].items():
                    for split, estimate in by_split.items():
                        yield [*labels, source, quantity, mode, split, *estimate.values()]
            for name, loss in summary["heldout_loss"].items():
                yield [*labels, source, f"{name}_heldout_loss", "direct", "all", loss, None, None]
