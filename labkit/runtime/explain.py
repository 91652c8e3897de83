"""An inspected step in words and tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.data.display import Table, text
from labkit.engine.formula import Part
from labkit.engine.patterns import unknown
from labkit.engine.regularizers import WeightDecay
from labkit.engine.stages import STAGES
from labkit.engine.step import FILLED_BY, Step, glance, has
from labkit.engine.updater import Updater
from labkit.runtime.blocks import Block
from labkit.runtime.settings import Settings


class Explainer:
    """The display of the steps that run under these settings. `updaters` are by parameter."""

    def __init__(self, settings: Settings, updaters: dict[str, Updater]) -> None:
        self.settings, self.updaters = settings, updaters

    def overview(self, step: Step) -> Table:
        return overview(step)

    def explain(self, step: Step, stage: str) -> Table:
        return explain(step, stage, self.settings, self._used_in(step))

    def follow_sample(self, step: Step, row: int) -> Table:
        return follow_sample(step, row)

    def follow_weight(self, step: Step, name: str, index: int | tuple[int, ...]) -> Table:
        return follow_weight(step, name, index, self._used_in(step).get(name))

    def _used_in(self, step: Step) -> dict[str, Updater]:
        return {name: self.updaters[name] for name in glance(step, "updates", ())}


def overview(step: Step) -> Table:
    rows: list[list[Any]] = []
    for field in step.filled:
        if summary := _summary(field, glance(step, field)):
            stage = FILLED_BY[field]
            rows.append(["" if stage in (row[0] for row in rows) else stage, field, summary])
    rate = "" if step.lr is None else f", lr {text(float(step.lr))}"
    title = f"Step {step.iteration} (epoch {step.epoch}{rate}), after {step.stage!r}"
    return Table(title, "", ["stage", "field", "holds"], rows)


def explain(step: Step, stage: str, settings: Settings, updaters: dict[str, Updater]) -> Table:
    known = [name for name, _ in settings.stages]
    if stage not in known:
        raise unknown("stage", stage, known)
    if step.stage is None or known.index(stage) > known.index(step.stage):
        return Table(
            stage, f"This stage has not run yet: the last one done is {step.stage!r}.", [], []
        )
    spec, filled_by = STAGES.get(stage), step.details.filled_by or {}
    doc = spec.function.__doc__ if spec else "A stage of your own."
    note = "\n".join([doc or "", *_formulas(stage, settings, updaters)])
    fields = spec.fills if spec else [field for field, by in filled_by.items() if by == stage]
    if not any(has(step, field) for field in fields):
        return Table(stage, note, [], [])
    if stage == "weight":
        return _weighing(step, note)
    if stage == "metrics":
        counts = step.details.counts
        rows = [[name, *counts.get(name, (None, None)), v] for name, v in step.metrics.items()]
        return Table(stage, note, ["metric", "sum", "divided by", "value"], rows)
    if spec and spec.source:
        before, after = glance(step, spec.source), glance(step, fields[0])
        columns = ["parameter", f"norm of {spec.source}", f"norm of {fields[0]}"]
        rows = [[name, _norm(before.get(name)), _norm(value)] for name, value in after.items()]
        return Table(stage, note, columns, rows)
    rows = [
        [name, _shape(tensor), *_statistics(tensor)]
        for field in fields
        for name, tensor in _named(field, glance(step, field))
    ]
    return Table(stage, note, ["tensor", "shape", "mean", "std", "min", "max"], rows)


def follow_sample(step: Step, row: int) -> Table:
    total = step.loss.item()
    if not -step.details.rows <= row < step.details.rows:
        raise IndexError(
            f"This batch has the rows 0 to {step.details.rows - 1}, so there is no row {row}."
        )
    rows: list[list[Any]] = []
    for name, share in step.details.shares.items():
        losses = step.losses[name].cpu().double()
        factors = (step.sample_weights.get(name), share.class_weights, share.mask)
        given, classed, mask = (_per_element(factor, losses)[row] for factor in factors)
        weights = _per_element(step.weights[name], losses)[row]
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


def follow_weight(step: Step, name: str, index: Any, updater: Updater | None) -> Table:
    before = step.details.before or step.parameters
    if name not in before:
        raise unknown("parameter", name, before)
    shape = tuple(before[name].shape)
    try:
        at = tuple(index) if isinstance(index, (tuple, list)) else np.unravel_index(index, shape)
        at = tuple(map(int, at))
        old = before[name][at].item()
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
    gradients = glance(step, "gradients") or step.gradients  # too early, it names the stage
    for field, label in labels.items():
        value = glance(step, field, {}).get(name)
        if field == "updater_state":
            for key, part in (value or {}).items():
                if isinstance(part, Tensor) and (part.shape == shape or part.ndim == 0):
                    part = part[at if part.ndim else ()].item()
                if isinstance(part, (int, float, complex)):
                    rows.append(["update", f"state.{key}", part])
        elif value is not None:
            rows.append([FILLED_BY[field], label, value[at].item()])
            if field == "changes":
                rows.append(["apply", "new value", glance(step, "parameters")[name][at].item()])
    note = "" if updater is None else f"{updater._heading()}\n{updater.formula}"
    if name not in gradients:
        note = "It has no gradient in this step: it is frozen, outside train_only, or was not used."
    return Table(f"{name}{list(at)}", note, ["stage", "what", "value"], rows)


def _weighing(step: Step, note: str) -> Table:
    rows: list[list[Any]] = []
    for name, share in step.details.shares.items():
        value, losses = step.output_losses[name].item(), step.losses[name]
        divisor = 1.0 if share.summed else float(share.divisor)
        counted = f"{int(_per_element(share.mask, losses).sum())} of {losses.numel()}"
        weight = float(share.loss_weight)
        rows.append([name, counted, value * divisor, divisor, value, weight, value * weight])
    if step.penalty != 0:
        rows.append(["penalty", *[None] * 5, step.penalty.item()])
    rows.append(["loss", *[None] * 5, step.loss.item()])
    columns = ["output", "unmasked", "weighted sum", "divisor", "output loss", "loss weight"]
    return Table("weight", note, [*columns, "share"], rows)


def _formulas(stage: str, settings: Settings, updaters: dict[str, Updater]) -> list[str]:
    by_stage: dict[str, Sequence[Part]] = {
        "clip": [settings.clip] if settings.clip else [],
        "regularize": [p for p in settings.regularization if not isinstance(p, WeightDecay)],
        "update": list(dict.fromkeys(updaters.values())),
        "decay": [p for p in settings.regularization if isinstance(p, WeightDecay)],
        "average": [settings.average] if settings.average else [],
    }
    parts = by_stage.get(stage)
    if stage in STAGES and stage in settings.custom_stages:
        return ["A stage of your own stands in for it."]
    if parts == []:
        return ["Nothing is set for it, so it changes nothing."]
    lines = [f"{part._heading()}\n{part.formula}" for part in parts or ()]
    if stage == "decay" and any(updater.lr is None for updater in updaters.values()):
        lines.append("lr is 1 under an updater that has no rate.")
    return lines


def _per_element(factor: Tensor | None, losses: Tensor) -> Tensor:
    """A weight or a mask for every element of the losses."""
    if factor is None:
        return torch.ones(losses.shape, dtype=torch.float64)
    shape = factor.shape[: losses.ndim] + (1,) * (losses.ndim - factor.ndim)
    return factor.cpu().double().reshape(shape).expand(losses.shape)


def _named(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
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
    if list(STAGES).index(FILLED_BY[field]) >= list(STAGES).index("backward"):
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


class Blocks(tuple[Block, ...]):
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
