"""Which device a name stands for, and what labkit asks of it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def choose_device(name: Any) -> torch.device | None:
    """The name "auto" is CUDA, then MPS, then the CPU. None leaves the model where it is."""
    if name is None:
        return None
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        if present["cuda"] and "LOCAL_RANK" in os.environ:  # under torchrun, a GPU for each
            return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        return torch.device(next((kind for kind, there in present.items() if there), "cpu"))
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        choices = ["auto", "cpu", *(kind for kind, there in present.items() if there)]
        raise ValueError(
            f"The device {name!r} is not available here. Choose from: {', '.join(choices)}."
        ) from error
    return device


@contextmanager
def repeatable_kernels(device: torch.device) -> Iterator[None]:
    """Ask an accelerator for kernels that give the same bits each time."""
    if device.type == "cpu":
        yield
        return
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    try:
        cudnn.deterministic, cudnn.benchmark = True, False
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
