"""Metrics: a value for each sample or position, and the weighted mean of those values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.engine.formula import built_in
from labkit.engine.losses import NAMED, Loss
from labkit.engine.patterns import name_of
from labkit.engine.values import widen


def binary_hits(loss: Loss, output: Tensor, target: Tensor) -> Tensor:
    """Whether each score is on its label's side of the threshold."""
    threshold = 0.5 if loss.scores == "probabilities" or loss.kind == "values" else 0
    return (output > threshold) == (target > (0 if loss.kind == "signs" else 0.5))


def class_hits(output: Tensor, target: Tensor, k: int | None = None) -> Tensor:
    """Whether each label has the highest score; with `k`, one of the k highest."""
    labels = target.argmax(-1) if target.is_floating_point() else target
    if k is None:
        return output.argmax(-1) == labels
    return (output.topk(min(k, output.shape[-1])).indices == labels.unsqueeze(-1)).any(-1)


def binary_crossentropy(loss: Loss, output: Tensor, target: Tensor) -> Tensor:
    """The cross-entropy of each yes or no, whichever loss the output trains with."""
    logits = output.logit(1e-7) if loss.scores == "probabilities" else output
    target = (target > 0) if loss.kind == "signs" else target
    return NAMED["binary_crossentropy"].function(logits, target.to(logits.dtype))


def class_crossentropy(loss: Loss, output: Tensor, target: Tensor) -> Tensor:
    """The cross-entropy of each row of scores, whichever loss the output trains with."""
    if loss.scores == "probabilities":
        output = output.clamp(min=torch.finfo(output.dtype).tiny).log()
    return NAMED["crossentropy"].function(output, target)


def perplexity(mean_crossentropy: float) -> float:
    return math.inf if mean_crossentropy > 709 else math.exp(mean_crossentropy)


def weighted_sums(
    values: Tensor, weights: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor | float]:
    """A mean's numerator and divisor. Each is summed over the batches, and they divide last."""
    counted = mask if weights is None else weights if mask is None else weights * mask
    if counted is None:
        total = values.count_nonzero() if values.dtype == torch.bool else widen(values).sum()
        return total, values.numel()
    values = values if values.dtype == torch.float64 else values.float()
    values = torch.where(counted.bool(), values, 0)  # 0 x NaN would be NaN
    return (values * counted).sum(), counted.expand_as(values).sum()


@dataclass(frozen=True, repr=False)
class EvaluationMetric:
    """A metric that is no mean over samples, and so is computed once for each evaluation."""

    fn: Callable[..., object]
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"{type(self).__name__} takes a function, not {self.fn!r}.")
        object.__setattr__(self, "name", self.name or name_of(self.fn))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


@built_in
class WholeSetMetric(EvaluationMetric):
    """`fn(outputs, targets)` over all unmasked rows at once. It runs at evaluation only.

    >>> worst = lk.WholeSetMetric(lambda output, target: (output - target).abs().max(), "worst")
    >>> data = lk.Data(torch.ones(4, 2), torch.ones(4))
    >>> list(lk.Lab(nn.Linear(2, 1), data, loss="mse", metrics=[worst]).evaluate(data))
    ['loss', 'worst']
    """


@built_in
class ModelMetric(EvaluationMetric):
    """`fn(model, data)` once per evaluation, for a value that needs a loop such as decoding.

    The model is in eval mode, with the averaged parameters. `fn` returns a number, or a dict.

    >>> size = lk.ModelMetric(lambda model, data: {"rows": len(data)})
    >>> data = lk.Data(torch.ones(4, 2), torch.ones(4))
    >>> lk.Lab(nn.Linear(2, 1), data, loss="mse", metrics=[size]).evaluate(data)["rows"]
    4.0
    """
