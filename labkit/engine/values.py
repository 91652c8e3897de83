"""When the engine may look at the values in a tensor, and how it lines weights up with losses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
under_vmap = torch._C._functorch.is_batchedtensor
_careful = False


def readable(tensor: Tensor) -> bool:
    """Whether reading is free. On an accelerator it waits for the device; under vmap it fails."""
    near = tensor.is_cpu or (_careful and not tensor.is_meta)
    return near and type(tensor) is Tensor and not _is_transformed(tensor)


def of_all_runs(tensor: Tensor) -> Tensor:
    """Under vmap, the values of every run, which can be read as one run's cannot."""
    return torch._C._functorch.get_unwrapped(tensor) if under_vmap(tensor) else tensor


@contextmanager
def careful() -> Iterator[None]:
    """Check values on accelerators too: for a first step, or after something has gone wrong."""
    global _careful
    before, _careful = _careful, True
    try:
        yield
    finally:
        _careful = before


class no_grad:
    """`torch.no_grad`, at a fifth of its cost: a step enters it several times."""

    def __enter__(self) -> None:
        self.before = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        torch._C._set_grad_enabled(self.before)


def widen(tensor: Tensor) -> Tensor:
    """Half precision overflows in a sum, so losses are computed in float32 at least."""
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def align(factor: Tensor, values: Tensor, what: str, name: str) -> Tensor:
    """Shape a weight or mask so that it broadcasts along the leading axes of `values`."""
    shape = list(factor.shape)
    while len(shape) > values.ndim and shape[-1] == 1:
        shape.pop()
    fits = 0 < len(shape) <= values.ndim and shape[0] == values.shape[0]
    if not fits or any(size not in (1, full) for size, full in zip(shape, values.shape)):
        raise ValueError(
            f"The {what} of {name!r} has the shape {tuple(factor.shape)}, which does not match "
            f"the leading axes of the values that it weighs, {tuple(values.shape)}. Give one per "
            "sample or one per position; for one output alone, use a dict by output name."
        )
    return factor.reshape(shape + [1] * (values.ndim - len(shape)))


def divide(numerator: Tensor, divisor: Tensor | float) -> Tensor:
    """A quotient that is 0, with a zero gradient, where the divisor is 0."""
    if not isinstance(divisor, Tensor):
        return numerator / divisor if divisor else numerator * 0
    counted = divisor != 0
    return torch.where(counted, numerator, 0) / torch.where(counted, divisor, 1)
