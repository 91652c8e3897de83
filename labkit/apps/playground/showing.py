"""What the playground and the race share: they work without widgets, and make some when shown."""

from typing import Any
from weakref import WeakSet

from labkit.journal.progress import in_notebook


class Showable:
    def __init__(self) -> None:
        self._boards: WeakSet[Any] = WeakSet()

    def show(self) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        """Remove its widgets from the page. It can still be used from code, or shown again.

        >>> lk.race(steps=5).close()
        """
        for board in list(self._boards):
            board.close()

    def _keep(self, board: Any) -> Any:
        self._boards.add(board)
        return board

    def _tell_boards(self) -> None:
        for board in list(self._boards):
            if not board.closed:
                board.follow()

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if in_notebook():
            display(self.show())
        else:
            print(repr(self))
