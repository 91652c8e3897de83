"""What the parts of a step share: a name, a formula, a saved form and exported code.

Each part declares these in its own class. Checkpoints, sweeps and `lab.export` read them there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from html import escape
from typing import Protocol, TypeVar

from labkit.engine.patterns import name_of

BUILT_IN: dict[str, type] = {}
Class = TypeVar("Class", bound=type)


def built_in(cls: Class) -> Class:
    """Declare a class as labkit's own, so that it can be saved, exported and swept.

    A checkpoint stores its name, and its dataclass fields or options: those must never change.
    """
    BUILT_IN[cls.__name__] = cls
    return cls


def is_built_in(value: object) -> bool:
    """Whether a value's class is declared. A user's subclass is not, as it may do anything."""
    return BUILT_IN.get(type(value).__name__) is type(value)


class Script(Protocol):
    """The script that `lab.export` writes. A part's `_code` gets its pieces from here."""

    def value(self, value: object, what: str = "") -> str:
        """An expression for a number or a schedule. `what` names it, should it be refused."""

    def factor(self, value: object, what: str = "") -> str:
        """Like `value`, but safe inside a product."""

    def counter(self, by: str) -> str:
        """The variable that counts by "iteration" or by "epoch", from 0."""

    def define(self, function: Callable[..., object]) -> str:
        """Copy a function's source into the script, and return its name."""


class Setting:
    """A value that is shown as the call that makes it."""

    def _arguments(self) -> Mapping[str, object]:
        return dict(vars(self))

    def _heading(self) -> str:
        arguments = (f"{key}={spell(value)}" for key, value in self._arguments().items())
        return f"{name_of(self)}({', '.join(arguments)})"


class Part(Setting):
    """A setting that acts on gradients, updates or parameters, and shows its formula."""

    @property
    def formula(self) -> str:
        """The rule as text: g is the gradient, p the parameter and u the update."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{self._heading()}: {'; '.join(self.formula.splitlines())}>"

    def _repr_html_(self) -> str:
        return f"<b>{escape(self._heading())}</b><pre>{escape(self.formula)}</pre>"


def spell(value: object) -> str:
    """A setting as short text, with no memory address in it."""
    if isinstance(value, Setting):
        return value._heading()
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {spell(part)}" for key, part in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        inner = ", ".join(spell(part) for part in value)
        return f"[{inner}]" if isinstance(value, list) else f"({inner})"
    return repr(value) if value is None or isinstance(value, (str, int)) else name_of(value)
