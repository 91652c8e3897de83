"""State as real training code keeps it: exact through every call, with no false alarm."""

import contextlib
import functools
import subprocess
import sys
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from torch import nn
from torch.utils.data import DataLoader

from labkit.runtime import attributes
from tests.helpers import assert_weights, fitted
from tests.run import memories
from tests.run.memories import X
from tests.run.programs import PROGRAMS, Scaled, Window, lab_of
from tests.run.test_state import Halve, Teacher, presses_once

STEPS = 8
SLOW = ("memory_too_large_to_copy_at_first",)
every_program = pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in SLOW])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@functools.cache
def plain_history(name):
    history = fitted(PROGRAMS[name](), STEPS).history
    return history.steps, history.epochs


def assert_plain(lab, name):
    fitted(lab, STEPS - lab.iteration)
    np.testing.assert_array_equal(lab.history.steps, plain_history(name)[0])
    np.testing.assert_array_equal(lab.history.epochs, plain_history(name)[1])


def assert_same_future(lab, other, steps=4):
    assert lab.iteration == other.iteration
    assert_weights(fitted(lab, steps).model, fitted(other, steps).model)


@every_program
def test_looks_and_rewinds(name):
    lab = PROGRAMS[name]()
    for steps in (0, 4):
        fitted(lab, steps).peek()
        lab.evaluate(lab.data)
    lab.advance("backward")
    lab.set(lr=lab.lr)
    assert_plain(fitted(lab, 1), name)
    for iteration in (4, 0):
        lab.rewind(iteration)
        assert_plain(lab, name)


@every_program
def test_a_fork_and_a_file(name, tmp_path):
    lab = fitted(PROGRAMS[name](), 4)
    lab.save(tmp_path / "run")
    fork = lab.fork()
    fitted(fork, 1)
    fitted(lab, 2)
    if "callback" not in name:  # a fork has none
        assert_plain(fork, name)
    assert_plain(lab, name)
    loaded = PROGRAMS[name]()
    loaded.load(tmp_path / "run")
    assert_plain(loaded, name)
    loaded.rewind(2)
    assert_plain(loaded, name)


@pytest.mark.parametrize("name", SLOW)
def test_bulk_that_turns_out_to_be_state_goes_back(name):
    lab = PROGRAMS[name]()
    lab.peek()
    assert set(lab.model.words) == {"0"}


def test_a_new_process_goes_on_with_tracked_objects(tmp_path):
    name = "tracked_optimizer_and_scheduler"
    fitted(PROGRAMS[name](), 4).save(tmp_path / "run")
    code = (
        "import sys, numpy; from tests.run.programs import PROGRAMS\n"
        f"lab = PROGRAMS[{name!r}](); lab.load(sys.argv[1] + '/run')\n"
        "lab.fit(steps=4, progress=False); numpy.save(sys.argv[1] + '/steps', lab.history.steps)"
    )
    subprocess.run(
        [sys.executable, "-c", code, tmp_path], check=True, cwd=Path(__file__).parents[2]
    )
    np.testing.assert_allclose(np.load(tmp_path / "steps.npy"), plain_history(name)[0], 1e-12)


@pytest.mark.parametrize("build", [memories.Model, lambda: Teacher(in_place=False)])
def test_a_watcher_may_call_the_model_before_any_step_has(build):
    def log(step):
        step.model.log.append(step.iteration)
        step.model(X)
        step.model.log.append(None)

    model = build()
    model.log = []
    lab = lab_of(model)
    lab.watch("feed", log)
    assert_same_future(lab, lab_of(build()))
    assert model.log[::2] == [0, 1, 2, 3] and len(model.log) == 8
    assert not nn.modules.module._has_any_global_hook()


def test_snapshots_share_the_part_of_a_ring_that_has_not_changed(tmp_path):
    def write(own, x):
        own.ring[own.at], own.at = 1, own.at + 1
        return 0

    lab = fitted(lab_of(Scaled(write, ring=np.zeros((10_000, 128)), at=0)), 160)
    lab.save(tmp_path / "run")
    assert (tmp_path / "run").stat().st_size < lab.model.ring.nbytes / 4
    lab.rewind(70)
    assert lab.model.ring.sum() == 70 * 128


