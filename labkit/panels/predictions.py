"""The metrics stage in pictures: which rows the model gets right, and where it goes wrong."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.charts import Bars, Chart, Image, Line, Points, Rule, contours
from labkit.charts.marks import Mark
from labkit.data.batches import Batch
from labkit.data.trees import map_tree
from labkit.engine.losses import Loss
from labkit.engine.step import Step
from labkit.panels import verdicts
from labkit.panels.by_layer import rows_for
from labkit.panels.panel import NothingToShow
from labkit.panels.steps import is_training
from labkit.panels.verdicts import Verdict, class_names, judged_heads, titled, verdict_of
from labkit.run.run import Run

MOST_CLASSES = 30
MOST_DOTS = 1500
MOST_BOUNDARY_DOTS = 400
GRID, GRID_LIVE = 96, 48


def confusion(lab: Run) -> list[Chart]:
    """A good model fills only the diagonal. A strong cell beside it is a pair of classes it mixes up."""
    found, rows = _judge(lab, classes=True)
    return [
        chart
        for name, verdict in found.items()
        for chart in _confusion(lab, name, verdict, rows, found)
    ]


def _confusion(lab: Run, name: str, verdict: Verdict, rows: str, outputs: Any) -> list[Chart]:
    title, (classes, predicted, true, _) = titled("Confusion", name, outputs), verdict
    if not len(true):
        return [Chart(title, note="There is no finite prediction with a target.")]
    names = class_names(lab, name, classes)
    note = f"{100 * float((predicted == true).double().mean()):.1f}% right on {rows}"
    if classes > MOST_CLASSES:  # the commonest stay, and the rest become one
        common = true.bincount(minlength=classes).argsort(descending=True, stable=True)
        common = common[: MOST_CLASSES - 1].sort().values
        places = torch.full((classes,), len(common)).index_put((common,), torch.arange(len(common)))
        names = [*(names[number] for number in common.tolist()), "others"]
        right, predicted, true = predicted == true, places[predicted], places[true]
    else:
        right = predicted == true
    count = len(names)
    matrix = (true * count + predicted).bincount(minlength=count * count).view(count, count)
    recall = 100 * true[right].bincount(minlength=count) / matrix.sum(1).clamp(min=1)
    present = np.flatnonzero(matrix.sum(1).numpy())
    size = {"height": 1.35 if count <= 12 else 1.9, "width": 1.5}
    shown = [names[row] for row in present]
    return [
        Chart(
            title,
            Image(matrix, scale="density", limits=(0, int(matrix.max())), annotate=count <= 16),
            x="predicted",
            y="true",
            x_ticks=names,
            y_ticks=names,
            equal=True,
            note=note,
            **size,  # type: ignore[arg-type]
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


def predictions(lab: Run) -> list[Chart]:
    """Dots should hug the diagonal, and the errors should show no shape: a bend is a missed pattern."""
    found, rows = _judge(lab, classes=False)
    charts = []
    for name, (_, predicted, true, _) in found.items():
        title = titled("Predicted against true", name, found)
        if not len(true):
            charts.append(Chart(title, note="There is no finite prediction with a target."))
            continue
        predicted, true = predicted.double(), true.double()
        errors, variance = predicted - true, float(true.var(correction=0))
        squared = float(errors.square().mean())
        fit = f"R² {1 - squared / variance:.3g} on" if variance else "On"
        dots = torch.linspace(0, len(true) - 1, min(len(true), MOST_DOTS)).round().long()
        ends = [float(true.min()), float(true.max())]
        style: dict[str, Any] = {"size": 5, "opacity": 0.6, "color": "blue"}
        charts += [
            Chart(
                title,
                Line(ends, ends, color="gray", dashed=True, width=1),
                Points(true[dots], predicted[dots], **style),
                x="true",
                y="predicted",
                note=f"{fit} {rows}",
            ),
            Chart(
                titled("Errors", name, found),
                Rule(y=0),
                Points(predicted[dots], errors[dots], **style),
                x="predicted",
                y="predicted − true",
                note=f"Root mean square {squared**0.5:.3g}",
            ),
        ]
    return charts


def _judge(lab: Run, classes: bool) -> tuple[dict[str, Verdict], str]:
    """For each output of this kind, what counted in the held-out rows, flattened."""

    def read(step: Step) -> dict[str, Verdict]:
        found = {head.name: verdict_of(head, step) for head in judged_heads(lab, step)}
        found = {name: one for name, one in found.items() if one and bool(one.classes) == classes}
        return {
            name: Verdict(count, predicted[counted], true[counted], counted[counted])
            for name, (count, predicted, true, counted) in _in_own_units(lab, step, found).items()
        }

    parts, rows = verdicts.survey(lab, *verdicts.held_out(lab), read)
    if not parts[0]:
        kind, other = ("classes", "predictions") if classes else ("values", "confusion")
        raise NothingToShow(f"No output of this lab predicts {kind}. Try the panel {other!r}.")
    return {
        name: Verdict(first.classes, *map(torch.cat, zip(*(part[name][1:] for part in parts))))
        for name, first in parts[0].items()
    }, rows


def _in_own_units(lab: Run, step: Step, found: dict[str, Any]) -> dict[str, Verdict]:
    """A table's numeric targets were scaled for training. Here each is itself again."""
    encoding = getattr(lab.data, "_encoding", None)
    if encoding is None or encoding.classes or list(found) != ["output"] or found["output"].classes:
        return found
    _, predicted, true, counted = found["output"]
    predicted, true = encoding.answers(predicted), encoding.answers(true)
    return {
        name: Verdict(0, torch.tensor(predicted[name]), torch.tensor(true[name]), column)
        for name, column in zip(true, counted.reshape(len(counted), -1).T)
    }


