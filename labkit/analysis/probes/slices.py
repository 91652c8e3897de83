"""Cuts through the loss landscape: along the next update, and in the plane of the run's path."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from labkit.analysis.probes.vectors import flatten, unflatten
from labkit.charts import Chart, Image, Line, Plottable, Points, Rule, contours
from labkit.data.batches import Batch
from labkit.data.data import whole_number
from labkit.journal.sandbox import Sandbox, sandbox
from labkit.journal.view import RunView

MAX_PATH_BYTES = 2**30


@dataclass(frozen=True, eq=False, repr=False)
class UpdateLine(Plottable):
    """At `multiples` of the update: `losses` on its batch, and `sample_losses` on many rows."""

    multiples: np.ndarray
    losses: np.ndarray
    sample_losses: np.ndarray

    @property
    def best(self) -> float:
        """The multiple with the lowest loss on the step's batch. Below 0.5, the step overshoots."""
        return float(self.multiples[np.nan_to_num(self.losses, nan=math.inf).argmin()])

    def __repr__(self) -> str:
        return f"UpdateLine(best={self.best:.3g})"

    def charts(self) -> list[Chart]:
        marks = (
            Line(self.multiples, self.losses, label="this batch"),
            Line(self.multiples, self.sample_losses, label="training rows"),
            Rule(x=0, label="before"),
            Rule(x=1, label="after"),
        )
        return [Chart("Loss along the update", *marks, x="multiple of the update", y="loss")]


def along_update(
    lab: RunView, *, reach: float = 3, points: int = 41, rows: int = 256
) -> UpdateLine:
    """The loss on the line of the next update, from one update back to `reach` updates ahead.

    >>> bowl = lk.Model(lambda x, w: w * w, w=torch.ones(1))
    >>> lab = lk.Lab(bowl, None, loss=lambda output, _: output, updater=lk.SGD(0.25))
    >>> lk.probes.along_update(lab)
    UpdateLine(best=2)
    """
    if not 1 <= reach < math.inf:
        raise ValueError(f"reach counts updates, and must be at least 1, not {reach!r}.")
    multiples = np.linspace(-1, reach, whole_number(points, "points", 2))
    with sandbox(lab) as box, box.progress("Along the update", 2 * points, "point") as advance:
        batch, sample = box.next_batch(), box.sample(whole_number(rows, "rows"))
        parameters = box.parameters
        before = _position(parameters)
        if box.train(batch) is None:
            raise ValueError("The next update is not finite. lab.diagnose() looks for the cause.")
        change = _position(parameters) - before
        box.restore(box.present)
        curves = [
            [_loss_at(box, before + k * change, batches, advance) for k in multiples.tolist()]
            for batches in ([batch], sample)
        ]
    return UpdateLine(multiples, *map(np.array, curves))


@dataclass(frozen=True, eq=False, repr=False)
class Landscape(Plottable):
    """`losses[j, i]` is the loss at the present parameters + `x[i]`, `y[j]` times the `directions`.

    `path` is the shadow of the run on that plane, at `iterations`. `explained` is the share of
    the path that the plane holds: the lower it is, the less the picture says of the run.
    """

    x: np.ndarray
    y: np.ndarray
    losses: np.ndarray
    directions: tuple[dict[str, Tensor], ...]
    iterations: np.ndarray
    path: np.ndarray
    explained: float

    def __repr__(self) -> str:
        return f"Landscape({len(self.x)} x {len(self.y)}, explained={self.explained:.2f})"

    def charts(self) -> list[Chart]:
        logarithmic = not (self.losses <= 0).any()
        edges = [(1.5 * a[0] - a[1] / 2, 1.5 * a[-1] - a[-2] / 2) for a in (self.x, self.y)]
        heights = np.log10(self.losses) if logarithmic else self.losses
        label = "log10 of the loss" if logarithmic else "loss"
        image = Image(heights, x=edges[0], y=edges[1], smooth=True, label=label)
        marks = [
            image,
            contours(image),
            Line(*self.path.T, color="red", dots=True, label="path"),
            Points([0], [0], color="red", size=11, hollow=True, label="now"),
        ]
        note = f"The plane holds {self.explained:.0%} of the path." * (len(self.path) > 1)
        axes = {"x": "first direction", "y": "second direction"}
        return [Chart("Loss landscape", marks, note=note, width=1.5, height=1.4, **axes)]  # type: ignore[arg-type]


