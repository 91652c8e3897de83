"""Any class of `torch.optim` as an updater."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor

from labkit.engine.formula import built_in
from labkit.engine.patterns import check_number
from labkit.engine.updater import Options, Updater
from labkit.runtime.blocks import Block, MemberState
from labkit.runtime.copies import ABSENT, equal, rebuilt, snapshot_of
from labkit.runtime.flat import Flat, Member


@built_in
class TorchOptimizer(Updater):
    """A `torch.optim` class and its options. Any option may be a schedule.

    The optimizer steps a copy of the parameters, and the difference is the update. So the update
    is shown, and decay, averaging, rewinding and saving work as for any updater.

    >>> lk.TorchOptimizer(torch.optim.NAdam, lr=1e-3).name
    'NAdam'
    """

    def __init__(self, cls: type[torch.optim.Optimizer], **options: object) -> None:
        if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
            raise TypeError(
                f"TorchOptimizer takes the class, not a {type(cls).__name__} object: "
                "lk.TorchOptimizer(torch.optim.NAdam, lr=1e-3)."
            )
        rate = inspect.signature(cls).parameters.get("lr")
        if rate is not None and isinstance(rate.default, (int, float)):
            options = {"lr": rate.default, **options}
        super().__init__(cls, **options)  # type: ignore[arg-type]

    @property
    def name(self) -> str:
        return self.rule.__name__

    @property
    def formula(self) -> str:
        return f"u = p - (p after a step of {self.name})"

    def replace(self, **changes: object) -> Self:
        return type(self)(self.rule, **{**self._options, **changes})  # type: ignore[arg-type]

    @property
    def _maximizes(self) -> bool:
        return bool(self._options.get("maximize"))

    def _torch_class(self) -> type | None:
        cls = getattr(torch.optim, self.name, None)
        return cls if isinstance(cls, type) and cls is self.rule else None

    @classmethod
    def _from_saved(cls, options: Options, rule: Any, state: object) -> Self:
        return cls(rule, **options)

    def _check(self) -> None:
        closure = inspect.signature(self.rule.step).parameters.get("closure")  # type: ignore[attr-defined]
        if closure is not None and closure.default is closure.empty:
            raise ValueError(
                f"{self.name} computes the loss again within its step, but an updater gets one "
                "gradient. Choose an optimizer that needs no closure."
            )
        if "lr" in self._options:
            check_number(self.lr, "lr")


class TorchBlock(Block):
    """A block whose state is kept by a torch optimizer, which steps copies of the parameters."""

    def __init__(self, updater: Updater, members: list[Member], buffer: int) -> None:
        super().__init__(updater, members, buffer)
        self.copies = {
            member.name: torch.empty_like(
                member.parameter, dtype=torch.promote_types(self.dtype, torch.float32)
            ).contiguous()
            for member in members
        }
        make = cast(Callable[..., torch.optim.Optimizer], updater.rule)
        self.optimizer = make(list(self.copies.values()), **updater._at(0, 0))
        self._fresh = {name: copy.deepcopy(self._state(name)) for name in self.copies}
        self._given = updater._at(0, 0)  # an optimizer may adapt an option that stays as given
        self._as_built = self._shared()

    def update(self, gradients: Flat, updates: Flat, options: Options) -> None:
        active = [member for member in self.members if member.name in gradients]
        with torch.no_grad():
            for member in active:
                gradient = gradients[member.name]
                if isinstance(self.optimizer, torch.optim.SparseAdam):
                    gradient = gradient.to_sparse(1)
                self.copies[member.name].copy_(member.parameter).grad = gradient
            new = {key: v for key, v in options.items() if not equal(v, self._given.get(key))}
            self.optimizer.param_groups[0].update(new)
            self._given = options
            try:
                self.optimizer.step()
            finally:
                self.optimizer.zero_grad()
            for member in active:
                torch.sub(member.parameter, self.copies[member.name], out=updates[member.name])
                self.counts[member.name] += 1

    def state_of(self, member: Member) -> MemberState:
        return {**self._state(member.name), "t": self.counts[member.name]}

    def load_state(self, member: Member, state: MemberState) -> None:
        own, group = self.copies[member.name], self.optimizer.param_groups[0]
        # torch keeps counters on the CPU, where reading is free, unless a kernel has to read them.
        counts_on_device = group.get("fused") or group.get("capturable")

        def adopt(key: str, value: object) -> object:
            if not isinstance(value, Tensor):
                return copy.deepcopy(value)
            if key != "step" and (value.ndim or not own.ndim):
                return value.to(own.device, own.dtype, copy=True)
            stays = value.is_cpu and not counts_on_device
            return value.to(value.device if stays else own.device, copy=True)

        self.counts[member.name] = state.get("t", 0)
        saved = {key: value for key, value in state.items() if key != "t"}
        saved = saved or self._fresh[member.name]
        self.optimizer.state[own] = {key: adopt(key, value) for key, value in saved.items()}

    def shared_state(self) -> dict[str, Any]:
        """What the optimizer has changed in its group and in its own attributes."""
        now, built = self._shared(), self._as_built
        changed = {key: v for key, v in now.items() if not equal(v, built.get(key, ABSENT))}
        for key, given in self._given.items():
            if equal(now.get(f"group.{key}"), snapshot_of(given)):
                changed.pop(f"group.{key}", None)
            elif f"group.{key}" in changed:
                changed[f"given.{key}"] = snapshot_of(given)
        return changed

    def load_shared_state(self, state: dict[str, Any]) -> None:
        now, wanted = self._shared(), self._as_built | state
        self._given = self.updater._at(0, 0)
        places = {"group": self.optimizer.param_groups[0], "own": vars(self.optimizer)}
        for key in now | wanted:
            place, _, name = key.partition(".")
            held = places.get(place, self._given)
            if key not in wanted:
                del held[name]
            elif not equal(wanted[key], now.get(key, ABSENT)):
                held[name] = rebuilt(wanted[key], self.device, self.copies)

    def _shared(self) -> dict[str, Any]:
        places = {"group": self.optimizer.param_groups[0], "own": vars(self.optimizer)}
        return {
            f"{place}.{name}": snapshot_of(value, self.copies)
            for place, held in places.items()
            for name, value in held.items()
            if name not in ("params", "state", "param_groups") and not name.startswith("_optimizer")
        }

    def _state(self, name: str) -> MemberState:
        return self.optimizer.state.get(self.copies[name], {})