def boundary(lab: Run) -> Chart:
    """Each dot should lie on its own colour. A ragged border that chases single dots is overfitting."""
    data, which = verdicts.held_out(lab)
    sources = {which: data}
    if lab.data is not None and verdicts.can_read(lab.data):
        sources = {"training": lab.data} | sources
    dots = {name: _dots(lab, source, name) for name, source in sources.items()}
    everywhere = torch.cat([x for x, _, _ in dots.values()]).nan_to_num(0, 0, 0)
    low, high = everywhere.amin(0), everywhere.amax(0)
    margin = torch.where(high > low, 0.08 * (high - low), 1)
    across, up = torch.stack([low - margin, high + margin], 1).tolist()
    _, verdict, example = dots[which]
    scores = _scores_on_grid(lab, across, up, example)
    place: dict[str, Any] = {"x": across, "y": up, "opacity": 0.55}
    marks: list[Mark]
    if not verdict.classes:
        true = torch.cat([one.true[one.counted] for _, one, _ in dots.values()] + [torch.zeros(0)])
        shades: dict[str, Any] = {"limits": Image(true[None]).limits if len(true) else None}
        marks = [Image(scores, smooth=True, label="value", **shades, **place | {"opacity": 0.8})]
    elif verdict.classes == 2:  # class 0 is blue, as everywhere
        marks = [Image(1 - 2 * scores, scale="diverging", limits=(-1, 1), smooth=True, **place)]
        marks.append(contours(Image(scores, **place), levels=[0.5], opacity=0.7, width=1.25))
    else:
        marks = [Image(scores, scale="classes", **place | {"opacity": 0.25})]
    names = class_names(lab, "output", verdict.classes)
    for source, (x, (_, _, true, _), _) in dots.items():
        hollow = source == "validation" and len(dots) > 1
        if not verdict.classes:
            marks.append(Points(*x.T, values=true, hollow=hollow, label=source, **shades))
        for number, name in enumerate(names):
            label = "" if hollow else name
            marks.append(Points(*x[true == number].T, color=number, hollow=hollow, label=label))
    x_name, y_name = verdicts.feature_names(lab, 2) or ("input 0", "input 1")
    ratio = (across[1] - across[0]) / (up[1] - up[0])
    return Chart(
        "Decision boundary" if verdict.classes else "Predicted surface",
        marks,
        x=x_name,
        y=y_name,
        x_range=(across[0], across[1]),
        y_range=(up[0], up[1]),
        equal=0.5 < ratio < 2,
        height=1.6,
        note="Hollow dots are validation rows" if len(dots) > 1 else f"Dots are {which} rows",
    )


def is_plane(inputs: Any) -> bool:
    return isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.shape[1:] == (2,)


def one_per_row(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.true.numel() == len(verdict.true)


def _dots(lab: Run, data: Any, which: str) -> tuple[Tensor, Verdict, Batch]:
    """Some rows as the data has them, their targets, and one batch as an example."""
    given: list[Batch] = []

    def remember(batch: Batch) -> Batch:
        given.append(batch._replace(x=map_tree(Tensor.clone, batch.x)))  # a stage may write to x
        return batch

    def read(step: Step) -> Verdict:
        heads = judged_heads(lab, step)
        verdict = verdict_of(heads[0], step) if heads else None
        if verdict is None or not (is_plane(given[-1].x) and one_per_row(verdict)):
            raise NothingToShow("This needs two inputs, and one class or value for each row.")
        return verdict

    def enough() -> Any:
        for batch in verdicts.batches_of(lab, data, MOST_BOUNDARY_DOTS):
            yield remember(batch)
            if sum(len(one.x) for one in given) >= MOST_BOUNDARY_DOTS:
                return

    parts = verdicts.forward_all(lab, enough(), read)
    if not parts:
        raise NothingToShow(f"The {which} data gave no batch.")
    flat = (torch.cat(column).flatten() for column in zip(*(part[1:] for part in parts)))
    x = torch.cat([batch.x for batch in given]).float().cpu()
    return x, Verdict(parts[0].classes, *flat), given[0]


def _scores_on_grid(lab: Run, across: list[float], up: list[float], example: Batch) -> Tensor:
    """At each cell: the value, or the probability of class 1 among two, or else the class."""
    side = GRID_LIVE if is_training(lab) else GRID
    centres = [torch.linspace(*ends, 2 * side + 1)[1::2] for ends in (up, across)]  # type: ignore[call-overload]
    grid = torch.cartesian_prod(*centres).flip(1).to(example.x)  # (side * side, 2), row by row
    # Stages may expect targets, so each cell borrows those of one row.
    y = map_tree(lambda target: target[:1].repeat_interleave(len(grid), 0), example.y)

    def read(step: Step) -> Tensor:
        head = judged_heads(lab, step)[0]
        output, verdict = step.outputs[head.name].float().cpu(), verdict_of(head, step)
        assert verdict is not None and isinstance(head.loss, Loss)
        if verdict.classes > 2:
            return torch.where(output.isnan().any(1), torch.nan, verdict.predicted)
        if output.numel() > len(grid):
            return output.softmax(1)[:, 1]
        as_given = not verdict.classes or head.loss.scores == "probabilities"
        return output if as_given else output.sigmoid()

    return verdicts.forward_all(lab, [Batch(grid, y)], read)[0].reshape(side, side)
