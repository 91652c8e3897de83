"""The losses. Each gives unreduced values; weights, masks and divisors come in the next stage."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from labkit.engine.patterns import name_of, unknown
from labkit.engine.sequences import SequenceLoss, position_losses
from labkit.engine.step import Step
from labkit.engine.values import under_vmap


@dataclass(frozen=True, repr=False)
class Term:
    """A loss of no single output: `fn(step)` returns a value per sample, or one batch mean.

    It gets its own weight and curve. Among the `metrics` it is reported, and not trained on.

    >>> size = lk.Term(lambda step: step.outputs["output"].square().sum(1))
    >>> data = lk.Data(torch.ones(4, 2), torch.ones(4))
    >>> lab = lk.Lab(nn.Linear(2, 1), data, loss={"output": "mse", "size": size})
    >>> list(lab.step().output_losses)
    ['output', 'size']
    """

    fn: Callable[[Step], Tensor]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"Term takes a function of the step, not a {type(self.fn).__name__}.")

    @property
    def name(self) -> str:
        return name_of(self.fn)

    def __repr__(self) -> str:
        return f"Term({self.name})"


@dataclass
class Loss:
    """A loss function, and what is known about the shapes and the scores that it takes."""

    name: str
    function: Callable[[Any, Any], Tensor]
    kind: str = "any"  # or "classes", "binary", "signs", "values"; for metrics also "elements"
    scores: str = "logits"  # or "probabilities", "log-probabilities"
    axis: int = -1  # of the classes
    ignored: int = -100  # the label that is masked
    reduction: str | None = None  # of its own, which then overrides the lab's
    module: nn.Module | None = None
    pads_target: bool | None = field(default=None, init=False)  # found out at the first call
    keeps_rows_apart: bool = field(default=False, init=False)  # so is this

    def divisor_weights(self, target: Any, losses: Tensor) -> Tensor | float | None:
        """What each element adds to the divisor of a torch module, where that is not 1."""
        if self.reduction == "batchmean":
            return losses.shape[0] / losses.numel()
        weight = getattr(self.module, "weight", None) if self.kind == "classes" else None
        if weight is None or target.is_floating_point():
            return None
        return weight[target.clamp(0, len(weight) - 1)]


def crossentropy(logits: Tensor, target: Tensor) -> Tensor:
    if under_vmap(logits) and not target.is_floating_point():  # torch's own is slow there
        labels = target.clamp(min=0).unsqueeze(-1)  # what is ignored gets masked later
        return -logits.log_softmax(-1).gather(-1, labels).squeeze(-1)
    if logits.ndim == 2:
        return functional.cross_entropy(logits, target, reduction="none")
    rows = target.flatten(0, logits.ndim - 2)
    losses = functional.cross_entropy(logits.flatten(0, -2), rows, reduction="none")
    return losses.view(logits.shape[:-1])


def nll(log_probabilities: Tensor, target: Tensor) -> Tensor:
    if target.is_floating_point():
        return -(torch.where(target != 0, log_probabilities, 0) * target).sum(-1)
    return functional.nll_loss(log_probabilities.movedim(-1, 1), target, reduction="none")


def kl(logits: Tensor, target: Tensor) -> Tensor:
    if not target.is_floating_point():
        return crossentropy(logits, target)
    return torch.xlogy(target, target).sum(-1) + nll(logits.log_softmax(-1), target)


def hinge(score: Tensor, target: Tensor) -> Tensor:
    """Labels are 1 for one class, and -1 or 0 for the other."""
    return (1 - torch.where(target > 0, score, -score)).relu()


def _unreduced(function: Callable[..., Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return functools.partial(function, reduction="none")


NAMED = {
    loss.name: loss
    for loss in (
        Loss("mse", _unreduced(functional.mse_loss), "values"),
        Loss("mae", _unreduced(functional.l1_loss), "values"),
        Loss("huber", _unreduced(functional.huber_loss), "values"),
        Loss("crossentropy", crossentropy, "classes"),
        Loss(
            "binary_crossentropy", _unreduced(functional.binary_cross_entropy_with_logits), "binary"
        ),
        Loss("nll", nll, "classes", "log-probabilities"),
        Loss("kl", kl, "classes"),
        Loss("hinge", hinge, "signs"),
    )
}

_MODULES: dict[type[nn.Module], tuple[str, str]] = {
    nn.CrossEntropyLoss: ("classes", "logits"),
    nn.NLLLoss: ("classes", "log-probabilities"),
    nn.BCEWithLogitsLoss: ("binary", "logits"),
    nn.BCELoss: ("binary", "probabilities"),
    nn.SoftMarginLoss: ("signs", "logits"),
    **dict.fromkeys(
        (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.KLDivLoss, nn.PoissonNLLLoss),
        ("values", "logits"),
    ),
}
_FUNCTIONS: dict[Any, type] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.mse_loss: nn.MSELoss,
    functional.l1_loss: nn.L1Loss,
}


def resolve_loss(given: Any, device: torch.device, dtype: torch.dtype) -> Loss:
    if isinstance(given, str):
        if given not in NAMED:
            raise unknown("loss", given, NAMED)
        return NAMED[given]
    if isinstance(given, type) or not callable(given):
        hint = f"Did you mean {given.__name__}()?" if isinstance(given, type) else ""
        raise TypeError(
            "A loss is a name, a torch loss module, a function of (output, target) or an lk.Term, "
            f"not a {type(given).__name__}. {hint}"
        )
    function, options = given, {}
    if isinstance(given, functools.partial) and not given.args:
        function, options = given.func, given.keywords
    if inspect.isfunction(function) and function in _FUNCTIONS:
        if set(options) <= set(inspect.signature(_FUNCTIONS[function]).parameters):
            given = _FUNCTIONS[function](**options)  # which knows its own divisor
    if isinstance(given, SequenceLoss):
        return _from_sequence_loss(given)
    if isinstance(given, nn.Module):
        return _from_module(given, device, dtype)
    try:
        reduces = "reduction" in inspect.signature(given).parameters
    except ValueError:  # written in C
        reduces = False
    return Loss(name_of(given), _unreduced(given) if reduces else given)


def _from_module(given: nn.Module, device: torch.device, dtype: torch.dtype) -> Loss:
    reduction = getattr(given, "reduction", None)
    if not isinstance(reduction, str):
        return Loss(name_of(given), given)
    if type(given).__module__.startswith("torch."):
        module = copy.deepcopy(given).to(device, torch.promote_types(dtype, torch.float32))
    else:
        module = copy.copy(given)  # it may hold parts of the model
    vars(module)["reduction"] = "none"
    known = (facts for base, facts in _MODULES.items() if type(given).forward is base.forward)
    kind, scores = next(known, ("any", "logits"))
    own = reduction if reduction in ("sum", "batchmean") else None
    ignored = getattr(given, "ignore_index", -100)
    return Loss(name_of(given), module, kind, scores, 1, ignored, own, module)


def _from_sequence_loss(given: SequenceLoss) -> Loss:
    if not all(given.averages) and not all(given.sums):
        raise ValueError(
            "With these flags SequenceLoss gives several numbers, but a lab trains on one. Turn on "
            "both 'sum' flags or both 'average' flags."
        )

    def losses(logits: Tensor, target: Tensor) -> Tensor:
        if logits.ndim != 3:
            raise ValueError(f"SequenceLoss takes logits [B, T, C], not {tuple(logits.shape)}.")
        if given.softmax_loss_function is not None and not target.is_floating_point():
            target = target.clamp(min=0)  # it may not know that -100 is padding
        return position_losses(logits, target, given.softmax_loss_function)

    reduction = "nonzero_mean" if all(given.sums) else "weighted_mean"
    return Loss("SequenceLoss", losses, "classes", reduction=reduction)
