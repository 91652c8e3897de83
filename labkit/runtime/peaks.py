"""The peak of a schedule that is a plain function, which stands in for its base rate."""

from __future__ import annotations

import math
from collections.abc import Sequence

from labkit.engine.schedules import Scheduled, value_at

LONGEST_WARMUP = 50_000


def peak_of(value: Scheduled, past: Sequence[tuple[int, int]]) -> float:
    """The max over these `(iteration, epoch)`, or the top of the rise that it is part of."""
    values = [value_at(value, *point) for point in past]
    best = values.index(max(values))
    starts = past[max(0, best - 1) : best + 1]  # the top may lie between two of the points
    return float(max(values[best], *(_top_of_rise(value, *start) for start in starts)))


def _top_of_rise(value: Scheduled, iteration: int, epoch: int) -> float:
    """Where a rise from here ends; 0 for one with no end."""
    top = value_at(value, iteration, epoch)
    for _ in range(LONGEST_WARMUP):
        for point in ((iteration + 1, epoch), (iteration, epoch + 1)):
            try:
                ahead = value_at(value, *point)
            except OverflowError:
                return 0
            except Exception:  # it is not defined so far ahead
                continue
            if ahead > top:
                top, (iteration, epoch) = ahead, point
                break
        else:
            return float(top) if math.isfinite(top) else 0
    return 0
