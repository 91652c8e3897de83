"""When to redraw: by the clock, and never so often that watching slows training down."""

import math
from collections.abc import Callable, Iterable
from time import perf_counter

from labkit.journal.view import FRAME_SECONDS

SHARE = 0.1  # of the kernel's time, for all displays together


class Job:
    """Something to redraw after the lab has changed: at most once a `period`, while `wanted`."""

    def __init__(
        self,
        work: Callable[[], object],
        *,
        period: float = FRAME_SECONDS,
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self.work, self.period, self.wanted = work, period, wanted
        self.restart()

    def restart(self) -> None:
        """Forget what the work has cost so far."""
        self.stale = True
        self.cost = 0.0  # seconds
        self.started = -math.inf

    def run(self) -> None:
        first = self.started == -math.inf
        self.stale, self.started = False, perf_counter()
        try:
            self.work()
        finally:
            spent = perf_counter() - self.started
            # The first run pays for imports and caches, and says little about the next.
            counted = min(spent, self.period * SHARE) if first else spent
            self.cost = max(counted, (self.cost + counted) / 2)

    def due(self, share: float) -> bool:
        # A lab calls about once a period itself, so a call that is a little early counts.
        return perf_counter() - self.started >= max(0.75 * self.period, self.cost / share)


def fair_share(jobs: Iterable[Job]) -> float:
    """The share that one job may take: cheap jobs get all they need, and others split the rest."""
    needs = sorted(job.cost / job.period for job in jobs)
    left = SHARE
    for served, need in enumerate(needs):
        if need > (equal := left / (len(needs) - served)):
            return equal
        left -= need
    return SHARE
