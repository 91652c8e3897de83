"""Which device a name stands for, and what labkit asks of it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

# The values of torch's deterministic debug mode. It is the switch of
# `use_deterministic_algorithms`, which would also import the compiler and overwrite its settings.
_OFF, _WARN = 0, 1
_switched_on = False  # by labkit, not by the user


def choose_device(name: Any) -> torch.device | None:
    """The name "auto" is CUDA, then MPS, then the CPU. None leaves the model where it is."""
    if name is None:
        return None
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        name = next((kind for kind, there in present.items() if there), "cpu")
        return _own_gpu(torch.device(name))
    try:
        device = _own_gpu(torch.device(name))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        choices = ["auto", "cpu", *(kind for kind, there in present.items() if there)]
        raise ValueError(
            f"The device {name!r} is not available here. Choose from: {', '.join(choices)}."
        ) from error
    return device


def _own_gpu(device: torch.device) -> torch.device:
    """Under torchrun, "cuda" is this worker's GPU, unless the script has set another."""
    if device != torch.device("cuda") or "LOCAL_RANK" not in os.environ:
        return device
    index = torch.cuda.current_device() or int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    torch.cuda.set_device(index)  # or else each worker would also take memory on the first GPU
    return torch.device("cuda", index)


@contextmanager
def repeatable_kernels(device: torch.device) -> Iterator[None]:
    """Ask an accelerator for kernels that give the same bits each time, where it has them.

    CUBLAS_WORKSPACE_CONFIG is left alone: torch gives each stream its own workspace, and no longer
    asks for it.
    """
    global _switched_on
    if device.type == "cpu":
        yield
        return
    cudnn = torch.backends.cudnn
    memory: Any = torch.utils.deterministic  # its types leave out its one setting
    before = cudnn.deterministic, cudnn.benchmark, memory.fill_uninitialized_memory, _switched_on
    mode = torch.get_deterministic_debug_mode()
    try:
        cudnn.deterministic, cudnn.benchmark = True, False  # timing may pick another algorithm
        if mode != _OFF:  # the user's own choice, which may be stricter
            yield
            return
        torch.set_deterministic_debug_mode(_WARN)
        memory.fill_uninitialized_memory, _switched_on = False, True  # it writes each tensor twice
        with warnings.catch_warnings():
            # torch would blame a call that the user never made. A replay that drifts says so.
            warnings.filterwarnings("ignore", ".* does not have a deterministic implementation")
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        cudnn.deterministic, cudnn.benchmark = before[:2]
        memory.fill_uninitialized_memory, _switched_on = before[2:]


@contextmanager
def usual_kernels() -> Iterator[None]:
    """Suspend `repeatable_kernels`, for code that has no effect on training."""
    if not _switched_on:
        yield
        return
    mode = torch.get_deterministic_debug_mode()
    try:
        torch.set_deterministic_debug_mode(_OFF)
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
