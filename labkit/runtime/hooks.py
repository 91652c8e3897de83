"""Watchers, which read a step, and callbacks, which run between steps."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from labkit.engine.patterns import name_of
from labkit.engine.step import Step
from labkit.runtime.executor import Executor
from labkit.runtime.inspection import Inspection
from labkit.runtime.interrupts import INSISTENT
from labkit.runtime.state import State, TrainState

T = TypeVar("T")


@dataclass(eq=False)
class Handle:
    """What `watch`, `every` and `subscribe` return. `remove()` takes the function off the lab."""

    _function: Callable[..., object]
    _when: str  # a stage, "steps" or "epochs"; empty for a subscriber
    _every: int
    _among: list[Handle] = field(default_factory=list)

    def remove(self) -> None:
        if self in self._among:
            self._among.remove(self)

    def __repr__(self) -> str:
        when = f"every {self._every} {self._when}"
        if self._when not in ("steps", "epochs"):
            when = f"watching {self._when!r}" if self._when else "told of each change"
        return f"<{name_of(self._function)}, {when}>"


def add_hook(
    among: list[Handle], function: object, when: str, every: int, by_stage: bool
) -> Handle:
    """A function of the same name gives way, so that a cell can be run again."""
    if not callable(function):
        raise TypeError(f"A function is expected, not a {type(function).__name__}.")
    handle, key = Handle(function, when, every, among), _identity(function)
    for i, other in enumerate(among):
        if key and key == _identity(other._function) and (not by_stage or other._when == when):
            among[i] = handle
            return handle
    among.append(handle)
    return handle


def look(executor: Executor, function: Callable[[Step], T], shown: Step) -> T:
    """Call the user's function so that it cannot disturb the run, even by calling the model."""
    state, interrupts = executor.state, executor.interrupts
    presses = min(interrupts.presses_needed, INSISTENT)
    with executor.trial(("buffers", "known objects"), quick=True) as copy:
        try:
            with _undoing_passes(state, copy), state.streams.aside(), interrupts.needing(presses):
                return function(shown)
        finally:
            state.tensors.set_modes(state.tensors.modes)


@contextmanager
def _undoing_passes(state: TrainState, copy: State) -> Iterator[None]:
    """Add to a trial's copy what a call of any module changes, though no step has changed it yet.

    What the function itself writes on the model, such as a log, stays.
    """
    objects, known, thread, depth = state.objects, copy["known objects"], threading.get_ident(), 0

    def before(module: object, inputs: object) -> None:
        nonlocal depth
        if threading.get_ident() == thread and (depth := depth + 1) == 1:
            objects.overlook()
            known.update(objects.look() | known)  # what a quick look had missed
            if "frozen parameters" not in copy:
                copy.update(state.copy(["frozen parameters"]))

    def after(module: object, inputs: object, outputs: object) -> None:
        nonlocal depth
        if threading.get_ident() == thread and (depth := depth - 1) == 0:
            known.update({key: objects.initial[key] for key in objects.look()} | known)
            if copy["frozen parameters"]:
                state.frozen.notice(state.tensors.digests())

    with ExitStack() as stack:
        if not any("_orig_mod" in name for name in state.tensors.modules):  # it would compile them
            stack.enter_context(register_module_forward_pre_hook(before))
            stack.enter_context(register_module_forward_hook(after, always_call=True))
        yield


def call_watchers(
    executor: Executor, watchers: list[Handle], stage: str, inspection: Inspection
) -> bool:
    """Call those that are due, and tell whether they wrote to the model's parameters."""
    shown, parts = inspection.shown, inspection.parts
    due = [w for w in watchers if w._when == stage and shown.iteration % w._every == 0]
    if not due:
        return False
    parameters, stamps = parts.parameters.values(), inspection.stamps()
    versions = [parameter._version for parameter in parameters]
    for watcher in due:
        look(executor, watcher._function, shown)
    if touched := inspection.touched(stamps):
        parts.warned.warn_once(
            "watcher",
            f"A watcher changed step.{touched[0]}, which has no effect on training: watchers read "
            f"a copy. To write, use lab.stages.insert_after({stage!r}, fn).",
        )
    return versions != [parameter._version for parameter in parameters]


def _identity(function: object) -> Any:
    """None for what has no name of its own, such as a lambda."""
    if inspect.isbuiltin(function) and not inspect.ismodule(function.__self__):
        return id(function.__self__), function.__name__  # the `append` of one list
    name = name_of(function)
    return None if name == "lambda" else (name, getattr(function, "_purpose", None))
