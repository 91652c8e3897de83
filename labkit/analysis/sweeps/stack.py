"""The models of a group as one: every tensor gains a first axis, with a row for each run."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.analysis.sweeps import likeness
from labkit.data.batches import Batch
from labkit.data.trees import leaves, map_tree
from labkit.engine.step import Step
from labkit.runtime.metrics import Metric
from labkit.runtime.model_tensors import ModelTensors, copy_model
from labkit.runtime.parts import Parts
from labkit.runtime.plan import plain_plan, run_stages
from labkit.runtime.state import TrainState

Tensors = dict[str, Tensor]
_OBJECTIVE = ("loss", "metrics", "weighted_metrics")


class Unsuited(Exception):
    """The group cannot train together after all. The message says why."""


class Batches(NamedTuple):
    batch: Batch
    stacked: bool  # a row for each run, or else one batch for all


class Measured(NamedTuple):
    """What the stages up to `metrics` found. Each tensor has a value for each run."""

    losses: Tensors  # by output
    divisors: dict[str, Any]
    counts: dict[str, tuple[Any, Any]]  # each metric's numerator and divisor
    rows: int


class Stack:
    """A copy of the first model runs the engine's stages under vmap. No lab is touched."""

    def __init__(self, states: Sequence[TrainState]) -> None:
        first = states[0]
        self.members = first.parts.layout.members
        self.model = copy_model(first.model, {})
        self.tensors = ModelTensors(self.model)
        if not any(self.tensors.modes.values()):
            self.model.train()
        self._modes = first.tensors.modes
        # Penalties and loss weights differ from run to run, and are added outside.
        settings = dataclasses.replace(
            first.parts.settings,
            **{name: copy.deepcopy(getattr(first.settings, name)) for name in _OBJECTIVE},
            regularization=(),
            loss_weights=None,
            average=None,
        )
        self.parts = Parts(self.model, settings)
        self._plan = plain_plan(self.parts)
        self.parts.objective.training_batches = first.parts.objective.training_batches

        own = {name: t for name, t in self.tensors.tensors().items() if t is not None}
        names = {id(tensor): name for name, tensor in reversed(own.items())}
        self.same_as = {name: names[id(tensor)] for name, tensor in own.items()}
        self._slots: list[tuple[Any, str, Tensor, str]] = [
            (table, key, tensor, names[id(tensor)])
            for module in self.model.modules()
            for table in (module._parameters, module._buffers)
            for key, tensor in table.items()
            if tensor is not None
        ]
        held = [state.tensors.tensors() for state in states]
        with torch.no_grad():
            stacked = {
                n: torch.stack(list(leaves([each[n] for each in held]))) for n in names.values()
            }
        self.parameters = self.flatten(stacked)  # [runs, all the weights that train]
        self.trained = {n: v.requires_grad_() for n, v in self.views(self.parameters).items()}
        self.frozen = {n: stacked[n] for n in self.tensors.parameters if n not in self.members}
        self.buffers = {n: v for n, v in stacked.items() if n not in self.tensors.parameters}

        self.columns: dict[str, str] = {}  # of each output's loss, where there are several
        self.metrics: list[Metric] = []
        self.last_step: Step
        self._fingerprint = self._take_fingerprint()

    def views(self, flat: Tensor) -> Tensors:
        """By name, the parts of a [runs, weights] buffer, each [runs, *the parameter's shape]."""
        return {
            name: flat[:, member.start : member.stop].view(-1, *member.parameter.shape).detach()
            for name, member in self.members.items()
        }

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        members = sorted(self.members.values(), key=lambda member: member.start)
        return torch.cat([tensors[m.name].reshape(-1, len(m.range)) for m in members], 1)

    def measure(
        self, tensors: Tensors, batches: Batches, iteration: int, epoch: int, training: bool
    ) -> Measured:
        """Walk every run from `feed` to `metrics`, in one pass."""
        names, arrays, found = list(tensors), list(leaves(batches.batch)), []

        def one_run(*given: Tensor) -> tuple[Tensor, ...]:
            rest = iter(given[len(names) :] if batches.stacked else arrays)
            batch = map_tree(lambda _: next(rest), batches.batch)
            own = dict(zip(names, given))
            found.append(self.measure_one(own, batch, iteration, epoch, training))
            return tuple(leaves(found))

        results = iter(torch.vmap(one_run)(*tensors.values(), *arrays * batches.stacked))
        measured: Measured = map_tree(lambda _: next(results), found[0])
        return measured

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                self.model.eval()
                yield
        finally:
            self.model.train()
            self.tensors.set_modes(self._modes)

    def check_unchanged(self) -> None:
        if self._take_fingerprint() != self._fingerprint:
            raise Unsuited("Its model, loss or metrics keep state of their own as they run.")

    def measure_one(
        self, tensors: Tensors, batch: Batch, iteration: int, epoch: int, training: bool
    ) -> Measured:
        """Walk one run from `feed` to `metrics`. Its tensors have no axis of runs."""
        step = self.parts.new_step(iteration, epoch, batch, training)
        step.parameters = {name: tensors[name] for name in self.tensors.parameters}
        try:
            for table, key, _, name in self._slots:
                table[key] = tensors[name]
            # A term that reads what is not yet known for each run must fail, not read another's.
            del step.lr
            run_stages(self._plan.through("weight"), step)
            del step.loss, step.penalty
            self._plan["metrics"](step)
            if any(table[key] is not tensors[name] for table, key, _, name in self._slots):
                raise Unsuited("Its model replaces a buffer or a parameter as it runs.")
        finally:
            for table, key, own, _ in self._slots:
                table[key] = own
        self.last_step = step
        self.columns, self.metrics = self.parts.metrics.bound(step)
        divisors = {name: share.divisor for name, share in step.details.shares.items()}
        return Measured(step.output_losses, divisors, step.details.counts, step.details.rows)

    def _take_fingerprint(self) -> Any:
        objective = [getattr(self.parts.settings, name) for name in _OBJECTIVE]
        return likeness.of_model(self.model), likeness.of_value(objective)
