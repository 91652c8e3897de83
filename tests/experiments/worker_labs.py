"""Labs that the worker tests train, and the script that `torchrun` runs on a folder."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

import labkit as lk


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kind, self.size = nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(6, 2)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return {"kind": self.kind(hidden), "size": self.size(hidden)}


def weighted_data(rows, seed, **options):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 4, dtype=torch.float64, generator=generator)
    return lk.Data(
        x,
        {"kind": x[:, :3].argmax(1), "size": x[:, 2:].square()},
        sample_weight=torch.rand(rows, dtype=torch.float64, generator=generator),
        mask={"size": torch.rand(rows, 2, generator=generator) > 0.4},
        **options,
    )


def two_headed_lab(**settings):
    """Batches of 7, 7 and 1 rows: uneven shares, and then fewer rows than workers."""
    torch.manual_seed(0)
    return lk.Lab(
        TwoHeads().double(),
        weighted_data(15, 1, batch_size=7, validation=weighted_data(5, 2, batch_size=4)),
        loss={"kind": "crossentropy", "size": "mse"},
        loss_weights={"size": 0.5},
        class_weight={"kind": {0: 2.0}},
        metrics={"kind": ["accuracy"]},
        weighted_metrics={"size": ["mae"]},
        updater=lk.Adam(0.05),
        regularization=lk.L2(0.01),
        clip=lk.Clip(norm=0.5),
        average=lk.Average(0.9),
        **settings,
    )


def own_batches(rank):
    """Three batches for worker 0, and two for worker 1."""
    generator = torch.Generator().manual_seed(rank)
    xs = torch.randn(3 - rank, 4, 4, dtype=torch.float64, generator=generator)
    return [(x, x.sum(1, keepdim=True)) for x in xs]


def regression_lab(batches, seed=0):
    torch.manual_seed(seed)
    data = lk.Data.from_loader(batches, validation=batches)
    return lk.Lab(nn.Linear(4, 1).double(), data, loss="mse", updater=lk.SGD(0.1))


def slow_down_and_stop(lab):
    lab.set(lr=lab.lr / 2)
    if lab.epoch == 3:
        lab.pause()


def outcome(lab, **more):
    history = {name: lab.history.epoch_values(name).tolist() for name in lab.history.epoch_names}
    return {"weights": lab.model.state_dict(), "steps": lab.iteration, "epochs": history, **more}


def main(folder):
    rank, results = int(os.environ["RANK"]), {}

    lab = two_headed_lab()
    lab.every(slow_down_and_stop, epochs=1)
    lab.every(lambda lab: (folder / f"callback {lab.epoch} {rank}").touch(), epochs=1)
    lab.fit(epochs=10, progress=False)
    results["same data"] = outcome(lab, lr=lab.lr)

    lab = regression_lab(own_batches(rank), seed=rank)  # they start from the leader's weights
    lab.fit(epochs=2, progress=False)
    results["own data"] = outcome(lab)

    batches = own_batches(rank)
    batches[1][0][0, 0] += torch.nan if rank == 1 else 0
    lab = regression_lab(batches)
    try:
        lab.fit(epochs=2, progress=False)
    except lk.NonFiniteError as error:
        results["NaN on one"] = outcome(lab, at=error.iteration)

    def trip(step):
        if rank == 1 and step.iteration == 1:
            raise OSError("the disk is full")

    lab = regression_lab(own_batches(rank))
    lab.stages.insert_after("feed", trip)
    try:
        lab.fit(epochs=2, progress=False)
    except (OSError, RuntimeError) as error:
        results["error on one"] = outcome(lab, message=str(error))
    torch.save(results, folder / f"results {rank}")

    lab = two_headed_lab()
    lab.fit(steps=2, progress=False)
    if rank == 1:  # with status 0, so that torchrun leaves the other worker to find out
        torch.distributed.all_reduce = lambda *arguments, **options: os._exit(0)
    try:
        lab.fit(steps=2, progress=False)
    except RuntimeError as error:
        (folder / "death").write_text(str(error), "utf-8")
        lab.save(folder / "survivor")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
