"""Exercises on the stages around the updater: clipping, penalties, decay and averaging."""

from __future__ import annotations

import torch
from torch import Tensor

from labkit.analysis.checks._compare import Exercise, Function, check, choose


def _norm(gradients: list[Tensor]) -> Tensor:
    return torch.cat([gradient.flatten() for gradient in gradients]).norm()


def _limit(gradients: list[Tensor], norm: Tensor, threshold: float) -> list[Tensor]:
    return [gradient * (threshold / norm).clamp(max=1) for gradient in gradients]


def _clamp(gradients: list[Tensor], threshold: float) -> list[Tensor]:
    return [gradient.clamp(-threshold, threshold) for gradient in gradients]


def _gradients() -> list[tuple]:
    return [([scale * torch.randn(2, 2), scale * torch.randn(3)], 1.5) for scale in (4, 0.1)]


CLIPS = {
    "norm": Exercise(
        "gradients, threshold",
        lambda gradients, threshold: _limit(gradients, _norm(gradients), threshold),
        _gradients,
        {
            "small gradients are scaled up too. Leave them as they are.": lambda gs, h: [
                g * h / _norm(gs) for g in gs
            ],
            "each tensor is clipped by its own norm, which turns the direction.": lambda gs, h: [
                _limit([g], g.norm(), h)[0] for g in gs
            ],
            "the norms are added. Add their squares, then take the root.": lambda gs, h: _limit(
                gs, torch.stack([g.norm() for g in gs]).sum(), h
            ),
            "the square root is missing.": lambda gs, h: _limit(gs, _norm(gs) ** 2, h),
            "each element is clamped, which turns the direction.": _clamp,
        },
    ),
    "value": Exercise(
        "gradients, threshold",
        _clamp,
        _gradients,
        {"negative elements are not clamped.": lambda gs, h: [g.clamp(max=h) for g in gs]},
    ),
}


def _penalties() -> list[tuple]:
    # Adam's first step sees only signs, so the penalty must be able to turn one.
    gradient, parameter = torch.tensor([-0.2, 0.3, 0.8, 1.5]), torch.tensor([0.7, -1.2, 0.0, 2.0])
    return [(gradient, parameter, coefficient) for coefficient in (0.5, 0.1)]


def _first_adam_step(gradient: Tensor, lr: float) -> Tensor:
    return lr * gradient / (gradient.abs() + 1e-8)


REGULARIZERS = {
    "l1": Exercise(
        "gradient, parameter, coefficient",
        lambda gradient, parameter, coefficient: gradient + coefficient * parameter.sign(),
        _penalties,
        {
            "it adds the penalty, not the penalty's gradient.": lambda g, p, k: g + k * p.abs(),
            "this is L2. L1 pulls alike on every weight.": lambda g, p, k: g + k * p,
            "it takes the gradient's sign, not the parameter's.": lambda g, p, k: g + k * g.sign(),
            "the pull is away from 0.": lambda g, p, k: g - k * p.sign(),
        },
    ),
    "l2": Exercise(
        "gradient, parameter, coefficient",
        lambda gradient, parameter, coefficient: gradient + coefficient * parameter,
        _penalties,
        {
            "there is a factor of 2. The penalty is k p^2 / 2.": lambda g, p, k: g + 2 * k * p,
            "it adds the penalty, not the penalty's gradient.": lambda g, p, k: g + k * p**2 / 2,
            "the pull is away from 0.": lambda g, p, k: g - k * p,
        },
    ),
    "weight_decay": Exercise(
        "gradient, parameter, coefficient, lr, updater",
        lambda g, p, k, lr, updater: p - updater(g, lr) - k * lr * p,
        lambda: [(*case, 0.1, _first_adam_step) for case in _penalties()],
        {
            "the decay comes before the updater, which makes it L2.": lambda g, p, k, lr, up: (
                p - up(g + k * p, lr)
            ),
            "the decay is not scaled by the learning rate.": lambda g, p, k, lr, up: (
                p - up(g, lr) - k * p
            ),
            "it decays the updated parameter. Use the one from before.": lambda g, p, k, lr, up: (
                (p - up(g, lr)) * (1 - k * lr)
            ),
            "the pull is away from 0.": lambda g, p, k, lr, up: p - up(g, lr) + k * lr * p,
            "there is no decay.": lambda g, p, k, lr, up: p - up(g, lr),
        },
    ),
}

AVERAGE = Exercise(
    "average, parameter, decay",
    lambda average, parameter, decay: decay * average + (1 - decay) * parameter,
    lambda: [(torch.randn(4), torch.randn(4), decay) for decay in (0.9, 0.2)],
    {
        "decay and 1 - decay are swapped.": lambda a, p, d: (1 - d) * a + d * p,
        "the parameter is not scaled by 1 - decay.": lambda a, p, d: d * a + p,
    },
)


def clip(answer: Function, name: str = "norm") -> None:
    """Check `answer(gradients, threshold)`, which takes a list of tensors and returns another.

    `norm` limits the norm of all the gradients together, and `value` limits each element.

    >>> lk.checks.clip(lambda gradients, h: [g.clamp(-h, h) for g in gradients], "value")
    Your answer is right.
    """
    check(answer, choose(CLIPS, name))


def regularizer(answer: Function, name: str) -> None:
    """Check a penalty or weight decay.

    For `l1` and `l2`, `answer(gradient, parameter, coefficient)` returns the regularized gradient.
    For `weight_decay`, `answer(gradient, parameter, coefficient, lr, updater)` returns the
    parameter after a whole step, where `updater(gradient, lr)` gives Adam's update.

    >>> def step(gradient, parameter, coefficient, lr, updater):
    ...     return parameter - updater(gradient + coefficient * parameter, lr)
    >>> lk.checks.regularizer(step, "weight_decay")
    Traceback (most recent call last):
    AssertionError: step is not right yet. Likely mistake: the decay comes before the updater...
    """
    check(answer, choose(REGULARIZERS, name))


def average(answer: Function) -> None:
    """Check `answer(average, parameter, decay)`, which returns the next moving average.

    >>> lk.checks.average(lambda average, parameter, decay: parameter.lerp(average, decay))
    Your answer is right.
    """
    check(answer, AVERAGE)
