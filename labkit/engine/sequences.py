"""The cross-entropy of padded sequences."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from labkit.data.batches import check_weights
from labkit.engine.values import divide, readable, widen


def sequence_loss(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Cross-entropy per position, times `weights`, reduced over the axes that the flags name.

    `logits` is [B, T, C], `targets` [B, T] or [B, T, C], and `weights` [B, T]. The "average"
    flags divide by the sum of the weights. The "sum" flags divide too: by the number of weights
    that are not zero. The two kinds cannot be mixed. A zero divisor gives 0.
    `softmax_loss_function(labels=..., logits=...)` gets both flattened over B and T.

    >>> lk.sequence_loss(torch.zeros(2, 3, 5), torch.zeros(2, 3).long(), torch.ones(2, 3))
    tensor(1.6094)
    """
    averages = (average_across_batch, average_across_timesteps)
    sums = (sum_over_batch, sum_over_timesteps)
    _check_flags(averages, sums)
    logits, targets, weights = map(torch.as_tensor, (logits, targets, weights))
    if logits.ndim != 3 or not weights.shape == targets.shape[:2] == logits.shape[:2]:
        raise _wrong_shapes(logits, targets, weights)
    if targets.ndim != 2 and targets.shape != logits.shape:
        raise _wrong_shapes(logits, targets, weights)
    if readable(weights):
        check_weights(weights.float(), "weights")

    counted = weights != 0  # padding may hold anything, even NaN or a label out of range
    logits = torch.where(counted[..., None], logits, 0)
    targets = torch.where(counted if targets.ndim == 2 else counted[..., None], targets, 0)
    losses = position_losses(logits, targets, softmax_loss_function)
    weighted = torch.where(counted, losses, 0) * weights.to(losses.dtype)

    axes = [axis for axis in (0, 1) if averages[axis] or sums[axis]]
    if not axes:
        return weighted
    divisor = weights if any(averages) else counted
    return divide(weighted.sum(axes), divisor.to(losses.dtype).sum(axes))


def position_losses(
    logits: Tensor, targets: Tensor, function: Callable[..., Tensor] | None
) -> Tensor:
    flat_logits, labels = widen(logits).flatten(0, 1), targets.flatten(0, 1)
    if function is not None:
        return function(labels=labels, logits=flat_logits).reshape(logits.shape[:2])
    if labels.ndim == 1 and labels.is_floating_point():
        raise ValueError(f"Targets of shape [B, T] must be integer labels, not {labels.dtype}.")
    labels = labels.long() if labels.ndim == 1 else labels.to(flat_logits.dtype)
    return functional.cross_entropy(flat_logits, labels, reduction="none").view(logits.shape[:2])


class SequenceLoss(nn.Module):
    """`sequence_loss` as a module, with both "sum" flags on by default.

    As a lab's loss it takes its weights from the data's `sample_weight` and `mask`.

    >>> lk.SequenceLoss()(torch.zeros(2, 3, 5), torch.zeros(2, 3).long(), torch.ones(2, 3))
    tensor(1.6094)
    """

    def __init__(
        self,
        average_across_timesteps: bool = False,
        average_across_batch: bool = False,
        sum_over_timesteps: bool = True,
        sum_over_batch: bool = True,
        softmax_loss_function: Callable[..., Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.averages = (average_across_timesteps, average_across_batch)
        self.sums = (sum_over_timesteps, sum_over_batch)
        self.softmax_loss_function = softmax_loss_function
        _check_flags(self.averages, self.sums)

    def forward(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is None:
            weights = logits.new_ones(logits.shape[:2])
        function = self.softmax_loss_function
        return sequence_loss(logits, targets, weights, *self.averages, *self.sums, function)


def _check_flags(averages: tuple[bool, bool], sums: tuple[bool, bool]) -> None:
    if any(averages) and any(sums):
        raise ValueError(
            "An 'average' flag and a 'sum' flag are both on, and they divide by different things. "
            "Turn off either average_across_timesteps and average_across_batch, or "
            "sum_over_timesteps and sum_over_batch."
        )


def _wrong_shapes(logits: Tensor, targets: Tensor, weights: Tensor) -> ValueError:
    return ValueError(
        "Expected logits [B, T, C], targets [B, T] or [B, T, C] and weights [B, T], but the shapes "
        f"are {tuple(logits.shape)}, {tuple(targets.shape)} and {tuple(weights.shape)}."
    )
