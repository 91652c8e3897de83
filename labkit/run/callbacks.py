"""Ready-made callbacks for `lab.every`."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import Any

from labkit.data.data import whole_number
from labkit.engine.patterns import unknown
from labkit.engine.schedules import check_number
from labkit.run.run import Run

FALLING = r"loss|error|penalty|perplexity|entropy|huber|hinge|(^|_)(r?mse|mae|ce|nll|kl)(_|$)"
RISING = r"acc|top_?\d|f1|fbeta|precision|recall|auc|auroc|score|iou|bleu|(^|_)(uas|las|r2)(_|$)"


def sign_of(name: str, mode: str | None) -> int:
    """1 for a figure that should fall, and -1 for one that should rise."""
    if mode is None:
        guesses = (("min", FALLING), ("max", RISING))
        mode = next((m for m, pattern in guesses if re.search(pattern, str(name).lower())), None)
    if mode not in ("min", "max"):
        raise ValueError(f"Say whether {name!r} should fall or rise: mode='min' or mode='max'.")
    return 1 if mode == "min" else -1


class _Monitor:
    """Follows one figure. It reads the history, so that a rewind or a load does not confuse it."""

    def __init__(self, name: str, mode: str | None, margin: float = 0) -> None:
        self.name, self.sign, self.margin = name, sign_of(name, mode), margin
        self._between: dict[int, float] = {}  # measured in the middle of an epoch

    def read(self, lab: Run) -> tuple[int | None, list[int]]:
        """The step at which the figure was best, and all at which it was measured."""
        history, now = lab.history, lab.iteration
        ends = history.epoch_values("iteration").astype(int).tolist()
        self._between = {at: value for at, value in self._between.items() if at < now}
        if ends[-1:] != [now]:
            self._between[now] = self._measure(lab)
        elif self.name not in history.epoch_names:
            raise unknown("figure", self.name, [n for n in history.epoch_names if n != "iteration"])
        values = dict(self._between)
        if self.name in history.epoch_names:
            values |= dict(zip(ends, history.epoch_values(self.name).tolist()))
        best, lowest = None, math.inf
        for at, value in sorted(values.items()):
            if self.sign * value < lowest - self.margin:
                best, lowest = at, self.sign * value
        return best, sorted(values)

    def _measure(self, lab: Run) -> float:
        if not self.name.startswith("val_"):
            return float(lab.history.values(self.name)[-1])
        figures = {f"val_{name}": value for name, value in lab.evaluate().items()}
        if self.name not in figures:
            raise unknown("figure", self.name, figures)
        return figures[self.name]


class EarlyStopping:
    """Pause when a figure has not improved for `patience` checks, and restore the best weights.

    The history stays whole, and the restoring is an edit in it. `mode` is "min" or "max", and
    follows from the usual names. An improvement counts if it is larger than `min_delta`.

    >>> _ = lab.every(lk.EarlyStopping("val_loss", patience=2), epochs=1)
    >>> lab.set(lr=0)
    >>> lab.fit(epochs=100, progress=False)
    >>> lab.epoch
    3
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        *,
        min_delta: float = 0,
        mode: str | None = None,
        restore_best: bool = True,
    ) -> None:
        check_number(min_delta, "min_delta", scheduled=False)
        self._monitor = _Monitor(monitor, mode, min_delta)
        self._patience, self._restores = whole_number(patience, "patience", 0), restore_best
        self._purpose = monitor
        self._best: tuple[Any, dict[str, Any]] | None = None
        self._stopped_at = 0

    def __call__(self, lab: Run) -> None:
        best, measured = self._monitor.read(lab)
        if self._stopped_at >= lab.iteration:  # it was rewound
            self._stopped_at = 0
        if best == lab.iteration:
            self._best = (self._key(lab, best), lab._weights()) if self._restores else None
        elif sum(at > max(best or 0, self._stopped_at) for at in measured) >= self._patience:
            self._stopped_at = lab.iteration
            lab.pause()
            if self._restores and best is not None:
                kept = self._best is not None and self._best[0] == self._key(lab, best)
                weights = self._best[1] if kept and self._best else lab._weights(best)
                lab._put_weights(weights, f"best weights restored, from step {best}")

    def __repr__(self) -> str:
        return f"EarlyStopping({self._monitor.name!r}, patience={self._patience})"

    def _key(self, lab: Run, iteration: int) -> tuple[Any, ...]:
        """It tells this step from the one of the same number in an abandoned future."""
        return iteration, lab.history.values("loss")[:iteration].tobytes()[-64:]


class Checkpoint:
    """Save the lab to `path`: each time, or only when the figure `best` is at its best so far.

    >>> _ = lab.every(lk.Checkpoint("best.safetensors", best="val_loss"), epochs=1)
    >>> lab.fit(epochs=2, progress=False)
    >>> lab.load("best.safetensors")
    """

    def __init__(
        self, path: str | os.PathLike[str], best: str | None = None, *, mode: str | None = None
    ) -> None:
        self._path = self._purpose = Path(path).expanduser().absolute()
        self._monitor = None if best is None else _Monitor(best, mode)

    def __call__(self, lab: Run) -> None:
        if self._monitor is None or self._monitor.read(lab)[0] == lab.iteration:
            lab.save(self._path)

    def __repr__(self) -> str:
        best = "" if self._monitor is None else f", best={self._monitor.name!r}"
        return f"Checkpoint({self._path.name!r}{best})"
