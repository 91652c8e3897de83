"""Mixed precision, made by wrapping stages: autocast for the forward pass, and loss scaling."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from labkit.engine.patterns import unknown
from labkit.engine.stages import Stage
from labkit.engine.step import Step
from labkit.runtime.finite import all_finite
from labkit.runtime.model_state import Keeper
from labkit.runtime.parts import Engine
from labkit.runtime.settings import Settings
from labkit.runtime.state import Trainer

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class LossScale:
    """Lifts small gradients into the range of float16, with the constants of torch's GradScaler.

    A step whose gradient overflows is skipped, and the scale is halved. Telling that takes one
    wait for the device in every step.
    """

    GROWS_AFTER = 2000

    def __init__(self) -> None:
        self.scale, self.good_steps = 2.0**16, 0

    def scaled(self, backward: Stage) -> Stage:
        def stage(step: Step) -> None:
            loss, step.loss = step.loss, step.loss * self.scale
            try:
                backward(step)
            finally:
                step.loss = loss
            inner = step._recorder.gradients.values() if step._recorder is not None else ()
            for gradient in (*step._engine.flat(step, "gradients").parts, *inner):
                gradient.div_(self.scale)

        return stage

    def skipping(self, clip: Stage) -> Stage:
        def stage(step: Step) -> None:
            if "loss" not in vars(step) or all_finite(step._engine.flat(step, "gradients").parts):
                self.good_steps += 1
                if self.good_steps == self.GROWS_AFTER:
                    self.scale, self.good_steps = self.scale * 2, 0
            elif self.scale > 1:  # at 1 the scale is not to blame, and the finite check reports it
                self.scale, self.good_steps = self.scale / 2, 0
                step.gradients = step._engine.layout.buffer("gradients", ())
            clip(step)

        return stage

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class PrecisionTrainer(Trainer):
    def __init__(self, *arguments: Any) -> None:
        self.loss_scale = LossScale()
        super().__init__(*arguments)

    def check(self, settings: Settings, engine: Engine) -> None:
        if settings.precision not in (None, *DTYPES):
            raise unknown("precision", settings.precision, DTYPES)

    def extend(self, stages: dict[str, Stage]) -> dict[str, Stage]:
        precision = self.settings.precision
        if precision is not None:
            for name in ("forward", "loss"):  # a term may call the model too
                stages[name] = _autocast(stages[name], DTYPES[precision])
        if precision == "fp16":
            stages["backward"] = self.loss_scale.scaled(stages["backward"])
            stages["clip"] = self.loss_scale.skipping(stages["clip"])
        return stages

    def stage_keepers(self, stages: Mapping[str, Any]) -> dict[str, Keeper]:
        scale = {"loss scale": self.loss_scale} if self.settings.precision == "fp16" else {}
        return super().stage_keepers({**stages, **scale})


def _autocast(inner: Stage, dtype: torch.dtype) -> Stage:
    def stage(step: Step) -> None:
        with torch.autocast(step._engine.device.type, dtype):
            inner(step)

    return stage
