"""The kinds of metric: by name, by function, with state, and over a whole evaluation."""

from __future__ import annotations

import dataclasses
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from labkit.engine.patterns import name_of, unknown
from labkit.engine.scoring.losses import NAMED, Loss
from labkit.engine.scoring.pairs import (
    Pair,
    is_binary,
    make_pair,
    match_classes,
    mismatch,
    same_shape,
    unreduced,
)
from labkit.engine.values import align, readable

Values = tuple[Tensor, Tensor | None]  # unreduced values, and their mask
Measure = Callable[[Loss, str, Pair], Values]  # of the output's loss, its name and its pair


@dataclass(frozen=True, repr=False)
class _AtEvaluation:
    fn: Callable[[Any, Any], Any]
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"{type(self).__name__} takes a function, not {self.fn!r}.")
        object.__setattr__(self, "name", self.name or name_of(self.fn))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


class WholeSetMetric(_AtEvaluation):
    """`fn(outputs, targets)` over all unmasked rows at once. It runs at evaluation only.

    >>> worst = lk.WholeSetMetric(lambda output, target: (output - target).abs().max(), "worst")
    >>> data = lk.Data(torch.ones(4, 2), torch.ones(4))
    >>> list(lk.Lab(nn.Linear(2, 1), data, loss="mse", metrics=[worst]).evaluate(data))
    ['loss', 'worst']
    """


class ModelMetric(_AtEvaluation):
    """`fn(model, data)` once per evaluation, for a figure that needs a loop such as decoding.

    The model is in eval mode, with the averaged parameters. `fn` returns a number, or a dict.

    >>> size = lk.ModelMetric(lambda model, data: {"rows": len(data)})
    >>> data = lk.Data(torch.ones(4, 2), torch.ones(4))
    >>> lk.Lab(nn.Linear(2, 1), data, loss="mse", metrics=[size]).evaluate(data)["rows"]
    4.0
    """


def is_stateful(metric: Any) -> bool:
    return all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset"))


def resolve_name(name: str) -> tuple[Measure, Callable[[float], float] | None]:
    """How a named metric is measured, and what is then done to its mean."""
    if name in ("accuracy", "acc"):
        return accuracy, None
    if name in ("crossentropy", "ce", "perplexity"):
        return _crossentropy, _exponential if name == "perplexity" else None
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
            pair = _classes_on(metric.axis, loss, name, pair)
        own = make_pair(metric, name, *pair)
        return unreduced(metric, name, own, alone=pair.target is None), own.mask

    return measure


def accuracy(loss: Loss, name: str, pair: Pair) -> Values:
    if is_binary(loss, pair.output):
        output, target, mask = _binary(loss, name, pair)
        threshold = 0.5 if loss.scores == "probabilities" or loss.kind == "values" else 0
        return (output > threshold) == (target > (0 if loss.kind == "signs" else 0.5)), mask
    ready = loss.kind == "classes" and pair.output.ndim == 2
    output, target, mask = pair if ready else _classes_on(-1, loss, name, pair)
    return output.argmax(-1) == (target.argmax(-1) if target.is_floating_point() else target), mask


def _in_top(k: int, loss: Loss, name: str, pair: Pair) -> Values:
    output, target, mask = _classes_on(-1, loss, name, pair)
    labels = target.argmax(-1) if target.is_floating_point() else target
    best = output.topk(min(k, output.shape[-1])).indices
    return (best == labels.unsqueeze(-1)).any(-1), mask


def _crossentropy(loss: Loss, name: str, pair: Pair) -> Values:
    if is_binary(loss, pair.output):
        output, target, mask = _binary(loss, name, pair)
        output = output.logit(1e-7) if loss.scores == "probabilities" else output
        target = (target > 0) if loss.kind == "signs" else target
        return NAMED["binary_crossentropy"].function(output, target.to(output.dtype)), mask
    output, target, mask = _classes_on(-1, loss, name, pair)
    return NAMED["crossentropy"].function(output, target), mask


def _exponential(value: float) -> float:
    return math.inf if value > 709 else math.exp(value)


def _binary(loss: Loss, name: str, pair: Pair) -> Pair:
    if loss.kind in ("binary", "signs"):
        return pair
    target = same_shape(name, pair.output, pair.target, "A binary metric needs them equal.")
    _require_labels((target == 0) | (target == 1), name, pair)
    return pair._replace(target=target)


def _classes_on(axis: int, loss: Loss, name: str, pair: Pair) -> Pair:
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
        loss = NAMED["crossentropy"]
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
        f"output the metrics that suit it, in a dict: metrics={{{name!r}: ['mae']}}."
    )


def unmasked_rows(metric: Any, loss: Loss, name: str, pair: Pair, weights: Any) -> tuple[Any, ...]:
    """What a metric with state is given: a row for each position that counts."""
    output, target, mask = pair
    classifies = type(metric).__module__.startswith("torchmetrics.classification")
    if loss.kind == "classes" or (classifies and not is_binary(loss, pair.output)):
        output, target, mask = _classes_on(-1, loss, name, pair)
        axes = output.ndim - 1
        if classifies:  # torchmetrics would guess from the range whether these are logits
            output = output.softmax(-1)
            target = target.argmax(-1) if target.is_floating_point() else target
            if type(metric).__name__.startswith("Binary") and output.shape[-1] == 2:
                output = output[..., 1]
    else:
        if classifies:
            output, target, mask = _binary(loss, name, pair)
            output = (
                output.sigmoid() if loss.scores == "logits" and loss.kind != "values" else output
            )
            target = (target > (0 if loss.kind == "signs" else 0.5)).long()
        axes = max([1] + [_varying_axes(part) for part in (mask, weights) if part is not None])

    def rows(tensor: Tensor) -> Tensor:
        return tensor.detach().flatten(0, axes - 1)

    def spread(factor: Tensor) -> Tensor:
        factor = factor.reshape(factor.shape[:axes] + (1,) * max(0, axes - factor.ndim))
        return rows(factor.expand(output.shape[:axes]))

    given = [rows(output), rows(target)] + ([] if weights is None else [spread(weights)])
    return tuple(part.clone() if mask is None else part[spread(mask)] for part in given)


def _varying_axes(factor: Tensor) -> int:
    return max([i + 1 for i, size in enumerate(factor.shape) if size > 1], default=1)


def weight_keyword(metric: Any) -> str:
    for name in ("weight", "weights", "sample_weight"):
        if name in inspect.signature(metric.update).parameters:
            return name
    raise ValueError(
        f"{name_of(metric)} cannot be a weighted metric: its update takes no argument called "
        "weight or sample_weight. Put it in metrics=, where it still sees the mask."
    )


def plain_loss(name: str) -> Loss:
    """Stands in for the loss of an output that only terms train."""
    return dataclasses.replace(NAMED["mse"], name=name, kind="any")
