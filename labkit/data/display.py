"""A small table that shows as text and as HTML, with no display library."""

from __future__ import annotations

from dataclasses import dataclass
from html import escape
from typing import Any

MAX_ROWS = 40
CELL = "text-align:left;padding:2px 14px 2px 4px;font-variant-numeric:tabular-nums"


@dataclass(frozen=True, repr=False)
class Table:
    """`table["column"]` gives the exact values, of which three digits are shown."""

    title: str
    note: str
    columns: list[str]
    rows: list[list[Any]]

    def __getitem__(self, column: str) -> list[Any]:
        if column not in self.columns:
            raise KeyError(f"There is no column {column!r}. Choose from: {self.columns}.")
        return [row[self.columns.index(column)] for row in self.rows]

    def __repr__(self) -> str:
        cells = [self.columns, *self._cells()] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*cells)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([self.title, *filter(None, [self.note]), *lines])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            inner = "".join(f'<{tag} style="{CELL}">{escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{inner}</tr>"

        html = f"<b>{escape(self.title)}</b>"
        html += f'<div style="white-space:pre-wrap;opacity:.8">{escape(self.note)}</div>'
        if self.rows:
            head, body = line("th", self.columns), "".join(line("td", r) for r in self._cells())
            html += f'<table style="margin:0"><thead>{head}</thead><tbody>{body}</tbody></table>'
        return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'

    def _cells(self) -> list[list[str]]:
        rows = [[text(cell) for cell in row] for row in self.rows]
        if len(rows) <= MAX_ROWS:
            return rows
        gap = [f"({len(rows) - MAX_ROWS} more)"] + [""] * (len(self.columns) - 1)
        return [*rows[: MAX_ROWS - 5], gap, *rows[-5:]]


def text(value: object) -> str:
    return "" if value is None else f"{value + 0.0:.3g}" if isinstance(value, float) else str(value)
