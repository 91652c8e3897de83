"""Play trains in the background of an asyncio loop, between the slices of other work."""

import asyncio
import functools
import threading

import torch

import labkit as lk
from tests.helpers import assert_same_run, assert_weights, fitted, noisy_lab, refused


def in_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), timeout=60))

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0)


async def assert_stopped(lab):
    iteration = lab.iteration
    await asyncio.sleep(0.05)
    assert not lab.playing and lab.iteration == iteration
    assert len(asyncio.all_tasks()) <= 2  # this test, and the timeout around it


@in_a_loop
async def test_other_code_runs_between_whole_steps_and_changes_nothing():
    lab = noisy_lab()
    lab.play()
    lab.play()
    for _ in range(3):
        await until(lambda seen=lab.iteration: lab.iteration > seen)
        assert lab.playing and lab.current is None
        assert len(lab.history.steps) == lab.iteration
        torch.manual_seed(lab.iteration)
        lab.evaluate()
    lab.pause()
    await assert_stopped(lab)
    assert_same_run(lab, fitted(noisy_lab(), lab.iteration))


@in_a_loop
async def test_a_change_acts_on_the_running_training():
    lab = noisy_lab(updater=lk.SGD(0.1))
    lab.play()
    await until(lambda: lab.iteration)
    changed_at = lab.iteration
    lab.set(lr=0.02)
    await until(lambda: lab.iteration > changed_at)
    lab.pause()
    assert lab.history.steps["lr"].tolist()[changed_at - 1 : changed_at + 1] == [0.1, 0.02]


@in_a_loop
async def test_fit_and_advance_pause_play():
    for take_over in (lambda lab: fitted(lab, 2), lambda lab: lab.advance("loss")):
        lab = noisy_lab()
        lab.play()
        await until(lambda lab=lab: lab.iteration)
        take_over(lab)
        await assert_stopped(lab)


@in_a_loop
async def test_a_new_lab_on_the_model_pauses_the_older_one():
    lab = noisy_lab()
    lab.play()
    await until(lambda: lab.iteration)
    noisy_lab(lab.model)
    await assert_stopped(lab)


@in_a_loop
async def test_pause_comes_from_any_thread():
    lab = noisy_lab()
    lab.play()
    thread = threading.Thread(target=lab.pause)
    thread.start()
    await until(lambda: not lab.playing)
    thread.join()
    await assert_stopped(lab)


@in_a_loop
async def test_an_error_stops_play_and_is_kept():
    lab = noisy_lab()
    lab.watch("backward", lambda step: 1 / (4 - step.iteration))
    lab.play()
    await until(lambda: not lab.playing)
    assert isinstance(lab.error, ZeroDivisionError)
    assert_same_run(lab, fitted(noisy_lab(), 4))


@in_a_loop
async def test_early_stopping_and_checkpoints_work_as_under_fit(tmp_path):
    played, fit = noisy_lab(), noisy_lab()
    played.every(lk.Checkpoint(tmp_path / "best.labkit", best="val_accuracy"), epochs=1)
    for lab in (played, fit):
        lab.every(lk.EarlyStopping("val_accuracy", patience=2), epochs=1)
    fit.fit(epochs=99, progress=False)
    played.play()
    await until(lambda: not played.playing)
    assert played.error is None
    assert_same_run(played, fit)
    loaded = noisy_lab()
    loaded.load(tmp_path / "best.labkit")
    assert_weights(loaded.model, fit.model)


def test_play_outside_a_loop_points_to_fit():
    with refused("fit", kind=RuntimeError):
        noisy_lab().play()
