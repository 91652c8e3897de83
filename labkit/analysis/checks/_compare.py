"""Compare an answer with a reference, and find the known mistake that behaves like it."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

Function = Callable[..., Any]
Cases = Callable[[], Sequence[tuple]]


@dataclass(frozen=True)
class Exercise:
    """What a right answer computes, what it is tried on, and how it usually goes wrong."""

    arguments: str
    reference: Function
    cases: Cases
    mistakes: Mapping[str, Function] = field(default_factory=dict)  # by the hint to give
    differentiable: bool = False  # in its first argument
    tolerance: float = 1e-4


def choose(exercises: Mapping[str, Exercise], name: str) -> Exercise:
    if not isinstance(name, str) or name not in exercises:
        raise ValueError(
            f"There is no check named {name!r}. Choose from {', '.join(exercises)}, "
            "or give your own reference to lk.checks.function."
        )
    return exercises[name]


@contextmanager
def own_random_stream() -> Iterator[None]:
    """Seed the generators alike on every call, and put the caller's back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def check(
    answer: object, exercise: Exercise, adapt: Callable[[Function], Function] | None = None
) -> None:
    """Print one line or raise AssertionError. `adapt` wraps every function that is tried."""
    name = getattr(answer, "__name__", "<lambda>").replace("<lambda>", "Your answer")
    if answer is None or answer is ...:
        raise AssertionError("The answer is not written yet.")
    if not callable(answer):
        raise AssertionError(
            f"The answer must be a function of ({exercise.arguments}), but it is a "
            f"{type(answer).__name__}. Give the check the function itself, without calling it."
        )
    wrap = adapt or (lambda function: function)
    with own_random_stream(), torch.enable_grad():
        cases = [case if isinstance(case, tuple) else (case,) for case in exercise.cases()]
        if not cases:
            raise ValueError("A check needs at least one case.")
        expected = [_call(wrap(exercise.reference), case) for case in cases]
        results = [_attempt(wrap(answer), case) for case in cases]

        def behaves_as(others: list[object]) -> bool:
            return all(agree(a, b, exercise.tolerance) for a, b in zip(results, others))

        if behaves_as(expected):
            if exercise.differentiable:
                _check_gradient(name, answer, exercise, cases[0])
            print(f"{name} is right.")
            return

        index = next(
            i for i, a in enumerate(results) if not agree(a, expected[i], exercise.tolerance)
        )
        result = results[index]
        if result is ... or isinstance(result, NotImplementedError):
            raise AssertionError(f"{name} is not written yet.")
        if result is None:
            raise AssertionError(
                f"{name} returns nothing: it is not written yet, or lacks `return`."
            )
        # Two functions that only ever raise have shown nothing in common.
        ran = not all(isinstance(each, Exception) for each in results)
        hints = [
            hint
            for hint, mistake in exercise.mistakes.items()
            if ran and behaves_as([_attempt(wrap(mistake), case) for case in cases])
        ]
    hint = f"Likely mistake: {hints[0]}" if hints else describe_difference(result, expected[index])
    raise AssertionError(
        f"{name} is not right yet. {hint}\n"
        f"  ({exercise.arguments}) = {', '.join(map(show, cases[index]))}\n"
        f"  expected {show(expected[index])}\n"
        f"  got      {show(result)}"
    ) from (result if isinstance(result, Exception) else None)


def _call(function: Function, case: tuple) -> object:
    """Call a function on its own copy of the arguments, with the same random numbers."""
    with own_random_stream():
        return function(*copy.deepcopy(case))


def _attempt(function: Function, case: tuple) -> object:
    try:
        return _call(function, case)
    except Exception as error:
        return error


