"""A step from `clip` on, with a gradient that the user brings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from labkit.data.batches import as_tensors
from labkit.engine.patterns import unknown
from labkit.runtime.averages import standing_in
from labkit.runtime.executor import Listener, Walk
from labkit.runtime.parts import Engine


def by_name(engine: Engine, given: Any, what: str) -> dict[str, Tensor]:
    """A dict as it is, or a flat vector in the order of `model.parameters()` as views."""
    parameters = engine.parameters
    if isinstance(given, Mapping):
        for name in given:
            if name not in parameters:
                raise unknown("parameter", name, parameters)
        return {n: as_tensors(value, n) for n, value in given.items() if value is not None}
    flat = as_tensors(given, what)
    sizes = [parameter.numel() for parameter in parameters.values()]
    if not isinstance(flat, Tensor) or flat.shape != (sum(sizes),):
        came = tuple(flat.shape) if isinstance(flat, Tensor) else type(given).__name__
        raise ValueError(
            f"{what} is {came}, but must be a flat vector of {sum(sizes)} numbers, in the order of "
            "model.parameters() with frozen ones included, or a dict by parameter name."
        )
    return {n: part.view(p.shape) for (n, p), part in zip(parameters.items(), flat.split(sizes))}


def stand_ins(engine: Engine, flat: Any) -> dict[str, Tensor]:
    """Views of the user's flat parameters, which the step then updates in place."""
    if not isinstance(flat, Tensor) and not hasattr(flat, "flags"):
        raise TypeError(
            "parameters is updated in place, so it must be a tensor or an array, not a "
            f"{type(flat).__name__}."
        )
    views = by_name(engine, flat, "parameters")
    for name, view in views.items():
        own = engine.parameters[name]
        if (view.dtype, view.device) != (own.dtype, own.device):
            raise ValueError(
                f"parameters is {view.dtype} on {view.device}, but {name!r} is {own.dtype} on "
                f"{own.device}. Convert it first."
            )
    return views


def walk_given(
    walk: Walk,
    gradients: dict[str, Tensor],
    parameters: dict[str, Tensor] | None,
    listener: Listener | None = None,
) -> dict[str, Tensor]:
    """Walk on copies of `parameters`, if given, and return them."""
    step, engine = walk.step, walk.step._engine
    trained = engine.trained(step)[0]
    chosen = {name: gradient for name, gradient in gradients.items() if name in trained}
    step.gradients = engine.layout.adopt("gradients", chosen, engine.parameters)
    walk.position = walk.trainer.names.index("clip")
    step.stage = walk.trainer.names[walk.position - 1]
    copies = {
        name: value.to(engine.device, copy=True) for name, value in (parameters or {}).items()
    }
    if walk.inspection is not None:
        if parameters:
            walk.inspection.restart({name: torch.clone(value) for name, value in copies.items()})
        walk.inspection.publish(step, "backward")
    with standing_in(engine.parameters, copies):
        walk.run(listener=listener)
    return copies
