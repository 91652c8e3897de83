"""The metrics of a group. They are added up for all runs at once, and parted only when read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from labkit.analysis.sweeps.stack import Measured, Stack
from labkit.runtime.tally import Row, Tally

Numbers = np.ndarray | float
Rows = dict[str, Numbers]  # by column, a value for each run


def as_numbers(value: Tensor | Numbers) -> Numbers:
    return value.numpy(force=True).astype(float) if isinstance(value, Tensor) else value


class Tallies:
    """The sums that a `Tally` keeps, each with a value for every run."""

    def __init__(self, stack: Stack, penalized: Sequence[bool]) -> None:
        self.stack, self.penalized = stack, penalized
        self.outputs: dict[str, np.ndarray] = {}  # [numerator, weighted numerator, divisor; runs]
        self.means: dict[str, np.ndarray] = {}  # [numerator, divisor; runs]
        self.summed: dict[str, bool] = {}

    def add(
        self, measured: Measured, loss_weights: Mapping[str, Numbers], penalty: Tensor | None
    ) -> Rows:
        """Count a step, and return its own metrics, all but the total loss."""
        stack, row = self.stack, {}
        for name, loss in measured.losses.items():
            value, divisor = as_numbers(loss), as_numbers(measured.divisors[name])
            self.summed[name] = stack.last_step.details.shares[name].summed
            numerator = value if self.summed[name] else value * divisor
            self._count(self.outputs, name, numerator, loss_weights[name] * numerator, divisor)
            if name in stack.columns:
                row[stack.columns[name]] = value
        if penalty is not None:
            row["penalty"] = as_numbers(penalty)
            self._count(self.means, "penalty", row["penalty"] * measured.rows, measured.rows)
        for metric in stack.metrics:
            total, weight = map(as_numbers, measured.counts[metric.name])
            self._count(self.means, metric.name, total, weight)
            mean = np.ones(len(self.penalized)) * total / weight  # NaN with nothing to count
            row[metric.name] = np.array([*map(metric.finish, mean)]) if metric.finish else mean
        return row

    def state_of(self, run: int) -> dict[str, Any]:
        """As `Tally.state_dict` has it."""
        outputs = {
            name: [self.stack.columns.get(name), *sums[:, run].tolist(), self.summed[name]]
            for name, sums in self.outputs.items()
        }
        means = {name: sums[:, run].tolist() for name, sums in self.means.items()}
        if not self.penalized[run]:
            means.pop("penalty", None)
        return {"outputs": outputs, "means": means, "objects": {}}

    def result_of(self, run: int) -> Row:
        tally, state = Tally(), self.state_of(run)
        tally.outputs, tally.means = state["outputs"], state["means"]
        tally._metrics = self.stack.metrics
        return tally.result()

    def _count(self, table: dict[str, np.ndarray], name: str, *parts: Numbers) -> None:
        if name not in table:
            table[name] = np.zeros((len(parts), len(self.penalized)))
        for sums, part in zip(table[name], parts):
            sums += part
