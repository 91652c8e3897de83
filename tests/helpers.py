"""Small labs, plain-torch oracles and comparisons that many tests share."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn

import labkit as lk

STAGES = (
    "feed forward loss weight metrics backward clip regularize update decay apply average".split()
)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def seeded(build, seed=0):
    """What `build()` returns under a seed, leaving torch's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build()


def points(rows=22, dtype=torch.float32, seed=1):
    """Rows of 4 features with labels from 3 classes."""
    x = torch.randn(rows, 4, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def network(dtype=torch.float32, seed=0):
    """4 -> 5 -> 3, with parameters 0.weight, 0.bias, 2.weight and 2.bias."""
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), seed)
    return model.to(dtype)


def noisy_network(seed=0):
    """A network with buffers that move and a layer that draws random numbers."""
    return seeded(
        lambda: nn.Sequential(
            nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 3)
        ),
        seed,
    )


def plain_lab(model=None, data=None, **settings):
    """A float64 classifier on three batches an epoch (8, 8 and 6 rows), taken in order."""
    model = network(torch.float64) if model is None else model
    if data is None:
        data = lk.Data(*points(dtype=torch.float64), batch_size=8, shuffle=False)
    return lk.Lab(model, data, **{"loss": "crossentropy", "updater": lk.SGD(0.1), **settings})


def noisy_lab(model=None, data=None, **settings):
    """Every kind of state at once, on three shuffled batches an epoch."""
    if data is None:
        data = lk.Data(*points(), batch_size=8, validation=lk.Data(*points(9, seed=2)))
    defaults = {
        "loss": "crossentropy",
        "metrics": ["accuracy"],
        "updater": {
            "*.bias": lk.SGD(0.05, momentum=0.9),
            "*": lk.Adam(lk.schedules.Exponential(0.02, 0.98)),
        },
        "regularization": [lk.L2(1e-3), lk.WeightDecay(1e-2)],
        "clip": lk.Clip(norm=1.0),
        "average": lk.Average(0.9),
    }
    return lk.Lab(noisy_network() if model is None else model, data, **{**defaults, **settings})


def fitted(lab, steps):
    if steps:
        lab.fit(steps=steps, progress=False)
    return lab


class Echo(nn.Module):
    """Returns its input plus a trainable zero, so that a test chooses the outputs."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(tensor(0.0))

    def forward(self, *unnamed, **named):
        if named:
            return {name: value + self.shift for name, value in named.items()}
        outputs = tuple(value + self.shift for value in unnamed)
        return outputs if len(outputs) > 1 else outputs[0]


def echo_lab(outputs, targets, *, sample_weight=None, mask=None, batch_size=64, **settings):
    """A lab whose model gives `outputs` and never moves."""
    data = lk.Data(
        outputs,
        targets,
        sample_weight=sample_weight,
        mask=mask,
        batch_size=batch_size,
        shuffle=False,
    )
    return lk.Lab(Echo(), data, **{"updater": lk.SGD(0.0), **settings})


def as_is(output, target):
    """A loss or a metric whose values are the outputs themselves."""
    return output


def weights_lab(updater=None, regularization=(), clip=None, average=None, **weights):
    """A lab with no data on bare tensors, whose loss is the sum of their squares."""
    return lk.Lab(
        SumOfSquares(weights),
        None,
        loss=as_is,
        updater=updater or lk.SGD(0.1),
        regularization=regularization,
        clip=clip,
        average=average,
    )


class SumOfSquares(nn.Module):
    def __init__(self, weights):
        super().__init__()
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight))

    def forward(self, x=None):
        return sum(weight.square().sum() for weight in self.parameters()).reshape(1)


def batches(*tensors, size=8, steps):
    """The batches of unshuffled data, epoch after epoch."""
    epoch = list(zip(*(each.split(size) for each in tensors)))
    return [epoch[step % len(epoch)] for step in range(steps)]


def classify(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def train_by_hand(model, optimizer, feed, loss=classify):
    """The usual torch loop. Returns each step's loss."""
    losses = []
    for batch in feed:
        model.zero_grad()
        value = loss(model, *batch)
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses


def weights_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_weights(model, expected, tolerance=0.0):
    """Parameters and buffers equal those of a model or state dict; bit for bit by default."""
    expected = expected.state_dict() if isinstance(expected, nn.Module) else expected
    torch.testing.assert_close(model.state_dict(), expected, rtol=tolerance, atol=tolerance)


def assert_values(actual, expected, tolerance=1e-12):
    actual, expected = (
        each.detach().double() if torch.is_tensor(each) else tensor(each)
        for each in (actual, expected)
    )
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_run(lab, expected):
    """Bit-equal weights, counters, history and averaged predictions, for labs on `points`."""
    assert (lab.iteration, lab.epoch) == (expected.iteration, expected.epoch)
    assert_weights(lab.model, expected.model)
    for name in expected.history.names if expected.iteration else ():
        np.testing.assert_array_equal(lab.history.values(name), expected.history.values(name))
    for name in expected.history.epoch_names if expected.epoch else ():
        np.testing.assert_array_equal(
            lab.history.epoch_values(name), expected.history.epoch_values(name)
        )
    x, _ = points(5, dtype=next(lab.model.parameters()).dtype)
    assert torch.equal(lab.predict(x), expected.predict(x))


@contextlib.contextmanager
def refused(*facts, kind=(ValueError, TypeError)):
    """Expects an error whose message names every fact, in whatever words."""
    with pytest.raises(kind) as caught:
        yield caught
    message = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    # Shapes may be written as lists or as tuples.
    plain = message.replace("[", "(").replace("]", ")").replace(",)", ")")
    for fact in facts:
        text = str(fact).replace(",)", ")")
        assert text in message or text in plain, f"{fact!r} is not named in: {message}"


def open_widgets():
    """The registry of all open widgets, which moved in version 8."""
    import ipywidgets

    registry = getattr(ipywidgets.widgets.widget, "_instances", None)
    return ipywidgets.Widget.widgets if registry is None else registry
