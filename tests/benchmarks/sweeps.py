"""A sweep of 64 runs against 64 hand-written loops: `python -m tests.benchmarks.sweeps`.

Both sides build their models inside the timing, and the sweep its labs and its table too. That
costs the same for any length of run, so the ratio is given for two lengths.
"""

import argparse
import itertools
import statistics

import numpy as np
import torch

import labkit as lk
from tests.benchmarks.workloads import WORKLOADS, hand_epoch, interleaved, ratio

TARGETS = {"tiny": 0.1, "small": 0.5}
GRID = {"lr": np.geomspace(1e-4, 1e-2, 8).tolist(), "seed": range(8)}


def measure(workload, grid, steps, epochs, rounds):
    """The seconds of each round, and the largest relative gap to a separate lab's epoch losses."""
    x, y = workload.arrays(steps)
    results = []

    def build(lr, seed):
        data = lk.Data(x, y, batch_size=workload.batch_size)
        settings = {"metrics": ["accuracy"], "updater": lk.Adam(lr), "seed": seed}
        return lk.Lab(workload.model(), data, loss="crossentropy", **settings)

    def sweep():
        results[:] = [lk.sweep(build, grid, epochs=epochs, progress=False)]
        assert set(results[0].table["way"]) == {"vmap"}

    def by_hand():
        for lr, seed in itertools.product(*grid.values()):
            torch.manual_seed(seed)
            model = workload.model()
            optimizer = torch.optim.Adam(model.parameters(), lr)
            for _ in range(epochs):
                hand_epoch(model, optimizer, x, y, workload.batch_size)

    sweep()  # imports and caches
    torch.optim.Adam(workload.model().parameters())
    seconds = interleaved({"sweep": sweep, "hand": by_hand}, rounds, warm_up=False)
    gaps = []
    for lab, (lr, seed) in zip(results[0], itertools.product(*grid.values())):
        torch.manual_seed(seed)
        alone = build(lr, seed)
        alone.fit(epochs, progress=False)
        ours, theirs = (each.history.epoch_values("loss") for each in (lab, alone))
        gaps.append(np.abs(ours / theirs - 1).max())
    return seconds, gaps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="in an epoch")
    parser.add_argument("--epochs", type=int, nargs="+", default=[4, 12])
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| workload | steps | sweep | 64 loops | ratio | target | loss gap: median, largest |")
    print("| --- " * 7 + "|")
    for (name, target), epochs in itertools.product(TARGETS.items(), options.epochs):
        seconds, gaps = measure(WORKLOADS[name], GRID, options.steps, epochs, options.rounds)
        sweep, hand = (statistics.median(times) for times in seconds.values())
        print(
            f"| {name} | {options.steps * epochs} | {sweep:.2f} s | {hand:.2f} s "
            f"| {ratio(*seconds.values()):.3f} | {target} "
            f"| {np.median(gaps):.0e}, {max(gaps):.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
