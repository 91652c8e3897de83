"""A lab's regularizers, bound to the parameters that they were pointed at."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from labkit.engine.patterns import choose
from labkit.engine.regularizers import Penalty, Regularizer, WeightDecay, penalty_sign
from labkit.engine.schedules import value_at
from labkit.engine.step import Step
from labkit.engine.updater import Options, Updater
from labkit.engine.values import no_grad, widen
from labkit.runtime.blocks import Block
from labkit.runtime.flat import Flat
from labkit.runtime.kernels import add_penalty
from labkit.runtime.layout import MAX_CACHED, Layout

Chosen = tuple[Block, list[Tensor], list[Tensor]]  # views in a flat buffer, and their parameters


class Regularization:
    """A lab's regularizers, each with the parameters that it was pointed at."""

    def __init__(
        self, parts: Sequence[Regularizer], layout: Layout, aliases: Mapping[str, str], zero: Tensor
    ) -> None:
        self.layout, self.zero = layout, zero
        self.penalties: list[tuple[Penalty, set[str]]] = []
        self.decays: list[tuple[WeightDecay, set[str]]] = []
        for part in parts:
            if part.on is None:
                names = {n for n, member in layout.members.items() if member.parameter.ndim > 1}
            else:
                names = choose(part.on, aliases, f"{type(part).__name__}(on=...)")
            if isinstance(part, WeightDecay):
                self.decays.append((part, names))
            elif isinstance(part, Penalty):
                self.penalties.append((part, names))
        self._chosen: dict[tuple[int, tuple[str, ...], int], list[Chosen]] = {}

    def penalty(self, step: Step, trained: Iterable[str]) -> Tensor:
        """The reported penalty. It has no graph: `regularize` adds its gradient by formula."""
        total = self.zero
        for part, names in self.penalties:
            chosen = [step.parameters[name] for name in trained if name in names]
            k = value_at(part.coefficient, step.iteration, step.epoch)
            if chosen and k:
                with no_grad():
                    total = add_penalty(total, part, list(map(widen, chosen)), k)
        return total

    def regularize(self, gradients: Flat, step: Step, in_place: bool) -> Flat:
        if not self.penalties:
            return gradients
        gradients = gradients if in_place else gradients.copy_to("regularized")
        with no_grad():
            for part, names in self.penalties:
                k = value_at(part.coefficient, step.iteration, step.epoch)
                for block, views, parameters in self._by_block(gradients, names):
                    slopes = [part._slope(p) for p in parameters]
                    torch._foreach_add_(views, slopes, alpha=k * penalty_sign(block.updater))
        return gradients

    def decay(
        self,
        updates: Flat,
        step: Step,
        options_of: Callable[[Updater, Step], Options],
        in_place: bool,
    ) -> Flat:
        if not self.decays:
            return updates
        updates = updates if in_place else updates.copy_to("decayed")
        with no_grad():
            for part, names in self.decays:
                k = value_at(part.coefficient, step.iteration, step.epoch)
                for block, views, parameters in self._by_block(updates, names):
                    lr = options_of(block.updater, step).get("lr", 1)
                    torch._foreach_add_(views, parameters, alpha=part._fraction(k, lr))
        return updates

    def forget_views(self) -> None:
        self._chosen = {}

    def _by_block(self, flat: Flat, names: set[str]) -> list[Chosen]:
        """For each block, the views and the parameters that are both chosen and in this step."""
        key = (id(flat.buffers), flat.names, id(names))
        if key not in self._chosen:
            if len(self._chosen) > MAX_CACHED:
                self._chosen.clear()
            self._chosen[key] = [
                (block, [flat[m.name] for m in members], [m.parameter for m in members])
                for block in self.layout.blocks
                if (members := [m for m in block.members if m.name in names and m.name in flat])
            ]
        return self._chosen[key]
