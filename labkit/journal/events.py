"""What a journal records of the edits to a run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from labkit.data.trees import leaves
from labkit.engine.step import Change
from labkit.runtime.given_gradients import Given
from labkit.runtime.objects import Entries
from labkit.runtime.settings import Settings

Kind = Literal["settings", "model", "step", "gradients", "workers"]
INSIDE_A_STEP = ("step", "gradients", "workers")


class Configured(NamedTuple):
    """The settings from here on, and new values for some of the state on the user's objects."""

    settings: Settings
    objects: Entries


Payload = Configured | tuple[Change, ...] | Given | None


@dataclass(eq=False)
class Event:
    """Something done after `iteration` steps, or inside the step that follows."""

    iteration: int
    label: str  # empty for what the history does not list
    kind: Kind
    # Replay cannot pass an event that has no payload, and must start from a snapshot after it.
    payload: Payload = None
    made_by: tuple[object, ...] = ()  # the handles of callbacks

    def tensors(self) -> list[Tensor]:
        if self.kind == "step":
            return list(leaves([vars(change) for change in self.payload or ()]))
        return list(leaves(self.payload))
