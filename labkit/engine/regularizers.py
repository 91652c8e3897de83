"""L1 and L2, which pass through the updater, and weight decay, which does not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from labkit.engine.formula import Part, built_in
from labkit.engine.patterns import Patterns, check_number
from labkit.engine.schedules import Scheduled
from labkit.engine.updater import Updater

Number = TypeVar("Number", float, Tensor)  # a sweep has a column of them, one for each run


@dataclass(frozen=True, repr=False)
class Regularizer(Part):
    """A coefficient k, and the parameters that it acts on."""

    coefficient: Scheduled
    on: Patterns | None = None

    def __post_init__(self) -> None:
        check_number(self.coefficient, f"The coefficient of {type(self).__name__}")

    def _arguments(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if v is not None and v is not True}


class Penalty(Regularizer):
    """A regularizer that adds k `_size(p)` to the loss, and so k `_slope(p)` to the gradient."""

    _slope_code = ""  # `_slope` of `p`, for `lab.export`

    def _size(self, p: Tensor) -> Tensor:
        raise NotImplementedError

    def _slope(self, p: Tensor) -> Tensor:
        raise NotImplementedError


def penalty_sign(updater: Updater) -> int:
    """-1 if the updater will negate the gradient: a penalty must still shrink the weights."""
    return -1 if updater._maximizes else 1


@built_in
class L1(Penalty):
    """Pulls weights to exactly zero. `on` chooses them; by default, those with two or more axes.

    >>> print(lk.L1(1e-4, on="*.weight").formula)
    g = g + k sign(p)
    penalty = k sum(abs(p))
    """

    formula = "g = g + k sign(p)\npenalty = k sum(abs(p))"
    _slope_code = "p.sgn()"

    def _size(self, p: Tensor) -> Tensor:
        return p.abs()

    def _slope(self, p: Tensor) -> Tensor:
        return p.sgn()


@built_in
class L2(Penalty):
    """Keeps weights small. `on` chooses them; by default, those with two or more axes.

    It is what torch's `weight_decay` does in SGD and Adam. As there, it still shrinks the weights
    under `maximize=True`: the stage then subtracts k p, since the updater negates what it gets.

    >>> print(lk.L2(1e-4).formula)
    g = g + k p
    penalty = k sum(p^2) / 2
    """

    formula = "g = g + k p\npenalty = k sum(p^2) / 2"
    _slope_code = "p"

    def _size(self, p: Tensor) -> Tensor:
        return p.abs().square() / 2

    def _slope(self, p: Tensor) -> Tensor:
        return p


@built_in
@dataclass(frozen=True, repr=False)
class WeightDecay(Regularizer):
    """Shrinks weights after the updater has run, as AdamW does. It reports no penalty.

    `on` chooses them; by default, those with two or more axes. With `apply_lr=False`, or an
    updater that has no rate, the rate is left out.

    >>> lk.WeightDecay(1e-2).formula
    'u = u + k lr p'
    """

    apply_lr: bool = True

    @property
    def formula(self) -> str:
        return "u = u + k lr p" if self.apply_lr else "u = u + k p"

    def _fraction(self, k: Number, lr: Number) -> Number:
        """How much of each parameter is added to its update."""
        return k * lr if self.apply_lr else k

    def _code(self, k: str, lr: str | None) -> str:
        return f"{k} * {lr}" if self.apply_lr and lr else k
