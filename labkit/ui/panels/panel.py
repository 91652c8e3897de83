"""What a panel is: a function of a lab that returns charts, with a name and a hint."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from labkit.charts.chart import Chart, Charts, as_charts
from labkit.journal.view import RunView

Draw = Callable[[RunView], Charts]


class NothingToShow(Exception):
    """Raised inside a panel that has no picture for this lab. The reason takes its place."""


@dataclass(frozen=True, repr=False)
class Panel:
    """A named view of a lab: `draw(lab)` returns charts, and `hint` says what to look for.

    A plain function serves as a panel too: its name is the title, and its docstring the hint.
    The dashboard offers a panel for its `stage`, and only to labs for which `applies` is true.

    >>> from labkit.panels import Panel
    >>> Panel("bias", lambda lab: lk.charts.Bars([0], lab.model.bias), hint="It should settle.")
    Panel('bias')
    """

    name: str
    draw: Draw
    _: KW_ONLY
    title: str = ""
    stage: str | None = None
    hint: str = ""
    applies: Callable[[RunView], object] = lambda lab: True

    def __post_init__(self) -> None:
        if not callable(self.draw):
            raise TypeError("Panel takes a name, then a function of the lab that returns charts.")
        object.__setattr__(self, "title", self.title or self.name.replace("_", " ").capitalize())

    def __call__(self, lab: RunView) -> list[Chart]:
        try:
            return as_charts(self.draw(lab))
        except NothingToShow as reason:
            return [Chart(self.title, note=str(reason))]

    def __repr__(self) -> str:
        return f"Panel({self.name!r})"


PanelLike = Panel | str | Draw


def from_function(
    draw: Draw, stage: str | None = None, applies: Callable[[RunView], object] = lambda lab: True
) -> Panel:
    """A panel named after a function, with the first paragraph of its docstring as the hint."""
    name = getattr(draw, "__name__", type(draw).__name__).strip("<>")
    about = inspect.getdoc(draw) if inspect.isroutine(draw) else None
    hint = " ".join((about or "").split("\n\n")[0].split())
    return Panel(name, draw, hint=hint, stage=stage, applies=applies)
