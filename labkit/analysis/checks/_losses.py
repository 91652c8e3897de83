"""Exercises on losses: elementwise, weighted, masked, over outputs and over a beam."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from labkit.analysis.checks._compare import Cases, Exercise, Function, check, choose

UNREDUCED = "Return one per sample or element: weights and masks come later."
WRONG_AXIS = "the softmax runs over the wrong axis. The classes are on the last one."
OVERFLOW = "exp or log overflows on large scores. Use logsumexp, log_softmax or logsigmoid."
PADDING_IN_DIVISOR = "padding is counted in the divisor."
PADDING_COUNTED = "padding is counted: the mask is not used."
ZERO_DIVISOR = "a batch with nothing to count divides by zero. It should give 0."


def _pick(values: Tensor, labels: Tensor) -> Tensor:
    return values.gather(-1, labels.unsqueeze(-1)).squeeze(-1)


def _crossentropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -_pick(logits.log_softmax(-1), labels)


def _binary_crossentropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def _divide(total: Tensor, divisor: Tensor) -> Tensor:
    return total / divisor if divisor else total * 0


def _regression() -> list[tuple]:
    return [(2 * torch.randn(rows, 3), torch.randn(rows, 3)) for rows in (5, 1)]


def _classes() -> list[tuple]:
    return [(scale * torch.randn(5, 3), torch.tensor([2, 0, 1, 1, 0])) for scale in (1, 200)]


def _binary() -> list[tuple]:
    targets = torch.tensor([1.0, 0, 0, 1, 1, 0])
    return [(torch.randn(6), targets), (torch.tensor([-200.0, 200, -30, 30, 2, 1]), targets)]


def _weighted() -> list[tuple]:
    weights, mask = torch.tensor([1.0, 2, 0, 2.5, 0.75]), torch.tensor([0.0, 1, 1, 1, 0])
    return [(torch.rand(5) + 1, weights, mask), (torch.rand(5), weights, 0 * mask)]


def _sequences() -> list[tuple]:
    lengths = torch.tensor([[4], [1], [2]])
    mask = (torch.arange(4) < lengths).float()
    return [(torch.randn(3, 4, 5), torch.randint(5, (3, 4)), mask) for _ in range(2)]


def _unreduced(reference: Function, cases: Cases, mistakes: dict[str, Function]) -> Exercise:
    reduced = {
        f"the losses are averaged. {UNREDUCED}": lambda *pair: reference(*pair).mean(),
        f"the losses are summed. {UNREDUCED}": lambda *pair: reference(*pair).sum(),
    }
    return Exercise("output, target", reference, cases, reduced | mistakes, differentiable=True)


def _reduction(divisor: Function, mistakes: dict[str, Function]) -> Exercise:
    """The exercise for a reduction. `divisor` and the mistakes are functions of (weights, mask)."""

    def dividing_by(divisor: Function) -> Function:
        return lambda losses, w, mask: _divide((losses * w * mask).sum(), divisor(w, mask))

    reference = dividing_by(divisor)
    shared = {
        PADDING_COUNTED: lambda losses, w, mask: reference(losses, w, torch.ones_like(mask)),
        "the weights are not used.": lambda losses, w, mask: reference(losses, w * 0 + 1, mask),
        ZERO_DIVISOR: lambda losses, w, mask: (losses * w * mask).sum() / divisor(w, mask),
    }
    own = {hint: dividing_by(wrong) for hint, wrong in mistakes.items()}
    return Exercise("losses, weights, mask", reference, _weighted, shared | own, True)


LOSSES = {
    "mse": _unreduced(
        lambda output, target: (output - target) ** 2,
        _regression,
        {
            "the square is halved. Some books do that; mse does not.": lambda o, t: (
                (o - t) ** 2 / 2
            ),
            "the error is not squared.": lambda o, t: (o - t).abs(),
            "the last axis is averaged. Keep the output's shape.": lambda o, t: ((o - t) ** 2).mean(
                -1
            ),
        },
    ),
    "mae": _unreduced(
        lambda output, target: (output - target).abs(),
        _regression,
        {"the error keeps its sign, so errors cancel.": lambda o, t: o - t},
    ),
    "huber": _unreduced(
        lambda output, target: F.huber_loss(output, target, reduction="none"),
        _regression,
        {
            "the two pieces do not meet at 1. The straight one is |error| - 1/2.": lambda o, t: (
                torch.where((o - t).abs() <= 1, (o - t) ** 2 / 2, (o - t).abs())
            ),
            "the piece is chosen by the signed error, not by its size.": lambda o, t: torch.where(
                o - t <= 1, (o - t) ** 2 / 2, (o - t).abs() - 0.5
            ),
        },
    ),
    "crossentropy": _unreduced(
        _crossentropy,
        _classes,
        {
            WRONG_AXIS: lambda o, t: -_pick(o.log_softmax(0), t),
            "softmax is applied twice.": lambda o, t: _crossentropy(o.softmax(-1), t),
            "the log is missing.": lambda o, t: -_pick(o.softmax(-1), t),
            "the softmax is missing. The output holds logits.": lambda o, t: -_pick(o, t),
            "the log is of a logit. Take the softmax first.": lambda o, t: -_pick(o, t).log(),
            OVERFLOW: lambda o, t: -_pick(o.softmax(-1), t).log(),
        },
    ),
    "binary_crossentropy": _unreduced(
        _binary_crossentropy,
        _binary,
        {
            "the term for targets of 0 is missing.": lambda o, t: -t * F.logsigmoid(o),
            "the sigmoid is applied twice.": lambda o, t: _binary_crossentropy(o.sigmoid(), t),
            "the two classes are swapped.": lambda o, t: _binary_crossentropy(o, 1 - t),
            OVERFLOW: lambda o, t: -t * o.sigmoid().log() - (1 - t) * (1 - o.sigmoid()).log(),
        },
    ),
    "kl": _unreduced(
        lambda output, target: (target * (target.log() - output.log_softmax(-1))).sum(-1),
        lambda: [(torch.randn(5, 3), torch.randn(5, 3).softmax(-1))],
        {
            "the two distributions are swapped.": lambda o, t: (
                o.softmax(-1) * (o.log_softmax(-1) - t.log())
            ).sum(-1),
            "this is the cross-entropy. Subtract the target's entropy.": lambda o, t: (
                -(t * o.log_softmax(-1)).sum(-1)
            ),
            WRONG_AXIS: lambda o, t: (t * (t.log() - o.log_softmax(0))).sum(-1),
        },
    ),
    "hinge": _unreduced(
        lambda output, target: (1 - target * output).relu(),
        lambda: [(2 * torch.randn(12), torch.tensor([1.0, -1]).repeat(6))],
        {
            "the margin of 1 is missing.": lambda o, t: (-t * o).relu(),
            "the loss goes below 0.": lambda o, t: 1 - t * o,
        },
    ),
    "weighted_mean": _reduction(
        lambda weights, mask: (weights * mask).sum(),
        {
            PADDING_IN_DIVISOR: lambda weights, mask: weights.sum(),
            "it divides by a count, not by the sum of the weights.": lambda _, mask: mask.sum(),
            "it divides by the batch size, not by the sum of the weights.": lambda _, mask: len(
                mask
            ),
        },
    ),
    "mean": _reduction(
        lambda weights, mask: mask.sum(),
        {
            PADDING_IN_DIVISOR: lambda _, mask: len(mask),
            "it divides by the sum of the weights, not by a count.": lambda w, m: (w * m).sum(),
        },
    ),
    "nonzero_mean": _reduction(
        lambda weights, mask: (weights * mask).count_nonzero(),
        {
            PADDING_IN_DIVISOR: lambda weights, _: weights.count_nonzero(),
            "samples of weight 0 are counted.": lambda _, mask: mask.sum(),
        },
    ),
    "sequence": Exercise(
        "logits, targets, mask",
        lambda logits, targets, mask: (_crossentropy(logits, targets) * mask).sum() / mask.sum(),
        _sequences,
        {
            PADDING_COUNTED: lambda o, t, m: _crossentropy(o, t).mean(),
            PADDING_IN_DIVISOR: lambda o, t, m: (_crossentropy(o, t) * m).mean(),
            "padding is counted in the sum.": lambda o, t, m: _crossentropy(o, t).sum() / m.sum(),
            "each sequence counts alike. Each token should.": lambda o, t, m: (
                (_crossentropy(o, t) * m).sum(1) / m.sum(1)
            ).mean(),
            "the sum is not divided.": lambda o, t, m: (_crossentropy(o, t) * m).sum(),
            WRONG_AXIS: lambda o, t, m: -(_pick(o.log_softmax(1), t) * m).sum() / m.sum(),
        },
        differentiable=True,
    ),
    "total": Exercise(
        "losses, loss_weights",
        lambda losses, weights: sum(weights[name] * losses[name] for name in losses),
        lambda: [({"a": torch.rand(()), "b": 3 + torch.rand(())}, {"b": 0.25, "a": 2.0})],
        {
            "losses and weights are paired by position, not by name.": lambda losses, w: sum(
                a * b for a, b in zip(losses.values(), w.values())
            ),
            "the loss weights are not used.": lambda losses, w: sum(losses.values()),
            "the sum is divided by the sum of the weights.": lambda losses, w: (
                sum(w[name] * losses[name] for name in losses) / sum(w.values())
            ),
        },
    ),
    "beam": Exercise(
        "scores, gold",
        lambda scores, gold: scores.logsumexp(0) - scores[gold],
        lambda: [(torch.randn(4), 2), (torch.tensor([0.0, 1, 2]), 0), (torch.randn(3) + 100, 1)],
        {
            "the gold path is left out of the logsumexp.": lambda s, gold: (
                torch.cat([s[:gold], s[gold + 1 :]]).logsumexp(0) - s[gold]
            ),
            "it takes the best path alone. Every path counts.": lambda s, gold: s.max() - s[gold],
            "it takes the gold path to be the first.": lambda s, gold: s.logsumexp(0) - s[0],
            "the gold score is not subtracted.": lambda s, gold: s.logsumexp(0),
            OVERFLOW: lambda s, gold: s.exp().sum().log() - s[gold],
        },
        differentiable=True,
    ),
}


def loss(answer: Function, name: str) -> None:
    """Check a loss, in value and in gradient.

    | name | arguments | result |
    | --- | --- | --- |
    | `mse`, `mae`, `huber` | `output, target` | a loss per element |
    | `hinge` | `output, target` of -1 and 1 | a loss per element |
    | `binary_crossentropy` | logits, and targets of 0 and 1 | a loss per element |
    | `crossentropy` | logits `[B, C]`, labels `[B]` | `[B]` |
    | `kl` | logits and probabilities, `[B, C]` | `[B]` |
    | `weighted_mean`, `mean`, `nonzero_mean` | `losses, weights, mask`, each `[B]` | one number |
    | `sequence` | logits `[B, T, C]`, labels and mask `[B, T]` | the mean over real tokens |
    | `total` | `losses, loss_weights`, dicts by output | the loss that is trained on |
    | `beam` | path scores `[K]`, the gold path's index | the segment's loss |

    A reduction with nothing to count must give 0.

    >>> def squared_error(output, target):
    ...     return (output - target) ** 2
    >>> lk.checks.loss(squared_error, "mse")
    squared_error is right.
    """
    check(answer, choose(LOSSES, name))
