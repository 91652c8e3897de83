"""Metrics by name: matching an output with its labels, for the arithmetic of `engine.metrics`."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

from labkit.engine.losses import NAMED, Loss, is_binary
from labkit.engine.metrics import (
    binary_crossentropy,
    binary_hits,
    class_crossentropy,
    class_hits,
    perplexity,
)
from labkit.engine.patterns import unknown
from labkit.engine.step import Pair
from labkit.engine.values import align, readable
from labkit.runtime.pairs import make_pair, match_classes, mismatch, same_shape, unreduced

Values = tuple[Tensor, Tensor | None]  # unreduced values, and their mask
Measure = Callable[[Loss, str, Pair], Values]  # of the output's loss, its name and its pair


def resolve_name(name: str) -> tuple[Measure, Callable[[float], float] | None]:
    """How a named metric is measured, and what is then done to its mean."""
    if name in ("accuracy", "acc"):
        return _accuracy, None
    if name in ("crossentropy", "ce", "perplexity"):
        return _crossentropy, perplexity if name == "perplexity" else None
    if name == "rmse":
        return of_loss(NAMED["mse"]), math.sqrt
    if name in NAMED:
        return of_loss(NAMED[name]), None
    if top := re.fullmatch(r"top_?([1-9]\d*|k)(_acc|_accuracy)?", name):
        k = 5 if top[1] == "k" else int(top[1])
        return (lambda loss, name, pair: _in_top(k, loss, name, pair)), None
    known = ["accuracy", "acc", "top_5_accuracy", "ce", "perplexity", "rmse", *NAMED]
    raise unknown("metric", name, known)


def of_loss(metric: Loss) -> Measure:
    def measure(loss: Loss, name: str, pair: Pair) -> Values:
        if metric.kind == "classes" and loss.kind == "classes":
            pair = with_classes_on(metric.axis, loss, name, pair)
        own = make_pair(metric, name, *pair)
        return unreduced(metric, name, own, alone=pair.target is None), own.mask

    return measure


def _accuracy(loss: Loss, name: str, pair: Pair) -> Values:
    if is_binary(loss, pair.output):
        output, target, mask = as_binary(loss, name, pair)
        return _unless_nan(binary_hits(loss, output, target), output, target), mask
    ready = loss.kind == "classes" and pair.output.ndim == 2
    output, target, mask = pair if ready else with_classes_on(-1, loss, name, pair)
    return _unless_nan(class_hits(output, target), output, target), mask


def _in_top(k: int, loss: Loss, name: str, pair: Pair) -> Values:
    output, target, mask = with_classes_on(-1, loss, name, pair)
    return _unless_nan(class_hits(output, target, k), output, target), mask


def _unless_nan(hits: Tensor, output: Tensor, target: Tensor) -> Tensor:
    """The hits, with NaN where one came from a NaN: argmax and comparisons would hide it."""
    soft = target.is_floating_point()
    # Only a NaN keeps a tensor from being equal to itself, and asking that takes one call.
    if readable(output) and output.equal(output):
        if not soft or readable(target) and target.equal(target):
            return hits
    broken = output.isnan() | target.isnan() if soft else output.isnan()
    return torch.where(broken.any(-1) if broken.ndim > hits.ndim else broken, math.nan, hits)


def _crossentropy(loss: Loss, name: str, pair: Pair) -> Values:
    if is_binary(loss, pair.output):
        output, target, mask = as_binary(loss, name, pair)
        return binary_crossentropy(loss, output, target), mask
    output, target, mask = with_classes_on(-1, loss, name, pair)
    return class_crossentropy(loss, output, target), mask


def as_binary(loss: Loss, name: str, pair: Pair) -> Pair:
    """A checked pair with a yes or a no for each element of the output."""
    if loss.kind in ("binary", "signs"):
        return pair
    target = same_shape(name, pair.output, pair.target, "A binary metric needs them equal.")
    soft = loss.kind == "elements" and (target > 0) & (target < 1)
    _require_labels((target == 0) | (target == 1) | soft, name, pair)
    return pair._replace(target=target)


def with_classes_on(axis: int, loss: Loss, name: str, pair: Pair) -> Pair:
    """A checked pair with the classes on this axis, wherever the loss has them."""
    output, target, mask = pair
    if loss.kind != "classes":
        if target.is_floating_point():
            if target.shape != output.shape:
                raise mismatch(name, output, target, _not_labels(name))
            rows = (target.amin(-1) >= 0) & ((target.sum(-1) - 1).abs() < 1e-3)
            mask = (
                mask.flatten(rows.ndim).any(-1)
                if mask is not None and mask.ndim > rows.ndim
                else mask
            )
            _require_labels(rows, name, Pair(output, target, mask))
        first = loss.axis == 1 and not target.is_floating_point() and target.ndim < output.ndim
        loss = dataclasses.replace(NAMED["crossentropy"], axis=1 if first else -1)
        output, target, mask = match_classes(loss, name, output, target, mask)
    if output.ndim > 2 and loss.axis != axis:
        output = output.movedim(loss.axis, axis)
        target = target.movedim(loss.axis, axis) if target.is_floating_point() else target
    if loss.ignored != -100 and not target.is_floating_point():
        target = torch.where(target == loss.ignored, -100, target)
    return Pair(output, target, mask)


def _require_labels(valid: Tensor, name: str, pair: Pair) -> None:
    if readable(valid):
        if pair.mask is not None:
            valid = valid | ~align(pair.mask, valid, "mask", name)
        if not valid.all():
            raise ValueError(_not_labels(name))


def _not_labels(name: str) -> str:
    return (
        f"This metric needs class labels, and the targets of {name!r} are not labels. Give each "
        f"output the metrics that suit it, in a dict: metrics={{{name!r}: ['mae']}}. For "
        "several yes-or-no labels in a row, give a function, such as "
        "lambda output, target: (output > 0.5) == target."
    )


def plain_loss(name: str) -> Loss:
    """Stands in for the loss of an output that only terms train."""
    return dataclasses.replace(NAMED["mse"], name=name, kind="any")
