"""What the stages ask of a lab's parts, and where the arithmetic behind each answer is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from labkit.data.batches import Batch
from labkit.engine.step import Step

ByName = dict[str, Tensor]


class Head(Protocol):
    """One output with its loss, or one term."""

    name: str

    def losses(self, step: Step) -> Tensor:
        """The unreduced losses: see `losses.py`."""

    def weigh(self, step: Step) -> tuple[Tensor, Tensor]:
        """The weight of each element of the losses, and their reduction: see `weighting.py`."""


class Parts(Protocol):
    """`runtime/parts.py` builds this from the settings, with checks and flat buffers."""

    zero: Tensor  # the penalty of a lab that has none
    differentiable: list[Tensor]  # all that the loss is known to give a gradient to

    def next_batch(self) -> Batch:
        """The batch at the lab's place in its data."""

    def by_output(self, value: object, like: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Targets, or weights or masks `like` those targets, as a dict by output name."""

    def match_targets(self, step: Step) -> None:
        """Now that the outputs have names, hand what was given once to each of them."""

    def heads(self, step: Step) -> Sequence[Head]:
        """The outputs that have a loss, and the terms."""

    def penalty(self, step: Step) -> Tensor:
        """The L1 and L2 penalties, with no graph: see `regularizers.py`."""

    def measure(self, step: Step) -> dict[str, float | Tensor]:
        """Each metric on this batch: see `metrics.py`."""

    def trained(self, step: Step) -> ByName:
        """The parameters that train in this step."""

    def gather(self, field: str, tensors: Mapping[str, Tensor]) -> ByName:
        """The same values, laid end to end so that one call can work on them all."""

    def clip(self, gradients: ByName) -> ByName:
        """The gradients within their limit: see `clipping.py`."""

    def regularize(self, step: Step, gradients: ByName) -> ByName:
        """The gradients plus that of each penalty: see `regularizers.py`."""

    def update(self, step: Step, gradients: ByName) -> ByName:
        """What each updater's rule makes of the gradients: see `updaters.py`."""

    def decay(self, step: Step, updates: ByName) -> ByName:
        """The updates plus weight decay: see `regularizers.py`."""

    def side_by_side(self, updates: ByName) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters that have an update, and their updates."""

    def average(self) -> ByName:
        """The running averages, after one more step: see `averaging.py`."""
