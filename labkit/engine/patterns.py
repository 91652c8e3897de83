"""Reading arguments: glob patterns on parameter names, numbers, and names that are misspelt."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

Patterns = str | Sequence[str]


def choose(patterns: Patterns, aliases: Mapping[str, str], setting: str) -> set[str]:
    """The parameters that match a pattern, less those that match one that starts with `!`.

    `aliases` gives the name of the parameter at each path: a shared one has several paths.
    """
    listed = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(listed, (list, tuple, set)) or not all(isinstance(p, str) for p in listed):
        raise TypeError(
            f"{setting} takes a pattern on parameter names, such as '*.weight', or a list of "
            f"them, not a {type(patterns).__name__}."
        )
    included: set[str] = set()
    excluded: set[str] = set()
    for pattern in listed:
        glob = pattern.removeprefix("!")
        matched = {name for path, name in aliases.items() if fnmatchcase(path, glob)}
        if not matched:
            raise ValueError(
                f"The pattern {pattern!r} in {setting} matches no parameter. A pattern covers the "
                f"whole name, as 'head.*' does. The names are: {listing(aliases)}."
            )
        (included if glob == pattern else excluded).update(matched)
    return (included or (set(aliases.values()) if excluded else set())) - excluded


def listing(names: Iterable[object], limit: int = 60) -> str:
    texts = [str(name) for name in names]
    return ", ".join(texts[:limit]) + (
        f" and {len(texts) - limit} more" if len(texts) > limit else ""
    )


def as_list(given: object) -> list[Any]:
    """One name or thing, or several, as a list."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def unknown(what: str, name: object, known: Iterable[str]) -> ValueError:
    known = list(known)
    near = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return ValueError(f"There is no {what} {name!r}.{hint} Choose from: {listing(known)}.")


def check_number(
    value: object, name: str, low: float = 0, high: float = math.inf, *, scheduled: bool = True
) -> None:
    """Refuse all but a finite number from `low` to `high`, or a schedule that starts with one."""
    if scheduled and callable(value):
        try:
            value = float(value(0, 0))
        except TypeError as error:
            raise TypeError(
                f"A schedule for {name} must take (iteration, epoch) and return a number: {error}"
            ) from error
    if not isinstance(value, Real) or not (low <= float(value) <= high and math.isfinite(value)):
        span = f" from {low} to {high}" if high < math.inf else f" of at least {low}"
        span = span if low > -math.inf else ""
        raise ValueError(f"{name} must be a finite number{span}, not {value!r}.")


def name_of(thing: object) -> str:
    """What a function or an object is called in a column, a stage list or a message."""
    thing = getattr(thing, "func", thing)  # a functools.partial
    name = getattr(thing, "name", None)
    if not isinstance(name, str):
        name = getattr(thing, "__name__", type(thing).__name__)
    return "lambda" if name == "<lambda>" else str(name)
