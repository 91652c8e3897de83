"""Looking changes nothing: every way through a run ends on the same bits."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import labkit as lk
from tests.helpers import STAGES, assert_same_run, fitted, noisy_lab, noisy_network, points


class Jitter(nn.Module):
    """Draws on numpy's and Python's generators while it trains."""

    def forward(self, x):
        return x + 0.1 * (np.random.randn() + random.gauss()) if self.training else x


def jittery_lab(**settings):
    return noisy_lab(noisy_network().insert(0, Jitter()), **settings)


def draw(*_):
    return torch.rand(()).item(), np.random.rand(), random.random()


def reseed(seed=5):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


LOOKS = {
    "evaluate": lambda lab: lab.evaluate(),
    "evaluate the training data": lambda lab: lab.evaluate(lab.data, averaged=False),
    "predict": lambda lab: lab.predict(points(3)[0]),
    "draw": draw,
    "reseed": lambda lab: reseed(),
    "another lab": lambda lab: fitted(jittery_lab(seed=3), 1),
    "history": lambda lab: (lab.history.steps, lab.history.epochs, repr(lab)),
}
WHOLE_STEP_LOOKS = {
    **LOOKS,
    "peek": lambda lab: lab.peek(),
    "trace": lambda lab: lab.trace(draw, every=2),
    "fork": lambda lab: fitted(lab.fork(lr=1.0), 2),
}


@pytest.fixture(scope="module")
def straight():
    return fitted(jittery_lab(), 7)


@pytest.mark.parametrize("look", WHOLE_STEP_LOOKS)
def test_between_calls(straight, look):
    lab = jittery_lab()
    for steps in (1, 2, 4):
        WHOLE_STEP_LOOKS[look](lab)
        fitted(lab, steps)
    assert_same_run(lab, straight)


@pytest.mark.parametrize("look", WHOLE_STEP_LOOKS)
def test_from_a_callback(straight, look):
    lab = jittery_lab()
    lab.every(WHOLE_STEP_LOOKS[look], steps=2)
    assert_same_run(fitted(lab, 7), straight)


@pytest.mark.parametrize("look", LOOKS)
def test_inside_a_paused_step(straight, look):
    lab = fitted(jittery_lab(), 2)
    for _ in STAGES:
        lab.advance()
        LOOKS[look](lab)
    assert_same_run(fitted(lab, 4), straight)
    assert not lab.history.edits


@pytest.mark.parametrize("stage", STAGES)
def test_a_watcher_that_draws_random_numbers(straight, stage):
    lab = jittery_lab()
    lab.watch(stage, draw, every=2)
    assert_same_run(fitted(lab, 7), straight)


def test_stepping_and_a_breakpoint_that_draws(straight):
    lab = jittery_lab()
    for _ in range(3):
        lab.step()
    lab.fit(steps=4, until=lambda step: draw() is None, progress=False)
    assert_same_run(lab, straight)


def test_peek_shows_the_step_that_comes_next():
    lab = fitted(jittery_lab(), 2)
    peeked = lab.peek()
    torch.testing.assert_close(dict(peeked.changes), dict(lab.step().changes), rtol=0, atol=0)


def test_a_lab_leaves_the_users_generators_alone():
    reseed()
    expected = draw()
    reseed()
    lab = fitted(jittery_lab(), 4)
    lab.evaluate()
    lab.rewind(1)
    lab.advance("loss")
    assert draw() == expected


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_seed_chooses_the_stream(shuffle):
    def losses(seed):
        data = lk.Data(*points(), batch_size=8, shuffle=shuffle)
        return fitted(noisy_lab(data=data, seed=seed), 3).history.steps["loss"].tolist()

    assert losses(1) == losses(1) != losses(2)


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.modern, self.legacy = np.random.default_rng(0), np.random.RandomState(0)
        self.python, self.torch = random.Random(0), torch.Generator().manual_seed(0)

    def forward(self, x):
        noise = self.modern.random() + self.legacy.randn() + self.python.gauss()
        return x + noise * torch.rand(x.shape, generator=self.torch)


def test_generators_that_a_layer_holds_travel_with_the_lab(tmp_path):
    straight, lab, loaded = (noisy_lab(noisy_network().append(OwnNoise())) for _ in range(3))
    fitted(lab, 5).evaluate()
    lab.rewind(2)
    lab.save(tmp_path / "run.labkit")
    loaded.load(tmp_path / "run.labkit")
    assert_same_run(fitted(loaded, 3), fitted(straight, 5))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_block_without_gradients_around_the_calls_changes_nothing(straight, context):
    lab = jittery_lab()
    with context():
        fitted(lab, 4).rewind(2)
    assert_same_run(fitted(lab, 5), straight)


def test_one_autocast_around_many_steps_sees_each_steps_weights():
    long, short = noisy_lab(), noisy_lab()
    with torch.autocast("cpu"):
        fitted(long, 3)
    for _ in range(3):
        with torch.autocast("cpu"):
            fitted(short, 1)
    assert_same_run(long, short)


def test_numpy_numbers_serve_as_settings():
    lab = noisy_lab(seed=np.int64(3), check_every=np.int32(2))
    assert_same_run(fitted(lab, np.int64(2)), fitted(noisy_lab(seed=3), 2))


def test_each_step_draws_new_numbers():
    lab = noisy_lab()
    dropped = {str((lab.step().activations["3"][:6] == 0).tolist()) for _ in range(7)}
    assert len(dropped) == 7
