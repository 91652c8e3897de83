"""The accelerator under test: the stand-in, or the real one that LABKIT_TEST_DEVICE names."""

import os

import pytest

from tests.standin import device as standin


@pytest.fixture(scope="session")
def accelerator():
    if name := os.environ.get("LABKIT_TEST_DEVICE"):
        return name
    standin.install()
    return standin.NAME


@pytest.fixture
def device(accelerator):
    """The stand-in has no float64, and fails a test even by a refusal that someone caught."""
    if accelerator != standin.NAME:
        yield accelerator
        return
    gauges = standin.install()
    gauges.has_float64 = gauges.float64_refusals = 0
    yield accelerator
    assert gauges.float64_refusals == 0


@pytest.fixture
def gauges(device):
    return standin.install()
