"""The figures of a run, step by step and epoch by epoch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from labkit.engine.patterns import unknown
from labkit.journal.journal import Edit, Timeline
from labkit.runtime.tally import Row

if TYPE_CHECKING:
    import pandas as pd

MOST_ABANDONED = 8
POINTS_ABANDONED = 500


class Columns:
    """Columns of floats that grow a row at a time. A value that was not given is NaN."""

    def __init__(self, columns: dict[str, np.ndarray] | None = None) -> None:
        self.arrays = {name: np.array(values) for name, values in (columns or {}).items()}
        self.length = self.capacity = max(map(len, self.arrays.values()), default=0)

    def append(self, row: Row) -> None:
        if self.length == self.capacity:
            self.capacity += self.capacity // 4 + 256
            for name, old in self.arrays.items():
                self.arrays[name] = np.full(self.capacity, np.nan)
                self.arrays[name][: self.length] = old[: self.length]
        self.length += 1
        self.complete(row)

    def complete(self, row: Row) -> None:
        """Add values to the last row."""
        for name, value in row.items():
            if name not in self.arrays:
                self.arrays[name] = np.full(self.capacity, np.nan)
            self.arrays[name][self.length - 1] = value

    def view(self, name: str, stop: int) -> np.ndarray:
        if name not in self.arrays and self.length:
            raise unknown("column", name, self.arrays)
        view = self.arrays.get(name, np.empty(0))[: min(stop, self.length)]
        view.flags.writeable = False
        return view

    def upto(self, stop: int) -> dict[str, np.ndarray]:
        return {name: self.view(name, stop) for name in self.arrays if stop}


@dataclass(frozen=True)
class Future:
    """A stretch that was rewound over and then replaced, thinned to a few hundred points."""

    iterations: np.ndarray
    columns: dict[str, np.ndarray]


class History:
    """`steps` and `epochs` as DataFrames, up to where the lab stands. Rows count from 0.

    A step's figures describe the model before its update. `values` and `epoch_values` give one
    column with no copy, and with `future=True` also what lies ahead after a rewind.

    >>> lab = lk.Lab(nn.Linear(2, 1), lk.Data(torch.ones(4, 2), torch.ones(4)), loss="mse")
    >>> lab.fit(steps=3, progress=False)
    >>> lab.history.steps.shape, lab.history.names
    ((3, 2), ['loss', 'lr'])
    """

    def __init__(self, timeline: Timeline, settle: Callable[[], None]) -> None:
        self._settle = settle  # brings in the steps that a running fit has yet to count
        self._timeline, self._trainer = timeline, timeline.trainer
        self._steps, self._epochs = Columns(), Columns()
        self.abandoned: list[Future] = []
        self.revision = 0  # changes when recorded values are dropped; otherwise they only grow

    @property
    def steps(self) -> pd.DataFrame:
        """A row for each step: `loss`, each output's loss and metric, and `lr`."""
        return _frame({name: self.values(name) for name in self.names}, "step")

    @property
    def epochs(self) -> pd.DataFrame:
        """A row for each whole epoch, with `val_loss` and `val_<metric>` too."""
        names = [name for name in self.epoch_names if name != "iteration"]
        return _frame({name: self.epoch_values(name) for name in names}, "epoch")

    @property
    def names(self) -> list[str]:
        self._settle()
        return ["loss", *(name for name in self._steps.arrays if name not in ("loss", "lr")), "lr"]

    @property
    def epoch_names(self) -> list[str]:
        """The columns of `epochs`, and "iteration": the steps done at the end of each."""
        return list(self._epochs.arrays) or ["loss", "lr", "iteration"]

    def values(self, name: str, future: bool = False) -> np.ndarray:
        length = self.length
        return self._steps.view(name, length if future else self._trainer.iteration)

    def epoch_values(self, name: str, future: bool = False) -> np.ndarray:
        return self._epochs.view(name, self._epochs.length if future else self._trainer.epoch)

    @property
    def length(self) -> int:
        """The steps recorded, which after a rewind are more than `lab.iteration`."""
        self._settle()
        return self._steps.length

    @property
    def edits(self) -> list[Edit]:
        """What was changed by hand, each with its `iteration` and a `label`."""
        return [edit for edit in self._timeline.edits if edit.label]

    @property
    def landmarks(self) -> list[int]:
        """The steps that have a snapshot, and so are reached without replay."""
        return sorted({snapshot.iteration for snapshot in self._timeline.snapshots})

    @property
    def reach(self) -> str:
        """In words, how far `rewind` can go, and how to make that further."""
        return self._timeline.describe(self.length)

    def __repr__(self) -> str:
        done = f"{self._trainer.iteration} steps, {self._trainer.epoch} epochs"
        return f"History({done}: {', '.join(self.names)}). {self.reach}"

    def _cut(self, keep_future: bool = True) -> None:
        """Drop what lies ahead. A faded copy of it may stay."""
        start, steps = self._trainer.iteration, self._steps
        if start < steps.length:
            if keep_future:
                rows = _thin(steps.view("loss", steps.length)[start:]) + start
                columns = {name: values[rows] for name, values in steps.arrays.items()}
                self.abandoned = [*self.abandoned, Future(rows, columns)][-MOST_ABANDONED:]
            self._steps = Columns(steps.upto(start))
            self._epochs = Columns(self._epochs.upto(self._trainer.epoch))
            self.revision += 1

    def _state(self) -> dict[str, Any]:
        return {
            "steps": self._steps.upto(self._steps.length),
            "epochs": self._epochs.upto(self._epochs.length),
            "abandoned": [[future.iterations, future.columns] for future in self.abandoned],
        }

    def _load_state(self, state: dict[str, Any]) -> None:
        self._steps, self._epochs = Columns(state["steps"]), Columns(state["epochs"])
        self.abandoned = [Future(*copy.copy(future)) for future in state["abandoned"]]
        self.revision += 1


def _frame(columns: dict[str, np.ndarray], index: str) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(columns, copy=True).rename_axis(index)


def _thin(losses: np.ndarray) -> np.ndarray:
    """The rows with the least and the largest loss of each stretch, so that spikes survive."""
    if len(losses) <= POINTS_ABANDONED:
        return np.arange(len(losses))
    edges = np.linspace(0, len(losses), POINTS_ABANDONED // 2).astype(int)
    spans = list(zip(edges, edges[1:]))
    picks = [a + pick(losses[a:b]) for a, b in spans for pick in (np.argmin, np.argmax)]
    return np.unique([0, *picks, len(losses) - 1])
