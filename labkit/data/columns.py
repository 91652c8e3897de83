"""How one column of a table becomes numbers for a model: learned once, then only applied."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from labkit.data.cells import is_date, is_missing, numbers_of

Place = Callable[[int], str]  # names the row that has this label in a column's index

MAX_CATEGORIES = 1000
SAMPLE = 2000  # cells that are enough to tell what a column is meant to hold
FEW = 20  # up to so many different texts are categories, even if no two rows share one
ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|index|idx|row|key|no|nr|number)\W*$|^unnamed|^#$)|[a-z]I[Dd]$"
)


@dataclass
class Number:
    """A column encoded as (value - mean) / scale, with `fill` in gaps. Dates count in days."""

    name: str
    fill: float
    mean: float
    scale: float
    dates: bool = False
    unit: str = ""
    zero_or_one: bool = False  # a target that is left as it is

    @classmethod
    def learn(cls, column: pd.Series, place: Place, unit: str = "") -> Number:
        values = _floats(column, place)
        fill = float(np.nanmedian(values))
        values[np.isnan(values)] = fill
        # Dividing by a power of two is exact, and keeps the squares finite.
        size = 2.0 ** (math.frexp(np.abs(values).max())[1] - 1)
        mean, scale = size * float((values / size).mean()), size * float((values / size).std())
        return cls(str(column.name), fill, mean, scale or 1.0, column.dtype.kind == "M", unit)

    @property
    def features(self) -> list[str]:
        return [self.name]

    def write(self, column: pd.Series, place: Place, out: np.ndarray) -> None:
        """Fill `out`, [rows, 1]."""
        if (
            column.notna().any()
            and not is_text(column)
            and (column.dtype.kind == "M") != self.dates
        ):
            then, now = ("dates", "numbers") if self.dates else ("numbers", "dates")
            raise ValueError(f"Column {self.name!r} held {then} in training, but has {now} here.")
        values = _floats(column, place)
        out[:, 0] = (np.where(np.isnan(values), self.fill, values) - self.mean) / self.scale

    def restore(self, values: np.ndarray) -> np.ndarray:
        values = values * self.scale + self.mean
        return pd.to_datetime(values, unit="D").round("s").to_numpy() if self.dates else values


@dataclass
class Category:
    """A one-hot column. A gap, or a value that training did not see, is all zeros."""

    name: str
    values: list[Any]
    dates: bool = False

    @classmethod
    def learn(cls, column: pd.Series, merge_spellings: bool) -> Category:
        counts = column.value_counts(sort=False)
        if len(counts) > MAX_CATEGORIES:
            raise ValueError(
                f"Column {column.name!r} has {len(counts):,} different values, and the limit is "
                f"{MAX_CATEGORIES:,} categories. Group the rare ones, or drop the column."
            )
        commonest_first = sorted(counts.items(), key=lambda item: (-item[1], str(item[0])))
        by_spelling: dict[object, Any] = {}
        for value, _ in commonest_first:
            by_spelling.setdefault(_spelling(value) if merge_spellings else value, _plain(value))
        return cls(str(column.name), sorted(by_spelling.values()), column.dtype.kind == "M")

    @property
    def features(self) -> list[str]:
        return [f"{self.name}={value}" for value in self.values]

    def codes(self, column: pd.Series) -> np.ndarray:
        """Each row's position in `values`, or -1."""
        codes, distinct = pd.factorize(column)
        exact = {str(value): code for code, value in enumerate(self.values)}
        alike = {_meaning(value): code for code, value in enumerate(self.values)}
        known = [exact.get(str(_plain(v)), alike.get(_meaning(v), -1)) for v in distinct]
        return np.array([*known, -1], dtype=np.int64)[codes]  # a gap's code is -1

    def write(self, column: pd.Series, place: Place, out: np.ndarray) -> None:
        """Set one of each row's zeros in `out`, [rows, values], to 1."""
        codes = self.codes(column)
        rows = np.flatnonzero(codes >= 0)
        out[rows, codes[rows]] = 1

    def restore(self, codes: np.ndarray) -> np.ndarray:
        text = isinstance(self.values[0], str)
        return np.array(self.values, dtype=object if text else None)[codes]


