"""Which way a metric should go, and the weights that a fit with early stopping ends with."""

import pytest
import torch
from torch import nn
from torchmetrics import MeanAbsoluteError, MetricCollection
from torchmetrics.regression import MinkowskiDistance

import labkit as lk
from tests.helpers import refused


def overshooting_lab(lr=1.0, **settings):
    """w goes 1, 2, 3, ... an epoch, and validation is best at w = 3."""
    model = lk.Model(lambda x, w: x * w, w=torch.zeros(1))
    ones = torch.ones(1, 1)
    data = lk.Data(ones, 100 * ones, validation=lk.Data(ones, 3 * ones))
    return lk.Lab(model, data, loss="mae", updater=lk.SGD(lr), **settings)


def miss_score(output, target):
    return (output - target).abs()


def closeness(output, target):
    return -(output - target).abs()


def less_error(output, target):
    return -(output - target).abs()


less_error.higher_is_better = True
DIRECTED = [
    ("rmse", "val_rmse"),
    (nn.MSELoss(), "val_MSELoss"),
    (less_error, "val_less_error"),
    (MinkowskiDistance(1), "val_MinkowskiDistance"),
    (MetricCollection({"score": MeanAbsoluteError()}), "val_score"),
]


@pytest.mark.parametrize("metric, name", DIRECTED)
def test_callbacks_take_the_direction_from_the_metric(metric, name, tmp_path):
    lab, loaded = overshooting_lab(metrics=[metric]), overshooting_lab(metrics=[metric])
    lab.every(lambda lab: lab.set(lr=1.0), epochs=1)
    lab.every(lk.Checkpoint(tmp_path / "best", best=name), epochs=1)
    lab.every(lk.EarlyStopping(name, patience=2), epochs=1)
    lab.fit(epochs=20, progress=False)
    loaded.load(tmp_path / "best")
    assert (lab.epoch, lab.model.w.item(), loaded.epoch) == (5, 3, 3)


def sweep(metric, **options):
    def build(lr):
        return overshooting_lab(lr, metrics=[metric])

    return lk.sweep(build, {"lr": [1.0, 3.0, 9.0]}, epochs=1, progress=False, **options)


@pytest.mark.parametrize("metric, name", DIRECTED)
def test_a_sweep_takes_the_direction_from_the_metric(metric, name):
    assert sweep(metric, by=name).best_settings == {"lr": 3}


def test_a_metric_with_no_direction_asks_for_a_mode():
    def stop(metric, **options):
        lab = overshooting_lab(metrics=[metric])
        lab.every(lk.EarlyStopping(f"val_{metric.__name__}", **options), epochs=1)
        lab.fit(epochs=9, progress=False)
        return lab.model.w.item()

    with pytest.warns(UserWarning, match="mode="):
        stop(miss_score)
    with pytest.warns(UserWarning, match="mode="):
        sweep(miss_score, by="val_miss_score")
    with refused("mode="):
        stop(closeness)
    with refused("mode="):
        sweep(closeness, by="val_closeness")
    assert stop(miss_score, mode="min") == stop(closeness, mode="max") == 3


def patient_lab(**options):
    lab = overshooting_lab()
    return lab, lab.every(lk.EarlyStopping(patience=9, **options), epochs=1)


@pytest.mark.parametrize("restore_best, expected", [(True, 3), (False, 5)])
def test_a_fit_that_runs_out_ends_with_the_best_weights(restore_best, expected):
    lab, _ = patient_lab(restore_best=restore_best)
    lab.fit(epochs=5, progress=False)
    assert (lab.epoch, lab.model.w.item()) == (5, expected)


def test_many_short_fits_train_as_one_long_one_and_can_be_rewound():
    lab, _ = patient_lab()
    for _ in range(7):
        lab.fit(epochs=1, progress=False)
    assert lab.history.epochs["val_loss"].tolist() == [2, 1, 0, 1, 2, 3, 4]
    assert lab.model.w.item() == 3
    assert lab.trace(lambda step: step.loss.item()) == [100, 99, 98, 97, 96, 95, 94]
    lab.rewind(5)
    assert lab.step().loss == 95


@pytest.mark.parametrize(
    "between, start",
    [
        (lambda lab, handle: None, 5),
        (lambda lab, handle: lab.set(lr=0.5), 5),
        (lambda lab, handle: lab.every(lk.EarlyStopping(patience=8), epochs=1), 5),
        (lambda lab, handle: (lab.save("run"), lab.load("run")), 5),
        (lambda lab, handle: lab.fit(steps=0, progress=False), 5),
        (lambda lab, handle: handle.remove(), 3),
        (lambda lab, handle: lab.model.w.data.fill_(20), 20),
    ],
)
def test_the_weights_that_training_goes_on_from(between, start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lab, handle = patient_lab()
    lab.fit(epochs=5, progress=False)
    between(lab, handle)
    assert lab.step().loss == 100 - start


def test_a_breakpoint_leaves_the_weights_as_they_are():
    lab, _ = patient_lab()
    lab.fit(until=lambda step: step.iteration == 4, progress=False)
    assert lab.model.w.item() == 5
