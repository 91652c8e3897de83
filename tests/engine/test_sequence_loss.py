"""`sequence_loss` and its module form, under every setting of the flags."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F

import labkit as lk
from tests.helpers import assert_values, echo_lab, fitted, refused, seeded, tensor

FLAGS = ("average_across_timesteps", "average_across_batch", "sum_over_timesteps", "sum_over_batch")
LEGAL = {
    (1, 1, 0, 0): 2,
    (1, 0, 0, 0): [5 / 3, 4],
    (0, 1, 0, 0): [2, 2, 0],
    (0, 0, 1, 1): 7 / 3,
    (0, 0, 1, 0): [2.5, 2],
    (0, 0, 0, 1): [1.5, 4, 0],
    (0, 0, 0, 0): [[1, 4, 0], [2, 0, 0]],
}
WEIGHTS = tensor([[1, 2, 0], [0.5, 0, 0]])
LABELS = torch.zeros(2, 3, dtype=torch.long)
# Two classes, with the first one's probability set so that the cross-entropies are 1 to 6.
CHANCES = tensor([[1, 2, 3], [4, 5, 6]]).neg().exp()
LOGITS = torch.stack([CHANCES, 1 - CHANCES], -1).log()


def flags(values):
    return dict(zip(FLAGS, map(bool, values)))


@pytest.mark.parametrize("targets", [LABELS, F.one_hot(LABELS, 2).double()], ids=["ids", "one-hot"])
@pytest.mark.parametrize("setting", LEGAL)
def test_the_seven_legal_settings(setting, targets):
    assert_values(lk.sequence_loss(LOGITS, targets, WEIGHTS, **flags(setting)), LEGAL[setting])
    assert_values(lk.SequenceLoss(**flags(setting))(LOGITS, targets, WEIGHTS), LEGAL[setting])


def test_the_function_averages_by_default_and_the_module_sums():
    assert_values(lk.sequence_loss(LOGITS, LABELS, WEIGHTS), 2)
    assert_values(lk.SequenceLoss()(LOGITS, LABELS, WEIGHTS), 7 / 3)


@pytest.mark.parametrize("weight, entry", [(1.0, math.log(5)), (0.0, 0.0)])
@pytest.mark.parametrize("setting", LEGAL)
def test_equal_logits(setting, weight, entry):
    logits = torch.ones(2, 3, 5, requires_grad=True)
    loss = lk.sequence_loss(logits, LABELS, torch.full((2, 3), weight), **flags(setting))
    assert_values(loss, torch.full_like(tensor(LEGAL[setting]), entry), 1e-6 * weight)
    assert torch.autograd.grad(loss.sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize("setting", sorted(set(itertools.product((0, 1), repeat=4)) - set(LEGAL)))
def test_mixing_an_average_with_a_sum_is_refused(setting):
    with refused("average_across", "sum_over", kind=ValueError):
        lk.sequence_loss(LOGITS, LABELS, WEIGHTS, **flags(setting))


@pytest.mark.parametrize(
    "logits, targets, weights, name",
    [
        (LOGITS[0], LABELS, WEIGHTS, "logits"),
        (LOGITS, LABELS[0], WEIGHTS, "targets"),
        (LOGITS, LABELS.T, WEIGHTS, "targets"),
        (LOGITS, LABELS, WEIGHTS[0], "weights"),
        (LOGITS, LABELS, WEIGHTS[:1], "weights"),
        (LOGITS, LABELS, WEIGHTS[..., None], "weights"),
    ],
)
def test_a_wrong_rank_or_shape_is_refused(logits, targets, weights, name):
    with refused(name, kind=ValueError):
        lk.sequence_loss(logits, targets, weights)


def test_a_custom_function_gets_flat_labels_and_logits_by_keyword():
    def ramp(*, labels, logits):
        assert (labels.shape, logits.shape) == ((6,), (6, 2))
        return tensor([10, 20, 30, 40, 50, 60])

    assert_values(lk.sequence_loss(LOGITS, LABELS, WEIGHTS, softmax_loss_function=ramp), 20)


def test_a_position_of_weight_zero_may_hold_any_label():
    assert_values(lk.sequence_loss(LOGITS, LABELS.masked_fill(WEIGHTS == 0, -1), WEIGHTS), 2)


def test_the_gradient_matches_finite_differences():
    logits = seeded(lambda: torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True))
    assert torch.autograd.gradcheck(lambda x: lk.sequence_loss(x, LABELS, WEIGHTS), logits)


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("setting", [(0, 0, 1, 1), (1, 1, 0, 0)])
def test_the_module_serves_as_a_labs_loss(setting, batch_size):
    loss = lk.SequenceLoss(**flags(setting))
    lab = echo_lab(LOGITS, LABELS, sample_weight=WEIGHTS, loss=loss, batch_size=batch_size)
    assert_values(fitted(lab, 2).history.epochs["loss"].iloc[0], LEGAL[setting])
