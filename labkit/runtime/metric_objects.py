"""What can be known of a metric that the user brings, such as one of torchmetrics."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from typing import Protocol, TypeGuard

import torch
from torch import Tensor

from labkit.engine.losses import NAMED, Loss, Term, is_binary
from labkit.engine.metrics import EvaluationMetric
from labkit.engine.patterns import name_of
from labkit.engine.step import Pair
from labkit.runtime.measures import as_binary, with_classes_on

Sample = tuple[Tensor, ...]  # outputs, targets and perhaps weights, with a row for each position


class Stateful(Protocol):
    """A metric that gathers batches, and computes its value from all of them."""

    def update(self, output: Tensor, target: Tensor, /, **weights: Tensor) -> None: ...
    def compute(self) -> object: ...
    def reset(self) -> None: ...


def is_stateful(metric: object) -> TypeGuard[Stateful]:
    return all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset"))


def torchmetrics_in(metric: object) -> list[type]:
    """The torchmetrics classes that an object derives from, or holds as a collection does."""
    parts = metric.modules() if isinstance(metric, torch.nn.Module) else ()
    kinds = (kind for part in parts for kind in type(part).__mro__)
    return [kind for kind in kinds if kind.__module__.startswith("torchmetrics.")]


def classifiers_in(metric: object) -> list[str]:
    kinds = torchmetrics_in(metric)
    return [k.__name__ for k in kinds if k.__module__.startswith("torchmetrics.classification")]


def reads_classes(metric: object) -> bool:
    """Whether a metric depends on what the scores stand for, and on where the classes are."""
    if isinstance(metric, str):
        return metric not in (*NAMED, "rmse")
    return bool(classifiers_in(metric))


def higher_is_better(metric: object, key: str | None = None) -> bool | None:
    """The direction of a metric, or of one key of its dict. None if it declares none."""
    if isinstance(metric, str):
        return metric.startswith(("acc", "top"))
    function = metric.fn if isinstance(metric, (Term, EvaluationMetric)) else metric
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


def unmasked_rows(
    metric: object, loss: Loss, name: str, pair: Pair, weights: Tensor | None
) -> Sample:
    """What a metric with state is given: a row for each position that counts."""
    output, target, mask = pair
    classifies = classifiers_in(metric)
    if loss.kind == "any" and any(kind.startswith("Multilabel") for kind in classifies):
        loss = dataclasses.replace(loss, kind="elements")
    if loss.kind == "classes" or (classifies and not is_binary(loss, pair.output)):
        output, target, mask = with_classes_on(-1, loss, name, pair)
        axes = output.ndim - 1
        if classifies:  # torchmetrics would guess from the range whether these are logits
            output = output if loss.scores == "probabilities" else output.softmax(-1)
            target = target.argmax(-1) if target.is_floating_point() else target
            if any(kind.startswith("Binary") for kind in classifies) and output.shape[-1] == 2:
                output = output[..., 1]
    else:
        if classifies:
            output, target, mask = as_binary(loss, name, pair)
            if loss.kind == "values" and not hasattr(metric, "thresholds"):  # a curve needs ranks
                output = output.clamp(0, 1)
            elif loss.scores == "logits":
                output = output.sigmoid()
            target = (target > (0 if loss.kind == "signs" else 0.5)).long()
        axes = max([1] + [_varying_axes(part) for part in (mask, weights) if part is not None])

    def rows(tensor: Tensor) -> Tensor:
        return tensor.detach().flatten(0, axes - 1)

    def per_row(factor: Tensor) -> Tensor:
        factor = factor.reshape(factor.shape[:axes] + (1,) * max(0, axes - factor.ndim))
        return rows(factor.expand(output.shape[:axes]))

    given = [rows(output), rows(target)] + ([] if weights is None else [per_row(weights)])
    counted = None if mask is None else per_row(mask).nonzero()[:, 0]  # one wait for a device
    return tuple(part.clone() if counted is None else part[counted] for part in given)


def _varying_axes(factor: Tensor) -> int:
    return max([i + 1 for i, size in enumerate(factor.shape) if size > 1], default=1)


def weight_keyword(metric: Stateful) -> str:
    for name in ("weight", "weights", "sample_weight"):
        if name in inspect.signature(metric.update).parameters:
            return name
    raise ValueError(
        f"{name_of(metric)} cannot be a weighted metric: its update takes no argument called "
        "weight or sample_weight. Put it in metrics=, where it still sees the mask."
    )
