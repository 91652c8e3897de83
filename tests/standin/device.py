"""A stand-in accelerator, the device "standin", for machines that have no GPU.

It computes real values with the CPU's kernels. Like a GPU it has its own memory and random
generator, and refuses to mix its tensors with the CPU's. It counts the host's waits, and can refuse
float64 as MPS does. It cannot show speed, races between streams, or the faults of a real kernel.

`install` makes it torch's accelerator for the rest of the process, so tests that use it run in a
process of their own: see `test_standin.py`.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import types
from pathlib import Path

import torch

NAME = "standin"
SOURCE = Path(__file__).with_suffix(".cpp")
aten = torch.ops.aten


class Gauges(ctypes.Structure):
    """The device's counters, and its one switch. Each may be read and assigned."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in "reads blocking_uploads bytes peak_bytes float64_refusals has_float64".split()
    ]


def build():
    """The compiled library. It is built once for each version of the source and of torch."""
    root = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{torch.__version__} {root}".encode()).hexdigest()
    library = SOURCE.parent / "__pycache__" / f"device-{key[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", unfinished]
        command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        command += ["-isystem", root / "include", "-L", root / "lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*command, f"-Wl,-rpath,{root / 'lib'}"], check=True)
        unfinished.replace(library)
    return library


@functools.cache
def install():
    """Register the device with torch, and return its gauges."""
    library = build()
    torch.ops.load_library(library)
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module())
    torch.library.impl("aten::convolution_overrideable", "PrivateUse1", _convolve)
    torch.library.impl("aten::convolution_backward_overrideable", "PrivateUse1", _convolve_back)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        torch.library.impl("aten::_thnn_fused_lstm_cell", key, _lstm_cell)
    return Gauges.in_dll(ctypes.CDLL(library), "gauges")


def _device_module():
    """What `torch.cuda` is to CUDA."""
    module, own = types.ModuleType(NAME), torch.ops.standin

    def set_rng_state(state, device=None):
        own.set_rng_state(state)
        module.rnn_dropout_is_seeded = False  # CUDA's generator keeps such a flag for cuDNN

    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device=contextlib.nullcontext,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: own.get_rng_state(),
        set_rng_state=set_rng_state,
        manual_seed_all=lambda seed: set_rng_state(torch.Generator().manual_seed(seed).get_state()),
        rnn_dropout_is_seeded=False,
    )
    return module


# For these operators torch has no CPU kernel to fall back on.


def _convolve(x, weight, bias, *options):
    bias = None if bias is None else bias.cpu()
    return aten.convolution(x.cpu(), weight.cpu(), bias, *options).to(NAME)


def _convolve_back(gradient, x, weight, *options):
    found = aten.convolution_backward(gradient.cpu(), x.cpu(), weight.cpu(), None, *options)
    return tuple(None if part is None else part.to(NAME) for part in found)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden
    gates = gates if input_bias is None else gates + input_bias + hidden_bias
    write, forget, candidate, read = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell, gates
