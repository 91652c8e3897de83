"""Training with several workers: micro-batch pieces, spread over processes.

Worker 0 leads. It alone runs callbacks and decides when to stop, and before each step it hands on
whatever was changed between steps.
"""

from __future__ import annotations

import io
import itertools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle
from torch import Tensor

from labkit.data.batches import Batch
from labkit.data.cursors import Cursor
from labkit.data.streams import Streams, derive_seed
from labkit.data.trees import leaves, map_tree
from labkit.engine.stages import Stage
from labkit.engine.step import Step
from labkit.journal.codec import Encoder
from labkit.journal.run import Runner
from labkit.runtime.edits import same
from labkit.runtime.executor import Walk
from labkit.runtime.micro_batches import Split, Summary
from labkit.runtime.model_state import digest
from labkit.runtime.precision import PrecisionTrainer
from labkit.runtime.team import Team


class Dismissed(Exception):
    """The leader has ended the fit."""


class TeamSplit(Split):
    trainer: TeamTrainer
    without = "train with one worker and micro_batch=None"

    def __init__(self, trainer: TeamTrainer, stages: dict[str, Stage], team: Team) -> None:
        super().__init__(trainer, stages)
        self.team = team

    def applies(self, step: Step) -> bool:
        return True

    def own_rows(self, step: Step) -> range:
        """Workers that hold the same batch divide it. One with data of its own takes all of it."""
        trainer = self.trainer
        if not trainer.shared[step.training]:
            return range(0 if trainer.idle[step.training] else step._rows)
        count = max(1, min(self.team.size, step._rows // trainer.cursor.fewest_rows))
        edges = [min(step._rows, -(-step._rows * (self.team.rank + i) // count)) for i in (0, 1)]
        return range(*edges)

    def exchange(self, own: Any) -> list[Any]:
        device = self.trainer.engine.device
        parts = self.team.exchange(map_tree(Tensor.cpu, own))
        return list(map_tree(lambda tensor: tensor.to(device), parts))

    def add_up(self, buffers: list[Tensor]) -> None:
        for buffer in buffers:
            self.team.add_up(buffer)

    def run(self, step: Step) -> Summary:
        trainer, team = self.trainer, self.team
        seed = derive_seed("worker", trainer.settings.seed, step.iteration, team.rank)
        before = trainer.parts.copy_buffers()
        with team.reporting(), Streams(seed, trainer.engine.device):  # its own dropout masks
            merged = super().run(step)
        if before and step.training:  # batch norm's running figures are the leader's
            now = trainer.parts.copy_buffers() if team.leads else {}
            moved = {name: value for name, value in now.items() if not same(value, before[name])}
            trainer.parts.put(before | self.exchange(moved)[0])
        return merged


class TeamTrainer(PrecisionTrainer):
    team: Team | None = None

    def join(self, team: Team | None) -> None:
        self.team = team
        # For training and for evaluation: whether all hold the same batches, and if they do not,
        # whether this worker has run out while others go on.
        self.shared: dict[bool, bool] = {}
        self.idle = {True: False, False: False}
        self.configure(self.settings)

    @property
    def splits(self) -> bool:
        return super().splits or self.team is not None

    def split(self, stages: dict[str, Stage]) -> dict[str, Stage]:
        alone = super().split(stages)
        if self.team is None:
            return alone
        together = TeamSplit(self, stages, self.team).stages

        def either(name: str) -> Stage:  # a peek or a replay involves no other worker
            return lambda step: (together if step._together else alone)[name](step)

        return {name: either(name) for name in stages}

    def plan_stages(self) -> None:
        super().plan_stages()
        self.backs_up |= self.team is not None and self.is_small  # such steps cannot be replayed

    def advance_data(self, step: Step) -> bool:
        if self.team is None or not step._together or self.shared[True]:
            return super().advance_data(step)
        out = self.idle[True] or super().advance_data(step)
        ended = all(self.team.exchange(out))
        self.idle[True] = out and not ended
        return ended

    def evaluation_batches(self, cursor: Cursor, together: bool) -> Iterator[Batch]:
        batches, last = cursor.every_batch(), None
        if self.team is None or not together:
            yield from batches
            return
        for number, batch in enumerate(itertools.chain(batches, itertools.repeat(None))):
            self.idle[False], last = batch is None, batch or last
            marks = self.team.exchange(batch and (number > 0 or fingerprint(batch)))
            if number == 0:
                self.shared[False] = all(mark == marks[0] for mark in marks)
            if all(mark is None for mark in marks):
                return
            yield last or Batch()


def fingerprint(batch: Batch) -> list[int]:
    return [digest(tensor) for tensor in leaves(batch[:2])] or [0]


class TeamRunner(Runner):
    trainer: TeamTrainer
    _agreed: Any = None  # where this worker stood when all were last known to be equal
    _known: Any = None  # the objects that each has its own of, as they were when they first met

    def join(self, team: Team | None) -> None:
        with self.session(), self.suspended():
            self.trainer.join(team)
            self.timeline.make_reachable()
        self._agreed = self._known = None

    @contextmanager
    def fitting(self, team: Team | None) -> Iterator[None]:
        """The leader's fit ends with a last word. The others train until they hear it."""
        if team is None:
            yield
            return
        with team.reporting():
            try:
                yield
            except Dismissed:
                return
            with self.session():
                self._confer(team, "stop", inspected=False)

    def open(self, inspected: bool) -> Walk:
        trainer, team = self.trainer, self.trainer.team
        if team is None:
            return super().open(inspected)
        inspected = self._confer(team, "go", inspected or self.is_watched())
        if True not in trainer.shared:
            marks = trainer.marks()
            prints = team.exchange(fingerprint(trainer.cursor.batch()))
            trainer.shared[True] = all(other == prints[0] for other in prints)
            trainer.put_back(marks)
        walk = super().open(inspected)
        walk.step._together = True
        return walk

    def commit(self, walk: Walk) -> None:
        meddled = self._meddled
        super().commit(walk)
        if (team := self.trainer.team) is not None:
            self._agreed = None if meddled else self._standing()
            if not team.leads:
                self.due.clear()

    def _standing(self) -> tuple[int, ...]:
        return self.trainer.iteration, self.timeline.applied, self.history.revision

    def _confer(self, team: Team, order: str, inspected: bool) -> bool:
        """Pass on the leader's order, and its state if any worker's has changed."""
        own = (order, self._standing() != self._agreed, inspected, self.trainer.iteration)
        orders, changed, inspecting, iterations = zip(*team.exchange(own))
        if any(changed):
            self._settle()
            self._follow_leader(team, moved=len(set(iterations)) > 1)
            self._agreed = self._standing()
        if orders[0] != order:
            raise Dismissed
        return any(inspecting)

    def _follow_leader(self, team: Team, moved: bool) -> None:
        trainer, news = self.trainer, None
        if self._known is None:
            (encoder := Encoder()).settings(trainer.settings)
            known = [trainer.data, *trainer.parts.modules.values()]
            known += [*trainer.parts.parameters.values(), *(item for _, item in encoder.code)]
            forms = team.exchange([getattr(item, "shape", type(item).__name__) for item in known])
            if any(form != forms[0] for form in forms):
                raise ValueError("The workers' labs differ. Build them all with the same code.")
            self._known = known
        if team.leads:
            state = map_tree(Tensor.cpu, trainer.capture())
            history = self.history._state() if moved else None
            news = pack((state, history, trainer.engine.warned), self._known)
        news = team.exchange(news)[0]
        if not team.leads:
            state, history, trainer.engine.warned = unpack(news, self._known)
            trainer.restore(state if moved else state | {"cursor": trainer.cursor.state_dict()})
            if moved:
                self.history._load_state(history)
                self.moved()
            self.record("", "model")


def pack(value: Any, known: list[Any]) -> bytes:
    """Pickle, with functions and classes of a notebook too. `known` objects go by number."""
    numbers = {id(item): number for number, item in enumerate(known) if item is not None}

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            return numbers.get(id(item))

    Packer(file := io.BytesIO()).dump(value)
    return file.getvalue()


def unpack(data: bytes, known: list[Any]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return known[number]

    return Unpacker(io.BytesIO(data)).load()
