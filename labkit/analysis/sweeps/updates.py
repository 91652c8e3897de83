"""The stages from `clip` to `average` for a whole group, on buffers of the shape [runs, weights].

Where a lab has one number, such as a rate, a group has a column of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from labkit.engine.clipping import SCOPES, Limits, group_by
from labkit.engine.regularizers import Regularizer, penalty_sign
from labkit.engine.schedules import Scheduled, value_at
from labkit.engine.step import Step
from labkit.engine.updater import Elementwise, Options, State, Updater
from labkit.runtime.blocks import Block
from labkit.runtime.parts import Parts, is_scheduled

Kind = TypeVar("Kind", bound=Regularizer)
Rescaling = tuple[list[list[Tensor]], Tensor, Tensor]


class PerRun:
    """A number or a schedule for each run, read at a step."""

    def __init__(self, values: Sequence[Scheduled], like: Tensor) -> None:
        self.values, self.like = values, like
        self.scheduled = any(map(callable, values))
        self._moment: tuple[int, int] | None = None

    def numbers(self, iteration: int, epoch: int) -> np.ndarray:
        if self._moment is None or self.scheduled and self._moment != (iteration, epoch):
            numbers = [value_at(value, iteration, epoch) for value in self.values]
            self._numbers, self._column = np.array(numbers, float), _column(numbers, self.like)
            self._moment = iteration, epoch
        return self._numbers

    def column(self, iteration: int, epoch: int) -> Tensor:
        self.numbers(iteration, epoch)
        return self._column


def shared_options(updater: Updater, options: Options) -> Hashable:
    """Equal for the runs that one call of the rule can serve."""
    if not isinstance(updater, Elementwise):
        return object()
    others = [value for name, value in options.items() if name != "lr"]
    return updater.rule, updater.state, updater._maximizes, *others


class StackedBlock:
    """The same block of every run: the updaters may differ, the parameters in it do not."""

    def __init__(self, all_parts: Sequence[Parts], number: int, like: Tensor) -> None:
        self.blocks: list[Block] = [parts.layout.blocks[number] for parts in all_parts]
        self.all_parts, self.updaters = all_parts, [block.updater for block in self.blocks]
        self.span = slice(self.blocks[0].range.start, self.blocks[0].range.stop)
        names = dict.fromkeys(name for updater in self.updaters for name in updater.state)
        # As wide as the parameters, so that they can be cut up in the same way.
        self.state = {name: torch.zeros_like(like) for name in names}
        self.scheduled = any(is_scheduled(v) for u in self.updaters for v in u._options.values())
        self.calls: list[tuple[int, int, Options]] = []  # first run, last + 1, options
        self._like = like
        self._views: dict[tuple[int, int], tuple[Tensor, State]] = {}

    def plan(self, clock: Step) -> None:
        if self.calls and not self.scheduled:
            return
        options = [e.options(updater, clock) for e, updater in zip(self.all_parts, self.updaters)]
        keys = list(map(shared_options, self.updaters, options))
        rates, shared = [o.get("lr", 1) for o in options], [type(k) is tuple for k in keys]
        self.rates = _column(rates, self._like)
        # A shared call runs at the rate 1, and each run's update is then scaled by its own.
        self.factors = _column([rate if s else 1 for rate, s in zip(rates, shared)], self._like)
        self.calls = []
        for _, stretch in itertools.groupby(range(len(keys)), keys.__getitem__):
            start, *others = stretch
            own = options[start] | {"lr": 1.0} if shared[start] else options[start]
            self.calls.append((start, start + 1 + len(others), own))

    def update(self, gradients: Tensor, updates: Tensor, t: int) -> None:
        for start, stop, options in self.calls:
            updater = self.updaters[start]
            if (start, stop) not in self._views:
                buffers = {"out": updates, **{name: self.state[name] for name in updater.state}}
                state = State(**{n: self._part(b, start, stop) for n, b in buffers.items()})
                self._views[start, stop] = self._part(gradients, start, stop), state
            self.blocks[start].follow_rule(*self._views[start, stop], t, options)
        updates[:, self.span].mul_(self.factors)

    def _part(self, buffer: Tensor, start: int, stop: int) -> Tensor:
        part = buffer[start:stop, self.span]
        return part.view(-1) if part.is_contiguous() else part


class StackedUpdates:
    def __init__(self, all_parts: Sequence[Parts], parameters: Tensor) -> None:
        self.parameters, self.members = parameters, all_parts[0].layout.members
        self.gradients, self.updates = torch.zeros_like(parameters), torch.zeros_like(parameters)
        count = len(all_parts[0].layout.blocks)
        self.blocks = [StackedBlock(all_parts, number, parameters) for number in range(count)]
        self.penalties = self._gather([parts.regularization.penalties for parts in all_parts])
        self.decays = self._gather([parts.regularization.decays for parts in all_parts])
        self.average_rules = [parts.settings.average for parts in all_parts]
        self.averages = parameters.clone() if any(self.average_rules) else None

        signs = torch.ones_like(parameters)  # of the penalties' gradients
        for block in self.blocks:
            signs[:, block.span] = _column(list(map(penalty_sign, block.updaters)), parameters)
        self.signs = signs if (signs < 0).any() else None

        limits = [e.settings.clip._limits() if e.settings.clip else Limits() for e in all_parts]
        values = [limit.value for limit in limits]
        self.limits = _column(values, parameters) if min(values) < math.inf else None
        self.rescalings = [found for per in SCOPES if (found := self._rescaling(limits, per))]

    def penalty(self, parameters: Tensor, iteration: int, epoch: int) -> Tensor | None:
        """The reported penalty of each run."""
        total = None
        for part, chosen, coefficients in self.penalties:
            size = part._size(parameters) @ chosen
            size = size * coefficients.column(iteration, epoch)[:, 0]
            total = size if total is None else total + size
        return total

    def run(self, clock: Step) -> None:
        """Move the parameters by `self.gradients`."""
        moment, parameters = (clock.iteration, clock.epoch), self.parameters
        self._clip()
        for part, chosen, coefficients in self.penalties:
            signed = chosen if self.signs is None else chosen * self.signs
            self.gradients.addcmul_(part._slope(parameters) * signed, coefficients.column(*moment))
        for block in self.blocks:
            block.plan(clock)
            block.update(self.gradients, self.updates, clock.iteration + 1)
            for decay, chosen, coefficients in self.decays:
                k = decay._fraction(coefficients.column(*moment), block.rates)
                self.updates[:, block.span].addcmul_((parameters * chosen)[:, block.span], k)
        parameters.sub_(self.updates)
        if self.averages is not None:
            count = clock.iteration + 1
            shares = [1 - rule._decay_after(count) if rule else 1 for rule in self.average_rules]
            self.averages.lerp_(parameters, _column(shares, parameters))

    def _clip(self) -> None:
        if self.limits is not None:
            self.gradients.clamp_(-self.limits, self.limits)
        for groups, lengths, thresholds in self.rescalings:
            for parts in groups:
                norms = torch.stack([part.norm(dim=1) for part in parts], 1)
                norm = norms.norm(dim=1, keepdim=True)
                factor = torch.where(norm > thresholds, lengths / norm, 1)
                # Squares that leave the range of floats need the care that a lab takes. The NaN
                # sends such a run to train alone.
                too_small = (norm < 1e-15) & (thresholds == 0)
                if too_small.any():
                    too_small &= torch.cat(parts, 1).any(1, keepdim=True)
                factor[too_small | norm.isinf() & thresholds.isfinite()] = math.nan
                for part in parts:
                    part.mul_(factor)

    def _rescaling(self, limits: Sequence[Limits], per: str) -> Rescaling | None:
        """The parts that are measured together, the norm to give them, and above which norm."""
        limits = [limit if limit.per == per else Limits() for limit in limits]
        lengths, thresholds = [limit.norm for limit in limits], [limit.above for limit in limits]
        if min(thresholds) == math.inf:
            return None
        named = ((name, self.gradients[:, m.start : m.stop]) for name, m in self.members.items())
        parts = [[self.gradients]] if per == "model" else group_by(per, named)
        return parts, _column(lengths, self.parameters), _column(thresholds, self.parameters)

    def _gather(
        self, listed: Sequence[Sequence[tuple[Kind, set[str]]]]
    ) -> list[tuple[Kind, Tensor, PerRun]]:
        """Regularizers that differ only in their coefficient, which is 0 for a run without."""
        kinds: dict[object, tuple[Kind, set[str], list[Scheduled]]] = {}
        for run, parts in enumerate(listed):
            for place, (part, names) in enumerate(parts):
                key = (place, type(part), frozenset(names), getattr(part, "apply_lr", None))
                kinds.setdefault(key, (part, names, [0] * len(listed)))[2][run] = part.coefficient
        gathered = []
        for part, names, coefficients in kinds.values():
            chosen = torch.zeros_like(self.parameters[0])  # 1 for each weight that it acts on
            for name in names & set(self.members):
                chosen[self.members[name].start : self.members[name].stop] = 1
            gathered.append((part, chosen, PerRun(coefficients, self.parameters)))
        return gathered


def _column(numbers: Sequence[float], like: Tensor) -> Tensor:
    """[runs, 1], to multiply each run's row."""
    return torch.tensor(numbers, dtype=like.dtype, device=like.device).unsqueeze(1)
