"""Exercises on metrics."""

from __future__ import annotations

import torch
from torch import Tensor

from labkit.analysis.checks._compare import Exercise, Function, check, choose


def _hits(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(-1) == labels).float()


def _classes() -> list[tuple]:
    return [(torch.randn(rows, 6), torch.randint(6, (rows,))) for rows in (6, 6, 6, 40)]


def _unbalanced() -> list[tuple]:
    targets = (torch.arange(60) % 4 == 0).float()
    return [(torch.randn(60) + targets - 0.3, targets)]


def _sequences() -> list[tuple]:
    mask = (torch.arange(8) < torch.tensor([[8], [2], [5]])).float()
    return [(torch.randn(3, 8, 2), torch.randint(2, (3, 8)), mask) for _ in range(2)]


def _precision(predicted: Tensor, positive: Tensor) -> Tensor:
    return (predicted & positive).sum() / predicted.sum()


def _recall(predicted: Tensor, positive: Tensor) -> Tensor:
    return (predicted & positive).sum() / positive.sum()


def _binary(score: Function, mistakes: dict[str, Function]) -> Exercise:
    """The exercise for a binary metric. `score` and the mistakes take (predicted, positive)."""

    def on_logits(score: Function, threshold: float = 0.0) -> Function:
        return lambda logits, targets: score(logits > threshold, targets == 1)

    wrong = {hint: on_logits(mistake) for hint, mistake in mistakes.items()}
    wrong["logits are compared with 0.5. A probability of 0.5 is a logit of 0."] = on_logits(
        score, 0.5
    )
    return Exercise("logits, targets", on_logits(score), _unbalanced, wrong)


MEAN_TAKEN = "the mean is taken already. Return one value per sample: masks and weights come later."

METRICS = {
    "accuracy": Exercise(
        "logits, labels",
        _hits,
        _classes,
        {
            MEAN_TAKEN: lambda logits, labels: _hits(logits, labels).mean(),
            "argmax runs over the wrong axis. The classes are on the last one.": lambda o, t: (
                o.argmax(0) == t
            ),
            "it takes the lowest score, not the highest.": lambda o, t: _hits(-o, t),
        },
    ),
    "binary_accuracy": _binary(
        lambda predicted, positive: predicted == positive,
        {MEAN_TAKEN: lambda predicted, positive: (predicted == positive).float().mean()},
    ),
    "precision": _binary(
        _precision, {"this is recall. Divide by the number predicted positive.": _recall}
    ),
    "recall": _binary(
        _recall, {"this is precision. Divide by the number truly positive.": _precision}
    ),
    "f1": _binary(
        lambda p, t: 2 * (p & t).sum() / (p.sum() + t.sum()),
        {
            "this is the plain mean of precision and recall, not the harmonic one.": lambda p, t: (
                (_precision(p, t) + _recall(p, t)) / 2
            ),
            "the factor of 2 is missing.": lambda p, t: (p & t).sum() / (p.sum() + t.sum()),
        },
    ),
    "balanced_accuracy": _binary(
        lambda p, t: (_recall(p, t) + _recall(~p, ~t)) / 2,
        {
            "each sample counts alike. Each class should.": lambda p, t: (p == t).float().mean(),
            "it averages the classes' precision, not their recall.": lambda p, t: (
                (_precision(p, t) + _precision(~p, ~t)) / 2
            ),
        },
    ),
    "masked_accuracy": Exercise(
        "logits, labels, mask",
        lambda logits, labels, mask: (_hits(logits, labels) * mask).sum() / mask.sum(),
        _sequences,
        {
            "padding is counted: the mask is not used.": lambda o, t, m: _hits(o, t).mean(),
            "padding is counted in the divisor.": lambda o, t, m: (_hits(o, t) * m).mean(),
            "padding is counted among the hits.": lambda o, t, m: _hits(o, t).sum() / m.sum(),
            "each sequence counts alike. Each token should.": lambda o, t, m: (
                (_hits(o, t) * m).sum(1) / m.sum(1)
            ).mean(),
        },
    ),
}


def metric(answer: Function, name: str) -> None:
    """Check a metric.

    | name | arguments | result |
    | --- | --- | --- |
    | `accuracy` | logits `[B, C]`, labels `[B]` | 1 or 0 per sample |
    | `binary_accuracy` | logits and targets of 0 and 1, `[B]` | 1 or 0 per sample |
    | `precision`, `recall`, `f1`, `balanced_accuracy` | the same | one number |
    | `masked_accuracy` | logits `[B, T, C]`, labels and mask `[B, T]` | one number |

    >>> lk.checks.metric(lambda logits, targets: (logits > 0.5) == targets, "binary_accuracy")
    Traceback (most recent call last):
    AssertionError: Your answer is not right yet. Likely mistake: logits are compared with 0.5...
    """
    check(answer, choose(METRICS, name))
