"""The plane with its points and what the network makes of it, and the loss curves."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from labkit.charts import Chart, Image, Line, Points, Rule, Thinner, contours
from labkit.charts.marks import Mark
from labkit.data.data import Data
from labkit.lab import Lab

REACH = 6.0  # the built-in shapes lie within this distance of both axes
CELLS, FINE_CELLS = 60, 150
MAX_POINTS = 1500
MAX_EDITS = 12


@dataclass(frozen=True)
class Piece:
    """A unit, or with `source` the link into it from that unit of the layer before.

    Layer 0 holds the features. Its `index` counts all of them, whether they are on or off.
    """

    name: str
    layer: int
    index: int
    source: int | None = None


class Plane:
    """A lab's points, and the part of the plane that they lie in."""

    def __init__(self, lab: Lab, built_in: bool) -> None:
        assert lab.data is not None
        self.lab, self.data, self.built_in = lab, lab.data, built_in
        self.classes = self.data.classes or []
        # A value is blue above zero and orange below, and so are the second and the first class.
        self.colors = ["orange", "blue"] if len(self.classes) == 2 else range(len(self.classes))
        self.limit = 1.0 if self.classes or built_in else 2.0
        ends = np.array([[-REACH, REACH]] * 2)
        if not built_in:
            x = torch.cat([part.x for part in (self.data, self.data.validation) if part]).double()
            low, high = x.amin(dim=0).numpy(), x.amax(dim=0).numpy()
            margin = np.where(high > low, high - low, 1) / 16
            ends = np.stack([low - margin, high + margin], axis=1)
        self.x, self.y = map(tuple, ends.tolist())
        self._grids: dict[int, Tensor] = {}

    def grid(self, cells: int) -> Tensor:
        """The centres of the cells, row by row from the bottom: (cells * cells, 2)."""
        if cells not in self._grids:
            x, y = (torch.linspace(a, b, 2 * cells + 1)[1::2] for a, b in (self.x, self.y))
            self._grids[cells] = torch.cartesian_prod(y, x).flip(1)
        return self._grids[cells]

    def maps(self, cells: int) -> list[np.ndarray]:
        """What each layer gives all over the plane, without dropout: (units, cells, cells).

        The first holds the features, and the last the predictions: values, the probability of
        each class, or for two classes the second's probability less the first's.
        """
        values = self.grid(cells).to(next(self.lab.model.parameters()))
        found = {}
        with torch.no_grad():
            for name, layer in self.lab.model.named_children():
                if not isinstance(layer, nn.Dropout):
                    values = layer.forward(values)  # not a call, which a watching hook would see
                if not name.startswith(("hidden", "dropout")):
                    found[name] = values
            if self.classes:
                many = len(self.classes) > 2
                found["output"] = values.softmax(dim=1) if many else (values / 2).tanh()
        return [one.T.reshape(-1, cells, cells).float().cpu().numpy() for one in found.values()]

    def chart(
        self, unit: Piece | None = None, *, held_out: bool = True, hard: bool = False
    ) -> Chart:
        """The prediction, or what one unit of the diagram gives, under the points."""
        classes = len(self.classes) > 2 and unit is None
        maps = self.maps(FINE_CELLS if hard or classes else CELLS)
        values = maps[-1][0] if unit is None else maps[unit.layer][unit.index]
        limit = self.limit if unit is None else color_limit(values)
        image = partial(Image, x=self.x, y=self.y, opacity=0.25 if classes else 0.5)
        if classes:
            marks: list[Mark] = [image(maps[-1].argmax(0), scale="classes")]
        else:
            label = "" if self.classes and unit is None else "value"
            values, limits = limit * np.sign(values) if hard else values, (-limit, limit)
            heat = image(values, scale="diverging", limits=limits, smooth=not hard, label=label)
            marks = [heat]
            if self.classes and unit is None and not hard:
                marks.append(contours(heat, levels=[0], opacity=0.45))
        marks += self._training_marks + self._held_out_marks * held_out + self._batch_marks()
        across, up = ("x₁", "x₂") if self.built_in else self._axis_names
        return Chart(
            "Prediction" if unit is None else unit.name.capitalize(),
            marks,
            x=across,
            y=up,
            x_range=self.x,
            y_range=self.y,
            equal=self.built_in,
            height=1.5,
        )

    @property
    def _axis_names(self) -> list[str]:
        names = zip(("x₁", "x₂"), self.data.features or ())
        return [axis if name in ("x1", "x2") else f"{axis}: {name}" for axis, name in names]

    @cached_property
    def _training_marks(self) -> list[Points]:
        return self._points(self.data, hollow=False)

    @cached_property
    def _held_out_marks(self) -> list[Points]:
        return self._points(self.data.validation, hollow=True) if self.data.validation else []

    def _points(self, data: Data, hollow: bool) -> list[Points]:
        rows = torch.linspace(0, len(data) - 1, min(len(data), MAX_POINTS)).long()
        x, y = data.x[rows], data.y[rows].reshape(-1)
        dots = partial(Points, size=4.5 if hollow else 6, hollow=hollow)
        if not self.classes:
            shaded = dots(*x.T, values=y, scale="diverging", limits=(-self.limit, self.limit))
            # The ring keeps a point in sight where the prediction has the same colour.
            marks = [Points(*x.T, size=7.5, color="gray", opacity=0.45), shaded]
        else:
            marks = []
            for number, (name, color) in enumerate(zip(self.classes, self.colors)):
                label = "" if hollow else f"class {name}" if name.isdigit() else name
                marks.append(dots(*x[y == number].T, color=color, label=label))
        key = Points(np.nan, 0, color="gray", hollow=True, label="held out")  # for the legend alone
        return marks + [key] * hollow

    def _batch_marks(self) -> list[Points]:
        if (step := self.lab.current) is None:
            return []
        x = step.inputs
        return [Points(*x.T, size=11, color="ink", opacity=0.55, label="this batch")]


def color_limit(values: np.ndarray) -> float:
    """Where colours saturate: at 1, unless most of the plane would then be one flat colour."""
    return max(1.0, float(np.abs(np.nan_to_num(values)).max()) / 2)


class Curves:
    """The loss on the training and the held-out points, over the whole recorded run."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self._thinners = {name: Thinner(points=300) for name in ("steps", "loss", "val_loss")}

    def chart(self) -> Chart:
        lab, history = self.lab, self.lab.history
        ends = history.epoch_values("iteration", future=True)
        marks: list[Mark] = []
        for name, label, color in (("loss", "training", "ink"), ("val_loss", "held out", "green")):
            if len(ends) > 1 and name in history.epoch_names:
                values = history.epoch_values(name, future=True)
                label += f" {values[lab.epoch - 1]:#.3g}" * (lab.epoch > 0)
                rows, values = self._thinners[name].extremes(values, history.revision)
                marks.append(Line(ends[rows], values, label=label, color=color))
        if not marks:  # before there are epochs to join, each step is shown
            values = history.values("loss", future=True)
            steps, values = self._thinners["steps"].extremes(values, history.revision)
            marks.append(Line(steps + 1, values, label="training", color="ink"))
        marks += [Rule(x=edit.iteration, color="orange") for edit in history.edits[-MAX_EDITS:]]
        if lab.iteration < history.length:
            marks.append(Rule(x=lab.iteration, label="now", color="blue", dashed=False))
        x_range = (0, max(10, history.length))
        y_range = (0, None if history.length else 1)
        return Chart(
            "Loss", marks, x="step", x_range=x_range, y_range=y_range, timeline=True, height=0.62
        )
