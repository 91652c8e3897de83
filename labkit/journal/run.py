"""Driving a trainer: noticing the user's changes, recording steps, and running the loop."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from labkit.journal.history import History
from labkit.journal.journal import Timeline
from labkit.journal.recovery import STANDS, explain_earlier, explain_now, go_back
from labkit.journal.replay import Replay
from labkit.runtime.evaluation import evaluate
from labkit.runtime.executor import Walk
from labkit.runtime.finite import NonFiniteError, Tripped, all_finite
from labkit.runtime.hooks import Handle, call_watchers, look
from labkit.runtime.inspection import Inspection
from labkit.runtime.model_state import copy_of
from labkit.runtime.settings import Settings
from labkit.runtime.state import Trainer

MOST_PENDING = 1000


class Runner:
    """Its methods other than `session` expect to be called inside one."""

    def __init__(self, trainer: Trainer, budget: int) -> None:
        self.trainer = trainer
        self.timeline = Timeline(trainer, budget)
        self.history = History(self.timeline, self._settle)
        self.replay = Replay(self.timeline, self.history)
        self.watchers: list[Handle] = []
        self.callbacks: list[Handle] = []
        self.due: list[Handle] = []  # callbacks that have yet to run
        self.walk: Walk | None = None  # of the open step
        self.finished: Walk | None = None  # an open step that had to be finished for the user
        self.proposed: Settings | None = None  # while `set` is under way
        self.busy = self.stopping = self.owes_validation = False
        self.sound = 0  # the steps up to which everything is known to be finite
        self.overhead = 0.0  # seconds to enter a session
        self._bad_loss = self._meddled = False
        with trainer.active():
            self.timeline.start_over()

    @contextmanager
    def session(self) -> Iterator[None]:
        """The span of one call. Outside it the model and the random generators are the user's."""
        if self.busy:
            raise RuntimeError(
                "The lab is in the middle of a step. A watcher or a stage may evaluate, predict "
                "and pause; for anything else use a callback, lab.every(fn, steps=1)."
            )
        trainer, began = self.trainer, time.perf_counter()
        try:
            self.busy = True
            with trainer.interrupts, trainer.active():
                self._notice()
                self.overhead = time.perf_counter() - began
                trainer.engine.reentrant = None
                try:
                    yield
                finally:
                    self._settle()
                    trainer.stamp()
        finally:
            self.busy = False

    @contextmanager
    def suspended(self) -> Iterator[list[str]]:
        """Stand at a whole step for a while. An open step is undone, and later walked again.

        It yields the stages that were done. Clearing that list drops the open step.
        """
        walk = self.walk
        if walk is None:
            yield []
            return
        done = self.trainer.names[: walk.position]
        with self.guarded(walk):
            walk.take_edits()
        self.walk = None
        walk.undo()
        try:
            yield done
        finally:
            if done:
                self._reopen(walk, done)

    def change_settings(self, settings: Settings, label: str) -> None:
        trainer = self.trainer
        dry_run = settings.differs_in_objective(trainer.settings)
        with self.replay.excursion(stay=True) if dry_run else nullcontext():
            trainer.configure(settings)
            if dry_run:  # some mistakes show only beside the model's outputs
                self._try_objective()
        self.record(label, "settings", (settings, trainer.kept()))

    def record(self, label: str, kind: str, payload: Any = None) -> None:
        """Note an edit at the present step. What lay ahead becomes an abandoned future."""
        self._branch()
        self.timeline.thaw()
        if self.history.length == 0 and kind in ("settings", "model"):
            self.timeline.start_over()
        else:
            self.timeline.record(label, kind, payload)

    def open(self, inspected: bool) -> Walk:
        trainer = self.trainer
        if not trainer.engine.layout.members:
            raise nothing_to_train()
        every, iteration = trainer.check_every, trainer.iteration
        inspected = inspected or bool(self.watchers) and self.is_watched()
        checked = bool(every) and (iteration + 1) % every == 0
        hasty = bool(self.timeline.snapshots)
        return Walk(trainer, inspected=inspected, checked=checked, hasty=hasty)

    def is_watched(self) -> bool:
        return any(self.trainer.iteration % watcher._every == 0 for watcher in self.watchers)

    def advance(self, stop: int | None = None) -> Walk:
        """Walk the open step, or a new one, up to this position, and pause or finish it."""
        walk = self.walk or self.open(inspected=True)
        with self.guarded(walk):
            again = walk.take_edits()
        if again:
            with self.suspended():
                pass
            walk = self.walk or walk
        self.walk = walk
        with self.guarded(walk):
            walk.run(stop, self.tell_watchers)
        if walk.done:
            self.commit(walk)
        elif walk.inspection is not None:
            walk.inspection.pause()
        return walk

    def train(self, done: Callable[[], bool], until: Any, deadline: float) -> None:
        """The loop. It returns when `done`, told to stop, out of time, or a callback is due."""
        trainer = self.trainer
        self.replay.note_environment()
        self.validate()
        while not (self.due or self.stopping or done()):
            trainer.interrupts.deliver()
            walk = self.open(inspected=until is not None)
            try:
                walk.run(None, self.tell_watchers)
            except BaseException as error:
                self.recover(walk, error)
                raise
            self.commit(walk)
            if until is not None:
                self.stopping |= bool(look(trainer, until, walk.shown))
            self.validate()
            if time.perf_counter() >= deadline:
                return

    def commit(self, walk: Walk) -> None:
        trainer, timeline, step = self.trainer, self.timeline, walk.step
        self.walk = None
        if trainer.iteration < self.history._steps.length or timeline.applied < timeline.total:
            self._branch()
        if step._changes:
            fields = ", ".join(dict.fromkeys(change.field for change in step._changes))
            self.record(f"step.{fields} edited", "step", step._changes)
        if step._together:
            self._note_workers()
        ended = trainer.finish(step)
        snapshot_due = trainer.iteration >= timeline.next_due
        # Figures are cheaper to count many at a time, and on an accelerator each count is a wait.
        timely = snapshot_due if trainer.on_cpu else step._checked
        if ended or timely or len(trainer.pending) > MOST_PENDING:
            self._settle()
        if self.callbacks:
            counts = {"steps": trainer.iteration, "epochs": trainer.epoch + 1 if ended else None}
            self.due += [c for c in self.callbacks if (n := counts[c._when]) and n % c._every == 0]
        if ended:
            self._close_epoch(step.lr)
        if self._meddled:
            self._meddled = False
            self._settle()
            self.record("model changed by a watcher", "model")
        if step._checked and self.sound == step.iteration:
            self.sound += 1
        elif step._checked:
            self.check_unchecked(parameters=False)
        if trainer.iteration >= timeline.next_due and not trainer.pending:
            timeline.snapshot()

    def check_unchecked(self, parameters: bool = True) -> None:
        """Look for a non-finite value in the steps since the last check."""
        trainer = self.trainer
        if trainer.check_every and self.sound < trainer.iteration:
            self._settle()
            members = trainer.engine.layout.members.values() if parameters else ()
            if self._bad_loss or (parameters and not all_finite(m.parameter for m in members)):
                error = NonFiniteError(f"A loss or a parameter is not finite. {STANDS}")
                error.iteration = trainer.iteration - 1
                raise self._look_back(error)
        self.sound = trainer.iteration

    def validate(self) -> None:
        """It is owed from the end of an epoch, until it has run without an interrupt."""
        if self.owes_validation:
            data = self.trainer.data
            if data is not None and data.validation is not None:
                row = evaluate(self.trainer, data.validation, averaged=True, together=True)
                self.history._epochs.complete({f"val_{name}": v for name, v in row.items()})
            self.owes_validation = False

    def recover(self, walk: Walk, error: BaseException) -> None:
        """Stand at a whole step again. A failed finite check is raised as a NonFiniteError."""
        self.walk, self._meddled = None, False
        self._settle()
        if not isinstance(error, Tripped):
            if trouble := go_back(self.replay, walk):
                error.add_note(trouble)
            return
        explained = explain_now(self.replay, walk)
        earlier = self.trainer.check_every > 1 and self.sound < self.trainer.iteration
        raise (self._look_back(explained) if earlier else explained) from None

    def moved(self) -> None:
        """After a rewind or a load, nothing is owed for the step that the lab came from."""
        self.due.clear()
        self._bad_loss, self.sound, self.finished = False, self.trainer.iteration, None
        # An interrupt may have come between the last recorded epoch and its validation.
        ends = self.history.epoch_values("iteration", future=True)
        at_end = ends[-1:].tolist() == [self.trainer.iteration]
        losses = self.history._epochs.arrays.get("val_loss")
        self.owes_validation = at_end and (losses is None or math.isnan(losses[len(ends) - 1]))

    def tell_watchers(self, stage: str, inspection: Inspection) -> None:
        self._meddled |= call_watchers(self.trainer, self.watchers, stage, inspection)

    @contextmanager
    def guarded(self, walk: Walk) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.recover(walk, error)
            raise

    def _try_objective(self) -> None:
        warned, walk = set(self.trainer.engine.warned), Walk(self.trainer)
        try:
            walk.run(self.trainer.names.index("metrics") + 1)
        finally:
            walk.undo()
            self.trainer.engine.warned, self.trainer.unchecked = warned, True

    def _reopen(self, walk: Walk, done: list[str]) -> None:
        names, walk = self.trainer.names, walk.again()
        stop = 1 + max(names.index(name) for name in done if name in names)
        with self.guarded(walk), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            walk.run(stop)
        self.walk = walk
        if walk.done:
            self.commit(walk)
        elif walk.inspection is not None:
            walk.inspection.pause()

    def _notice(self) -> None:
        """Follow what the user did to the model since the last call."""
        trainer = self.trainer
        restructured, changed = trainer.differences()
        if not (restructured or changed):
            return
        seen = trainer.seen
        if self.walk is not None and self.walk.position > trainer.names.index("apply"):
            self.finished = self.advance()  # its update is in what the user changed
        tensors = seen.tensors()
        values = {name: copy_of(tensors[name]) for name in changed} if self.walk else {}
        with self.suspended():
            seen.put(values)
            if restructured:
                shapes = {entry[0]: entry[2] for entry in trainer.parts.structure[1]}
                self._follow_structure()
                if shapes != {n: p.shape for n, p in seen.parameters.items()}:
                    timeline = self.timeline  # the old snapshots no longer fit the model
                    timeline.replace([], timeline.edits, timeline.first, timeline.applied)
            if not trainer.engine.averages.count:  # they start at the parameters as they are now
                trainer.engine.averages.start()
            trainer.unproven = True
            names = ", ".join(changed[:3]) + ", ..." * (len(changed) > 3)
            self.record("model changed" if restructured else f"{names} changed by hand", "model")

    def _follow_structure(self) -> None:
        """The old settings may not fit the changed model, and `set` must be able to mend that."""
        try:
            self.trainer.configure(self.trainer.settings)
        except ValueError:
            if self.proposed is None:
                raise
            self.trainer.configure(self.proposed)

    def _branch(self) -> None:
        if (
            self.trainer.iteration < self.history.length
            or self.timeline.applied < self.timeline.total
        ):
            self.history._cut()
            self.timeline.cut()

    def _note_workers(self) -> None:
        """One process cannot repeat what several did, so replay is barred after each snapshot."""
        timeline = self.timeline
        last = timeline.edits[-1] if timeline.edits else None
        covered = timeline.snapshots and timeline.snapshots[-1].applied == timeline.applied
        if last is None or last._kind != "workers" or covered:
            timeline.record("", "workers")

    def _settle(self) -> None:
        for figures, row in self.trainer.settle() if self.trainer.pending else ():
            row["lr"] = math.nan if figures.lr is None else figures.lr
            self.history._steps.append(row)
            self._bad_loss |= figures.loss is not None and not math.isfinite(row["loss"])

    def _close_epoch(self, lr: float | None) -> None:
        tally, epochs = self.trainer.close_epoch(), self.history._epochs
        row = {}
        try:
            row = tally.result()
        finally:  # even if a metric fails, each epoch has its row
            epochs.append({"loss": math.nan, **row, "lr": math.nan if lr is None else lr})
            epochs.complete({"iteration": self.trainer.iteration})
        self.owes_validation = True

    def _look_back(self, error: NonFiniteError) -> NonFiniteError:
        error = explain_earlier(self.replay, self.sound, error)
        self.moved()
        return error


def nothing_to_train() -> ValueError:
    return ValueError(
        "The model has nothing to train: it has no parameter with requires_grad=True within "
        "train_only. Register tensors as nn.Parameter (layers in a list need nn.ModuleList), "
        "use lk.Model for bare tensors, or unfreeze some."
    )
