"""The built-in panels, in the order of the stages that they show."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from labkit.charts import figure
from labkit.engine.patterns import unknown
from labkit.panels import curves
from labkit.panels.panel import Panel, from_function
from labkit.run.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BUILT_IN = [
    from_function(curves.loss, stage="loss"),
    from_function(curves.metrics, stage="metrics"),
]

PANELS: Mapping[str, Panel] = MappingProxyType({panel.name: panel for panel in _BUILT_IN})


def resolve(panel: Any) -> Panel:
    """The panel that a name, a function of the lab or a `Panel` stands for.

    >>> from labkit.panels import resolve
    >>> resolve("loss").stage
    'loss'
    """
    if isinstance(panel, Panel):
        return panel
    if isinstance(panel, str):
        if panel not in PANELS:
            raise unknown("panel", panel, PANELS)
        return PANELS[panel]
    if not callable(panel):
        raise TypeError(
            f"A panel is a name, or a function of the lab that returns charts, not a "
            f"{type(panel).__name__}. The names are {', '.join(PANELS)}."
        )
    return from_function(panel)


def available(lab: Run) -> list[Panel]:
    """The built-in panels that have something to show for this lab, in stage order.

    >>> from labkit.panels import PANELS, available
    >>> PANELS["loss"] in available(lab)
    True
    """
    return [panel for panel in PANELS.values() if panel.applies(lab)]


def plot(lab: Run, panel: Any = "loss") -> Figure:
    """A panel as a matplotlib figure, under its hint. `lab.plot(panel)` calls this.

    >>> from labkit.panels import plot
    >>> plot(lab, "loss")
    <Figure size ... with 1 Axes>
    """
    chosen = resolve(panel)
    return figure(chosen(lab), title=chosen.hint)
