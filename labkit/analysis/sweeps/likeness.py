"""Whether two models or losses compute the same thing, their parameters aside.

Each gets a fingerprint, and equal fingerprints mean the same code with the same constants. What
cannot be looked into counts as equal only to itself.
"""

from __future__ import annotations

import dataclasses
import dis
import enum
import functools
import types
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from labkit.runtime.model_tensors import digest

Fingerprint = object  # nested tuples, which can be hashed
DEEPEST = 8
_CONSTANTS = (type(None), int, float, complex, str, bytes, range, enum.Enum, np.generic)
_CONSTANTS_OF_TORCH = (torch.dtype, torch.device)
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


def of_model(model: nn.Module) -> Fingerprint:
    """The layers and their attributes; and of parameters and buffers, shapes and ties."""
    numbers: dict[int, int] = {}

    def place(part: object) -> Fingerprint:
        number = numbers.setdefault(id(part), len(numbers))
        if not isinstance(part, Tensor):
            return number
        return number, part.shape, part.dtype, part.device, part.requires_grad

    return tuple(
        (
            type(module),
            _attributes(module, 0),
            tuple((name, place(part)) for name, part in _parts(module).items()),
        )
        for module in model.modules()
    )


def of_value(value: object, depth: int = 0) -> Fingerprint:
    """An attribute of a layer, or a setting such as the loss."""
    if isinstance(value, _CONSTANTS + _CONSTANTS_OF_TORCH):
        return type(value), value
    if depth > DEEPEST:
        return id(value)
    depth += 1
    if isinstance(value, (tuple, list)):
        return type(value), tuple(of_value(item, depth) for item in value)
    if isinstance(value, Mapping):
        return type(value), of_value(list(value.items()), depth)
    if isinstance(value, Tensor):
        return id(value) if value.requires_grad else (value.device, digest(value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, nn.Module):
        return type(value), _attributes(value, depth), of_value(_parts(value), depth)
    if isinstance(value, functools.partial):
        return of_value((value.func, value.args, value.keywords), depth)
    if isinstance(value, types.FunctionType):
        return _of_function(value, depth)
    is_record = isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value))
    if is_record and hasattr(value, "__dict__"):
        return type(value), of_value(vars(value), depth)
    return id(value)


def _attributes(module: nn.Module, depth: int) -> Fingerprint:
    own = vars(module).items()
    return tuple((k, of_value(value, depth)) for k, value in own if k not in _OF_EVERY_MODULE)


def _parts(module: nn.Module) -> dict[str, object]:
    return {**module._parameters, **module._buffers, **module._modules}


def _of_function(function: types.FunctionType, depth: int) -> Fingerprint:
    if _rebinds(function.__code__):
        return object()  # what it does depends on how often it was called
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            held.append(cell.cell_contents)
        except ValueError:  # a variable that was never assigned
            held.append(None)
    held += vars(function).values()
    return function.__code__, id(function.__globals__), _of_held(tuple(held), depth)


def _of_held(value: object, depth: int) -> Fingerprint:
    """The fingerprint of what a function holds: by identity if mutable, as copies share it."""
    if type(value) is tuple:
        return tuple(_of_held(item, depth) for item in value)
    unchanging = isinstance(value, (*_CONSTANTS, *_CONSTANTS_OF_TORCH, types.FunctionType))
    return of_value(value, depth) if unchanging else id(value)


@functools.lru_cache(maxsize=256)
def _rebinds(code: types.CodeType) -> bool:
    """Whether a function assigns to a `global` or a `nonlocal` variable."""
    return any(
        step.opname == "STORE_GLOBAL"
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in dis.get_instructions(code)
    )
