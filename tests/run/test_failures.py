"""A step is all or nothing, whether an interrupt, an exception or a NaN stops it."""

import contextlib
import math
import signal
import sys

import pytest
import torch

import labkit as lk
from tests.helpers import (
    STAGES,
    assert_same_run,
    assert_weights,
    fitted,
    noisy_lab,
    plain_lab,
    refused,
    tensor,
    weights_lab,
)


@pytest.fixture(scope="module")
def straight():
    return [fitted(noisy_lab(), steps) for steps in range(8)]


def press_stop():
    signal.raise_signal(signal.SIGINT)


def raise_interrupt():
    raise KeyboardInterrupt


def raise_error():
    raise ZeroDivisionError


def once_at(iteration, trouble):
    pending = [trouble]

    def stumble(step):
        if step.training and step.iteration == iteration and pending:
            pending.pop()()

    return stumble


def assert_whole_and_able_to_go_on(lab, straight):
    assert lab.current is None
    assert_weights(lab.model, straight[lab.iteration].model)
    assert len(lab.history.steps) == lab.iteration
    assert_same_run(fitted(lab, 7 - lab.iteration), straight[7])


@pytest.mark.parametrize("trouble", [press_stop, raise_interrupt, raise_error])
@pytest.mark.parametrize("through", ["stage", "watcher"])
@pytest.mark.parametrize("stage", STAGES)
def test_trouble_at_every_stage_boundary(straight, stage, through, trouble):
    lab = noisy_lab()
    add = lab.stages.insert_after if through == "stage" else lab.watch
    add(stage, once_at(2, trouble))  # the last step of an epoch
    with pytest.raises(ZeroDivisionError if trouble is raise_error else KeyboardInterrupt):
        fitted(lab, 7)
    assert lab.iteration in (2, 3)
    assert_whole_and_able_to_go_on(lab, straight)


@pytest.mark.parametrize("trouble", [press_stop, raise_interrupt, raise_error])
def test_trouble_between_two_blocks_updates(trouble):
    def build(pending):
        def rule(gradient, state, lr):
            state.velocity.mul_(0.9).add_(gradient)
            if state.t == 5 and pending:
                pending.pop()()
            return lr * state.velocity

        second = lk.Updater(rule, state=["velocity"], lr=0.1)
        return noisy_lab(updater={"0.*": lk.Adam(0.01), "*": second})

    lab = build([trouble])
    with pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
        fitted(lab, 7)
    assert lab.iteration == (5 if trouble is press_stop else 4)
    assert_whole_and_able_to_go_on(lab, {n: fitted(build([]), n) for n in (lab.iteration, 7)})


def calls_made(action, interrupt_at=None):
    """Counts the calls that labkit makes during `action`, and presses stop at one of them."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        if event in ("call", "c_call") and frame.f_globals.get("__name__", "").startswith("labkit"):
            count += 1
            if count == interrupt_at:
                press_stop()

    sys.setprofile(profile)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            action()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    "action",
    [
        lambda lab: fitted(lab, 3),
        lambda lab: lab.rewind(1),
        lambda lab: lab.evaluate(),
        lambda lab: lab.trace(id),
        lambda lab: lab.peek(),
    ],
    ids=["fit", "rewind", "evaluate", "trace", "peek"],
)
def test_an_interrupt_at_any_moment(straight, action):
    lab = fitted(noisy_lab(), 2)
    total = calls_made(lambda: action(lab))
    for moment in range(1, total, total // 20 + 1):
        lab, users_stream = fitted(noisy_lab(), 2), torch.get_rng_state()
        calls_made(lambda lab=lab: action(lab), moment)
        assert torch.equal(torch.get_rng_state(), users_stream)
        assert all(module.training for module in lab.model.modules())
        assert_whole_and_able_to_go_on(lab, straight)


def test_a_validation_that_an_interrupt_put_off_survives_a_rewind(straight):
    lab = noisy_lab()
    lab.watch("apply", once_at(2, press_stop))
    with pytest.raises(KeyboardInterrupt):
        fitted(lab, 7)
    lab.rewind(1)
    lab.rewind(3)
    assert_whole_and_able_to_go_on(lab, straight)


def test_an_error_in_a_callback_leaves_its_step_done(straight):
    lab = noisy_lab()
    handle = lab.every(lambda lab: raise_error(), steps=3)
    with pytest.raises(ZeroDivisionError):
        fitted(lab, 7)
    handle.remove()
    assert lab.iteration == 3
    assert_whole_and_able_to_go_on(lab, straight)


def test_an_error_in_the_model_names_the_stage():
    with refused("forward", kind=(RuntimeError, ValueError)):
        plain_lab(data=lk.Data(torch.zeros(4, 9), torch.zeros(4).long())).step()


def poison(iteration, stage, field, name):
    """A stage that turns one value into NaN at one step, every time that step runs."""

    def poison(step):
        if step.training and step.iteration == iteration:
            values = getattr(step, field)
            values[name] = values[name] * math.nan

    return stage, poison


@pytest.mark.parametrize("check_every", [1, 4])
@pytest.mark.parametrize(
    "stage, field, name",
    [
        ("forward", "outputs", "output"),
        ("backward", "gradients", "4.bias"),
        ("decay", "decayed", "0.weight"),
    ],
)
def test_a_nan_leaves_the_lab_before_the_first_bad_step(straight, stage, field, name, check_every):
    lab = noisy_lab(check_every=check_every)
    lab.stages.insert_after(*poison(5, stage, field, name))
    with refused(5, name, kind=lk.NonFiniteError) as caught:
        fitted(lab, 12)
    assert caught.value.iteration == caught.value.step.iteration == lab.iteration == 5
    assert getattr(caught.value.step, field)[name].isnan().all()
    assert_same_run(lab, straight[5])


def test_the_error_names_the_first_bad_layer():
    lab = noisy_lab()
    lab.model[2].forward = torch.log
    with pytest.raises(lk.NonFiniteError) as caught:
        fitted(lab, 1)
    assert (caught.value.stage, caught.value.name) == ("forward", "2")
    assert lab.model[1].num_batches_tracked == 0


def test_clipping_does_not_hide_an_infinite_gradient():
    lab = weights_lab(clip=lk.Clip(value=1), w=tensor([1.0]))
    with refused("w", kind=lk.NonFiniteError):
        lab.apply_gradients({"w": tensor([math.inf])})
    assert lab.model.w.item() == 1


def test_a_diverged_run_goes_on_at_a_lower_rate():
    lab = weights_lab(lk.SGD(1e6), w=torch.tensor([1.0]))
    with pytest.raises(lk.NonFiniteError):
        fitted(lab, 50)
    assert lab.model.w.isfinite().all()
    lab.rewind(0)
    lab.set(lr=0.1)
    assert_weights(fitted(lab, 2).model, {"w": torch.tensor([0.64])}, 1e-6)


def test_check_every_zero_never_checks():
    lab = noisy_lab(check_every=0)
    lab.stages.insert_after(*poison(1, "forward", "outputs", "output"))
    assert fitted(lab, 4).history.steps["loss"].isna().tolist() == [False, True, True, True]
    lab.rewind(3)
    assert lab.iteration == 3
