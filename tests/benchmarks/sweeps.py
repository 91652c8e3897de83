"""A sweep of 64 runs against 64 hand-written loops: `python -m tests.benchmarks.sweeps`.

Both sides build their models inside the timing, and the sweep its labs and its table too.
"""

import argparse
import itertools
import statistics

import numpy as np
import torch

import labkit as lk
from tests.benchmarks.workloads import WORKLOADS, hand_epoch, interleaved, ratio

TARGETS = {"tiny": 0.1, "small": 0.5}
GRIDS = {
    "8 rates x 8 seeds": {"lr": np.geomspace(1e-4, 1e-2, 8).tolist(), "seed": range(8)},
    "64 seeds": {"lr": [1e-3], "seed": range(64)},
}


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
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"64 runs of {options.steps * options.epochs} steps, one thread")
    print("| workload | grid | sweep | hand loops | ratio | target | loss gap: median, largest |")
    print("| --- " * 7 + "|")
    for (name, target), (label, grid) in itertools.product(TARGETS.items(), GRIDS.items()):
        seconds, gaps = measure(
            WORKLOADS[name], grid, options.steps, options.epochs, options.rounds
        )
        sweep, hand = (statistics.median(times) for times in seconds.values())
        print(
            f"| {name} | {label} | {sweep:.2f} s | {hand:.2f} s | {ratio(*seconds.values()):.3f} "
            f"| {target} | {np.median(gaps):.0e}, {max(gaps):.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
