"""Where the table is among a file's rows: below titles, above totals and footnotes."""

from __future__ import annotations

import contextlib
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from labkit.data.cells import (
    CURRENCY,
    TEXT,
    UNIT,
    Cells,
    Numbers,
    is_missing,
    is_value,
    numbers_of,
    tidy,
)
from labkit.data.table_bulk import Bulk
from labkit.data.table_files import SAMPLE_ROWS, Row, Text, check_size, split_rows

CHUNK_ROWS = 100  # few lists alive at once leave the garbage collector idle, and halve the time
TAIL_ROWS = 20
ROUNDING = 0.002  # by which a total may differ from the sum of its rounded parts
KEEP = "To keep such lines, read the file with pandas and pass the DataFrame."
TOTAL = re.compile(r"((grand )?totals?|totale|totaal|sum|summe|gesamt|итого|合计|合計):?", re.I)
UNITS = re.compile(
    rf"[(\[].*[)\]]|(in )?({UNIT}|{CURRENCY}|\S+/\S+|usd|eur|gbp|vol\.? ?%|hp|cc|ppm|bar|[kh]?pa)"
    r"|(count|unit|year|month|day|hour|minute|second|degree|gram|point|ratio|percent)s?",
    re.IGNORECASE,
)
FOOTNOTE = re.compile(r"[#*©]|```|(sources?|notes?)\b|[^:]+: |\(\d+ rows?", re.I)


