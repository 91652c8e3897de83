"""Letting Ctrl-C in only where the lab can get back to a whole step."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

INSISTENT = 3  # this many presses get through anywhere, so that a hung stage can be stopped


class Interrupts:
    """Inside `with`, an interrupt waits unless `open` is true."""

    def __init__(self) -> None:
        self.open = False
        self.waiting = 0
        self._handler: Any = None

    def __enter__(self) -> None:
        self.open, self.waiting, self._handler = False, 0, None
        if threading.current_thread() is threading.main_thread():
            if callable(handler := signal.getsignal(signal.SIGINT)):
                self._handler = handler
                signal.signal(signal.SIGINT, self._receive)

    def __exit__(self, *error: object) -> None:
        self.open = False
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        self.deliver()

    @contextmanager
    def allowed(self) -> Iterator[None]:
        before = self.open
        try:
            self.open = True
            self.deliver()
            yield
        finally:
            self.open = before

    def deliver(self) -> None:
        if self.waiting:
            self.waiting, self.open = 0, False
            if self._handler is None:
                raise KeyboardInterrupt
            self._handler(signal.SIGINT, None)

    def _receive(self, number: int, frame: Any) -> None:
        self.waiting += 1
        if self.open or self.waiting >= INSISTENT:
            self.deliver()
