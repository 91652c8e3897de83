"""Right and wrong answers as students write them, apart from the checks' own references."""

import math

import pytest
import torch
from sklearn import metrics
from torch.nn import functional as F

import labkit as lk
from labkit import checks


def or_zero(total, divisor):
    return total / divisor if divisor > 0 else torch.tensor(0.0)


def by_sklearn(score):
    return lambda logits, targets: score(targets.tolist(), logits.sigmoid().round().tolist())


def by_torch(optimizer, settings):
    """A rule that reads its update off a torch optimizer."""

    def rule(gradient, state, lr, *options):
        if state.t == 1:
            state.optimizer = optimizer([state.parameter], lr, **settings(*options))
        state.parameter.zero_().grad = gradient
        state.optimizer.step()
        return -state.parameter

    return rule


def clip_by_torch(gradients, threshold):
    parameters = [torch.zeros_like(gradient) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient
    torch.nn.utils.clip_grad_norm_(parameters, threshold)
    return gradients


def step_by_adamw(gradient, parameter, coefficient, lr, updater):
    parameter.grad = gradient
    torch.optim.AdamW([parameter], lr, weight_decay=coefficient).step()
    return parameter


def softmax_backward(upstream, x):
    y = x.softmax(-1)
    jacobians = torch.diag_embed(y) - y[:, :, None] * y[:, None, :]
    return (jacobians @ upstream[:, :, None])[:, :, 0]


def crossentropy_backward(upstream, logits, labels):
    slope = logits.softmax(1)
    slope[range(len(labels)), labels] -= 1
    return slope * upstream / len(labels)


RIGHT = {
    checks.loss: {
        "mse": torch.nn.MSELoss(reduction="none"),
        "mae": torch.nn.L1Loss(reduction="none"),
        "huber": torch.nn.SmoothL1Loss(reduction="none"),
        "hinge": lambda o, t: F.margin_ranking_loss(o, 0 * t, t, margin=1, reduction="none"),
        "crossentropy": lambda o, t: o.logsumexp(1) - o[torch.arange(len(t)), t],
        "binary_crossentropy": lambda o, t: o.clamp(min=0) - o * t + (-o.abs()).exp().log1p(),
        "kl": lambda o, t: F.kl_div(o.log_softmax(1), t, reduction="none").sum(1),
        "weighted_mean": lambda v, w, m: or_zero(v @ (w * m), w @ m),
        "mean": lambda v, w, m: (v * w)[m == 1].sum() / m.sum().clamp(min=1),
        "nonzero_mean": lambda v, w, m: or_zero(v @ (w * m), (w * m != 0).sum()),
        "sequence": lambda o, t, m: F.cross_entropy(o[m == 1], t[m == 1]),
        "total": lambda losses, weights: sum(w * losses[name] for name, w in weights.items()),
        "beam": lambda scores, gold: F.cross_entropy(scores, torch.tensor(gold)),
    },
    checks.metric: {
        "accuracy": lambda o, t: o.max(1).indices == t,
        "binary_accuracy": lambda o, t: o.sigmoid().round() == t,
        "precision": by_sklearn(metrics.precision_score),
        "recall": by_sklearn(metrics.recall_score),
        "f1": by_sklearn(metrics.f1_score),
        "balanced_accuracy": by_sklearn(metrics.balanced_accuracy_score),
        "masked_accuracy": lambda o, t, m: (o.argmax(2) == t)[m == 1].float().mean().item(),
    },
    checks.updater: {
        "sgd": by_torch(torch.optim.SGD, dict),
        "momentum": by_torch(torch.optim.SGD, lambda beta: {"momentum": beta}),
        "nesterov": by_torch(torch.optim.SGD, lambda beta: {"momentum": beta, "nesterov": True}),
        "adagrad": by_torch(torch.optim.Adagrad, lambda eps: {"eps": eps}),
        "rmsprop": by_torch(torch.optim.RMSprop, lambda alpha, eps: {"alpha": alpha, "eps": eps}),
        "adam": by_torch(torch.optim.Adam, lambda b1, b2, eps: {"betas": (b1, b2), "eps": eps}),
    },
    checks.backward: {
        "linear": lambda u, x, w, b: [u @ w, torch.einsum("bo,bi->oi", u, x), u.sum(0)],
        "relu": lambda u, x: torch.where(x > 0, u, 0),
        "sigmoid": lambda u, x: u * (-x).exp() / (1 + (-x).exp()) ** 2,
        "tanh": lambda u, x: u * (1 - x.tanh() ** 2),
        "softmax": softmax_backward,
        "crossentropy": crossentropy_backward,
    },
    checks.clip: {
        "norm": clip_by_torch,
        "value": lambda gradients, h: [g.sign() * g.abs().clamp(max=h) for g in gradients],
    },
    checks.regularizer: {
        "l1": lambda g, p, k: g + torch.func.grad(lambda p: k * p.abs().sum())(p),
        "l2": lambda g, p, k: g.add_(p, alpha=k),
        "weight_decay": step_by_adamw,
    },
    checks.normalization: {
        "batch": lambda x, eps: F.batch_norm(x, None, None, training=True, eps=eps),
        "layer": lambda x, eps: F.layer_norm(x, x.shape[1:], eps=eps),
    },
}


@pytest.mark.parametrize(("check", "name"), [(c, name) for c in RIGHT for name in RIGHT[c]])
def test_a_right_answer_passes(check, name, capsys):
    check(RIGHT[check][name], name)
    assert capsys.readouterr().out.endswith(" is right.\n")


def test_an_updater_is_checked_by_its_rule(capsys):
    def momentum(gradient, state, lr, beta):
        return lr * state.velocity.mul_(beta).add_(gradient)

    checks.updater(lk.Updater(momentum, state=["velocity"], lr=0.1, beta=0.9), "momentum")
    assert capsys.readouterr().out == "momentum is right.\n"


def biased_adam(g, state, lr, b1, b2, eps):
    state.m.lerp_(g, 1 - b1)
    state.v.lerp_(g * g, 1 - b2)
    return lr * state.m / (state.v.sqrt() + eps)


def step_by_adam(gradient, parameter, coefficient, lr, updater):
    parameter.grad = gradient
    torch.optim.Adam([parameter], lr, weight_decay=coefficient).step()
    return parameter


@pytest.mark.parametrize(
    ("check", "answer", "name", "words"),
    [
        (checks.updater, biased_adam, "adam", "no bias correction"),
        (checks.regularizer, step_by_adam, "weight_decay", "decay comes before the updater"),
        (checks.loss, lambda o, t, m: F.cross_entropy(o.mT, t), "sequence", "padding is counted"),
        (checks.loss, lambda o, t: -o.log_softmax(0)[range(5), t], "crossentropy", "wrong axis"),
        (checks.loss, F.cross_entropy, "crossentropy", "losses are averaged"),
        (checks.loss, lambda o, t: (o.detach() - t) ** 2, "mse", "not the right gradient"),
        (checks.loss, lambda s, g: s.logsumexp(0).item() - s[g], "beam", "not the right gradient"),
        (checks.loss, lambda o, t: 3 * (o - t) ** 2, "mse", "3 times the right one"),
        (checks.loss, lambda s, g: s[g] - s.logsumexp(0), "beam", "sign is reversed"),
        (checks.loss, lambda o, t: (o - t).abs().sum(0), "mae", r"shape is \[3\], not \[5, 3\]"),
        (checks.loss, lambda o, t: (o - t).log(), "mae", "NaN or infinity"),
        (checks.metric, lambda o, t: o.argmax(0) == t, "accuracy", "wrong axis"),
        (checks.backward, lambda u, x, w, b: (u @ w, u.T @ x, b), "linear", "value 3 of 3"),
        (checks.clip, lambda gradients: gradients, "norm", "raised TypeError"),
        (checks.loss, torch.ones(3), "mse", "without calling it"),
    ],
)
def test_a_wrong_answer_is_explained(check, answer, name, words):
    with pytest.raises(AssertionError, match=words):
        check(answer, name)


def cosine(iteration, epoch):
    return 0.05 * (1 + math.cos(math.pi * min(iteration, 100) / 100))


def halving(iteration, epoch):
    return 0.1 * 0.5**epoch


@pytest.mark.parametrize(
    ("answer", "reference", "words"),
    [
        (lambda i, e: cosine(i + 1, e), cosine, "a step ahead"),
        (lambda i, e: cosine(i - 1, e), cosine, "a step behind"),
        (lambda i, e: 0.1 * 0.5 ** (e + 1), halving, "an epoch ahead"),
        (lambda i, e: 0.1 * 0.5**i, halving, "mixed up"),
        (lambda i, e: 0.1, cosine, "never changes"),
        (lambda i, e: 0.5**e, halving, "factor alone"),
        (lambda i, e: 0.05 * (1 + math.cos(math.pi * i / 100)), cosine, "= 101, 10\n"),
        (lambda i, e: None, cosine, "not written yet"),
    ],
)
def test_a_wrong_schedule_is_explained(answer, reference, words):
    with pytest.raises(AssertionError, match=words):
        checks.schedule(answer, reference)


def test_a_right_schedule_passes_against_a_built_in_one(capsys):
    checks.schedule(cosine, lk.schedules.Cosine(0.1, 100))
    checks.schedule(halving, lk.schedules.Exponential(0.1, 0.5, by="epoch"))
    assert capsys.readouterr().out == "cosine is right.\nhalving is right.\n"
