"""Going to any recorded step: restore the nearest snapshot, and walk on from there."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from labkit.journal.history import History
from labkit.journal.journal import MOST_SNAPSHOTS, STRIDE, Snapshot, Timeline
from labkit.runtime.executor import Walk
from labkit.runtime.finite import Tripped
from labkit.runtime.given_gradients import walk_given
from labkit.runtime.model_state import digest

TOLERANCE = 1e-3  # for losses that were recorded on another processor, or on an accelerator


class ReplayError(RuntimeError, ValueError):
    """A step cannot be reached, or its replay does not give the loss that was recorded.

    The lab stays as it was.

    >>> batches = iter([(torch.ones(4, 2), torch.ones(4))] * 3)
    >>> lab = lk.Lab(nn.Linear(2, 1), batches, loss="mse")
    >>> lab.fit(steps=2, progress=False)
    >>> lab.rewind(1)
    Traceback (most recent call last):
    labkit.journal.replay.ReplayError: Step 1 cannot be reached. The data comes from an ...
    """


def environment(device: torch.device) -> list[Any]:
    """What has to be equal for two runs to agree bit for bit."""
    processor = torch.backends.cpu.get_cpu_capability()
    return [str(torch.__version__), processor, torch.get_num_threads(), device.type]


class Replay:
    """It fires no watcher or callback, and adds nothing to the history."""

    def __init__(self, timeline: Timeline, history: History) -> None:
        self.trainer, self.timeline, self.history = timeline.trainer, timeline, history
        self.recorded_in: list[Any] | None = environment(self.trainer.engine.device)

    def note_environment(self) -> None:
        if self.recorded_in != (now := environment(self.trainer.engine.device)):
            self.recorded_in = None if self.history.length else now

    @contextmanager
    def excursion(self, stay: bool = False) -> Iterator[None]:
        """Come back to the present afterwards; with `stay`, only after a failure."""
        present, applied = self.trainer.capture(), self.timeline.applied
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they were given when the steps first ran
                yield
        except BaseException:
            stay = False
            raise
        finally:
            if not stay:
                self.trainer.restore(present)
                self.timeline.applied = applied

    def rewind(self, iteration: int) -> None:
        with self.excursion(stay=True):
            walked = self.seek(iteration, self.timeline.edits_before(iteration))
            unedited = self.timeline.edits_before(iteration + 1) == self.timeline.applied
            if walked and unedited and iteration < self.history.length:
                self._check_next_loss()

    def seek(self, iteration: int, applied: int, trust_present: bool = True) -> bool:
        """Go to the state after that many steps and edits. True if steps were walked for it."""
        trainer, timeline = self.trainer, self.timeline
        snapshot = next(filter(self._fits, timeline.starts(iteration, applied)), None)
        ahead = trust_present and trainer.iteration <= iteration and trainer.cursor.replayable
        if snapshot and self.recorded_in is None:  # rounding differs, and must not pile up
            ahead = ahead and snapshot.iteration != trainer.iteration
        if not (ahead and timeline.open_between(timeline.applied, applied)) or (
            snapshot
            and (snapshot.iteration, snapshot.applied) > (trainer.iteration, timeline.applied)
        ):
            if snapshot is None:
                reach = self.history.reach
                if timeline.starts(iteration, applied):
                    reach = (
                        "A frozen parameter that was too large to keep has been changed since. "
                        "Raise snapshot_bytes."
                    )
                raise ReplayError(f"Step {iteration} cannot be reached. {reach}")
            trainer.restore(snapshot.state)
            timeline.applied = snapshot.applied
        start, gap = trainer.iteration, max(STRIDE, 2 * self.history.length // MOST_SNAPSHOTS)
        while trainer.iteration < iteration:
            self.step()
            if (trainer.iteration - start) % (2 * gap) == 0:  # a loaded run has few snapshots
                timeline.snapshot()
        self._apply_settings(applied)
        return trainer.iteration > start

    def visit(self, iteration: int) -> Any:
        """The inspected step of this number. The trainer then stands after it."""
        self.seek(iteration, self.timeline.edits_before_stages(iteration))
        return self.step(inspected=True).shown

    def step(self, inspected: bool = False, checked: bool = False) -> Walk:
        """Walk the next recorded step. A failed finite check leaves its walk on the exception."""
        trainer, iteration = self.trainer, self.trainer.iteration
        trainer.interrupts.deliver()
        self._apply_settings(self.timeline.edits_before(iteration + 1))
        walk, kind, payload = None, *self._edit_inside()
        try:
            changes = payload if kind == "step" else ()
            walk = Walk(trainer, inspected=inspected, checked=checked, changes=changes)
            walk_given(walk, *payload) if kind == "gradients" else walk.run()
        except Tripped as tripped:
            tripped.args = (walk,)
            raise
        except Exception as error:
            raise ReplayError(
                f"Replay failed at step {iteration}, which once ran: the code or the data has "
                f"changed. The lab is as it was. The error: {error}"
            ) from error
        self.timeline.applied += kind is not None
        ended = trainer.finish(walk.step)
        self._compare(iteration, trainer.settle()[0][1]["loss"])
        if ended:
            trainer.close_epoch()
        return walk

    def _edit_inside(self) -> tuple[str | None, Any]:
        timeline = self.timeline
        if timeline.applied == timeline.edits_before(self.trainer.iteration + 1):
            return None, None
        edit = timeline.edits[timeline.applied - timeline.first]
        if edit._payload is None:
            raise ReplayError(f"Step {edit.iteration} cannot be replayed. {self.history.reach}")
        return edit._kind, edit._payload

    def _apply_settings(self, stop: int) -> None:
        timeline = self.timeline
        while timeline.first <= timeline.applied < stop:
            edit = timeline.edits[timeline.applied - timeline.first]
            if edit._kind != "settings" or edit._payload is None:
                return
            self.trainer.configure(edit._payload[0])
            self.trainer.load_kept(edit._payload[1])
            timeline.applied += 1

    def _check_next_loss(self) -> None:
        """The last update is vouched for only by the loss that follows it."""
        walk = Walk(self.trainer)
        try:
            walk.run(self.trainer.names.index("backward"))
        finally:
            walk.undo()
        self._compare(self.trainer.iteration, float(walk.step.loss.detach()))

    def _compare(self, iteration: int, loss: float) -> None:
        recorded = float(self.history._steps.arrays["loss"][iteration])
        if loss == recorded or not (math.isfinite(loss) or math.isfinite(recorded)):
            return
        exact = self.trainer.on_cpu and self.recorded_in == environment(self.trainer.engine.device)
        if exact or not math.isclose(loss, recorded, rel_tol=TOLERANCE, abs_tol=1e-6):
            unstable = "" if exact else "Or the run magnifies rounding. "
            raise ReplayError(
                f"Replay gave the loss {loss:.9g} at step {iteration}, but {recorded:.9g} was "
                "recorded. The code or the data has changed since, or something draws random "
                f"numbers from a generator of its own. {unstable}The lab is as it was. The steps "
                "in lab.history.landmarks need no replay."
            )

    def _fits(self, snapshot: Snapshot) -> bool:
        """Whether the frozen parameters that it knows by checksum still have those values."""
        parameters = self.trainer.parts.parameters
        kept = snapshot.state["parameters"].items()
        return all(isinstance(v, Tensor) or digest(parameters[name]) == v for name, v in kept)
