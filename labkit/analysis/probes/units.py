"""Listening to a forward pass: what goes into each layer, and where each nonlinearity works."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from labkit.analysis.probes.layers import SATURATED
from labkit.data.trees import leaves

# The input below which a rectifier passes no gradient to speak of.
OFF_BELOW = {"relu": 0, "relu6": 0, "gelu": -4, "silu": -7, "mish": -7, "elu": -5, "softplus": -5}
# The size of input beyond which a squashing function is flat.
FLAT_BEYOND = {"tanh": math.atanh(SATURATED), "sigmoid": 2 * math.atanh(SATURATED)}
UnitsKey = tuple[str, str | int, str, int]  # kind, layer, owner, number of units
PRODUCTS = {"linear", "matmul", "rmatmul", "mm", "bmm", "addmm", "einsum", "lstm", "gru", "rnn"}


@dataclass
class Units:
    """One nonlinearity, over all its calls. `peaks` is each unit's largest input."""

    kind: str
    layer: str  # the layer with weights that feeds it
    owner: str  # the module that applies it
    peaks: Tensor
    flat: int = 0
    count: int = 0
    hidden: bool = False  # whether a layer follows. An output may be as sure as it likes.

    @property
    def where(self) -> str:
        own = f" {self.owner!r}" * (self.owner not in ("", self.layer))
        return f"the {self.kind}{own}" + f" of layer {self.layer!r}" * bool(self.layer)

    @property
    def dead(self) -> float:
        return (self.peaks <= OFF_BELOW[self.kind]).cpu().double().mean().item()

    @property
    def saturated(self) -> float:
        return self.flat / self.count


class Listener(TorchFunctionMode):
    """A recorder of torch's function calls, which finds `torch.relu(x)` as well as `nn.ReLU()`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.units: dict[UnitsKey, Units] = {}
        self.inputs: dict[str, Tensor | None] = {}  # of the layers with weights, as they first ran
        self.ran: set[str] = set()  # the modules that were called
        self._names = {module: name for name, module in model.named_modules()}
        self._running: list[str] = []
        self._waiting: list[tuple[Units, Tensor]] = []
        self._followed: list[tuple[Units, Tensor]] = []
        self._layer, self._products = "", 0
        self._axis: int | None = None  # of the units, after the last product

    @property
    def dead(self) -> dict[UnitsKey, float]:
        """The share of dead units in each rectifier."""
        return {key: units.dead for key, units in self.units.items() if units.kind in OFF_BELOW}

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._running, self._waiting, self._followed = [], [], []
        self._layer, self._axis, self._products = "", None, 0
        hooks = nn.modules.module
        with ExitStack() as stack:
            if not any(hasattr(module, "_orig_mod") for module in self._names):  # not compiled
                stack.callback(hooks.register_module_forward_pre_hook(self._before).remove)
                stack.callback(hooks.register_module_forward_hook(self._after).remove)
                stack.enter_context(self)
            yield

    def close(self, outputs: object) -> None:
        ends = {output.data_ptr() for output in leaves(outputs)}
        for units, result in self._followed:
            units.hidden |= result.data_ptr() not in ends
        self._waiting, self._followed = [], []

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: tuple,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> Tensor:
        name = getattr(func, "__name__", "").strip("_")
        units = None
        if (name in OFF_BELOW or name in FLAT_BEYOND) and args:
            units = self._note(name, args[0])  # first, as it may work in place
        elif name in PRODUCTS or name.startswith(("conv", "multi_head", "rnn_")):
            self._followed += self._waiting
            self._waiting, self._products = [], self._products + 1
            self._axis = 1 if name.startswith("conv") else -1
        result = func(*args, **(kwargs or {}))
        if units is not None:
            self._waiting.append((units, result))
        return result

    def _before(self, module: nn.Module, inputs: tuple) -> None:
        if module in self._names:
            self._running.append(name := self._names[module])
            self.ran.add(name)
            if name and any(p.ndim > 1 for p in module.parameters(recurse=False)):
                first = next(leaves(inputs), None)
                self._layer = name
                if name not in self.inputs:
                    self.inputs[name] = None if first is None else first.detach().clone()

    def _after(self, module: nn.Module, inputs: tuple, output: object) -> None:
        if module not in self._names:
            return
        if isinstance(module, nn.RNNBase | nn.RNNCellBase):  # their nonlinearities are fused
            kind, states = getattr(module, "nonlinearity", "tanh"), next(leaves(output)).detach()
            values = states if kind == "relu" else states.atanh()
            if isinstance(module, nn.LSTM) and inputs:  # its output gate hides a saturated cell
                x, weight = next(leaves(inputs)).detach(), cast(Tensor, module.weight_ih_l0)
                values = (x @ weight.detach().T.to(x)).chunk(4, -1)[2]
            if units := self._note(kind, values):
                units.hidden = True
        del self._running[-1:]

    def _note(self, kind: str, values: object) -> Units | None:
        if not (isinstance(values, Tensor) and values.is_floating_point() and values.ndim > 1):
            return None
        wrapped = torch._C._functorch.is_functorch_wrapped_tensor(values)
        if wrapped or values.is_nested or not values.numel() or self._axis is None:
            return None
        values = values.detach().movedim(self._axis, -1).flatten(0, -2)  # [samples, units]
        owner = self._running[-1] if self._running else ""
        key = (kind, self._layer or self._products, owner, values.shape[1])
        peaks = values.amax(0)
        units = self.units.setdefault(key, Units(kind, self._layer, owner, peaks))
        units.peaks = torch.maximum(units.peaks, peaks)
        units.count += values.numel()
        if kind in FLAT_BEYOND:
            units.flat += int((values.abs() > FLAT_BEYOND[kind]).sum())
        return units
