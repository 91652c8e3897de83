"""The built-in stages as `lab.stages` hands them out: functions of the step alone."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from labkit.engine.parts import Parts
from labkit.engine.stages import STAGES
from labkit.engine.step import Step

_parts: ContextVar[Parts] = ContextVar("parts")


class BuiltInStage:
    """A stage of the user's can call this, to have the built-in one do its work."""

    def __init__(self, name: str) -> None:
        functools.update_wrapper(self, STAGES[name].function)
        self.name = name

    def __call__(self, step: Step) -> None:
        if (parts := _parts.get(None)) is None:
            raise RuntimeError(
                f"The built-in stage {self.name!r} runs only inside a stage of a lab. To run it by "
                f"hand, call lab.advance({self.name!r})."
            )
        STAGES[self.name].function(step, parts)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _named, (self.name,)  # so that a copy is the very same object

    def __repr__(self) -> str:
        return f"<the built-in stage {self.name!r}>"


BUILT_IN_STAGES = {name: BuiltInStage(name) for name in STAGES}


@contextmanager
def lending(parts: Parts) -> Iterator[None]:
    """Let the built-in stages that are called inside find these parts."""
    token = _parts.set(parts)
    try:
        yield
    finally:
        _parts.reset(token)


def _named(name: str) -> BuiltInStage:
    return BUILT_IN_STAGES[name]
