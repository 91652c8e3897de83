import pytest

from labkit.ui.panels import average, steps, verdicts


@pytest.fixture(autouse=True)
def _a_clock_that_stands_still(monkeypatch):
    """Otherwise a slow machine would be given fewer samples."""
    for module in (average, steps, verdicts):
        monkeypatch.setattr(module, "process_time", lambda: 0.0)
