"""A table as Markdown, CSV, LaTeX and aligned text, in which text stays text."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from openstl_llmdiff.core.text import csv_text, one_line
from openstl_llmdiff.evaluation.specs import display_spec
from openstl_llmdiff.reporting import latex

# Addresses are among these, since viewers make links of them.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$@]|:(?=//)|(?<=www)\.")


@dataclass(frozen=True)
class Number:
    """A printed value, which needs no escaping."""

    text: str
    bold: bool = False


Cell = str | Number


@dataclass(frozen=True)
class Table:
    """A table of a report. Its title, caption, header and text cells are plain text."""

    title: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]

    def markdown(self) -> str:
        """Return the header and rows as a Markdown table."""
        header, *rows = self._lines(markdown_text, bold="**%s**")
        rule = ["---:" if is_number else "---" for is_number in self._number_columns()]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def csv(self) -> str:
        """Return the header and rows as CSV."""
        file = io.StringIO()
        csv.writer(file, lineterminator="\n").writerows(self._lines(csv_text, bold="%s"))
        return file.getvalue()

    def latex(self) -> str:
        """Return the table and its caption as LaTeX floats."""
        header, *rows = self._lines(_latex_text, bold=r"\textbf{%s}")
        return latex.floats(_latex_text(self.caption), header, rows, self._number_columns())

    def text(self) -> str:
        """Return the header and rows in aligned columns, for a terminal."""
        lines = self._lines(one_line, bold="%s")
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = []
        for name, *values in lines:
            cells = [name.ljust(widths[0]), *map(str.rjust, values, widths[1:])]
            aligned.append("   ".join(cells).rstrip())
        return "\n".join(aligned)

    def _number_columns(self) -> list[bool]:
        return [isinstance(cell, Number) for cell in self.rows[0]]

    def _lines(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        def show(cell: Cell) -> str:
            if isinstance(cell, str):
                return escape(cell)
            return bold % cell.text if cell.bold else cell.text

        lines: list[Sequence[Cell]] = [self.header, *self.rows]
        return [[show(cell) for cell in line] for line in lines]


def labels(keys: Iterable[str]) -> list[str]:
    """Return the scores' names in tables."""
    return [display_spec(key).label for key in keys]


def score_cell(scores: Mapping[str, float], key: str) -> Number:
    """Return one of `scores` as its spec prints it. The cell is empty if there is no such score."""
    return Number(display_spec(key).format(scores.get(key)))


def ranked_cells(key: str, values: Sequence[float | None]) -> list[Number]:
    """Return several forecasts' values of one score, with the best bold if either way is better."""
    spec = display_spec(key)
    defined = [value for value in values if value is not None and not math.isnan(value)]
    best = None
    if defined and spec.lower_is_better is not None:
        best = spec.format(min(defined) if spec.lower_is_better else max(defined))
    return [Number(text, bold=text == best) for text in map(spec.format, values)]


def markdown_text(text: str) -> str:
    """Escape text for the middle of a Markdown line."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", one_line(text))


def _latex_text(text: str) -> str:
    return latex.escape(one_line(text))
