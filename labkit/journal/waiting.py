"""A progress bar for work that is usually instant, but can take long on a large model."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

DELAY_SECONDS = 2.0
_open: list[str] = []


@contextmanager
def waiting(label: str, total: float, unit: str = "step") -> Iterator[Callable[[float], None]]:
    """It yields a function of the amount done. The bar comes only once the wait is long.

    Work inside other work shows no bar of its own.
    """
    due, outermost = time.perf_counter() + DELAY_SECONDS, not _open
    bars: list[Any] = []

    def tick(done: float) -> None:
        if outermost and not bars and done < total and time.perf_counter() >= due:
            from tqdm import tqdm

            bar = tqdm(None, label, total, False, unit=unit, unit_scale=unit == "B", initial=done)
            bars.append(stack.enter_context(bar))
        for bar in bars:
            bar.update(done - bar.n)

    with ExitStack() as stack:
        _open.append(label)
        stack.callback(_open.pop)
        yield tick
