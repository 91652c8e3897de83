"""A check that vmap computes what plain torch does, whichever operations the model uses.

Some of torch's batching rules are wrong, and only for certain values or for runs after the first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import itemgetter

import torch
from torch import Tensor

from labkit.analysis.sweeps.feeds import Feeds
from labkit.analysis.sweeps.stack import Batches, Measured, Stack, Tensors, Unsuited
from labkit.data.trees import map_tree

TOLERANCE = 1e-3  # as a share of a tensor's largest value
NOISE = 1e-5  # as a share of the largest gradient; a gradient that should be zero is all noise
NUDGE = 1e-3


class Audit:
    """Compares passes with and without vmap, on copies, and raises `Unsuited` if they differ."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self._generator = torch.Generator().manual_seed(0)

    def every_row(self, feeds: Feeds, between_batches: Callable[[], None]) -> None:
        """Check an epoch of new `feeds`, and their validation, for a run on each set of data."""
        runs = list({data: run for run, data in enumerate(feeds.data_of)}.values())
        tensors = self.stack.trained | self.stack.frozen | self.stack.buffers
        for name, tensor in self.stack.trained.items():
            if not tensor.any():  # a layer of zeros would hide the gradients of those before it
                tensors[name] = NUDGE * self._random_like(tensor)
        ended = False
        while not ended:
            between_batches()
            self._check(tensors, feeds.batches(), runs, (0, 0), training=True)
            ended = feeds.advance()
        for batches in feeds.validation_batches():
            between_batches()
            self._check(tensors, batches, runs, (0, 0), training=False)

    def one_step(self, batches: Batches, run: int, moment: tuple[int, int]) -> None:
        """Check a run's next step, with its parameters as they now are."""
        tensors = self.stack.trained | self.stack.frozen | self.stack.buffers
        self._check(tensors, batches, [run], moment, training=True)

    def _check(
        self,
        tensors: Tensors,
        batches: Batches,
        runs: Sequence[int],
        moment: tuple[int, int],
        training: bool,
    ) -> None:
        rows = [0, *runs]  # so that no run that is checked comes first
        tensors = {name: tensor.detach()[rows] for name, tensor in tensors.items()}
        if batches.stacked:
            batches = Batches(map_tree(itemgetter(rows), batches.batch), True)
        with nullcontext() if training else self.stack.evaluating():
            if self._agree(tensors, batches, moment, training):
                return
            # Rounding may put a value on the other side of a kink, such as ReLU's. That is gone
            # after a nudge to the weights, and a wrong rule is not.
            for name in self.stack.trained:
                tensors[name] *= 1 + NUDGE * self._random_like(tensors[name])
            if not self._agree(tensors, batches, moment, training):
                raise Unsuited("One of its batches came out differently under vmap than alone.")

    def _agree(
        self, tensors: Tensors, batches: Batches, moment: tuple[int, int], training: bool
    ) -> bool:
        own = self._copy(tensors, slice(None))
        values, gradients = self._results(own, self.stack.measure(own, batches, *moment, training))
        for row in range(1, len(values[0])):
            own, batch = self._copy(tensors, row), batches.batch
            if batches.stacked:
                batch = map_tree(itemgetter(row), batch)
            alone = self._results(own, self.stack.measure_one(own, batch, *moment, training))
            sizes = [_largest(gradient) for gradient in alone[1]]
            if _differ(values, alone[0], row, 1e-6):
                return False
            if _differ(gradients, alone[1], row, NOISE * max(sizes, default=0)):
                return False
        return True

    def _copy(self, tensors: Tensors, rows: int | slice) -> Tensors:
        trained = self.stack.trained
        return {n: t[rows].clone().requires_grad_(n in trained) for n, t in tensors.items()}

    def _results(self, own: Tensors, measured: Measured) -> tuple[list[Tensor], list[Tensor]]:
        """What a pass measured and what it left in the model's tensors; and its gradients."""
        counts = [number for pair in measured.counts.values() for number in pair]
        found = [*measured.losses.values(), *measured.divisors.values(), *counts]
        runs = found[0].shape  # (runs,) under vmap, and else ()
        values = [torch.as_tensor(number).detach().cpu().expand(runs) for number in found]
        values += [tensor.detach() for tensor in own.values()]
        if not torch.is_grad_enabled():
            return values, []
        loss = torch.stack([part.sum() for part in measured.losses.values()]).sum()
        trained = [own[name] for name in self.stack.trained]
        return values, list(torch.autograd.grad(loss, trained, materialize_grads=True))

    def _random_like(self, tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=self._generator).to(tensor)


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _differ(stacked: Sequence[Tensor], alone: Sequence[Tensor], row: int, slack: float) -> bool:
    """A NaN counts as no difference: a run that meets one is trained alone anyway."""
    for rows, expected in zip(stacked, alone, strict=True):
        expected = expected * 1.0  # flags and counts too
        if _largest(rows[row] * 1.0 - expected) > TOLERANCE * _largest(expected) + slack:
            return True
    return False
