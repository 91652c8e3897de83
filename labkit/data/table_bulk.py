"""Long files at the speed of pandas, whose parser gets the rows that leave nothing to decide."""

from __future__ import annotations

import functools
import io
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from labkit.data.cells import MISSING, NO_NUMBER, Cells, Numbers, is_missing
from labkit.data.table_files import Row, Text, check_size, split_rows

NEWLINE, SPACE, QUOTE = b'\n "'
# Before version 3.1, pandas rounds the last digit of a float wrongly unless it is told not to.
OLD_PANDAS = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
EXACT: dict[str, Any] = {"float_precision": "round_trip"} if OLD_PANDAS else {}


class Bulk:
    """The rows of a text below its header, located without splitting them into cells.

    A row is regular if it has as many cells as the header, and is neither blank nor like the
    header. pandas pads short rows and counts no lines, so it is trusted with the others only once
    `find_table` has checked them.
    """

    def __init__(self, text: Text, header: Row, first_line: int) -> None:
        """Locate the rows. Raise ValueError if quotes or spaces make it unclear where cells end."""
        self.text, self.width = text, len(header[1])
        if text.separator == " " or not text.separator.isascii() or b"\0" in text.content:
            raise ValueError("pandas would split this text in another way.")
        separator, codes = ord(text.separator), np.frombuffer(text.content, np.uint8)
        start = sum(map(len, itertools.islice(io.BytesIO(text.content), first_line - 1)))
        body = codes[start:]
        newlines, is_separator = np.flatnonzero(body == NEWLINE), body == separator
        ends = np.arange(len(newlines))  # the line breaks that end a row
        if text.content.find(b'"', start) >= 0:
            quotes = np.flatnonzero(is_quote := body == QUOTE) + start
            before, after = codes[quotes[::2] - 1], codes[quotes[1::2] + 1]
            before = np.where(before == SPACE, codes[quotes[::2] - 2], before)
            if len(quotes) % 2 or not np.isin([before, after], [separator, NEWLINE, QUOTE]).all():
                raise ValueError("A quotation mark stands inside a cell.")
            ends = ends[np.searchsorted(quotes, newlines + start) % 2 == 0]
            if np.logical_or.reduceat(is_separator, quotes - start)[::2].any():
                is_separator &= ~np.logical_xor.accumulate(is_quote)
        self.lines = first_line + np.append(0, ends[:-1] + 1)  # [rows]
        self.starts = start + np.append(0, newlines[ends] + 1)  # [rows + 1]
        for dtype in (np.uint8, np.uint32):  # the first is far quicker, but may overflow
            counts = np.add.reduceat(
                is_separator.view(np.uint8), self.starts[:-1] - start, 0, dtype
            )
            if counts.sum() == np.count_nonzero(is_separator):
                break
        self.full = counts.astype(int) == self.width - 1
        self.regular = self.full.copy()
        self.regular[self._blank_or_like(header, codes)] = False

    def _blank_or_like(self, header: Row, codes: np.ndarray) -> np.ndarray:
        """The positions of the rows that may be blank, or start with the header's first name."""
        gap = f'{self.text.separator} \t\x1a\xa0"'.encode()
        is_gap = np.isin(range(256), list(gap))
        first, rows = self.starts[:-1].copy(), np.arange(len(self.lines))
        while len(rows := rows[is_gap[codes[first[rows]]]]):
            first[rows] += 1  # up to each row's first letter
        name = next(filter(None, header[1]), "").encode().lstrip(gap).split(b'"')[0]
        rows = np.arange(len(self.lines))
        for offset, byte in enumerate(name):
            rows = rows[codes.take(first[rows] + offset, mode="clip") == byte]
        rows = rows[is_gap[codes.take(first[rows] + len(name), mode="clip")]]
        return np.append(rows, np.flatnonzero(codes[first] == NEWLINE))

    def irregular_rows(self, margin: int) -> Iterator[Row]:
        """The rows that are not regular; the first and the last `margin` count as such."""
        regular = np.flatnonzero(self.regular)
        self.regular[regular[:margin]] = self.regular[regular[-margin:]] = False
        check_size(len(regular), self.width)
        for first, end in _runs(~self.regular):
            content = self.text.content[self.starts[first] : self.starts[end]]
            yield from split_rows(content, self.text.separator, int(self.lines[first]))

    def read(self, sample: list[np.ndarray], lines: np.ndarray) -> tuple[list[Cells], np.ndarray]:
        """Columns and lines of all regular rows, and of the others that `sample` holds."""
        chosen = self.regular | np.isin(self.lines, lines)
        if not chosen.any():
            return list(sample), lines
        spans, separator = self.starts[_runs(chosen)], self.text.separator.encode()
        content, start = self.text.content, spans[0, 0]
        # pandas takes the number of cells from its first row, which is dropped if it is made up.
        made_up = len(spans) > 1 or not self.full[chosen.argmax()]
        if made_up:
            parts = (memoryview(content)[first:end] for first, end in spans)
            content, start = b"".join([b"x", separator * (self.width - 1), b"\n", *parts]), 0
        spaces = b" " in content and (separator + b" " in content or b"\n " in content)
        numeric = {m: {i for i, c in enumerate(sample) if _is_numeric(c, m)} for m in ".,"}
        mark = max(".,", key=lambda mark: len(numeric[mark]))

        def parse(numbers: set[int]) -> list[np.ndarray]:
            file = io.BytesIO(content)
            file.seek(start)
            with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
                frame = pd.read_csv(
                    file,
                    sep=self.text.separator,
                    header=0 if made_up else None,
                    nrows=int(chosen.sum()),
                    names=[str(i) for i in range(self.width)],
                    usecols=range(self.width),
                    index_col=False,
                    dtype={str(i): object for i in range(self.width) if i not in numbers},
                    na_values={str(i): list(MISSING | NO_NUMBER) for i in numbers},
                    keep_default_na=False,
                    skipinitialspace=spaces,  # slow, so only if needed
                    skip_blank_lines=False,
                    decimal=mark,
                    **EXACT,
                )
            return [column.to_numpy() for _, column in frame.items()]

        all_text = functools.cache(lambda: parse(set()))

        def column(position: int, values: np.ndarray) -> Cells:
            if position not in numeric[mark]:
                return values
            if _are_exact(values):
                return Numbers(values, mark, sample[position], lambda: all_text()[position])
            return all_text()[position]

        return [column(*item) for item in enumerate(parse(numeric[mark]))], self.lines[chosen]


def _runs(mask: np.ndarray) -> np.ndarray:
    """The start and the end of each run of True, [runs, 2]."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _are_exact(values: np.ndarray) -> bool:
    """Whether pandas made numbers of a column, and cannot have rounded a large whole one."""
    return values.dtype == int or values.dtype == float and not (abs(values) >= 2**53).any()


def _is_numeric(cells: np.ndarray, mark: str) -> bool:
    number = re.compile(rf"[-+]?\d*[{mark}]?\d+([eE][-+]?\d+)?", re.ASCII)
    words = [word for word in map(str.strip, cells[:200].tolist()) if not is_missing(word)]
    return bool(words) and all(map(number.fullmatch, words))
