"""Points in the plane, after the shapes of TensorFlow Playground (Smilkov and Carter).

Without noise every point lies within [-6, 6] on both axes. `noise` is meant to run from 0 to 0.5.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Protocol

import numpy as np

from labkit.data.data import Data, whole_number
from labkit.data.naming import with_names

Points = tuple[np.ndarray, np.ndarray]  # [rows, 2], and labels [rows] or values [rows, 1]
Draw = Callable[[int, float, np.random.Generator], Points]


class DataSet(Protocol):
    """The signature that all the shapes share, for type checkers."""

    def __call__(
        self,
        rows: int = ...,
        noise: float = ...,
        seed: int = ...,
        *,
        batch_size: int = ...,
        validation: float | None = ...,
        split_seed: int = ...,
    ) -> Data: ...


def _data_set(draw: Draw) -> DataSet:
    """Turn a function that draws points into a data set with its name and docstring."""

    def build(
        rows: int = 500,
        noise: float = 0.0,
        seed: int = 0,
        *,
        batch_size: int = 32,
        validation: float | None = 0.2,
        split_seed: int = 0,
    ) -> Data:
        rows = whole_number(rows, "rows", 2)
        if not isinstance(noise, Real) or not 0 <= noise < math.inf:
            raise ValueError(f"noise must be a number from 0 up (0.5 is a lot), not {noise!r}.")
        x, y = draw(rows, noise, np.random.default_rng(seed))
        labelled = y.ndim == 1
        data = Data(
            x.astype(np.float32),
            y.astype(np.int64 if labelled else np.float32),
            batch_size=batch_size,
            validation=validation,
            split_seed=split_seed,
        )
        return with_names(data, features=["x1", "x2"], classes="01" if labelled else ())

    # Not functools.wraps, with which help would show the signature of `draw`.
    build.__name__ = build.__qualname__ = draw.__name__
    build.__doc__ = draw.__doc__
    return build


def _polar(radius: np.ndarray, angle: np.ndarray) -> np.ndarray:
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)


def _blurred(x: np.ndarray, reach: float, random: np.random.Generator) -> np.ndarray:
    return x + reach * random.uniform(-1, 1, x.shape)


@_data_set
def circle(rows: int, noise: float, random: np.random.Generator) -> Points:
    """A disc (label 1) inside a ring (label 0). Noise flips labels near the border.

    >>> data = lk.datasets.circle()
    >>> data.x.shape, data.y.shape
    (torch.Size([400, 2]), torch.Size([400]))
    """
    inside = np.arange(rows) % 2 == 1
    radius = random.uniform(np.where(inside, 0, 3.5), np.where(inside, 2.5, 5))
    x = _polar(radius, random.uniform(0, 2 * math.pi, rows))
    return x, np.linalg.norm(_blurred(x, 5 * noise, random), axis=1) < 2.5


@_data_set
def xor(rows: int, noise: float, random: np.random.Generator) -> Points:
    """Four quadrants: label 1 where the coordinates have the same sign.

    >>> data = lk.datasets.xor()
    >>> bool(((data.x.prod(dim=1) > 0) == data.y).all())
    True
    """
    x = random.uniform(0.3, 5.3, (rows, 2)) * random.choice([-1, 1], (rows, 2))
    return x, _blurred(x, 5 * noise, random).prod(axis=1) >= 0


@_data_set
def gaussians(rows: int, noise: float, random: np.random.Generator) -> Points:
    """Two round clouds, at (-2, -2) with label 0 and at (2, 2) with label 1.

    >>> data = lk.datasets.gaussians(rows=100, validation=0.5)
    >>> len(data), len(data.validation)
    (50, 50)
    """
    labels = np.arange(rows) % 2
    centres = 4.0 * labels[:, None] - 2
    return random.normal(centres, math.sqrt(0.5 + 7 * noise), (rows, 2)), labels


@_data_set
def spiral(rows: int, noise: float, random: np.random.Generator) -> Points:
    """Two arms that wind around each other one and three quarter times.

    The points are evenly spaced, so `seed` matters only with some `noise`.

    >>> data = lk.datasets.spiral(noise=0.1)
    >>> data.features, data.classes
    (['x1', 'x2'], ['0', '1'])
    """
    labels = np.arange(rows) % 2
    along = (np.arange(rows) // 2 + 1) / math.ceil(rows / 2)  # from just off the centre to 1
    x = _polar(5 * along, math.pi * (labels - 0.5 - 3.5 * along))
    return _blurred(x, noise, random), labels


@_data_set
def moons(rows: int, noise: float, random: np.random.Generator) -> Points:
    """Two half circles that reach into each other.

    >>> data = lk.datasets.moons(validation=None)
    >>> data.y.bincount().tolist()
    [250, 250]
    """
    labels = np.arange(rows) % 2
    upper = _polar(np.full(rows, 3.2), random.uniform(0, math.pi, rows)) - [1.6, 0.8]
    x = np.where(labels[:, None] == 0, upper, -upper)
    return random.normal(x, 0.15 + 2 * noise), labels


@_data_set
def plane(rows: int, noise: float, random: np.random.Generator) -> Points:
    """For regression: the slope (x1 + x2) / 10.

    >>> data = lk.datasets.plane()
    >>> torch.allclose(data.y[:, 0], data.x.sum(dim=1) / 10, atol=1e-6)
    True
    """
    x = random.uniform(-6, 6, (rows, 2))
    return x, _blurred(x, 6 * noise, random).sum(axis=1, keepdims=True) / 10


@_data_set
def bumps(rows: int, noise: float, random: np.random.Generator) -> Points:
    """For regression: three peaks of height 1 and three pits, in a chequer pattern.

    >>> data = lk.datasets.bumps()
    >>> data.y.shape
    torch.Size([400, 1])
    """
    centres = np.array([(across, up) for across in (-4, 0, 4) for up in (2.5, -2.5)])
    signs = np.array([1, -1, -1, 1, 1, -1])
    x = random.uniform(-6, 6, (rows, 2))
    distances = np.linalg.norm(_blurred(x, 6 * noise, random)[:, None] - centres, axis=2)
    return x, (np.clip(1 - distances / 2, 0, None) @ signs)[:, None]  # the cones do not overlap
