"""A table as Markdown, CSV and LaTeX, in which text stays text."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass

from openstl_llmdiff.reporting import latex


@dataclass(frozen=True)
class Number:
    """A printed value, which needs no escaping."""

    text: str
    bold: bool = False


Cell = str | Number


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]

    def markdown(self) -> str:
        header, *rows = self._cells(markdown_text, "**%s**")
        rule = ["---:" if is_number else "---" for is_number in self._number_columns()]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def csv(self) -> str:
        file = io.StringIO()
        csv.writer(file, lineterminator="\n").writerows(self._cells(_csv_text, "%s"))
        return file.getvalue()

    def latex(self) -> str:
        header, *rows = self._cells(lambda text: latex.escape(one_line(text)), r"\textbf{%s}")
        return latex.floats(latex.escape(one_line(self.caption)), header, rows, self._number_columns())

    def _number_columns(self) -> list[bool]:
        return [isinstance(cell, Number) for cell in self.rows[0]]

    def _cells(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        def show(cell: Cell) -> str:
            if isinstance(cell, str):
                return escape(cell)
            return bold % cell.text if cell.bold else cell.text

        return [list(map(show, self.header)), *(list(map(show, row)) for row in self.rows)]


def one_line(text: str) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())


def markdown_text(text: str) -> str:
    """For the middle of a line. Addresses are broken too, since viewers make links of them."""
    return re.sub(r"[\\`*_\[\]<>|&~$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", one_line(text))


def _csv_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = one_line(text)
    return "'" + text if text.startswith(("=", "+", "-", "@")) else text
