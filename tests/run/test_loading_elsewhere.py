"""Loading into a lab with other data or another model names the difference."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

import labkit as lk
from tests.helpers import assert_same_run, assert_weights, fitted, points, refused, seeded

X, Y = points(24)
ROWS = TensorDataset(X, Y)


def changed(tensor, by=1):
    tensor = tensor.clone()
    tensor.view(-1)[17] += by
    return tensor


class Arrays(Dataset):
    def __init__(self, x):
        self.x, self.y = x.numpy(), Y.numpy()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


class Net(nn.Module):
    def __init__(self, rate=0.1, middle=nn.ReLU, last=functional.relu, scale=1.0, tie=None):
        super().__init__()
        self.a, self.b, self.c = seeded(lambda: [nn.Linear(4, 4) for _ in range(3)])
        self.drop, self.middle, self.last, self.factor = nn.Dropout(rate), middle(), last, scale
        self.calls = 0
        if tie:
            self.c.weight = getattr(self, tie).weight

    def forward(self, x):
        self.calls += 1
        return self.factor * self.c(self.last(self.b(self.drop(self.middle(self.a(x))))))


def lab_of(data=None, **options):
    return lk.Lab(Net(**options), lk.Data(X, Y) if data is None else data, loss="crossentropy")


def table(x=X, **options):
    return lk.Data.from_table(
        pd.DataFrame(x.numpy(), columns=list("abcd")).assign(y=list("uvwz") * 6), "y", **options
    )


def split(**options):
    return lk.Data(X, Y, validation=0.25, **options)


def sampled(rows):
    return DataLoader(ROWS, 4, sampler=SubsetRandomSampler(rows))


SAME, OTHER = lk.Data(X, Y), lk.Data(changed(X), Y)
DATA = {
    "split": (split(), split(split_seed=1), "split_seed.*trained on"),
    "a table's split": (table(), table(split_seed=1), "split_seed"),
    "a table's values": (table(), table(2 * X), "x has other values"),
    "one value": (SAME, lk.Data(changed(X, 0.01), Y), "training data's x has other values"),
    "one label": (SAME, lk.Data(X, changed(Y)), "training data's y"),
    "order": (SAME, lk.Data(X.flip(0), Y.flip(0)), "other values"),
    "weights": (SAME, lk.Data(X, Y, sample_weight=X[:, 0].abs()), "sample_weight"),
    "mask": (SAME, lk.Data(X, Y, mask=Y > 0), "mask"),
    "shuffle": (SAME, lk.Data(X, Y, shuffle=False), "shuffle is True in the file and False"),
    "no validation": (lk.Data(X, Y, validation=SAME), SAME, "validation is given in the file"),
    "validation": (
        lk.Data(X, Y, validation=SAME),
        lk.Data(X, Y, validation=OTHER),
        "validation data's x",
    ),
    "data set": (lk.Data(Arrays(X)), lk.Data(Arrays(changed(X))), "content"),
    "samples": (
        DataLoader(list(zip(X, Y.tolist())), 8),
        DataLoader(list(zip(X, changed(Y).tolist())), 8),
        "content",
    ),
    "subset": (lk.Data(Subset(ROWS, range(8))), lk.Data(Subset(ROWS, range(1, 9))), "other rows"),
    "sampled rows": (sampled(range(8)), sampled(range(1, 9)), "other rows"),
    "batch size": (DataLoader(ROWS, 8), DataLoader(ROWS, 9), "batch_size is 8 in the file and 9"),
    "length": ([(X, Y)] * 3, [(X, Y)] * 2, "length is 3 in the file and 2"),
    "batches": ([(X, Y)], [(changed(X), Y)], "content"),
    "a loader's shuffle": (DataLoader(ROWS, 8), DataLoader(ROWS, 8, shuffle=True), "shuffle"),
    "a loader's rows": (DataLoader(ROWS, 8), DataLoader(Arrays(changed(X)), 8), "content"),
    "steps_per_epoch": ([(X, Y)], lk.Data.from_loader([(X, Y)], steps_per_epoch=3), "per_epoch"),
}
MODELS = {
    "dropout": ({"rate": 0.5}, r"p of the layer 'drop' \(Dropout\) is 0.1 in the file and 0.5"),
    "layer": ({"middle": nn.Tanh}, "'middle' is ReLU in the file and Tanh here"),
    "function": ({"last": functional.gelu}, "relu in the file and gelu here"),
    "number": ({"scale": 2}, "factor of the model"),
}
CASES = {name: ({"data": a}, {"data": b}, cause) for name, (a, b, cause) in DATA.items()}
CASES |= {name: ({}, options, cause) for name, (options, cause) in MODELS.items()}


@pytest.mark.parametrize("name", CASES)
def test_a_difference_is_named_and_the_weights_still_load(name, tmp_path):
    first, second, cause = CASES[name]
    saved, lab = fitted(lab_of(**first), 4), fitted(lab_of(**second), 1)
    saved.save(path := tmp_path / "run")
    lab_of(**first).load(path)  # with no warning

    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=cause):
        lab.load(path)
    assert_same_run(fitted(lab, 1), fitted(lab_of(**second), 2))

    with pytest.warns(UserWarning, match=cause) as told:
        lab.load(path)
    assert [warning.filename for warning in told] == [__file__]
    assert_weights(lab.model, saved.model)
    assert fitted(lab, 2).iteration == 6


@pytest.mark.parametrize("saved, own", [("a", None), (None, "a"), ("a", "b")])
def test_other_ties_are_refused(saved, own, tmp_path):
    fitted(lab_of(tie=saved), 2).save(tmp_path / "run")
    lab = lab_of(tie=own)
    with refused("'c.weight'", "tied to 'a.weight'", kind=ValueError):
        lab.load(tmp_path / "run")
    assert_same_run(fitted(lab, 2), fitted(lab_of(tie=own), 2))


@pytest.mark.parametrize(
    "data",
    [
        lk.Data(X.nextafter(X + 1), Y),
        lk.Data(np.asfortranarray(X.double().numpy()), Y.tolist()),
        lk.Data(X, Y, batch_size=5),
    ],
    ids=["last bits", "another dtype and layout", "a batch size, which the file sets"],
)
def test_the_same_data_in_another_form_loads_without_a_warning(data, tmp_path):
    fitted(lab_of(), 2).save(tmp_path / "run")
    lab_of(data).load(tmp_path / "run")


def test_one_label_among_many_is_noticed(tmp_path):
    x, y = points(300_000)
    lab_of(lk.Data(x, y)).save(tmp_path / "run")
    y[-5] += 1
    with pytest.warns(UserWarning, match="y has other values"):
        lab_of(lk.Data(x, y)).load(tmp_path / "run")


def test_saving_reads_no_sample(tmp_path):
    class Untouchable(Arrays):
        def __getitem__(self, row):
            raise AssertionError

    lab_of(DataLoader(Untouchable(X.masked_fill(X > 1, torch.nan)), 4)).save(tmp_path / "run")
