"""Inner values of the model: those it keeps by name, and each layer's in an inspected step."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from labkit.engine.step import Step

T = TypeVar("T")
_active: Recorder | None = None


def keep(name: str, value: T) -> T:
    """Put a value in `step.activations`, and return it. Outside a lab it does nothing.

    A `Term` or a stage can read what was kept, with its gradient, and panels draw it.

    >>> model = lk.Model(lambda x, W: lk.keep("h", x @ W).tanh(), W=torch.ones(2, 1))
    >>> lab = lk.Lab(model, lk.Data(torch.ones(1, 2), torch.ones(1)), loss="mse")
    >>> lab.advance("forward").activations["h"]
    tensor([[2.]])
    """
    if _active is not None:
        _active.keep(name, value)
    return value


class Kept(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"Nothing was kept as {name!r}; kept so far: {list(self)}. A term or a stage sees "
            f"only what the model keeps: write h = lk.keep({name!r}, h) in its forward."
        )


class Recorder:
    """Listens while the model runs. No hook is ever put on the model itself."""

    def __init__(self, step: Step) -> None:
        step.activations = self.kept = Kept()
        self.model, self.inspected = step.model, step._inspected
        self.copies: dict[str, Tensor] = {}
        self.gradients: dict[str, Tensor] = {}
        self._calls: dict[str, int] = {}
        self._handles: list[Any] = []
        self._outer: list[Recorder | None] = []
        self._listener: Any = None

    @staticmethod
    def of(step: Step) -> Recorder:
        if step._recorder is None:
            step._recorder = Recorder(step)
        return step._recorder

    def __enter__(self) -> None:
        global _active
        if self.inspected and not self._outer and not _is_compiled(self.model):
            self._names = {module: name for name, module in self.model.named_modules() if name}
            self._names = self._names or {self.model: "output"}
            self._listener = nn.modules.module.register_module_forward_hook(self._after_layer)
        self._outer.append(_active)
        _active = self

    def __exit__(self, *error: object) -> None:
        global _active
        _active = self._outer.pop()
        if self._listener is not None and not self._outer:
            self._listener.remove()

    def keep(self, name: str, value: Any) -> None:
        name = self._numbered(name)
        self.kept[name] = value
        if self.inspected:
            self._copy(name, value)

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _after_layer(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if module in self._names:
            name = self._names[module]
            # Calls without a graph, as in a search, may be many: only the last one is kept.
            self._copy(self._numbered(name) if torch.is_grad_enabled() else name, output)

    def _numbered(self, name: str) -> str:
        """The second call of a shared layer is `name#2`."""
        count = self._calls[name] = self._calls.get(name, 0) + 1
        return name if count == 1 else f"{name}#{count}"

    def _copy(self, name: str, value: Any) -> None:
        if isinstance(value, (tuple, list)):
            for i, part in enumerate(value):
                self._copy(f"{name}[{i}]" if i else name, part)
        elif isinstance(value, dict):
            for key, part in value.items():
                self._copy(f"{name}[{key}]", part)
        elif isinstance(value, Tensor) and _is_ordinary(value):
            self.copies[name] = value.detach().clone()  # the next layer may work in place
            if value.requires_grad:
                self._listen(name, value)

    def _listen(self, name: str, value: Tensor) -> None:
        def note(gradient: Tensor | None) -> None:
            if gradient is not None and name not in self.gradients:
                self.gradients[name] = gradient.detach().to_dense().reshape(value.shape).clone()

        self._handles.append(value.register_hook(note))
        # Work in place on a view cuts the view out of the graph. Its base then has the gradient.
        base = value._base
        if base is not None and base.requires_grad and base.numel() == value.numel():
            if base.is_contiguous() and value.is_contiguous():
                self._handles.append(base.register_hook(note))


def _is_ordinary(tensor: Tensor) -> bool:
    transformed = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.layout == torch.strided and not (tensor.is_nested or transformed)


def _is_compiled(model: nn.Module) -> bool:
    """A hook would have it compiled again, and so change its rounding."""
    return any(
        hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None)
        for module in model.modules()
    )
