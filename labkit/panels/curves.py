"""Curves over training steps, straight from the history: losses, metrics and the rate."""

from __future__ import annotations

from typing import Any

import numpy as np

from labkit.charts import Chart, Line, Rule, Thinner
from labkit.panels.memory import kept
from labkit.panels.panel import NothingToShow
from labkit.run.run import Run

FADED = 0.3


def loss(lab: Run) -> list[Chart]:
    """Both curves should fall. When validation turns up and training does not, it overfits."""
    parts = [name for name in _columns(lab) if _is_loss(name)]
    return [_chart(lab, name) for name in ["loss", *parts]]


def metrics(lab: Run) -> list[Chart]:
    """Trust the validation curve: a growing gap to training means that the model memorizes."""
    names = [name for name in _columns(lab) if not _is_loss(name)]
    if not names:
        raise NothingToShow("Nothing has been measured yet.")
    return [_chart(lab, name) for name in names]


def _columns(lab: Run) -> list[str]:
    names = [*lab.history.names, *(name.removeprefix("val_") for name in lab.history.epoch_names)]
    return [name for name in dict.fromkeys(names) if name not in ("loss", "lr", "iteration")]


def _is_loss(name: str) -> bool:
    return name == "penalty" or name.endswith("_loss")


def _chart(lab: Run, name: str) -> Chart:
    history = lab.history
    marks: list[Any] = []
    if name in history.names:
        values = history.values(name, future=True)
        x, y = kept(lab, ("curve", name), Thinner).extremes(values, history.revision)
        past = np.searchsorted(x, lab.iteration)
        marks.append(Line(x[:past], y[:past], label="training", color="blue"))
        marks.append(Line(x[past:], y[past:], color="blue", opacity=FADED))
    if f"val_{name}" in history.epoch_names:
        x, y = history.epoch_values("iteration"), history.epoch_values(f"val_{name}")
        marks.append(Line(x, y, label="validation", color="orange", dots=True))
    marks += [Rule(x=edit.iteration, label=edit.label) for edit in history.edits[-12:]]
    return Chart(name, marks, x="step", timeline=True)
