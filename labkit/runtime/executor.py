"""One step on its way through the stages. Fitting, stepping, playing and replay all use it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from labkit.data.trees import leaves
from labkit.engine.step import Step
from labkit.engine.values import careful
from labkit.runtime.edits import EDITABLE, Change
from labkit.runtime.inspection import InspectedStep, Inspection

Listener = Callable[[str, Inspection], None]
_AS_IT_IS = nullcontext()
PLAIN_ERRORS = (ValueError, TypeError, RuntimeError, IndexError)


class Walk:
    """It notes what it needs to undo itself, and changes no counter: see `Trainer.finish`."""

    def __init__(
        self,
        trainer: Any,
        *,
        inspected: bool = False,
        checked: bool = False,
        changes: Sequence[Change] = (),
        hasty: bool = False,
    ) -> None:
        self.trainer, self.position = trainer, 0
        self.backup = trainer.backup() if inspected or trainer.backs_up else None
        self.hasty = hasty and self.backup is None  # then undoing it may take a replay
        self.marks = trainer.marks(self.hasty)
        self.inspection = (
            Inspection(self.backup["parameters"]) if self.backup and inspected else None
        )
        self.step: Step = trainer.engine.new_step(
            trainer.iteration, trainer.epoch, trainer.cursor.batch
        )
        vars(self.step).update(_inspected=inspected, _checked=checked, _changes=list(changes))
        if self.backup is not None:
            self.step._before = self.backup["parameters"]

    @property
    def shown(self) -> InspectedStep:
        assert self.inspection is not None
        return self.inspection.shown

    @property
    def done(self) -> bool:
        return self.position == len(self.trainer.plan)

    def run(self, stop: int | None = None, listener: Listener | None = None) -> None:
        """Run the stages up to, and not including, the position `stop`."""
        trainer, step = self.trainer, self.step
        followed = self.inspection is not None or step._changes
        wary = not trainer.on_cpu and (followed or trainer.unchecked)
        try:
            # An interrupt inside a generator would end it for good, so that one waits.
            trainer.interrupts.open = (
                self.position <= trainer.update_at and trainer.cursor.replayable
            )
            with careful() if wary else _AS_IT_IS:
                for name, stage in trainer.plan[self.position : stop]:
                    stage(step)
                    step.stage = name
                    self.position += 1
                    if followed:
                        self._follow(name, listener)
        except Exception as error:
            if not vars(step).get("_watched"):
                name_the_stage(error, step, trainer.names)
            raise
        finally:
            trainer.interrupts.open = False

    def take_edits(self) -> bool:
        """Hand on what was edited while paused. True if the step has to be walked again for it."""
        assert self.inspection is not None
        step, again = self.step, False
        for change in self.inspection.edits(step):
            in_pieces = step._merged is not None and "gradients" not in vars(step)
            if in_pieces and change.field in EDITABLE["weight"][:3]:
                raise ValueError(
                    f"step.{change.field} cannot be edited in a batch that runs in pieces. Edit "
                    "step.losses or step.sample_weights after 'loss', or set micro_batch=None."
                )
            step._changes.append(change)
            change.apply(step)
            again |= in_pieces
            if change.field in ("weights", "output_losses", "changes"):
                follows = ["changes"] if change.field == "changes" else ["output_losses", "loss"]
                self.inspection.refresh(step, follows, change.stage)
        return again

    def undo(self) -> bool:
        """Go back to before this step, if that takes no replay."""
        self.close()
        exact = not self.hasty or self.trainer.streams.guessed_right(self.marks[0])
        self.trainer.put_back(self.marks)
        if self.backup is not None:
            self.trainer.load_backup(self.backup)
        return self.backup is not None or (exact and "_updating" not in vars(self.step))

    def again(self) -> Walk:
        """After `undo`: a new walk with the same edits, that fills the same step of the user's."""
        walk = Walk(
            self.trainer, inspected=True, checked=self.step._checked, changes=self.step._changes
        )
        assert self.inspection is not None and walk.backup is not None
        self.inspection.restart(walk.backup["parameters"])
        walk.inspection, walk.step._together = self.inspection, self.step._together
        return walk

    def post_mortem(self) -> InspectedStep:
        """Before `undo`: the failed step as far as it came, also if nobody was inspecting it."""
        step, inspection = self.step, self.inspection
        if inspection is None:
            inspection = Inspection(self.backup["parameters"] if self.backup else step.parameters)
            vars(step).update(_recorder=None)
            for name in self.trainer.names[
                self.trainer.names.index("clip") * ("inputs" not in vars(step)) : self.position
            ]:
                inspection.publish(step, name)
        return inspection.shown

    def close(self) -> None:
        if self.step._recorder is not None:
            self.step._recorder.close()

    def _follow(self, name: str, listener: Listener | None) -> None:
        step = self.step
        for change in step._changes:
            if change.stage == name:
                change.apply(step)
        if self.inspection is not None:
            self.inspection.publish(step, name)
            if edited := [change.field for change in step._changes if change.stage == name]:
                self.inspection.refresh(step, edited, name)
            if name == "backward":
                self.close()
            if listener is not None:
                vars(step)["_watched"] = True
                listener(name, self.inspection)
                vars(step)["_watched"] = False


def name_the_stage(error: Exception, step: Step, names: list[str]) -> None:
    """Add to an error where it arose. Its type and its traceback stay."""
    if getattr(error, "_has_stage", False):
        return
    stage = names[min(len(names) - 1, 0 if step.stage is None else names.index(step.stage) + 1)]
    place = f"step {step.iteration}" if step.training else "an evaluation"
    note = f"This was in the stage {stage!r} of {place}"
    if stage == "forward":
        given = (f"{tuple(t.shape)} {t.dtype}" for t in leaves(vars(step).get("inputs")))
        note += f", with the inputs {', '.join(given) or 'None'}. Check that the model takes those"
    if type(error) in PLAIN_ERRORS and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n{note}.",)
    else:
        error.add_note(f"{note}.")
    vars(error)["_has_stage"] = True
