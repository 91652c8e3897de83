"""Updaters: rules that turn a gradient into the update that is subtracted from the parameters.

A rule works on flat tensors, and so on all the parameters of a block at once.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor

from labkit.engine.formula import Part
from labkit.engine.patterns import name_of, unknown
from labkit.engine.schedules import Scheduled, check_number, value_at


class State:
    """What a rule remembers: a flat tensor for each name, and `t`, which counts updates from 1."""

    t: int
    out: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        vars(self).update(tensors, t=0)

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("__"):
            raise AttributeError(name)
        raise AttributeError(f"There is no state.{name}. Ask for it: state=[{name!r}].")

    def __setattr__(self, name: str, value: Any) -> None:
        """`state.velocity = ...` writes into the flat state, as work in place would."""
        if name == "t":
            raise AttributeError("state.t is counted for you: read it, but do not set it.")
        if value is not (tensor := getattr(self, name)):
            tensor.copy_(value)


class Updater(Part):
    """Your own rule: `rule(gradient, state, **options)` returns the update.

    Each name in `state` is a flat tensor that starts at zero, and `state.t` counts updates from
    1. Any option may be a schedule. The one called `lr` is the rate.

    >>> def momentum(gradient, state, lr, beta):
    ...     state.velocity.mul_(beta).add_(gradient)
    ...     return lr * state.velocity
    >>> lk.Updater(momentum, state=["velocity"], lr=0.1, beta=0.9).lr
    0.1
    """

    def __init__(self, rule: Callable[..., Any], state: Sequence[str] = (), **options: Any) -> None:
        self.rule, self._options = rule, options
        self._state = (state,) if isinstance(state, str) else tuple(state)
        self._check()

    @property
    def name(self) -> str:
        return name_of(self.rule) if type(self) is Updater else type(self).__name__

    @property
    def state(self) -> tuple[str, ...]:
        """The names of the tensors that the rule keeps."""
        return self._state

    @property
    def options(self) -> dict[str, Any]:
        return dict(self._options)

    @property
    def lr(self) -> Scheduled | None:
        return self._options.get("lr")

    @property
    def formula(self) -> str:
        if self.rule.__doc__ and inspect.isfunction(self.rule):
            return inspect.cleandoc(self.rule.__doc__)
        try:
            return inspect.cleandoc("\n" + inspect.getsource(self.rule))
        except (OSError, TypeError):
            return f"u = {self.name}({', '.join(['g', 'state', *self._options])})"

    def replace(self, **changes: Any) -> Self:
        """A copy with other options.

        >>> lk.SGD(0.1).replace(momentum=0.9).options["momentum"]
        0.9
        """
        for key in changes:
            if key not in self._options:
                raise unknown(f"option of {self.name} called", key, self._options)
        other = copy.copy(self)
        other._options = {**self._options, **changes}
        other._check()
        return other

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), self.name))

    def _at(self, iteration: int, epoch: int) -> dict[str, Any]:
        return {key: value_at(value, iteration, epoch) for key, value in self._options.items()}

    def _arguments(self) -> dict[str, Any]:
        return self._options

    def _check(self) -> None:
        for name in self._state:
            if not isinstance(name, str) or not name.isidentifier() or name in ("t", "out"):
                raise ValueError(f"{name!r} cannot name a state. Use a word, but not t or out.")
        try:
            inspect.signature(self.rule).bind(None, None, **self._options)
        except TypeError as error:
            raise TypeError(
                f"The rule must be a function of (gradient, state) and the options that are given "
                f"here, {list(self._options)}: {error}."
            ) from None
        if "lr" in self._options:
            check_number(self.lr, "lr")
