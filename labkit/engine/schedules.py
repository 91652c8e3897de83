"""Schedules: functions of `(iteration, epoch)`, both counted from 0.

A rate, a momentum, a coefficient or a loss weight may be one of these, or any such function.
`by` says which of the two counts the `i` of a formula is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

from labkit.engine.formula import Script, Setting, built_in, spell
from labkit.engine.patterns import check_number

Scheduled = float | Callable[[int, int], float]


def value_at(value: object, iteration: int, epoch: int) -> Any:
    if isinstance(value, tuple):  # such as Adam's betas
        return tuple(value_at(part, iteration, epoch) for part in value)
    return float(value(iteration, epoch)) if callable(value) else value


def base_of(value: Scheduled) -> float:
    """The number that a schedule is built around; for a plain function, its first value."""
    return value.base if isinstance(value, Schedule) else value_at(value, 0, 0)


def has_base(value: Scheduled) -> bool:
    """Whether a value declares its base. A plain function does not, even inside a schedule."""
    if not isinstance(value, Schedule):
        return not callable(value)
    return all(has_base(vars(value).get(part, 0)) for part in ("value", "new"))


def _check_positive(value: object, name: str) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a number above 0, not {value!r}.")


@dataclass(frozen=True)
class Schedule(Setting):
    """A built-in schedule. `_at` gives its value at i, and `_code` the same for `lab.export`."""

    _: KW_ONLY
    by: str = "iteration"

    def __post_init__(self) -> None:
        if self.by not in ("iteration", "epoch"):
            raise ValueError(f"by must be 'iteration' or 'epoch', not {self.by!r}.")
        for name in ("length", "every", "rate"):
            _check_positive(getattr(self, name, 1), name)
        check_number(self.base, f"The value of {type(self).__name__}", -math.inf)

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        return self._at(iteration if self.by == "iteration" else epoch)

    @property
    def base(self) -> float:
        """What `lab.lr` reports, and `lab.set(lr=...)` scales."""
        return base_of(vars(self)["value"])

    def _at(self, i: int) -> float:
        raise NotImplementedError

    def _code(self, script: Script, what: str) -> str:
        raise NotImplementedError

    def _heading(self) -> str:
        given = [spell(part) for name, part in vars(self).items() if name != "by"]
        given += ["by='epoch'"] * (self.by == "epoch")
        return f"{type(self).__name__}({', '.join(given)})"


@built_in
@dataclass(frozen=True)
class Exponential(Schedule):
    """value x rate^(i / every). A staircase rounds i / every down.

    >>> lk.schedules.Exponential(1.0, 0.5, every=10, staircase=True)(25, 0)
    0.25
    """

    value: float
    rate: float
    every: float = 1
    staircase: bool = False

    def _at(self, i: int) -> float:
        return self.value * self.rate ** (i // self.every if self.staircase else i / self.every)

    def _code(self, script: Script, what: str) -> str:
        i = script.counter(self.by)
        if self.every != 1:
            i = f"({i} {'//' if self.staircase else '/'} {script.value(self.every)})"
        return f"{script.value(self.value)} * {script.value(self.rate)} ** {i}"


@built_in
@dataclass(frozen=True)
class Piecewise(Schedule):
    """The value at the largest key that is not above i.

    >>> lk.schedules.Piecewise({0: 0.1, 3: 0.01}, by="epoch")(500, 4)
    0.01
    """

    values: Mapping[int, float] = field(hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.values, Mapping) or 0 not in self.values:
            raise ValueError(f"Piecewise needs a dict with the key 0, not {self.values!r}.")
        for start, value in self.values.items():
            check_number(start, "A key of Piecewise", scheduled=False)
            check_number(value, "A value of Piecewise", -math.inf, scheduled=False)
        object.__setattr__(self, "values", dict(sorted(self.values.items())))
        super().__post_init__()

    @property
    def base(self) -> float:
        return next((value for value in self.values.values() if value), 0.0)

    def _at(self, i: int) -> float:
        return self.values[max(start for start in self.values if start <= i)]

    def _code(self, script: Script, what: str) -> str:
        i, ends = script.counter(self.by), map(script.value, list(self.values)[1:])
        *values, last = map(script.value, self.values.values())
        return "".join(f"{value} if {i} < {end} else " for value, end in zip(values, ends)) + last


@built_in
@dataclass(frozen=True)
class Cosine(Schedule):
    """low + (value - low)(1 + cos(pi i / length)) / 2, and low from `length` on.

    >>> lk.schedules.Cosine(1.0, 100)(50, 0)
    0.5
    """

    value: float
    length: float
    low: float = 0

    def _at(self, i: int) -> float:
        return ease(self.value, self.low, i / self.length)

    def _code(self, script: Script, what: str) -> str:
        value, low, length = map(script.value, (self.value, self.low, self.length))
        return f"{script.define(ease)}({value}, {low}, {script.counter(self.by)} / {length})"


@built_in
@dataclass(frozen=True)
class OneCycle(Schedule):
    """The rate of torch's `OneCycleLR`: up from peak / 25, then down to peak / 250,000.

    >>> lk.schedules.OneCycle(1.0, 100)(29, 0)
    1.0
    """

    peak: float
    length: float

    @property
    def base(self) -> float:
        return self.peak

    def _at(self, i: int) -> float:
        top, last = 0.3 * self.length - 1, self.length - 1
        if i < top:
            return ease(self.peak / 25, self.peak, i / top)
        return ease(self.peak, self.peak / 25 / 1e4, (i - top) / (last - top))

    def _code(self, script: Script, what: str) -> str:
        i, wave, peak = script.counter(self.by), script.define(ease), script.value(self.peak)
        top = 0.3 * self.length - 1
        rise, fall = f"{top:.15g}", f"{self.length - 1 - top:.15g}"
        return (
            f"{wave}({peak} / 25, {peak}, {i} / {rise}) if {i} < {rise} "
            f"else {wave}({peak}, {peak} / 250_000, ({i} - {rise}) / {fall})"
        )


@built_in
@dataclass(frozen=True)
class Warmup(Schedule):
    """A number or another schedule, times min(1, (i + 1) / length).

    >>> lk.schedules.Warmup(1.0, 4)(0, 0)
    0.25
    """

    value: Scheduled
    length: float

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        return value_at(self.value, iteration, epoch) * super().__call__(iteration, epoch)

    def _at(self, i: int) -> float:
        return min(1, (i + 1) / self.length)

    def _code(self, script: Script, what: str) -> str:
        i, length = script.counter(self.by), script.value(self.length)
        return f"{script.factor(self.value, what)} * min(1, ({i} + 1) / {length})"


@built_in
@dataclass(frozen=True)
class Scaled(Schedule):
    """A schedule stretched so that what was `old` becomes `new`: the work of `lab.set(lr=...)`."""

    value: Scheduled
    old: float
    new: Scheduled

    def __call__(self, iteration: int, epoch: int = 0) -> float:
        new = value_at(self.new, iteration, epoch)
        return value_at(self.value, iteration, epoch) / self.old * new

    @property
    def base(self) -> float:
        if not has_base(self.value) and not isinstance(self.value, Scaled):
            return base_of(self.new)  # `old` stands for the function's base
        return base_of(self.value) / self.old * base_of(self.new)

    def _code(self, script: Script, what: str) -> str:
        value, new = script.factor(self.value, what), script.factor(self.new, what)
        return f"{value} / {script.value(self.old)} * {new}"


def ease(start: float, end: float, progress: float) -> float:
    """Half a cosine wave from start to end."""
    return end + (start - end) * (1 + math.cos(math.pi * min(1, progress))) / 2
