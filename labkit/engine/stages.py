"""The training step: twelve stages, in the order they run. Each reads the step and adds to it."""

from __future__ import annotations

from collections.abc import Callable

import torch

from labkit.data.batches import count_rows
from labkit.engine.activations import Recorder
from labkit.engine.gradients import differentiate
from labkit.engine.model import call_model, name_outputs
from labkit.engine.step import Step
from labkit.engine.values import no_grad

Stage = Callable[[Step], None]


def feed(step: Step) -> None:
    """Take the next batch to the device."""
    batch, by_output = step._next_batch(), step._engine.objective.by_output
    step.inputs = batch.x
    step.targets = by_output(batch.y)
    step.sample_weights = by_output(batch.sample_weight, like=step.targets)
    step.masks = by_output(batch.mask, like=step.targets)
    step.indices = batch.indices
    step._rows = count_rows(batch.y, batch.x)


def forward(step: Step) -> None:
    """Run the model."""
    with Recorder.of(step):
        step.outputs = name_outputs(call_model(step.model, step.inputs))
    step._engine.objective.rename(step)


def loss(step: Step) -> None:
    """Compute one unreduced loss per output or term."""
    step.losses = {head.name: head.losses(step) for head in step._engine.objective.heads(step)}


def weight(step: Step) -> None:
    """Apply masks and weights, reduce each loss to a number, and add those up."""
    engine = step._engine
    step.weights, step.output_losses = {}, {}
    for head in engine.objective.heads(step):
        step.weights[head.name], step.output_losses[head.name] = head.weigh(step)
    step.penalty = engine.regularization.penalty(step, engine.trained(step)[0])
    step.loss = engine.objective.total(step)


def metrics(step: Step) -> None:
    """Measure the outputs that the losses saw."""
    step.metrics = step._engine.metrics.measure(step)


def backward(step: Step) -> None:
    """Differentiate the loss. A parameter that it did not use gets no gradient."""
    step.gradients = step._engine.layout.gather("gradients", differentiate(step))


def clip(step: Step) -> None:
    """Clip or normalize the gradient."""
    gradients, rule = step._engine.flat(step, "gradients"), step._engine.settings.clip
    step.clipped = gradients if rule is None else rule(gradients.copy_to("clipped"))


def regularize(step: Step) -> None:
    """Add the gradients of the L1 and L2 penalties."""
    clipped = step._engine.flat(step, "clipped")
    step.regularized = step._engine.regularization.regularize(clipped, step)


def update(step: Step) -> None:
    """Turn the gradient into an update, with each block's updater."""
    engine = step._engine
    gradients = engine.flat(step, "regularized")
    step.updates = updates = engine.layout.buffer("updates", gradients.names)
    for block in engine.layout.blocks:
        block.update(gradients, updates, engine.options(block.updater, step))


def decay(step: Step) -> None:
    """Add weight decay to the update, where the updater cannot rescale it."""
    updates = step._engine.flat(step, "updates")
    step.decayed = step._engine.regularization.decay(updates, step, step._engine.options)


def apply(step: Step) -> None:
    """Subtract the update from the parameters."""
    decayed = step._engine.flat(step, "decayed")
    if decayed:
        with no_grad():
            torch._foreach_sub_(decayed.parameters, decayed.views)


def average(step: Step) -> None:
    """Move the averaged parameters toward the new ones."""
    step.averages = step._engine.averages.update()


STAGES: dict[str, Stage] = {
    stage.__name__: stage
    for stage in (
        *(feed, forward, loss, weight, metrics),
        *(backward, clip, regularize, update, decay, apply, average),
    )
}
