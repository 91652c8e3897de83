"""Which metrics each output has, what they are called, and their value on one batch."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from labkit.engine.patterns import name_of
from labkit.engine.scoring.losses import Loss, Term, resolve_loss
from labkit.engine.scoring.measures import (
    ModelMetric,
    WholeSetMetric,
    is_stateful,
    of_loss,
    plain_loss,
    resolve_name,
    unmasked_rows,
    weight_keyword,
)
from labkit.engine.scoring.objective import BARE, Head, Objective, per_output
from labkit.engine.step import Step
from labkit.engine.values import align, divide, no_grad, readable, widen

RESERVED = ("loss", "val_loss", "penalty", "lr", "iteration")


class Metric:
    """One column of the history: a weighted mean, or what an object with state computes."""

    def __init__(self, name: str, given: Any, head: Head, weighted: bool, objective: Any) -> None:
        self.name, self.given, self.head, self.weighted = name, given, head, weighted
        self.finish: Callable[[float], float] | None = None
        self.has_state = is_stateful(given)
        self.whole_set = isinstance(given, WholeSetMetric)
        self.device = objective.device
        if self.has_state:
            self.keyword = weight_keyword(given) if weighted else ""
            self._scratch = self.fresh()
        elif isinstance(given, str):
            self.measure, self.finish = resolve_name(given)
        elif not isinstance(given, (Term, WholeSetMetric)):
            self.measure = of_loss(resolve_loss(given, objective.device, objective.dtype))

    def count(self, step: Step) -> tuple[Any, Any]:
        """The sum of this batch's weighted values, and the sum of their weights."""
        head = self.head
        if isinstance(head.loss, Term):
            with torch.enable_grad():  # it may differentiate
                values = head.losses(step).detach()
            share = head.share(step, widen(values))
            weights, mask = share.weights if self.weighted else None, share.mask
        else:
            values, mask = self.measure(head.loss, head.name, head.pair(step))
            weights = self._weights(step) if self.weighted else None
        if mask is None and weights is None:
            total = values.count_nonzero() if values.dtype == torch.bool else widen(values).sum()
            return total, values.numel()
        values = values if values.dtype == torch.float64 else values.float()
        if mask is not None:
            mask = align(mask, values, "mask", self.name)
            values = torch.where(mask, values, 0)
        if weights is not None:
            weights = align(weights, values, "weight", self.name)
        counted: Any = mask if weights is None else weights if mask is None else weights * mask
        return (values * counted).sum(), counted.expand_as(values).sum()

    def value(self, total: Any, weight: Any) -> Any:
        if isinstance(total, Tensor):  # it stays on its device until someone looks
            return divide(total, weight)
        mean = total / weight if weight else math.nan
        return self.finish(mean) if self.finish else mean

    def sample(self, step: Step) -> tuple[Any, ...]:
        assert isinstance(self.head.loss, Loss)
        weights = self._weights(step)
        if self.weighted and weights is None:
            weights = torch.ones(step._rows, device=self.device)
        return unmasked_rows(
            self.given, self.head.loss, self.head.name, self.head.pair(step), weights
        )

    def fresh(self) -> Any:
        """A copy with no state yet. The user's own object is never updated."""
        metric = copy.deepcopy(self.given)
        metric.reset()
        return metric.to(self.device) if isinstance(metric, torch.nn.Module) else metric

    def feed(self, metric: Any, samples: list[tuple[Any, ...]]) -> bool:
        """Update an object, and tell whether there was anything to count."""
        samples = [sample for sample in samples if len(sample[0])]
        for output, target, *weights in samples:
            metric.update(output, target, **dict(zip([self.keyword], weights)))
        return bool(samples)

    def compute(self, metric: Any) -> float:
        return self.number(metric.compute())

    def on_batch(self, samples: list[tuple[Any, ...]]) -> float:
        self._scratch.reset()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # one batch may well lack a class
            return self.compute(self._scratch) if self.feed(self._scratch, samples) else math.nan

    def number(self, value: Any) -> float:
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            came = tuple(value.shape) if hasattr(value, "shape") else type(value).__name__
            raise ValueError(
                f"The metric {self.name!r} gave {came}, but a metric is one number. Have it "
                "average over classes, or make a metric for each."
            ) from None

    def _weights(self, step: Step) -> Tensor | None:
        if not self.weighted:
            return None
        share = step._shares.get(self.head.name)
        weights = step.sample_weights.get(self.head.name) if share is None else share.weights
        return None if weights is None else weights.detach()


