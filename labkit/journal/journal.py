"""The record from which any step is rebuilt: snapshots and edits, within a budget of bytes."""

from __future__ import annotations

import bisect
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from labkit.data.trees import leaves
from labkit.runtime.model_state import digest
from labkit.runtime.state import State, Trainer

STRIDE = 50  # steps between new snapshots; older ones are thinned
MOST_SNAPSHOTS = 256
MOST_EDITS = 10_000


@dataclass(eq=False)
class Edit:
    """Something done by hand after `iteration` steps, or inside the step that follows."""

    iteration: int
    label: str
    _kind: str = field(repr=False)  # "settings", "step", "gradients", "workers" or "model"
    # Replay cannot pass an edit that has no payload, and must start from a snapshot after it.
    _payload: Any = field(default=None, repr=False)
    _made_by: tuple[Any, ...] = field(default=(), repr=False)  # the handles of callbacks

    def _tensors(self) -> list[Tensor]:
        parts = self._payload
        return list(
            leaves([vars(change) for change in parts] if self._kind == "step" and parts else parts)
        )


@dataclass(eq=False)
class Snapshot:
    iteration: int
    applied: int  # the number of edits made before it
    state: State
    needed: bool  # replay cannot get here from an earlier one

    def _tensors(self) -> list[Tensor]:
        return list(leaves(self.state))


