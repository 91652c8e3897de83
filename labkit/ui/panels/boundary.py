"""What a model with two inputs says at every point of their plane."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from labkit.charts import Chart, Image, Points, contours
from labkit.charts.marks import Mark
from labkit.data.batches import Batch
from labkit.data.data import Data
from labkit.data.trees import map_tree
from labkit.engine.losses import Loss
from labkit.engine.step import Step
from labkit.journal.view import RunView
from labkit.ui.panels import verdicts
from labkit.ui.panels.names import class_names, plane_names
from labkit.ui.panels.panel import NothingToShow
from labkit.ui.panels.steps import is_training
from labkit.ui.panels.verdicts import Verdict, is_plane, judged_heads, one_per_row, verdict_of

MAX_DOTS = 400
GRID, GRID_LIVE = 96, 48


def boundary(lab: RunView) -> Chart:
    """Dots should lie on their own colour. A border that chases single dots is overfitting."""
    dots = {name: _dots(lab, data, name) for name, data in verdicts.readable_data(lab).items()}
    which = next(iter(dots))
    everywhere = torch.cat([x for x, _, _ in dots.values()]).nan_to_num(0, 0, 0)
    low, high = everywhere.amin(0), everywhere.amax(0)
    margin = torch.where(high > low, 0.08 * (high - low), 1)
    across, up = torch.stack([low - margin, high + margin], 1).tolist()
    _, verdict, example = dots[which]
    scores = _scores_on_grid(lab, across, up, example)
    image = partial(Image, x=across, y=up)
    marks: list[Mark]
    if not verdict.classes:
        true = torch.cat([one.true[one.counted] for _, one, _ in dots.values()] + [torch.zeros(0)])
        limits = Image(true[None]).limits if len(true) else None
        marks = [image(scores, smooth=True, label="value", opacity=0.8, limits=limits)]
    elif verdict.classes == 2:  # class 0 is blue, as everywhere
        marks = [
            image(1 - 2 * scores, scale="diverging", limits=(-1, 1), smooth=True, opacity=0.55)
        ]
        marks.append(contours(image(scores), levels=[0.5], opacity=0.7, width=1.25))
    else:
        marks = [image(scores, scale="classes", opacity=0.25)]
    names = class_names(lab, "output", verdict.classes)
    for source, (x, (_, _, true, _), _) in dots.items():
        hollow = source == "validation" and len(dots) > 1
        if not verdict.classes:
            marks.append(Points(*x.T, values=true, hollow=hollow, limits=limits))
        for number, name in enumerate(names):
            label = "" if hollow else name
            marks.append(Points(*x[true == number].T, color=number, hollow=hollow, label=label))
    x_name, y_name = plane_names(lab)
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


def _dots(lab: RunView, data: Data, which: str) -> tuple[Tensor, Verdict, Batch]:
    """Some rows as the data has them, their targets, and one batch as an example."""
    given: list[Batch] = []

    def read(step: Step) -> Verdict:
        heads = judged_heads(lab, step)
        verdict = verdict_of(heads[0], step) if heads else None
        if verdict is None or not (is_plane(given[-1].x) and one_per_row(verdict)):
            raise NothingToShow("This needs two inputs, and one class or value for each row.")
        return verdict

    def enough() -> Iterator[Batch]:
        for batch in verdicts.batches_of(lab, data, MAX_DOTS):
            given.append(batch._replace(x=map_tree(Tensor.clone, batch.x)))  # a stage may edit x
            yield batch
            if sum(len(one.x) for one in given) >= MAX_DOTS:
                return

    parts = verdicts.forward_all(lab, enough(), read)
    if not parts:
        raise NothingToShow(f"The {which} data gave no batch.")
    flat = (torch.cat(column).flatten() for column in zip(*(part[1:] for part in parts)))
    x = torch.cat([batch.x for batch in given]).float().cpu()
    return x, Verdict(parts[0].classes, *flat), given[0]


def _scores_on_grid(lab: RunView, across: list[float], up: list[float], example: Batch) -> Tensor:
    """At each cell: the value, or the probability of class 1 among two, or else the class."""
    side = GRID_LIVE if is_training(lab) else GRID
    centres = [torch.linspace(low, high, 2 * side + 1)[1::2] for low, high in (up, across)]
    grid = torch.cartesian_prod(*centres).flip(1).to(example.x)  # (side * side, 2), row by row
    # Stages may expect targets, so each cell borrows those of one row.
    y = map_tree(lambda target: target[:1].repeat_interleave(len(grid), 0), example.y)

    def read(step: Step) -> Tensor:
        head = judged_heads(lab, step)[0]
        output, verdict = step.outputs[head.name].float().cpu(), verdict_of(head, step)
        assert verdict is not None and isinstance(head.loss, Loss)
        if verdict.classes > 2:
            return torch.where(output.isnan().any(1), torch.nan, verdict.predicted)
        if output.numel() > len(output):
            return output.softmax(1)[:, 1]
        as_given = not verdict.classes or head.loss.scores == "probabilities"
        return output if as_given else output.sigmoid()

    pieces = verdicts.pieces_of(lab, Batch(grid, y))
    return torch.cat(verdicts.forward_all(lab, pieces, read)).reshape(side, side)
