"""A file or a DataFrame as one kind of table, which can say where each of its rows came from."""

from __future__ import annotations

import difflib
import inspect
import os
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import pandas as pd

from labkit.data import table_files
from labkit.data.cells import TEXT, Cells, Reader, text_column
from labkit.data.table_layout import column_names, find_table

Table = table_files.File | pd.DataFrame | pd.Series | Mapping[str, Any] | list[Mapping[str, Any]]

PLAIN_LABEL = re.compile(r"-?(0|[1-9]\d{0,17})([.,](0|\d*[1-9]))?|true|false", re.IGNORECASE)


@dataclass
class Source:
    columns: Mapping[str, Cells | pd.Series]  # still to be typed, or typed already
    index: pd.Index
    lines: np.ndarray | None = None  # of a file
    notes: list[str] = field(default_factory=list)
    semicolons: bool = False
    categorical: set[str] = field(default_factory=set)  # by a DataFrame's own dtypes
    units: dict[str, str] = field(default_factory=dict)  # found beside the numbers by `typed`

    def place(self, position: int) -> str:
        if self.lines is None:
            return f"row {self.index[position]}"
        return f"line {self.lines[position]}"

    def find(self, name: object, role: str) -> str:
        """The column of that name, or an error with the nearest names."""
        [wanted] = column_names([name])
        if wanted in self.columns:
            return wanted
        folded = {column.casefold(): column for column in self.columns}
        close = difflib.get_close_matches(wanted.casefold(), folded, cutoff=0.6)
        close += [column for column in folded if wanted.casefold() in column]
        nearest = [folded[column] for column in dict.fromkeys(close)][:3]
        raise ValueError(
            f"The table has no column {wanted!r} ({role}). "
            + (f"The nearest: {listed(nearest)}." if nearest else f"It has {listed(self.columns)}.")
        )

    def holds_codes(self, name: str) -> bool:
        """Whether typing would change how a column's labels are written, as from 007 to 7."""
        cells = self.columns[name]
        if isinstance(cells, pd.Series) or self.lines is None:
            return isinstance(cells, np.ndarray)  # a DataFrame's strings were meant as strings
        words = text_column(cells).dropna().unique()
        return not all(PLAIN_LABEL.fullmatch(word) for word in words)

    def typed(
        self,
        *,
        keep_text: Collection[str] = (),
        decimal: str | None = None,
        day_first: bool | None = None,
    ) -> pd.DataFrame:
        """The table, with rows numbered from 0."""
        reader = Reader(self.place, decimal, day_first, self.semicolons, self.units)
        text = {name: c for name, c in self.columns.items() if not isinstance(c, pd.Series)}
        typed = reader.read({name: c for name, c in text.items() if name not in keep_text})
        typed |= {name: text_column(c) for name, c in text.items() if name in keep_text}
        return pd.DataFrame(
            {name: typed.get(name, column) for name, column in self.columns.items()}, copy=False
        )


def listed(names: Iterable[object], limit: int = 20) -> str:
    names = list(names)
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + rest


def open_source(source: Table) -> Source:
    """Open a path, an open file, a DataFrame, or what makes one: columns by name, or rows."""
    if isinstance(source, pd.Series):
        source = source.to_frame().T
    elif isinstance(source, Mapping):
        one_row = all(np.ndim(value) == 0 for value in source.values())
        source = pd.DataFrame([source] if one_row else dict(source))
    elif isinstance(source, list) and source and isinstance(source[0], Mapping):
        source = pd.DataFrame(source)
    if isinstance(source, pd.DataFrame):
        return _open_frame(source)
    return open_file(cast(table_files.File, source))


def open_file(
    path: table_files.File,
    *,
    separator: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    header_line: int | None = None,
) -> Source:
    content = table_files.read_bytes(path)
    notes: list[str] = []
    doubts: list[str] = []
    rows: table_files.Text | list[table_files.Row]
    if content.startswith(b"PK\x03\x04"):
        rows, sheet = table_files.sheet_rows(content, sheet)
        notes.append(f"Read from the sheet {sheet!r}.")
    elif sheet is not None:
        raise ValueError(f"sheet={sheet!r} was given, but the file is text and has no sheets.")
    else:
        rows = table_files.open_text(content, encoding, separator, doubts)
        separator = rows.separator
    columns, lines = find_table(rows, header_line, doubts)
    name = f"{os.path.basename(path)}: " if isinstance(path, str | os.PathLike) else ""
    for doubt in doubts:
        warn(name + doubt)
    return Source(columns, pd.RangeIndex(len(lines)), lines, notes + doubts, separator == ";")


def warn(message: str) -> None:
    """Warn at the user's own line, since Python shows a warning only once for each line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("labkit."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _open_frame(frame: pd.DataFrame) -> Source:
    table_files.check_size(*frame.shape)
    names = column_names(
        " ".join(map(str, name)) if isinstance(name, tuple) else name for name in frame.columns
    )
    columns = {name: _from_series(name, column) for name, (_, column) in zip(names, frame.items())}
    labels = {n for n, dtype in zip(names, frame.dtypes) if isinstance(dtype, pd.CategoricalDtype)}
    return Source(columns, frame.index, categorical=labels)


def _from_series(name: str, column: pd.Series) -> np.ndarray | pd.Series:
    column = column.reset_index(drop=True)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if column.dtype == object:
        column = column.infer_objects()
    if column.dtype.kind == "m":
        return column.dt.total_seconds()
    if column.dtype.kind == "M":
        return pd.to_datetime(column, utc=True).dt.tz_localize(None)
    if column.dtype.kind in "biuf":
        return column.copy()
    values = column.astype(object).where(column.notna(), "").tolist()
    for value in values:
        if isinstance(value, list | tuple | dict | set | np.ndarray | complex):
            raise ValueError(
                f"Column {name!r} holds a {type(value).__name__} in a cell. A cell must be one "
                "number, date or text: spread it over several columns, or drop the column."
            )
    return np.array([v if type(v) is str else table_files.as_text(v) for v in values], dtype=TEXT)
