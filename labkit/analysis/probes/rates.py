"""The range test for the learning rate."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch

from labkit.charts import Chart, Line, Plottable, Rule
from labkit.data.data import whole_number
from labkit.journal.sandbox import sandbox
from labkit.journal.view import RunView


@dataclass(frozen=True, eq=False, repr=False)
class RangeTest(Plottable):
    """The loss after the step at each of the `rates`, and the `suggestion` read off that curve."""

    rates: np.ndarray
    losses: np.ndarray
    suggestion: float

    def __repr__(self) -> str:
        return f"RangeTest(suggestion={self.suggestion:g})"

    def charts(self) -> list[Chart]:
        first, min_loss = self.losses[0], np.nanmin(self.losses)
        drop = max(first - min_loss, abs(first) / 10) or 1
        curve, mark = Line(self.rates, self.losses), Rule(x=self.suggestion, label="suggestion")
        reach = (min_loss - drop / 10, first + drop / 2)
        return [Chart("Range test", curve, mark, x="lr", y="loss", log_x=True, y_range=reach)]


def find_lr(lab: RunView, *, low: float = 1e-7, high: float = 100, steps: int = 120) -> RangeTest:
    """Train with a rate that grows from `low` to `high`, until the loss blows up; then go back.

    The loss is measured on the same rows after each step, so the curve needs no smoothing. The
    suggestion is a tenth of the rate at the bottom of the valley, rounded to one digit.

    >>> test = lk.probes.find_lr(lab)
    >>> lab.set(lr=test.suggestion)
    >>> lab.fit(epochs=50, progress=False)
    >>> lab.evaluate()["loss"] < 0.01
    True
    """
    if not 0 < low < high < math.inf:
        raise ValueError(f"The rates must obey 0 < low < high, but low={low} and high={high} came.")
    rates, losses = np.geomspace(low, high, whole_number(steps, "steps", 2)), []
    with sandbox(lab) as box, box.progress("Trying rates", steps, "step") as advance:
        if lab.lr is None:
            raise ValueError("No updater here has an option called lr, so there is none to find.")
        sample = box.sample(256)
        for rate, batch in zip(rates.tolist(), itertools.cycle(box.batches(steps))):
            if box.train(batch, lambda scheduled, rate=rate: rate) is None:  # type: ignore[misc]
                break
            with torch.no_grad():
                loss = box.loss(sample).item()
            if not math.isfinite(loss):
                break
            losses.append(loss)
            advance()
            if loss > losses[0] + 3 * max(abs(losses[0]), losses[0] - min(losses)):
                break
    if len(losses) < 2:
        raise ValueError(
            f"The loss is not finite even at lr={low:g}. lab.diagnose() looks for the cause."
        )
    curve = np.array(losses)
    return RangeTest(rates[: len(curve)], curve, float(f"{rates[_valley(curve)] / 10:.1g}"))


def _valley(losses: np.ndarray) -> int:
    """Where the loss has all but finished falling; if it never fell, where it begins to rise."""
    bottom = int(losses.argmin())
    drop, scale = losses[0] - losses[bottom], abs(losses[0])
    if drop > scale / 100:
        return int(np.argmax(losses <= losses[bottom] + drop / 50))
    risen = np.flatnonzero(losses[bottom:] > losses[bottom] + scale / 20)
    return bottom + int(risen[0]) if len(risen) else len(losses) - 1
