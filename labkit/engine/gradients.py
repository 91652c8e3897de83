"""Gradients by autograd, without touching any parameter's `.grad`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from labkit.engine.step import Step

_autograd = torch.autograd.Variable._execution_engine.run_backward


def differentiate(step: Step) -> dict[str, Tensor]:
    """The gradient of the loss, for each parameter that trains in this step and was used."""
    engine, loss = step._engine, step.loss
    names, parameters = engine.trained(step)
    if not names:
        return {}
    if not loss.requires_grad:
        raise ValueError(
            "The loss does not depend on any parameter that trains. Look for .detach(), .item(), "
            "argmax or torch.no_grad() between the parameters and the loss."
        )
    if engine.reentrant is None:
        engine.reentrant = survey(loss, engine.strangers())
    if engine.reentrant:
        gradients = _through_grad_fields(loss, list(step.parameters.values()), parameters)
    elif type(loss) is Tensor and loss.is_cpu and loss.dtype == engine.one.dtype and not loss.ndim:
        # torch.autograd.grad, less the Python around it, which is a tenth of a small step.
        gradients = _autograd((loss,), (engine.one,), False, False, parameters, True, False)
    else:
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
    return {name: gradient for name, gradient in zip(names, gradients) if gradient is not None}


def survey(loss: Tensor, strangers: dict[int, str]) -> bool:
    """Refuse a graph that reaches another lab's parameters; tell if it needs `.backward()`."""
    reentrant = False
    for node in _nodes(loss):
        reentrant |= type(node).__name__ == "CheckpointFunctionBackward"
        if name := strangers.get(id(getattr(node, "variable", None))):
            raise ForkError(
                f"The loss of this fork reaches {name!r} in the model of its parent, through a "
                "closure or a global variable, and would train the wrong thing. Use step.model "
                "or step.parameters in terms and stages, and the arguments in lk.Model's function."
            )
    return reentrant


class ForkError(ValueError):
    pass


def _nodes(loss: Tensor) -> Iterator[Any]:
    waiting: list[Any] = [loss.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
            yield node


def _through_grad_fields(loss: Tensor, every: list[Tensor], wanted: Any) -> Any:
    """Reentrant checkpointing works with `.backward()` alone. The user's `.grad`s are put back."""
    before = [parameter.grad for parameter in every]
    try:
        for parameter in every:
            parameter.grad = None
        loss.backward()
        return [parameter.grad for parameter in wanted]
    finally:
        for parameter, gradient in zip(every, before):
            parameter.grad = gradient
