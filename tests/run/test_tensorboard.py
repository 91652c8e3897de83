"""What TensorBoard's own reader finds in the callback's files."""

import importlib.util

import pytest
import torch
from torch import nn

import labkit as lk


def build():
    torch.manual_seed(0)
    data = lk.datasets.moons(rows=50, batch_size=10)  # 4 steps an epoch
    return lk.Lab(nn.Linear(2, 2), data, loss="crossentropy", metrics=["accuracy"])


def assert_matches(folder, lab):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    reader = events.EventAccumulator(str(folder)).Reload()
    for name in ["loss", "accuracy", "lr"]:
        points = reader.Scalars(f"step/{name}")
        assert [point.step for point in points] == list(range(lab.iteration))
        assert [point.value for point in points] == pytest.approx(list(lab.history.steps[name]))
    points = reader.Scalars("epoch/val_loss")
    assert [point.step for point in points] == list(range(4, lab.iteration + 1, 4))
    assert [point.value for point in points] == pytest.approx(list(lab.history.epochs["val_loss"]))


@pytest.mark.parametrize("period", [{"steps": 1}, {"steps": 6}, {"epochs": 1}])
def test_every_value_is_written_once_however_often_it_is_called(tmp_path, period):
    lab = build()
    lab.fit(steps=2, progress=False)
    lab.every(lk.TensorBoard(tmp_path / "new" / "run"), **period)
    lab.fit(steps=10, progress=False)
    assert_matches(tmp_path / "new" / "run", lab)


@pytest.mark.parametrize("back_to, until", [(0, 4), (4, 8), (5, 16), (11, 12)])
def test_undone_steps_leave_the_curves(tmp_path, back_to, until):
    lab = build()
    lab.every(lk.TensorBoard(tmp_path), epochs=1)
    lab.fit(epochs=3, progress=False)
    lab.rewind(back_to)
    lab.set(lr=0.3)
    lab.fit(steps=until - back_to, progress=False)
    assert_matches(tmp_path, lab)


def test_running_the_cell_again_doubles_no_point(tmp_path):
    lab = build()
    for _ in range(2):
        lab.every(lk.TensorBoard(tmp_path), epochs=1)
        lab.fit(epochs=1, progress=False)
    assert_matches(tmp_path, lab)


def test_without_the_package_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="pip install tensorboard"):
        lk.TensorBoard("runs")
