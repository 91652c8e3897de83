"""The step that user code gets: copies of the running step's fields, made as each stage ends."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from labkit.data.trees import copy_tree, leaves, map_tree
from labkit.engine.stages import STAGES
from labkit.engine.step import FILLED_BY, Details, Step, added_fields, has
from labkit.runtime.custom_stages import changes_of
from labkit.runtime.edits import apply_change, find_change, same
from labkit.runtime.layer_activations import LayerActivations
from labkit.runtime.parts import Parts

Stamps = dict[str, list[tuple[int, int]]]
_ABSENT = object()


class Inspection:
    """Keeps `shown` up with the running step, and finds what the user edited in it.

    The tensors of `shown` are its own, so that no later stage or step changes them.
    """

    def __init__(self, step: Step, parts: Parts, shown: Step | None = None) -> None:
        """With `shown`, the step is being run again, and fills the object that the user holds."""
        self.step, self.parts, self.shown = step, parts, shown or Step()
        self.layers = LayerActivations(step.model)
        if not has(step, "outputs"):
            step.details.activations = self.layers
        self._latest = "feed"  # the last built-in stage done
        self._pristine: dict[str, Any] | None = None
        self._stamps: Stamps = {}
        if shown is None:
            self.shown.details = Details(step.details.display, step.lr, filled_by={})
        self.shown.details.display = step.details.display
        self.show_parameters(step.details.before or step.parameters)

    def show_parameters(self, before: dict[str, Any]) -> None:
        """Show these as the parameters from which the step starts."""
        if not same(self.shown.details.before, before):
            self.shown.parameters = self.shown.details.before = copy_tree(before)

    def publish(self, stage: str, edited: Iterable[str] = ()) -> None:
        """Copy what this stage filled. An inserted stage may have rewritten any editable field."""
        step, shown = self.step, self.shown
        self._latest = stage if stage in STAGES else self._latest
        fields = [*(STAGES[stage].fills if stage in STAGES else STAGES[self._latest].editable)]
        fields += ["targets", "sample_weights", "masks"] if stage == "forward" else []
        fields += [*added_fields(step), *edited]
        self._refresh([field for field in dict.fromkeys(fields) if field != "lr"], stage)
        for name in ("iteration", "epoch", "training", "lr", "model"):
            setattr(shown, name, getattr(step, name))
        shown.stage, shown.details.rows = stage, step.details.rows
        if stage == "backward":
            self.close()

    def close(self) -> None:
        self.layers.close()

    def pause(self) -> None:
        shown, editable = self.shown, STAGES[self._latest].editable
        self._pristine = {f: copy_tree(getattr(shown, f)) for f in editable if has(shown, f)}
        self._stamps = self.stamps()

    def take_edits(self) -> bool:
        """Hand on what was edited since `pause`. True if the step has to be run again for it."""
        pristine, self._pristine = self._pristine, None
        if pristine is None:
            return False
        step, parts = self.step, self.parts
        if spent := [field for field in self.touched(self._stamps) if field not in pristine]:
            warnings.warn(
                f"The edit of step.{spent[0]} has no effect: after {step.stage!r} the later stages "
                f"read only {', '.join(pristine)}. To change a weight, edit lab.model.",
                stacklevel=2,
            )
        found = [
            find_change(step, parts, f, v, getattr(self.shown, f)) for f, v in pristine.items()
        ]
        in_pieces = step.details.merged is not None and not has(step, "gradients")
        for change in filter(None, found):
            if in_pieces and change.field in ("weights", "output_losses", "loss"):
                raise ValueError(
                    f"step.{change.field} cannot be edited in a batch that runs in pieces. Edit "
                    "step.losses or step.sample_weights after 'loss', or set micro_batch=None."
                )
            step.details.changes = (*step.details.changes, change)
            apply_change(change, step, parts)
            if change.field in ("weights", "output_losses", "changes"):
                follows = ["changes"] if change.field == "changes" else ["output_losses", "loss"]
                self._refresh(follows, change.stage)
        return in_pieces and any(found)

    def stamps(self) -> Stamps:
        fields = (field for field in (*FILLED_BY, "parameters") if has(self.shown, field))
        return {f: [(id(t), t._version) for t in leaves(getattr(self.shown, f))] for f in fields}

    def touched(self, stamps: Stamps) -> list[str]:
        return [field for field, stamp in self.stamps().items() if stamps.get(field) != stamp]

    def _refresh(self, fields: list[str], stage: str) -> None:
        step, shown = self.step, self.shown
        assert shown.details.filled_by is not None
        for field in fields:
            value = self._read(field)
            # What has not changed stays the very object that the user may be holding.
            if value is not _ABSENT and not (
                has(shown, field) and same(getattr(shown, field), value)
            ):
                setattr(shown, field, copy_tree(value))
                shown.details.filled_by[field] = stage
        if "loss" in fields:
            shown.details.shares = copy_tree(step.details.shares)
        if "metrics" in fields:
            shown.details.counts = map_tree(float, step.details.counts)
        if "changes" in fields:
            shown.parameters = copy_tree(step.parameters)

    def _read(self, field: str) -> Any:
        step, layers, counts = self.step, self.layers, self.step.details.counts
        if field == "activations" and step.details.merged is None and layers.copies:
            return layers.copies
        if field == "activation_gradients" and not has(step, field):
            return {
                name: layers.gradients[name] for name in layers.copies if name in layers.gradients
            }
        if field == "updater_state":
            return self.parts.layout.states()
        if field == "changes":
            return changes_of(step) if step.details.before is not None else _ABSENT
        if field == "metrics":
            counted = [m for m in self.parts.metrics.bound(step)[1] if m.name in counts]
            values = {name: float(value) for name, value in copy_tree(step.metrics).items()}
            return values | {m.name: m.value(*map(float, counts[m.name])) for m in counted}
        return getattr(step, field) if has(step, field) else _ABSENT
