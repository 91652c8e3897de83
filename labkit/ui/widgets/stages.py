"""The stages of a step as a strip. The current one is lit, and a click shows what one produced."""

import html
from collections.abc import Callable

import ipywidgets

from labkit.ui.widgets.board import Board, discard, notice, set_class, set_shown, styled
from labkit.ui.widgets.notebook import describe


class StageStrip(ipywidgets.HBox):
    """A button for each stage. Place `produced` too: it shows the chosen stage's tensors.

    `on_choose(stage)` is called on the main loop, with None when the choice is undone.
    """

    def __init__(self, board: Board, on_choose: Callable[[str | None], None] | None = None) -> None:
        super().__init__()
        self.add_class("lk-strip")
        self.board, self.on_choose = board, on_choose
        self.buttons: dict[str, ipywidgets.Button] = {}
        self.chosen: str | None = None
        self.produced = styled(ipywidgets.HTML(), "lk-produced")
        self._state: object = None
        board.keep_fresh(self._refresh)
        board.keep_fresh(self._explain, period=0.5, wanted=lambda: self.chosen is not None)

    def choose(self, stage: str | None) -> None:
        self.chosen = None if stage == self.chosen else stage
        if self.on_choose:
            self.on_choose(self.chosen)

    def _build(self, stages: list[str]) -> None:
        old, self.buttons = self.buttons, {}
        for stage in stages:
            button = ipywidgets.Button(description=stage, tooltip=f"Show what {stage} produces")
            button.on_click(lambda _, stage=stage: self.board.do(lambda lab: self.choose(stage)))
            self.buttons[stage] = button
        self.children = list(self.buttons.values())
        for button in old.values():
            discard(button)
        if self.chosen not in stages:
            self.chosen = None

    def _refresh(self) -> None:
        lab = self.board.lab
        stages = list(lab.stages)
        if stages != list(self.buttons):
            self._build(stages)
        current = None if lab.current is None else lab.current.stage
        reached = stages.index(current) if current in stages else -1
        state = (stages, reached, self.chosen, lab.status == "fitting")
        if state == self._state:
            return
        self._state = state
        for place, (stage, button) in enumerate(self.buttons.items()):
            with button.hold_sync():
                set_class(button, "lk-done", place < reached)
                set_class(button, "lk-current", place == reached)
                set_class(button, "lk-chosen", stage == self.chosen)
                button.disabled = lab.status == "fitting"
        set_shown(self.produced, self.chosen is not None)

    def _explain(self) -> None:
        lab, stage = self.board.lab, self.chosen or ""
        stages, step = list(lab.stages), lab.current
        try:
            if step is not None and step.stage in stages[stages.index(stage) :]:
                caption = f"What {stage} produced in the open step."
            else:
                step = lab.peek()
                caption = f"What {stage} will produce next: a preview, which changes nothing."
            table = step.explain(stage)._repr_html_()
        except Exception as error:
            self.produced.value = notice(describe(error), "error")
        else:
            self.produced.value = f'<div class="lk-caption">{html.escape(caption)}</div>{table}'
