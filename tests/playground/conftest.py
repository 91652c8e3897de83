import ipywidgets
import pytest

from labkit.widgets.board import Board


@pytest.fixture
def widgets():
    """The registry of all open widgets, which moved in version 8."""
    registry = getattr(ipywidgets.widgets.widget, "_instances", None)
    return ipywidgets.Widget.widgets if registry is None else registry


@pytest.fixture(autouse=True)
def _close_boards():
    yield
    for board in list(Board._open):
        board.close()
