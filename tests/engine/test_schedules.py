"""Schedules as functions of (iteration, epoch), alone and inside a lab."""

import pytest
import torch
from torch import optim

import labkit as lk
from tests.helpers import (
    assert_weights,
    batches,
    fitted,
    network,
    plain_lab,
    points,
    refused,
    train_by_hand,
)

schedules = lk.schedules


@pytest.mark.parametrize(
    "kind, arguments, expected",
    [
        (schedules.Exponential, (8, 0.5), {0: 8, 1: 4, 3: 1}),
        (schedules.Exponential, (8, 0.25, 2), {1: 4, 2: 2, 3: 1}),
        (schedules.Exponential, (8, 0.25, 2, True), {1: 8, 2: 2, 3: 2, 4: 0.5}),
        (schedules.Piecewise, ({100: 2, 0: 1},), {0: 1, 99: 1, 100: 2, 999: 2}),
        (schedules.Cosine, (4, 6), {0: 4, 2: 3, 3: 2, 6: 0, 9: 0}),
        (schedules.Cosine, (5, 6, 1), {0: 5, 3: 3, 6: 1, 12: 1}),
        (schedules.Warmup, (8, 4), {0: 2, 2: 6, 3: 8, 50: 8}),
    ],
)
def test_values_by_iteration_and_by_epoch(kind, arguments, expected):
    by_iteration, by_epoch = kind(*arguments), kind(*arguments, by="epoch")
    assert {i: by_iteration(i, 77) for i in expected} == pytest.approx(expected)
    assert {i: by_epoch(77, i) for i in expected} == pytest.approx(expected)


def test_warmup_wraps_another_schedule():
    schedule = schedules.Warmup(schedules.Exponential(8, 0.5), 2)
    assert [schedule(i, 0) for i in range(3)] == [4, 4, 2]


@pytest.mark.parametrize("length", [2, 7, 10, 100])
def test_one_cycle_is_torchs_curve_and_then_its_last_value(length):
    optimizer = optim.SGD([torch.zeros(1, requires_grad=True)])
    theirs = optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=length)
    expected = []
    for _ in range(length):
        expected += theirs.get_last_lr()
        optimizer.step()
        theirs.step()
    ours = schedules.OneCycle(0.3, length)
    assert [ours(i, 0) for i in range(length + 3)] == pytest.approx(expected + 3 * expected[-1:])


def test_a_rate_and_a_momentum_follow_their_schedules():
    rate, momentum = schedules.Cosine(0.2, 9), schedules.Piecewise({0: 0.5, 2: 0.9}, by="epoch")
    model = network(torch.float64)
    optimizer = optim.SGD(model.parameters())
    for iteration, batch in enumerate(batches(*points(dtype=torch.float64), steps=9)):
        optimizer.param_groups[0].update(
            lr=rate(iteration, 0), momentum=momentum(0, iteration // 3)
        )
        train_by_hand(model, optimizer, [batch])
    lab = fitted(plain_lab(updater=lk.SGD(rate, momentum=momentum)), 9)
    assert_weights(lab.model, model, 1e-12)
    assert lab.history.steps["lr"].tolist() == pytest.approx([rate(i, 0) for i in range(9)])


@pytest.mark.parametrize(
    "schedule", [schedules.Exponential(0.4, 0.5), lambda iteration, epoch: 0.4 * 0.5**iteration]
)
def test_setting_lr_scales_a_schedule(schedule):
    lab = fitted(plain_lab(updater=lk.SGD(schedule)), 1)
    lab.set(lr=0.8)
    assert fitted(lab, 2).history.steps["lr"].tolist() == pytest.approx([0.4, 0.4, 0.2])


def test_a_schedule_that_runs_below_zero_gets_a_warning():
    lab = fitted(plain_lab(updater=lk.SGD(lambda iteration, epoch: 0.5 - 0.25 * iteration)), 3)
    with pytest.warns(UserWarning, match="-0.25"):
        lab.step()


@pytest.mark.parametrize(
    "build, facts",
    [
        (lambda: schedules.Piecewise({10: 1}), [0]),
        (lambda: schedules.Cosine(1, 0), ["length"]),
        (lambda: schedules.Warmup(1, -3), [-3]),
        (lambda: schedules.Exponential(1, 0.5, every=0), ["every"]),
        (lambda: schedules.Cosine(1, 5, by="step"), ["step", "iteration", "epoch"]),
    ],
)
def test_bad_schedules_are_refused(build, facts):
    with refused(*facts):
        build()


@pytest.mark.parametrize(
    "shape",
    [
        lambda iteration, epoch: min(1, (iteration + 1) / 5),
        lambda iteration, epoch: min(1, iteration / 5),
        lambda iteration, epoch: min(1, (epoch + 1) / 3),
        lambda iteration, epoch: min((iteration + 1) / 5, 5 / (iteration + 1)),
    ],
)
@pytest.mark.parametrize("steps", [0, 2, 8])
@pytest.mark.parametrize("given_by_set", [False, True])
def test_setting_lr_sets_the_peak_of_a_plain_function(shape, steps, given_by_set, tmp_path):
    def rate(iteration, epoch):
        return 0.1 * shape(iteration, epoch)

    lab = plain_lab(updater=lk.SGD(1.0 if given_by_set else rate))
    lab.set(**{"lr": rate} if given_by_set else {})
    assert fitted(lab, steps).lr == pytest.approx(0.1)
    lab.set(lr=0)
    lab.set(lr=0.04)
    lab.set(lr=lab.lr / 2)
    assert lab.lr == pytest.approx(0.02)
    lab.save(tmp_path / "run")
    lab.load(tmp_path / "run")
    expected = [0.02 * shape(i, i // 3) for i in range(steps, 12)]
    assert fitted(lab, 12 - steps).history.values("lr")[steps:].tolist() == pytest.approx(expected)
