"""SEVIR's CATALOG.csv, as published or as a spreadsheet saved it, and its standard split."""

from __future__ import annotations

import io
import re
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from openstl_llmdiff.core.errors import DataError
from openstl_llmdiff.data.samples import SPLITS

if TYPE_CHECKING:
    import pandas as pd

CUTS = np.array(["2019-01-01T00:00", "2019-06-01T00:00"], dtype="datetime64[s]")
SPLIT_RULE = "train <= 2019-01-01 00:00 < val <= 2019-06-01 00:00 < test"

COLUMNS = ["id", "file_name", "file_index", "img_type", "time_utc", "data_max", "pct_missing"]
RESTORE = "correct it, or download the catalog again"

# Whole-column formats: pandas' own inference would silently read 5/12 and 26/5 in different orders.
DATE_FORMATS = (
    "%m/%d/%y",
    "%d/%m/%y",
    "%y/%m/%d",
    "%m/%d/%Y",
    "%d/%m/%Y",
    "%Y/%m/%d",
    "%d/%b/%y",
    "%d %b %Y",
)
CLOCK_FORMATS = (" %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", "")
# How a cell with a fixed number of decimals shows 0, and also the few missing pixels of some real events.
ROUNDED_ZERO = r"0[.,]0{2,5}|0([.,]0{1,3})? ?%"


def split_of(times: pd.Series) -> np.ndarray:
    """The name of each UTC time's standard split. A time on a cut belongs to the earlier one."""
    return np.array(SPLITS)[np.searchsorted(CUTS, times.to_numpy(), side="left")]


class Catalog:
    """The VIL rows of a catalog. `rows` is indexed by line number and has `COLUMNS`, numbers parsed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        table = self._read_table()
        is_vil = table.img_type.str.lower() == "vil"
        self._require(table.img_type, is_vil | ~table.file_name.str.match(r"vil\b"), "vil, like its file")
        rows = table[is_vil]
        self._require(rows.id, rows.id != "", "an event's name")
        self._require(rows.file_name, rows.file_name != "", "a file's name")
        # Three decimals may be a thousands separator: 1.000 is not surely event 1.
        self._require(rows.file_index, rows.file_index.str.fullmatch(r"\d+([.,]00?)?"), "a plain integer")
        missing = self._numbers(rows.pct_missing.str.rstrip("% "))
        if missing.any():
            exact = ~rows.pct_missing.str.fullmatch(ROUNDED_ZERO)
            self._require(rows.pct_missing, exact, "an unrounded number, since only an exact 0 is kept")
        self.rows = rows.assign(
            file_name=rows.file_name.str.replace("\\", "/"),
            file_index=self._numbers(rows.file_index).astype(int),
            # SEVIR gives no data_max for an event that is all missing. Incomplete events are never used.
            data_max=self._numbers(rows.data_max.mask((missing != 0) & (rows.data_max == ""), "0")),
            pct_missing=missing,
        )

    def events(self, split: str | None) -> pd.DataFrame:
        """The complete, unrepeated events of a standard split, or of any date, in order of id."""
        rows = self.rows
        if split is not None and len(rows):
            rows = rows[self._splits() == split]
        return rows[rows.pct_missing == 0].drop_duplicates("id", keep=False).sort_values("id")

    def _read_table(self) -> pd.DataFrame:
        """`COLUMNS` as text, from below the header row, whose separator is the file's."""
        import pandas as pd

        try:
            text = self.path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise DataError(f"{self.path} cannot be read ({error.strerror}); check its access.") from error
        header = re.search(r"""(?im)^.*?(?:\bfile_name["' ]*([,;\t|])|([,;\t|])["' ]*file_name\b)""", text)
        if header is None:
            raise DataError(
                f"{self.path} has no header row with the columns {', '.join(COLUMNS)}; "
                "save it as CSV in UTF-8, or download the catalog again."
            )
        lines_above = text.count("\n", 0, header.start())
        try:
            table = pd.read_csv(
                io.StringIO(text[header.start() :]),
                sep=header[1] or header[2],
                header=None,
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except pd.errors.ParserError as error:
            raise DataError(
                f"{self.path} is not a regular table ({str(error).strip()}); {RESTORE}."
            ) from error
        table.index += lines_above + 1
        names = [name.strip().lower() for name in table.iloc[0]]
        for name in COLUMNS:
            if names.count(name) != 1:
                raise DataError(
                    f"{self.path} has {names.count(name)} columns named {name}, not 1; {RESTORE}."
                )
        return pd.DataFrame({name: table[names.index(name)].iloc[1:].str.strip() for name in COLUMNS})

    def _numbers(self, column: pd.Series) -> pd.Series:
        import pandas as pd

        numbers = pd.to_numeric(column.str.replace(",", "."), errors="coerce")
        self._require(column, numbers.notna(), "a number")
        return numbers

    def _splits(self) -> pd.Series:
        """Each row's split, if every way to read the times agrees on it."""
        import pandas as pd

        text = self.rows.time_utc
        readings = self._time_readings()
        first, *others = (pd.Series(split_of(times), text.index) for times in readings)
        for other in others:
            self._require(
                text, first == other, "a time whose day and month can be told apart (2019-05-12 18:30)"
            )
        on_cut_without_clock = readings[0].isin(CUTS) & ~text.str.contains(":")
        self._require(text, ~on_cut_without_clock, "a time of day, which decides the split on this date")
        return first

    def _time_readings(self) -> list[pd.Series]:
        """The UTC times under each format that fits the whole column."""
        import pandas as pd

        def parse(values: pd.Series, pattern: str) -> pd.Series:
            return pd.to_datetime(values, format=pattern, errors="coerce", utc=True).dt.tz_localize(None)

        text = self.rows.time_utc
        readings = [parse(text.str.removesuffix("UTC").str.strip(), "ISO8601")]
        if readings[0].isna().any():
            slashed = text.str.replace(r"[.-]", "/", regex=True).str.replace(r",?\s+", " ", regex=True)
            patterns = map("".join, product(DATE_FORMATS, CLOCK_FORMATS))
            fit_first_row = [pattern for pattern in patterns if parse(slashed.head(1), pattern).notna().all()]
            readings += [parse(slashed, pattern) for pattern in fit_first_row]
        best_reading = max(readings, key=pd.Series.count)
        self._require(text, best_reading.notna(), "a time like 2019-05-12 18:30")
        readings = [times for times in readings if times.notna().all()]
        # 12.05.19 might be in 2012. A file's year folder says which number is the year, and no more.
        year = self.rows.file_name.str.extract(r"/(\d{4})/", expand=False).astype(float)
        in_their_year = [times for times in readings if not ((times.dt.year - year).abs() > 1).any()]
        return in_their_year or readings

    def _require(self, column: pd.Series, valid: pd.Series, expected: str) -> None:
        if not valid.all():
            line = valid.idxmin()
            raise DataError(
                f"Line {line} of {self.path} has {column.name} {column[line]!r}, "
                f"where it needs {expected}; {RESTORE}."
            )
