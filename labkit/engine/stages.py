"""The training step: twelve stages, in the order they run. Each reads the step and adds to it.

The decorators make up the table `STAGES`. `parts` holds what the lab was built with.
No stage needs `activation_gradients`, `updater_state` or `changes`, so those are filled in only for
someone who looks at the step, by `runtime/inspection.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from labkit.data.batches import count_rows
from labkit.engine.activations import Activations
from labkit.engine.gradients import differentiate
from labkit.engine.model import call_model, name_outputs
from labkit.engine.parts import Parts
from labkit.engine.step import FILLED_BY, Step
from labkit.engine.values import no_grad

StageFunction = Callable[[Step, Parts], None]


@dataclass(frozen=True)
class StageSpec:
    """A built-in stage, and what the rest of labkit needs to know about it."""

    function: StageFunction
    fills: tuple[str, ...]
    editable: tuple[str, ...]  # what later stages still read, when a step is paused after it
    source: str  # the field that it reads and transforms, which `explain` shows beside the result
    required: str  # the field that a replacement must set


STAGES: dict[str, StageSpec] = {}


def stage(
    fills: str, editable: str, source: str = "", required: str = ""
) -> Callable[[StageFunction], StageFunction]:
    """Enter a function in the table, as the next stage. Field names are separated by spaces."""

    def enter(function: StageFunction) -> StageFunction:
        spec = StageSpec(function, tuple(fills.split()), tuple(editable.split()), source, required)
        STAGES[function.__name__] = spec
        FILLED_BY.update(dict.fromkeys(spec.fills, function.__name__))
        return function

    return enter


@stage(
    fills="inputs targets sample_weights masks indices",
    editable="inputs targets sample_weights masks lr",
    required="inputs",
)
def feed(step: Step, parts: Parts) -> None:
    """Take the next batch to the device."""
    batch = step.details.batch or parts.next_batch()
    step.inputs = batch.x
    step.targets = parts.by_output(batch.y)
    step.sample_weights = parts.by_output(batch.sample_weight, like=step.targets)
    step.masks = parts.by_output(batch.mask, like=step.targets)
    step.indices = batch.indices
    step.details.rows = count_rows(batch.y, batch.x)


@stage(
    fills="outputs activations",
    editable="outputs targets sample_weights masks lr",
    required="outputs",
)
def forward(step: Step, parts: Parts) -> None:
    """Run the model."""
    with recording(step):
        step.outputs = name_outputs(call_model(step.model, step.inputs))
    parts.match_targets(step)


@stage(fills="losses", editable="losses sample_weights masks lr", required="losses")
def loss(step: Step, parts: Parts) -> None:
    """Compute one unreduced loss per output or term."""
    step.losses = {head.name: head.losses(step) for head in parts.heads(step)}


@stage(
    fills="weights output_losses penalty loss",
    editable="weights output_losses loss lr",
    required="loss",
)
def weight(step: Step, parts: Parts) -> None:
    """Apply masks and weights, reduce each loss to a number, and add those up."""
    step.weights, step.output_losses = {}, {}
    for head in parts.heads(step):
        step.weights[head.name], step.output_losses[head.name] = head.weigh(step)
    step.penalty = parts.penalty(step)
    step.loss = total_loss(step, parts)


@stage(fills="metrics", editable="loss metrics lr")
def metrics(step: Step, parts: Parts) -> None:
    """Measure the outputs that the losses saw."""
    step.metrics = parts.measure(step)


@stage(fills="gradients activation_gradients", editable="gradients lr", required="gradients")
def backward(step: Step, parts: Parts) -> None:
    """Differentiate the loss. A parameter that it did not use gets no gradient."""
    gradients = differentiate(step.loss, parts.trained(step), parts.differentiable)
    step.gradients = parts.gather("gradients", gradients)


@stage(fills="clipped", editable="clipped lr", source="gradients")
def clip(step: Step, parts: Parts) -> None:
    """Clip or normalize the gradient."""
    step.clipped = parts.clip(step.gradients)


@stage(fills="regularized", editable="regularized lr", source="clipped")
def regularize(step: Step, parts: Parts) -> None:
    """Add the gradients of the L1 and L2 penalties."""
    step.regularized = parts.regularize(step, step.clipped)


@stage(
    fills="updates updater_state",
    editable="updates updater_state",
    source="regularized",
    required="updates",
)
def update(step: Step, parts: Parts) -> None:
    """Turn the gradient into an update, with each block's updater."""
    step.updates = parts.update(step, step.regularized)


@stage(fills="decayed", editable="decayed", source="updates")
def decay(step: Step, parts: Parts) -> None:
    """Add weight decay to the update, where the updater cannot rescale it."""
    step.decayed = parts.decay(step, step.updates)


@stage(fills="changes", editable="changes")
def apply(step: Step, parts: Parts) -> None:
    """Subtract the update from the parameters."""
    parameters, updates = parts.side_by_side(step.decayed)
    if parameters:
        with no_grad():
            torch._foreach_sub_(parameters, updates)  # parameter -= update, for each


@stage(fills="averages", editable="")
def average(step: Step, parts: Parts) -> None:
    """Move the averaged parameters toward the new ones."""
    step.averages = parts.average()


def total_loss(step: Step, parts: Parts) -> torch.Tensor:
    """The sum over outputs of loss weight x output loss, plus the penalty."""
    total = None
    for name, value in step.output_losses.items():
        loss_weight = step.details.shares[name].loss_weight
        value = value if loss_weight == 1 else value * loss_weight
        total = value if total is None else total + value
    assert total is not None
    return total if step.penalty is parts.zero else total + step.penalty


def recording(step: Step) -> Activations:
    """The context in which what the model passes to `lk.keep` goes into `step.activations`."""
    if step.details.activations is None:
        step.details.activations = Activations()
    step.activations = step.details.activations.values
    return step.details.activations
