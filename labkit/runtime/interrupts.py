"""Letting Ctrl-C in only where the lab can get back to a whole step."""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

# The presses that it takes to get in. With fewer, the interrupt waits for a safe point.
AT_ONCE, INSISTENT, NEVER = 1.0, 3.0, math.inf


class Interrupts:
    """Inside `with`, an interrupt gets in only once there have been `presses_needed`."""

    def __init__(self) -> None:
        self.presses_needed = NEVER
        self.delivered = 0
        self._waiting = 0
        self._floor = AT_ONCE
        self._outer: list[float] = []
        self._handler: Callable[[int, FrameType | None], object] | None = None

    def __enter__(self) -> None:
        if not self._outer:
            self._waiting, self._handler = 0, None
            if threading.current_thread() is threading.main_thread():
                if callable(handler := signal.getsignal(signal.SIGINT)):
                    signal.signal(signal.SIGINT, self._receive)
                    self._handler = handler
        outer, self.presses_needed = self.presses_needed, NEVER
        self._outer.append(outer)

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self.presses_needed = self._outer.pop()
        if not self._outer and self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if kind is not KeyboardInterrupt:
                self.deliver()

    @contextmanager
    def needing(self, presses: float) -> Iterator[None]:
        before = self.presses_needed
        try:
            self.presses_needed = presses
            self.deliver(presses)
            yield
        finally:
            self.presses_needed = before

    @contextmanager
    def at_least(self, presses: float) -> Iterator[None]:
        """Inside, it takes that many presses even at a safe point."""
        before, self._floor = self._floor, max(self._floor, presses)
        try:
            yield
        finally:
            self._floor = before

    def deliver(self, needed: float = AT_ONCE) -> None:
        """At a safe point, raise an interrupt that has been waiting."""
        if self._waiting >= needed and self._waiting >= self._floor and self._handler is not None:
            self._waiting, self.presses_needed = 0, NEVER
            self.delivered += 1
            self._handler(signal.SIGINT, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._waiting += 1
        self.deliver(self.presses_needed)
