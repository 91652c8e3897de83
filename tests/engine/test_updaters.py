"""One contract over every updater, and agreement with `torch.optim`."""

import copy
import inspect

import pytest
import torch
from torch import optim

import labkit as lk
from tests.helpers import (
    assert_same_run,
    assert_values,
    assert_weights,
    batches,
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


def momentum(gradient, state, lr, beta):
    state.velocity.mul_(beta).add_(gradient)
    return lr * state.velocity


def built_in(name, **options):
    return getattr(lk, name)(**options), lambda weights: getattr(optim, name)(weights, **options)


def wrapped(kind, **options):
    return lk.TorchOptimizer(kind, **options), lambda weights: kind(weights, **options)


PAIRS = {
    "sgd": built_in("SGD", lr=0.1),
    "momentum": built_in("SGD", lr=0.05, momentum=0.9),
    "dampened": built_in("SGD", lr=0.05, momentum=0.9, dampening=0.3),
    "nesterov": built_in("SGD", lr=0.05, momentum=0.9, nesterov=True),
    "adam": built_in("Adam"),
    "adam-tuned": built_in("Adam", lr=0.01, betas=(0.8, 0.9), eps=1e-3),
    "amsgrad": built_in("Adam", lr=0.01, betas=(0.9, 0.9), amsgrad=True),
    "adagrad": built_in("Adagrad"),
    "adagrad-tuned": built_in("Adagrad", lr=0.1, lr_decay=0.05, initial_accumulator_value=0.2),
    "adadelta": built_in("Adadelta"),
    "adadelta-tuned": built_in("Adadelta", lr=0.5, rho=0.7, eps=1e-4),
    "rmsprop": built_in("RMSprop"),
    "rmsprop-tuned": built_in("RMSprop", lr=1e-3, alpha=0.9, momentum=0.5, centered=True),
    "nadam": wrapped(optim.NAdam, lr=0.01),
    "adamax": wrapped(optim.Adamax),
    "adamw": wrapped(optim.AdamW, lr=0.01, weight_decay=0.1),
    "own": (
        lk.Updater(momentum, state=["velocity"], lr=0.05, beta=0.9),
        lambda weights: optim.SGD(weights, lr=0.05, momentum=0.9),
    ),
}
UPDATERS = {name: pair[0] for name, pair in PAIRS.items()}


def feed(steps):
    return batches(*points(dtype=torch.float64), steps=steps)


@pytest.mark.parametrize("name", PAIRS)
def test_200_steps_agree_with_torch_in_float64(name):
    updater, make_optimizer = PAIRS[name]
    model = network(torch.float64)
    train_by_hand(model, make_optimizer(model.parameters()), feed(200))
    assert_weights(fitted(plain_lab(updater=updater), 200).model, model, 1e-10)


@pytest.mark.parametrize("name", UPDATERS)
def test_the_contract(name, tmp_path):
    updater = UPDATERS[name]
    lab = fitted(plain_lab(updater=updater), 4)

    # The update that is shown is the one that is subtracted, and making it moves nothing.
    before = weights_of(lab.model)
    gradients = copy.deepcopy(dict(lab.advance("regularize").regularized))
    step = lab.advance("update")
    assert_weights(lab.model, before)
    torch.testing.assert_close(dict(step.regularized), gradients, rtol=0, atol=0)
    lab.step()
    assert_weights(lab.model, {key: before[key] - step.updates[key] for key in before}, 1e-15)

    # An updater holds settings alone: a second lab that shares it starts afresh.
    straight = fitted(plain_lab(updater=updater), 8)
    lab.save(tmp_path / "run.labkit")
    loaded = plain_lab(updater=updater)
    loaded.load(tmp_path / "run.labkit")
    for other in (lab.fork(), loaded, lab):
        assert_same_run(fitted(other, 3), straight)
    lab.rewind(2)
    assert_same_run(fitted(lab, 6), straight)

    # The rate is the one that `set` gives.
    lab.set(lr=0.0)
    assert_weights(fitted(lab, 1).model, straight.model)
    assert updater.formula and "0x" not in repr(updater)


@pytest.mark.parametrize("name", ["SGD", "Adam", "Adagrad", "Adadelta", "RMSprop", "Adamax"])
def test_l2_under_maximize_is_torchs_weight_decay(name):
    kind, options = getattr(optim, name), {"lr": 0.02, "maximize": True}
    model = network(torch.float64)
    train_by_hand(model, kind(model.parameters(), weight_decay=0.3, **options), feed(10))
    updater, _ = built_in(name, **options) if hasattr(lk, name) else wrapped(kind, **options)
    lab = plain_lab(updater=updater, regularization=lk.L2(0.3, on="*"))
    assert_weights(fitted(lab, 10).model, model, 1e-10)


def test_l1_shrinks_the_weights_of_a_block_that_maximizes_and_of_one_that_does_not():
    updater = {"up": lk.SGD(0.1, maximize=True), "down": lk.SGD(0.1)}
    lab = weights_lab(updater, lk.L1(0.5), up=tensor([[2.0]]), down=tensor([[2.0]]))
    lab.apply_gradients({"up": tensor([[1.0]]), "down": tensor([[1.0]])})
    assert_values(lab.model.up, [[2 + 0.1 - 0.05]])
    assert_values(lab.model.down, [[2 - 0.1 - 0.05]])


LATE = lk.SGD(0.1, momentum=lk.schedules.Piecewise({0: 0, 3: 0.9}), dampening=0.4)
DAMPENED = lk.SGD(0.1, momentum=0.9, dampening=0.4)


@pytest.mark.parametrize(
    "first, then",
    [(LATE, None), (lk.SGD(0.1), DAMPENED), (LATE, DAMPENED), (LATE.replace(dampening=0), LATE)],
    ids=["scheduled", "set", "set-over-a-schedule", "dampening-set"],
)
def test_a_momentum_that_starts_late_starts_undampened(first, then, tmp_path):
    model = network(torch.float64)
    optimizer = optim.SGD(model.parameters(), lr=0.1, dampening=0.4)
    train_by_hand(model, optimizer, feed(3))
    optimizer.param_groups[0]["momentum"] = 0.9
    train_by_hand(model, optimizer, feed(8)[3:])

    lab = fitted(plain_lab(updater=first), 3)
    if then is not None:
        lab.set(updater=then)
    lab.save(tmp_path / "run.labkit")
    loaded = plain_lab(updater=first)
    loaded.load(tmp_path / "run.labkit")
    for each in (lab, loaded):
        assert_weights(fitted(each, 5).model, model, 1e-10)
    lab.rewind(4)
    assert_weights(fitted(lab, 4).model, model, 1e-10)


def test_muon_sees_each_matrix_in_its_own_shape():
    model = network(torch.float64)
    muon = optim.Muon([model[0].weight, model[2].weight], lr=0.02)
    adam = optim.Adam([model[0].bias, model[2].bias])
    adam.register_step_post_hook(lambda *_: muon.step())
    train_by_hand(model, adam, feed(10))
    updater = {"*.weight": lk.TorchOptimizer(optim.Muon, lr=0.02), "*": lk.Adam()}
    assert_weights(fitted(plain_lab(updater=updater), 10).model, model, 1e-10)


@pytest.mark.parametrize("name", ["SGD", "Adam", "Adagrad", "Adadelta", "RMSprop"])
def test_defaults_are_torchs(name):
    theirs = inspect.signature(getattr(optim, name)).parameters
    ours = inspect.signature(getattr(lk, name)).parameters
    assert {key: ours[key].default for key in ours} == {key: theirs[key].default for key in ours}


def test_an_own_updater_gets_flat_tensors_once_a_block_and_counts_from_one():
    calls = []

    def spy(gradient, state, lr):
        calls.append((tuple(gradient.shape), state.t, lr))
        return lr * gradient

    fitted(plain_lab(updater=lk.Updater(spy, lr=lambda iteration, epoch: 1 + iteration)), 2)
    assert calls == [((43,), 1, 1), ((43,), 2, 2)]


def test_an_own_updater_may_assign_its_state_or_return_it():
    def assigning(gradient, state, lr):
        state.velocity = 0.9 * state.velocity + lr * gradient
        return state.velocity

    decay = lk.WeightDecay(0.1)
    own = plain_lab(updater=lk.Updater(assigning, state=["velocity"], lr=0.1), regularization=decay)
    expected = plain_lab(updater=lk.SGD(0.1, momentum=0.9), regularization=decay)
    assert_weights(fitted(own, 5).model, fitted(expected, 5).model, 1e-12)


@pytest.mark.parametrize("result", [None, tensor([1.0])], ids=["nothing", "one-number"])
def test_an_own_updater_must_return_an_update_of_the_gradients_shape(result):
    def forgetful(gradient, state, lr):
        return result

    with refused("forgetful"):
        plain_lab(updater=lk.Updater(forgetful, lr=0.1)).step()


def test_an_updater_with_no_rate_decays_by_the_coefficient_alone():
    still = lk.Updater(lambda gradient, state: 0 * gradient)
    lab = weights_lab(still, lk.WeightDecay(0.25), w=tensor([[1.0]]))
    assert_values(fitted(lab, 1).model.w, [[0.75]])


@pytest.mark.parametrize(
    "build, facts",
    [
        (lambda: lk.SGD(-0.1), ["lr", -0.1]),
        (lambda: lk.SGD(float("nan")), ["lr", "nan"]),
        (lambda: lk.SGD("0.1"), ["lr"]),
        (lambda: lk.SGD(0.1, nesterov=True), ["momentum"]),
        (lambda: lk.Adam(betas=(0.9, 1.0)), ["beta", 1.0]),
        (lambda: lk.Adam(weight_decay=0.1), ["weight_decay"]),
        (lambda: optim.SGD(network().parameters(), lr=0.1), ["TorchOptimizer"]),
        (lambda: lk.Adam, ["Adam"]),
        (lambda: lk.TorchOptimizer(optim.LBFGS), ["LBFGS"]),
    ],
)
def test_bad_updaters_are_refused(build, facts):
    with refused(*facts):
        plain_lab(updater=build()).step()
