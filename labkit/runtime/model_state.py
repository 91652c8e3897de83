"""Copying what a model holds, putting it back, and noticing what the user did to it."""

from __future__ import annotations

import copy
import functools
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Keeper = tuple[Callable[[], Any], Callable[[Any], Any]]  # gets a state, and sets it


class ModelParts:
    """The modules and tensors of a model, as they were when it was last looked at."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.modes = {name: module.training for name, module in self.modules.items()}
        self.parameters: dict[str, Tensor] = {}
        self.slots: dict[str, tuple[dict[str, Any], str]] = {}  # a forward may rebind a buffer
        seen = set()
        for path, module in self.modules.items():
            prefix = f"{path}." if path else ""
            for key, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    if not nn.parameter.is_lazy(parameter):
                        self.parameters[prefix + key] = parameter
            for key, buffer in module._buffers.items():
                if not nn.parameter.is_lazy(buffer):
                    self.slots[prefix + key] = module._buffers, key
        self.structure = (
            [(name, id(module)) for name, module in self.modules.items()],
            [
                (name, id(p), p.shape, p.dtype, p.device, p.requires_grad)
                for name, p in self.parameters.items()
            ],
            list(self.slots),
        )

    def tensors(self) -> dict[str, Tensor | None]:
        buffers = {name: _held(owner, key) for name, (owner, key) in self.slots.items()}
        return {**self.parameters, **buffers}

    def digests(self) -> dict[str, int]:
        return {name: digest(tensor) for name, tensor in self.tensors().items()}

    def copy_buffers(self) -> dict[str, Tensor | None]:
        return {name: copy_of(_held(owner, key)) for name, (owner, key) in self.slots.items()}

    def copy_parameters(self) -> dict[str, Tensor | None]:
        return {name: copy_of(parameter) for name, parameter in self.parameters.items()}

    def put(self, values: Mapping[str, Tensor | None]) -> None:
        """Write values into the tensors' own storage, where dtype and shape allow."""
        for name, value in values.items():
            slot: tuple[Any, str] = self.slots.get(name) or (self.parameters, name)
            owner, key = slot
            tensor = _held(owner, key)
            if tensor is not None and value is not None and _can_hold(tensor, value):
                tensor.data.copy_(value)  # through .data, so that a paused step's graph stays valid
            elif tensor is not None and value is not None and name in self.parameters:
                tensor.data, tensor.grad = value.to(tensor.device, copy=True), None
            elif name in self.slots:
                device = tensor.device if tensor is not None else None
                owner[key] = None if value is None else value.to(device=device, copy=True)

    def set_modes(self, modes: Mapping[str, bool]) -> None:
        for name, module in self.modules.items():
            if module.training != (mode := modes.get(name, module.training)):
                module.training = mode

    def keepers(self) -> dict[str, Keeper]:
        """State that modules keep outside tensors: torch's extra state, and generators."""
        found: dict[str, Keeper] = {}
        for path, module in self.modules.items():
            scripted = isinstance(module, torch.jit.ScriptModule)
            if not scripted and type(module).get_extra_state is not nn.Module.get_extra_state:
                found[f"model.{path}"] = module.get_extra_state, module.set_extra_state
            for key, value in vars(module).items():
                if keeper := _generator_keeper(value):
                    found[f"model.{path}.{key}"] = keeper
        return found


@contextmanager
def with_gradients() -> Iterator[None]:
    """Undo what a `with` block around the call would do to training."""
    cached = torch.is_autocast_cache_enabled()
    # An autocast that outlasts a step would go on using its casts of the first step's weights.
    outlasts = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    try:
        torch.set_autocast_cache_enabled(cached and not outlasts)
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def _held(owner: Any, key: str) -> Tensor | None:
    return owner[key] if key in owner else None  # the tables of a scripted module have no `get`


def _generator_keeper(value: Any) -> Keeper | None:
    if type(value) is torch.Generator:
        return value.get_state, value.set_state
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.get_state, legacy=False), value.set_state
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return (lambda: bits.state), functools.partial(setattr, bits, "state")
    return (value.getstate, value.setstate) if type(value) is random.Random else None


def _can_hold(tensor: Tensor, value: Tensor) -> bool:
    alike = (tensor.shape, tensor.dtype, tensor.layout) == (value.shape, value.dtype, torch.strided)
    return alike and not (0 in tensor.stride() and tensor.numel() > 1)  # such as an expanded one


def copy_of(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone()


def digest(tensor: Tensor | None) -> int:
    """A checksum of the content: a write to `.data` leaves no other trace."""
    if tensor is None or tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        return 0
    flat = tensor.detach().to_dense().resolve_conj().reshape(-1).contiguous()
    if flat.stride() != (1,):  # one element may have any stride
        flat = flat.clone(memory_format=torch.contiguous_format)
    octets = flat.view(torch.uint8)
    if not octets.is_cpu:  # sums by row and by column are small enough to fetch, and see a swap
        grid = nn.functional.pad(octets, (0, -len(octets) % 4096)).view(torch.int32).view(-1, 1024)
        octets = torch.cat([grid.sum(0), grid.sum(1)]).cpu()
    return zlib.crc32(
        octets.numpy().data, zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode())
    )


def copy_model(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A deep copy, also of a model that keeps a result of its last forward pass."""
    for module in model.modules():
        for tensor in _reachable({k: v for k, v in vars(module).items() if k != "_modules"}):
            if not tensor.is_leaf or tensor.layout != torch.strided:  # deepcopy refuses these
                memo[id(tensor)] = tensor.detach().clone()
    twin = copy.deepcopy(model, memo)
    for parameter in twin.parameters():
        if not parameter.is_leaf:  # the copy of a scripted module is tied to the original
            parameter.detach_().requires_grad_()
    return twin


def _reachable(value: Any, depth: int = 3) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if depth and isinstance(value, (dict, list, tuple)):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in _reachable(part, depth - 1)]
    if depth and isinstance(value, torch.distributions.Distribution):
        return _reachable(vars(value), depth - 1)
    return []
