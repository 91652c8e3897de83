"""A race: several updaters from one start on one surface, each in a lab of its own."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import cycle

import numpy as np
import torch
from numpy.typing import ArrayLike

from labkit.apps.playground.showing import Follower, Showable
from labkit.apps.playground.surfaces import Pair, Surface, SurfaceLike, as_point, as_surface
from labkit.charts import Chart, Line, Plottable, Points, Rule
from labkit.charts.marks import Mark
from labkit.data.data import whole_number
from labkit.engine.formula import spell
from labkit.engine.losses import Term
from labkit.engine.model import Model
from labkit.engine.patterns import as_list
from labkit.engine.step import Step
from labkit.engine.updater import Updater
from labkit.lab import Lab
from labkit.runtime.finite import NonFiniteError

COLORS = ("blue", "orange", "green", "pink", "violet", "red", "gold", "sky", "brown", "gray")
Updaters = Updater | Iterable[Updater] | Mapping[str, Updater]
FAR = 1e4  # a path has diverged once it is this many times as far out as the edge of the picture


def race(
    surface: SurfaceLike = "ravine",
    updaters: Updaters | None = None,
    *,
    start: ArrayLike | None = None,
    steps: int | None = None,
    bounds: ArrayLike | None = None,
) -> "Race":
    """Race updaters down a surface. In a notebook, a click on the surface picks a new start.

    | `surface` | the loss |
    | --- | --- |
    | "ravine" | (x² + 25 y²) / 2 |
    | "rosenbrock" | (1 - x)² + 100 (y - x²)² |
    | "saddle" | (x² - y²) / 2 + y⁴ / 16 |
    | "himmelblau" | (x² + y - 11)² + (x + y² - 7)² |
    | a function | of `(x, y)` or of one point, written with torch |

    `updaters` is a list, or a dict by label; without it, five usual ones race. `bounds` is the
    part of the plane to draw: `((left, right), (bottom, top))`.

    >>> updaters = {"timid": lk.SGD(0.25), "wild": lk.SGD(5.0)}
    >>> race = lk.race(lambda x, y: x**2 + y**2, updaters, start=(2, 1), steps=20)
    >>> race.paths["timid"][:3].tolist()
    [[2.0, 1.0], [1.0, 0.5], [0.5, 0.25]]
    >>> race.diverged
    {'wild': 5}
    """
    return Race(as_surface(surface, bounds), updaters, start, steps)


class Race(Showable, Plottable):
    """What `lk.race` returns. `paths`, `losses`, `labs` and `updaters` are dicts by label.

    A path has the shape (steps + 1, 2), and a loss for each of its points. `diverged` gives the
    step at which a path was cut short, for those that were.

    >>> print(lk.race("ravine", [lk.SGD(0.02), lk.SGD(0.1)], steps=30))
    Race on ravine from (-4, 1.5), 30 steps
      SGD lr=0.02  loss 2.38 at (-2.18, 0)
      SGD lr=0.1   diverged
    """

    def __init__(
        self,
        surface: Surface,
        updaters: Updaters | None,
        start: ArrayLike | None,
        steps: int | None,
    ) -> None:
        super().__init__()
        self._surface = surface
        self.start, self.steps = surface.start, surface.steps
        self.updaters = dict(surface.updaters)
        self.run(start=start, steps=steps, updaters=updaters)

    def run(
        self,
        *,
        surface: SurfaceLike | None = None,
        updaters: Updaters | None = None,
        start: ArrayLike | None = None,
        steps: int | None = None,
    ) -> None:
        """Race again, with these changes. Another surface brings its own start and steps.

        >>> race = lk.race("saddle", lk.Adam(0.1), steps=5)
        >>> race.run(start=(1, 2))
        >>> race.paths["Adam"][0]
        array([1., 2.])
        """
        new = None if surface is None else as_surface(surface)
        usual = new or self
        start = usual.start if start is None else as_point(start)
        steps = usual.steps if steps is None else whole_number(steps, "steps")
        surface = (new or self._surface).showing(start)
        if updaters is None:  # the usual five have other rates on each surface
            updaters = usual.updaters if self.updaters == self._surface.updaters else self.updaters
        updaters = _labelled(updaters)
        _check_start(surface, start)
        labs = {label: _descend(surface, one, start, steps) for label, one in updaters.items()}
        # Nothing is kept until all have run, so a failure leaves the last race as it was.
        self._surface, self.updaters, self.labs = surface, updaters, labs
        self.start, self.steps = start, steps
        self.paths: dict[str, np.ndarray] = {}
        self.losses: dict[str, np.ndarray] = {}
        self.diverged: dict[str, int] = {}
        edge = np.abs(surface.bounds).max()
        for label, lab in labs.items():
            rows = _record(lab)  # (points, 3): x, y and the loss
            lost = ~np.isfinite(rows).all(axis=1) | (np.abs(rows[:, :2]).max(axis=1) > FAR * edge)
            if lost.any() or lab.iteration < steps:
                self.diverged[label] = int(lost.argmax()) if lost.any() else len(rows)
                rows = rows[: self.diverged[label]]
            self.paths[label], self.losses[label] = rows[:, :2], rows[:, 2]
        self._tell_boards()

    def charts(self, step: int | None = None) -> list[Chart]:
        """The surface with the paths, and the loss along them; with `step`, only that far.

        >>> [chart.title for chart in lk.race("saddle", steps=5).charts()]
        ['Paths on saddle', 'Loss']
        """
        step = self.steps if step is None else whole_number(step, "step", 0)
        return [self._path_chart(self.start, step), self._loss_chart(step)]

    def show(self) -> Follower:
        """The race as a widget, which is also what a notebook displays.

        >>> race = lk.race(steps=5)
        >>> race.show()
        Race()
        >>> race.close()
        """
        from labkit.apps.playground.race_board import RaceBoard

        return self._add_board(RaceBoard(self))

    def __repr__(self) -> str:
        width = max(map(len, self.paths))
        lines = [f"Race on {self._surface.name} from {_place(self.start)}, {self.steps} steps"]
        for label, path in self.paths.items():
            end = f"loss {_short(self.losses[label][-1])} at {_place(path[-1])}"
            lines.append(f"  {label:<{width}}  {'diverged' if label in self.diverged else end}")
        return "\n".join(lines)

    def _path_chart(self, start: Pair, step: int) -> Chart:
        """The paths up to a step. Before step 0 there are only the surface and the start."""
        across, up = self._surface.bounds
        wide, tall = across[1] - across[0], up[1] - up[0]
        marks, heads = list(self._surface.marks), []
        for (label, path), color in zip(self.paths.items() if step >= 0 else (), cycle(COLORS)):
            x, y = path[: step + 1].T
            # A dot for each step, except where they would merge into a smear.
            apart = np.flatnonzero(np.hypot(np.diff(x) / wide, np.diff(y) / tall) > 0.016)
            names = [f"{label}, step {number}" for number in apart]
            marks.append(Points(x[apart], y[apart], size=5, color=color, names=names))
            marks.append(Line(x, y, label=label, color=color))
            heads.append(Points(x[-1], y[-1], size=10, color=color, names=label))
        return Chart(
            f"Paths on {self._surface.name}",
            [*marks, Points(*start, size=11, hollow=True, color="ink", names="start"), *heads],
            x="x",
            y="y",
            x_range=across,
            y_range=up,
            equal=0.5 < wide / tall < 2.5,
            legend=False,
            width=1.5,
            height=1.75,
        )

    def _loss_chart(self, step: int) -> Chart:
        marks: list[Mark] = [Rule(x=step)] if step < self.steps else []
        counted = []  # a diverging run must not stretch the axis
        for (label, losses), color in zip(self.losses.items(), cycle(COLORS)):
            name = f"{label} (diverged)" if label in self.diverged else label
            marks.append(Line(losses[: step + 1], label=name, color=color))
            counted += list(losses[:1] if label in self.diverged else losses)
        low, high, first = min(counted), max(counted), counted[0]
        log, pad = low >= 0 and first > 0, (high - low or 1) / 20
        return Chart(
            "Loss",
            marks,
            x="step",
            log_y=log,
            x_range=(0, self.steps),
            y_range=(max(low / 2, first * 1e-9), 2 * high) if log else (low - pad, high + pad),
            width=1,
            height=1.75,
        )


def _descend(surface: Surface, updater: Updater, start: Pair, steps: int) -> Lab:
    def x(step: Step) -> torch.Tensor:
        return step.parameters["point"][0].clone()

    def y(step: Step) -> torch.Tensor:
        return step.parameters["point"][1].clone()

    def height(step: Step) -> torch.Tensor:
        return step.outputs["output"]

    model = Model(surface.height, point=torch.tensor(start, dtype=torch.get_default_dtype()))
    lab = Lab(model, None, loss=Term(height), metrics=[Term(x), Term(y)], updater=updater)
    with suppress(NonFiniteError):  # the lab stays at its last good step
        lab.fit(steps=steps, progress=False)
        if lab.iteration < steps:  # in a notebook, fit ends quietly at an interrupt
            raise KeyboardInterrupt
    return lab


def _record(lab: Lab) -> np.ndarray:
    """x, y and the loss before each step, from the history, and after the last."""
    point = next(lab.model.parameters()).detach()
    last = [*point.tolist(), float(lab.predict())]
    before = np.stack([lab.history.values(name) for name in ("x", "y", "loss")], axis=1)
    return np.vstack([before, last])


def _check_start(surface: Surface, start: Pair) -> None:
    point = torch.tensor(start, dtype=torch.get_default_dtype(), requires_grad=True)
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):
        height = surface.height(point)
        if not height.requires_grad:
            raise ValueError(
                f"{surface.name} has no gradient. Compute it from x and y with torch's functions, "
                "without float(), item() or torch.tensor()."
            )
        (slope,) = torch.autograd.grad(height, point)
    if not (height.isfinite() and slope.isfinite().all()):
        raise ValueError(
            f"The loss or its slope is not finite at {_place(start)}. Start elsewhere."
        )


def _labelled(given: Updaters | None) -> dict[str, Updater]:
    """Updaters by label. Those of one name are told apart by the options in which they differ."""
    updaters = as_list(given.values() if isinstance(given, Mapping) else given)
    if not updaters:
        raise ValueError("A race needs an updater, such as [lk.SGD(0.05), lk.Adam(0.1)].")
    for updater in updaters:
        if not isinstance(updater, Updater):
            raise TypeError(
                f"A race takes updaters such as lk.Adam(0.1), but got {spell(updater)}. Wrap a "
                "rule in lk.Updater, and a class of torch.optim in lk.TorchOptimizer."
            )
    labels = list(map(str, given)) if isinstance(given, Mapping) else []
    for updater in updaters[len(labels) :]:
        same_name = [other.options for other in updaters if other.name == updater.name]
        differing = [
            f"{option}={spell(value)}"
            for option, value in updater.options.items()
            if any(options.get(option) != value for options in same_name)
        ]
        labels.append(" ".join([updater.name, *differing]))
    return {
        label if labels.count(label) == 1 else f"{label} #{place + 1}": updater
        for place, (label, updater) in enumerate(zip(labels, updaters))
    }


def _short(value: float) -> str:
    """Three digits, and none that rounding decides."""
    return f"{round(value, 4) + 0.0:.3g}"


def _place(point: Pair | np.ndarray) -> str:
    return f"({_short(point[0])}, {_short(point[1])})"
