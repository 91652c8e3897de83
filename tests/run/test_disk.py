"""Snapshots on disk, and checkpoints of large models."""

import errno
import gc
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import labkit as lk
from labkit.journal import disk
from tests.helpers import assert_same_run, assert_weights, fitted, points, refused, seeded
from tests.run import memories

WIDTH = 150
WEIGHT_BYTES = 4 * WIDTH * WIDTH  # of the middle layer, which gets files of its own


def build(folder=None, seed=0, frozen=False, **settings):
    def layers():
        wide = [nn.Linear(4, WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH), nn.Tanh()]
        return nn.Sequential(*wide, nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 3))

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = layers()
    model[:4].requires_grad_(not frozen)
    settings = {"snapshot_bytes": 1000, "average": lk.Average(0.9)} | settings
    data = lk.Data(*points(), batch_size=8)
    return lk.Lab(model, data, loss="crossentropy", snapshot_dir=folder, **settings)


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def assert_rewinds(lab, *iterations):
    for iteration in iterations:
        lab.rewind(iteration)
        assert_weights(lab.model, fitted(build(False, snapshot_bytes=0), iteration).model)


@pytest.mark.parametrize("budget", [0, 1000, 20 * WEIGHT_BYTES])
def test_snapshots_past_the_budget_go_to_disk_and_give_the_same_bits(tmp_path, budget):
    lab = fitted(build(tmp_path, snapshot_bytes=budget), 260)
    assert lab.history.landmarks == [0, 50, 100, 150, 200, 250] and "any step" in lab.history.reach
    assert bytes_in(tmp_path) > 21 * WEIGHT_BYTES - budget
    assert_rewinds(lab, 103, 50, 2)
    assert_same_run(fitted(lab, 5), fitted(build(False), 7))


def test_state_on_objects_comes_back_from_disk(tmp_path):
    def make(**settings):
        data = torch.utils.data.DataLoader(memories.Rows(), 2)
        return lk.Lab(memories.Model(), data, loss="crossentropy", **settings)

    lab = fitted(make(snapshot_bytes=0, snapshot_dir=tmp_path), 55)
    lab.rewind(52)
    assert_same_run(fitted(lab, 4), fitted(make(), 56))


def test_nothing_is_written_where_that_is_turned_off(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "default_folder", lambda: tmp_path)
    labs = [build(False), build(snapshot_bytes=0), build(snapshot_bytes=2**28)]
    assert [fitted(lab, 3).history.landmarks for lab in labs] == [[], [], [0]]
    assert list(tmp_path.iterdir()) == []
    labs[0].set(snapshot_dir=None)
    assert labs[0].history.landmarks == [3] and bytes_in(tmp_path) > WEIGHT_BYTES


def test_what_did_not_change_is_stored_once(tmp_path):
    lab = build(tmp_path, average=None, train_only=lambda iteration, epoch: "5.*")
    assert len(fitted(lab, 200).history.landmarks) == 5
    assert bytes_in(tmp_path) < 3 * WEIGHT_BYTES


def test_the_disk_budget_is_kept(tmp_path):
    lab = build(tmp_path, snapshot_disk_bytes=(budget := 16 * WEIGHT_BYTES))
    for _ in range(6):
        assert bytes_in(fitted(lab, 50) and tmp_path) <= budget
    assert 2 <= len(lab.history.landmarks) < 6
    assert_rewinds(lab, 170)


def test_the_folder_goes_with_the_last_lab_that_needs_it(tmp_path):
    (own := tmp_path / "notes.txt").write_text("mine")
    lab = fitted(build(tmp_path), 60)
    fork = lab.fork()
    del lab
    assert_rewinds(fork, 55)
    gc.disable()
    try:
        del fork
        assert list(tmp_path.iterdir()) == [own]
    finally:
        gc.enable()


def test_a_folder_left_by_a_crash_is_removed_and_one_in_use_is_not(tmp_path):
    live = build(tmp_path)
    crash = (
        "import os, sys; from tests.run.test_disk import build; l = build(sys.argv[1]); os._exit(0)"
    )
    subprocess.run(
        [sys.executable, "-c", crash, tmp_path], cwd=Path(__file__).parents[2], check=True
    )
    assert len(before := set(tmp_path.iterdir())) == 2
    later = build(tmp_path)
    assert len(before & set(tmp_path.iterdir())) == 1
    assert_rewinds(fitted(live, 2), 0)
    assert later.history.landmarks == [0]


def test_a_full_disk_shortens_the_reach_and_stops_nothing(tmp_path, monkeypatch):
    lab = fitted(build(tmp_path), 60)
    used = bytes_in(tmp_path)

    def full(path, content):
        with path.open("wb") as file:
            file.write(bytes(10))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        with pytest.warns(UserWarning, match="No space left") as told:
            fitted(lab, 100)
    assert len(told) == 1 and lab.history.landmarks == [0, 50] and bytes_in(tmp_path) == used
    assert_same_run(fitted(lab, 45), fitted(build(False), 205))
    assert lab.history.landmarks == [0, 50, 200]


