"""L1 and L2, which pass through the updater, and weight decay, which does not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from labkit.engine.formula import Part
from labkit.engine.patterns import Patterns, choose
from labkit.engine.schedules import Scheduled, check_number, value_at
from labkit.engine.step import Step
from labkit.engine.updating.flat import Flat
from labkit.engine.updating.layout import MOST_CACHED, Layout
from labkit.engine.values import no_grad, widen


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


class Regularization:
    """A lab's regularizers, each with the parameters that it was pointed at."""

    def __init__(
        self, parts: Sequence[Regularizer], layout: Layout, aliases: Mapping[str, str]
    ) -> None:
        self.layout = layout
        self.penalties: list[tuple[Any, set[str]]] = []
        self.decays: list[tuple[Any, set[str]]] = []
        for part in parts:
            if part.on is None:
                names = {n for n, member in layout.members.items() if member.parameter.ndim > 1}
            else:
                names = choose(part.on, aliases, f"{type(part).__name__}(on=...)")
            (self.decays if isinstance(part, WeightDecay) else self.penalties).append((part, names))
        self._chosen: dict[tuple[Any, ...], list[Any]] = {}

    def penalty(self, step: Step) -> Tensor:
        """The reported penalty. It has no graph: `regularize` adds its gradient by formula."""
        total = step._engine.zero
        if self.penalties:
            trained, _ = step._engine.trained(step)
            for part, names in self.penalties:
                chosen = [step.parameters[name] for name in trained if name in names]
                k = value_at(part.coefficient, step.iteration, step.epoch)
                if chosen and k:
                    with no_grad():
                        total = part._add_penalty(total, list(map(widen, chosen)), k)
        return total

    def regularize(self, gradients: Flat, step: Step) -> Flat:
        if not self.penalties:
            return gradients
        gradients = gradients.copy_to("regularized")
        with no_grad():
            for part, names in self.penalties:
                k = value_at(part.coefficient, step.iteration, step.epoch)
                for _, views, parameters in self._by_block(gradients, names):
                    torch._foreach_add_(views, [part._slope(p) for p in parameters], alpha=k)
        return gradients

    def decay(self, updates: Flat, step: Step) -> Flat:
        if not self.decays:
            return updates
        updates = updates.copy_to("decayed")
        with no_grad():
            for part, names in self.decays:
                k = value_at(part.coefficient, step.iteration, step.epoch)
                for block, views, parameters in self._by_block(updates, names):
                    options = step._engine.options(block.updater, step) if part.apply_lr else {}
                    torch._foreach_add_(views, parameters, alpha=k * options.get("lr", 1))
        return updates

    def _by_block(self, flat: Flat, names: set[str]) -> list[Any]:
        """For each block, the views and the parameters that are both chosen and in this step."""
        key = (id(flat.buffers), flat.names, id(names))
        if key not in self._chosen:
            if len(self._chosen) > MOST_CACHED:
                self._chosen.clear()
            self._chosen[key] = [
                (block, [flat[m.name] for m in members], [m.parameter for m in members])
                for block in self.layout.blocks
                if (members := [m for m in block.members if m.name in names and m.name in flat])
            ]
        return self._chosen[key]
