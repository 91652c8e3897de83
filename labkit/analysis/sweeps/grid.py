"""From a grid, or a number of random draws, to the settings of each run."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from labkit.data.data import whole_number
from labkit.engine.formula import spell

EXAMPLE = "{'lr': [0.01, 0.1], 'seed': [0, 1, 2]}"


def list_runs(grid: object, samples: int | None, search_seed: int) -> list[dict[str, Any]]:
    """Every combination, with the last key changing fastest; or `samples` draws, for each seed."""
    if isinstance(grid, Mapping):
        axes = {name: _axis(name, given) for name, given in grid.items()}
        runs = _combinations(axes) if samples is None else _draws(axes, samples, search_seed)
    elif not isinstance(grid, (list, tuple)) or not all(isinstance(r, Mapping) for r in grid):
        raise TypeError(
            f"The grid must be a dict of lists, such as {EXAMPLE}, or a list with a dict for each "
            f"run, but a {type(grid).__name__} came."
        )
    elif samples is not None:
        raise ValueError(f"samples= draws from a dict such as {EXAMPLE}, not from a list of runs.")
    else:
        runs = [dict(run) for run in grid]
    if not runs:
        raise ValueError(f"The grid has no run. Give one such as {EXAMPLE}.")
    for run in runs:
        if odd := [name for name in run if not isinstance(name, str)]:
            raise TypeError(f"The keys of a grid name arguments of build, but {odd[0]!r} came.")
        if whole_number(run.get("seed", 0), "A seed", 0) >= 2**64:
            raise ValueError(f"A seed must be below 2**64, as torch needs it, not {run['seed']}.")
    return runs


def _axis(name: str, given: object) -> object:
    """A list of values, or something to draw them from. A lone value stands for a list of one."""
    if _is_distribution(given):
        return given
    if isinstance(given, (np.ndarray, Tensor)) and given.ndim < 2:
        given = given.tolist()
    if isinstance(given, (str, bytes, Mapping)) or not isinstance(given, Iterable):
        return [given]
    values = sorted(given, key=spell) if isinstance(given, (set, frozenset)) else list(given)
    if not values:
        raise ValueError(f"The grid lists no value for {name!r}. Give it at least one.")
    return values


def _is_distribution(given: object) -> bool:
    return hasattr(given, "rvs") or callable(given) and not isinstance(given, (type, nn.Module))


def _combinations(axes: dict[str, Any]) -> list[dict[str, object]]:
    for name, axis in axes.items():
        if not isinstance(axis, list):
            raise ValueError(
                f"{name!r} is a function or a distribution. To draw from it, say how often: "
                "samples=20. To pass it to build as it is, put it in a list."
            )
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


def _draws(axes: dict[str, Any], samples: int, search_seed: int) -> list[dict[str, object]]:
    samples = whole_number(samples, "samples")
    generator = random.Random(whole_number(search_seed, "search_seed", 0))
    seeds = {"seed": axes["seed"]} if isinstance(axes.get("seed"), list) else {}
    drawn = {name: axis for name, axis in axes.items() if name not in seeds}
    if all(isinstance(axis, list) for axis in drawn.values()):
        points = _distinct_points(drawn, samples, generator)
    else:
        points = [{n: _draw(axis, generator) for n, axis in drawn.items()} for _ in range(samples)]
    return [point | seed for point in points for seed in _combinations(seeds)]


def _distinct_points(
    axes: dict[str, list], samples: int, generator: random.Random
) -> list[dict[str, object]]:
    """Draw distinct combinations, without writing out the grid, which may be vast."""
    count = min(samples, math.prod(map(len, axes.values())))
    chosen: dict[tuple[int, ...], None] = {}
    while len(chosen) < count:
        chosen[tuple(generator.randrange(len(axis)) for axis in axes.values())] = None
    return [{name: axes[name][i] for name, i in zip(axes, places)} for places in chosen]


def _draw(axis: Any, generator: random.Random) -> object:
    if isinstance(axis, list):
        return generator.choice(axis)
    if hasattr(axis, "rvs"):
        return np.asarray(axis.rvs(random_state=generator.getrandbits(32))).tolist()
    return axis(generator)
