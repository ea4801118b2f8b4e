"""Tables as CSV, Markdown and LaTeX. No text of a cell becomes a formula, markup or a command."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from rpt_jax.reporting.tables import Table
from rpt_jax.terminal import quote_text

_LATEX_ESCAPES = {character: "\\" + character for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # After the end of a row, these two would be its arguments.
    "*": "{*}",
}
# LaTeX sets \@nodocument to \relax at \begin{document}.
_LATEX_START = r"""% Use \input in a paper, or compile this file on its own.
\def\rptjaxend{}
\expandafter\ifx\csname @nodocument\endcsname\relax\else
\documentclass{article}\usepackage[paperwidth=48cm,paperheight=30cm,margin=1cm]{geometry}
\def\rptjaxend{\end{document}}\begin{document}\fi
"""


def format_csv(rows: Sequence[Sequence[Any]]) -> str:
    """A spreadsheet evaluates a text that starts like a formula, even in quotes, so that gets an apostrophe."""
    writer = csv.writer(buffer := io.StringIO())
    for row in rows:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell) else cell for cell in row
        )
    return buffer.getvalue()


def format_markdown(tables: Sequence[Table], label_count: int, note: str) -> str:
    """The first `label_count` columns are text, and the others numbers."""
    parts = []
    for header, *rows in tables:
        alignments = ["---" if index < label_count else "---:" for index in range(len(header))]
        lines = [list(map(_escape_markdown, row)) for row in (header, *rows)]
        parts.append("".join(f"| {' | '.join(line)} |\n" for line in (lines[0], alignments, *lines[1:])))
    return "\n".join([*parts, _escape_markdown(note) + "\n"])


def format_latex(tables: Sequence[Table], label_count: int, note: str) -> str:
    """The tables need no package, and the note is a comment for their caption."""
    parts = []
    for table in tables:
        header, *rows = (" & ".join(map(_escape_latex, row)) + " \\\\\n" for row in table)
        columns = ("l" * label_count).ljust(len(table[0]), "r")
        parts.append(
            f"\\begin{{tabular}}{{{columns}}}\n\\hline\n{header}\\hline\n{''.join(rows)}\\hline\n\\end{{tabular}}\n"
        )
    return _LATEX_START + f"% {note}\n" + "\n\\medskip\n".join(parts) + "\\rptjaxend\n"


def _escape_markdown(text: str) -> str:
    """Brackets around numbers stay as they are. They make no link unless a parenthesis follows, which is escaped."""
    text = re.sub(r"([\\`*_(|~$:@!])", r"\\\1", quote_text(text)[1:-1])
    return text.replace("&", "&amp;").replace("<", "&lt;").replace("www.", r"www\.")


def _escape_latex(text: str) -> str:
    text = "".join(
        _LATEX_ESCAPES.get(character) or _replace_missing_glyph(character) for character in quote_text(text)[1:-1]
    )
    text = re.sub(r"(?<![\w.-])-(?=\d)", "$-$", text)
    return re.sub("-(?=-)", "-{}", text)  # Two hyphens would be a dash.


def _replace_missing_glyph(character: str) -> str:
    """pdfLaTeX's default fonts have ASCII and the accented letters of Latin-1. Any other character is an error."""
    is_accented_letter = "\xc0" <= character <= "\xff" and unicodedata.normalize("NFD", character)[0].isascii()
    return (
        character
        if character.isascii() or is_accented_letter
        else rf"\textless{{}}U+{ord(character):04X}\textgreater{{}}"
    )
