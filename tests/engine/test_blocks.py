"""Choosing parameters by pattern: blocks, phases and gradients from outside."""

import pytest
import torch
from torch import nn, optim

import labkit as lk
from tests.helpers import (
    assert_values,
    assert_weights,
    batches,
    classify,
    fitted,
    network,
    plain_lab,
    points,
    refused,
    tensor,
    train_by_hand,
    weights_lab,
    weights_of,
)

FEED = batches(*points(dtype=torch.float64), steps=8)


def moved(lab, steps=1):
    before = weights_of(lab.model)
    after = fitted(lab, steps).model.state_dict()
    return [name for name in before if not torch.equal(before[name], after[name])]


def test_equal_settings_form_one_block_neighbours_or_not():
    lab = plain_lab(updater={"0.bias": lk.SGD(0.1), "2.bias": lk.SGD(0.1), "*": lk.Adam()})
    assert len(lab.blocks) == 2
    assert all(fact in repr(lab.blocks) for fact in ("0.bias", "2.weight", "SGD", "Adam"))
    assert "<table" in lab.blocks._repr_html_()


def test_members_of_a_block_may_differ_in_regularization():
    assert len(plain_lab(regularization=lk.L2(0.1, on="0.weight")).blocks) == 1


def test_the_first_matching_pattern_wins_and_lr_scales_every_block():
    model = network(torch.float64)
    groups = [
        {"params": [model[0].bias, model[2].bias], "lr": 0.2},
        {"params": [model[0].weight, model[2].weight], "lr": 0.05},
    ]
    optimizer = optim.SGD(groups, momentum=0.9)
    train_by_hand(model, optimizer, FEED[:4])
    for group in optimizer.param_groups:
        group["lr"] /= 2
    train_by_hand(model, optimizer, FEED[4:])

    lab = plain_lab(updater={"*.bias": lk.SGD(0.2, 0.9), "*": lk.SGD(0.05, 0.9)})
    assert fitted(lab, 4).lr == 0.2
    lab.set(lr=0.1)
    assert_weights(fitted(lab, 4).model, model, 1e-12)


def test_the_rate_comes_back_from_zero():
    lab = plain_lab(updater={"*.bias": lk.SGD(0.2), "*": lk.SGD(0.05)})
    expected = lab.fork()
    lab.set(lr=0.0)
    lab.set(lr=0.2)
    assert_weights(fitted(lab, 2).model, fitted(expected, 2).model, 1e-15)


def test_state_follows_a_parameters_name_when_blocks_are_rebuilt():
    lab = fitted(plain_lab(updater=lk.Adam(0.01)), 3)
    lab.set(updater={"2.*": lk.Adam(0.02), "*": lk.Adam(0.01)})
    model = network(torch.float64)
    optimizer = optim.Adam([{"params": model[layer].parameters()} for layer in (0, 2)], lr=0.01)
    train_by_hand(model, optimizer, FEED[:3])
    optimizer.param_groups[1]["lr"] = 0.02
    train_by_hand(model, optimizer, FEED[3:])
    assert_weights(fitted(lab, 5).model, model, 1e-12)


def test_another_rule_starts_from_fresh_state():
    lab = fitted(plain_lab(updater=lk.Adam(0.01)), 3)
    lab.set(updater=lk.RMSprop(0.01))
    model = network(torch.float64)
    train_by_hand(model, optim.Adam(model.parameters(), 0.01), FEED[:3])
    train_by_hand(model, optim.RMSprop(model.parameters(), 0.01), FEED[3:])
    assert_weights(fitted(lab, 5).model, model, 1e-12)


