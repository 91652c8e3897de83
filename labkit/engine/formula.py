"""What updaters and regularizers have in common: they show their formula."""

from __future__ import annotations

from html import escape
from typing import Any

from labkit.engine.patterns import name_of
from labkit.engine.schedules import Schedule


class Part:
    @property
    def formula(self) -> str:
        """The rule as text: g is the gradient, p the parameter and u the update."""
        raise NotImplementedError

    def _arguments(self) -> dict[str, Any]:
        return dict(vars(self))

    def _heading(self) -> str:
        arguments = (f"{key}={spell(value)}" for key, value in self._arguments().items())
        return f"{name_of(self)}({', '.join(arguments)})"

    def __repr__(self) -> str:
        return f"<{self._heading()}: {'; '.join(self.formula.splitlines())}>"

    def _repr_html_(self) -> str:
        return f"<b>{escape(self._heading())}</b><pre>{escape(self.formula)}</pre>"


def spell(value: Any) -> str:
    """A setting as short text, with no memory address in it."""
    if isinstance(value, Part):
        return value._heading()
    if isinstance(value, Schedule):
        given = [spell(part) for name, part in vars(value).items() if name != "by"]
        given += ["by='epoch'"] * (value.by == "epoch")
        return f"{type(value).__name__}({', '.join(given)})"
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {spell(part)}" for key, part in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        inner = ", ".join(spell(part) for part in value)
        return f"[{inner}]" if isinstance(value, list) else f"({inner})"
    return repr(value) if value is None or isinstance(value, (str, int)) else name_of(value)
