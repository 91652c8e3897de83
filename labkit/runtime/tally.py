"""Figures over an epoch or an evaluation: numerators and divisors add up, and are divided last."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from labkit.data.trees import join_trees, leaves, map_tree
from labkit.engine.step import Step

Row = dict[str, float]


class Figures(NamedTuple):
    """What one step reports. On an accelerator these stay tensors until `read_all`."""

    loss: Any
    penalty: Any
    rows: int
    lr: float | None
    outputs: list[tuple[Any, ...]]  # name, column, value, divisor, is a sum, loss weight
    counts: dict[str, tuple[Any, Any]]
    values: dict[str, Any]
    metrics: list[Any]
    altered: bool  # the user's code may have made the loss other than the sum of its parts


def figures_of(step: Step, altered: bool) -> Figures:
    if "loss" not in vars(step):  # a step from given gradients
        return Figures(None, None, 0, step.lr, [], {}, {}, [], False)
    engine, loss = step._engine, step.loss.detach()
    columns, metrics = engine.metrics.bound(step)
    outputs = []
    for name, share in step._shares.items():
        value, divisor = step.output_losses[name], share.divisor
        value = loss if value is step.loss else value.detach()
        divisor = divisor.detach() if isinstance(divisor, Tensor) else divisor
        outputs.append((name, columns.get(name), value, divisor, share.summed, share.loss_weight))
    penalty = step.penalty.detach() if engine.regularization.penalties else None
    values = map_tree(Tensor.detach, step.metrics) if altered else step.metrics
    return Figures(
        loss, penalty, step._rows, step.lr, outputs, step._counts, values, metrics, altered
    )


def read_all(pending: list[Figures]) -> list[Figures]:
    """Fetch the figures of many steps from their device with one wait."""
    tensors = [tensor for tensor in leaves(pending) if not tensor.is_cpu]
    if not tensors:
        return pending
    dtype = torch.float32 if tensors[0].device.type == "mps" else torch.float64
    numbers = iter(
        torch.stack([t.reshape(()).to(tensors[0].device, dtype) for t in tensors]).tolist()
    )
    return list(map_tree(lambda tensor: tensor if tensor.is_cpu else next(numbers), pending))


class Tally:
    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = copy.deepcopy(state) or {"outputs": {}, "means": {}, "objects": {}}
        # By output: its column, numerator, weighted numerator, divisor, and whether it is a sum.
        self.outputs: dict[str, list[Any]] = state["outputs"]
        self.means: dict[str, list[float]] = state["means"]  # numerator and divisor
        self._stored: dict[str, Any] = state["objects"]  # until their metrics are known again
        self._objects: dict[str, tuple[Any, Any]] = {}  # the user's metric, and our copy
        self._samples: dict[str, list[Any]] = {}
        self._metrics: list[Any] = []

    def add(self, figures: Figures) -> Row:
        """Count a step, and return its own row."""
        loss, penalty, rows, _, outputs, counts, values, metrics, altered = figures
        if loss is None:
            return {"loss": math.nan}
        row = {"loss": float(loss)}
        rest = row["loss"]
        for name, column, value, divisor, summed, loss_weight in outputs:
            value, divisor = float(value), float(divisor)
            numerator = value if summed else value * divisor
            sums = self.outputs.setdefault(name, [column, 0.0, 0.0, 0.0, summed])
            sums[:] = (
                column,
                sums[1] + numerator,
                sums[2] + loss_weight * numerator,
                sums[3] + divisor,
                summed,
            )
            rest -= loss_weight * value
            if column:
                row[column] = value
        if penalty is not None:
            row["penalty"] = float(penalty)
            rest -= row["penalty"]
            self._count("penalty", row["penalty"] * rows, rows)
        if altered and (not outputs or abs(rest) > 1e-6 * abs(row["loss"]) or "loss" in self.means):
            self._count("loss", rest * rows, rows)
        self._metrics = metrics
        for metric in metrics:
            if metric.name in counts:
                total, weight = map(float, counts[metric.name])
                self._count(metric.name, total, weight)
                row[metric.name] = metric.value(total, weight)
            else:
                row |= {c: float(values[c]) for c in metric.columns.values() if c in values}
        for name, value in values.items() if altered else ():  # what a stage of the user's added
            if name not in row:
                row[name] = float(value)
                self._count(name, row[name] * rows, rows)
        return row

    def feed(self, step: Step) -> None:
        """Give a whole step's samples to the metrics that need more than sums."""
        for metric in step._engine.metrics.bound(step)[1]:
            samples = step._samples.get(metric.name, [])
            if metric.whole_set:
                self._samples.setdefault(metric.name, []).extend(samples)
            elif samples:
                given, own = self._objects.get(metric.name, (None, None))
                if given is not metric.given:
                    own = metric.fresh()
                    if metric.name in self._stored:
                        _implant(own, self._stored.pop(metric.name), metric.device)
                    self._objects[metric.name] = metric.given, own
                self._count(metric.name, *metric.feed(own, samples))

    def result(self) -> Row:
        """NaN stands for a figure with nothing to count."""
        means = {name: total / n if n else math.nan for name, (total, n) in self.means.items()}
        row, parts = {"loss": math.nan}, []
        for column, numerator, weighted, divisor, summed in self.outputs.values():
            if divisor:
                parts.append(weighted / (1 if summed else divisor))
            if column:
                row[column] = numerator / (1 if summed else divisor) if divisor else math.nan
        if parts or (not self.outputs and "loss" in means):
            row["loss"] = sum(parts) + means.get("penalty", 0) + means.get("loss", 0)
        if "penalty" in means:
            row["penalty"] = means["penalty"]
        # Objects name their columns first, as they do in training, where the others do not run.
        computed = {
            metric.name: metric.compute(self._objects[metric.name][1], *self.means[metric.name])
            for metric in self._metrics
            if metric.has_state and metric.name in self._objects
        }
        for metric in self._metrics:
            name = metric.name
            if name in self._samples:
                joined = join_trees(self._samples[name]) if self._samples[name] else [()]
                row |= metric.row(metric.given.fn(*joined)) if len(joined[0]) else metric.blank()
            elif name in computed:
                row |= computed[name]
            elif name in means:
                row[name] = metric.value(*self.means[name])
        known = {*row, *self._objects, *self._stored}
        return row | {name: mean for name, mean in means.items() if name not in known}

    def state_dict(self) -> dict[str, Any]:
        objects = self._stored | {name: _extract(own) for name, (_, own) in self._objects.items()}
        outputs = {name: list(sums) for name, sums in self.outputs.items()}
        return {"outputs": outputs, "means": dict(self.means), "objects": objects}

    def _count(self, name: str, total: float, weight: float) -> None:
        before = self.means.get(name) or (0.0, 0.0)
        self.means[name] = [before[0] + total, before[1] + weight]


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or isinstance(value, (int, float, str, Tensor, np.ndarray, np.generic))


def _inner(metric: Any) -> dict[str, Any]:
    parts = {**getattr(metric, "__dict__", {}), **getattr(metric, "_modules", {})}
    return {
        key: part
        for key, part in parts.items()
        if isinstance(part, (nn.ModuleList, nn.ModuleDict))
        or (hasattr(part, "compute") and hasattr(part, "reset"))
    }


def _extract(metric: Any) -> dict[str, Any]:
    """A metric object's state is its plain attributes, so that a file can hold it."""
    attributes = getattr(metric, "__dict__", {})
    plain = {key: copy.deepcopy(value) for key, value in attributes.items() if _is_plain(value)}
    return {"own": plain, "inner": {key: _extract(part) for key, part in _inner(metric).items()}}


def _implant(metric: Any, state: dict[str, Any], device: torch.device) -> None:
    getattr(metric, "__dict__", {}).update(map_tree(lambda t: t.to(device), state["own"]))
    for key, part in _inner(metric).items():
        if key in state["inner"]:
            _implant(part, state["inner"][key], device)
