"""What panels remember between frames. It is bounded, and goes when its lab goes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from labkit.journal.view import RunView

T = TypeVar("T")
_CACHE: WeakKeyDictionary[RunView, dict[Hashable, Any]] = WeakKeyDictionary()


def cached(lab: RunView, key: Hashable, make: Callable[[], T]) -> T:
    """The lab's own `make()`, made once. It must not refer to the lab, which would never go."""
    mine = _CACHE.setdefault(lab, {})
    if key not in mine:
        mine[key] = make()
    return mine[key]
