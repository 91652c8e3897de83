"""From a file to rows of text: its kind, its encoding and its separator, or its sheet."""

from __future__ import annotations

import csv
import datetime
import gzip
import io
import itertools
import os
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Row = tuple[int, list[str]]  # the line on which it starts, counted from 1, and its cells

MAX_BYTES = 1_000_000_000
MAX_ROWS = 20_000_000
MAX_COLUMNS = 50_000
MAX_CELLS = 200_000_000

SAMPLE_ROWS = 200
SEPARATORS = "\t;|,"  # in a tie the comma loses, since it is also a decimal mark
BYTE_ORDER_MARKS = {  # the UTF-32 marks come first: one of them starts like UTF-16's
    b"\xff\xfe\0\0": "utf-32",
    b"\0\0\xfe\xff": "utf-32",
    b"\xff\xfe": "utf-16",
    b"\xfe\xff": "utf-16",
    b"\xef\xbb\xbf": "utf-8-sig",
}
OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF file",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"\x93NUMPY": "a numpy file",
    b"SQLite format": "a database",
}
# What other alphabets look like when read as Windows-1252: runs of accented letters, signs
# inside words, or an accented capital after a small letter.
NOT_WESTERN = re.compile(
    r"[^\x00-\x7f\xa0]{4}|[a-zà-ÿ]{2}[À-ÖØ-ÞŽŠŸŒ]|[ƒ†‡ˆ‰˜¤¦¨¬¯¸ÐÞðþŸ]"
    r"|[A-Za-zÀ-ÿ][¡¢£¥§©±¶¹¼½¾¿‚„‹›][A-Za-zÀ-ÿ]|[£¥³¹¼¾][a-zà-ÿ]|[ÂÃ][^\x00-\x7f]"
)


def check_size(rows: int, columns: int) -> None:
    for count, limit, what in [
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
    ]:
        if count > limit:
            raise ValueError(
                f"The table has more than {limit:,} {what}, which is the limit. Use a part of it, "
                "or feed it in batches with lk.Data.from_loader."
            )


def _check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise ValueError(
            f"The file holds more than {MAX_BYTES:,} bytes, which is the limit. Use a part of it, "
            "or feed it in batches with lk.Data.from_loader."
        )


def _read_to_limit(file: Any) -> bytes:
    content = io.BytesIO()
    while piece := file.read(2**20):
        content.write(piece.encode() if isinstance(piece, str) else piece)
        _check_bytes(content.tell())
    return content.getvalue()