class Timeline:
    def __init__(self, trainer: Trainer, budget: int) -> None:
        self.trainer, self.budget = trainer, budget
        self.snapshots: list[Snapshot] = []
        self.edits: list[Edit] = []
        self.first = 0  # the number of the first edit in the list: older ones were dropped
        self.applied = 0  # the number of edits that lie behind the lab
        self.bytes = 0
        self.last_size = 0
        self.next_due = 0
        self._users: Counter[int] = Counter()  # snapshots share the tensors that did not change
        self._held: dict[str, tuple[int, Tensor | None]] = {}

    @property
    def total(self) -> int:
        return self.first + len(self.edits)

    def edits_before(self, iteration: int) -> int:
        return self.first + bisect.bisect_left(self.edits, iteration, key=lambda e: e.iteration)

    def edits_before_stages(self, iteration: int) -> int:
        """The number of edits made when this step began to walk."""
        count = self.edits_before(iteration + 1)
        last = self.edits[count - self.first - 1] if count > self.first else None
        inside = (
            last and last.iteration == iteration and last._kind in ("step", "gradients", "workers")
        )
        return count - bool(inside)

    def callbacks_ahead(self) -> list[Any]:
        """After a rewind, the callbacks that had made an edit right here."""
        stop = self.edits_before(self.trainer.iteration + 1) - self.first
        edits = self.edits[max(0, self.applied - self.first) : stop]
        return [handle for edit in edits for handle in edit._made_by]

    def start_over(self) -> None:
        """Before the first step, a change is part of the set-up."""
        self.replace([], [], 0, 0)
        self.snapshot(needed=True)

    def replace(
        self, snapshots: list[Snapshot], edits: list[Edit], first: int, applied: int
    ) -> None:
        self.snapshots, self.edits, self.first, self.applied = snapshots, edits, first, applied
        self._users, self.bytes, self.last_size = Counter(), 0, 0
        items: list[Snapshot | Edit] = [*snapshots, *edits]
        for item in items:
            self._count(item, 1)
        self.next_due = max((snapshot.iteration for snapshot in snapshots), default=0) + STRIDE
        self.trim()

    def resize(self, budget: int) -> None:
        self.budget, self.last_size = budget, 0
        self.trim()
        self.make_reachable()

    def make_reachable(self) -> None:
        """Take a snapshot, if replay could not get to the present without one."""
        if not self.starts(self.trainer.iteration, self.applied):
            self.snapshot()

    def cut(self) -> None:
        """Drop what lies ahead."""
        now = (self.trainer.iteration, self.applied)
        past = [s for s in self.snapshots if s.iteration <= now[0] and s.applied <= now[1]]
        edits = self.edits[: max(0, self.applied - self.first)]
        self.replace(past, edits, min(self.first, self.applied), self.applied)

    def record(self, label: str, kind: str, payload: Any = None) -> None:
        edit = Edit(self.trainer.iteration, label, kind, payload)
        last = self.edits[-1] if self.edits else None
        covered = self.snapshots and self.snapshots[-1].applied == self.applied
        if last and (last.iteration, last._kind) == (edit.iteration, kind):
            if kind == "model" and covered:
                self._count(self.snapshots.pop(), -1)
            if kind == "model" or (kind == "settings" and not covered):  # a dragged slider is one
                self._count(self.edits.pop(), -1)
                self.applied -= 1
                edit.label, edit._made_by = _join_labels(last.label, label), last._made_by
        self.edits.append(edit)
        self.applied += 1
        self._count(edit, 1)
        if kind == "model":
            self.last_size = 0
            self.snapshot(needed=True)
        self.trim()

    def snapshot(self, needed: bool = False) -> None:
        trainer = self.trainer
        self.next_due = max(self.next_due, trainer.iteration + STRIDE)
        members = trainer.engine.layout.members.values()
        least = max(self.last_size, sum(member.parameter.nbytes for member in members))
        if not trainer.cursor.replayable or least > self.budget:
            self.last_size = least
            return
        state = trainer.capture(self._hold)
        if self.snapshots and trainer.on_cpu:
            _share(state["buffers"], self.snapshots[-1].state["buffers"])
        needed = (
            needed or not self.snapshots or self._barred(self.snapshots[-1].applied, self.applied)
        )
        snapshot, before = Snapshot(trainer.iteration, self.applied, state, needed), self.bytes
        bisect.insort(self.snapshots, snapshot, key=lambda s: (s.iteration, s.applied))
        self._count(snapshot, 1)
        self.last_size = self.bytes - before
        self.trim()

    def thaw(self) -> None:
        """A parameter that snapshots know by its checksum is about to train: keep its value."""
        changed = False
        for name, member in self.trainer.engine.layout.members.items():
            checksum, held = self._held.pop(name, (None, None))
            if checksum is not None and held is None and digest(member.parameter) == checksum:
                value = member.parameter.detach().clone()
                for snapshot in self.snapshots:
                    if (
                        isinstance(kept := snapshot.state["parameters"].get(name), int)
                        and kept == checksum
                    ):
                        parameters = snapshot.state["parameters"] | {name: value}
                        snapshot.state, changed = snapshot.state | {"parameters": parameters}, True
        if changed:
            self.replace(self.snapshots, self.edits, self.first, self.applied)

    def starts(self, iteration: int, applied: int) -> list[Snapshot]:
        """The snapshots from which replay reaches this point, the nearest first."""
        found: list[Snapshot] = []
        for snapshot in reversed(self.snapshots):
            if (
                snapshot.iteration == iteration == 0
                and snapshot.applied == 0
                and applied <= self.first
            ):
                return [snapshot]
            if snapshot.iteration <= iteration and snapshot.applied <= applied:
                if self._barred(snapshot.applied, applied) or len(found) == 3:
                    break
                found.append(snapshot)
        return found

    def open_between(self, start: int, stop: int) -> bool:
        return start <= stop and not self._barred(start, stop)

    def describe(self, length: int) -> str:
        if not self.trainer.cursor.replayable:
            return (
                "The data comes from an iterator, which cannot be replayed, so there is no rewind, "
                "trace or fork. Stepping, editing, history, save and load work. To have them all, "
                "pass the function that makes the generator, a list or a DataLoader."
            )
        spans, kinds = self._spans(length), {edit._kind for edit in self.edits}
        if spans == [[0, length]]:
            return "It can be rewound to any step."
        listed = [f"{start} to {stop}" if stop > start else str(start) for start, stop in spans]
        listed = listed if len(listed) < 8 else [*listed[:3], "...", *listed[-3:]]
        reach = f"to the steps {', '.join(listed)}" if spans else "to no step"
        if "workers" in kinds:
            return f"It can be rewound {reach}. Steps that workers trained are not replayed."
        reshaped = " A layer that changed its shape cuts off the steps before."
        return (
            f"It can be rewound {reach}. Snapshots, of about {self.last_size:,} bytes each, and "
            f"edits keep to snapshot_bytes={self.budget:,}: raise that in lk.Lab or lab.set."
            + (reshaped if "model" in kinds else "")
        )

    def trim(self) -> None:
        if len(self.edits) > MOST_EDITS:
            for edit in self.edits[: MOST_EDITS // 10]:
                self._count(edit, -1)
            del self.edits[: MOST_EDITS // 10]
            self.first += MOST_EDITS // 10
            for snapshot in self.snapshots[1:]:
                if snapshot.applied < self.first:
                    self._drop(snapshot)
            if len(self.snapshots) > 1:
                self.snapshots[1].needed = True
        while self.bytes > self.budget or len(self.snapshots) > MOST_SNAPSHOTS:
            heavy = (
                [edit for edit in self.edits if edit._tensors()] if self.bytes > self.budget else []
            )
            weight = sum(tensor.nbytes for edit in heavy for tensor in edit._tensors())
            if heavy and (weight > self.budget / 2 or not self.snapshots):
                for edit in heavy[: 1 + len(heavy) // 4]:
                    self._forget(edit)
            elif self.snapshots:
                self._drop(self._least_useful())
            else:
                break

    def _spans(self, length: int) -> list[list[int]]:
        """The stretches of steps that replay reaches: from a snapshot to the next barrier."""
        barriers = [(self.first + i, e) for i, e in enumerate(self.edits) if e._payload is None]
        spans: list[list[int]] = []
        for snapshot in self.snapshots:
            start = snapshot.iteration + (snapshot.applied > self.edits_before(snapshot.iteration))
            ahead = (edit.iteration for number, edit in barriers if number >= snapshot.applied)
            stop = next(ahead, length) if snapshot.applied >= self.first else start
            if spans and start <= spans[-1][1] + 1:
                spans[-1][1] = max(spans[-1][1], stop)
            elif start <= stop:
                spans.append([start, stop])
        return spans

    def _least_useful(self) -> Snapshot:
        """The one that leaves the smallest gap; if most are needed, the oldest but the first."""
        snapshots = self.snapshots
        spare = [i for i in range(1, len(snapshots) - 1) if not snapshots[i].needed]
        if spare and 4 * len(spare) >= len(snapshots) - 2:
            return snapshots[
                min(spare, key=lambda i: snapshots[i + 1].iteration - snapshots[i - 1].iteration)
            ]
        if len(snapshots) > 2:
            return snapshots[1]
        return snapshots[0] if snapshots[-1].needed else snapshots[-1]

    def _drop(self, snapshot: Snapshot) -> None:
        at = self.snapshots.index(snapshot)
        self._count(self.snapshots.pop(at), -1)
        if snapshot.needed and at < len(self.snapshots):
            self.snapshots[at].needed = True

    def _forget(self, edit: Edit) -> None:
        self._count(edit, -1)
        edit._payload = None
        number = self.first + self.edits.index(edit)
        for snapshot in [s for s in self.snapshots if s.applied > number][:1]:
            snapshot.needed = True

    def _barred(self, start: int, stop: int) -> bool:
        between = self.edits[max(0, start - self.first) : max(0, stop - self.first)]
        return start < self.first or any(edit._payload is None for edit in between)

    def _hold(self, name: str, parameter: Tensor) -> Tensor | int:
        """A parameter that does not train is stored once, or if large, only as a checksum."""
        checksum = digest(parameter)
        known, held = self._held.get(name, (None, None))
        if known != checksum:
            layout = self.trainer.engine.layout
            fixed = (p for n, p in self.trainer.parts.parameters.items() if n not in layout.members)
            worth = known is not None or sum(p.nbytes for p in fixed) <= self.budget / 4
            held = parameter.detach().clone() if worth else None
            self._held[name] = checksum, held
        return checksum if held is None else held

    def _count(self, item: Snapshot | Edit, change: int) -> None:
        for tensor in item._tensors():
            before = self._users.pop(id(tensor), 0)
            if before + change:
                self._users[id(tensor)] = before + change
            if not (before and before + change):
                self.bytes += change * (tensor.nbytes if tensor.layout == torch.strided else 0)


def _share(new: dict[str, Any], old: dict[str, Any]) -> None:
    for name, tensor in new.items():
        earlier = old.get(name)
        if tensor is not None and earlier is not None and earlier.is_cpu:
            alike = (tensor.dtype, tensor.layout) == (earlier.dtype, torch.strided)
            if alike and torch.equal(tensor, earlier):
                new[name] = earlier


def _join_labels(earlier: str, later: str) -> str:
    """Of two values for one setting, the later."""
    parts = {part.partition("=")[0]: part for part in f"{earlier}; {later}".split("; ") if part}
    return "; ".join(parts.values())
