"""All the parameters as one vector, and back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    """Join tensors in one float64 vector on the CPU. A complex number takes two places."""
    parts = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
    return torch.cat([part.to_dense().reshape(-1).cpu().double() for part in parts])


def unflatten(vector: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    parts = vector.split([p.numel() * (1 + p.is_complex()) for p in like.values()])
    return {
        name: (torch.complex(part[::2], part[1::2]) if p.is_complex() else part).view(p.shape).to(p)
        for (name, p), part in zip(like.items(), parts)
    }


def flat_gradient(loss: Tensor, parameters: Mapping[str, Tensor], graph: bool = False) -> Tensor:
    """The gradient as one vector, zero where the loss does not reach. The graph is kept."""
    tensors = list(parameters.values())
    if not loss.requires_grad:
        return flatten(map(torch.zeros_like, tensors))
    found = torch.autograd.grad(
        loss, tensors, retain_graph=True, create_graph=graph, materialize_grads=True
    )
    return flatten(found)
