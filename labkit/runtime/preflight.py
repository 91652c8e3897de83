"""Looking for mistakes in the data and the model before any parameter moves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from labkit.data.batches import Batch
from labkit.data.cursors import Cursor
from labkit.data.data import Data
from labkit.data.trees import leaves
from labkit.engine.losses import Loss
from labkit.engine.model import call_model
from labkit.engine.step import Step

TWICE = {  # the last operation of a model, the losses that do it again, and the layer's class
    "SoftmaxBackward0": ("softmax", "classes", nn.Softmax),
    "SigmoidBackward0": ("sigmoid", "binary", nn.Sigmoid),
}


def all_targets(data: Data | None, cursor: Cursor) -> Iterable[Batch]:
    if data is not None and data.x is not None:
        return [Batch(None, data.y, None, data.mask)]
    if not cursor.replayable:
        raise ValueError(
            "class_weight='balanced' counts the classes first, and that would use up this "
            "iterator. Give the weights as a dict."
        )
    return cursor.every_batch()


def check_outputs(step: Step, data: Data | None, trust_targets: bool) -> None:
    """With the shape of the outputs known, check every label in the arrays at once."""
    objective = step._engine.objective
    for head in objective.heads(step):
        loss, output = head.loss, step.outputs.get(head.name)
        if not isinstance(loss, Loss):
            continue
        if loss.kind == "any" and isinstance(loss.function, nn.Module):
            _warn_of_untrained(step, loss.function)
        if loss.kind in ("classes", "binary", "signs") and isinstance(output, Tensor):
            _warn_of_double(step, loss, head.name, output)
            for part in (data, data.validation) if data and trust_targets else ():
                if part is not None and part.x is not None:
                    list(objective.survey(head.name, loss, output, all_targets(part, Cursor())))


def validation_looks_different(data: Data | None) -> bool:
    if data is None or data.x is None or data.validation is None or data.validation.x is None:
        return False

    def form(part: Data) -> list[Any]:
        keys = [sorted(tree) for tree in (part.x, part.y) if isinstance(tree, Mapping)]
        return [keys, [(t.shape[1:], t.is_floating_point()) for t in leaves((part.x, part.y))]]

    return form(data) != form(data.validation)


def training_norms(model: nn.Module) -> dict[str, nn.Module]:
    norm = nn.modules.batchnorm._BatchNorm
    return {name: m for name, m in model.named_modules() if isinstance(m, norm) and m.training}


def ends_in_one_row(data: Data | None) -> bool:
    """Whether the data is a DataLoader whose last batch is known to have a single row."""
    loader = None if data is None else data._loader
    if not isinstance(loader, DataLoader) or loader.drop_last or not loader.batch_size:
        return False
    return isinstance(loader.sampler, Sized) and len(loader.sampler) % loader.batch_size == 1


def needs_two_rows(model: nn.Module, batch: Batch) -> bool:
    """Whether a batch norm refuses a batch of one row. The caller undoes what this pass did."""
    try:
        with torch.no_grad():
            call_model(model, batch.x)
    except ValueError as error:
        return "more than 1 value per channel" in str(error)
    except Exception:  # the first step reports it, with its stage
        pass
    return False


def with_class_numbers(class_weight: Any, data: Data | None) -> Any:
    """Class weights given by the names in `data.classes`, by number."""
    classes = getattr(data, "classes", None)
    if not isinstance(class_weight, Mapping) or not isinstance(classes, (list, tuple)):
        return class_weight
    numbers = {c: i for i, c in enumerate(classes) if isinstance(c, str) and not c.isdigit()}
    return {numbers.get(key, key): weight for key, weight in class_weight.items()}


def _warn_of_double(step: Step, loss: Loss, name: str, output: Tensor) -> None:
    node: Any = output.grad_fn
    while node is not None and type(node).__name__.startswith(("View", "Squeeze", "Reshape")):
        node = node.next_functions[0][0]
    operation, kind, layer_type = TWICE.get(type(node).__name__, ("", "", nn.Module))
    if loss.kind == kind and loss.scores == "logits":
        layers = [n for n, module in step.model.named_modules() if isinstance(module, layer_type)]
        place = f"the layer {layers[-1]!r} ({layer_type.__name__})" if layers else f"a {operation}"
        step._engine.warn_once(
            f"double {name}",
            f"Output {name!r} ends in {place}, but the loss {loss.name!r} takes logits and applies "
            f"{operation} itself, so it cannot fall far. Take the {operation} out of the model.",
        )


def _warn_of_untrained(step: Step, loss: nn.Module) -> None:
    own = {id(parameter) for parameter in step.parameters.values()}
    if names := [n for n, p in loss.named_parameters() if p.requires_grad and id(p) not in own]:
        step._engine.warn_once(
            "loss parameters",
            f"The loss {type(loss).__name__} has the parameter {names[0]!r}, but a lab trains only "
            "its model. Make the loss an attribute of the model, or freeze it.",
        )
