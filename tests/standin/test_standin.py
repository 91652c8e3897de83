"""Runs the tests on the stand-in device, in a process that no other test shares.

Their files are not named `test_*`, so pytest collects them only when it is given their names:
`pytest tests/standin/any_accelerator.py -k panel` runs a few.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


def test_labkit_on_the_standin_device():
    if sys.platform != "linux" or shutil.which("g++") is None:
        give_up = pytest.fail if os.environ.get("CI", "") not in ("", "false", "0") else pytest.skip
        give_up("The stand-in device is built on Linux, with g++.")
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
    command += [FOLDER / "any_accelerator.py", FOLDER / "standin_only.py"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    environment.pop("LABKIT_TEST_DEVICE", None)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
