"""The forward pass and the weighted losses of a step, as lines of plain torch."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from labkit.analysis.export.code import Script, indented, literal
from labkit.data.batches import PARTS, Batch
from labkit.engine.losses import Loss, Term, is_binary
from labkit.engine.patterns import name_of
from labkit.engine.sequences import SequenceLoss
from labkit.engine.step import Step
from labkit.runtime.class_weights import ClassWeights
from labkit.runtime.objective import Head


def refuse_losses(script: Script, given: object) -> None:
    """Name each loss that is the user's own code."""
    losses = list(given.values()) if isinstance(given, Mapping) else given
    for loss in losses if isinstance(losses, list | tuple) else [losses]:
        if isinstance(loss, Term):
            script.refuse(f"the Term {loss.name!r}")
        elif isinstance(loss, SequenceLoss) and loss.softmax_loss_function is not None:
            script.refuse(f"the softmax_loss_function {name_of(loss.softmax_loss_function)!r}")


def loss_lines(
    script: Script, heads: list[Head], step: Step, batch: Batch, result: object
) -> list[str]:
    """From the variables of a batch to `loss`. `result` is what the model returned for it."""
    stars = "**" if isinstance(batch.x, Mapping) else "*" if type(batch.x) is tuple else ""
    variable = "output" if isinstance(result, Tensor) else "outputs"
    terms = []
    for position, head in enumerate(heads):
        if isinstance(head.loss, Term):
            continue
        if head.loss.kind == "any":
            script.refuse(f"the loss {head.loss.name!r}")
            continue
        arguments = {"output": _pick(variable, result, head.name)}
        arguments["target"] = _pick("y", batch.y, head.name)
        for part, given in zip(PARTS[2:], (step.sample_weights, step.masks)):
            if head.name in given:
                arguments[part] = _pick(part, getattr(batch, part), head.name)
        function = "compute_loss" if len(heads) == 1 else f"loss_{position}"
        if len(heads) > 1 and re.fullmatch(r"[A-Za-z]\w*", head.name, re.ASCII):
            function = f"{head.name}_loss"
        body = _Body(script, head, head.loss, step).lines()
        script.functions.append([f"def {function}({', '.join(arguments)}):", *indented(body)])
        term = f"{function}({', '.join(arguments.values())})"
        if head.loss_weight != 1:
            term = f"{script.factor(head.loss_weight, 'a loss weight')} * {term}"
        terms.append(term)
    sums = [f"loss = {'loss + ' * bool(index)}{term}" for index, term in enumerate(terms)]
    return [f"{variable} = model({stars}x)", *sums]


def _pick(variable: str, value: object, name: str) -> str:
    """The expression for one output's part of a tensor, a tuple, a mapping or a dataclass."""
    if isinstance(value, Tensor):
        return variable
    if isinstance(value, tuple | list):
        return f"{variable}[{int(name.removeprefix('output_')) if len(value) > 1 else 0}]"
    return f"{variable if isinstance(value, Mapping) else f'vars({variable})'}[{literal(name)}]"


def _aligned(variable: str, has: int, needs: int) -> str:
    """Weights and masks line up with the leading axes; torch alone would take the last ones."""
    extra = ", None" * (needs - has) + ", 0" * (has - needs)
    return f"{variable}[...{extra}]" if extra else variable


