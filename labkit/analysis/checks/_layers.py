"""Exercises on layers: backward passes by hand, and normalization."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from labkit.analysis.checks._compare import Exercise, Function, check, choose


def _by_autograd(
    arguments: str, forward: Function, inputs: Callable[[], tuple], mistakes: dict[str, Function]
) -> Exercise:
    def reference(upstream: Tensor, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        leaves = [
            x.requires_grad_() for x in inputs if torch.is_tensor(x) and x.is_floating_point()
        ]
        gradients = torch.autograd.grad(forward(*inputs), leaves, upstream, materialize_grads=True)
        return gradients if len(gradients) > 1 else gradients[0]

    def cases() -> list[tuple]:
        return [(torch.randn_like(forward(*each)), *each) for each in (inputs(), inputs())]

    mistakes = mistakes | {
        "the chain rule is missing: upstream is not used.": lambda upstream, *inputs: reference(
            torch.ones_like(upstream), *inputs
        )
    }
    return Exercise(f"upstream, {arguments}", reference, cases, mistakes)


def _activations() -> tuple:
    return (2 * torch.randn(4, 3),)


def _crossentropy_slope(logits: Tensor, labels: Tensor, axis: int = -1) -> Tensor:
    return logits.softmax(axis) - F.one_hot(labels, logits.shape[-1])


BACKWARDS = {
    "linear": _by_autograd(
        "x, weight, bias",
        F.linear,
        lambda: (torch.randn(5, 3), torch.randn(2, 3), torch.randn(2)),
        {
            "the weight's gradient is transposed. It has the weight's shape.": lambda u, x, w, b: (
                u @ w,
                x.T @ u,
                u.sum(0),
            ),
            "the bias's gradient is averaged over the batch, not summed.": lambda u, x, w, b: (
                u @ w,
                u.T @ x,
                u.mean(0),
            ),
            "the bias's gradient is summed over the wrong axis.": lambda u, x, w, b: (
                u @ w,
                u.T @ x,
                u.sum(1),
            ),
            "it divides by the batch size, which upstream has done already.": lambda u, x, w, b: (
                u @ w,
                u.T @ x / len(x),
                u.mean(0),
            ),
        },
    ),
    "relu": _by_autograd(
        "x",
        torch.relu,
        _activations,
        {
            "it tests the sign of upstream, not of x.": lambda u, x: u.relu(),
            "it multiplies by the output, not by the slope.": lambda u, x: u * x.relu(),
        },
    ),
    "sigmoid": _by_autograd(
        "x",
        torch.sigmoid,
        _activations,
        {"the slope s (1 - s) needs the output s, not the input.": lambda u, x: u * x * (1 - x)},
    ),
    "tanh": _by_autograd(
        "x",
        torch.tanh,
        _activations,
        {"the slope 1 - y^2 needs the output y, not the input.": lambda u, x: u * (1 - x**2)},
    ),
    "softmax": _by_autograd(
        "x",
        lambda x: x.softmax(-1),
        _activations,
        {
            "each input moves only its own output. It moves them all.": lambda u, x: (
                u * x.softmax(-1) * (1 - x.softmax(-1))
            ),
            "the sum runs over the wrong axis.": lambda u, x: (
                x.softmax(-1) * (u - (u * x.softmax(-1)).sum(0))
            ),
        },
    ),
    "crossentropy": _by_autograd(
        "logits, labels",
        F.cross_entropy,
        lambda: (torch.randn(4, 3), torch.randint(3, (4,))),
        {
            "the loss is a mean, so divide by the batch size.": lambda u, o, t: (
                u * _crossentropy_slope(o, t)
            ),
            "the softmax runs over the wrong axis.": lambda u, o, t: (
                u * _crossentropy_slope(o, t, 0) / len(t)
            ),
        },
    ),
}


def backward(answer: Function, forward: str | Function, *shapes: tuple[int, ...]) -> None:
    """Check a hand-written backward pass against autograd.

    `answer(upstream, *inputs)` gets the loss's gradient at the output. It returns the gradient of
    the input, or a tuple of them if several inputs are floats. `forward` is a function, with the
    shape of each of its inputs, or one of these names:

    | name | inputs |
    | --- | --- |
    | `linear` | `x [B, I]`, `weight [O, I]`, `bias [O]` |
    | `relu`, `sigmoid`, `tanh`, `softmax` | `x [B, C]` |
    | `crossentropy`, as a mean over the batch | `logits [B, C]`, `labels [B]` |

    >>> lk.checks.backward(lambda upstream, x: upstream * (x > 0), "relu")
    Your answer is right.
    >>> lk.checks.backward(lambda up, a, b: (up * b, up * a), torch.mul, (3,), (3,))
    Your answer is right.
    """
    if callable(forward) != bool(shapes):
        raise ValueError("Give a name alone, or a function and the shape of each of its inputs.")
    if callable(forward):
        exercise = _by_autograd("inputs", forward, lambda: tuple(map(torch.randn, shapes)), {})
    else:
        exercise = choose(BACKWARDS, forward)
    check(answer, exercise)


def _normalization(axis: int, over: str) -> Exercise:
    def variance(x: Tensor, axis: int = axis, correction: int = 0) -> Tensor:
        return x.var(axis, correction=correction, keepdim=True)

    def centred(x: Tensor, axis: int = axis) -> Tensor:
        return x - x.mean(axis, keepdim=True)

    return Exercise(
        "x, eps",
        lambda x, eps: centred(x) / (variance(x) + eps).sqrt(),
        lambda: [(scale * (torch.randn(5, 4) + 1), 1e-5) for scale in (2, 0.003)],
        {
            f"it uses the wrong axis. The statistics are over {over}.": lambda x, eps: (
                centred(x, 1 - axis) / (variance(x, 1 - axis) + eps).sqrt()
            ),
            "the variance divides by n - 1. Pass correction=0.": lambda x, eps: (
                centred(x) / (variance(x, correction=1) + eps).sqrt()
            ),
            "eps belongs inside the square root.": lambda x, eps: (
                centred(x) / (variance(x).sqrt() + eps)
            ),
            "the square root is missing.": lambda x, eps: centred(x) / (variance(x) + eps),
            "the mean is not subtracted.": lambda x, eps: x / (variance(x) + eps).sqrt(),
        },
    )


NORMALIZATIONS = {
    "batch": _normalization(0, "the batch"),
    "layer": _normalization(1, "each sample's features"),
}


def normalization(answer: Function, name: str) -> None:
    """Check `answer(x, eps)`: `batch` or `layer` normalization of `[B, C]`, with no scale or shift.

    >>> lk.checks.normalization(lambda x, eps: nn.functional.layer_norm(x, x.shape[1:]), "batch")
    Traceback (most recent call last):
    AssertionError: Your answer is not right yet. Likely mistake: it uses the wrong axis...
    """
    check(answer, choose(NORMALIZATIONS, name))
