"""Whatever a DataLoader is given, a lab sees the batches that a hand-written loop sees."""

import time

import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import labkit as lk
from tests.helpers import assert_weights, fitted, refused, seeded

X = torch.arange(10.0)[:, None]
ROWS = data.TensorDataset(X, X / 10)


class Stream(data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = torch.randperm(10, generator=torch.Generator().manual_seed(self.epoch))
        return (ROWS[row] for row in order)


class Shifting(data.Dataset):
    """It reads its epoch at each sample."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 10

    def __getitem__(self, row):
        return ROWS[(row + self.epoch) % 10]


class Refilled(data.IterableDataset):
    def __iter__(self):
        x = torch.empty(2, 1)
        return ((x.copy_(part), part) for part in X.split(2))


class Batches:
    """A batch sampler of its own, with a generator inside a sampler inside a sampler."""

    def __init__(self, sampler):
        self.sampler = BatchSampler(sampler, 4, False)

    def __iter__(self):
        return iter(self.sampler)

    def __len__(self):
        return len(self.sampler)


def generator():
    return torch.Generator().manual_seed(3)


def shard():
    return DistributedSampler(ROWS, 1, 0)


def told(make_part, make_loader):
    """The loader, and the part of it on which a hand-written loop calls `set_epoch`."""
    return lambda: (make_loader(part := make_part()), part)


def untold(make_loader):
    return lambda: (make_loader(), None)


LOADERS = {
    "sampler": told(shard, lambda s: DataLoader(ROWS, 4, sampler=s)),
    "batch sampler": told(shard, lambda s: DataLoader(ROWS, batch_sampler=Batches(s))),
    "batches as samples": told(
        shard, lambda s: DataLoader(ROWS, None, sampler=BatchSampler(s, 4, False))
    ),
    "stream": told(Stream, lambda s: DataLoader(s, 4)),
    "chain": told(Stream, lambda s: DataLoader(data.ChainDataset([s]), 4)),
    "subset of a concatenation": told(
        Shifting, lambda s: DataLoader(data.Subset(s + ROWS, range(12)), 4)
    ),
    "drop_last": untold(lambda: DataLoader(ROWS, 4, drop_last=True)),
    "generator": untold(lambda: DataLoader(ROWS, 4, shuffle=True, generator=generator())),
    "deep generator": untold(
        lambda: DataLoader(
            ROWS, batch_sampler=Batches(data.RandomSampler(ROWS, generator=generator()))
        )
    ),
    "weighted": untold(
        lambda: DataLoader(
            ROWS, 4, sampler=data.WeightedRandomSampler(range(10), 7, generator=generator())
        )
    ),
    "collate_fn": untold(
        lambda: DataLoader(ROWS, 4, collate_fn=lambda rows: data.default_collate(rows[::-1]))
    ),
    "a refilled tensor": untold(lambda: DataLoader(Refilled(), None)),
}


def watched(source):
    lab, seen = lk.Lab(seeded(lambda: nn.Linear(1, 1)), source, loss="mse"), []
    lab.watch("feed", lambda step: seen.append(step.inputs.flatten().tolist()))
    return lab, seen


def by_hand(loader, part, epochs=3):
    seen = []
    for epoch in range(epochs):
        if part is not None:
            part.set_epoch(epoch)
        seen += [x.flatten().tolist() for x, _ in loader]
    return seen


@pytest.mark.parametrize("name", LOADERS)
def test_the_batches_are_those_of_a_loop_also_after_rewinding_and_loading(name, tmp_path):
    lab, seen = watched(LOADERS[name]()[0])
    lab.fit(epochs=3, progress=False)
    assert seen == by_hand(*LOADERS[name]())
    lab.rewind(4)
    lab.save(tmp_path / "run")
    loaded, later = watched(LOADERS[name]()[0])
    loaded.load(tmp_path / "run")
    fitted(loaded, len(seen) - 4)
    assert later == seen[4:]


@pytest.mark.parametrize(
    "source", [lambda s: DataLoader(s, 2), lambda s: lk.Data(s, batch_size=2, shuffle=False)]
)
def test_evaluating_on_the_training_set_leaves_it_in_its_epoch(source):
    lab, seen = watched(source(Shifting()))
    lab.every(lambda lab: lab.evaluate(lab.data), steps=1)
    lab.fit(epochs=3, progress=False)
    assert seen == by_hand(DataLoader(rows := Shifting(), 2), rows)


class SlowFirst(Shifting):
    def __getitem__(self, row):
        time.sleep(0.2 * (row == 0))  # the other worker overtakes
        return super().__getitem__(row)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_workers_that_may_deliver_out_of_order_are_read_in_order():
    options = {"in_order": False, "persistent_workers": True, "prefetch_factor": 3, "timeout": 99}
    loader = DataLoader(SlowFirst(), 2, num_workers=2, **options)
    lab, seen = watched(loader)
    lab.fit(epochs=2, progress=False)
    assert seen == by_hand(DataLoader(rows := Shifting(), 2), rows, epochs=2)
    assert not loader.in_order
    lab.rewind(8)
    assert_weights(lab.model, fitted(watched(DataLoader(Shifting(), 2))[0], 8).model)


def test_none_for_a_batch_does_not_end_the_epoch_in_silence():
    def collate(rows):
        return None if rows[0][0] == 4 else data.default_collate(rows)

    loader = DataLoader(ROWS, 2, collate_fn=collate)
    with refused("None", "is not None", kind=ValueError):
        watched(loader)[0].fit(progress=False)
    lab, seen = watched(lk.Data.from_loader(lambda: (item for item in loader if item is not None)))
    lab.fit(progress=False)
    assert seen == [[0, 1], [2, 3], [6, 7], [8, 9]]
