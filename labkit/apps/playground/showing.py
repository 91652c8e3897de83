"""What the playground and the race share: they work without widgets, and make some when shown."""

from typing import Protocol
from weakref import WeakSet

from labkit.ui.progress import in_notebook


class Follower(Protocol):
    """A board that shows a playground or a race, and follows its changes."""

    closed: bool

    def follow(self) -> None: ...

    def close(self) -> None: ...


class Showable:
    def __init__(self) -> None:
        self._boards: WeakSet[Follower] = WeakSet()

    def show(self) -> Follower:
        raise NotImplementedError

    def close(self) -> None:
        """Remove its widgets from the page. It can still be used from code, or shown again.

        >>> lk.race(steps=5).close()
        """
        for board in list(self._boards):
            board.close()

    def _add_board(self, board: Follower) -> Follower:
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
