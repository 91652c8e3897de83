"""Getting back to a whole step after a failure, and explaining a non-finite value."""

from __future__ import annotations

from labkit.journal.replay import Replay, ReplayError
from labkit.runtime.executor import Walk
from labkit.runtime.finite import NonFiniteError, Tripped, describe

STANDS = "The lab stands before that step."


def go_back(replay: Replay, walk: Walk) -> str | None:
    """Undo a failed step. If that cannot be done, say why."""
    if walk.undo():
        return None
    trainer, timeline = replay.trainer, replay.timeline
    try:
        with replay.excursion(stay=True):
            replay.seek(trainer.iteration, timeline.applied, trust_present=False)
    except ReplayError as error:
        timeline.record("a failed step that could not be undone", "model")
        return f"The update had begun, and the lab cannot go back to before it: {error}"
    return None


def explain_now(replay: Replay, walk: Walk) -> NonFiniteError:
    """Undo a step whose own check failed. Walked again inspected, it shows its layers too."""
    shown = walk.post_mortem()
    if trouble := go_back(replay, walk):
        return describe(shown, trouble)
    if walk.inspection is None and "inputs" in vars(walk.step):
        again = Walk(replay.trainer, inspected=True, checked=True, changes=walk.step._changes)
        try:
            again.run()
        except Tripped:
            shown = again.shown
        finally:
            again.undo()
    return describe(shown, STANDS)


def explain_earlier(replay: Replay, sound: int, fallback: NonFiniteError) -> NonFiniteError:
    """Steps since `sound` went unchecked: replay them with checks, and stop before the bad one."""
    trainer, timeline = replay.trainer, replay.timeline
    present, applied = trainer.iteration, timeline.applied
    try:
        with replay.excursion(stay=True):
            replay.seek(sound, timeline.edits_before(sound), trust_present=False)
            try:
                while trainer.iteration < present:
                    replay.seek(trainer.iteration, timeline.edits_before_stages(trainer.iteration))
                    replay.step(checked=True)
            except Tripped as tripped:
                error = explain_now(replay, tripped.args[0])
                replay.history._cut(keep_future=False)
                timeline.cut()
                return error
            replay.seek(present, applied)
    except ReplayError as error:
        message = str(fallback).replace(
            STANDS,
            f"It may have begun in any step from {sound} on, and the lab cannot go back there: "
            f"{error} With check_every=1 every step is checked.",
        )
        fallback.args = (message,)
    return fallback
