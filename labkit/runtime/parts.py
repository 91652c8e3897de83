"""The parts that the stages work with, built from a model and its settings."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from labkit.data.batches import Batch
from labkit.engine.patterns import choose, listing
from labkit.engine.schedules import value_at
from labkit.engine.step import Step
from labkit.engine.updater import Updater
from labkit.runtime.averages import Averages
from labkit.runtime.flat import Flat
from labkit.runtime.layout import MOST_CACHED, Layout
from labkit.runtime.metrics import Metrics
from labkit.runtime.objective import Objective
from labkit.runtime.regularization import Regularization
from labkit.runtime.settings import Settings


class Engine:
    """When a setting or the model's structure changes, a new engine takes over the old one's state.

    So a change that turns out to be wrong leaves nothing half done.
    """

    def __init__(self, model: nn.Module, settings: Settings, old: Engine | None = None) -> None:
        self.model, self.settings = model, settings
        every = model.named_parameters(remove_duplicate=False)
        paths = {path: p for path, p in every if not nn.parameter.is_lazy(p)}
        names = {id(parameter): path for path, parameter in reversed(paths.items())}
        self.aliases = {path: names[id(parameter)] for path, parameter in paths.items()}
        self.parameters: dict[str, Tensor] = {name: paths[name] for name in self.aliases.values()}
        self.device, self.dtype = placement(model)
        self.zero = torch.zeros((), dtype=torch.promote_types(self.dtype, torch.float32))
        self.one = torch.ones_like(self.zero)

        self.objective = Objective(settings, self.device, self.dtype)
        self.metrics = Metrics(self.objective, settings.metrics, settings.weighted_metrics)
        self.updaters = settings.updaters()
        self.rate = next((u.lr for u in self.updaters.values() if u.lr is not None), None)
        self.layout = Layout(self.parameters, self._assign_updaters())
        self.regularization = Regularization(
            settings.regularization, self.layout, self.aliases, self.zero
        )
        self.averages = Averages(settings.average, self.parameters, self.layout.members)

        self.reentrant: bool | None = None  # found out at the next backward
        self.parents: list[weakref.ref[nn.Module]] = []  # the models that this was forked from
        self.warned: set[str] = set()
        self._phases: dict[Any, tuple[tuple[str, ...], tuple[Tensor, ...]]] = {}
        self._options: dict[int, dict[str, Any]] = {
            id(block.updater): block.updater._at(0, 0)
            for block in self.layout.blocks
            if not any(map(is_scheduled, block.updater.options.values()))
        }
        if old is not None:
            self.layout.load_state_dict(old.layout.state_dict())
            self.averages.load_state_dict(old.averages.state_dict())
            self.parents, self.warned = old.parents, old.warned
            self.objective.balanced = old.objective.balanced

    def new_step(
        self, iteration: int, epoch: int, next_batch: Callable[[], Batch], training: bool = True
    ) -> Step:
        step = Step()
        rate = value_at(self.rate, iteration, epoch)
        vars(step).update(
            stage=None,
            iteration=iteration,
            epoch=epoch,
            training=training,
            lr=rate,
            model=self.model,
            parameters=self.parameters,
            _scheduled_lr=rate,
            _engine=self,
            _next_batch=next_batch,
            _pairs={},
            _shares={},
            _counts={},
            _samples={},
        )
        return step

    def trained(self, step: Step) -> tuple[tuple[str, ...], tuple[Tensor, ...]]:
        """The names and the parameters that train in this step."""
        patterns = None
        if callable(self.settings.train_only):
            patterns = self.settings.train_only(step.iteration, step.epoch)
            patterns = tuple(patterns) if isinstance(patterns, (list, set)) else patterns
        if patterns not in self._phases:
            if len(self._phases) > MOST_CACHED:
                self._phases.clear()
            chosen = choose("*" if patterns is None else patterns, self.aliases, "train_only")
            names = tuple(name for name in self.layout.names if name in chosen)
            self._phases[patterns] = names, tuple(self.parameters[name] for name in names)
        return self._phases[patterns]

    def options(self, updater: Updater, step: Step) -> dict[str, Any]:
        """An updater's options in this step. Writing to `step.lr` scales the rate of each."""
        options = self._options.get(id(updater))
        if options is None:
            options = updater._at(step.iteration, step.epoch)
            if options.get("lr", 0) < -1e-12:
                self.warn_once(
                    "negative rate",
                    f"The schedule gives the rate {options['lr']:g} at step {step.iteration}, so "
                    "training now climbs the loss. End the schedule at 0, as with max(0, ...).",
                )
        scheduled = vars(step)["_scheduled_lr"]
        if step.lr != scheduled and "lr" in options:
            ratio = options["lr"] / scheduled if scheduled else 1
            return {**options, "lr": ratio * float(step.lr or 0)}
        return options

    def flat(self, step: Step, field: str) -> Flat:
        """A per-parameter field in its flat buffer, also if the user assigned a dict to it."""
        value = getattr(step, field)
        if type(value) is not Flat:
            value = self.layout.adopt(field, value, self.parameters)
            setattr(step, field, value)
        return value

    def strangers(self) -> dict[int, str]:
        models = [model for parent in self.parents if (model := parent()) is not None]
        own = {id(parameter) for parameter in self.parameters.values()}
        return {id(p): name for m in models for name, p in m.named_parameters() if id(p) not in own}

    def warn_once(self, key: str, message: str) -> None:
        if key not in self.warned:
            self.warned.add(key)
            warnings.warn(message, stacklevel=2)

    def _assign_updaters(self) -> dict[str, Updater]:
        train_only = self.settings.train_only
        names = [n for n, p in self.parameters.items() if p.requires_grad and p.numel()]
        if train_only is not None and names:
            chosen = choose(
                (train_only(0, 0) or "*") if callable(train_only) else train_only,
                self.aliases,
                "train_only",
            )
            names = names if callable(train_only) else [name for name in names if name in chosen]
        assigned: dict[str, Updater] = {}
        for pattern, updater in self.updaters.items() if names else ():
            assigned = dict.fromkeys(choose(pattern, self.aliases, "updater"), updater) | assigned
        if missing := [name for name in names if name not in assigned]:
            raise ValueError(
                f"No pattern in updater= matches {listing(missing)}. End the dict with '*', or "
                "leave those parameters out with train_only=."
            )
        return {name: assigned[name] for name in names}


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where inputs go, and the dtype of their floats: as the model's first parameter has it."""
    tensors = [*model.parameters(), *model.buffers()]
    floats = [t.dtype.to_real() for t in tensors if t.is_floating_point() or t.is_complex()]
    return tensors[0].device if tensors else torch.device("cpu"), (*floats, torch.float32)[0]


def is_scheduled(option: Any) -> bool:
    return callable(option) or isinstance(option, tuple) and any(map(callable, option))
