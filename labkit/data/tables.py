"""Tables as people save them."""

from __future__ import annotations

import os
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def read_table(
    path: str | os.PathLike[str] | IO[str] | IO[bytes] | pd.DataFrame,
    *,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    header_line: int | None = None,
    day_first: bool | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV or xlsx file as a DataFrame, or tidy a DataFrame's text in the same way.

    The separator, decimal mark, encoding and sheet are found from the content. Titles, empty rows,
    a row of units, a last row of totals that holds the sums, and footnotes are left out, with a
    warning that names the line. `NA`, `?`, `-`, `#N/A` and their like are missing values. A column
    becomes numbers or dates if all its cells are, also with thousands marks or one unit (`$1,200`,
    `45%`, `3 kg`); otherwise it stays text.

    Where a file can be read in two ways, the error names the option that settles it:

    - `separator`: one character, or `" "` for any run of spaces.
    - `decimal`: `"."` or `","`, for numbers like `1,234`.
    - `encoding`: for a file that is not Unicode. Without it, Windows-1252 is tried, with a warning.
    - `sheet`: its name, if several hold tables.
    - `header_line`: the line of the column names, counted from 1, or 0 if there are none.
    - `day_first`: for dates like `01/02/2024`.

    The limits are 1 GB unpacked, 20 million rows, 50,000 columns and 200 million cells.

    >>> from pathlib import Path
    >>> _ = Path("pets.csv").write_text("name;kg\\nRex ;12,5\\nTom;?\\n")
    >>> lk.read_table("pets.csv")
      name    kg
    0  Rex  12.5
    1  Tom   NaN
    """
    import pandas as pd

    from labkit.data.table_sources import open_file, open_source

    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(f"separator must be one character, such as ';', not {separator!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    if header_line is not None and (not isinstance(header_line, int) or header_line < 0):
        raise ValueError(f"header_line counts from 1, and 0 means no header; got {header_line!r}.")
    if isinstance(path, pd.DataFrame):
        source = open_source(path)
    else:
        source = open_file(
            path, separator=separator, encoding=encoding, sheet=sheet, header_line=header_line
        )
    return source.typed(decimal=decimal, day_first=day_first).set_axis(source.index)
