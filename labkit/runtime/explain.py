"""An inspected step in words and tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.engine.patterns import unknown
from labkit.engine.regularizers import WeightDecay
from labkit.engine.stages import STAGES
from labkit.engine.step import FIELDS, FILLED_BY
from labkit.runtime.table import Table, text

SOURCES = {
    "clip": "gradients",
    "regularize": "clipped",
    "update": "regularized",
    "decay": "updates",
}


def overview(step: Any) -> Table:
    rows: list[list[Any]] = []
    for field in step.filled:
        if summary := _summary(field, getattr(step, field)):
            stage = FILLED_BY[field]
            rows.append(["" if stage in (row[0] for row in rows) else stage, field, summary])
    rate = "" if step.lr is None else f", lr {text(float(step.lr))}"
    title = f"Step {step.iteration} (epoch {step.epoch}{rate}), after {step.stage!r}"
    return Table(title, "", ["stage", "field", "holds"], rows)


def explain(step: Any, stage: str) -> Table:
    known = [name for name, _ in step._settings.stages]
    if stage not in known:
        raise unknown("stage", stage, known)
    if known.index(stage) > known.index(step.stage):
        return Table(
            stage, f"This stage has not run yet: the last one done is {step.stage!r}.", [], []
        )
    doc = STAGES[stage].__doc__ if stage in STAGES else "A stage of your own."
    note = "\n".join([doc or "", *_formulas(step, stage)])
    fields = FIELDS.get(stage) or [f for f, by in step._filled_by.items() if by == stage]
    if not set(fields) & set(vars(step)):
        return Table(stage, note, [], [])
    if stage == "weight":
        return _weighing(step, note)
    if stage == "metrics":
        counts = step._counts
        rows = [[name, *counts.get(name, (None, None)), v] for name, v in step.metrics.items()]
        return Table(stage, note, ["metric", "sum", "divided by", "value"], rows)
    if stage in SOURCES:
        before, after = getattr(step, SOURCES[stage]), getattr(step, fields[0])
        columns = ["parameter", f"norm of {SOURCES[stage]}", f"norm of {fields[0]}"]
        rows = [[name, _norm(before.get(name)), _norm(value)] for name, value in after.items()]
        return Table(stage, note, columns, rows)
    rows = [
        [name, _shape(tensor), *_statistics(tensor)]
        for field in fields
        for name, tensor in _named(field, vars(step).get(field))
    ]
    return Table(stage, note, ["tensor", "shape", "mean", "spread", "least", "most"], rows)


def follow_sample(step: Any, row: int) -> Table:
    total = step.loss.item()
    if not -step._rows <= row < step._rows:
        raise IndexError(
            f"This batch has the rows 0 to {step._rows - 1}, so there is no row {row}."
        )
    rows: list[list[Any]] = []
    for name, share in step._shares.items():
        losses = step.losses[name].cpu().double()
        factors = (step.sample_weights.get(name), share.class_weights, share.mask)
        given, classed, mask = (_spread(factor, losses)[row] for factor in factors)
        weights = _spread(step.weights[name], losses)[row]
        weighted = torch.where(mask != 0, losses[row] * weights, 0).sum().item()
        divisor = 1.0 if share.summed else float(share.divisor)
        part = share.loss_weight * weighted / divisor if divisor else 0.0
        raw = losses[row].nansum().item() if (mask == 0).any() else losses[row].sum().item()
        counted = f"{int(mask.sum())} of {mask.numel()}"
        rows.append([name, raw, counted, given.mean().item(), classed.mean().item(), weighted])
        rows[-1] += [divisor, float(share.loss_weight), part]
    part = sum(cells[-1] for cells in rows)
    place = "" if step.indices is None else f" (row {int(step.indices[row])} of the data)"
    note = (
        "share = loss weight x weighted loss / divisor. Losses are summed over the row's elements, "
        f"and weights averaged.\nIts share is {text(part)} of this step's loss of {text(total)}."
    )
    columns = ["output", "raw loss", "unmasked", "sample weight", "class weight", "weighted loss"]
    return Table(f"Sample {row}{place}", note, [*columns, "divisor", "loss weight", "share"], rows)


def follow_weight(step: Any, name: str, index: Any) -> Table:
    if name not in step.parameters:
        raise unknown("parameter", name, step.parameters)
    shape = tuple(step.parameters[name].shape)
    try:
        at = tuple(index) if isinstance(index, (tuple, list)) else np.unravel_index(index, shape)
        at = tuple(map(int, at))
        old = step._parameters_before[name][at].item()
    except (IndexError, ValueError, RuntimeError):
        raise IndexError(
            f"{name!r} has the shape {shape}, so {index!r} is no weight of it."
        ) from None
    rows: list[list[Any]] = [["", "old value", old]]
    labels = {
        "gradients": "gradient",
        "clipped": "clipped",
        "regularized": "with penalty",
        "updater_state": "",
        "updates": "update",
        "decayed": "with decay",
        "changes": "change",
        "averages": "average",
    }
    step.gradients  # noqa: B018 - too early, it says which stage is needed
    for field, label in labels.items():
        value = vars(step).get(field, {}).get(name)
        if field == "updater_state":
            for key, part in (value or {}).items():
                if isinstance(part, Tensor) and (part.shape == shape or part.ndim == 0):
                    part = part[at if part.ndim else ()].item()
                if isinstance(part, (int, float, complex)):
                    rows.append(["update", f"state.{key}", part])
        elif value is not None:
            rows.append([FILLED_BY[field], label, value[at].item()])
            if field == "changes":
                rows.append(["apply", "new value", step.parameters[name][at].item()])
    updater = vars(step).get("_updaters", {}).get(name)
    note = "" if updater is None else f"{updater._heading()}\n{updater.formula}"
    if name not in step.gradients:
        note = "It has no gradient in this step: it is frozen, outside train_only, or was not used."
    return Table(f"{name}{list(at)}", note, ["stage", "what", "value"], rows)


def _weighing(step: Any, note: str) -> Table:
    rows: list[list[Any]] = []
    for name, share in step._shares.items():
        value, losses = step.output_losses[name].item(), step.losses[name]
        divisor = 1.0 if share.summed else float(share.divisor)
        counted = f"{int(_spread(share.mask, losses).sum())} of {losses.numel()}"
        weight = float(share.loss_weight)
        rows.append([name, counted, value * divisor, divisor, value, weight, value * weight])
    if step.penalty != 0:
        rows.append(["penalty", *[None] * 5, step.penalty.item()])
    rows.append(["loss", *[None] * 5, step.loss.item()])
    columns = ["output", "unmasked", "weighted sum", "divisor", "output loss", "loss weight"]
    return Table("weight", note, [*columns, "share"], rows)


def _formulas(step: Any, stage: str) -> list[str]:
    settings = step._settings
    parts = {
        "clip": [settings.clip] if settings.clip else [],
        "regularize": [p for p in settings.regularization if not isinstance(p, WeightDecay)],
        "update": list(dict.fromkeys(vars(step).get("_updaters", {}).values())),
        "decay": [p for p in settings.regularization if isinstance(p, WeightDecay)],
        "average": [settings.average] if settings.average else [],
    }.get(stage)
    if stage in STAGES and dict(settings.stages)[stage] is not STAGES[stage]:
        return ["A stage of your own stands in for it."]
    if parts == []:
        return ["Nothing is set for it, so it changes nothing."]
    return [f"{part._heading()}\n{part.formula}" for part in parts or ()]


def _spread(factor: Tensor | None, losses: Tensor) -> Tensor:
    """A weight or a mask for every element of the losses."""
    if factor is None:
        return torch.ones(losses.shape, dtype=torch.float64)
    shape = factor.shape[: losses.ndim] + (1,) * (losses.ndim - factor.ndim)
    return factor.cpu().double().reshape(shape).expand(losses.shape)


def _named(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, (dict, tuple, list)):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named(f"{name}[{key!r}]", part)


def _summary(field: str, value: Any) -> str:
    if field == "updater_state":
        keys = dict.fromkeys(key for state in value.values() for key in state)
        return f"{', '.join(keys)} for {_count(len(value), 'parameter')}"
    if field in ("metrics", "output_losses"):
        return ", ".join(f"{name} {text(float(number))}" for name, number in value.items())
    if isinstance(value, Tensor):
        return text(value.item()) if value.ndim == 0 else _shape(value)
    tensors = [tensor for _, tensor in _named(field, value)]
    if not tensors:
        return ""
    if field in ("activations", "activation_gradients"):
        return _count(len(tensors), "layer")
    if list(FIELDS).index(FILLED_BY[field]) >= list(FIELDS).index("backward"):
        norm = sum((_norm(tensor) or 0) ** 2 for tensor in tensors) ** 0.5
        return f"{_count(len(tensors), 'parameter')}, norm {text(norm)}"
    named = value.items() if isinstance(value, dict) else enumerate(value)
    return ", ".join(f"{key} {_shape(part)}" for key, part in named if isinstance(part, Tensor))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _shape(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().to_dense()
    return (tensor.abs() if tensor.is_complex() else tensor).double()


def _norm(tensor: Tensor | None) -> float | None:
    return None if tensor is None else float(_real(tensor).norm())


def _statistics(tensor: Tensor) -> list[float | None]:
    if tensor.numel() == 0:
        return [None] * 4
    values = _real(tensor)
    return [float(v) for v in (values.mean(), values.std(correction=0), values.min(), values.max())]


class Blocks(tuple[Any, ...]):
    """A lab's updater blocks. They display as a table, with a row for each member."""

    def _table(self) -> Table:
        def span(numbers: range) -> str:
            return f"{numbers.start}:{numbers.stop}"

        rows: list[list[Any]] = []
        for number, block in enumerate(self):
            for member in block.members:
                state = ", ".join(key for key in block.state_of(member) if key != "t")
                shared = [block.updater._heading(), f"{state} at {span(block.state_range)}"]
                shared[1] = shared[1] if block.state_range else state
                rows.append([number, member.name, _shape(member.parameter), span(member.range)])
                rows[-1] += [block.counts[member.name]]
                rows[-1] += shared if member is block.members[0] else ["", ""]
        columns = ["block", "member", "shape", "range", "updates", "updater", "state"]
        return Table(_count(len(self), "block"), "", columns, rows)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()
