"""The `compare` command. It reads run directories only, so it can run beside the training."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from rpt_jax import files, terminal
from rpt_jax.comparison.results import build_comparison
from rpt_jax.comparison.runs import read_runs
from rpt_jax.errors import UserError
from rpt_jax.reporting import table_formats
from rpt_jax.reporting.comparison_plots import FIGURE_NAMES, render_figures
from rpt_jax.reporting.comparison_tables import build_comparison_tables, format_comparison_note, list_csv_rows
from rpt_jax.storage import ownership

logger = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]
_TABLE_NAMES = ("compare.csv", "compare.md", "compare.tex")


def compare(workdirs: PathLike | Sequence[PathLike], output_directory: PathLike = "comparison") -> dict[str, Any]:
    """Writes tables and figures with a row per config of the runs or sweeps in `workdirs`. Returns `compare.json`."""
    if not (names := [workdirs] if isinstance(workdirs, str | os.PathLike) else workdirs):
        raise UserError("workdirs is empty. Give the directories of runs or of a sweep.")
    directory = files.as_path(output_directory)
    json_path = directory / "compare.json"
    ownership.check_replaceable(json_path)
    if not json_path.exists():  # It is written first.
        paths = (directory / name for name in (*_TABLE_NAMES, *FIGURE_NAMES))
        ownership.check_no_foreign_files(path for path in paths if path.exists())
    comparison = build_comparison(list(read_runs(map(files.as_path, names))))
    tables, note = build_comparison_tables(comparison), format_comparison_note(comparison)
    label_count = len(comparison["differing_keys"]) + 1
    texts = (
        table_formats.format_csv(list(list_csv_rows(comparison))),
        table_formats.format_markdown(tables, label_count, note),
        table_formats.format_latex(tables, label_count, note),
    )
    files.write_json(json_path, comparison)
    for name, text in zip(_TABLE_NAMES, texts, strict=True):
        files.write_atomically(directory / name, text.encode(errors="backslashreplace"))
    for name, content in render_figures(comparison):
        files.write_atomically(directory / name, content)
    for table in tables:
        logger.info(f"\n{terminal.format_table(table)}")
    logger.info(f"\n{note}\n\nWritten to {directory}")
    return files.read_json(json_path)