class _Body:
    """The function for one output's loss, with only the lines that its shapes and weights need."""

    def __init__(self, script: Script, head: Head, loss: Loss, step: Step) -> None:
        self.script, self.head, self.loss = script, head, loss
        self.output, self.given = step.outputs[head.name], head._target(step)
        self.target = head.pair(step).target
        self.weight, self.mask = step.sample_weights.get(head.name), step.masks.get(head.name)
        self.axes = step.losses[head.name].ndim
        self.labels = not self.target.is_floating_point()

    def lines(self) -> list[str]:
        lines = self._match_target()
        if self.weight is None and self.mask is None and self.head.class_weights is None:
            summed = self.head.reduction == "sum"
            if self.loss.reduction != "batchmean":
                return [*lines, f"return {self._call('sum' if summed else 'mean')}"]
            return [*lines, f"return {self._call('sum')} / len(output)"]
        masks = [] if self.mask is None else [self._fitted("mask.bool()", self.mask)]
        masks += [f"(target != {literal(self.loss.ignored)})"] * self.labels
        if masks:
            soft = self.loss.kind == "classes" and not self.labels
            on_target = f"mask.unsqueeze({self.loss.axis})" if soft else "mask"
            lines += [
                f"mask = {' & '.join(masks) if self.mask is not None else masks[0][1:-1]}",
                f"target = torch.where({on_target}, target, 0)  # a masked target may be anything",
            ]
        lines.append(f"losses = {self._call('none')}")
        factors = [] if self.weight is None else [self._fitted("sample_weight", self.weight)]
        if self.head.class_weights is not None:
            table, factor = self._class_weights(self.head.class_weights)
            lines.append(f"class_weight = {table}")
            factors.append(factor)
        product = " * ".join(["torch.ones_like(losses)", *factors, *["mask"] * bool(masks)])
        lines.append(f"weights = {product}")
        if self.head.reduction == "sum":
            return [*lines, "return (weights * losses).sum()"]
        return [
            *lines,
            f"total, divisor = (weights * losses).sum(), {self._divisor(bool(masks))}",
            "return total / divisor if divisor else total",
        ]

    def _fitted(self, variable: str, value: Tensor) -> str:
        return _aligned(variable, value.ndim, self.axes)

    def _match_target(self) -> list[str]:
        target = _aligned("target", self.given.ndim, self.target.ndim)
        if self.given.dtype != self.target.dtype:
            target += ".long()" if self.labels else ".to(output.dtype)"
        return [] if target == "target" else [f"target = {target}"]

    def _call(self, reduction: str) -> str:
        loss = self.loss
        option = [] if reduction == "mean" else [f'reduction="{reduction}"']
        if loss.module is not None:
            options = ", ".join([*self._module_options(loss.module), *option])
            if isinstance(loss.module, nn.KLDivLoss) and reduction == "mean":
                return self._call("none") + ".mean()"  # torch warns against its own mean
            return f"torch.nn.{type(loss.module).__name__}({options})(output, target)"
        after = "" if reduction == "none" else f".{reduction}()"
        written = "" if self.labels else loss.code
        if not written or "F." in written:
            self.script.imports.add("from torch.nn import functional as F")
        if written:
            return written + after
        pair = ["output", "target"]
        if loss.kind == "classes" and self.output.ndim > 2:  # torch has the classes on axis 1
            pair = ["output.movedim(-1, 1)", "target" if self.labels else "target.movedim(-1, 1)"]
        return f"F.{loss.torch_function}({', '.join([*pair, *option])})"

    def _module_options(self, module: nn.Module) -> list[str]:
        options = []
        for name, parameter in inspect.signature(type(module)).parameters.items():
            value = getattr(module, name, parameter.default)
            if isinstance(value, Tensor):
                options.append(f"{name}={_tensor(value)}")
            elif name != "reduction" and value != parameter.default:
                options.append(f"{name}={literal(value)}")
        return options

    def _class_weights(self, weights: ClassWeights) -> tuple[str, str]:
        """The table of weights, and the expression that looks each target's weight up in it."""
        kind, output = self.loss.kind, self.output
        if is_binary(self.loss, output):
            positive = "(target > 0).to(output.dtype)" if kind == "signs" else "target"
            factor = f"torch.lerp(*class_weight, {positive})"
        else:
            axis = self.loss.class_axis
            rows = "target" if axis == -1 or output.ndim == 2 else "target.movedim(1, -1)"
            soft = _aligned(f"({rows} @ class_weight)", output.ndim - 1, self.axes)
            factor = "class_weight[target]" if self.labels else soft
        return _tensor(weights.table(self.loss, output)), factor

    def _divisor(self, masked: bool) -> str:
        counted = {
            "weighted_mean": "weights",
            "nonzero_mean": "(weights != 0)",
            "mean": "mask.expand_as(losses)" if masked else "torch.ones_like(losses)",
        }[self.head.reduction]
        if self.loss.reduction == "batchmean":
            return f"{counted}.sum().to(losses.dtype) * len(losses) / losses.numel()"
        own = getattr(self.loss.module, "weight", None)
        if own is not None and self.loss.kind == "classes" and self.labels:
            return f"({counted} * {_tensor(own)}[target]).sum()"
        return f"{counted}.sum()"


def _tensor(values: Tensor) -> str:
    # numpy prints the shortest digits that give a float32 back: 0.1, and not 0.10000000149.
    array = values.detach().cpu().numpy()
    exact = array.astype(str).astype(float) if values.dtype == torch.float32 else array
    return f"output.new_tensor({literal(exact.tolist())})"
