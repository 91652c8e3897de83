"""From a file to rows of text: its kind, its encoding and its separator, or its sheet."""

from __future__ import annotations

import csv
import datetime
import gzip
import io
import itertools
import os
import re
import statistics
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from charset_normalizer import from_bytes

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet as Sheet

File = str | os.PathLike[str] | IO[str] | IO[bytes]
Row = tuple[int, list[str]]  # the line on which it starts, counted from 1, and its cells

MAX_BYTES = 1_000_000_000
MAX_ROWS = 20_000_000
MAX_COLUMNS = 50_000
MAX_CELLS = 200_000_000

SAMPLE_ROWS = 200
SEPARATORS = "\t;|,"  # in a tie the comma loses, since it is also a decimal mark
OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF file",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"\x93NUMPY": "a numpy file",
    b"SQLite format": "a database",
}


class Text(NamedTuple):
    """Delimited text as UTF-8, in which every line ends in a line feed."""

    content: bytes
    separator: str


def check_size(rows: int = 0, columns: int = 0, size: int = 0) -> None:
    for count, limit, what in [
        (size, MAX_BYTES, "bytes"),
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
    ]:
        if count > limit:
            raise ValueError(
                f"The table has more than {limit:,} {what}, which is the limit. Use a part of it, "
                "or feed it in batches with lk.Data.from_loader."
            )


def _read_to_limit(file: IO[str] | IO[bytes] | gzip.GzipFile) -> bytes:
    content = io.BytesIO()
    while piece := file.read(2**20):
        content.write(piece.encode() if isinstance(piece, str) else piece)
        check_size(size=content.tell())
    return content.getvalue()


def read_bytes(source: File) -> bytes:
    """The content of a path or an open file, unpacked if it is gzipped."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.exists():
            raise FileNotFoundError(
                f"There is no file {os.fspath(source)!r}. Give a path on this computer, either "
                "in full or from the folder that the notebook or script runs in."
            )
        check_size(size=path.stat().st_size)
        with path.open("rb") as file:
            content = file.read() if path.is_file() else _read_to_limit(file)
    elif hasattr(source, "read"):
        content = _read_to_limit(source)
    else:
        raise TypeError(
            f"A table is a path, an open file or a DataFrame, not a {type(source).__name__}."
        )
    if content.startswith(b"\x1f\x8b"):
        try:
            content = _read_to_limit(gzip.GzipFile(fileobj=io.BytesIO(content)))
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"The gzip file is damaged ({error}). Fetch it again.") from error
    for start, kind in OTHER_FORMATS.items():
        if content.startswith(start):
            raise ValueError(
                f"This is {kind}. Save the table as CSV or xlsx, or load it with pandas and "
                "pass the DataFrame."
            )
    return content


def find_encoding(content: bytes) -> str:
    """A Unicode encoding or Windows-1252. If the text reads well in none, UTF-8."""
    unmarked = ["utf_16_le", "utf_16_be"] if b"\0" in content[:4096] else []
    candidates = ["utf_8", "utf_16", "utf_32", *unmarked, "cp1252"]
    matches = from_bytes(content, cp_isolation=candidates, threshold=float("inf"))  # best first
    names = [match.encoding for match in matches if match.chaos < 1 or "utf" in match.encoding]
    # Valid UTF-8 is never Windows-1252 by chance, however odd its words are.
    return next((name for name in names if name != "cp1252" or "utf_8" not in names), "utf_8")


def open_text(
    content: bytes, encoding: str | None, separator: str | None, notes: list[str]
) -> Text:
    """Decode a file and find its separator. A guessed legacy encoding is added to `notes`."""
    plain = not encoding and content.isascii() and b"\0" not in content
    chosen = encoding or find_encoding(content[:4096] if plain else content)
    try:
        content = content if plain else content.decode(chosen).lstrip("\ufeff").encode()
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(chosen, errors="replace").count("\n") + 1
        raise ValueError(
            f"Line {line} is not {encoding or 'UTF-8'}: the file has another encoding, or is "
            'neither text nor a workbook. Save it as "CSV UTF-8", or name the encoding: '
            "lk.read_table(path, encoding=...)."
        ) from error
    if chosen == "cp1252" and not encoding:
        position = int((np.frombuffer(content, np.uint8) > 127).argmax())
        example = content[max(0, position - 15) : position + 15].decode(errors="ignore")
        notes.append(
            f"The file is not Unicode, and was read as Windows-1252. If {example!r} looks right, "
            "say lk.read_table(path, encoding='cp1252'); otherwise name the true encoding."
        )
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not content.endswith(b"\n"):
        content += b"\n"
    check_size(int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n"))) - 1, 1)
    if declared := re.match(rb'"?sep=(.[\x80-\xbf]*)"?[ \t]*(?=\n)', content, re.IGNORECASE):
        separator, content = separator or declared[1].decode(), content[declared.end() :]
    elif re.match(rb' *(\[? *\{ *["\n]|\[ *\n|<(\?xml|!doctype|html))', content, re.IGNORECASE):
        raise ValueError(
            "The file holds JSON, XML or a web page, not a table of separated cells. Load it "
            "with pandas and pass the DataFrame."
        )
    return Text(content, separator or _find_separator(content))


def _find_separator(content: bytes) -> str:
    """The separator that cuts the most lines into the same number of cells.

    Lines vote, since `csv.Sniffer` is misled by a title, a footnote or a decimal comma.
    """
    sample = itertools.islice(io.BytesIO(content), SAMPLE_ROWS)
    text = "\n".join(line.decode()[:20_000].rstrip("\n") for line in sample)
    unquoted = re.sub(r'(?<![^\s,;|])(?:"[^"]*")+', "q", text)
    lines = [line for line in unquoted.split("\n") if line.strip()]
    votes = [(mark, line.count(mark)) for mark in SEPARATORS for line in lines if mark in line]
    best, _ = statistics.mode(votes or [(",", 0)])
    if sum(best in line for line in lines) >= len(lines) / 3:
        return best
    aligned = sum(len(re.findall(r"(?<!\S)[-+]?[\d.]+(?!\S)", line)) > 1 for line in lines)
    widths = {len(line.split()) for line in lines}
    return " " if aligned >= len(lines) / 2 and len(widths) == 1 else ","


def split_rows(content: bytes, separator: str, first_line: int = 1) -> Iterator[Row]:
    """The rows of a `Text`, or of a part of one that starts at `first_line`."""
    latest = ""

    def lines() -> Iterator[str]:
        nonlocal latest
        for line in map(bytes.decode, io.BytesIO(content)):
            latest = line.replace("\t", " ").strip() + "\n" if separator == " " else line
            yield latest

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        done = reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > done + 1 or latest.count('"') % 2 or "limit" in str(error):
                raise ValueError(
                    f'Line {first_line + done} opens a quotation mark (") that is not closed, or '
                    f"has a cell of more than {csv.field_size_limit():,} characters. Close it, and "
                    "double any quotation mark inside a cell."
                ) from error
            # Text after a closing mark, within one line, can swallow no other row.
            cells = next(csv.reader([latest], delimiter=separator, skipinitialspace=True))
        yield first_line + done, cells


def sheet_rows(content: bytes, sheet: str | None) -> tuple[list[Row], str]:
    """The rows of a workbook's one table, and the name of its sheet."""
    import openpyxl

    def opened(values: bool) -> Workbook:
        return openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=values)

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which hold no values
            check_size(size=sum(member.file_size for member in archive.infolist()))
            chosen = _choose_sheet(opened(values=True), sheet)
            rows = list(_cells(chosen))
            if b"<f" in archive.read(chosen._worksheet_path) and _has_gaps(rows):
                _check_formulas(opened(values=False)[chosen.title], chosen)
    except (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError) as error:
        raise ValueError(
            "The file is a zip archive but no xlsx workbook, or it is damaged. Unpack it, or "
            "save the table again as xlsx or CSV."
        ) from error
    width = max((len(cells) for _, cells in rows), default=0)
    check_size(len(rows), width)
    padded = {line: cells + [""] * (width - len(cells)) for line, cells in rows}
    empty = [""] * width
    lines = range(1, max(padded, default=0) + 1)
    return [(line, padded.get(line, empty)) for line in lines], chosen.title


