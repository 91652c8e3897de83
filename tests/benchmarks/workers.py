"""Two one-thread workers beside one, on a convolutional network. Starting a worker is timed too."""

import argparse
import statistics

import torch
from torch import nn

import labkit as lk
from tests.benchmarks.workloads import interleaved, ratio


def build():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1600, 10)),
    )
    data = lk.Data(torch.randn(4096, 1, 28, 28), torch.randint(10, (4096,)), batch_size=128)
    return lk.Lab(model, data, loss="crossentropy", metrics=["accuracy"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)

    def fitting(workers, steps=options.steps):
        return lambda: build().fit(steps=steps, workers=workers, progress=False)

    contestants = {"one": fitting(1), "two": fitting(2), "start": fitting(2, steps=0)}
    seconds = interleaved(contestants, options.rounds, warm_up=False)
    one, two, start = (statistics.median(times) for times in seconds.values())
    print(f"{options.steps} steps of 128 rows: {one:.1f} s with one worker, {two:.1f} s with two.")
    print(f"Two are {ratio(seconds['one'], seconds['two']):.2f} times as fast (target 1.5),")
    print(f"and {one / (two - start):.2f} times without the {start:.1f} s that starting takes.")


if __name__ == "__main__":
    main()
