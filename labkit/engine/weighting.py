"""From unreduced losses to one number: class weights, and the four reductions."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from labkit.engine.losses import Loss, is_binary
from labkit.engine.step import Pair, Share
from labkit.engine.values import align, divide

REDUCTIONS = ("weighted_mean", "mean", "nonzero_mean", "sum")


def effective_weights(
    losses: Tensor, by_sample: Tensor | None, by_class: Tensor | None, mask: Tensor | None
) -> Tensor | None:
    """Sample weight x class weight x mask, for each element of the losses. None stands for 1."""
    weights = by_sample
    if by_class is not None:
        weights = by_class if weights is None else weights * by_class
    if mask is not None:
        weights = mask.to(losses.dtype) if weights is None else torch.where(mask, weights, 0)
    return weights


def divisor_of(
    losses: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    reduction: str,
    own: Tensor | float | None = None,
) -> Tensor | float:
    """What the sum of the weighted losses is divided by, under each reduction.

    `own` is what a torch module adds to the divisor for each element, in place of 1.
    """
    if reduction in ("mean", "sum"):
        counted = mask
    else:
        counted = weights if weights is None or reduction == "weighted_mean" else weights != 0
    if counted is not None:
        counted = counted.to(losses.dtype)
    if isinstance(own, Tensor):
        counted, own = own if counted is None else own * counted, None
    if counted is None:
        return losses.numel() * (own or 1)
    return counted.sum() * (losses.numel() // max(1, counted.numel()) * (own or 1))


def reduce(losses: Tensor, share: Share, divisor: Tensor | float) -> Tensor:
    """The sum of the weighted losses over the divisor, or 0 if that is 0."""
    if share.weights is not None:
        if share.mask is not None:
            losses = torch.where(share.mask, losses, 0)  # 0 x NaN would be NaN
        losses = losses * share.weights
    return divide(losses.sum(), divisor)


def class_weights_of(loss: Loss, pair: Pair, table: Tensor) -> Tensor:
    """Look up each target's weight in a table by class. A soft target weighs sum(y_c w_c)."""
    output, target, _ = pair
    if is_binary(loss, output):
        positive = (target > 0) if loss.kind == "signs" else target
        return torch.lerp(table[0], table[1], positive.to(table.dtype).nan_to_num(0).clamp(0, 1))
    if target.shape == output.shape:
        return (target.movedim(loss.class_axis, -1) * table).sum(-1)
    return table[target.long().clamp(0, len(table) - 1)]


def balanced(loss: Loss, pairs: Iterable[Pair]) -> dict[int, float]:
    """Weights that give each class the same total: rows / (classes x rows of this class)."""
    counts = torch.zeros((), dtype=torch.float64)
    for output, target, mask in pairs:
        axis, binary = loss.class_axis, is_binary(loss, output)
        if not binary and target.shape == output.shape:
            target = target.movedim(axis, -1)
        if mask is not None:
            target = target[align(mask, target, "mask", "balanced").expand_as(target)]
        target = target.cpu()  # not every device has float64
        if binary:
            positive = (target > 0 if loss.kind == "signs" else target).double().sum()
            counts = counts + torch.stack([target.numel() - positive, positive])
        elif target.is_floating_point():
            counts = counts + target.reshape(-1, output.shape[axis]).double().sum(0)
        else:
            counts = counts + target[target >= 0].bincount(minlength=output.shape[axis]).double()
    present = {label: count for label, count in enumerate(counts.tolist()) if count > 0}
    mean = sum(present.values()) / max(1, len(present))
    return {label: mean / count for label, count in present.items()}
