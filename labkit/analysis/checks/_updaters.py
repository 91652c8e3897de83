"""Exercises on updaters and schedules."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from labkit.analysis.checks._compare import Cases, Exercise, Function, check, choose
from labkit.engine.updater import Updater


class _State:
    """An updater's state, with whatever tensors a rule asks for, each starting at zero."""

    velocity: Tensor
    mean: Tensor
    square: Tensor

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self.t = 0

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, torch.zeros_like(self._like))
        return getattr(self, name)


def _over_steps(rule: Function) -> Function:
    """A rule as a function from a list of gradients to the list of its updates."""

    def updates(gradients: list[Tensor], *options: float) -> object:
        state, results = _State(gradients[0]), []
        for gradient in gradients:
            state.t += 1
            update = rule(gradient, state, *options)
            if not isinstance(update, Tensor):
                return update
            results.append(update.clone())
        return results

    return updates


def _forgetful(rule: Function) -> Function:
    def forgets(gradient: Tensor, state: _State, *options: float) -> Tensor:
        fresh = _State(gradient)
        fresh.t = state.t
        return rule(gradient, fresh, *options)

    return forgets


def _momentum(g: Tensor, state: _State, lr: float, beta: float, mistake: str = "") -> Tensor:
    state.velocity = beta * state.velocity + (1 - beta if mistake == "damped" else 1) * g
    return lr * state.velocity


def _nesterov(g: Tensor, state: _State, lr: float, beta: float, mistake: str = "") -> Tensor:
    update = _momentum(g, state, lr, beta)
    return update if mistake == "plain" else lr * g + beta * update


def _root(square: Tensor, eps: float, mistake: str) -> Tensor:
    if mistake == "eps inside":
        return (square + eps).sqrt()
    return (square if mistake == "no root" else square.sqrt()) + (0 if mistake == "no eps" else eps)


def _adagrad(g: Tensor, state: _State, lr: float, eps: float, mistake: str = "") -> Tensor:
    state.square = state.square + g * g
    return lr * g / _root(state.square, eps, mistake)


def _rmsprop(
    g: Tensor, state: _State, lr: float, alpha: float, eps: float, mistake: str = ""
) -> Tensor:
    alpha = 1 - alpha if mistake == "swapped" else alpha
    state.square = alpha * state.square + (1 - alpha) * g * g
    return lr * g / _root(state.square, eps, mistake)


def _adam(
    g: Tensor, state: _State, lr: float, beta1: float, beta2: float, eps: float, mistake: str = ""
) -> Tensor:
    if mistake == "swapped":
        beta1, beta2 = beta2, beta1
    state.mean = beta1 * state.mean + (1 - beta1) * g
    state.square = beta2 * state.square + (1 - beta2) * g * g
    t = {"late": state.t + 1, "no power": 1}.get(mistake, state.t)
    mean = state.mean / (1 if mistake in ("biased", "biased mean") else 1 - beta1**t)
    square = state.square / (1 if mistake in ("biased", "biased square") else 1 - beta2**t)
    if mistake == "stored":
        state.mean, state.square = mean, square
    return lr * mean / _root(square, eps, mistake)


def _cases(*settings: tuple[float, ...]) -> Cases:
    # The last two gradients are tiny and zero: only there does the place of eps show.
    scale = torch.tensor([1.0, 3.0, 1e-4, 0.0])
    return lambda: [([scale * torch.randn(4) for _ in range(4)], *each) for each in settings]


def _exercise(options: str, rule: Function, cases: Cases, hints: dict[str, str]) -> Exercise:
    """The exercise for a rule. `hints` maps each way to go wrong to its hint."""
    mistakes: dict[str, Function] = {
        "the sign is reversed. Return what is subtracted from the parameters.": lambda *a: (
            -rule(*a)
        ),
        "the learning rate is not used.": lambda g, state, lr, *rest: rule(g, state, 1.0, *rest),
    }
    mistakes |= {hint: partial(rule, mistake=mistake) for mistake, hint in hints.items()}
    if options != "lr":
        mistakes["the state is not kept from one step to the next."] = _forgetful(rule)
    return Exercise(f"a gradient per step, {options}", rule, cases, mistakes)


