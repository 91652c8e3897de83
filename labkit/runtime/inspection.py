"""The step that user code gets: copies of the engine's fields, made as each stage ends."""

from __future__ import annotations

import warnings
from typing import Any

from torch import Tensor

from labkit.data.trees import copy_tree, leaves, map_tree
from labkit.engine.stages import STAGES
from labkit.engine.step import FIELDS, FILLED_BY, Step
from labkit.runtime.edits import EDITABLE, Change, find_change, same
from labkit.runtime.explain import explain, follow_sample, follow_weight, overview
from labkit.runtime.table import Table

BASICS = ("stage", "iteration", "epoch", "training", "lr", "model", "parameters")


class InspectedStep(Step):
    """A step whose tensors are its own, so that no later stage or step changes them."""

    _settings: Any
    _filled_by: dict[str, str]
    _parameters_before: dict[str, Tensor]

    def explain(self, stage: str | None = None) -> Table:
        """What a stage produced, as a table. By default, the last stage done.

        >>> lab = lk.Lab(nn.Linear(2, 1), lk.Data(torch.ones(4, 2), torch.ones(4)), loss="mse")
        >>> lab.step().explain("weight").title
        'weight'
        """
        return explain(self, stage or self.stage or "feed")

    def follow_sample(self, row: int = 0) -> Table:
        """One row of the batch, from its raw loss to its share of the total.

        >>> lab = lk.Lab(nn.Linear(2, 1), lk.Data(torch.ones(4, 2), torch.ones(4)), loss="mse")
        >>> lab.advance("weight").follow_sample(0)["divisor"]
        [4.0]
        """
        return follow_sample(self, row)

    def follow_weight(self, name: str, index: Any = 0) -> Table:
        """One weight, from its gradient to its new value. `index` is flat, or a tuple.

        >>> lab = lk.Lab(nn.Linear(2, 1), lk.Data(torch.ones(4, 2), torch.ones(4)), loss="mse")
        >>> lab.step().follow_weight("weight", (0, 1))["what"][:2]
        ['old value', 'gradient']
        """
        return follow_weight(self, name, index)

    def __repr__(self) -> str:
        return repr(overview(self))

    def _repr_html_(self) -> str:
        return overview(self)._repr_html_()


class Inspection:
    """Keeps an `InspectedStep` up with the engine's step, and finds what the user edited in it."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self.shown = shown = InspectedStep()
        self.before = parameters
        self.latest = "feed"  # the last built-in stage done
        self._pristine: dict[str, Any] | None = None
        self._stamps: dict[str, Any] = {}
        shown.parameters = shown._parameters_before = copy_tree(parameters)
        shown._filled_by = {}

    def publish(self, step: Step, stage: str) -> None:
        """Copy what this stage filled. An inserted stage may have rewritten any editable field."""
        if stage in STAGES:
            self.latest = stage
        fields = set(FIELDS.get(stage, EDITABLE[self.latest]))
        fields |= {"targets", "sample_weights", "masks"} if stage == "forward" else set()
        fields |= {name for name in vars(step) if name not in FILLED_BY and name[0] != "_"}
        self.refresh(step, [name for name in fields if name not in BASICS], stage)
        shown = vars(self.shown)
        shown.update({name: vars(step)[name] for name in BASICS[:-1]}, stage=stage)
        shown.update(_settings=step._engine.settings, _rows=step._rows)
        if stage == "update":
            blocks = step._engine.layout.block_of
            shown["_updaters"] = {name: blocks[name].updater for name in step.updates}

    def refresh(self, step: Step, fields: Any, stage: str) -> None:
        shown = vars(self.shown)
        for field in fields:
            value = self._read(step, field)
            # What has not changed stays the very object that the user may be holding.
            if value is not _ABSENT and not (field in shown and same(shown[field], value)):
                shown[field] = copy_tree(value)
                self.shown._filled_by[field] = stage
        if "loss" in fields:
            shown.update(_shares=copy_tree(step._shares))
        if "metrics" in fields:
            shown.update(_counts=map_tree(float, step._counts))
        if "changes" in fields:
            shown["parameters"] = copy_tree(step.parameters)

    def restart(self, parameters: dict[str, Any]) -> None:
        """The step is about to be walked again, perhaps from other parameters."""
        self.before = parameters
        if not same(self.shown._parameters_before, parameters):
            self.shown.parameters = self.shown._parameters_before = copy_tree(parameters)

    def pause(self) -> None:
        shown = vars(self.shown)
        self._pristine = {f: copy_tree(shown[f]) for f in EDITABLE[self.latest] if f in shown}
        self._stamps = self.stamps()

    def edits(self, step: Step) -> list[Change]:
        """What was edited since `pause`."""
        pristine, self._pristine = self._pristine, None
        if pristine is None:
            return []
        stage, shown = str(step.stage), vars(self.shown)
        if spent := [field for field in self.touched(self._stamps) if field not in pristine]:
            warnings.warn(
                f"The edit of step.{spent[0]} has no effect: after {stage!r} the later stages read "
                f"only {', '.join(pristine)}. To change a weight, edit lab.model.",
                stacklevel=2,
            )
        found = (find_change(step, stage, f, before, shown[f]) for f, before in pristine.items())
        return [change for change in found if change is not None]

    def stamps(self) -> dict[str, Any]:
        fields = (field for field in (*FILLED_BY, "parameters") if field in vars(self.shown))
        return {f: [(id(t), t._version) for t in leaves(vars(self.shown)[f])] for f in fields}

    def touched(self, stamps: dict[str, Any]) -> list[str]:
        return [field for field, stamp in self.stamps().items() if stamps.get(field) != stamp]

    def _read(self, step: Step, field: str) -> Any:
        fields, layout, recorder = vars(step), step._engine.layout, step._recorder
        if field == "activations" and recorder is not None:
            return recorder.copies
        if field == "activation_gradients" and field not in fields:
            names = recorder.copies if recorder is not None else ()
            return {name: recorder.gradients[name] for name in names if name in recorder.gradients}
        if field == "updater_state":
            return layout.states()
        if field == "changes":
            now = step.parameters
            return {name: now[name].detach() - self.before[name] for name in step.decayed}
        if field == "metrics":
            metrics = step._engine.metrics.bound(step)[1]
            counted = [metric for metric in metrics if metric.name in step._counts]
            values = {name: float(value) for name, value in copy_tree(step.metrics).items()}
            return values | {m.name: m.value(*map(float, step._counts[m.name])) for m in counted}
        return fields.get(field, _ABSENT)


_ABSENT = object()