def read_bytes(source: Any) -> bytes:
    """The content of a path or an open file, unpacked if it is gzipped."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.exists():
            raise FileNotFoundError(
                f"There is no file {os.fspath(source)!r}. Give a path on this computer, either "
                "in full or from the folder that the notebook or script runs in."
            )
        _check_bytes(path.stat().st_size)
        with path.open("rb") as file:
            content = _read_to_limit(file)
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
    """A Unicode encoding, or Windows-1252 if the text reads well in it. Others are not guessed."""
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if content.startswith(mark):
            return encoding
    start = content[:4096]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    if len(re.findall(rb"[\x01-\x08\x0e-\x19]", start)) > len(start) / 50:
        raise ValueError("The file is neither text nor a workbook. Save the table as CSV or xlsx.")
    try:
        content.decode("utf-8")
        return "utf-8"
    except UnicodeDecodeError as error:
        position = error.start
    sample = content[max(0, position - 100) : position + 100_000]
    text = sample.decode("cp1252", errors="replace")
    if "\ufffd" not in text and not NOT_WESTERN.search(text):
        return "cp1252"
    from charset_normalizer import from_bytes

    words = b" ".join(re.findall(rb"[^\s,;]*[\x80-\xff][^\s,;]*", sample)[:500])
    guesses = [
        f"encoding={match.encoding!r} reads {str(match)[:20]!r}" for match in from_bytes(words)
    ]
    line = content.count(b"\n", 0, position) + 1
    raise ValueError(
        f"Line {line} is not UTF-8, and the file does not say which encoding it has. Save it as "
        '"CSV UTF-8", or name the encoding: lk.read_table(path, encoding=...). '
        + "; ".join(guesses[:4])
    )


def text_rows(content: bytes, encoding: str, separator: str | None) -> tuple[Iterator[Row], str]:
    """The rows of delimited text, and the separator that they were split at."""
    try:
        content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise ValueError(
            f"Line {line} cannot be read in the encoding {encoding}. Save the file as "
            '"CSV UTF-8", or name its encoding: lk.read_table(path, encoding=...).'
        ) from error
    check_size(content.count(b"\n") - 1, 1)
    file = io.TextIOWrapper(io.BytesIO(content), encoding, newline=None)
    sample = list(itertools.islice(file, SAMPLE_ROWS))
    if sample:
        sample[0] = sample[0].lstrip("\ufeff")
        if declared := re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE):
            separator, sample[0] = separator or declared[1], "\n"
        elif re.match(r'\s*(\[?\s*\{\s*("|$)|\[\s*$|<(\?xml|!doctype|html))', sample[0], re.I):
            raise ValueError(
                "The file holds JSON, XML or a web page, not a table of separated cells. Load it "
                "with pandas and pass the DataFrame."
            )
    separator = separator or _find_separator(sample)
    lines: Iterable[str] = itertools.chain(sample, file)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return _split(lines, separator), separator


def _find_separator(sample: list[str]) -> str:
    """The separator that cuts the most lines into the same number of cells."""
    text = "".join(line[:20_000].rstrip("\n") + "\n" for line in sample)
    unquoted = re.sub(r'(?<![^\s,;|])(?:"[^"]*")+', "q", text)
    lines = [line for line in unquoted.split("\n") if line.strip()]

    def agreeing(separator: str) -> int:
        counts = Counter(line.count(separator) for line in lines if separator in line)
        return max(counts.values(), default=0)

    best = max(SEPARATORS, key=agreeing)
    if sum(best in line for line in lines) >= len(lines) / 3:
        return best
    aligned = sum(len(re.findall(r"(?<!\S)[-+]?[\d.]+(?!\S)", line)) > 1 for line in lines)
    widths = {len(line.split()) for line in lines}
    return " " if aligned >= len(lines) / 2 and len(widths) == 1 else ","


def _split(lines: Iterable[str], separator: str) -> Iterator[Row]:
    latest = ""

    def remembered() -> Iterator[str]:
        nonlocal latest
        for latest in lines:  # noqa: UP028
            yield latest

    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        start = reader.line_num + 1
        try:
            yield start, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > start or latest.count('"') % 2 or "limit" in str(error):
                raise ValueError(
                    f'Line {start} opens a quotation mark (") that is not closed, or has a cell of '
                    f"more than {csv.field_size_limit():,} characters. Close it, and double any "
                    "quotation mark inside a cell."
                ) from error
            # Text after a closing mark, within one line, can swallow no other row.
            yield start, next(csv.reader([latest], delimiter=separator, skipinitialspace=True))


def sheet_rows(content: bytes, sheet: str | None) -> tuple[list[Row], str]:
    """The rows of a workbook's one table, and the name of its sheet."""
    import openpyxl

    def opened(values: bool) -> Any:
        return openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=values)

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which hold no values
            _check_bytes(sum(member.file_size for member in archive.infolist()))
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
    return [(line, cells + [""] * (width - len(cells))) for line, cells in rows], chosen.title


def _choose_sheet(book: Any, name: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is not None:
        if name not in sheets:
            raise ValueError(f"The workbook has no sheet {name!r}. It has {list(sheets)}.")
        return sheets[name]

    def table_rows(sheet: Any) -> int:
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


def _cells(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # the size that a file states is often wrong, and may be vast
    for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells = [as_text(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells


def _has_gaps(rows: list[Row]) -> bool:
    return len({len(cells) for _, cells in rows}) > 1 or any("" in cells for _, cells in rows)


def _check_formulas(formulas: Any, results: Any) -> None:
    """A workbook written by a program may hold formulas that nothing has yet worked out."""
    formulas.reset_dimensions()
    for formula_row, result_row in zip(formulas.iter_rows(), results.iter_rows()):
        for formula, result in zip(formula_row, result_row):
            if formula.data_type == "f" and result.value is None and result.data_type == "n":
                raise ValueError(
                    f"Cell {formula.coordinate} holds a formula with no stored result. Open the "
                    "workbook in a spreadsheet program, and save it again."
                )


def as_text(value: Any) -> str:
    """A typed cell as text that reads back as the same value, whatever the decimal mark."""
    if value is None:
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    text = str(value)
    if isinstance(value, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text):
        return text + "0"  # 1.234 could be taken for 1,234
    return text