ROOT_MISTAKES = {
    "no root": "the square root is missing.",
    "eps inside": "eps is inside the square root. It is added after it.",
    "no eps": "eps is missing, so a zero gradient divides by zero.",
}

UPDATERS = {
    "sgd": _exercise("lr", lambda g, state, lr: lr * g, _cases((0.1,), (0.03,)), {}),
    "momentum": _exercise(
        "lr, beta",
        _momentum,
        _cases((0.1, 0.9), (0.03, 0.6)),
        {"damped": "the gradient is scaled by 1 - beta. Momentum adds it whole."},
    ),
    "nesterov": _exercise(
        "lr, beta",
        _nesterov,
        _cases((0.1, 0.9), (0.03, 0.6)),
        {"plain": "this is plain momentum. Nesterov's uses gradient + beta * velocity."},
    ),
    "adagrad": _exercise("lr, eps", _adagrad, _cases((0.1, 1e-10), (0.03, 1e-4)), ROOT_MISTAKES),
    "rmsprop": _exercise(
        "lr, alpha, eps",
        _rmsprop,
        _cases((0.1, 0.99, 1e-8), (0.03, 0.8, 1e-4)),
        ROOT_MISTAKES | {"swapped": "alpha and 1 - alpha are swapped."},
    ),
    "adam": _exercise(
        "lr, beta1, beta2, eps",
        _adam,
        _cases((0.1, 0.9, 0.999, 1e-8), (0.03, 0.6, 0.8, 1e-4)),
        ROOT_MISTAKES
        | {
            "biased": "there is no bias correction. Divide each average by 1 - beta ** t.",
            "biased mean": "the mean has no bias correction.",
            "biased square": "the mean square has no bias correction.",
            "no power": "the bias correction uses beta, not beta ** t.",
            "late": "the bias correction is a step ahead. state.t counts from 1 already.",
            "stored": "the corrected averages are stored, so the correction piles up.",
            "swapped": "beta1 and beta2 are swapped.",
        },
    ),
}


def updater(answer: Updater | Function, name: str) -> None:
    """Check an `lk.Updater` of your own, or just its rule, over several steps.

    The rule is called as `rule(gradient, state, lr, *options)`, and returns what is subtracted from
    the parameters. `state.t` counts updates from 1, and any other name on `state` starts at zero.

    | name | options, in order |
    | --- | --- |
    | `sgd` | none |
    | `momentum`, `nesterov` | `beta` |
    | `adagrad` | `eps` |
    | `rmsprop` | `alpha, eps` |
    | `adam` | `beta1, beta2, eps` |

    >>> def momentum(gradient, state, lr, beta):
    ...     state.velocity.mul_(beta).add_(gradient)
    ...     return lr * state.velocity
    >>> lk.checks.updater(momentum, "momentum")
    momentum is right.
    """
    check(getattr(answer, "rule", answer), choose(UPDATERS, name), _over_steps)


def schedule(
    answer: Function, reference: Function, *, steps: int = 300, steps_per_epoch: int = 10
) -> None:
    """Check a function of `(iteration, epoch)` against another, such as one of `lk.schedules`.

    >>> def halving(iteration, epoch):
    ...     return 0.1 * 0.5 ** (iteration / 100)
    >>> lk.checks.schedule(halving, lk.schedules.Exponential(0.1, 0.5, every=100))
    halving is right.
    """
    cases = [(iteration, iteration // steps_per_epoch) for iteration in range(steps)]
    mistakes: dict[str, Function] = {
        "it is a step ahead. Iterations count from 0.": lambda i, e: reference(i + 1, e),
        "it is a step behind.": lambda i, e: reference(i - 1, e),
        "it is an epoch ahead. Epochs count from 0.": lambda i, e: reference(i, e + 1),
        "iteration and epoch are mixed up.": lambda i, e: reference(e, i),
        "the value never changes.": lambda i, e: reference(0, 0),
        "it gives the factor alone. Multiply by the starting value.": lambda i, e: (
            reference(i, e) / reference(0, 0)
        ),
    }
    check(answer, Exercise("iteration, epoch", reference, lambda: cases, mistakes))
