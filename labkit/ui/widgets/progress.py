"""The board that a blocking `fit` shows: curves and figures, with nothing to press."""

from collections.abc import Sequence
from typing import Any

import ipywidgets

from labkit.journal.view import Run
from labkit.ui.widgets.board import Board, styled
from labkit.ui.widgets.transport import FIGURES_SECONDS, figures
from labkit.ui.widgets.views import PanelView


class Progress(Board):
    def __init__(self, lab: Run, panels: Sequence[Any]) -> None:
        super().__init__(lab)
        self._step = ipywidgets.HTML()
        self._figures = styled(ipywidgets.HTML(), "lk-status")
        self.keep_fresh(self._count, period=FIGURES_SECONDS)
        views = [PanelView(self, panel) for panel in panels]
        for view in views:
            view.clicks = "none"
        self.children = [
            styled(ipywidgets.HBox([self._step, self._figures]), "lk-transport"),
            styled(ipywidgets.HBox(views), "lk-panels"),
        ]
        self.refresh()

    def _count(self) -> None:
        self._step.value = (
            f"<b>step {self.lab.iteration:,}</b>&emsp;"
            '<span class="lk-caption">The kernel\'s stop button (■) pauses.</span>'
        )
        self._figures.value = figures(self.lab)
