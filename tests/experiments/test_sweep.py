"""Grids, seeds, failures, and what a sweep returns."""

import random
import signal

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

import labkit as lk
from labkit.analysis.sweeps import plots
from labkit.analysis.sweeps.grid import list_runs
from labkit.charts import Band, Image, Line, Points, Text

X = torch.randn(40, 2, generator=torch.Generator().manual_seed(0))
DATA = lk.Data(X, X.sum(1), batch_size=16, validation=0.2)


def build(lr=0.1, width=3, seed=0):
    model = nn.Sequential(nn.Linear(2, width), nn.Linear(width, 1))
    return lk.Lab(model, DATA, loss="mse", metrics=["mae"], updater=lk.SGD(lr), seed=seed)


def sweep(build, grid, epochs=2, **options):
    return lk.sweep(build, grid, epochs=epochs, progress=False, **options)


@pytest.fixture(scope="module")
def result():
    return sweep(build, {"lr": [0.1, 0.01, 1e20], "width": [3, 2], "seed": [0, 1, 2]}, epochs=3)


def marks(chart, kind):
    return [mark for mark in chart.marks if isinstance(mark, kind)]


def test_a_grid_gives_every_combination_in_order():
    runs = list_runs({"a": np.array([1, 2]), "name": "relu", "b": range(2)}, None, 0)
    assert [tuple(run.values()) for run in runs] == [
        (1, "relu", 0),
        (1, "relu", 1),
        (2, "relu", 0),
        (2, "relu", 1),
    ]


def test_a_random_search_repeats_each_draw_for_each_seed():
    grid = {
        "lr": scipy.stats.loguniform(1e-4, 1e-1),
        "decay": lambda draw: draw.uniform(2, 3),
        "width": [4, 8],
        "seed": [0, 1],
    }
    runs = list_runs(grid, 5, 0)
    assert [run["seed"] for run in runs] == [0, 1] * 5
    assert [run | {"seed": 1} for run in runs[::2]] == runs[1::2]
    assert len({run["lr"] for run in runs}) == 5
    assert all(1e-4 <= run["lr"] <= 1e-1 and 2 <= run["decay"] <= 3 for run in runs)
    assert runs == list_runs(grid, 5, 0) != list_runs(grid, 5, 1)


