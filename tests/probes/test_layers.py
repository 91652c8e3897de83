"""Which layers a step has, what kind each is, and their figures."""

import math

import pytest
import torch
from torch import nn

import labkit as lk
from labkit.analysis.probes.layers import layer_norms, layers_of, norm


def layers(model, x):
    lab = lk.Lab(model, lk.Data(x), loss=lk.Term(lambda step: step.outputs["output"].sum()))
    return {layer.name: layer for layer in layers_of(lab.peek())}


@pytest.mark.parametrize(
    ("first", "shape"),
    [
        (nn.Linear(3, 4), (5, 4, 3)),
        (nn.Conv1d(3, 4, 1), (5, 3, 4)),
        (nn.Conv2d(3, 4, 1), (5, 3, 4, 4)),
    ],
)
def test_dead_units_are_counted_along_the_right_axis(first, shape):
    first.bias.data = torch.tensor([50.0, 50, 50, -50])
    model = nn.Sequential(nn.Sequential(first, nn.ReLU(inplace=True)), nn.Dropout(), nn.Flatten())
    found = layers(model, torch.rand(shape))
    assert [(name, layer.kind) for name, layer in found.items()] == [("0.0", None), ("0.1", "relu")]
    assert found["0.1"].dead_share() == 0.25 and math.isnan(found["0.1"].saturated_share())


def test_a_relu_that_is_no_module_is_found_by_its_gradient():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.third = (nn.Linear(4, 4) for _ in range(3))
            self.first.bias.data = torch.tensor([50.0, 50, -50, -50])

        def forward(self, x):
            return self.third(self.second(self.first(x).relu()).sin())

    found = layers(Network(), torch.rand(6, 4))
    assert [layer.kind for layer in found.values()] == ["relu", None, None]
    assert found["first"].dead_share() == 0.5


def test_kept_values_are_known_by_the_bounds_that_they_touch():
    def network(x, scale):
        kinds = {
            "relu": x.relu(),
            "tanh": x.tanh(),
            "sigmoid": x.sigmoid(),
            "softmax": x.softmax(1),
        }
        for name, value in (kinds | {"plain": x, "small": x / 100}).items():
            lk.keep(name, value)
        return x * scale

    x = torch.tensor([[-9.0, -0.1, 0.2, 9.0]])
    found = layers(lk.Model(network, scale=torch.ones(())), x)
    kinds = {name: layer.kind for name, layer in found.items() if layer.kind}
    assert kinds == {"relu": "relu", "tanh": "tanh", "sigmoid": "sigmoid"}
    assert found["tanh"].saturated_share() == found["sigmoid"].saturated_share() == 0.5


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_norms_hold_where_the_squares_leave_float32(scale):
    three, four = torch.tensor([3.0 * scale]), torch.tensor([[4.0 * scale]])
    assert norm(torch.cat([three, four[0]])) / scale == pytest.approx(5)
    found = layer_norms({"a.b.weight": four, "a.b.bias": three, "W": four})
    assert {name: value / scale for name, value in found.items()} == pytest.approx(
        {"a.b": 5, "W": 4}
    )
