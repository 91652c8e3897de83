"""The stages from `clip` to `average` for a whole group, on buffers of the shape [runs, weights].

Where a lab has one number, such as a rate, a group has a column of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.engine.clipping import SCOPES, Normalize
from labkit.engine.regularizers import L2
from labkit.engine.schedules import value_at
from labkit.engine.step import Step
from labkit.engine.updater import State, Updater
from labkit.engine.updaters import SGD, Adadelta, Adagrad, Adam, RMSprop
from labkit.runtime.blocks import Block
from labkit.runtime.parts import Engine, is_scheduled

# Their rules treat each weight alone, and give an update in proportion to the rate. So one call
# with a rate of 1 serves all the runs whose other options agree.
ELEMENTWISE = (SGD, Adam, Adagrad, Adadelta, RMSprop)


class PerRun:
    """A number or a schedule for each run, read at a step."""

    def __init__(self, values: Sequence[Any], like: Tensor) -> None:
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


def shared_options(updater: Updater, options: dict[str, Any]) -> Hashable:
    """Equal for the runs that one call of the rule can serve."""
    if type(updater) not in ELEMENTWISE:
        return object()
    others = [value for name, value in options.items() if name != "lr"]
    return updater.rule, updater._options["maximize"], *others


class StackedBlock:
    """The same block of every run: the updaters may differ, the parameters in it do not."""

    def __init__(self, engines: Sequence[Engine], number: int, like: Tensor) -> None:
        self.blocks: list[Block] = [engine.layout.blocks[number] for engine in engines]
        self.engines, self.updaters = engines, [block.updater for block in self.blocks]
        self.span = slice(self.blocks[0].range.start, self.blocks[0].range.stop)
        names = dict.fromkeys(name for updater in self.updaters for name in updater.state)
        # As wide as the parameters, so that they can be cut up in the same way.
        self.state = {name: torch.zeros_like(like) for name in names}
        self.scheduled = any(is_scheduled(v) for u in self.updaters for v in u._options.values())
        self.calls: list[tuple[int, int, dict[str, Any]]] = []  # first run, last + 1, options
        self._like = like
        self._views: dict[tuple[int, int], tuple[Tensor, State]] = {}

    def plan(self, clock: Step) -> None:
        if self.calls and not self.scheduled:
            return
        options = [e.options(updater, clock) for e, updater in zip(self.engines, self.updaters)]
        keys = list(map(shared_options, self.updaters, options))
        rates, stock = [o.get("lr", 1) for o in options], [type(k) is tuple for k in keys]
        self.rates = _column(rates, self._like)
        self.factors = _column([rate if s else 1 for rate, s in zip(rates, stock)], self._like)
        self.calls = []
        for _, stretch in itertools.groupby(range(len(keys)), keys.__getitem__):
            start, *others = stretch
            own = options[start] | {"lr": 1.0} if stock[start] else options[start]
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
    def __init__(self, engines: Sequence[Engine], parameters: Tensor) -> None:
        self.parameters, self.members = parameters, engines[0].layout.members
        self.gradients, self.updates = torch.zeros_like(parameters), torch.zeros_like(parameters)
        count = len(engines[0].layout.blocks)
        self.blocks = [StackedBlock(engines, number, parameters) for number in range(count)]
        self.penalties = self._gather([engine.regularization.penalties for engine in engines])
        self.decays = self._gather([engine.regularization.decays for engine in engines])
        self.average_rules = [engine.settings.average for engine in engines]
        self.averages = parameters.clone() if any(self.average_rules) else None

        clips = [engine.settings.clip for engine in engines]
        limits = [getattr(clip, "value", None) or math.inf for clip in clips]
        self.limits = _column(limits, parameters) if min(limits) < math.inf else None
        self.rescalings = [found for per in SCOPES if (found := self._rescaling(clips, per))]

    def penalty(self, parameters: Tensor, iteration: int, epoch: int) -> Tensor | None:
        """For each run, the sum of k |p| for L1 and of k p^2 / 2 for L2."""
        total = None
        for part, chosen, coefficients in self.penalties:
            size = (parameters * part._slope(parameters)) @ chosen / (2 if type(part) is L2 else 1)
            size = size * coefficients.column(iteration, epoch)[:, 0]
            total = size if total is None else total + size
        return total

    def run(self, clock: Step) -> None:
        """Move the parameters by `self.gradients`."""
        moment, parameters = (clock.iteration, clock.epoch), self.parameters
        self._clip()
        for part, chosen, coefficients in self.penalties:
            self.gradients.addcmul_(part._slope(parameters) * chosen, coefficients.column(*moment))
        for block in self.blocks:
            block.plan(clock)
            block.update(self.gradients, self.updates, clock.iteration + 1)
            for part, chosen, coefficients in self.decays:
                k = coefficients.column(*moment) * (block.rates if part.apply_lr else 1)
                self.updates[:, block.span].addcmul_((parameters * chosen)[:, block.span], k)
        parameters.sub_(self.updates)
        if self.averages is not None:
            kept = [rule._kept(clock.iteration + 1) if rule else 0 for rule in self.average_rules]
            self.averages.lerp_(parameters, _column([1 - share for share in kept], parameters))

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

    def _rescaling(self, clips: Sequence[Any], per: str) -> Any:
        """The parts that are measured together, the norm to give them, and above which norm."""
        lengths, thresholds = [], []
        for clip in clips:
            acts = clip is not None and clip.per == per and getattr(clip, "value", None) is None
            lengths.append(getattr(clip, "norm", 1.0) if acts else math.inf)
            thresholds.append(0 if acts and isinstance(clip, Normalize) else lengths[-1])
        if min(thresholds) == math.inf:
            return None
        groups: dict[str, list[Tensor]] = {}
        for name, member in self.members.items():
            key = name.rpartition(".")[0] if per == "layer" else name
            groups.setdefault(key, []).append(self.gradients[:, member.start : member.stop])
        parts = [[self.gradients]] if per == "model" else list(groups.values())
        return parts, _column(lengths, self.parameters), _column(thresholds, self.parameters)

    def _gather(self, listed: Sequence[Any]) -> list[tuple[Any, Tensor, PerRun]]:
        """Regularizers that differ only in their coefficient, which is 0 for a run without."""
        kinds: dict[tuple[Any, ...], tuple[Any, set[str], list[Any]]] = {}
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
