"""An independent copy of a run."""

from __future__ import annotations

import copy
import dataclasses
import weakref
from typing import Any

from labkit.engine.gradients import ForkError, survey
from labkit.journal.replay import ReplayError
from labkit.journal.run import Runner
from labkit.runtime.edits import same
from labkit.runtime.executor import Walk
from labkit.runtime.model_state import copy_model


def fork_runner(parent: Runner, memo: dict[int, Any]) -> Runner:
    """One memo serves the model, the settings and the stages, so their links stay as they were."""
    trainer, timeline = parent.trainer, parent.timeline
    if not trainer.cursor.replayable:
        raise ReplayError(f"This lab cannot be forked. {parent.history.reach}")
    memo[id(trainer.data)] = trainer.data
    model = copy_model(trainer.model, memo)

    def own(state: dict[str, Any]) -> dict[str, Any]:
        """A recorded tensor is never written to, so both runs can share it."""
        return state | {"settings": copy.deepcopy(state["settings"], memo)}

    present = own(trainer.capture())
    with trainer.streams.aside():
        child = type(parent)(
            type(trainer)(model, trainer.data, present["settings"]), timeline.budget
        )
        with child.trainer.active():
            child.trainer.restore(present)
            child.trainer.stamp()
    engine = child.trainer.engine
    engine.parents = [*trainer.engine.parents, weakref.ref(trainer.model)]
    engine.warned = set(trainer.engine.warned)
    engine.objective.balanced = dict(trainer.engine.objective.balanced)

    snapshots = [dataclasses.replace(s, state=own(s.state)) for s in timeline.snapshots]
    edits = [copy.copy(edit) for edit in timeline.edits]
    for edit in edits:
        if edit._kind == "settings" and edit._payload is not None:
            edit._payload = copy.deepcopy(edit._payload[0], memo), edit._payload[1]
    child.timeline.replace(snapshots, edits, timeline.first, timeline.applied)
    child.timeline._held = dict(timeline._held)
    child.timeline.cut()
    child.history._load_state(parent.history._state() | {"abandoned": []})
    child.history._cut(keep_future=False)
    child.replay.recorded_in = parent.replay.recorded_in
    child.sound, child.owes_validation = parent.sound, parent.owes_validation
    return child


def check_independent(child: Runner, parent: Runner) -> None:
    """Try the fork's next step, and see whose parameters it reaches."""
    trainer, parts = child.trainer, parent.trainer.parts
    buffers = parts.copy_buffers()  # a closure may run the parent's model
    parameters = parts.copy_parameters() if trainer.custom else {}  # or a stage write to it
    walk = Walk(trainer, inspected=bool(parameters))
    try:
        walk.run(trainer.names.index("backward"))
        survey(walk.step.loss, trainer.engine.strangers())
        if parameters:
            walk.run()
        if moved := [n for n, value in parameters.items() if not same(value, parts.parameters[n])]:
            raise ForkError(
                f"A stage of this fork writes to {moved[0]!r} in the model of its parent, through "
                "a closure or a global variable. Use step.model or step.parameters in stages."
            )
    except ForkError:
        raise
    except Exception:  # its first step reports that; a failing run is worth forking too
        pass
    finally:
        walk.undo()
        parts.put(buffers | parameters)
