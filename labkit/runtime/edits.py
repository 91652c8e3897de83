"""Edits to a paused step: finding them, and making them again in a replay."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from labkit.data.batches import as_tensors, take_rows
from labkit.data.trees import copy_tree, map_tree
from labkit.engine.stages import total_loss
from labkit.engine.step import Change, Step
from labkit.runtime.custom_stages import PER_PARAMETER, tidy
from labkit.runtime.parts import Parts

WHOLE = ("inputs", "loss", "lr")  # the fields that are no dict by name
DIFFERENTIATED = ("outputs", "losses", "output_losses", "loss")


def apply_change(
    change: Change, step: Step, parts: Parts, rows: slice | None = None, total: int = 0
) -> None:
    """Make the edit; on a piece of a batch, only for these `rows` out of `total`."""
    field, layout = change.field, parts.layout
    values, edited = map_tree(
        lambda tensor: tensor.to(parts.device, copy=True), (change.values, change.edited)
    )
    if rows is not None:
        values, edited = take_rows((values, edited), rows, total)
    if field == "updater_state":
        for name, state in values.items():
            layout.block_of[name].load_state(layout.members[name], state)
        return
    if field == "changes":  # stored as the difference from what the update did
        for name, difference in values.items():
            parts.parameters[name].data.add_(difference)
        return
    old = {"": getattr(step, field)} if field in WHOLE else getattr(step, field)
    for key, where in edited.items():
        values[key] = torch.where(where, values[key], old[key])
    new = {key: values[key] if key in values else old[key] for key in change.keys}
    setattr(step, field, new[""] if field in WHOLE else new)
    tidy(step, parts)
    if field == "weights":
        for head in parts.heads(step):
            if head.name in values:
                step.output_losses[head.name] = head.weigh(step, values[head.name])[1]
    if field in ("weights", "output_losses"):
        step.loss = total_loss(step, parts)
    if field == "metrics":
        step.details.counts = {n: c for n, c in step.details.counts.items() if n not in values}


def find_change(step: Step, parts: Parts, field: str, before: Any, after: Any) -> Change | None:
    """What the user did to one field while the step was paused."""
    if field in WHOLE:
        before, after = {"": before}, {"": after}
    elif not isinstance(after, Mapping):
        after = _by_name(step, parts, field, before, after)
    values, edited = {}, {}
    for key, value in after.items():
        old = before.get(key)
        if key in before and same(old, value):
            continue
        if value is not None and field not in ("lr", "updater_state", "metrics"):
            value = _like(old, value, parts.device, f"step.{field}")
        if field in (*DIFFERENTIATED, "changes", "weights") and isinstance(old, Tensor):
            if not isinstance(value, Tensor) or value.shape != old.shape:
                came = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
                raise ValueError(
                    f"step.{field}{f'[{key!r}]' if key else ''} was given {came}, but must stay a "
                    f"tensor of the shape {tuple(old.shape)}."
                )
            if field in DIFFERENTIATED:
                edited[key] = ~_equal(old, value)
        values[key] = value - old if field == "changes" else copy_tree(value)
    if not values and set(after) == set(before):
        return None
    return Change(str(step.stage), field, list(after), values, edited)


def _by_name(
    step: Step, parts: Parts, field: str, before: Mapping[str, Any], value: object
) -> Mapping[str, Any]:
    if field in ("targets", "sample_weights", "masks"):
        like = None if field == "targets" else step.targets
        return dict(parts.by_output(value, like=like))
    if len(before) == 1 and field not in PER_PARAMETER:
        return dict.fromkeys(before, value)
    raise TypeError(f"step.{field} must stay a dict by name, not a {type(value).__name__}.")


def _like(old: Any, value: Any, device: torch.device, name: str) -> Any:
    """The new value as tensors on the step's device, with floats in the dtype that was there."""
    dtype = old.dtype if isinstance(old, Tensor) and old.is_floating_point() else None

    def convert(tensor: Tensor) -> Tensor:
        cast = dtype is not None and (tensor.is_floating_point() or tensor.shape == old.shape)
        return tensor.to(device, dtype if cast else tensor.dtype)

    return map_tree(convert, as_tensors(value, name))


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | ((a != a) & (b != b))


def same(a: object, b: object) -> bool:
    """Whether two structures hold the same values. NaN equals NaN."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if (a.shape, a.dtype, a.device, a.layout) != (b.shape, b.dtype, b.device, b.layout):
            return False
        a, b = a.to_dense(), b.to_dense()
        return torch.equal(a, b) or bool(_equal(a, b).all())
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, (int, float, str)) and isinstance(b, (int, float, str)):
        return a == b or (a != a and b != b)
    return a is b