@pytest.mark.parametrize(
    "patterns, expected",
    [
        ("2.*", ["2.weight", "2.bias"]),
        ("!2.*", ["0.weight", "0.bias"]),
        (["*.weight", "!0.*"], ["2.weight"]),
        (["0.bias", "2.weight"], ["0.bias", "2.weight"]),
    ],
)
def test_parameters_outside_train_only_are_left_alone(patterns, expected):
    lab = plain_lab(train_only=patterns, regularization=[lk.L2(0.1), lk.WeightDecay(0.1)])
    assert moved(lab, 2) == expected
    assert all(weight.requires_grad for weight in lab.model.parameters())


def test_phases_are_a_function_of_iteration_and_epoch():
    lab = plain_lab(train_only=lambda iteration, epoch: "2.bias" if epoch else "0.bias")
    assert (moved(lab, 3), moved(lab, 3)) == (["0.bias"], ["2.bias"])


@pytest.mark.parametrize(
    "settings",
    [
        {"train_only": "head.*"},
        {"train_only": ["*", "!head.*"]},
        {"train_only": lambda iteration, epoch: "head.*"},
        {"updater": {"head.*": lk.SGD(0.1), "*": lk.Adam()}},
        {"regularization": lk.L2(0.1, on="head.*")},
    ],
)
def test_a_pattern_that_matches_nothing_lists_the_names(settings):
    with refused("head.*", "0.weight", "2.bias"):
        plain_lab(**settings).step()


def test_a_parameter_that_no_updater_covers_is_named():
    with refused("0.bias"):
        plain_lab(updater={"*.weight": lk.Adam()}).step()


@pytest.mark.parametrize("model", [nn.Tanh(), network().requires_grad_(False)])
def test_a_model_with_nothing_to_train_is_refused(model):
    with refused("parameter"):
        plain_lab(model).step()


@pytest.mark.parametrize("form", ["dict", "flat", "numpy"])
def test_apply_gradients_is_a_step_from_clip_on(form):
    settings = {
        "updater": {"*.bias": lk.SGD(0.1, 0.9), "*": lk.Adam(0.01)},
        "clip": lk.Clip(norm=0.1),
        "regularization": [lk.L2(0.1), lk.WeightDecay(0.1)],
    }
    lab = plain_lab(**settings)
    for batch in FEED[:3]:
        names, weights = zip(*lab.model.named_parameters())
        gradients = torch.autograd.grad(classify(lab.model, *batch), weights)
        flat = nn.utils.parameters_to_vector(gradients)
        forms = {"dict": dict(zip(names, gradients)), "flat": flat, "numpy": flat.numpy()}
        lab.apply_gradients(forms[form])
        assert torch.equal(flat, nn.utils.parameters_to_vector(gradients))
    assert_weights(lab.model, fitted(plain_lab(**settings), 3).model, 1e-12)


def test_apply_gradients_moves_a_flat_vector_instead_of_the_model():
    lab = weights_lab(lk.SGD(0.1), lk.L2(0.5, on="*"), a=tensor([7.0]), b=tensor([7.0, 7.0]))
    parameters = tensor([2, 4, 6])
    lab.apply_gradients(tensor([1, 1, 1]), parameters)
    assert_values(parameters, [1.8, 3.7, 5.6])
    assert_values(lab.model.b, [7, 7])


def test_applied_gradients_are_replayed():
    lab = fitted(plain_lab(updater=lk.Adam(0.01)), 2)
    lab.apply_gradients(torch.ones(43, dtype=torch.float64))
    end, after = fitted(lab, 2).iteration, weights_of(lab.model)
    lab.rewind(0)
    lab.rewind(end)
    assert_weights(lab.model, after)


@pytest.mark.parametrize(
    "gradients, facts",
    [
        (torch.ones(42), [42, 43]),
        ({"1.weight": torch.ones(5)}, ["1.weight", "0.weight"]),
        ({"0.weight": torch.ones(4)}, ["0.weight", (4,), (5, 4)]),
    ],
)
def test_gradients_that_do_not_fit_are_refused(gradients, facts):
    lab = plain_lab()
    with refused(*facts):
        lab.apply_gradients(gradients)
    assert_weights(lab.model, network(torch.float64))