def with_a_memory():
    memory, target = deque(maxlen=5), nn.Linear(600, 600).requires_grad_(False)

    def remember(step):
        memory.append(Window(step.inputs.sum().item()))
        step.inputs = step.inputs + memory[0].total + target.weight[0, 0]

    return lab_of(stage=remember), {"memory": memory, "target": target}


@pytest.mark.parametrize("tracks_first", [False, True])
def test_what_was_tracked_in_the_middle_of_a_run_reaches_a_fresh_lab(tracks_first, tmp_path):
    saved, held = with_a_memory()
    fitted(saved, 3).track(**held)
    fitted(saved, 1).save(tmp_path / "run")
    lab, held = with_a_memory()
    moves = [lambda: lab.load(tmp_path / "run"), lambda: lab.track(**held)]
    for move in reversed(moves) if tracks_first else moves:
        move()
    assert_same_future(lab, saved)


def test_a_callback_added_after_a_load_gets_its_state(tmp_path):
    saved, lab = fitted(lab_of(), 2), lab_of()
    saved.every(Halve(), steps=2)
    fitted(saved, 5).save(tmp_path / "run")
    lab.load(tmp_path / "run")
    lab.every(Halve(), steps=2)
    assert_same_future(lab, saved)


def test_a_callback_that_an_interrupt_left_due_outlasts_a_rewind_to_that_step():
    def build(callback):
        lab = lab_of()
        lab.every(lambda lab: callback(), steps=2)
        lab.every(Halve(), steps=2)
        return lab

    lab = build(presses_once(1))
    with pytest.raises(KeyboardInterrupt):
        fitted(lab, 4)
    lab.rewind(2)
    assert_same_future(lab, fitted(build(int), 2))


@pytest.mark.parametrize("at", range(1, 14))
def test_an_interrupt_while_the_state_of_the_data_is_copied(at, monkeypatch):
    def build():
        return lab_of(data=DataLoader(memories.Stream("numbers_and_strings"), 2))

    lab, press, read = build(), presses_once(1, 3 * at), attributes.attributes_of
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(attributes, "attributes_of", lambda *given: press() or read(*given))
        for _ in range(3):
            lab.step()
    assert_same_future(lab, fitted(build(), lab.iteration))
    lab.rewind(1)


def test_a_swapped_loss_comes_back_with_its_state():
    def run():
        lab = fitted(lab_of(loss=memories.Loss()), 3)
        lab.set(loss=memories.Loss("numbers_and_strings", "replay_memory"))
        return fitted(lab, 4)

    lab = run()
    for iteration in (2, 5, 1, 7):
        lab.rewind(iteration)
    assert_same_future(lab.fork(), run())
    lab.rewind(2)
    assert_same_future(lab, fitted(lab_of(loss=memories.Loss()), 2))


@pytest.mark.parametrize("paused", [False, True])
def test_state_changed_by_hand_is_part_of_the_run(paused, tmp_path):
    def run(paused):
        lab = fitted(lab_of(memories.Model()), 3)
        if paused:
            lab.advance("backward")
        lab.model.level = 5.0
        lab.model.total.fill_(2)
        return lab

    lab, loaded = run(paused), lab_of(memories.Model())
    lab.step()
    fitted(lab, 3).save(tmp_path / "run")
    loaded.load(tmp_path / "run")
    for each in (lab.fork(), lab, loaded):
        each.rewind(5)
        assert_same_future(each, fitted(run(False), 2))


def test_workers_of_a_loader_draw_the_same_again():
    def build():
        rows = memories.Rows("python_generator")
        return lab_of(data=DataLoader(rows, 2, shuffle=True, num_workers=2))

    lab = fitted(build(), 5)
    lab.rewind(4)
    assert_same_future(lab, fitted(build(), 4), 2)


def test_a_fork_says_what_it_cannot_copy():
    class Mix:
        def __init__(self):
            self.batches = (x for x in X)

        def __call__(self, step):
            step.inputs = step.inputs + next(self.batches)

    with pytest.raises(ValueError, match="cannot be forked.*generator"):
        lab_of(stage=Mix()).fork()