def landscape(lab: RunView, *, size: int = 21, points: int = 20, rows: int = 256) -> Landscape:
    """The loss on a `size` x `size` grid through the present parameters, and the run's path.

    The plane is the one that lies closest to `points` states along the run. Where there is no
    path, or it cannot be replayed, the directions are random, and scaled by each tensor's norm.
    Of a very large model, only as many states are taken as fit in 1 GB, but at least three.

    >>> lab.fit(epochs=5, progress=False)
    >>> lk.probes.landscape(lab, size=5).losses.shape
    (5, 5)
    """
    whole_number(size, "size", 3)
    total = whole_number(points, "points") + size**2
    with sandbox(lab) as box, box.progress("Landscape", total, "point") as advance:
        sample, parameters = box.sample(whole_number(rows, "rows")), box.parameters
        if len(here := _position(parameters)) < 2:
            raise ValueError("A plane needs two parameters. For one, use lk.probes.along_update.")
        points = min(points, max(3, MAX_PATH_BYTES // here.nbytes)) if box.state_at(0) else 1
        offsets, visited = here.new_empty(points, len(here)), []  # [points, parameters]
        for row, iteration in enumerate(box.along_run(points)):
            offsets[row] = _position(parameters) - here
            visited.append(iteration)
            advance()
        offsets = offsets[: len(visited)]
        directions = _plane(offsets, parameters)  # [2, parameters], orthonormal
        path = offsets @ directions.T
        extent = path.amax(0) - path.amin(0)
        margins = extent.clamp(min=extent.max() / 4) / 3 if extent.any() else here.norm() / 2 or 1
        ends = zip((path.amin(0) - margins).tolist(), (path.amax(0) + margins).tolist())
        x, y = (np.linspace(low, high, size) for low, high in ends)
        losses = [
            [
                _loss_at(box, here + a * directions[0] + b * directions[1], sample, advance)
                for a in x.tolist()
            ]
            for b in y.tolist()
        ]
    explained = (path.square().sum() / offsets.square().sum()).nan_to_num(1).item()
    named = tuple(unflatten(direction, parameters) for direction in directions)
    return Landscape(x, y, np.array(losses), named, np.array(visited), path.numpy(), explained)


def _plane(offsets: Tensor, parameters: dict[str, Tensor]) -> Tensor:
    """The two main directions of the path. Random ones make up for those it lacks."""
    _, sizes, directions = torch.linalg.svd(offsets, full_matrices=False)
    found = list(directions[sizes > 1e-6 * sizes[0]][:2])
    found = [d * (-1 if d @ offsets[0] > 0 else 1) for d in found]  # the run goes right and up
    generator = torch.Generator().manual_seed(0)
    while len(found) < 2:
        parts = [flatten([parameter.detach()]) for parameter in parameters.values()]
        scales = torch.cat([(p.square().mean().sqrt() + 1e-3).expand(len(p)) for p in parts])
        direction = scales * torch.randn(len(scales), dtype=scales.dtype, generator=generator)
        direction -= sum((direction @ other) * other for other in found)
        found.append(direction / direction.norm())
    return torch.stack(found)


def _position(parameters: dict[str, Tensor]) -> Tensor:
    return flatten(parameter.detach() for parameter in parameters.values())


def _loss_at(
    box: Sandbox, position: Tensor, batches: Sequence[Batch], advance: Callable[[], None]
) -> float:
    with box.standing_at(unflatten(position, box.parameters)), torch.no_grad():
        loss = box.loss(batches).item()
    advance()
    return loss
