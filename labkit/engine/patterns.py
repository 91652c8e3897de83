"""Choosing parameters by glob patterns on their names, and naming what was misspelt."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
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


def listing(names: Iterable[Any], most: int = 60) -> str:
    names = [str(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def as_list(given: Any) -> list[Any]:
    """One name or thing, or several, as a list."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def unknown(what: str, name: Any, known: Iterable[str]) -> ValueError:
    known = list(known)
    near = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return ValueError(f"There is no {what} {name!r}.{hint} Choose from: {listing(known)}.")


def name_of(thing: Any) -> str:
    """What a function or an object is called in a column, a stage list or a message."""
    thing = getattr(thing, "func", thing)  # a functools.partial
    name = getattr(thing, "name", None)
    if not isinstance(name, str):
        name = getattr(thing, "__name__", type(thing).__name__)
    return "lambda" if name == "<lambda>" else str(name)