@pytest.mark.parametrize(("samples", "count"), [(5, 5), (100, 6)])
def test_draws_from_lists_do_not_repeat(samples, count):
    runs = list_runs({"a": [1, 2, 3], "b": [1, 2]}, samples, 0)
    assert len(runs) == len({tuple(run.values()) for run in runs}) == count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"lr": []}}, "no value for 'lr'"),
        ({"grid": []}, "no run"),
        ({"grid": [0.1]}, "dict of lists"),
        ({"grid": {1: [2]}}, "name arguments"),
        ({"grid": {"rate": [0.1]}}, "unexpected keyword argument 'rate'"),
        ({"grid": {"seed": [0.5]}}, "A seed must be a whole number"),
        ({"grid": {"lr": lambda draw: 0.1}}, "samples=20"),
        ({"grid": [{"lr": 0.1}], "samples": 2}, "not from a list"),
        ({"samples": 0}, "samples must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"by": "mystery"}, "fall or rise"),
        ({"build": build()}, "function that returns a new lab"),
        ({"build": lambda lr: build().model}, "returned a Sequential"),
        ({"build": lambda lr: build(-lr)}, "lr must be"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(**{"build": build, "grid": {"lr": [0.1, 0.2]}, **arguments})


def test_a_model_made_outside_build_is_refused():
    model = nn.Linear(2, 1)
    with pytest.raises(ValueError, match="Make the model inside build"):
        sweep(lambda seed: lk.Lab(model, DATA, loss="mse"), {"seed": [0, 1]})


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def seed_all(seed):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)


@pytest.mark.parametrize(
    ("grid", "seeds"), [({"seed": [3, 4]}, [3, 4]), ({"lr": [0.1, 0.2]}, [9, 9])]
)
def test_building_is_seeded_and_the_callers_generators_are_left_alone(grid, seeds):
    seen = []

    def noting(lr=0.1):
        seen.append(draws())
        return build(lr)

    seed_all(9)
    result = sweep(noting, grid)
    seen.append(draws())
    assert seen == [(seed_all(seed), draws())[1] for seed in (*seeds, 9)]
    assert [lab.settings["seed"] for lab in result] == grid.get("seed", [0, 0])


def test_the_table_holds_the_last_epoch_of_each_lab(result):
    table = result.table
    assert list(table) == [
        *("lr", "width", "seed", "loss", "mae", "val_loss", "val_mae"),
        *("epochs", "status", "way", "why", "error"),
    ]
    assert table["status"].tolist() == ["done"] * 12 + ["diverged"] * 6
    assert list(result.errors) == list(range(12, 18)) and table["val_loss"][12:].isna().all()
    for lab, value in zip(list(result)[:12], table["val_loss"]):
        assert lab.evaluate()["loss"] == pytest.approx(value, rel=1e-4)


def test_the_best_run_and_the_summary_agree_with_pandas(result):
    table = result.table
    row = table["val_loss"].idxmin()
    assert result.best is result[row] is result.lab(**result.best_settings)
    expected = table.groupby(["lr", "width"])["val_loss"].agg(["mean", "std"]).sort_values("mean")
    np.testing.assert_allclose(result.summary[["val_loss", "val_loss_std"]], expected)
    assert result.summary["runs"].tolist() == [3, 3, 3, 3, 0, 0]


def test_ranking_by_another_figure():
    result = sweep(build, {"lr": [0.1, 0.001]}, by="val_mae", mode="max")
    assert result.best_settings == {"lr": 0.001}
    misspelt = sweep(build, {"lr": [0.1]}, by="val_mse")
    assert len(misspelt.table) == 1  # the training is not lost
    with pytest.raises(ValueError, match="Did you mean 'val_mae'"):
        misspelt.best_settings  # noqa: B018


def test_looking_up_what_is_not_there(result):
    with pytest.raises(ValueError, match="6 runs have these settings"):
        result.lab(lr=0.1)
    with pytest.raises(ValueError, match="Did you mean 'width'"):
        result.heatmap("lr", "widht")
    with pytest.raises(IndexError, match="from 0 to 17"):
        result[18]
    with pytest.raises(ValueError, match="No run has a result"):
        sweep(build, {"lr": [1e20]}).best  # noqa: B018


def test_curves_show_the_mean_and_the_range_of_the_seeds(result):
    chart = result._charts(["val_loss"])[0]
    seeds = np.array([result[row].history.epoch_values("val_loss") for row in (3, 4, 5)])
    line, band = marks(chart, Line)[1], marks(chart, Band)[1]
    assert line.label == "lr=0.1, width=2" and "6 diverged" in chart.note
    np.testing.assert_allclose(line.y, seeds.mean(0))
    np.testing.assert_allclose([band.low, band.high], [seeds.min(0), seeds.max(0)])
    assert [axes.get_title(loc="left") for axes in result.plot().axes] == ["loss", "val_loss"]


def test_the_heat_map_is_a_pivot_table(result):
    chart = plots.heat_map(result._trials, "lr", "width", "val_mae")
    expected = result.table.groupby(["width", "lr"])["val_mae"].mean().unstack()
    np.testing.assert_allclose(marks(chart, Image)[0].values, expected)
    assert list(chart.x_ticks.values()) == ["0.01", "0.1", "1e+20"]
    assert [text.texts for text in marks(chart, Text)] == [["diverged"]] * 2
    assert result.heatmap().axes[0].get_ylabel() == "width"


def test_a_random_search_names_its_best_curves_and_is_mapped_as_points():
    grid = {"lr": lambda draw: 10 ** draw.uniform(-4, -1), "width": [2, 3]}
    result = sweep(build, grid, samples=14, epochs=1)
    labels = [line.label for line in marks(result._charts()[1], Line) if line.label]
    assert len(labels) == 8 and labels[0].startswith(f"lr={result.best_settings['lr']:.3g}")
    chart = plots.heat_map(result._trials, "lr", "width", "val_loss")
    assert chart.log_x and marks(chart, Points)[0].x.tolist() == result.table["lr"].tolist()


def test_odd_settings_stay_apart_and_stay_text():
    def make(loss, note):
        return lk.Lab(nn.Linear(2, 1), DATA, loss=loss)

    losses = [lambda a, b: (a - b).abs(), lambda a, b: (a - b) ** 2, "mse"]
    result = sweep(make, {"loss": losses, "note": ["<b>$x_$"]})
    assert result.table["loss"].tolist() == ["lambda", "lambda (2)", "mse"]
    assert result.table["loss_1"][1] == pytest.approx(result.table["loss_1"][2])
    assert result.lab(loss=losses[1]) is result[1]
    assert "<b>$" not in result._repr_html_() and "0x" not in result._repr_html_()
    assert result.heatmap("loss", "note")._repr_png_()


def test_runs_that_raise_are_marked_and_the_others_go_on():
    def fails_late(iteration, epoch):
        return 0.1 / (iteration != 3)

    result = sweep(build, {"lr": [0.1, -1, fails_late, 0.2]})
    assert result.table["status"].tolist() == ["done", "failed", "failed", "done"]
    assert [type(error) for error in result.errors.values()] == [ValueError, ZeroDivisionError]
    assert result[2].iteration == 3 and "1 run failed. ValueError: lr must be" in repr(result)
    with pytest.raises(ValueError, match="Run 1 has no lab"):
        result[1]


@pytest.mark.parametrize("notebook", [False, True])
def test_an_interrupt_keeps_the_runs_that_are_done(notebook, monkeypatch):
    monkeypatch.setattr("labkit.session.in_notebook", lambda: notebook)

    def stopped(seed):
        lab = build(seed=seed)
        if seed == 1:
            lab.every(lambda lab: signal.raise_signal(signal.SIGINT), steps=3)
        return lab

    result = sweep(stopped, {"seed": [0, 1, 2]}, together=False)
    assert result.table["status"].tolist() == ["done", "interrupted", "not started"]
    assert [lab.iteration for lab in result] == [4, 3, 0] and result.best is result[0]


def test_outside_a_notebook_there_is_one_progress_bar(capsys):
    lk.sweep(build, {"lr": [0.1, 1e20]}, epochs=1)
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1 and "2.0/2 runs" in shown and "1 done, 1 diverged" in shown