Column = Number | Category


def is_text(column: pd.Series) -> bool:
    return column.dtype.kind not in "biufM"


def _plain(value: object) -> object:
    """A category as JSON can hold it; 3.0 is 3, since one gap makes a whole column float."""
    if isinstance(value, pd.Timestamp):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _spelling(value: object) -> object:
    """A key that is the same for `Cat`, `cat` and `cat.`, but not for codes like `Aa` and `aa`."""
    if not isinstance(value, str):
        return value
    folded = " ".join(unicodedata.normalize("NFKC", value).casefold().removesuffix(".").split())
    return folded if len(folded) > 2 or folded == "no" else value


def _meaning(value: object) -> object:
    """A key that also joins `07` and 7, or `TRUE` and True: another file may type them so."""
    text = str(_plain(value))
    return float(text) if re.fullmatch(r"-?\d{1,15}(\.\d+)?", text) else _spelling(text)


def _floats(column: pd.Series, place: Place) -> np.ndarray:
    if is_text(column) and column.notna().any():
        raise ValueError(_not_numbers(column, place) + " Fix it, or leave the cell empty.")
    if column.dtype.kind == "M":
        column = (column - pd.Timestamp("1970-01-01").as_unit("s")) / pd.Timedelta(days=1)
    values = column.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)
    if np.isinf(values).any():
        row = column.index[int(np.isinf(values).argmax())]
        raise ValueError(
            f"Column {column.name!r} has an infinite value in {place(row)}. Put a number there, "
            "or leave the cell empty."
        )
    return values


def _styles(word: str) -> set[tuple[str, str]]:
    """The decimal marks with which a cell is a number, each with its unit; or that it is a date."""
    if is_date(word):
        return {("date", "")}
    return {(mark, reading[1]) for mark in ".," if (reading := numbers_of([word], mark))}


def _not_numbers(column: pd.Series, place: Place) -> str:
    """Name the first cell that is not written as most of the column's values are."""
    first_rows = column.dropna().drop_duplicates()
    cells = [cell for cell in zip(first_rows.index, first_rows) if not is_missing(cell[1])]
    votes = Counter(style for _, word in cells[:SAMPLE] for style in sorted(_styles(word)))
    usual = max(votes, key=votes.__getitem__, default=(".", ""))
    odd = (cell for cell in cells if usual not in _styles(cell[1]))
    row, word = next(odd, (first_rows.index[0], first_rows.iloc[0]))
    return (
        f"Column {column.name!r} should hold {'dates' if usual[0] == 'date' else 'numbers'}, all "
        f"written alike, but {place(row)} has {word!r}."
    )


def check_text(column: pd.Series, place: Place) -> None:
    """Refuse a column of numbers or dates that a few stray cells have turned into text."""
    words = [word for word in column.dropna().iloc[:SAMPLE] if not is_missing(word)]
    styles = {word: _styles(word) for word in set(words)}
    values = sum(bool(styles[word]) for word in words)
    bare = sum(any(not unit for _, unit in styles[word]) for word in words)
    few_strays = bare > len(words) / 2 and sum(not style for style in styles.values()) <= 5
    if few_strays or len(styles) > FEW and values >= 0.9 * len(words):
        raise ValueError(
            f"{_not_numbers(column, place)} Fix it or leave the cell empty; or, if these are "
            f"categories, say categorical=[{column.name!r}]."
        )


def looks_like_ids(column: pd.Series) -> bool:
    """Whether text hardly repeats, or whole numbers count the rows or are named as ids."""
    present = column.dropna()
    distinct = present.nunique()
    if is_text(column):
        return distinct > FEW and distinct > len(present) / 2
    if column.dtype.kind not in "iuf" or distinct < 3 or (present % 1 != 0).any():
        return False
    if distinct < len(present):
        return distinct > max(FEW, len(present) / 3) and bool(ID_NAME.search(str(column.name)))
    stride = float(np.median(np.diff(np.sort(present.to_numpy(dtype=np.float64)))))
    counts_rows = float(present.max()) - float(present.min()) < 1.1 * distinct * stride
    return (counts_rows and distinct >= 10) or bool(ID_NAME.search(str(column.name)))
