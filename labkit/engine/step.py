"""The record that the stages of one training step read and write."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

FIELDS = {
    "feed": ("inputs", "targets", "sample_weights", "masks", "indices"),
    "forward": ("outputs", "activations"),
    "loss": ("losses",),
    "weight": ("weights", "output_losses", "penalty", "loss"),
    "metrics": ("metrics",),
    "backward": ("gradients", "activation_gradients"),
    "clip": ("clipped",),
    "regularize": ("regularized",),
    "update": ("updates", "updater_state"),
    "decay": ("decayed",),
    "apply": ("changes",),
    "average": ("averages",),
}
FILLED_BY = {field: stage for stage, fields in FIELDS.items() for field in fields}
PER_PARAMETER = ("gradients", "clipped", "regularized", "updates", "decayed")
INSPECTED_ONLY = ("activation_gradients", "changes")


class Step:
    """One step of training. Each stage fills some fields; `filled` lists those that can be read.

    Per-output fields are dicts by output name, and per-parameter fields by parameter name.
    `stage` is the last stage done. `iteration` and `epoch` count from 0.

    >>> lab = lk.Lab(nn.Linear(2, 1), lk.Data(torch.ones(4, 2), torch.ones(4)), loss="mse")
    >>> step = lab.advance("backward")
    >>> step.stage, step.gradients["weight"].shape
    ('backward', torch.Size([1, 2]))
    """

    stage: str | None
    iteration: int
    epoch: int
    training: bool
    lr: float | None
    model: nn.Module
    parameters: dict[str, Tensor]

    inputs: Any
    targets: dict[str, Any]
    sample_weights: dict[str, Tensor]
    masks: dict[str, Tensor]
    indices: Tensor | None
    outputs: dict[str, Any]
    activations: dict[str, Tensor]
    losses: dict[str, Tensor]
    weights: dict[str, Tensor]
    output_losses: dict[str, Tensor]
    penalty: Tensor
    loss: Tensor
    metrics: dict[str, Any]
    gradients: dict[str, Tensor]
    activation_gradients: dict[str, Tensor]
    clipped: dict[str, Tensor]
    regularized: dict[str, Tensor]
    updates: dict[str, Tensor]
    updater_state: dict[str, dict[str, Any]]
    decayed: dict[str, Tensor]
    changes: dict[str, Tensor]
    averages: dict[str, Tensor]

    # What the stages hand to each other, and to the runner.
    _engine: Any
    _next_batch: Callable[[], Any]
    _inspected = False
    _checked = False  # whether the finite checks are due
    _changes: Any = ()  # the edits to make on the way
    _merged: Any = None  # the fields of a batch that was run in pieces
    _together = False  # whether other workers take part in it
    _before: Any = None  # a copy of the parameters, if the runner took one
    _rows = 1
    _recorder: Any = None
    _pairs: dict[str, Any]  # each output beside its target and mask
    _shares: dict[str, Any]  # each output's weights, divisor and loss weight
    _whole_divisors: dict[str, Any] | None = None  # set when this is a piece of a larger batch
    _counts: dict[str, tuple[Any, Any]]  # each metric's numerator and divisor
    _samples: dict[str, list[Any]]  # what stateful metrics are given once the step is whole

    @property
    def filled(self) -> list[str]:
        """The fields that the stages have filled so far."""
        return [field for field in FILLED_BY if field in vars(self)]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in FILLED_BY:
                raise AttributeError(f"A step has no field {name!r}. It has {self.filled}.")
            stage = FILLED_BY[name]
            if not self.training and list(FIELDS).index(stage) > list(FIELDS).index("metrics"):
                mend = "Evaluation ends after 'metrics'"
            elif name in INSPECTED_ONLY and "_engine" in vars(self):
                mend = "This stage cannot read it; a watcher can, and so can lab.step()"
            else:
                mend = f"The last stage done is {self.stage!r}: call lab.advance({stage!r})"
            raise AttributeError(f"step.{name} is filled by the stage {stage!r}. {mend}.")
