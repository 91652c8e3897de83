"""Calling the user's model, and making one from bare tensors."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


class Model(nn.Module):
    """Bare tensors and a function as a module: `Model(fn, W=W)` calls `fn(x, W=W)`.

    The tensors themselves are trained, so your variables see every update. Tensors of whole
    numbers are kept as buffers, and modules as submodules.

    >>> W = torch.zeros(3, 1)
    >>> model = lk.Model(lambda x, W: x @ W, W=W)
    >>> _ = lk.Lab(model, lk.Data(torch.ones(4, 3), torch.ones(4)), loss="mse").step()
    >>> bool((W > 0).all())
    True
    """

    def __init__(self, fn: Callable[..., Any], /, **tensors: Any) -> None:
        super().__init__()
        self._function, self._names = fn, tuple(tensors)
        for name, tensor in tensors.items():
            if name in vars(self) or hasattr(type(self), name):
                raise ValueError(f"A torch module has its own {name!r}. Give it another name.")
            if isinstance(tensor, (nn.Parameter, nn.Module)):
                setattr(self, name, tensor)
            elif not isinstance(tensor, Tensor):
                raise TypeError(
                    f"{name} is a {type(tensor).__name__}, but lk.Model takes tensors, each under "
                    "a name of its own. Bind other arguments with functools.partial."
                )
            elif tensor.is_floating_point() or tensor.is_complex():
                leaf: Any = tensor if tensor.is_leaf else tensor.detach()  # the same memory
                self._parameters[name] = leaf.requires_grad_()
            else:
                self.register_buffer(name, tensor)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        named.update({name: getattr(self, name) for name in self._names})
        if not inputs and _needs_input(self._function, named):
            inputs = (None,)
        return self._function(*inputs, **named)


def _needs_input(function: Callable[..., Any], named: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(**named)
    except TypeError:
        return True
    return False


def call_model(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, (Tensor, PackedSequence)):
        return model(inputs)
    if isinstance(inputs, tuple):
        return model(*inputs)
    if isinstance(inputs, Mapping):
        return model(**inputs)
    if inputs is not None:
        return model(inputs)
    if type(model).forward is nn.Module.forward:  # a holder of parameters, for a Term to read
        return {}
    return model(None) if _needs_input(model.forward, {}) else model()


def name_outputs(result: Any) -> dict[str, Any]:
    if isinstance(result, Tensor):
        return {"output": result}
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, (tuple, list)):
        return {f"output_{i}": value for i, value in enumerate(result)}
    if dataclasses.is_dataclass(result):
        return dict(vars(result))
    if result is None:
        raise TypeError(
            "The model returned None, but a tensor, a tuple or a mapping is expected. "
            "Does its forward end in a return?"
        )
    return {"output": result}  # such as a distribution, for a loss function to use
