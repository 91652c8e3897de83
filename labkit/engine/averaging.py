"""A running average of the parameters, for evaluation and prediction."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.engine.formula import Part, Script, built_in
from labkit.engine.patterns import check_number


@built_in
@dataclass(frozen=True, repr=False)
class Average(Part):
    """Keep a running average of the parameters. `evaluate` and `predict` use it; training never.

    It starts at the initial parameters, and forgets them quickly. With a decay of 1 it is the
    plain mean over all steps.

    >>> print(lk.Average(0.99).formula)
    d = min(0.99, (1 + k) / (10 + k)) after update k
    average = d average + (1 - d) p
    """

    decay: float = 0.9999

    def __post_init__(self) -> None:
        check_number(self.decay, "The decay of Average", high=1, scheduled=False)

    @property
    def formula(self) -> str:
        d = "k / (k + 1)" if self.decay == 1 else f"min({self.decay:.15g}, (1 + k) / (10 + k))"
        return f"d = {d} after update k\naverage = d average + (1 - d) p"

    def _decay_after(self, k: int) -> float:
        """The `d` of the formula."""
        return k / (k + 1) if self.decay == 1 else min(self.decay, (1 + k) / (10 + k))

    def _code(self, script: Script) -> str:
        i = script.counter("iteration")  # which is k - 1
        if self.decay == 1:
            return f"({i} + 1) / ({i} + 2)"
        return f"min({script.value(self.decay)}, ({i} + 2) / ({i} + 11))"
