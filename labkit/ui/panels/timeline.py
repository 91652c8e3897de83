"""Marks for charts whose x is the training step: the past, the faded future, and the edits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from labkit.charts import Chart, Line, Rule
from labkit.charts.colors import Color
from labkit.charts.marks import Mark
from labkit.charts.recipes import shorten
from labkit.journal.view import RunView

FADED = 0.3
MAX_EDITS = 12
LABEL_LETTERS = 28


def split_line(
    lab: RunView, x: np.ndarray, y: np.ndarray, *, label: str = "", opacity: float = 1, **style: Any
) -> list[Line]:
    """A curve up to the step where the lab stands, and faded from there on."""
    past = int(np.searchsorted(x, lab.iteration, side="right"))
    lines = [Line(x[:past], y[:past], label=label, opacity=opacity, **style)]
    if past < len(x):
        start = max(0, past - 1)
        lines.append(Line(x[start:], y[start:], opacity=opacity * FADED, **style))
    return lines


def edit_marks(lab: RunView, color: Color | None = None) -> list[Rule]:
    return [
        Rule(
            x=edit.iteration,
            label=shorten(edit.label, LABEL_LETTERS),
            color=color,
            opacity=1 if edit.iteration <= lab.iteration else FADED,
        )
        for edit in lab.history.edits[-MAX_EDITS:]
    ]


def over_steps(lab: RunView, title: str, *marks: Mark | Sequence[Mark], **options: Any) -> Chart:
    """A chart of the whole recorded run. After a rewind, a solid rule shows where the lab is."""
    length = lab.history.length
    here = [Rule(x=lab.iteration, dashed=False, color="ink")] * (lab.iteration < length)
    # A line may reach further than the run: it is a future that was abandoned.
    lines = (line for part in marks if isinstance(part, list) for line in part)
    end = max(
        [1, length, *(line.x[-1] for line in lines if isinstance(line, Line) and len(line.x))]
    )
    options["x_range"] = (-0.015 * end, 1.015 * end)
    return Chart(title, *marks, edit_marks(lab), here, x="step", timeline=True, **options)


def needs_log(*values: ArrayLike, ratio: float = 300) -> bool:
    """Whether no value is negative, and the positive ones lie too far apart for a linear axis."""
    joined = np.concatenate([np.empty(0), *map(np.ravel, values)])
    positive = joined[(joined > 0) & (joined < np.inf)]
    return bool(
        positive.size and not (joined < 0).any() and positive.max() / ratio > positive.min()
    )
