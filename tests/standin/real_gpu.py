"""`make gpu`: the stand-in's tests on a real accelerator, and then the step benchmark there."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from labkit.runtime.devices import choose_device

TESTS = ["tests/standin/any_accelerator.py", "tests/experiments/test_devices.py"]


def main():
    device = choose_device("auto").type
    if device == "cpu":
        return (
            f"There is no GPU here: torch {torch.__version__} finds neither CUDA nor MPS. Nothing "
            "was run. If this machine has one, install the build of torch for it."
        )
    where = {"cwd": Path(__file__).parents[2], "env": os.environ | {"LABKIT_TEST_DEVICE": device}}
    failed = subprocess.call([sys.executable, "-m", "pytest", *TESTS], **where)
    return subprocess.call([sys.executable, "-m", "tests.benchmarks", "gpu"], **where) or failed


if __name__ == "__main__":
    sys.exit(main())
