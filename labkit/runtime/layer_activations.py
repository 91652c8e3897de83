"""Each layer's output and its gradient, in a step that someone inspects."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from labkit.engine.activations import Activations


class LayerActivations(Activations):
    """Listens to every layer while the model runs. No hook is ever put on the model itself."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.copies: dict[str, Tensor] = {}
        self.gradients: dict[str, Tensor] = {}
        self._model = model
        self._last: tuple[weakref.ref[Tensor], int, Tensor] | None = None
        self._handles: list[RemovableHandle] = []
        self._listeners: list[RemovableHandle | None] = []

    def __enter__(self) -> None:
        listener = None
        if not self._listeners and not _is_compiled(self._model):
            self._names = {module: name for name, module in self._model.named_modules() if name}
            self._names = self._names or {self._model: "output"}
            listener = nn.modules.module.register_module_forward_hook(self._after_layer)
        self._listeners.append(listener)
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        if (listener := self._listeners.pop()) is not None:
            listener.remove()

    def add(self, name: str, value: object) -> str:
        name = super().add(name, value)
        self._copy(name, value)
        return name

    def close(self) -> None:
        """Stop listening for gradients."""
        while self._handles:
            self._handles.pop().remove()

    def _after_layer(self, module: nn.Module, inputs: object, output: object) -> None:
        if module in self._names:
            name = self._names[module]
            # Calls without a graph, as in a search, may be many: only the last one is kept.
            self._copy(self.numbered(name) if torch.is_grad_enabled() else name, output)

    def _copy(self, name: str, value: object) -> None:
        if isinstance(value, (tuple, list)):
            for i, part in enumerate(value):
                self._copy(f"{name}[{i}]" if i else name, part)
        elif isinstance(value, dict):
            for key, part in value.items():
                self._copy(f"{name}[{key}]", part)
        elif isinstance(value, Tensor) and _is_ordinary(value):
            version = 0 if value.is_inference() else value._version
            if self._last is None or self._last[0]() is not value or self._last[1] != version:
                # The next layer may work in place. A block shares the copy of its last layer.
                self._last = weakref.ref(value), version, value.detach().clone()
            self.copies[name] = self._last[2]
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
