"""Mixed precision: autocast for the forward pass, and loss scaling."""

from __future__ import annotations

import torch

from labkit.engine.step import Stage, Step, has
from labkit.runtime.finite import all_finite
from labkit.runtime.layer_activations import LayerActivations
from labkit.runtime.plan import Plan
from labkit.runtime.settings import PRECISIONS

GROWS_AFTER = 2000


class LossScale:
    """The factor that lifts small gradients into the range of float16, as torch's GradScaler."""

    def __init__(self) -> None:
        self.scale, self.good_steps = 2.0**16, 0

    def state_dict(self) -> dict[str, float]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, float]) -> None:
        vars(self).update(state)


def with_precision(plan: Plan, scale: LossScale) -> Plan:
    parts, precision = plan.parts, plan.parts.settings.precision
    if precision is None:
        return plan

    def autocast(inner: Stage) -> Stage:
        def stage(step: Step) -> None:
            with torch.autocast(parts.device.type, PRECISIONS[precision]):
                inner(step)

        return stage

    # A term may call the model too.
    plan = plan.with_stages({name: autocast(plan[name]) for name in ("forward", "loss")})
    return _with_loss_scale(plan, scale) if precision == "fp16" else plan


def _with_loss_scale(plan: Plan, scale: LossScale) -> Plan:
    """A step whose gradient overflows is skipped. Telling that takes a wait for the device."""
    parts = plan.parts

    def backward(step: Step) -> None:
        loss, step.loss = step.loss, step.loss * scale.scale
        try:
            plan["backward"](step)
        finally:
            step.loss = loss
        layers = step.details.activations
        inner = layers.gradients.values() if isinstance(layers, LayerActivations) else ()
        for gradient in (*parts.flat(step, "gradients").parts, *inner):
            gradient.div_(scale.scale)

    def clip(step: Step) -> None:
        if not has(step, "loss") or all_finite(parts.flat(step, "gradients").parts):
            scale.good_steps += 1
            if scale.good_steps == GROWS_AFTER:
                scale.scale, scale.good_steps = scale.scale * 2, 0
        elif scale.scale > 1:  # at 1 the scale is not to blame, and the finite check reports it
            scale.scale, scale.good_steps = scale.scale / 2, 0
            step.gradients = parts.layout.buffer("gradients", ())
        plan["clip"](step)

    return plan.with_stages({"backward": backward, "clip": clip})
