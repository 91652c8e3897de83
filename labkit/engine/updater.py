"""Updaters: rules that turn a gradient into the update that is subtracted from the parameters.

A rule works on flat tensors, and so on all the parameters of a block at once.
"""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from labkit.engine.formula import Part, built_in
from labkit.engine.patterns import check_number, name_of, unknown
from labkit.engine.schedules import Scheduled, value_at

Rule = Callable[..., Tensor]  # of (gradient, state, **options)
Options = dict[str, Any]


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

    def __setattr__(self, name: str, value: Tensor) -> None:
        """`state.velocity = ...` writes into the flat state, as work in place would."""
        if name == "t":
            raise AttributeError("state.t is counted for you: read it, but do not set it.")
        if value is not (tensor := getattr(self, name)):
            tensor.copy_(value)


@built_in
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

    def __init__(self, rule: Rule, state: Sequence[str] = (), **options: object) -> None:
        self.rule = rule
        self._options: Options = options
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
    def options(self) -> Options:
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

    def replace(self, **changes: object) -> Self:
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

    def _at(self, iteration: int, epoch: int) -> Options:
        """The options that the rule gets in a step, with each schedule read."""
        return {key: value_at(value, iteration, epoch) for key, value in self._options.items()}

    def _arguments(self) -> Options:
        return self._options

    @property
    def _maximizes(self) -> bool:
        """Whether it is known to negate the gradient, and so to climb the loss."""
        return False

    def _torch_class(self) -> type | None:
        """The class of `torch.optim` that does the same, for `lab.export`."""
        return None

    def _saved(self) -> dict[str, object]:
        """What a checkpoint stores: the arguments of `_from_saved`."""
        return {"options": self.options, "rule": self.rule, "state": list(self.state)}

    @classmethod
    def _from_saved(cls, options: Options, rule: Rule, state: Sequence[str]) -> Self:
        return cls(rule, state, **options)

    def _starts_afresh(self, state: Mapping[str, object]) -> bool:
        """Whether to drop what a parameter kept under other options of this rule."""
        return False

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


class Elementwise(Updater):
    """A rule that treats each weight alone, and gives an update in proportion to `lr`.

    So a sweep can update many runs in one call. `lab.export` writes the class of `torch.optim`
    that has the same name and options, or else copies the rule's source.
    """

    @property
    def formula(self) -> str:
        turn = ["g = -g"] if self._maximizes else []
        return "\n".join(turn + [f"{name} = {value}" for name, value in self._equations()])

    def _equations(self) -> list[tuple[str, str]]:
        """The rule under these options, as assignments from the gradient g to the update u."""
        raise NotImplementedError

    def _with_momentum(self, velocity: str, update: str, without: str) -> list[tuple[str, str]]:
        """The last equations of a rule that leaves its velocity alone while the momentum is 0."""
        momentum = self._options["momentum"]
        if callable(momentum):
            velocity = f"velocity if momentum = 0, else {velocity}"
            update = f"{without} if momentum = 0, else {update}"
        return [("velocity", velocity), ("u", update)] if momentum else [("u", without)]

    def _check(self) -> None:
        """Options are checked by their usual names. Override this for bounds of your own."""
        for key, value in self._options.items():
            if key == "betas":
                if not isinstance(value, (tuple, list)) or len(value) != 2:
                    raise ValueError(f"betas must be two numbers, not {value!r}.")
                for beta in value:
                    check_number(beta, "Each of the betas", high=math.nextafter(1, 0))
            elif key not in ("nesterov", "amsgrad", "centered", "maximize"):
                check_number(value, key, high=1 if key in ("rho", "alpha") else math.inf)
        if "betas" in self._options:
            self._options["betas"] = tuple(self._options["betas"])
        if self._options.get("nesterov"):
            if not self._options.get("momentum") or self._options.get("dampening"):
                raise ValueError("nesterov=True needs a momentum above 0, and no dampening.")

    def _arguments(self) -> Options:
        """The rate, and what differs from its default."""
        usual = inspect.signature(type(self)).parameters
        return {k: v for k, v in self._options.items() if k == "lr" or v != usual[k].default}

    def _at(self, iteration: int, epoch: int) -> Options:
        options = super()._at(iteration, epoch)
        options.pop("maximize", None)  # the rule gets the gradient already negated
        return options

    @property
    def _maximizes(self) -> bool:
        return bool(self._options.get("maximize"))

    def _torch_class(self) -> type | None:
        return getattr(torch.optim, self.name, None)

    def _saved(self) -> dict[str, object]:
        return {"options": self.options}

    @classmethod
    def _from_saved(cls, options: Options, rule: object = None, state: object = ()) -> Self:
        return cls(**options)