def _check_gradient(name: str, answer: Function, exercise: Exercise, case: tuple) -> None:
    def gradient(function: Function, first: torch.Tensor, *rest: object) -> torch.Tensor:
        value = function(first.requires_grad_().clone(), *rest)
        return torch.autograd.grad(value.sum(), first)[0]

    expected = _call(gradient, (exercise.reference, *case))
    result = _attempt(lambda *arguments: gradient(answer, *arguments), case)
    if not agree(result, expected, exercise.tolerance):
        raise AssertionError(
            f"{name} has the right value but not the right gradient, so it cannot train a model. "
            "Likely mistake: .item(), .detach(), NumPy or torch.tensor(...) cuts a value off from "
            "the backward pass."
        )


def _numbers(value: object) -> torch.Tensor | None:
    """A number, a list of them, a tensor or an array, in float64; None for anything else."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().double()
    plain = isinstance(value, list | tuple) and all(isinstance(v, int | float) for v in value)
    if plain or isinstance(value, int | float | np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return torch.from_numpy(array.astype(np.float64))
    return None


def _parts(result: object, expected: object) -> list[tuple[object, object]] | None:
    """The pairs to compare, if both are containers of one form."""
    result, expected = (
        each.tolist() if isinstance(each, np.ndarray) and _numbers(each) is None else each
        for each in (result, expected)
    )
    if isinstance(expected, Mapping):
        if isinstance(result, Mapping) and result.keys() == expected.keys():
            return [(result[key], expected[key]) for key in expected]
    elif isinstance(expected, list | tuple):
        if isinstance(result, list | tuple) and len(result) == len(expected):
            return list(zip(result, expected))
    return None


def agree(result: object, expected: object, tolerance: float) -> bool:
    """Whether two results match in form, and in value within a relative tolerance."""
    if isinstance(result, Exception) or isinstance(expected, Exception):
        return isinstance(result, Exception) and isinstance(expected, Exception)
    if (parts := _parts(result, expected)) is not None:
        return all(agree(a, b, tolerance) for a, b in parts)
    a, b = _numbers(result), _numbers(expected)
    if a is None or b is None:
        containers = Mapping | list | tuple | np.ndarray
        if a is not b or isinstance(result, containers) or isinstance(expected, containers):
            return False
        return bool(result == expected)
    # An element near 0 has the rounding error of the larger ones that it was computed from.
    scale = float(b.nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0.0
    margin = tolerance * (scale or 1.0) / 100
    return a.shape == b.shape and torch.allclose(a, b, tolerance, margin, equal_nan=True)


def describe_difference(result: object, expected: object) -> str:
    """What can be said of a wrong result when no known mistake explains it."""
    if isinstance(result, Exception):
        return f"It raised {type(result).__name__}."
    if (parts := _parts(result, expected)) is not None:
        for number, (a, b) in enumerate(parts, 1):
            if not agree(a, b, 1e-4):
                return f"Look at value {number} of {len(parts)}. {describe_difference(a, b)}"
    a, b = _numbers(result), _numbers(expected)
    if a is None or b is None:
        return "The result is not the expected one."
    if a.shape != b.shape:
        cause = "a reduction over the wrong axes" if a.ndim <= b.ndim else "a missing reduction"
        return f"Its shape is {list(a.shape)}, not {list(b.shape)}: look for {cause}."
    if b.isfinite().all() and not a.isfinite().all():
        return "It gives NaN or infinity: look for exp of a large number, log(0) or division by 0."
    if agree(-a, b, 1e-4):
        return "The sign is reversed."
    factor = float((a * b).sum() / (b * b).sum())
    if b.count_nonzero() > 1 and factor and agree(a, factor * b, 1e-4):
        return f"Every value is {factor:.3g} times the right one."
    return "The values differ."


def show(value: object) -> str:
    """A value on one short line."""
    if isinstance(value, Exception):
        return f"{type(value).__name__}: {value}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {show(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join([*map(show, value[:4]), *["..."] * (len(value) > 4)]) + "]"
    if (numbers := _numbers(value)) is None:
        return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)
    if numbers.ndim == 0:
        return f"{float(numbers):.4g}"
    shape = f" of shape {list(numbers.shape)}" if numbers.ndim > 1 or len(numbers) > 4 else ""
    return show(numbers.flatten()[:5].tolist()) + shape
