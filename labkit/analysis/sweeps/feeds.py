"""The batches of a group. Each run gets exactly those that it would get alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from labkit.analysis.sweeps.grouping import same_rows
from labkit.analysis.sweeps.stack import Batches
from labkit.data.batches import Batch
from labkit.data.cursors import RowCursor
from labkit.data.data import Data
from labkit.data.trees import join_trees, map_tree
from labkit.runtime.state import TrainState


class Feeds:
    """The batches of runs that stand at one place in their epochs, each with its own order."""

    def __init__(self, states: Sequence[TrainState]) -> None:
        self._like = like = states[0].cursor
        self._datas: list[Data] = []
        self._seeds = [state.settings.seed for state in states]
        self.data_of = [self._number(state.data) for state in states if state.data]

        # One cursor for each order of each data, and those of one data side by side.
        keys = [(n, s if self._datas[n].shuffle else 0) for n, s in zip(self.data_of, self._seeds)]
        distinct = sorted(set(keys))
        self._cursor_of = torch.tensor([distinct.index(key) for key in keys])
        self._cursors: list[list[RowCursor]] = [[] for _ in self._datas]
        for number, seed in distinct:
            self._cursors[number].append(self._open(self._datas[number], seed))
        self._orders: list[tuple[Tensor, ...]] = []  # for each data, [cursors, rows]
        self._shared = len(distinct) == 1

        self.place = self._open(self._datas[0], 0)  # it counts the steps for all
        self.place.batch_size, self.place.fewest_rows = like.batch_size or 1, like.fewest_rows
        self.validation = [
            self._open(data.validation, 0) for data in self._datas if data.validation
        ]

    def batches(self) -> Batches:
        self._orders = self._orders or [self._shuffle(cursors) for cursors in self._cursors]
        span, parts = slice(self.place.offset, self.place._end()), []
        for cursors, (positions, rows) in zip(self._cursors, self._orders):
            parts.append(cursors[0]._gather(positions[:, span].flatten(), rows[:, span].flatten()))
        return (
            Batches(parts[0], False)
            if self._shared
            else _distribute(parts, span.stop - span.start, self._cursor_of)
        )

    def advance(self) -> bool:
        """Move past that batch, and tell whether it ended an epoch."""
        if ended := self.place.advance():
            self._orders = []
        return ended

    def validation_batches(self) -> Iterator[Batches]:
        for parts in zip(*(cursor.every_batch() for cursor in self.validation)):
            rows, owners = len(parts[0].indices), torch.tensor(self.data_of)
            yield Batches(parts[0], False) if len(parts) == 1 else _distribute(parts, rows, owners)

    def state_of(self, run: int) -> dict[str, object]:
        return self.place.state_dict() | {"seed": self._seeds[run]}

    def _shuffle(self, cursors: list[RowCursor]) -> tuple[Tensor, ...]:
        for cursor in cursors:
            cursor.epoch = self.place.epoch
        return tuple(map(torch.stack, zip(*(cursor.order() for cursor in cursors))))

    def _number(self, data: Data) -> int:
        for number, known in enumerate(self._datas):
            if same_rows(data, known):
                return number
        self._datas.append(data)
        return len(self._datas) - 1

    def _open(self, data: Data, seed: int) -> RowCursor:
        cursor = RowCursor(data)
        cursor.device, cursor.dtype, cursor.seed = self._like.device, self._like.dtype, seed
        return cursor


def _distribute(parts: Sequence[Batch], rows: int, owners: Tensor) -> Batches:
    """Cut the parts into batches of that many rows, and give each run the one that it owns."""

    def distribute(array: Tensor) -> Tensor:
        return array.unflatten(0, (-1, rows)).index_select(0, owners.to(array.device))

    return Batches(map_tree(distribute, parts[0] if len(parts) == 1 else join_trees(parts)), True)
