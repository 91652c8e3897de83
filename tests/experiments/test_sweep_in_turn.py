"""Runs that must not be batched train in turn, exactly as they would alone, and say why."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import labkit as lk

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


class Layer(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def lab_with(*middle, data=None, **settings):
    model = nn.Sequential(nn.Linear(3, 4), *middle, nn.Linear(4, 2))
    data = data or lk.Data(X, Y, batch_size=8, validation=0.25)
    return lk.Lab(model, data, **{"loss": "crossentropy", "updater": lk.SGD(0.2), **settings})


def then(lab, action):
    action(lab)
    return lab


def count_calls(layer, x):
    layer.calls += 1
    return x / layer.calls


def counting():
    calls = 0

    def function(layer, x):
        nonlocal calls
        calls += 1
        return x / calls

    return function


def replace_buffer(layer, x):
    layer.mean = 0.9 * layer.mean + 0.1 * x.detach().mean(0)
    return x - layer.mean


def late_draw(step):
    return step.outputs["output"].square().sum(1) * (random.random() if step.iteration > 3 else 0)


def halve(step):
    for gradient in step.gradients.values():
        gradient /= 2


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def only_alone(layer, x):
    return x if torch._C._functorch.is_functorch_wrapped_tensor(x) else 2 * x


class Padded(nn.Module):
    """Under vmap, torch trains the padding row of every run but the first."""

    def __init__(self, zero_head):
        super().__init__()
        self.table, self.head = nn.Parameter(torch.randn(9, 3)), nn.Linear(3, 2)
        if zero_head:
            nn.init.zeros_(self.head.weight)

    def forward(self, ids):
        return self.head(nn.functional.embedding(ids, self.table, padding_idx=0))


def padded(row, zero_head=False):
    ids = (torch.arange(24) % 8 + 1).index_fill(0, torch.tensor(row, dtype=torch.long), 0)
    data = lk.Data(ids, Y, batch_size=2)
    return lk.Lab(Padded(zero_head), data, loss="crossentropy", updater=lk.Adam(0.02))


def wrong_in_validation(layer, x):
    return x if layer.training else only_alone(layer, x)


def wrong_in_a_buffer(layer, x):
    layer.total.add_(only_alone(layer, x).detach().sum())
    return x


def wrong_later(step):
    squares = step.outputs["output"].square().sum(1)
    return only_alone(None, squares) if step.iteration > 3 else squares


def with_term(function):
    return lab_with(loss={"output": "crossentropy", "extra": lk.Term(function)})


# By name: how run `k` is built, and a word of the reason.
CASES = {
    "another activation": (lambda k: lab_with([nn.ReLU, nn.Tanh][k]()), "architecture"),
    "an attribute": (lambda k: lab_with(nn.LeakyReLU(0.1 + k / 2)), "architecture"),
    "a closure": (lambda k: lab_with(Layer(lambda _, x: x * (1 + k))), "architecture"),
    "a default": (lambda k: lab_with(Layer(lambda _, x, k=k: x * (1 + k))), "architecture"),
    "a plain tensor": (
        lambda k: lab_with(Layer(lambda layer, x: x * layer.scale, scale=torch.rand(4))),
        "architecture",
    ),
    "a count in a closure": (lambda k: lab_with(Layer(counting())), "architecture"),
    "a count in a layer": (lambda k: lab_with(Layer(count_calls, calls=0)), "state of their own"),
    "a replaced buffer": (
        lambda k: lab_with(Layer(replace_buffer, mean=nn.Buffer(torch.zeros(4)))),
        "replaces a buffer",
    ),
    "an unused parameter": (
        lambda k: lab_with(Layer(lambda _, x: x, spare=nn.Linear(2, 2)), regularization=lk.L2(1)),
        "unused",
    ),
    "dropout": (lambda k: lab_with(nn.Dropout()), "dropout"),
    "dropout in a resting model": (
        lambda k: then(lab_with(nn.Dropout()), lambda lab: lab.model.eval()),
        "dropout",
    ),
    "a padding row": (
        lambda k: lk.Lab(nn.Embedding(2, 2, padding_idx=0), lk.Data(Y, Y), loss="crossentropy"),
        "padding_idx",
    ),
    "a function's padding row, met once": (lambda k: padded([13]), "differently"),
    "a padding row in one run's data": (lambda k: padded([13] * k), "differently"),
    "a padding row behind zeros": (lambda k: padded([13], zero_head=True), "differently"),
    "another result in validation": (lambda k: lab_with(Layer(wrong_in_validation)), "differently"),
    "another result in a buffer": (
        lambda k: lab_with(Layer(wrong_in_a_buffer, total=nn.Buffer(torch.zeros(())))),
        "differently",
    ),
    "another result later on": (lambda k: with_term(wrong_later), "differently"),
    "torch's noise": (lambda k: lab_with(Layer(lambda _, x: x + torch.randn(4))), "random"),
    "numpy's noise": (lambda k: lab_with(Layer(lambda _, x: x + np.random.rand())), "random"),
    "noise that begins late": (lambda k: with_term(late_draw), "random"),
    "control flow": (lambda k: lab_with(Layer(lambda _, x: x if x.sum() > 0 else -x)), "values"),
    "a function of autograd": (lambda k: lab_with(Layer(lambda _, x: Doubled.apply(x))), "batch"),
    "another result in a batch": (lambda k: lab_with(Layer(only_alone)), "differently"),
    "a term that reads the rate": (
        lambda k: then(
            with_term(lambda step: step.lr * step.outputs["output"].sum(1)),
            lambda lab: lab.set(lr=0.1 + k / 10),
        ),
        "lr",
    ),
    "another loss": (lambda k: lab_with(loss=nn.CrossEntropyLoss(label_smoothing=k / 4)), "losses"),
    "another batch size": (lambda k: lab_with(data=lk.Data(X, Y, batch_size=4 + k)), "batch size"),
    "other trained layers": (lambda k: lab_with(train_only=f"{k}.*"), "parameters"),
    "a loader": (lambda k: lab_with(data=[(X, Y)]), "arrays"),
    "phases": (lambda k: lab_with(train_only=lambda i, epoch: f"{i % 2}.*"), "phases"),
    "micro-batches": (lambda k: lab_with(micro_batch=4), "micro"),
    "torch's optimizer": (
        lambda k: lab_with(updater=lk.TorchOptimizer(torch.optim.SGD, lr=0.1)),
        "TorchOptimizer",
    ),
    "a metric of the model": (
        lambda k: lab_with(metrics=[lk.ModelMetric(lambda model, data: 1.0, "one")]),
        "metric",
    ),
    "a hook": (
        lambda k: then(
            lab_with(), lambda lab: lab.model[0].register_forward_hook(lambda m, x, y: y * k)
        ),
        "hooks",
    ),
    "a stage": (
        lambda k: then(lab_with(), lambda lab: lab.stages.insert_after("backward", halve)),
        "stages",
    ),
    "a watcher": (lambda k: then(lab_with(), lambda lab: lab.watch("loss", id)), "watchers"),
    "a callback": (
        lambda k: then(lab_with(), lambda lab: lab.every(lambda lab: lab.pause(), epochs=1)),
        "callbacks",
    ),
    "a head start": (lambda k: then(lab_with(), lambda lab: lab.step()), "before the sweep"),
}


@pytest.mark.parametrize("name", CASES)
def test_in_turn_for(name):
    build, word = CASES[name]
    result = lk.sweep(build, [{"k": k, "seed": k} for k in (0, 1)], epochs=2, progress=False)
    for k, (lab, row) in enumerate(zip(result, result.table.itertuples())):
        assert (row.status, row.way) == ("done", "in turn")
        assert word in row.why and row.why in repr(result)
        torch.manual_seed(k)
        alone = build(k)
        alone.set(seed=k)
        alone.fit(2, progress=False)
        torch.testing.assert_close(lab.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)
        assert lab.history.epochs.equals(alone.history.epochs)


def test_a_closure_keeps_apart_only_the_runs_in_which_it_differs():
    grid = {"k": [0, 1], "seed": [0, 1]}
    result = lk.sweep(CASES["a closure"][0], grid, epochs=1, progress=False)
    assert set(result.table["way"]) == {"vmap"}
    assert all("one of 2 runs" in why for why in result.table["why"])


@pytest.mark.parametrize("part", ["training", "validation"])
def test_a_bad_label_in_one_run_fails_that_run_alone(part):
    def build(label):
        odd = lk.Data(X, torch.cat([Y[:-1], torch.tensor([label])]))
        if part == "validation":
            return lab_with(data=lk.Data(X, Y, validation=odd))
        return lab_with(data=odd)

    result = lk.sweep(build, {"label": [0, 7, 1]}, epochs=1, progress=False)
    assert result.table["status"].tolist() == ["done", "failed", "done"]
    assert "labels go from 0 to 1" in result.table["error"][1]