def test_a_folder_that_vanishes_shortens_the_reach_and_stops_nothing(tmp_path):
    lab = fitted(build(tmp_path / "cache"), 60)
    shutil.rmtree(tmp_path / "cache")
    assert "to no step" in lab.history.reach and "removed" in lab.history.reach
    with refused("removed", kind=lk.ReplayError):
        lab.rewind(55)
    with pytest.warns(UserWarning, match="lost"):
        fitted(lab, 45)
    assert_same_run(lab, fitted(build(False), 105))
    assert_rewinds(lab, 102)


@pytest.mark.parametrize("harm", ["deleted", "truncated", "flipped"])
def test_a_damaged_snapshot_gives_way_to_an_earlier_one(tmp_path, harm):
    lab = fitted(build(tmp_path), 49)
    before = set(tmp_path.rglob("*"))
    fitted(lab, 11)
    file = max(set(tmp_path.rglob("*")) - before, key=lambda path: path.stat().st_size)
    content = file.read_bytes()
    file.unlink()
    if harm != "deleted":
        file.write_bytes(content[:-1] + (b"" if harm == "truncated" else bytes([content[-1] ^ 1])))
    with pytest.warns(UserWarning, match="lost"):
        assert_rewinds(lab, 55)


@pytest.mark.parametrize("value", [True, 3])
def test_a_wrong_folder_is_refused(value, tmp_path):
    with refused("snapshot_dir", "False"):
        build(value)
    with refused("snapshot_disk_bytes"):
        build(tmp_path, snapshot_disk_bytes=-1)


def test_a_checkpoint_is_a_safetensors_file_that_outlives_its_lab_and_itself(tmp_path):
    fitted(build(tmp_path / "a"), 60).save(path := tmp_path / "run")
    (lab := build(tmp_path / "b")).load(path)
    stored = safetensors.torch.load_file(path)["present/parameters/2.weight"].clone()
    assert torch.equal(stored, lab.model[2].weight)
    path.write_bytes(b"")
    assert_rewinds(lab, 0, 55, 60)


def test_without_the_frozen_parameters_a_file_is_small_and_resumes(tmp_path):
    lab = fitted(build(frozen=True), 5)
    lab.save(path := tmp_path / "run", frozen=False)
    assert path.stat().st_size < WEIGHT_BYTES
    (other := build(frozen=True)).load(path)
    other.save(path, frozen=False)
    assert path.stat().st_size < WEIGHT_BYTES
    assert_same_run(fitted(other, 3), fitted(lab, 3))
    other.rewind(2)
    assert_weights(other.model, fitted(build(frozen=True), 2).model)


def test_it_is_refused_by_name_on_another_backbone(tmp_path):
    fitted(build(frozen=True), 5).save(path := tmp_path / "run", frozen=False)
    other = build(frozen=True)
    other.model[2].weight.data[3, 4] += 1e-6
    with refused("'2.weight'", "frozen=False", kind=ValueError):
        other.load(path)
    assert other.iteration == 0


def test_a_parameter_that_was_trained_and_then_frozen_is_kept(tmp_path):
    lab = fitted(build(), 3)
    lab.model[:4].requires_grad_(False)
    fitted(lab, 2).save(path := tmp_path / "run", frozen=False)
    (other := build(seed=1)).load(path)
    assert_same_run(fitted(other, 2), fitted(lab, 2))
    assert_rewinds(other, 2)


def test_edits_by_a_callback_do_not_grow_the_header(tmp_path):
    lab = build(snapshot_bytes=2**28, frozen=True)
    lab.every(lambda lab: lab.model[5].weight.data.mul_(0.99), steps=1)
    headers = []
    for steps in (5, 45):
        fitted(lab, steps).save(tmp_path / "run")
        headers.append(int.from_bytes((tmp_path / "run").read_bytes()[:8], "little"))
    assert headers[1] < 2 * headers[0]


def test_a_loaded_run_rewinds_from_a_snapshot_near_by(tmp_path):
    def make():
        return lk.Lab(seeded(lambda: nn.Linear(4, 3)), lk.Data(*points()), loss="crossentropy")

    fitted(make(), 320).save(tmp_path / "run")
    (lab := make()).load(tmp_path / "run")
    calls = []
    lab.model.register_forward_hook(lambda *_: calls.append(1))
    lab.rewind(319)
    assert len(calls) == 20


@pytest.mark.parametrize("work", ["rewind", "trace", "save", "load"])
def test_long_work_shows_progress_and_an_interrupt_loses_nothing(work, tmp_path, monkeypatch):
    path, lab = tmp_path / "run", fitted(build(), 5)
    lab.save(path)
    saved, labels = path.read_bytes(), []
    fitted(lab, 5)

    class Bar:
        n = 0

        def __init__(self, iterable, label, *arguments, **options):
            labels.append(label)

        def __enter__(self):
            return self

        def __exit__(self, *error):
            pass

        def update(self, count):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("labkit.journal.waiting.DELAY_SECONDS", 0)
    monkeypatch.setattr("tqdm.tqdm", Bar)
    argument = {"rewind": 7, "trace": lambda step: None}.get(work, path)
    with pytest.raises(KeyboardInterrupt), warnings.catch_warnings(action="error"):
        getattr(lab, work)(argument)
    monkeypatch.undo()
    assert len(labels) == 1 and path.read_bytes() == saved and list(tmp_path.iterdir()) == [path]
    assert_same_run(fitted(lab, 2), fitted(build(False), 12))
