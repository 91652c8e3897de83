"""`Journal`: the record from which any step is rebuilt, within a budget of bytes."""

from __future__ import annotations

import bisect
from collections import Counter
from typing import Any

import torch

from labkit.journal.columns import Columns, Future
from labkit.journal.events import INSIDE_A_STEP, Configured, Event, Snapshot
from labkit.runtime.model_tensors import same_bits
from labkit.runtime.state import State

STRIDE = 50  # steps between new snapshots; older ones are thinned
MAX_SNAPSHOTS = 256
MAX_EVENTS = 10_000
MAX_ABANDONED = 8


class Journal:
    """The metrics, events and snapshots of a run. A place in it is `(iteration, applied)`."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.steps, self.epochs = Columns(), Columns()
        self.abandoned: list[Future] = []
        self.revision = 0  # changes when recorded values are dropped
        self.events: list[Event] = []
        self.first = 0  # the number of the first event in the list: older ones were dropped
        self.applied = 0  # the number of events that lie behind the lab
        self.snapshots: list[Snapshot] = []
        self.bytes = self.last_size = self.next_due = 0
        self.exact_from = 0  # earlier steps may have been rounded otherwise than they are here
        self.mismatch_at: int | None = None  # a step that did not repeat
        self._users: Counter[int] = Counter()  # snapshots share the tensors that did not change

    @property
    def total(self) -> int:
        return self.first + len(self.events)

    @property
    def behind(self) -> list[Event]:
        return self.events[: max(0, self.applied - self.first)]

    def has_future(self, iteration: int) -> bool:
        return iteration < self.steps.length or self.applied < self.total

    def events_before(self, iteration: int) -> int:
        return self.first + bisect.bisect_left(self.events, iteration, key=lambda e: e.iteration)

    def events_before_stages(self, iteration: int) -> int:
        """The number of events there had been when this step began."""
        count = self.events_before(iteration + 1)
        last = self.events[count - self.first - 1] if count > self.first else None
        return count - bool(last and last.iteration == iteration and last.kind in INSIDE_A_STEP)

    def callbacks_ahead(self, iteration: int) -> list[Any]:
        """After a rewind, the callbacks that had made an edit right here."""
        stop = self.events_before(iteration + 1) - self.first
        events = self.events[max(0, self.applied - self.first) : stop]
        return [handle for event in events for handle in event.made_by]

    def starts(self, iteration: int, applied: int) -> list[Snapshot]:
        """The snapshots from which replay reaches this place, the nearest first."""
        found: list[Snapshot] = []
        for snapshot in reversed(self.snapshots):
            if snapshot.iteration == iteration == snapshot.applied == 0 and applied <= self.first:
                return [snapshot]
            if snapshot.iteration <= iteration and snapshot.applied <= applied:
                if self.barred(snapshot.applied, applied) or len(found) == 3:
                    break
                found.append(snapshot)
        return found

    def barred(self, start: int, stop: int) -> bool:
        """Whether an event between these two counts cannot be replayed."""
        between = self.events[max(0, start - self.first) : max(0, stop - self.first)]
        return start < self.first or any(event.payload is None for event in between)

    def record(self, event: Event) -> None:
        """Add an event. Some of one kind in a row, as from a dragged slider, become one."""
        last = self.events[-1] if self.events else None
        covered = self.snapshots and self.snapshots[-1].applied == self.applied
        if last and (last.iteration, last.kind) == (event.iteration, event.kind):
            if event.kind == "model" and covered:
                self._count(self.snapshots.pop(), -1)
            if event.kind == "model" or (event.kind == "settings" and not covered):
                self._count(self.events.pop(), -1)
                self.applied -= 1
                event.label, event.made_by = _join_labels(last.label, event.label), last.made_by
                if isinstance(new := event.payload, Configured):
                    earlier = last.payload.objects if isinstance(last.payload, Configured) else {}
                    event.payload = new._replace(objects=earlier | new.objects)
        self.events.append(event)
        self.applied += 1
        self._count(event, 1)
        self.trim()

    def add_snapshot(self, state: State, applied: int, needed: bool, drift: float) -> None:
        """Keep a copy of the state, instead of any that is at its place."""
        place = state["iteration"], applied
        at = bisect.bisect_left(self.snapshots, place, key=lambda s: (s.iteration, s.applied))
        if [(s.iteration, s.applied) for s in self.snapshots[at : at + 1]] == [place]:
            needed |= self.snapshots[at].needed
            self._count(self.snapshots.pop(at), -1)
        if at:
            _share(state["buffers"], self.snapshots[at - 1].state["buffers"])
        needed = needed or not at or self.barred(self.snapshots[at - 1].applied, applied)
        snapshot, before = Snapshot(*place, state, needed, drift), self.bytes
        self.snapshots.insert(at, snapshot)
        self._count(snapshot, 1)
        self.last_size = self.bytes - before
        self.trim()

    def replace(
        self, snapshots: list[Snapshot], events: list[Event], first: int, applied: int
    ) -> None:
        self.snapshots, self.events, self.first, self.applied = snapshots, events, first, applied
        self._users, self.bytes, self.last_size = Counter(), 0, 0
        items: list[Snapshot | Event] = [*snapshots, *events]
        for item in items:
            self._count(item, 1)
        self.next_due = max((snapshot.iteration for snapshot in snapshots), default=0) + STRIDE
        self.trim()

    def cut(self, iteration: int, epoch: int, keep_future: bool = True) -> None:
        """Drop what lies ahead. A thinned copy of its metrics may stay."""
        if iteration < self.steps.length:
            if keep_future:
                self.abandoned = [*self.abandoned, Future.of(self.steps, iteration)][
                    -MAX_ABANDONED:
                ]
            self.steps = Columns(self.steps.upto(iteration))
            self.epochs = Columns(self.epochs.upto(epoch))
            self.revision += 1
        if self.mismatch_at is not None and self.mismatch_at >= iteration:
            self.mismatch_at = None
        past = [s for s in self.snapshots if s.iteration <= iteration and s.applied <= self.applied]
        self.replace(past, self.behind, min(self.first, self.applied), self.applied)

    def metrics(self) -> dict[str, Any]:
        """The recorded metrics, as arrays in lists and dicts."""
        return {
            "steps": self.steps.upto(self.steps.length),
            "epochs": self.epochs.upto(self.epochs.length),
            "abandoned": [[future.iterations, future.columns] for future in self.abandoned],
        }

    def load_metrics(self, metrics: dict[str, Any]) -> None:
        self.steps, self.epochs = Columns(metrics["steps"]), Columns(metrics["epochs"])
        self.abandoned = [Future(*future) for future in metrics["abandoned"]]
        self.revision, self.mismatch_at = self.revision + 1, None

    def trim(self) -> None:
        if len(self.events) > MAX_EVENTS:
            for event in self.events[: MAX_EVENTS // 10]:
                self._count(event, -1)
            del self.events[: MAX_EVENTS // 10]
            self.first += MAX_EVENTS // 10
            for snapshot in self.snapshots[1:]:
                if snapshot.applied < self.first:
                    self._drop(snapshot)
            if len(self.snapshots) > 1:
                self.snapshots[1].needed = True
        while self.bytes > self.budget or len(self.snapshots) > MAX_SNAPSHOTS:
            heavy = [e for e in self.events if e.tensors()] if self.bytes > self.budget else []
            weight = sum(tensor.nbytes for event in heavy for tensor in event.tensors())
            if heavy and (weight > self.budget / 2 or not self.snapshots):
                for event in heavy[: 1 + len(heavy) // 4]:
                    self._forget(event)
            elif self.snapshots:
                self._drop(least_useful(self.snapshots))
            else:
                break

    def _drop(self, snapshot: Snapshot) -> None:
        at = self.snapshots.index(snapshot)
        self._count(self.snapshots.pop(at), -1)
        if snapshot.needed and at < len(self.snapshots):
            self.snapshots[at].needed = True

    def _forget(self, event: Event) -> None:
        self._count(event, -1)
        event.payload = None
        number = self.first + self.events.index(event)
        for snapshot in [s for s in self.snapshots if s.applied > number][:1]:
            snapshot.needed = True

    def _count(self, item: Snapshot | Event, change: int) -> None:
        for tensor in item.tensors():
            before = self._users.pop(id(tensor), 0)
            if before + change:
                self._users[id(tensor)] = before + change
            if not (before and before + change):
                self.bytes += change * (tensor.nbytes if tensor.layout == torch.strided else 0)


def least_useful(snapshots: list[Snapshot]) -> Snapshot:
    """The one that leaves the smallest gap; if most are needed, the oldest but the first."""
    spare = [i for i in range(1, len(snapshots) - 1) if not snapshots[i].needed]
    if spare and 4 * len(spare) >= len(snapshots) - 2:
        at = min(spare, key=lambda i: snapshots[i + 1].iteration - snapshots[i - 1].iteration)
        return snapshots[at]
    if len(snapshots) > 2:
        return snapshots[1]
    return snapshots[0] if snapshots[-1].needed else snapshots[-1]


def _share(new: dict[str, Any], old: dict[str, Any]) -> None:
    for name, tensor in new.items():
        earlier = old.get(name)
        if tensor is not None and earlier is not None and earlier.is_cpu:
            new[name] = earlier if same_bits(tensor, earlier) else tensor


def _join_labels(earlier: str, later: str) -> str:
    """Of two values for one setting, the later."""
    parts = {part.partition("=")[0]: part for part in f"{earlier}; {later}".split("; ") if part}
    return "; ".join(parts.values())
