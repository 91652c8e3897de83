import pytest

from labkit.ui.widgets.board import Board


@pytest.fixture(autouse=True)
def _close_boards():
    yield
    for board in list(Board._open):
        board.close()
