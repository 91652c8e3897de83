"""One run of a sweep and what became of it; and how runs are told apart and ranked."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from labkit.engine.formula import spell
from labkit.journal.columns import Columns

DONE, DIVERGED, FAILED = "done", "diverged", "failed"
INTERRUPTED, NOT_STARTED = "interrupted", "not started"
TOGETHER, IN_TURN = "vmap", "in turn"


class Ranking(NamedTuple):
    name: str  # of a metric
    sign: int  # 1 if lower is better, else -1


@dataclass(eq=False)
class Trial:
    settings: dict[str, Any]
    labels: dict[str, str]  # the settings as text: equal only where the values are
    lab: Any = None
    status: str = NOT_STARTED
    error: Exception | None = None
    way: str = IN_TURN
    why: str = ""
    epochs: Columns = field(default_factory=Columns)  # as the sweep left them
    share_done: float = 0.0

    @property
    def finished(self) -> bool:
        return self.status == DONE

    def describe(self, names: Iterable[str]) -> str:
        return ", ".join(f"{name}={self.labels[name]}" for name in names if name in self.labels)

    def curve(self, name: str) -> np.ndarray:
        """A metric at the end of each epoch. It is empty if this run has no such metric."""
        return self.epochs.arrays.get(name, np.empty(0))[: self.epochs.length]

    def last(self, name: str) -> float:
        """A metric's last value; NaN for a run that broke off, however well it began."""
        curve = self.curve(name)
        return float(curve[-1]) if len(curve) and self.error is None else math.nan


def as_trials(runs: Sequence[dict[str, Any]]) -> list[Trial]:
    """A trial for each run. Values that are spelled alike, as lambdas are, get a number each."""
    labels: dict[tuple[str, Hashable], str] = {}
    taken: Counter[tuple[str, str]] = Counter()

    def label(name: str, value: object) -> str:
        if (name, key := identity(value)) not in labels:
            text = value if isinstance(value, str) else spell(value)
            text = f"{value:.3g}" if isinstance(value, float) else text
            text = repr(value) if isinstance(value, float) and taken[name, text] else text
            taken[name, text] += 1
            labels[name, key] = f"{text} ({taken[name, text]})" if taken[name, text] > 1 else text
        return labels[name, key]

    return [Trial(run, {name: label(name, value) for name, value in run.items()}) for run in runs]


def identity(value: object) -> Hashable:
    """A key that is equal for equal settings, also for those that cannot be hashed."""
    if isinstance(value, (list, tuple, dict)):
        return type(value), *map(identity, value.items() if isinstance(value, dict) else value)
    try:
        hash(value)
    except TypeError:
        return "object", id(value)
    return value


def varied(trials: Sequence[Trial]) -> list[str]:
    """The settings in which the runs differ, the seed aside."""
    names = dict.fromkeys(name for trial in trials for name in trial.settings if name != "seed")
    return [name for name in names if len({trial.labels.get(name) for trial in trials}) > 1]


def over_seeds(trials: Sequence[Trial]) -> list[list[Trial]]:
    """The runs, gathered where they differ in nothing but the seed."""
    settings: dict[Hashable, list[Trial]] = {}
    for trial in trials:
        key = frozenset(item for item in trial.labels.items() if item[0] != "seed")
        settings.setdefault(key, []).append(trial)
    return list(settings.values())


def places(trials: Sequence[Trial], name: str) -> tuple[list[str], list[int]]:
    """The values of a setting along an axis, numbers in order; and the place of each run there."""
    values = {trial.labels[name]: trial.settings[name] for trial in trials}
    numbers = all(isinstance(value, Real) for value in values.values())
    labels = sorted(values, key=values.__getitem__) if numbers else list(values)
    return labels, [labels.index(trial.labels[name]) for trial in trials]


def metric_names(trials: Sequence[Trial]) -> list[str]:
    names = dict.fromkeys(name for trial in trials for name in trial.epochs.arrays)
    return [name for name in names if name not in ("lr", "iteration")]
