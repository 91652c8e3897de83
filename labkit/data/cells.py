"""From a column of text to numbers, dates, truth values or tidy text."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import pandas as pd

TEXT = np.dtypes.StringDType()  # 16 bytes for a short cell, where a Python string takes 60

MISSING = {
    *("", "?", ".", "..", "...", "NA", "na", "N/A", "n/a", "N/a", "N.A.", "n.a.", "<NA>", "\\N"),
    *("NaN", "nan", "NAN", "-nan", "NaT", "NULL", "null", "Null", "(null)", "#N/A", "#NA"),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
}
DASHES = {"-", "--", "---", "–", "—", "−"}  # missing too, unless the column has "+" as well
NO_NUMBER = {"none", "nil", "missing", "unknown", "n.d.", "nd", "na", "n/a", "??", "*"} | DASHES
INFINITY = ("inf", "infinity")

CURRENCY = r"(?:US|R|A|C)?[$€£¥₹₩]"
UNIT = r"%|‰|°[CF]?|[mckµμ]?m[23]?|[mkµμ]?g|m?[lL]|m?s|min|h|lbs?|oz|ft|km/h|mph|kWh?|[KMGT]B"
NUMBER = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])?(?:(?P<before>{CURRENCY}) ?(?P<late_sign>-)?)?"
    r"(?P<digits>[.,]?\d(?:[\d.,]|[ '’](?=\d{3}(?!\d)))*)(?P<exponent>[eE][-+]?\d+)?"
    rf"(?: ?(?P<unit>{CURRENCY}|{UNIT})| (?P<word>[^\W\d_]{{1,12}}(?:/\w+)?))?"
    r"(?(open)\)|(?P<last_sign>-)?)",
    re.ASCII,
)
DIGITS = {  # by decimal mark; the digits before it may be grouped as 1,234,567 or as 12,34,567
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([, '’]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([. '’]\d{3})+)(,\d*)?"),
}
_TIME = r"(?:[T ]\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])? ?(?:Z|[-+]\d\d:?\d\d)?)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
CLEAR_DATE = re.compile(
    rf"(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?[ -]{_MONTH}[ -]\d{{4}}|{_MONTH} \d\d?,? \d{{4}}){_TIME}"
)
YEAR_LAST_DATE = re.compile(rf"(\d\d?)(?:[-/.](\d\d?)[-/.]\d{{4}}|/(\d\d?)/\d\d){_TIME}")


@dataclass
class Numbers:
    """A column that pandas has parsed already. Its text is read only if it is asked for."""

    values: np.ndarray
    mark: str  # the decimal mark that pandas was given
    sample: np.ndarray  # the text of some cells
    text: Callable[[], np.ndarray]


Cells = np.ndarray | Numbers  # a column that is still to be typed


def text_of(cells: Cells) -> np.ndarray:
    return cells.text() if isinstance(cells, Numbers) else cells


def tidy(text: str) -> str:
    """The text without stray spaces or invisible marks, and with accents in one form."""
    if not text.isascii():
        text = re.sub("[\ufeff\u200b]", "", re.sub("[\xa0\u2009\u202f]", " ", text))
        text = unicodedata.normalize("NFC", text)
    return text.strip("\0").strip()


def match_number(word: str) -> re.Match[str] | None:
    if not word.isascii():  # full-width digits, and the typographic minus
        word = unicodedata.normalize("NFKC", word).replace("−", "-").replace("–", "-")
    return NUMBER.fullmatch(word)


def is_missing(word: str) -> bool:
    return word in MISSING or word.lower() in NO_NUMBER


def is_date(word: str) -> bool:
    return bool(CLEAR_DATE.fullmatch(word) or YEAR_LAST_DATE.fullmatch(word))


def is_value(word: str) -> bool:
    """Whether a cell looks like a number or a date, rather than a name."""
    return match_number(word) is not None or is_date(word)


def numbers_of(words: Sequence[str], decimal: str) -> tuple[list[str], str] | None:
    """The words as Python writes numbers, and their common unit; None if they are not numbers."""
    numbers, units = [], set()
    for word in words:
        match = match_number(word)
        if match is None and word.lower().lstrip("+-") in INFINITY:
            numbers.append(word)
            continue
        if match is None or not DIGITS[decimal].fullmatch(match["digits"]):
            return None
        units.add((match["before"] or "") + (match["unit"] or match["word"] or ""))
        negative = match["open"] or "-" in match.group("sign", "late_sign", "last_sign")
        digits = re.sub(rf"[^\d{decimal}]", "", match["digits"]).replace(",", ".")
        numbers.append("-" * bool(negative) + digits + (match["exponent"] or ""))
    return (numbers, "".join(units)) if len(units) <= 1 else None


def _number_column(cells: np.ndarray, present: np.ndarray) -> pd.Series:
    """A column of plain numbers, in which whole ones stay exact. Other text is a ValueError."""
    try:
        whole = cells.astype(np.int64)
    except (ValueError, OverflowError):
        values = np.full(len(present), np.nan)
        values[present] = cells.astype(np.float64)
        return pd.Series(values)
    column = np.zeros(len(present), dtype=np.int64)
    column[present] = whole
    if present.all():
        return pd.Series(column)
    if np.abs(whole).max(initial=0) > 2**53:
        return pd.Series(pd.arrays.IntegerArray(column, ~present))
    return pd.Series(np.where(present, column, np.nan))


def _factorize(cells: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each cell's position among the distinct cells, and those, tidied."""
    codes, distinct = pd.factorize(cells.astype(object, copy=False))
    return codes, list(map(tidy, distinct))


