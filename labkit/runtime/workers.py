"""Training with several workers: the pieces of a batch, spread over processes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from labkit.data.batches import Batch
from labkit.data.cursors import Cursor
from labkit.data.streams import Streams, derive_seed
from labkit.data.trees import leaves, map_tree
from labkit.engine.step import Step
from labkit.runtime.edits import same
from labkit.runtime.micro_batches import Pieces, Summary
from labkit.runtime.model_tensors import digest
from labkit.runtime.plan import Plan
from labkit.runtime.state import TrainState
from labkit.runtime.team import Team


class Workers:
    """How the workers' data relate. The dicts are by `step.training`."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.shared: dict[bool, bool] = {}  # whether all hold the same batches
        self.idle = {True: False, False: False}  # whether this one has run out while others go on

    def advance(self, cursor: Cursor) -> bool:
        """With data of their own, the epoch ends when the last of them has run out."""
        if self.shared[True]:
            return cursor.advance()
        out = self.idle[True] or cursor.advance()
        ended = all(self.team.exchange(out))
        self.idle[True] = out and not ended
        return ended

    def batches(self, cursor: Cursor) -> Iterator[Batch]:
        last = None
        for number, batch in enumerate(
            itertools.chain(cursor.every_batch(), itertools.repeat(None))
        ):
            self.idle[False], last = batch is None, batch or last
            marks = self.team.exchange(batch and (number > 0 or fingerprint(batch)))
            if number == 0:
                self.shared[False] = all(mark == marks[0] for mark in marks)
            if all(mark is None for mark in marks):
                return
            yield last or Batch()


def across_workers(plan: Plan, state: TrainState, workers: Workers) -> Plan:
    """The plan with each batch divided among the workers, and their gradients added up."""
    divided = _WorkerPieces(plan, state, workers).plan
    return dataclasses.replace(
        divided, advance=workers.advance, batches=workers.batches, replayable=False
    )


def fingerprint(batch: Batch) -> list[int]:
    return [digest(tensor) for tensor in leaves(batch[:2])] or [0]


class _WorkerPieces(Pieces):
    without = "train with one worker and micro_batch=None"

    def __init__(self, plan: Plan, state: TrainState, workers: Workers) -> None:
        super().__init__(plan, state)
        self.workers, self.team = workers, workers.team

    def applies(self, step: Step) -> bool:
        return True

    def own_rows(self, step: Step) -> range:
        """Workers that hold the same batch divide it. One with data of its own takes all of it."""
        rows = step.details.rows
        if not self.workers.shared[step.training]:
            return range(0 if self.workers.idle[step.training] else rows)
        count = max(1, min(self.team.size, rows // self.state.cursor.fewest_rows))
        return range(*(min(rows, -(-rows * (self.team.rank + i) // count)) for i in (0, 1)))

    def exchange(self, own: object) -> list[Any]:
        parts = self.team.exchange(map_tree(Tensor.cpu, own))
        return list(map_tree(lambda tensor: tensor.to(self.parts.device), parts))

    def add_up(self, buffers: list[Tensor]) -> None:
        for buffer in buffers:
            self.team.add_up(buffer)

    def run(self, step: Step) -> Summary:
        state, team = self.state, self.team
        seed = derive_seed("worker", state.settings.seed, step.iteration, team.rank)
        before = state.copy(["buffers"])["buffers"]
        with team.reporting(), Streams(seed, self.parts.device):  # its own dropout masks
            merged = super().run(step)
        if before and step.training:  # batch norm's running statistics are the leader's
            now = state.tensors.tensors()
            moved = {n: now[n] for n in before if team.leads and not same(now[n], before[n])}
            state.restore({"buffers": before | self.exchange(moved)[0]})
        return merged
