"""Models that differentiate in `forward`, or that squeeze away the axis of a lone row."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import labkit as lk
from tests.helpers import assert_weights, batches, fitted, points, seeded, train_by_hand


class Slope(nn.Linear):
    def forward(self, x):
        x.requires_grad_()
        return torch.autograd.grad(super().forward(x).sin().sum(), x, create_graph=True)[0]


class Squeezing(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


def test_predict_with_a_model_that_differentiates():
    model, x = seeded(lambda: Slope(4, 1)), points(300)[0]
    got = lk.Lab(model, lk.Data(x, x), loss="mse").predict(x)
    torch.testing.assert_close(got, F.linear(x, model.weight, model.bias).cos() * model.weight)
    assert not got.requires_grad and not x.requires_grad


@pytest.mark.parametrize("columns", [1, 3, 8])
@pytest.mark.parametrize("rows, batch_size", [(9, 8), (3, 1), (257, None)])
def test_predict_keeps_a_squeezed_row(columns, rows, batch_size):
    model, (x, y) = seeded(lambda: Squeezing(4, columns)), points(rows)
    lab = lk.Lab(model, lk.Data(x, y), loss="mse")
    got = lab.predict(lk.Data(x, y, batch_size=batch_size) if batch_size else x)
    torch.testing.assert_close(got, model(x))


@pytest.mark.parametrize("columns, loss", [(1, F.mse_loss), (3, F.cross_entropy)])
@pytest.mark.parametrize("micro_batch", [None, 1, 7])
def test_training_and_evaluating_with_a_squeezed_row(columns, loss, micro_batch):
    model, (x, y) = seeded(lambda: Squeezing(4, columns)), points(9)
    y = y.float() if columns == 1 else y
    plain, data = copy.deepcopy(model), lk.Data(x, y, batch_size=8, shuffle=False)
    lab = lk.Lab(model, data, loss=loss, updater=lk.SGD(0.1), micro_batch=micro_batch)
    assert lab.evaluate(data)["loss"] == pytest.approx(loss(model(x), y).item())

    def by_hand(model, x, y):
        return loss(nn.Linear.forward(model, x).squeeze(1), y)

    train_by_hand(plain, torch.optim.SGD(plain.parameters(), 0.1), batches(x, y, steps=4), by_hand)
    assert_weights(fitted(lab, 4).model, plain, 1e-5)
