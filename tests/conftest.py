"""Property tests draw the same examples on every run, and interrupts raise in every test."""

import signal

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.helpers")

settings.register_profile(
    "labkit",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("labkit")


@pytest.fixture(autouse=True)
def _interrupts_raise():
    """A job started in the background inherits an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.fixture(autouse=True, scope="session")
def _snapshots_stay_out_of_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("labkit.journal.disk.default_folder", lambda: tmp_path_factory.getbasetemp())
        yield