def text_column(cells: Cells) -> pd.Series:
    return _text_column(*_factorize(text_of(cells)))


def _text_column(codes: np.ndarray, words: list[str]) -> pd.Series:
    marks = MISSING if "+" in words else MISSING | DASHES
    distinct = np.array([np.nan if word in marks else word for word in words], dtype=object)
    return pd.Series(distinct).take(codes).reset_index(drop=True)


@dataclass
class Reader:
    """Types the columns of one table, where each may settle how the others are to be read."""

    place: Callable[[int], str]  # names a row in a message
    decimal: str | None = None
    day_first: bool | None = None
    semicolons: bool = False  # usual where the comma is the decimal mark
    units: dict[str, str] = field(default_factory=dict)
    _marks: set[str] = field(default_factory=set)  # decimal marks that some column has proved
    _orders: set[bool] = field(default_factory=set)  # likewise for day_first

    def read(self, columns: Mapping[str, Cells]) -> dict[str, pd.Series]:
        parsed = {name: cells for name, cells in columns.items() if isinstance(cells, Numbers)}
        typed = {
            name: self._column(name, c.sample if isinstance(c, Numbers) else c, last=False)
            for name, c in columns.items()
        }
        in_doubt = any(column is None for name, column in typed.items() if name not in parsed)
        marks = self._marks or (set() if self.semicolons or in_doubt else {"."})
        for name, cells in parsed.items():
            if cells.values.dtype == int or marks == {cells.mark} == {self.decimal or cells.mark}:
                typed[name] = pd.Series(cells.values)
            else:
                typed[name] = self._column(name, cells.text(), last=False)
        for name in [name for name, column in typed.items() if column is None]:
            typed[name] = self._column(name, text_of(columns[name]), last=True)
        return cast(dict[str, pd.Series], typed)

    def _column(self, name: str, cells: np.ndarray, last: bool) -> pd.Series | None:
        """The typed column, or None to wait for the others, unless this is the `last` try."""
        if (plain := self._plain_numbers(cells)) is not None:
            return plain
        codes, words = _factorize(cells)
        first = next((word for word in words if not is_missing(word)), "")
        if not first:
            text = _text_column(codes, words)
            return text if text.notna().any() else pd.Series(np.full(len(cells), np.nan))
        if not is_value(first) and first.lower().lstrip("+-") not in (*INFINITY, "true", "false"):
            return _text_column(codes, words)
        present = np.array([not is_missing(word) for word in words])
        values = list(itertools.compress(words, present))

        def cite(word: str) -> str:
            row = int(np.argmax(codes == words.index(word)))
            return f"Column {name!r} has {word!r} in {self.place(row)}"

        if readings := {mark: found for mark in ".," if (found := numbers_of(values, mark))}:
            if (mark := self._decimal_mark(values, readings, cite, last)) is None:
                return None
            numbers, self.units[name] = readings[mark]
            column = _number_column(np.array(numbers, dtype=TEXT), present)
        elif all(map(is_date, values)):
            if (day_first := self._date_order(values, cite, last)) is None:
                return None
            dates = _dates(values, day_first)
            if (bad := np.flatnonzero(dates.isna())).size > len(dates) / 2:
                return _text_column(codes, words)  # codes that only look like dates
            if bad.size:
                raise ValueError(f"{cite(values[bad[0]])}, which is no real date. Fix it.")
            column = dates.set_axis(np.flatnonzero(present)).reindex(range(len(words)))
        elif all(word.lower() in ("true", "false") for word in words if word not in MISSING):
            truth = np.array([word.lower() == "true" for word in words])
            column = pd.Series(truth if present.all() else pd.arrays.BooleanArray(truth, ~present))
        else:
            return _text_column(codes, words)
        return column.take(codes).reset_index(drop=True)

    def _plain_numbers(self, cells: np.ndarray) -> pd.Series | None:
        """The usual column, read with no loop in Python."""
        if len(cells) and not re.fullmatch(r"[-+.\d\s?eE]*|NA", cells[0]):
            return None  # spares a column of text the passes below
        cells = cells.astype(TEXT, copy=False)
        present = (cells != "") & (cells != "NA") & (cells != "?")
        numbers = cells[present]
        try:
            column = _number_column(numbers, present)
        except ValueError:
            return None
        if (np.strings.find(numbers, "_") >= 0).any():  # Python would read 1_2 as 12
            return None
        points = np.strings.find(numbers, ".")
        if (points < 0).all():
            return column
        decimals = (np.strings.str_len(numbers).astype(np.int64) - points - 1)[points >= 0]
        if self.decimal == "," or (decimals == 3).all():  # the points may group thousands
            return None
        self._marks.add(".")
        return column

    def _decimal_mark(
        self,
        values: list[str],
        readings: dict[str, tuple[list[str], str]],
        cite: Callable[[str], str],
        last: bool,
    ) -> str | None:
        if len(readings) == 1:
            self._marks.update(readings)
            return next(iter(readings))
        pairs = zip(values, readings["."][0], readings[","][0])
        doubt = next((triple for triple in pairs if triple[1] != triple[2]), None)
        if doubt is None or self.decimal:
            return self.decimal or "."
        if not last:
            return None
        word, with_point, with_comma = doubt
        if "." in word and not self.semicolons and "," not in self._marks:
            return "."
        if len(self._marks) == 1:
            return next(iter(self._marks))
        raise ValueError(
            f"{cite(word)}, which could mean {with_point} or {with_comma}. Name the decimal mark: "
            "lk.read_table(path, decimal='.') or decimal=','."
        )

    def _date_order(self, values: list[str], cite: Callable[[str], str], last: bool) -> bool | None:
        if self.day_first is not None:
            return self.day_first
        matches = [match for word in values if (match := YEAR_LAST_DATE.fullmatch(word))]
        pairs = {match[0]: (int(match[1]), int(match[2] or match[3])) for match in matches}
        proofs = {
            first > 12: word for word, (first, second) in pairs.items() if max(first, second) > 12
        }
        if len(proofs) == 2:
            raise ValueError(
                f"{cite(proofs[True])}, with the day first, but also {proofs[False]!r}, with the "
                "month first. Write all dates in one way, best as 2024-01-31."
            )
        self._orders.update(proofs)
        doubts = [word for word, (first, second) in pairs.items() if first != second]
        if proofs or not doubts:
            return next(iter(proofs), True)
        if not last:
            return None
        if len(self._orders) == 1:
            return next(iter(self._orders))
        raise ValueError(
            f"{cite(doubts[0])}, where the day or the month may come first. Say which: "
            "lk.read_table(path, day_first=True) or day_first=False."
        )


def _dates(words: list[str], day_first: bool) -> pd.Series:
    """The words as dates: in UTC if they have an offset, and NaT if they are no real date."""

    def year_first(word: str) -> str:
        match = re.fullmatch(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?!\d)(.*)", word)
        if match is None:
            return word
        day, month = match.group(1, 2) if day_first else match.group(2, 1)
        century = "" if len(match[3]) == 4 else "20" if match[3] < "69" else "19"  # as in POSIX
        return f"{century}{match[3]}-{month:0>2}-{day:0>2}{match[4]}"

    texts = pd.Series([year_first(word) for word in words], dtype=object)
    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    if (other := dates.isna() & texts.str.contains("[A-SU-Ya-z]")).any():  # month names, AM, PM
        worded = pd.to_datetime(texts[other], format="mixed", errors="coerce", utc=True)
        dates = dates.fillna(worded.dt.as_unit("us"))
    return dates.dt.tz_localize(None)
