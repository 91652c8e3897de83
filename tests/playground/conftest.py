import pytest

from labkit.ui.widgets.board import Board
from tests.helpers import open_widgets


@pytest.fixture
def widgets():
    return open_widgets()


@pytest.fixture(autouse=True)
def _close_boards():
    yield
    for board in list(Board._open):
        board.close()
