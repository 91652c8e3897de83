"""Ready-made data sets. Each docstring gives the credit, and says if it needs a download."""

from __future__ import annotations

import typing as _typing

from labkit.data.images import digits
from labkit.data.toys import bumps, circle, gaussians, moons, plane, spiral, xor

__all__ = ["bumps", "circle", "digits", "gaussians", "moons", "plane", "spiral", "treebank", "xor"]


def treebank(name: str | None = None) -> _typing.Any:
    """A treebank by name, or a small generated one that needs no network."""
    from labkit.data import treebanks

    return treebanks.treebank(name)