def _choose_sheet(book: Workbook, name: str | None) -> Sheet:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is not None:
        if name not in sheets:
            raise ValueError(f"The workbook has no sheet {name!r}. It has {list(sheets)}.")
        return sheets[name]

    def table_rows(sheet: Sheet) -> int:
        start = itertools.islice(_cells(sheet), SAMPLE_ROWS)
        return sum(sum(map(bool, cells)) > 1 for _, cells in start)

    sizes = {name: table_rows(s) for name, s in sheets.items() if s.sheet_state == "visible"}
    largest = max(sizes.values(), default=0)
    # Beside a table, a sheet of a few lines is a cover or notes.
    tables = [name for name, size in sizes.items() if size > min(largest / 2, 10)]
    if len(tables) > 1:
        raise ValueError(
            f"The workbook has tables on several sheets: {tables}. Choose one: "
            f"lk.read_table(path, sheet={tables[0]!r})."
        )
    return sheets[tables[0]] if tables else book.worksheets[0]


def _cells(sheet: Sheet) -> Iterator[Row]:
    sheet.reset_dimensions()  # the size that a file states is often wrong, and may be vast
    for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells = [as_text(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells


def _has_gaps(rows: list[Row]) -> bool:
    return len({len(cells) for _, cells in rows}) > 1 or any("" in cells for _, cells in rows)


def _check_formulas(formulas: Sheet, results: Sheet) -> None:
    """Refuse formulas with no stored result, as a workbook written by a program may hold."""
    formulas.reset_dimensions()
    for formula_row, result_row in zip(formulas.iter_rows(), results.iter_rows()):
        for formula, result in zip(formula_row, result_row):
            if formula.data_type == "f" and result.value is None and result.data_type == "n":
                raise ValueError(
                    f"Cell {formula.coordinate} holds a formula with no stored result. Open the "
                    "workbook in a spreadsheet program, and save it again."
                )


def as_text(value: object) -> str:
    """A typed cell as text that reads back as the same value, whatever the decimal mark."""
    if value is None:
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    text = str(value)
    if isinstance(value, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text):
        return text + "0"  # 1.234 could be taken for 1,234
    return text
