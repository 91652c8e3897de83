"""Time travel on the small workload: what a rewind costs, and whether a long run stays flat."""

import argparse
import random
import statistics
import time
from pathlib import Path

import torch

from tests.benchmarks.workloads import WORKLOADS, interleaved, ratio

EPOCH = 2000  # steps: rows enough that the network is still learning them at the end


def resident_bytes():
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * 4096 if status.exists() else float("nan")


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="the long run is ten times this")
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    torch.manual_seed(0)
    lab = WORKLOADS["small"].lab(EPOCH)
    lab.fit(steps=steps, progress=False)
    pace = WORKLOADS["small"].lab(EPOCH)  # a fork would hold on to the snapshots

    def training(lab, count):
        return lambda: lab.fit(steps=count, progress=False)

    draw, costs = random.Random(0), []
    for _ in range(40):
        rewind = seconds(lambda: lab.rewind(draw.randrange(steps + 1)))
        costs.append(200 * rewind / seconds(training(pace, 200)))
    print(
        f"A rewind to a random step of {steps:,} takes as long as {statistics.median(costs):.0f} "
        f"steps of training (median of 40), and {max(costs):.0f} at worst. Target: 200."
    )

    lab.rewind(steps)
    before = resident_bytes()
    lab.fit(steps=9 * steps, progress=False)
    grown, scalars = resident_bytes() - before, 9 * steps * 8 * len(lab.history.names)
    print(
        f"From {steps:,} to {lab.iteration:,} steps the process grew by {grown / 1e6:.1f} MB. "
        f"The scalar history of those steps is {scalars / 1e6:.1f} MB."
    )
    pace.fit(steps=max(0, steps - pace.iteration), progress=False)
    times = interleaved({"young": training(pace, 400), "old": training(lab, 400)}, rounds=15)
    slowing = ratio(times["old"], times["young"])
    print(f"A step then takes {slowing:.2f} times as long as at step {steps:,}.")


if __name__ == "__main__":
    main()
