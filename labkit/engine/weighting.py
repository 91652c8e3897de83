"""From unreduced losses to one number: class weights, and the four reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.engine.losses import Loss
from labkit.engine.pairs import Pair, is_binary, mismatch, require
from labkit.engine.schedules import check_number
from labkit.engine.values import align, divide, readable

REDUCTIONS = ("weighted_mean", "mean", "nonzero_mean", "sum")


class Share(NamedTuple):
    """How one output's losses were weighed."""

    weights: Tensor | None  # sample weight x class weight x mask; None if all are 1
    mask: Tensor | None
    class_weights: Tensor | None
    divisor: Any  # a sum has none, and this only tells whether anything counted
    summed: bool
    loss_weight: float


def divisor_of(
    losses: Tensor, weights: Tensor | None, mask: Tensor | None, reduction: str, own: Any = None
) -> Tensor | float:
    """`own` is what a torch module adds to the divisor for each element, in place of 1."""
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
    if share.weights is None:
        if not isinstance(divisor, Tensor) and divisor == losses.numel() > 0:
            return _mean(losses)
    else:
        if share.mask is not None:
            losses = torch.where(share.mask, losses, 0)  # 0 x NaN would be NaN
        losses = losses * share.weights
    return divide(losses.sum(), divisor)


def _mean(losses: Tensor) -> Tensor:
    """A dot product takes half the time, and for a power of two its factors are exact."""
    count = losses.numel()
    if losses.ndim == 1 and count & (count - 1) == 0 and readable(losses) and losses.is_cpu:
        return losses.dot(_shares(count, losses.dtype))
    return losses.mean()


@functools.lru_cache(maxsize=8)
def _shares(count: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((count,), 1 / count, dtype=dtype, device="cpu")


class ClassWeights:
    """A weight for each class, looked up by the class of each target."""

    def __init__(self, given: Any, name: str, balance: Callable[..., dict[int, float]]) -> None:
        self.balance = balance if isinstance(given, str) and given == "balanced" else None
        given = {} if self.balance else given
        if hasattr(given, "tolist"):
            given = given.tolist()
        if isinstance(given, (list, tuple)):
            given = dict(enumerate(given))
        if not isinstance(given, Mapping):
            raise ValueError(
                f"class_weight must be 'balanced' or a dict such as {{0: 1, 1: 5}}, not {given!r}."
            )
        if odd := [key for key in given if not isinstance(key, Integral) or int(key) < -1]:
            raise ValueError(
                f"class_weight has the keys {odd}, but classes are the integers from 0, as in "
                "{0: 1, 1: 5}. For several outputs, give such a dict under each output's name."
            )
        for key, weight in given.items():
            check_number(weight, f"The weight of class {key}", scheduled=False)
        self.name, self.weights = name, {int(key): float(w) for key, w in given.items()}
        self._tables: dict[tuple[Any, ...], Tensor] = {}

    def __call__(self, loss: Loss, pair: Pair) -> Tensor:
        output, target, mask = pair
        if loss.kind == "values" and output.ndim > 1 and output.shape[-1] > 1:
            self._require_labels((target >= 0) & (target <= 1), pair)
        if not isinstance(target, Tensor) or not isinstance(output, Tensor):
            raise ValueError(f"class_weight needs a tensor of labels for {self.name!r}.")
        if is_binary(loss, output):
            if loss.kind in ("values", "any"):
                self._require_labels((target == 0) | (target == 1), pair)
            table = self._table(2, loss, output)
            positive = (target > 0) if loss.kind == "signs" else target
            return torch.lerp(
                table[0], table[1], positive.to(table.dtype).nan_to_num(0).clamp(0, 1)
            )
        axis = loss.axis if loss.kind == "classes" else -1
        table = self._table(output.shape[axis], loss, output)
        if target.shape == output.shape:
            return (target.movedim(axis, -1) * table).sum(-1)
        if target.is_floating_point():
            raise mismatch(self.name, output, target, "class_weight needs labels or one-hot rows.")
        return table[target.long().clamp(0, len(table) - 1)]

    def _require_labels(self, valid: Tensor, pair: Pair) -> None:
        expected = f"class_weight needs class labels for {self.name!r} (give a dict by output name)"
        require(valid, pair.mask, pair.target, expected)

    def _table(self, classes: int, loss: Loss, like: Tensor) -> Tensor:
        key = (classes, like.dtype, like.device)
        if key not in self._tables:
            weights = self.balance(self.name, loss, like) if self.balance else self.weights
            if loss.kind == "signs":
                weights = {max(label, 0): weight for label, weight in weights.items()}
            if odd := [label for label in weights if not 0 <= label < classes]:
                raise ValueError(
                    f"class_weight has the keys {odd}, but output {self.name!r} has {classes} "
                    f"classes, from 0 to {classes - 1}."
                )
            values = [weights.get(label, 1.0) for label in range(classes)]
            self._tables[key] = torch.tensor(values, dtype=like.dtype, device=like.device)
        return self._tables[key]


def balanced(loss: Loss, pairs: Iterable[Pair]) -> dict[int, float]:
    """Weights that give each class the same total: rows / (classes x rows of this class)."""
    counts: Any = 0
    for output, target, mask in pairs:
        axis = loss.axis if loss.kind == "classes" else -1
        binary = is_binary(loss, output)
        if not binary and target.shape == output.shape:
            target = target.movedim(axis, -1)
        if mask is not None:
            target = target[align(mask, target, "mask", "balanced").expand_as(target)]
        if binary:
            positive = (target > 0 if loss.kind == "signs" else target).double().sum()
            counts = counts + torch.stack([target.numel() - positive, positive])
        elif target.is_floating_point():
            counts = counts + target.reshape(-1, output.shape[axis]).double().sum(0)
        else:
            counts = counts + target[target >= 0].bincount(minlength=output.shape[axis]).double()
    present = {label: count for label, count in enumerate(counts.tolist()) if count > 0}
    return {label: sum(present.values()) / len(present) / count for label, count in present.items()}
