"""Training a group, and handing each lab its result as if it had trained alone.

The labs are not touched before the end. So whatever goes wrong, they can still train in turn.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.analysis.sweeps.group import DRAWS, Group
from labkit.analysis.sweeps.stack import Unsuited
from labkit.analysis.sweeps.trial import (
    DIVERGED,
    DONE,
    IN_TURN,
    INTERRUPTED,
    NOT_STARTED,
    TOGETHER,
    Trial,
)
from labkit.data.stored import loaded
from labkit.journal.columns import Columns
from labkit.journal.journal import STRIDE
from labkit.journal.snapshots import Snapshot
from labkit.journal.view import FRAME_SECONDS, RunView
from labkit.runtime.finite import NonFiniteError
from labkit.runtime.flat import Member
from labkit.runtime.interrupts import Interrupts
from labkit.runtime.layout import rule_of
from labkit.runtime.model_tensors import with_gradients
from labkit.runtime.state import State

MAX_SNAPSHOTS = 128
SNAPSHOT_BYTES = 2**29  # for a whole group
ByRun = dict[str, Sequence[Tensor]]  # by name, a tensor for each run


def train_together(trials: Sequence[Trial], epochs: int, tell: Callable[[], None]) -> None:
    """A run that could not be trained here gets the way `IN_TURN`, and is told why."""
    for trial in trials:
        trial.way = TOGETHER
        trial.why = f"It is one of {len(trials)} runs that share an architecture."
    record, interrupts = None, Interrupts()
    with interrupts:  # they are let in between steps
        try:
            with with_gradients(), warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.filterwarnings("ignore", "There is a performance drop")  # from vmap
                record = Record(Group(trials))
                _train(record, epochs, tell, interrupts)
        except Exception as error:
            for trial in trials:
                _send_alone(trial, _reason(error))
                trial.status, trial.error = NOT_STARTED, None
            record = None
        finally:
            if record is not None:
                record.hand_over()


def _train(record: Record, epochs: int, tell: Callable[[], None], interrupts: Interrupts) -> None:
    group, next_frame = record.group, 0.0
    steps = group.feeds.place.steps_left(epochs)
    with group.streams:
        try:
            group.rehearse(interrupts.deliver)
            while group.iteration < steps:
                interrupts.deliver()
                if group.iteration.bit_count() == 1 or group.iteration == steps - 1:
                    group.audit_next_step()
                ended = group.step()
                if ended and group.feeds.validation:
                    group.validate()
                if ended and not _mark_diverged(group):
                    break
                if group.iteration % record.stride == 0:
                    record.snapshot()
                if time.perf_counter() >= next_frame:
                    for trial in group.trials:
                        trial.share_done = group.iteration / steps
                    with group.streams.aside():
                        tell()
                    next_frame = time.perf_counter() + FRAME_SECONDS
            record.finished = True
        finally:
            group.check_pure()


class Record:
    """Snapshots of every run in a group, in the form of `TrainState.copy`."""

    def __init__(self, group: Group) -> None:
        self.group, self.stride, self.finished = group, STRIDE, False
        self.starts = [_first_state(trial.lab) for trial in group.trials]
        self.states: dict[int, list[State]] = {}  # by iteration and run
        copies = 2 + max(len(block.state) for block in group.updates.blocks)
        self.room = min(MAX_SNAPSHOTS, SNAPSHOT_BYTES // (copies * group.stack.parameters.nbytes))

    def snapshot(self) -> None:
        group, stack, count = self.group, self.group.stack, self.group.iteration
        if len(self.states) >= self.room:
            self.stride *= 2
            self.states = {at: kept for at, kept in self.states.items() if at % self.stride == 0}
        parameters = self._part(stack.parameters, stack.members.values())
        averages = self._part(group.updates.averages, stack.members.values())
        buffers: ByRun = {
            name: _copy_rows(stack.buffers[first])
            for name, first in stack.same_as.items()
            if first in stack.buffers
        }
        by_block = [
            {key: self._part(flat, block.blocks[0].members) for key, flat in block.state.items()}
            for block in group.updates.blocks
        ]
        states = []
        for run, start in enumerate(self.starts):
            state = start | {
                "iteration": count,
                "epoch": group.epoch,
                "parameters": start["parameters"] | _row(parameters, run),
                "buffers": start["buffers"] | _row(buffers, run),
                "updater": self._updater_state(by_block, run),
                "cursor": group.feeds.state_of(run),
                "tally": group.tallies.state_of(run),
            }
            if group.updates.average_rules[run]:
                state["averages"] = {"count": count, "values": _row(averages, run)}
            states.append(state)
        self.states[count] = states

    def hand_over(self) -> None:
        """Give each lab its state, its history, and snapshots to rewind to."""
        group = self.group
        if group.whole and group.iteration and group.iteration not in self.states:
            self.snapshot()
        done = max(self.states, default=0)
        _mark_diverged(group)
        columns = {name: np.array(rows[:done]) for name, rows in group.steps.items()}
        for run, trial in enumerate(group.trials):
            if trial.status == DIVERGED:
                _send_alone(trial, "In its group it met a non-finite value, and so was taken out.")
            elif done:
                names = [name for name in columns if name != "penalty" or group.penalized[run]]
                self._fill(trial, run, done, {name: columns[name][:, run] for name in names})
                trial.status = DONE if self.finished else INTERRUPTED

    def _fill(self, trial: Trial, run: int, done: int, steps: dict[str, np.ndarray]) -> None:
        lab_run, copy = trial.lab._run, self.states[done][run]
        state, journal = lab_run.state, lab_run.journal
        trial.epochs = Columns(trial.epochs.upto(copy["epoch"]))
        # A call around this would double its cost, and no user's code runs here.
        modes = {name: module.training for name, module in state.tensors.modules.items()}
        state.restore(copy)
        state.tensors.set_modes(modes)
        state.stamp()
        journal.steps, journal.epochs = Columns(steps), Columns(trial.epochs.arrays)
        if first := journal.snapshots:
            later = [Snapshot(at, 0, copies[run], at == done) for at, copies in self.states.items()]
            journal.replace([*first, *later], [], 0, 0)
        journal.exact_from = done  # a replay agrees within rounding, as the sweep's manual says
        state.parts.warned.add("drift")
        lab_run.moved()

    def _updater_state(self, by_block: list[dict[str, ByRun]], run: int) -> State:
        states = {}
        for block, tensors in zip(self.group.all_parts[run].layout.blocks, by_block):
            rule, keys = rule_of(block.updater), block.updater.state
            for member in block.members:
                own: State = {key: tensors[key][member.name][run] for key in keys}
                own["t"], shape = self.group.iteration, tuple(member.parameter.shape)
                states[member.name] = {"rule": rule, "shape": shape, "state": own}
        return states

    def _part(self, flat: Tensor | None, members: Iterable[Member]) -> ByRun:
        """Copies that share no memory, so that one lab does not keep the others' alive."""
        views = {} if flat is None else self.group.stack.views(flat)
        return {m.name: _copy_rows(views[m.name]) for m in members if views}


