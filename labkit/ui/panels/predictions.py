"""The metrics stage in pictures: which rows the model gets right, and where it goes wrong."""

from __future__ import annotations

from collections.abc import Sized
from functools import partial
from typing import Any

import numpy as np
import torch

from labkit.charts import Bars, Chart, Image, Line, Points, Rule
from labkit.engine.step import Step
from labkit.journal.view import RunView
from labkit.ui.panels import verdicts
from labkit.ui.panels.by_layer import rows_for
from labkit.ui.panels.names import class_names, titled
from labkit.ui.panels.panel import NothingToShow
from labkit.ui.panels.verdicts import Verdict, judged_heads, verdict_of

MAX_CLASSES = 30
MAX_DOTS = 1500


def confusion(lab: RunView) -> list[Chart]:
    """A good model fills only the diagonal. Any other cell is a pair that it mixes up."""
    found, rows = _judge(lab, classes=True)
    return [
        chart
        for name, verdict in found.items()
        for chart in _confusion(lab, name, verdict, rows, found)
    ]


def _confusion(lab: RunView, name: str, verdict: Verdict, rows: str, outputs: Sized) -> list[Chart]:
    title, (classes, predicted, true, _) = titled("Confusion", name, outputs), verdict
    if not len(true):
        return [Chart(title, note="There is no finite prediction with a target.")]
    names = class_names(lab, name, classes)
    right = predicted == true
    note = f"{100 * float(right.double().mean()):.1f}% right on {rows}"
    if classes > MAX_CLASSES:  # the commonest stay, and the rest become one
        common = true.bincount(minlength=classes).argsort(descending=True, stable=True)
        common = common[: MAX_CLASSES - 1].sort().values
        places = torch.full((classes,), len(common)).index_put((common,), torch.arange(len(common)))
        names = [*(names[number] for number in common.tolist()), "others"]
        predicted, true = places[predicted], places[true]
    count = len(names)
    matrix = (true * count + predicted).bincount(minlength=count * count).view(count, count)
    recall = 100 * true[right].bincount(minlength=count) / matrix.sum(1).clamp(min=1)
    filled = torch.where(matrix > 0, matrix, torch.nan)  # a page of zeros would hide the errors
    present = np.flatnonzero(matrix.sum(1).numpy())
    size: dict[str, Any] = {"height": 1.35 if count <= 12 else 1.9, "width": 1.5}
    shown = [names[row] for row in present]
    return [
        Chart(
            title,
            Image(filled, scale="density", limits=(0, int(matrix.max())), annotate=count <= 16),
            x="predicted",
            y="true",
            x_ticks=names,
            y_ticks=names,
            equal=True,
            note=note,
            **size,
        ),
        Chart(
            titled("Right in each class", name, outputs),
            Bars(present, recall[present], horizontal=True, names=shown),
            x="% of the class",
            x_range=(0, 100),
            note=f"Weakest: {shown[int(recall[present].argmin())]}",
            **(rows_for(names) | size),
        ),
    ]


def predictions(lab: RunView) -> list[Chart]:
    """Dots should hug the diagonal. A bend in the errors is a pattern that the model missed."""
    found, rows = _judge(lab, classes=False)
    charts = []
    for name, (_, predicted, true, _) in found.items():
        title = titled("Predicted against true", name, found)
        unit = "" if name == "output" else f" {name}"
        if not len(true):
            charts.append(Chart(title, note="There is no finite prediction with a target."))
            continue
        predicted, true = predicted.double(), true.double()
        errors, variance = predicted - true, float(true.var(correction=0))
        squared = float(errors.square().mean())
        fit = f"R² {1 - squared / variance:.3g} on" if variance else "On"
        dots = torch.linspace(0, len(true) - 1, min(len(true), MAX_DOTS)).round().long()
        ends = [float(true.min()), float(true.max())]
        points = partial(Points, size=5, opacity=0.6, color="blue")
        charts += [
            Chart(
                title,
                Line(ends, ends, color="gray", dashed=True, width=1),
                points(true[dots], predicted[dots]),
                x=f"true{unit}",
                y="predicted",
                note=f"{fit} {rows}",
            ),
            Chart(
                titled("Errors", name, found),
                Rule(y=0),
                points(predicted[dots], errors[dots]),
                x="predicted",
                y="predicted − true",
                note=f"Root mean square {squared**0.5:.3g}",
            ),
        ]
    return charts


def _judge(lab: RunView, classes: bool) -> tuple[dict[str, Verdict], str]:
    """Predict the held-out rows, and flatten what counts of each output of this kind."""

    def read(step: Step) -> dict[str, Verdict]:
        found: dict[str, Verdict] = {}
        for head in judged_heads(lab, step):
            if (verdict := verdict_of(head, step)) and bool(verdict.classes) == classes:
                found |= verdicts.in_own_units(lab, head.name, verdict)
        return {
            name: Verdict(count, predicted[counted], true[counted], counted[counted])
            for name, (count, predicted, true, counted) in found.items()
        }

    parts, rows = verdicts.survey(lab, *verdicts.held_out(lab), read)
    if not parts[0]:
        kind, other = ("classes", "predictions") if classes else ("values", "confusion")
        raise NothingToShow(f"No output of this lab predicts {kind}. Try the panel {other!r}.")
    return {
        name: Verdict(first.classes, *map(torch.cat, zip(*(part[name][1:] for part in parts))))
        for name, first in parts[0].items()
    }, rows