def find_table(
    source: Text | list[Row], header_line: int | None, notes: list[str]
) -> tuple[dict[str, Cells], np.ndarray]:
    """The columns by name, and each row's line. What is left out is added to `notes`."""
    blank: list[tuple[int, int]] = []  # line, number of cells

    def without_blanks(rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if not "".join(row[1]).strip(" \t\n\0\x1a\xa0"):
                blank.append((row[0], len(row[1]) or 1))
            elif row[0] >= (header_line or 0):
                yield row

    filled = without_blanks(split_rows(*source) if isinstance(source, Text) else source)
    start = list(itertools.islice(filled, SAMPLE_ROWS))
    if not start:
        where = f" from line {header_line} on" if header_line else ""
        raise ValueError(f"The file is empty{where}: it holds no table.")
    check_size(1, max(len(cells) for _, cells in start))
    start = [(line, [tidy(cell) for cell in cells]) for line, cells in start]
    header, body = _header_and_body(start, header_line, notes)
    rows, bulk = itertools.chain(body, filled), None
    if isinstance(source, Text) and len(start) == SAMPLE_ROWS and body:
        with contextlib.suppress(ValueError):  # then every row is split in Python
            bulk = Bulk(source, header, body[0][0])
    if bulk:
        irregular = without_blanks(bulk.irregular_rows(SAMPLE_ROWS))
        rows = itertools.chain(body, (row for row in irregular if row[0] > body[-1][0]))
    text, checked = _gather(_without_footer(rows, header[1], notes), header, notes)

    def read(end: int | None) -> tuple[Sequence[Cells], np.ndarray]:
        part = [column[:end] for column in text], checked[:end]
        return bulk.read(*part) if bulk else part

    last = [tidy(column[-1]) for column in text] if len(checked) > 1 else []
    named_total = TOTAL.fullmatch(next(filter(None, last), ""))
    columns, lines = read(-1 if named_total else None)
    if named_total and not _are_totals(last, columns, checked[-1], notes):
        columns, lines = read(None)
    gaps = {n for n, width in blank if width >= len(text) and header[0] < n < lines[-1:].sum()}
    if gaps:
        notes.append(f"Rows with no values were left out: {_lines(sorted(gaps))}. {KEEP}")
    used = [(name, c) for name, c in zip(header[1], columns) if name or _has_text(c)]
    return dict(zip(column_names(name for name, _ in used), (c for _, c in used))), lines


def _header_and_body(
    rows: list[Row], header_line: int | None, notes: list[str]
) -> tuple[Row, list[Row]]:
    if header_line == 0:
        return (rows[0][0], [""] * len(rows[0][1])), rows
    numeric = _numeric_columns(rows)
    index = 0 if header_line else _find_header(rows, numeric)
    header, body = rows[index], rows[index + 1 :]
    if index:
        notes.append(
            f"The text above line {header[0]} was left out as a title. To say where the column "
            f"names are, call lk.read_table(path, header_line={header[0]})."
        )
    if len(body) > 1 and _is_units(body[0], numeric, header_line is not None):
        notes.append(f"Line {body.pop(0)[0]} was left out: it holds units, not values. {KEEP}")
    return header, body


def _lines(lines: list[int]) -> str:
    return f"line {lines[0]}" + (f" and {len(lines) - 1:,} more" if lines[1:] else "")


def _has_text(column: Cells) -> bool:
    return isinstance(column, Numbers) or any(map(str.strip, column))


def column_names(cells: Iterable[object]) -> list[str]:
    names = [
        " ".join(tidy(str(cell)).split()) or f"column_{position}"
        for position, cell in enumerate(cells, start=1)
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"More than one column has the name {repeated[0]!r}. Give each a name of its own."
        )
    return names


def _count(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _is_word(cell: str) -> bool:
    return not is_missing(cell) and not is_value(cell)


def _later(rows: list[Row]) -> list[list[str]]:
    """The rows that are surely data, since titles and names come in the first half."""
    return [cells for _, cells in rows[(len(rows) + 1) // 2 :][:30] or rows]


def _numeric_columns(rows: list[Row]) -> set[int]:
    votes: Counter[int] = Counter()
    for cells in _later(rows):
        for position, cell in enumerate(cells):
            if not is_missing(cell):
                votes[position] += 1 if is_value(cell) else -1
    return {position for position, vote in votes.items() if vote > 0}


def _find_header(rows: list[Row], numeric: set[int]) -> int:
    """The best row of names above the first full row of values."""
    usual = statistics.median_high(map(_count, _later(rows)))
    width = statistics.median_high(map(len, _later(rows)))

    def has_values(cells: list[str]) -> bool:
        return not numeric or any(is_value(cells[at]) for at in numeric if at < len(cells))

    first = next(
        (at for at, (_, cells) in enumerate(rows) if _count(cells) >= usual and has_values(cells)),
        0,
    )
    if not numeric:
        return _header_of_text(rows, first, usual)

    def fitness(index: int) -> tuple[bool, int, int]:
        cells = rows[index][1]
        empty_lines_above = rows[index][0] - index
        return len(cells) == width, len(set(filter(_is_word, cells))), empty_lines_above

    def may_be_names(cells: list[str]) -> bool:
        unnamed_index = len(cells) == width and not cells[0] and all(cells[1:])
        return any(map(_is_word, cells)) and (_count(cells) > usual / 2 or unnamed_index)

    if candidates := [index for index in range(first) if may_be_names(rows[index][1])]:
        return max(candidates, key=fitness)
    line, cells = rows[first]
    if _numbers_are_names(cells, numeric):
        return first
    if first and rows[first - 1][0] + 1 == line and 1 < _count(rows[first - 1][1]):
        return first - 1  # a header that is too short, as the count of cells will show
    raise ValueError(
        f"Line {line} holds values ({', '.join(cells[:4])}) where a header with the column names "
        "should be. Add one, or call lk.read_table(path, header_line=0) for a table without "
        f"names, or header_line={line} if these are the names."
    )


def _header_of_text(rows: list[Row], first: int, usual: int) -> int:
    """The header of a table without numbers: the first full row, or one with a gap above it."""
    line, cells = rows[first]
    above_line, above = rows[first - 1]
    if first and above_line + 1 == line and _count(above) == usual - 1:
        if len(above) > 1 and above[-1]:
            return first - 1
    below = [number for number, _ in rows[first + 1 : first + 3]]
    if len(cells) == 2 and len(below) == 2 and line + 1 < below[0] == below[1] - 1:
        raise ValueError(
            f"Line {line} may be a title or the column names. Say where the names are: "
            f"lk.read_table(path, header_line={line}) or header_line={below[0]}."
        )
    return first


def _numbers_are_names(cells: list[str], numeric: set[int]) -> bool:
    """Whether a row is a header like `id,0,1`, `0,1,2,label` or `country,2019,2020`."""
    if any(_is_word(cells[at]) for at in numeric if at < len(cells)):
        return True
    values = [cell for cell in cells if is_value(cell)]
    if len(values) < 2 or not all(value.isdecimal() for value in values):
        return False
    numbers = [int(value) for value in values]
    years = numbers == sorted(set(numbers)) and 1800 <= numbers[0] and numbers[-1] <= 2100
    return years or numbers == list(range(len(numbers)))


def _is_units(row: Row, numeric: set[int], header_is_sure: bool) -> bool:
    """Whether the row below the header holds units. It may also be the true header."""
    line, cells = row
    if len(cells) > 1 and all(not cell.strip("-:") for cell in cells):
        return True  # no column has a unit, or a rule is drawn under the names
    words = [cell for at, cell in enumerate(cells) if at in numeric and _is_word(cell)]
    if not words or any(map(is_value, cells)):
        return False
    if sum(bool(UNITS.fullmatch(word)) for word in words) >= len(words) / 2:
        return True
    if len(words) > 1 and not header_is_sure:
        raise ValueError(
            f"Line {line} has words ({', '.join(words[:4])}) in columns of numbers. If these are "
            f"the column names, call lk.read_table(path, header_line={line}); if they are units "
            "or remarks, remove the line."
        )
    return False


def _without_footer(rows: Iterator[Row], names: list[str], notes: list[str]) -> Iterator[Row]:
    tail: list[Row] = []
    while chunk := list(itertools.islice(rows, CHUNK_ROWS)):
        tail += chunk
        yield from tail[:-TAIL_ROWS]
        tail = tail[-TAIL_ROWS:]
    end = len(tail)
    for index in reversed(range(1, len(tail)) if _count(names) > 1 else ()):
        line, cells = tail[index]
        words = [cell.strip() for cell in cells if cell.strip()]
        if len(cells) >= len(names) and len(words) > 1 or not _is_word(words[0]):
            break
        if FOOTNOTE.match(words[0]) or len(words) == 1 and line > tail[index - 1][0] + 1:
            end = index
    if end < len(tail):
        notes.append(f"The text below the table, from line {tail[end][0]} on, was left out. {KEEP}")
    yield from tail[:end]


def _gather(
    rows: Iterator[Row], header: Row, notes: list[str]
) -> tuple[list[np.ndarray], np.ndarray]:
    header_line, names = header
    width = len(names)
    named = max((at + 1 for at, name in enumerate(names) if name), default=width)
    pieces: list[np.ndarray] = [np.empty((0, width), dtype=TEXT)]
    lines = [np.array([], dtype=np.int64)]
    count, repeats = 0, []
    may_repeat = width > 1 and any(map(_is_word, names))  # names like 0,1,2 may be values too
    while chunk := list(itertools.islice(rows, CHUNK_ROWS)):
        for line, cells in chunk:
            if len(cells) == width:
                continue
            if len(cells) < named or "".join(cells[width:]).strip():
                raise ValueError(_ragged(line, len(cells), header_line, width))
            cells[:] = (cells + [""] * width)[:width]
        if may_repeat:
            repeats += [line for line, cells in chunk if cells == names]
            chunk = [row for row in chunk if row[1] != names]
        count += len(chunk)
        check_size(count, width)
        lines.append(np.array([line for line, _ in chunk], dtype=np.int64))
        pieces.append(np.array([cells for _, cells in chunk], dtype=TEXT).reshape(-1, width))
    if repeats:
        notes.append(f"Repeats of the column names were left out: {_lines(repeats)}. {KEEP}")
    return list(np.concatenate(pieces).T), np.concatenate(lines)


def _ragged(line: int, cells: int, header_line: int, width: int) -> str:
    fix = (
        "Remove the extra ones, or put quotation marks around a cell that holds the separator"
        if cells > width
        else "Add a separator for each empty cell, or remove the line if it was cut short"
    )
    return (
        f"Too {'many' if cells > width else 'few'} cells in line {line}: it has {cells}, and the "
        f"header in line {header_line} has {width}. {fix}. If the column names are in another "
        "line, say so: lk.read_table(path, header_line=...)."
    )


def _are_totals(row: list[str], columns: Sequence[Cells], line: int, notes: list[str]) -> bool:
    """Whether a last row named like Total holds the columns' sums, in half its numbers or more."""
    position, label = next((at, cell) for at, cell in enumerate(row) if cell)
    labels = columns[position]
    if not isinstance(labels, Numbers) and (labels == label).any():
        return False  # it is a category of its column
    pairs = [_compare(cell, column) for cell, column in zip(row, columns) if is_value(cell)]
    sums, odd = np.array([pair for pair in pairs if pair], dtype=bool).reshape(-1, 2).T
    if sums.any() and sums.mean() >= 0.5:
        notes.append(f"Line {line} was left out: it holds the sums of the rows above. {KEEP}")
        return True
    if odd.any() or _count(row) == 1 < len(row):
        notes.append(
            f"Line {line} starts with {label!r}, but was read as data, since it does not hold the "
            "sums of the rows above. If it is no data, remove it."
        )
    return False


def _compare(cell: str, column: Cells) -> tuple[bool, bool] | None:
    """Whether a cell is the column's sum, and whether it is above the max or in a text column."""
    results = []
    for mark in ".,":
        if isinstance(column, Numbers):
            values = column.values
        else:
            found = numbers_of([w for w in map(tidy, column) if not is_missing(w)], mark)
            values = np.array(found[0] if found else [], dtype=float)
        if np.nan_to_num(values).any() and (total := numbers_of([cell], mark)):
            value, exact = float(total[0][0]), np.nansum(values, dtype=float)
            is_sum = abs(value - exact) <= ROUNDING * abs(exact) + 1e-9 * np.nanmax(abs(values))
            results.append((is_sum, value > np.nanmax(values)))
    words = not isinstance(column, Numbers) and _is_word(tidy(column[0]))
    return max(results, default=(False, True) if words else None)
