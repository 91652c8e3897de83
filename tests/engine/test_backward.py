"""What trains under `loss.backward()` trains in a lab to the same numbers."""

import fnmatch

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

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
    seeded,
)

STEPS = 5

# torch gives this for nested checkpoints in a loop by hand too.
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


class Recompute(torch.autograd.Function):
    """Calls `backward` inside its own, as reversible layers do."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(gradient)
        return x.grad, None


class WritesGrad(Recompute):
    """Adds to the weight's `.grad` itself, as fused kernels do."""

    @staticmethod
    def backward(ctx, gradient):
        weight, own = ctx.layer.weight, gradient.T @ ctx.saved_tensors[0]
        weight.grad = own if weight.grad is None else weight.grad.add_(own)
        return gradient @ weight, None


def reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=True)


class Net(nn.Module):
    """`middle(inner, h)` is called from the pass of number `since` on."""

    def __init__(self, middle=nn.Linear.__call__, since=1):
        super().__init__()
        layers = seeded(lambda: [nn.Linear(4, n, dtype=torch.float64) for n in (4, 4, 3)])
        self.first, self.inner, self.last = layers
        self.middle, self.since = middle, since
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, x):
        self.passes += 1
        h = self.first(x).tanh()
        return self.last(h + self.middle(self.inner, h) if self.passes >= self.since else h)


def hooked(register):
    model = Net()
    register(model.inner.weight)
    return model


def prune(weight):
    weight.grad[:, :2] = 0


def center(weight):
    weight.grad = weight.grad - weight.grad.mean()


def clamp(weight):
    weight.grad.clamp_(-0.01, 0.01)


def prune_after_the_pass(weight):
    engine = torch.autograd.Variable._execution_engine
    weight.register_hook(lambda _: engine.queue_callback(lambda: prune(weight)))


def hook_on_the_accumulator():
    model = Net()
    weight = model.inner.weight
    model.node = torch.autograd.graph.get_gradient_edge(weight).node
    model.node.register_hook(lambda *_: prune(weight))
    return model


def recompute(layer, x):
    return Recompute.apply(x, layer)


MODELS = {
    "reversible": lambda: Net(recompute),
    "reversible, late": lambda: Net(recompute, since=4),
    "reversible, and used outside too": lambda: Net(lambda f, h: f(recompute(f, h))),
    "a function that writes .grad": lambda: Net(lambda f, h: WritesGrad.apply(h, f)),
    "checkpoint": lambda: Net(lambda f, h: checkpoint(f, h, use_reentrant=False)),
    "reentrant checkpoint": lambda: Net(reentrant),
    "reentrant checkpoint, late": lambda: Net(reentrant, since=4),
    "reentrant checkpoint, nested": lambda: Net(
        lambda f, h: reentrant(lambda h: reentrant(f, f(h)), h)
    ),
    "tensor hook": lambda: hooked(lambda w: w.register_hook(lambda g: 2 * g)),
    "hook that prunes": lambda: hooked(lambda w: w.register_post_accumulate_grad_hook(prune)),
    "hook that assigns": lambda: hooked(lambda w: w.register_post_accumulate_grad_hook(center)),
    "hook on the accumulator": hook_on_the_accumulator,
    "callback after the pass": lambda: hooked(prune_after_the_pass),
}


def trained_by_hand(model, train_only="*", micro_batch=8):
    """The model after the usual loop, and each step's gradients."""
    trained = {n: p for n, p in model.named_parameters() if fnmatch.fnmatch(n, train_only)}
    optimizer, gradients = torch.optim.SGD(trained.values(), 0.1, momentum=0.9), []
    for x, y in batches(*points(dtype=torch.float64), steps=STEPS):
        model.zero_grad()
        for xs, ys in zip(x.split(micro_batch), y.split(micro_batch)):
            (classify(model, xs, ys) * len(xs) / len(x)).backward()
        gradients.append({n: p.grad.clone() for n, p in trained.items() if p.grad is not None})
        optimizer.step()
    return model, gradients


def lab_of(model, **settings):
    return plain_lab(model, updater=lk.SGD(0.1, momentum=0.9), **settings)


@pytest.mark.parametrize(
    "settings",
    [{}, {"train_only": "inner.*"}, {"train_only": "last.*"}, {"micro_batch": 4}],
    ids=["all", "only inner", "only last", "micro-batches"],
)
@pytest.mark.parametrize("name", MODELS)
def test_fit_trains_as_backward_does(name, settings):
    expected, _ = trained_by_hand(MODELS[name](), **settings)
    lab = fitted(lab_of(MODELS[name](), **settings), STEPS)
    assert_weights(lab.model, expected, 1e-12)
    assert all(weight.grad is None for weight in lab.model.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_a_step_shows_the_gradients_of_backward_and_replays(name):
    expected, gradients = trained_by_hand(MODELS[name]())
    lab = lab_of(MODELS[name]())
    for wanted in gradients:
        for step in (lab.peek(), lab.step()):
            torch.testing.assert_close(dict(step.gradients), wanted, rtol=1e-12, atol=1e-12)
    lab.rewind(0)
    lab.rewind(STEPS - 1)
    assert_weights(fitted(lab, 1).model, expected, 1e-12)


@pytest.mark.parametrize("settings", [{}, {"train_only": "last.*"}, {"micro_batch": 4}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_the_users_own_gradients_are_neither_used_nor_changed(name, settings):
    expected, _ = trained_by_hand(MODELS[name](), **settings)
    model = MODELS[name]()
    own = {weight: torch.full_like(weight, 7) for weight in model.parameters()}
    for weight, gradient in own.items():
        weight.grad = gradient
    lab = fitted(lab_of(model, **settings), STEPS - 1)
    for move in (lambda: lab.advance("backward"), lab.step):
        move()
        assert all(weight.grad is own[weight] and (weight.grad == 7).all() for weight in own)
    assert_weights(model, expected, 1e-12)


def test_a_hook_that_is_added_between_calls_is_followed():
    lab = fitted(lab_of(Net()), 2)
    unclamped = lab.peek().gradients["inner.weight"]
    assert unclamped.abs().max() > 0.01
    handle = lab.model.inner.weight.register_post_accumulate_grad_hook(clamp)
    assert_values(lab.peek().gradients["inner.weight"], unclamped.clamp(-0.01, 0.01))
    handle.remove()
    assert_values(lab.peek().gradients["inner.weight"], unclamped)


def test_a_hook_fires_once_a_step():
    calls = []
    model = hooked(lambda w: w.register_post_accumulate_grad_hook(lambda _: calls.append(1)))
    fitted(lab_of(model), STEPS)
    assert len(calls) == STEPS


def test_an_error_in_the_backward_pass_leaves_the_users_gradients():
    model = Net(reentrant)
    model.first.weight.register_hook(lambda gradient: 1 / 0)
    own = model.last.weight.grad = torch.ones_like(model.last.weight)
    with pytest.raises(ZeroDivisionError):
        fitted(lab_of(model), 1)
    assert model.last.weight.grad is own and (own == 1).all()
    assert model.inner.weight.grad is None


def test_a_network_outside_the_lab_gets_no_gradient():
    teacher = network(torch.float64, seed=1)

    def distance(step):
        return (step.outputs["output"] - teacher(step.inputs)).square().sum(1)

    fitted(lab_of(Net(), loss={"output": "crossentropy", "distance": lk.Term(distance)}), 2)
    assert all(weight.grad is None for weight in teacher.parameters())
