"""`Run`: the training interface of a lab. `Lab` adds displays, probes and scale to it."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from torch import nn

from labkit.data.data import Data, as_data, whole_number
from labkit.engine.formula import spell
from labkit.engine.schedules import base_of, has_base
from labkit.journal import checkpoint
from labkit.journal.forks import check_independent, fork_runner
from labkit.journal.stepping import Stepping
from labkit.runtime import evaluation
from labkit.runtime.custom_stages import Listed, Stages
from labkit.runtime.devices import choose_device
from labkit.runtime.executor import Walk
from labkit.runtime.explain import Blocks
from labkit.runtime.hooks import look
from labkit.runtime.inspection import InspectedStep
from labkit.runtime.model_state import copy_model
from labkit.runtime.peaks import peak_of
from labkit.runtime.settings import Settings


class Run(Stepping):
    """The part of a lab that measures, changes and travels."""

    _label: str | None = None  # how a fork came about
    _built_with: Settings

    @property
    def settings(self) -> Mapping[str, Any]:
        """The training settings as they stand. `set` changes them.

        >>> lab.settings["loss"], lab.settings["batch_size"]
        ('mse', 16)
        """
        settings = self._trainer.settings
        updaters = self._engine.updaters
        updater = dict(updaters) if isinstance(settings.updater, Mapping) else updaters["*"]
        given = {
            name: value for name, value in vars(settings).items() if name not in ("lr", "stages")
        }
        return MappingProxyType(given | {"updater": updater})

    @property
    def lr(self) -> float | None:
        """The base rate of the first updater. `set(lr=...)` scales all rates by one factor.

        The base of a plain function is its peak so far, or the top of the warm-up under way.

        >>> lab.set(updater=lk.SGD(lk.schedules.Warmup(0.1, 10)))
        >>> lab.lr, round(lab.step().lr, 3)
        (0.1, 0.01)
        """
        if (rate := self._engine.rate) is None:
            return None
        return base_of(rate) if has_base(rate) else peak_of(rate, self._past())

    @property
    def stages(self) -> Stages:
        """The stages by name. Assign to replace one, or use `insert_after`.

        >>> def double(step):
        ...     step.inputs = 2 * step.inputs
        >>> lab.stages.insert_after("feed", double)
        >>> list(lab.stages)[:3]
        ['feed', 'double', 'forward']
        """
        return Stages(lambda: self._trainer.settings.stages, self._set_stages)

    @property
    def blocks(self) -> Blocks:
        """The updater blocks, which display as a table.

        >>> lab.set(updater={"bias": lk.SGD(0.1), "*": lk.Adam()})
        >>> [block.updater.name for block in lab.blocks]
        ['Adam', 'SGD']
        """
        with self._reading():
            return Blocks(self._engine.layout.blocks)

    def evaluate(self, data: Any = None, *, averaged: bool = True) -> dict[str, float]:
        """The loss and the metrics, in eval mode, on the validation data unless told.

        >>> list(lab.evaluate())
        ['loss']
        """
        own = self.data
        if own is not None:
            data = own.validation if data is None else own._for_evaluation(data)
            if data is None:
                raise ValueError(
                    "This lab has no validation data. Give Data a validation=, or pass what to "
                    "evaluate on, such as lab.evaluate(lab.data)."
                )
            if not isinstance(data, Data) and own._convert is not None:
                data = Data.from_loader(data, batch=own._convert)
        with self._reading():
            return evaluation.evaluate(self._trainer, as_data(data), averaged)

    def predict(self, x: Any = None, *, averaged: bool = True) -> Any:
        """The model's outputs for `x`, in eval mode. Only the model runs, and no other stage.

        >>> lab.predict(torch.zeros(5, 2)).shape
        torch.Size([5, 1])
        """
        data = self.data
        with self._reading():
            outputs = evaluation.predict(self._trainer, data._encode(x) if data else x, averaged)
        return data._decode(outputs, x, self._engine.objective.kinds()) if data else outputs

    def averaged_model(self) -> nn.Module:
        """A copy of the model with the averaged parameters; without `Average`, with its own.

        >>> lab.averaged_model() is lab.model
        False
        """
        with self._reading(), self._engine.averages.in_place():
            model = copy_model(self.model, {})
        return model if self.model.training else model.eval()

    def set(self, **changes: Any) -> None:
        """Change `lr`, `batch_size` or any training setting of `Lab`, and record the edit.

        The updater keeps its state where the rule stays the same. An open step is walked again
        with the new settings, to where it stood.

        >>> lab.set(lr=0.01, clip=lk.Clip(norm=1.0))
        >>> lab.lr
        0.01
        """
        label = "; ".join(f"{name}={spell(value)}" for name, value in changes.items())
        timeline = self._runner.timeline
        budget = whole_number(changes.pop("snapshot_bytes", timeline.budget), "snapshot_bytes", 0)
        device = choose_device(changes.pop("device", None))
        if "stages" in changes:
            raise ValueError("Stages are changed through lab.stages.")
        if changes.get("batch_size", 1) is None:
            raise ValueError("batch_size must be a whole number of at least 1, not None.")
        if changes:
            settings = self._trainer.settings
            if changes.get("lr") is not None and "updater" in changes:
                settings = settings.changed(updater=changes.pop("updater"))
            if changes.get("lr") is not None:
                settings = settings.with_peak_as_base(self._past())
            self._reconfigure(settings.changed(**changes), label)
        if device is not None:
            self.model.to(device)
        if device is not None or budget != timeline.budget:
            with self._changing(), self._runner.suspended():
                timeline.resize(budget)

    def peek(self) -> InspectedStep:
        """The next step, walked to its end and then undone. No watcher fires.

        >>> lab.peek().iteration, lab.iteration
        (0, 0)
        """
        with self._runner.session(), self._runner.suspended():
            walk = Walk(self._trainer, inspected=True)
            try:
                walk.run()
            finally:
                walk.undo()
        return walk.shown

    def rewind(self, iteration: int) -> None:
        """Go to the state after that many steps, back or forth, bit for bit. 0 starts over.

        The settings are then as they were in that step. Training on replaces the old future.

        >>> lab.fit(steps=10, progress=False)
        >>> lab.rewind(4)
        >>> lab.iteration, lab.history.length
        (4, 10)
        """
        runner = self._runner
        self._check_recorded(iteration, self.history.length)
        if not self._calling_back:
            self._take_over()
        with self._changing(), runner.suspended() as reopen:
            runner.replay.rewind(int(iteration))
            reopen.clear()
            runner.moved()

    def trace(
        self, fn: Callable[[InspectedStep], Any], every: int = 1, *, at: Iterable[int] | None = None
    ) -> list[Any]:
        """`fn(step)` for the steps so far, or every so many, or those `at` these numbers.

        The steps are replayed, so it can answer what nobody thought to log.

        >>> lab.fit(steps=5, progress=False)
        >>> lab.trace(lambda step: step.iteration, every=2)
        [0, 2, 4]
        """
        wanted = list(range(0, self.iteration, whole_number(every, "every")) if at is None else at)
        for iteration in wanted if at is not None else ():
            self._check_recorded(iteration, self.history.length - 1)
        trainer, replay, results = self._trainer, self._runner.replay, {}
        with self._runner.session(), self._runner.suspended(), replay.excursion():
            for iteration in sorted(set(wanted)):
                results[iteration] = look(trainer, fn, replay.visit(int(iteration)))
                trainer.interrupts.deliver()
        return [results[iteration] for iteration in wanted]

    def fork(self, **changes: Any) -> Self:
        """An independent copy at this step, with these changes, and no watchers or callbacks.

        >>> bold = lab.fork(lr=0.1)
        >>> bold.fit(steps=3, progress=False)
        >>> bold.iteration, lab.iteration
        (3, 0)
        """
        child = type(self).__new__(type(self))
        with self._runner.session(), self._runner.suspended():
            memo: dict[int, Any] = {id(self): child}
            child._start(fork_runner(self._runner, memo))
            child._built_with = copy.deepcopy(self._built_with, memo)
        if not any(module.training for module in self.model.modules()):
            child.model.eval()
        child.set(**changes)
        with child._runner.session():
            check_independent(child._runner, self._runner)
        label = ", ".join(f"{name}={spell(value)}" for name, value in changes.items())
        child._label = label or f"fork at step {self.iteration}"
        return child

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole training state, with history and edits, to one file, atomically.

        The file holds tensors and JSON, and no code. An open step is not part of it.

        >>> lab.fit(steps=3, progress=False)
        >>> lab.save("run.safetensors")
        """
        with self._runner.session(), self._runner.suspended():
            checkpoint.save(self._runner, self._built_with, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take over a saved run, with its settings. Build the lab with the same code first.

        >>> lab.save("start.safetensors")
        >>> lab.fit(steps=3, progress=False)
        >>> lab.load("start.safetensors")
        >>> lab.iteration
        0
        """
        if not self._calling_back:
            self._take_over()
        with self._changing(), self._runner.suspended() as reopen:
            checkpoint.load(self._runner, self._built_with, path)
            reopen.clear()

    def _past(self) -> list[tuple[int, int]]:
        """The `(iteration, epoch)` of the steps up to the next one, thinned to about a thousand."""
        iterations = [*range(0, self.iteration, 1 + self.iteration // 1000), self.iteration]
        epochs = np.searchsorted(self.history.epoch_values("iteration"), iterations, "right")
        return list(zip(iterations, epochs.tolist()))

    def _reading(self) -> AbstractContextManager[Any]:
        """A watcher or a stage may read from inside a step, where a session is already open."""
        return nullcontext() if self._busy else self._runner.session()

    def _reconfigure(self, settings: Settings, label: str) -> None:
        try:
            self._runner.proposed = settings
            with self._changing(), self._runner.suspended():
                self._runner.change_settings(settings, label)
        finally:
            self._runner.proposed = None

    def _weights(self, iteration: int | None = None) -> dict[str, Any]:
        """A copy of the parameters, buffers and averages: now, or after that many steps."""
        runner, trainer = self._runner, self._trainer
        with runner.session(), nullcontext() if iteration is None else runner.replay.excursion():
            if iteration is not None:
                runner.replay.seek(iteration, runner.timeline.edits_before(iteration))
            tensors = trainer.parts.copy_parameters() | trainer.parts.copy_buffers()
            return {"tensors": tensors, "averages": trainer.engine.averages.state_dict()}

    def _put_weights(self, weights: dict[str, Any], label: str) -> None:
        with self._changing():
            self._trainer.parts.put(weights["tensors"])
            self._engine.averages.load_state_dict(weights["averages"])
            self._runner.record(label, "model")

    def _set_stages(self, stages: Listed, label: str) -> None:
        self._reconfigure(self._trainer.settings.changed(stages=stages), label)

    def _check_recorded(self, iteration: Any, last: int) -> None:
        if whole_number(iteration, "The step", 0) > last:
            raise ValueError(f"There is no step {iteration}: the record goes from 0 to {last}.")
