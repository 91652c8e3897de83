"""A checkpoint of format version 1 loads for good. Never write its file again: add a new one.

It holds `trained()`, and its figures are compared within rounding, which differs by processor.
"""

from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import nn

import labkit as lk
from tests.helpers import assert_values, assert_weights, fitted, refused

VERSION_1 = Path(__file__).parent / "fixtures" / "version_1.safetensors"


def build():
    """No random number is drawn, so that no later generator of torch's changes the run."""
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2)).double()
    model[0].weight.data.copy_(torch.tensor([[0.5, -0.25], [0.125, 1.0]]))
    x = torch.arange(16.0, dtype=torch.float64).sin().view(8, 2)
    y = (x[:, 0] > x[:, 1]).long()
    return lk.Lab(
        model,
        lk.Data(x, y, batch_size=4, shuffle=False, validation=lk.Data(x, y)),
        loss=nn.CrossEntropyLoss(label_smoothing=0.1),
        metrics=["accuracy"],
        updater={"*.bias": lk.SGD(0.1, 0.9), "*": lk.Adam(lk.schedules.Cosine(0.05, 20))},
        regularization=[lk.L2(1e-3), lk.WeightDecay(1e-2)],
        average=lk.Average(0.9),
    )


def trained():
    lab = fitted(build(), 2)
    lab.set(lr=0.2, clip=lk.Clip(norm=0.5))
    lab.advance("backward").gradients["1.bias"].neg_()
    return fitted(lab, 2)


def test_version_1_loads_goes_on_and_rewinds():
    lab, expected = build(), trained()
    lab.load(VERSION_1)
    assert (lab.iteration, lab.epoch, lab.lr) == (5, 2, 0.2)
    assert [edit.iteration for edit in lab.history.edits] == [2, 2]
    assert_weights(fitted(lab, 3).model, fitted(expected, 3).model, 1e-9)
    assert_values(lab.history.epochs.values, expected.history.epochs.values, 1e-9)
    for each in (lab, expected):
        each.rewind(4)
    assert_weights(lab.model, expected.model, 1e-9)


def test_a_later_version_is_named(tmp_path):
    with safetensors.safe_open(VERSION_1, "pt") as file:
        metadata = file.metadata() | {"version": "99"}
    safetensors.torch.save_file(safetensors.torch.load_file(VERSION_1), tmp_path / "new", metadata)
    with refused("version 99", kind=ValueError):
        build().load(tmp_path / "new")
