"""Pacing on a clock that the tests move, and the command queue."""

import asyncio
import threading

import pytest

from labkit.ui.widgets import pacing
from labkit.ui.widgets.commands import Commands
from labkit.ui.widgets.pacing import SHARE, Job, fair_share


@pytest.mark.parametrize("costs", [[0.001] * 3, [0.001, 0.001, 0.05], [0.001, 0.02, 0.3]])
def test_displays_keep_to_their_share_and_cheap_ones_to_ten_frames_a_second(monkeypatch, costs):
    now, runs = 0.0, [0] * len(costs)
    monkeypatch.setattr(pacing, "perf_counter", lambda: now)

    def work(index):
        nonlocal now
        now += costs[index]
        runs[index] += 1

    jobs = [Job(lambda index=index: work(index)) for index in range(len(costs))]
    for _ in range(6000):
        now += 0.1
        share = fair_share(jobs)
        for job in jobs:
            if job.due(share):
                job.run()
    assert sum(cost * count for cost, count in zip(costs, runs)) / now < 1.05 * SHARE
    assert runs[0] == 6000
    assert min(runs) > 50


def test_commands_from_another_thread_run_in_order_on_the_loop_s_thread():
    done = []

    async def main():
        commands = Commands()

        def click():
            for name, key in [("play", None), ("to 1", "go"), ("step", None), ("to 2", "go")]:
                commands.put(lambda name=name: done.append((name, threading.get_ident())), key)

        thread = threading.Thread(target=click)
        thread.start()
        thread.join()
        assert done == []
        await asyncio.sleep(0)

    asyncio.run(main())
    assert done == [(name, threading.get_ident()) for name in ("play", "step", "to 2")]