def _copy_rows(stacked: Tensor) -> Sequence[Tensor]:
    unbind_copy: Any = torch.unbind_copy  # its types say that it returns nothing
    return unbind_copy(stacked)


def _row(tensors: ByRun, run: int) -> dict[str, Tensor]:
    return {name: rows[run] for name, rows in tensors.items()}


def _first_state(lab: RunView) -> State:
    snapshots = lab._run.journal.snapshots
    return loaded(snapshots[0].state) if snapshots else lab._run.state.copy()


def _mark_diverged(group: Group) -> bool:
    """Tell whether any run is left. The others will train again alone, and learn the cause."""
    alive = group.is_finite()
    for trial, finite in zip(group.trials, alive):
        if not finite and trial.error is None:
            trial.status = DIVERGED
            trial.error = NonFiniteError("It met a NaN or an infinity. Fit its lab to see where.")
    return bool(alive.any())


def _send_alone(trial: Trial, why: str) -> None:
    trial.way, trial.why, trial.epochs, trial.share_done = IN_TURN, why, Columns(), 0.0


def _reason(error: Exception) -> str:
    if isinstance(error, Unsuited):
        return str(error)
    if "randomness" in str(error):
        return DRAWS
    if "data-dependent control flow" in str(error) or "calling .item()" in str(error):
        return "Its code reads the values in a tensor, and those differ from run to run."
    cause = str(error).strip().partition("\n")[0].partition(". ")[0].removeprefix("vmap: ")
    return f"Its group could not run as one batch ({type(error).__name__}: {cause.rstrip('.')})."
