"""What an output stands for where its loss does not say: operations tell, and values never do."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from labkit.data.trees import leaves
from labkit.engine.losses import NAMED, Loss, is_binary
from labkit.engine.step import Pair
from labkit.engine.values import of_all_runs

# Nodes of the autograd graph, less their "Backward0".
_MAKES = {"Sigmoid": "probabilities", "Softmax": "probabilities", "LogSoftmax": "log-probabilities"}
_KEEPS = set(
    "View UnsafeView ReshapeAlias Squeeze Unsqueeze Permute Transpose T Select Slice Index Alias "
    "Clone ToCopy Clamp ClampMin ClampMax Mean Expand".split()
)
# Torch functions, less the underscores around their names.
_ON_LOGITS = (
    "binary_cross_entropy_with_logits sigmoid special_expit log_sigmoid softplus soft_margin_loss "
    "multilabel_soft_margin_loss"
).split()
_TAKES = {
    **dict.fromkeys((*_ON_LOGITS, "cross_entropy", "log_softmax", "softmax"), "logits"),
    **dict.fromkeys(("binary_cross_entropy", "log", "log1p", "log2", "logit"), "probabilities"),
    "nll_loss": "log-probabilities",
}
_PASSES = set(
    "view view_as reshape reshape_as flatten squeeze unsqueeze permute transpose movedim getitem "
    "contiguous clone to type type_as float double clamp clip clamp_min neg mul rmul where".split()
)
_SHIFTS = ("add", "radd", "sub", "rsub")


class Evidence(NamedTuple):
    scores: str | None = None  # as in `Loss`; None if nothing tells
    elementwise: bool = False  # the loss takes each element for a yes or a no
    axis: int | None = None  # of the classes


def examine(loss: Loss, made: Tensor, pair: Pair) -> Evidence:
    """Read the last operation that `made` the output, and the first that the loss applies to it."""
    maker = _last_operation(made)
    if loss.kind != "any" or loss.function is NAMED["mse"].function:  # see `plain_loss`
        return Evidence(_MAKES.get(maker))
    with warnings.catch_warnings(), torch.enable_grad(), loss.trial(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        with _FirstUse(pair.output) as use:
            loss.function(pair.output, pair.target)
    elementwise = use.name in (*_ON_LOGITS, "binary_cross_entropy")
    elementwise |= maker == "Sigmoid" and _TAKES.get(use.name) == "probabilities"
    axis = (1 if use.direct else -1) if use.name in ("cross_entropy", "nll_loss") else None
    return Evidence(_MAKES.get(maker) or _TAKES.get(use.name), elementwise, axis)


def as_evident(
    loss: Loss, name: str, pair: Pair, evidence: Evidence, ask: Callable[[str], None]
) -> Loss:
    """A loss that says too little about its output, completed for a metric that reads classes."""
    output, target, _ = pair
    loss = dataclasses.replace(loss, scores=evidence.scores or loss.scores, axis=-1)
    if evidence.elementwise and target.shape == output.shape:
        return dataclasses.replace(loss, kind="elements")
    if is_binary(loss, output):
        if loss.kind == "any" and evidence.scores is None:
            ask(
                f"Nothing tells whether output {name!r} holds logits or probabilities: it does not "
                f"end in a sigmoid, and the loss {loss.name!r} is your own. Its metrics take it "
                "for logits, with yes above 0. To choose, give the metric as a function, such as "
                "lambda output, target: (output > 0.5) == target."
            )
    elif output.ndim > 2 and target.shape == output.shape[:1] + output.shape[2:]:
        if target.shape != output.shape[:-1] or evidence.axis == 1:
            return dataclasses.replace(loss, axis=1)
        if evidence.axis is None:
            ask(
                f"The labels of {name!r} fit classes on axis 1 and on the last axis alike. Its "
                "metrics take the last. To choose, give the metric as a function, such as "
                "lambda output, target: output.argmax(1) == target."
            )
    return loss


def _last_operation(output: Tensor) -> str:
    node = of_all_runs(output).grad_fn
    while node is not None:
        if (name := type(node).__name__.partition("Backward")[0]) not in _KEEPS:
            return name
        node = node.next_functions[0][0]
    return ""


class _FirstUse(TorchFunctionMode):
    """Finds the first function in `_TAKES` that gets the output, reshaped or rescaled at most."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.name, self.direct, self._followed = "", False, [output]

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        name, tensors = getattr(func, "__name__", "").strip("_"), list(leaves((args, kwargs)))
        if not self.name and any(t is seen for t in tensors for seen in self._followed):
            if name in _TAKES:
                self.name, self.direct = name, tensors[0] is self._followed[0]
            elif name in _PASSES or (name in _SHIFTS and len(tensors) == 1):
                self._followed.append(result)
        return result
