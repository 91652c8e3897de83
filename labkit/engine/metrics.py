"""The kinds of metric: by name, by function, with state, and over a whole evaluation."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from labkit.engine.evidence import Evidence
from labkit.engine.losses import NAMED, Loss, Term
from labkit.engine.pairs import (
    Pair,
    is_binary,
    make_pair,
    match_classes,
    mismatch,
    same_shape,
    unreduced,
)
from labkit.engine.patterns import name_of, unknown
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


def torchmetrics_in(metric: Any) -> list[type]:
    """The torchmetrics classes that an object derives from, or holds as a collection does."""
    parts = metric.modules() if isinstance(metric, torch.nn.Module) else ()
    kinds = (kind for part in parts for kind in type(part).__mro__)
    return [kind for kind in kinds if kind.__module__.startswith("torchmetrics.")]


def classifiers_in(metric: Any) -> list[str]:
    kinds = torchmetrics_in(metric)
    return [k.__name__ for k in kinds if k.__module__.startswith("torchmetrics.classification")]


def reads_classes(metric: Any) -> bool:
    """Whether a metric depends on what the scores stand for, and on where the classes are."""
    if isinstance(metric, str):
        return metric not in (*NAMED, "rmse")
    return bool(classifiers_in(metric))


def higher_is_better(metric: Any, key: str | None = None) -> bool | None:
    """The direction of a metric, or of one key of its dict. None if it declares none."""
    if isinstance(metric, str):
        return metric.startswith(("acc", "top"))
    function = metric.fn if isinstance(metric, (Term, _AtEvaluation)) else metric
    function = function.func if isinstance(function, functools.partial) else function
    for part in (metric, function):
        if isinstance(declared := getattr(part, "higher_is_better", None), bool):
            return declared
    if not isinstance(metric, torch.nn.Module):
        of_torch = getattr(function, "__module__", "") == "torch.nn.functional"
        return False if of_torch and re.search("loss|entropy|kl_div", name_of(function)) else None
    if isinstance(metric, torch.nn.modules.loss._Loss):
        return False
    if isinstance(metric, torch.nn.ModuleDict) and key in (members := dict(metric.items())):
        return higher_is_better(members[key])
    parts = [part for part in metric.children() if is_stateful(part)]
    found = {higher_is_better(part, key) for part in parts}
    return found.pop() if len(found) == 1 else None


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


def as_evident(
    loss: Loss, name: str, pair: Pair, evidence: Evidence, ask: Callable[[str], None]
) -> Loss:
    """A loss that says too little about its output, completed for a metric that reads classes."""
    output, target, _ = pair
    loss = dataclasses.replace(loss, scores=evidence.scores or loss.scores, axis=-1)
    if evidence.elementwise and target.shape == output.shape:
        return dataclasses.replace(loss, kind="elements")
    if is_binary(loss, output):
        if loss.kind == "any" and evidence.scores is None:
            ask(
                f"Nothing tells whether output {name!r} holds logits or probabilities: it does not "
                f"end in a sigmoid, and the loss {loss.name!r} is your own. Its metrics take it "
                "for logits, with yes above 0. To choose, give the metric as a function, such as "
                "lambda output, target: (output > 0.5) == target."
            )
    elif output.ndim > 2 and target.shape == output.shape[:1] + output.shape[2:]:
        if target.shape != output.shape[:-1] or evidence.axis == 1:
            return dataclasses.replace(loss, axis=1)
        if evidence.axis is None:
            ask(
                f"The labels of {name!r} fit classes on axis 1 and on the last axis alike. Its "
                "metrics take the last. To choose, give the metric as a function, such as "
                "lambda output, target: output.argmax(1) == target."
            )
    return loss


def accuracy(loss: Loss, name: str, pair: Pair) -> Values:
    if is_binary(loss, pair.output):
        output, target, mask = _binary(loss, name, pair)
        threshold = 0.5 if loss.scores == "probabilities" or loss.kind == "values" else 0
        hits = (output > threshold) == (target > (0 if loss.kind == "signs" else 0.5))
        return _unless_nan(hits, output, target), mask
    ready = loss.kind == "classes" and pair.output.ndim == 2
    output, target, mask = pair if ready else _classes_on(-1, loss, name, pair)
    labels = target.argmax(-1) if target.is_floating_point() else target
    return _unless_nan(output.argmax(-1) == labels, output, target), mask


def _in_top(k: int, loss: Loss, name: str, pair: Pair) -> Values:
    output, target, mask = _classes_on(-1, loss, name, pair)
    labels = target.argmax(-1) if target.is_floating_point() else target
    best = output.topk(min(k, output.shape[-1])).indices
    return _unless_nan((best == labels.unsqueeze(-1)).any(-1), output, target), mask


def _unless_nan(hits: Tensor, output: Tensor, target: Tensor) -> Tensor:
    """The hits, with NaN where one came from a NaN: argmax and comparisons would hide it."""
    broken = output.isnan() | target.isnan() if target.is_floating_point() else output.isnan()
    if readable(broken) and not broken.any():
        return hits
    return torch.where(broken.any(-1) if broken.ndim > hits.ndim else broken, math.nan, hits)


def _crossentropy(loss: Loss, name: str, pair: Pair) -> Values:
    if is_binary(loss, pair.output):
        output, target, mask = _binary(loss, name, pair)
        output = output.logit(1e-7) if loss.scores == "probabilities" else output
        target = (target > 0) if loss.kind == "signs" else target
        return NAMED["binary_crossentropy"].function(output, target.to(output.dtype)), mask
    output, target, mask = _classes_on(-1, loss, name, pair)
    if loss.scores == "probabilities":
        output = output.clamp(min=torch.finfo(output.dtype).tiny).log()
    return NAMED["crossentropy"].function(output, target), mask


def _exponential(value: float) -> float:
    return math.inf if value > 709 else math.exp(value)


def _binary(loss: Loss, name: str, pair: Pair) -> Pair:
    if loss.kind in ("binary", "signs"):
        return pair
    target = same_shape(name, pair.output, pair.target, "A binary metric needs them equal.")
    soft = loss.kind == "elements" and (target > 0) & (target < 1)
    _require_labels((target == 0) | (target == 1) | soft, name, pair)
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


def unmasked_rows(metric: Any, loss: Loss, name: str, pair: Pair, weights: Any) -> tuple[Any, ...]:
    """What a metric with state is given: a row for each position that counts."""
    output, target, mask = pair
    classifies = classifiers_in(metric)
    if loss.kind == "any" and any(kind.startswith("Multilabel") for kind in classifies):
        loss = dataclasses.replace(loss, kind="elements")
    if loss.kind == "classes" or (classifies and not is_binary(loss, pair.output)):
        output, target, mask = _classes_on(-1, loss, name, pair)
        axes = output.ndim - 1
        if classifies:  # torchmetrics would guess from the range whether these are logits
            output = output if loss.scores == "probabilities" else output.softmax(-1)
            target = target.argmax(-1) if target.is_floating_point() else target
            if any(kind.startswith("Binary") for kind in classifies) and output.shape[-1] == 2:
                output = output[..., 1]
    else:
        if classifies:
            output, target, mask = _binary(loss, name, pair)
            if loss.kind == "values" and not hasattr(metric, "thresholds"):  # a curve needs ranks
                output = output.clamp(0, 1)
            elif loss.scores == "logits":
                output = output.sigmoid()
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
