"""A run that another processor made rewinds within rounding, and says so once."""

import warnings

import pytest
import torch
from torch import nn

import labkit as lk
from tests.helpers import assert_weights, fitted, network, points, refused, weights_of

STEPS = 12
X, Y = points()


def build(kernel=lambda output, passes: output, x=X):
    """`kernel` stands for the processor's arithmetic, which nothing in a file can name."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()
            self.register_buffer("passes", torch.tensor(0))

        def forward(self, x):
            self.passes += 1
            return kernel(self.net(x), self.passes.item())

    data = lk.Data(x, Y, batch_size=8)
    return lk.Lab(Model(), data, loss="crossentropy", updater=lk.SGD(0.1, momentum=0.9))


def rounds_otherwise(output, passes):
    return output * (1 + 2**-20)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The file, and the weights after each number of steps."""
    lab, path = build(), tmp_path_factory.mktemp("runs") / "run"
    weights = [weights_of(fitted(lab, min(n, 1)).model) for n in range(STEPS + 1)]
    lab.save(path)
    return path, weights


def test_it_rewinds_within_rounding_and_warns_once(saved):
    (path, weights), lab = saved, build(rounds_otherwise)
    with warnings.catch_warnings(record=True, action="always") as told:
        lab.load(path)
        assert told == []
        for iteration in (7, 2, 10):
            lab.rewind(iteration)
            assert_weights(lab.model, weights[iteration], 1e-4)
        lab.trace(lambda step: step.loss, at=[3])
        lab.rewind(STEPS)
    assert ["bit for bit" in str(warning.message) for warning in told] == [True]
    assert_weights(lab.model, weights[STEPS])


def test_a_gap_that_grows_after_the_first_replayed_step_is_drift(saved):
    lab = build(lambda output, passes: output * (1 + 1e-6 * 3**passes))
    lab.load(saved[0])
    with pytest.warns(Warning, match="bit for bit"):
        lab.rewind(STEPS - 1)
    assert lab.iteration == STEPS - 1


@pytest.mark.parametrize("threads", [1, 2])
def test_nothing_is_said_where_the_bits_agree(saved, threads):
    (path, weights), lab = saved, build()
    torch.set_num_threads(threads)  # the tensors are too small to be shared among threads
    try:
        with warnings.catch_warnings(action="error"):
            lab.load(path)
            lab.rewind(7)
    finally:
        torch.set_num_threads(1)
    assert_weights(lab.model, weights[7])


def test_the_steps_trained_after_loading_replay_bit_for_bit(saved):
    lab = build(rounds_otherwise)
    with warnings.catch_warnings(action="ignore"):
        lab.load(saved[0])
        expected = weights_of(fitted(lab, 3).model)
    fitted(lab, 3).rewind(STEPS + 3)
    assert_weights(lab.model, expected)


@pytest.mark.parametrize(
    "changes",
    [{"kernel": lambda output, passes: 1.5 * output}, {"x": X + 0.5}],
    ids=["code", "data"],
)
def test_changed_code_or_data_is_still_refused(saved, changes):
    (path, weights), lab = saved, build(**{"kernel": rounds_otherwise, **changes})
    with warnings.catch_warnings(action="ignore"):  # of other data
        lab.load(path)
    with refused("code", "data", kind=lk.ReplayError):
        lab.rewind(7)
    assert lab.iteration == STEPS
    assert_weights(lab.model, weights[STEPS])