class Metrics:
    def __init__(self, objective: Objective, plain: Any, weighted: Any) -> None:
        self.objective, self.given = objective, (plain, weighted)
        self.of_model: list[ModelMetric] = []
        for setting in self.given:
            for listed in setting.values() if isinstance(setting, Mapping) else [setting]:
                for metric in _as_list(listed):
                    _check(metric)
                    if isinstance(metric, ModelMetric):
                        self.of_model.append(metric)
        self._bound: dict[tuple[str, ...], tuple[dict[str, str], list[Metric]]] = {}

    def bound(self, step: Step) -> tuple[dict[str, str], list[Metric]]:
        """The column of each output's loss, where there are several; and the metrics."""
        names = tuple(step.outputs)
        if names not in self._bound:
            self._bound[names] = self._bind(step)
        return self._bound[names]

    def measure(self, step: Step) -> dict[str, Any]:
        with no_grad():
            return self._measure(step)

    def _measure(self, step: Step) -> dict[str, Any]:
        values = {}
        for metric in self.bound(step)[1]:
            if metric.has_state or metric.whole_set:
                if metric.has_state or not step.training:
                    samples = step._samples[metric.name] = [metric.sample(step)]
                    if metric.has_state and step.training:
                        values[metric.name] = metric.on_batch(samples)
                continue
            total, weight = metric.count(step)
            if readable(total):
                total, weight = total.item(), float(weight)
            step._counts[metric.name] = total, weight
            values[metric.name] = metric.value(total, weight)
        return values

    def _bind(self, step: Step) -> tuple[dict[str, str], list[Metric]]:
        heads = self.objective.heads(step)
        outputs = [name for name, value in step.outputs.items() if isinstance(value, Tensor)]
        several = len({*outputs, *(head.name for head in heads)}) > 1
        columns = {head.name: f"{head.name}_loss" for head in heads} if several else {}
        columns = {name: column + "_1" * (column in RESERVED) for name, column in columns.items()}
        judged = [head for head in heads if isinstance(head.loss, Loss)]
        if not judged:  # terms alone train the model, but an output with a target can be judged
            judged = [Head(name, plain_loss(name)) for name in outputs if name in step.targets]
        taken, metrics = {*RESERVED, *columns.values()}, []

        def add(given: Any, head: Head, weighted: bool, prefix: str) -> None:
            stem = given if isinstance(given, str) else name_of(given)
            name = stem = prefix + "weighted_" * weighted + stem
            for number in range(1, len(taken) + 2):
                if name not in taken:
                    break
                name = f"{stem}_{number}"
            taken.add(name)
            if isinstance(given, Term):
                head = Head(head.name, given)
            metrics.append(Metric(name, given, head, weighted, self.objective))

        names = [*step.outputs, *self.objective.terms]
        for head in judged:
            for weighted, setting in enumerate(self.given):
                listed = [m for m in _as_list(setting) if not isinstance(m, Term)]
                if isinstance(setting, Mapping):
                    listed = _as_list(per_output(setting, names, "metrics").get(head.name))
                for given in listed:
                    if not isinstance(given, ModelMetric):
                        add(given, head, bool(weighted), f"{head.name}_" * (len(outputs) > 1))
        for weighted, setting in enumerate(self.given):
            for given in _as_list(setting):
                if isinstance(given, Term):  # it takes the mask of the only output, if one it is
                    add(
                        given,
                        heads[0] if len(heads) == 1 else Head(BARE, given),
                        bool(weighted),
                        "",
                    )
                elif not judged and not isinstance(given, ModelMetric):
                    raise ValueError(
                        "A metric needs an output with a target, and there is none. For a figure "
                        "of the whole step, put an lk.Term in metrics=."
                    )
        return columns, metrics


def _as_list(given: Any) -> list[Any]:
    if given is None or isinstance(given, Mapping):
        return []
    return list(given) if isinstance(given, (list, tuple)) else [given]


def _check(metric: Any) -> None:
    if isinstance(metric, str):
        resolve_name(metric)
    elif isinstance(metric, type) or not (
        callable(metric)
        or is_stateful(metric)
        or isinstance(metric, (Term, WholeSetMetric, ModelMetric))
    ):
        raise TypeError(
            "A metric is a name, a function of (output, target), or an object with update, compute "
            f"and reset, not a {type(metric).__name__}. For several outputs give a dict by name."
        )
