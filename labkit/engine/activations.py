"""Inner values that a model hands to the step by name."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")
_recording: list[Activations] = []


def keep(name: str, value: T) -> T:
    """Put a value in `step.activations`, and return it. Outside a lab it does nothing.

    A `Term` or a stage can read what was kept, with its gradient, and panels draw it.

    >>> model = lk.Model(lambda x, W: lk.keep("h", x @ W).tanh(), W=torch.ones(2, 1))
    >>> lab = lk.Lab(model, lk.Data(torch.ones(1, 2), torch.ones(1)), loss="mse")
    >>> lab.advance("forward").activations["h"]
    tensor([[2.]])
    """
    if _recording:
        _recording[-1].add(name, value)
    return value


class KeptValues(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"Nothing was kept as {name!r}; kept so far: {list(self)}. A term or a stage sees "
            f"only what the model keeps: write h = lk.keep({name!r}, h) in its forward."
        )


class Activations:
    """Collects what is passed to `keep` inside its `with` block."""

    def __init__(self) -> None:
        self.values = KeptValues()
        self._calls: dict[str, int] = {}

    def __enter__(self) -> None:
        _recording.append(self)

    def __exit__(self, *error: object) -> None:
        _recording.pop()

    def add(self, name: str, value: object) -> str:
        name = self.numbered(name)
        self.values[name] = value
        return name

    def numbered(self, name: str) -> str:
        """The second use of a name, as by a shared layer, is `name#2`."""
        count = self._calls[name] = self._calls.get(name, 0) + 1
        return name if count == 1 else f"{name}#{count}"
