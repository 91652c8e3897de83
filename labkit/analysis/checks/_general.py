"""Checks for exercises of your own: a function, a value, or a result that a run must reach."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from labkit.analysis.checks._compare import (
    Cases,
    Exercise,
    Function,
    agree,
    check,
    own_random_stream,
    show,
)


class Evaluable(Protocol):
    @property
    def iteration(self) -> int: ...

    def evaluate(self) -> dict[str, float]: ...


def function(
    answer: Function,
    reference: Function,
    cases: Cases | Sequence[tuple],
    *,
    mistakes: Mapping[str, Function] | None = None,
    tolerance: float = 1e-4,
) -> None:
    """Check any function against a reference.

    `cases` lists tuples of arguments, or is a function that makes such a list, in which case it
    draws from the check's own random stream. `mistakes` maps a hint to a function that makes that
    mistake. Results may be numbers, text, tensors or arrays, and lists or dicts of them.
    `tolerance` is relative.

    >>> def rectify(x):
    ...     return x.abs()
    >>> lk.checks.function(rectify, torch.relu, lambda: [(torch.randn(4),)],
    ...                    mistakes={"negative inputs must give 0.": torch.abs})
    Traceback (most recent call last):
    AssertionError: rectify is not right yet. Likely mistake: negative inputs must give 0...
    """
    make_cases = cases if callable(cases) else lambda: cases
    check(answer, Exercise("arguments", reference, make_cases, mistakes or {}, tolerance=tolerance))


def value(
    answer: object,
    expected: object,
    *,
    mistakes: Mapping[str, object] | None = None,
    tolerance: float = 1e-2,
) -> None:
    """Check a number, a tensor or a choice. A failure does not give the expected value away.

    `mistakes` maps a hint to the value that the mistake leads to. `tolerance` is relative.

    >>> lk.checks.value(0.85, 1 - 0.1 - 0.05, mistakes={"that is the result under L2.": 0.9})
    Your answer is right.
    """
    if answer is ... or answer is None:
        raise AssertionError("The answer is not written yet.")
    if agree(answer, expected, tolerance):
        print("Your answer is right.")
        return
    message = f"{show(answer)} is not right yet."
    for hint, mistaken in (mistakes or {}).items():
        if agree(answer, mistaken, tolerance):
            raise AssertionError(f"{message} Likely mistake: {hint}")
    raise AssertionError(message)


def reaches(
    lab: Evaluable, name: str, *, at_least: float | None = None, at_most: float | None = None
) -> None:
    """Check that a metric of `lab.evaluate()` is within bounds, for an exercise that trains a run.

    >>> data = lk.Data(torch.ones(8, 1), torch.ones(8, 1), validation=0.25)
    >>> lab = lk.Lab(nn.Linear(1, 1), data, loss="mse", updater=lk.SGD(0.1))
    >>> lab.fit(steps=30, progress=False)
    >>> lk.checks.reaches(lab, "loss", at_most=0.01)
    Your run is right: its loss is at most 0.01.
    """
    if at_least is None and at_most is None:
        raise ValueError("Give at_least, at_most or both.")
    if lab is ... or lab is None:
        raise AssertionError("The answer is not written yet.")
    if not hasattr(lab, "evaluate"):
        raise AssertionError(f"The answer must be a lab, but it is a {type(lab).__name__}.")
    with own_random_stream():
        metrics = lab.evaluate()
    if name not in metrics:
        raise AssertionError(f"The run does not report {name!r}, only {', '.join(metrics)}.")
    bounds = {"at least": at_least, "at most": at_most}
    goal = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None)
    # Written so that NaN fails.
    if not (
        (at_least is None or metrics[name] >= at_least)
        and (at_most is None or metrics[name] <= at_most)
    ):
        hint = " It has not trained yet." if lab.iteration == 0 else " lab.diagnose() may say why."
        raise AssertionError(f"The run's {name} is {metrics[name]:.3g}, not {goal}.{hint}")
    print(f"Your run is right: its {name} is {goal}.")
