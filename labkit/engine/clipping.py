"""Limits on the size of the gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from labkit.engine.flat import Flat
from labkit.engine.formula import Part
from labkit.engine.patterns import unknown
from labkit.engine.schedules import check_number
from labkit.engine.values import readable

SCOPES = ("model", "layer", "parameter")


@dataclass(frozen=True, repr=False)
class Clip(Part):
    """Scale the gradient down to a `norm`, or clamp each element to a `value`.

    The norm is taken `per` "model", "layer" or "parameter".

    >>> lk.Clip(norm=1.0, per="layer").formula
    'g = g min(1, 1 / norm of g over the layer)'
    """

    norm: float | None = None
    value: float | None = None
    per: str = "model"

    def __post_init__(self) -> None:
        if (self.norm is None) == (self.value is None):
            raise ValueError("Clip takes one of norm and value, as in lk.Clip(norm=1.0).")
        limit = self.value if self.norm is None else self.norm
        check_number(limit, "The limit of Clip", scheduled=False)
        if limit == 0:
            raise ValueError("A limit of 0 would leave no gradient. For no clipping use clip=None.")
        if self.per not in SCOPES:
            raise unknown("scope", self.per, SCOPES)

    @property
    def formula(self) -> str:
        if self.norm is None:
            return f"g = clamp(g, -{self.value:.15g}, {self.value:.15g})"
        return f"g = g min(1, {self.norm:.15g} / norm of g over the {self.per})"

    def __call__(self, gradients: Flat) -> Flat:
        if self.value is not None:
            for buffer in gradients.buffers:
                buffer.clamp_(-self.value, self.value)
        else:
            for group in _groups(gradients, self.per):
                _rescale(group, self.norm or 0, only_down=True)
        return gradients

    def _arguments(self) -> dict[str, Any]:
        return {"value": self.value} if self.norm is None else {"norm": self.norm, "per": self.per}


@dataclass(frozen=True, repr=False)
class Normalize(Part):
    """Divide the gradient by its norm, `per` "model", "layer" or "parameter". Zero stays zero.

    >>> lk.Normalize(per="parameter").formula
    'g = g / norm of g over the parameter'
    """

    per: str = "model"

    def __post_init__(self) -> None:
        if self.per not in SCOPES:
            raise unknown("scope", self.per, SCOPES)

    @property
    def formula(self) -> str:
        return f"g = g / norm of g over the {self.per}"

    def __call__(self, gradients: Flat) -> Flat:
        for group in _groups(gradients, self.per):
            _rescale(group, 1.0, only_down=False)
        return gradients


def _groups(gradients: Flat, per: str) -> list[list[Tensor]]:
    if per == "model":
        return [gradients.parts] if gradients else []
    groups: dict[str, list[Tensor]] = {}
    for name, gradient in gradients.items():
        groups.setdefault(name.rpartition(".")[0] if per == "layer" else name, []).append(gradient)
    return list(groups.values())


def _norm(tensors: list[Tensor], order: float = 2) -> Tensor:
    norms = [torch.linalg.vector_norm(tensor, order) for tensor in tensors]
    if len(norms) == 1:
        return norms[0]
    return torch.linalg.vector_norm(torch.stack([n.to(norms[0].device) for n in norms]), order)


def _rescale(tensors: list[Tensor], length: float, only_down: bool) -> None:
    """Give the tensors this norm together; with `only_down`, if theirs is larger."""
    if readable(tensors[0]) and 1e-15 < (norm := _norm(tensors).item()) < math.inf:
        if norm > length or not only_down:
            torch._foreach_mul_(tensors, length / norm)
        return
    # The squares of very large or small numbers leave float32, so measure in units of the largest.
    unit = _norm(tensors, math.inf).clamp(min=torch.finfo(torch.float32).tiny)
    shrunk = [tensor / unit.to(tensor.device) for tensor in tensors]
    size = _norm(shrunk)
    acts = size * unit > length if only_down else size > 0
    for tensor, small in zip(tensors, shrunk):
        scaled = small * (length / size).to(tensor.device)
        tensor.copy_(torch.where(acts.to(tensor.device), scaled, tensor))
