"""L1 and L2, which pass through the updater, and weight decay, which does not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from labkit.engine.formula import Part
from labkit.engine.patterns import Patterns
from labkit.engine.schedules import Scheduled, check_number


@dataclass(frozen=True, repr=False)
class Regularizer(Part):
    coefficient: Scheduled
    on: Patterns | None = None

    def __post_init__(self) -> None:
        check_number(self.coefficient, f"The coefficient of {type(self).__name__}")

    def _arguments(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if v is not None and v is not True}


class L1(Regularizer):
    """Pulls weights to exactly zero. `on` chooses them; by default, those with two or more axes.

    >>> print(lk.L1(1e-4, on="*.weight").formula)
    g = g + k sign(p)
    penalty = k sum(abs(p))
    """

    formula = "g = g + k sign(p)\npenalty = k sum(abs(p))"

    def _add_penalty(self, total: Tensor, parameters: list[Tensor], k: float) -> Tensor:
        return total.add(torch.stack(torch._foreach_norm(parameters, 1)).sum(), alpha=k)

    def _slope(self, parameter: Tensor) -> Tensor:
        return parameter.sgn()


class L2(Regularizer):
    """Keeps weights small. `on` chooses them; by default, those with two or more axes.

    It is what torch's `weight_decay` does in SGD and Adam.

    >>> print(lk.L2(1e-4).formula)
    g = g + k p
    penalty = k sum(p^2) / 2
    """

    formula = "g = g + k p\npenalty = k sum(p^2) / 2"

    def _add_penalty(self, total: Tensor, parameters: list[Tensor], k: float) -> Tensor:
        norms = torch.stack(torch._foreach_norm(parameters, 2))
        return total.add(norms.dot(norms), alpha=k / 2)

    def _slope(self, parameter: Tensor) -> Tensor:
        return parameter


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
