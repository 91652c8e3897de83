"""Panels on large tensors, deep models and frozen parameters."""

import numpy as np
import pytest
import torch
from torch import nn

from labkit.charts import Line
from labkit.panels import PANELS
from labkit.ui.panels.by_layer import MAX_LAYERS, MAX_VALUES, some_values
from labkit.ui.widgets.frames import encode
from tests.panels import labs


def test_a_sample_is_bounded_and_takes_from_every_tensor_and_column():
    columns = torch.arange(100.0).repeat(10_000, 1)
    values = some_values(columns, torch.full((10_000,), -1.0))
    assert len(values) <= MAX_VALUES and set(values) == set(range(-1, 100))
    assert np.mean(values == -1) == pytest.approx(1 / 101, rel=0.1)


def test_a_large_weight_is_sampled_steadily_and_a_frozen_one_is_left_out():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 3))
    model[0].requires_grad_(False)
    lab = labs.classifier(model=model)
    (now, over_time), (again, _) = PANELS["weights"](lab), PANELS["weights"](lab)
    assert list(now.y_ticks.values()) == ["1 Linear", "2 Linear"]
    assert "sample" in now.x and "sample" in over_time.note
    assert all(np.array_equal(a.x, b.x) for a, b in zip(now.marks, again.marks))
    line = next(mark for mark in over_time.marks if isinstance(mark, Line))
    assert line.y[0] == pytest.approx(model[1].weight.std().item(), rel=0.01)


@pytest.mark.parametrize(
    "name", ["gradients", "clipping", "sizes", "updater_state", "weights", "update_ratio"]
)
def test_a_lazy_step_gives_the_same_charts(monkeypatch, name):
    def frame():
        return encode(PANELS[name](labs.trained(labs.pictures, steps=3)))

    eager = frame()
    monkeypatch.setattr("labkit.runtime.parts.LARGE_BYTES", 0)
    assert frame() == eager


def test_a_small_model_is_not_said_to_be_sampled():
    lab = labs.classifier()
    charts = [*PANELS["weights"](lab), *PANELS["activations"](lab)]
    assert not any("sample" in chart.x + chart.note for chart in charts)


@pytest.mark.parametrize(
    "name", ["activations", "activation_history", "gradients", "weights", "blocks", "update_ratio"]
)
def test_a_deep_model_has_a_bounded_number_of_rows_and_says_so(name):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 4) for _ in range(2 * MAX_LAYERS)]
    charts = PANELS[name](labs.classifier(model=nn.Sequential(*layers, nn.Linear(4, 3))))
    with_rows = [chart for chart in charts if chart.y_ticks]
    assert max(len(chart.y_ticks) for chart in with_rows) == MAX_LAYERS
    assert f"{MAX_LAYERS} of " in with_rows[0].note
    assert list(with_rows[0].y_ticks.values())[-1].startswith(str(2 * MAX_LAYERS))
