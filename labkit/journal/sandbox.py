"""A lab to experiment on, which is put back afterwards. No other probe reaches into the runner.

It is the lab itself and no fork, so it also serves labs that cannot be forked.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from labkit.data.batches import Batch, count_rows
from labkit.data.cursors import LoaderCursor, RowCursor, open_cursor
from labkit.data.trees import copy_tree, leaves
from labkit.engine.gradients import differentiate
from labkit.engine.regularizers import L1
from labkit.engine.schedules import value_at
from labkit.engine.step import Step
from labkit.engine.values import widen
from labkit.journal.replay import ReplayError
from labkit.journal.view import Run
from labkit.runtime.averages import standing_in
from labkit.runtime.custom_stages import adapt
from labkit.runtime.executor import Walk
from labkit.runtime.finite import NonFiniteError, Tripped, describe
from labkit.runtime.objective import Head
from labkit.runtime.state import State

MOST_BYTES = 2**27  # of the batches that are held at once


@contextmanager
def sandbox(lab: Run) -> Iterator[Sandbox]:
    """Inside, anything may be done to the parameters, the settings and the random streams."""
    if not isinstance(lab, Run):
        raise TypeError(f"A probe takes a lab, not a {type(lab).__name__}. Make one with lk.Lab.")
    runner, trainer = lab._runner, lab._trainer
    with runner.session(), runner.suspended():
        warned, unchecked = set(trainer.engine.warned), trainer.unchecked
        # A module or a stage may carry plain attributes from step to step, such as a hidden state.
        stages = [stage for name, stage in trainer.settings.stages if name in trainer.custom]
        owners = [*lab.model.modules(), *(s for s in stages if hasattr(s, "__dict__"))]
        attributes = [(vars(owner), dict(vars(owner))) for owner in owners]
        try:
            with runner.replay.excursion():
                yield Sandbox(lab)
        finally:
            trainer.engine.warned, trainer.unchecked = warned, unchecked
            for own, before in attributes:
                for name in set(own) - set(before):
                    del own[name]
                own.update(before)


class Sandbox:
    """`present` is the state that the lab stood in. `restore` goes to that or any other."""

    def __init__(self, lab: Run) -> None:
        self.lab, self.model, self._trainer = lab, lab.model, lab._trainer
        self.present = self._trainer.capture()
        self._settle()

    @property
    def parameters(self) -> dict[str, Tensor]:
        """Those that train in the next step."""
        engine = self._trainer.engine
        return dict(zip(*engine.trained(self._new_step(Batch()))))

    @property
    def rate(self) -> float | None:
        """The learning rate of the next step."""
        return self._new_step(Batch()).lr

    def restore(self, state: State, **changes: Any) -> None:
        """Go to a state, with the lab's present settings and these changes to them."""
        settings = self.present["settings"]
        self._trainer.restore(
            state | {"settings": settings.changed(**changes) if changes else settings}
        )
        self._settle()

    def state_at(self, iteration: int) -> State | None:
        """The state in which that step began, if it can be reached."""
        if iteration == self.present["iteration"]:
            return self.present
        replay = self.lab._runner.replay
        try:
            with replay.excursion():
                applied = replay.timeline.edits_before_stages(iteration)
                replay.seek(iteration, applied, trust_present=False)
                return self._trainer.capture()
        except ReplayError:
            return None
        finally:
            self._trainer.unchecked = False

    def along_run(self, points: int) -> Iterator[int]:
        """Stand at evenly spaced steps in turn, with the settings of then; last, at the present."""
        replay, now = self.lab._runner.replay, self.present["iteration"]
        for iteration in sorted(
            {now * point // (points - 1) for point in range(points - 1)} - {now}
        ):
            replay.seek(iteration, replay.timeline.edits_before_stages(iteration))
            self._settle()
            yield iteration
        self.restore(self.present)
        yield now

    def next_batch(self) -> Batch:
        """Of an iterator that is used up, the last batch that it gave."""
        cursor = self._trainer.cursor
        if isinstance(cursor, LoaderCursor) and not cursor.replayable and cursor._pass:
            items = cursor._pass.ahead
            if items.get(cursor.position, ...) is None and cursor.position - 1 in items:
                return cursor._read(items[cursor.position - 1])
        return cursor.batch()

    def batches(self, count: int, *, size: int | None = None, data: Any = None) -> list[Batch]:
        """Up to `count` batches of the training data, or of other `data`; always the same ones.

        Rows are drawn at random. An iterator gives only its next batch: more would use it up.
        """
        own = self._trainer.cursor
        if data is None and not own.replayable:
            return [self.next_batch()]
        cursor = open_cursor(self.lab.data if data is None else data)
        cursor.device, cursor.dtype = own.device, own.dtype
        if not cursor.replayable:  # evaluation keeps what it has read of an iterator
            cursor = self._trainer.evaluation_cursors.setdefault(id(data), cursor)
        source = cursor.every_batch()
        if isinstance(cursor, RowCursor):
            order = torch.randperm(cursor.size, generator=torch.Generator().manual_seed(0))
            size = size or own.batch_size or cursor.batch_size
            parts = order.split(size)
            source = (cursor._gather(cursor._beside_arrays(p), cursor.rows[p]) for p in parts)
        found, held = [], 0
        for batch in itertools.islice(source, count):
            found.append(batch)
            if (held := held + sum(tensor.nbytes for tensor in leaves(batch))) > MOST_BYTES:
                break
        lone = len(found) > 1 and rows_of(found[-1]) == 1 < rows_of(found[0])
        return found[:-1] if lone else found  # batch norm refuses a lone row

    def sample(self, rows: int) -> list[Batch]:
        """About that many training rows: in one batch, where that gives the same loss."""
        first = self.batches(1)[0]
        if first.indices is not None and self._trainer.settings.micro_batch is None:
            step = self.forward(first)
            if not any(share.summed for share in step.details.shares.values()):
                return self.batches(1, size=rows)
        return self.batches(math.ceil(rows / rows_of(first)))

    def forward(self, batch: Batch, *, stop: str = "weight", training: bool = True) -> Step:
        """A step walked up to a stage, with its graph, and with the next step's dropout."""
        trainer, step = self._trainer, self._new_step(batch, training)
        engine = trainer.engine
        trainer.interrupts.deliver()
        try:
            if not training:
                self.model.eval()
            # A term may differentiate the model, as a gradient penalty does.
            with torch.set_grad_enabled(torch.is_grad_enabled() or bool(engine.objective.terms)):
                for name, stage in self._stages[: trainer.names.index(stop) + 1]:
                    stage(step)
                    step.stage = name
        finally:
            trainer.parts.set_modes(trainer.parts.modes)
            trainer.put_back(self._marks)
        return step

    def loss(self, batches: Sequence[Batch]) -> Tensor:
        """What the lab minimizes, as a mean over the rows, with the penalty in its graph."""
        total, rows = self.penalty(), sum(map(rows_of, batches))
        for batch in batches:
            step = self.forward(batch)
            total = total + data_loss(step) * (rows_of(batch) / rows)
        return total

    def penalty(self) -> Tensor:
        """With a graph, which the engine's own lacks."""
        trainer, parameters = self._trainer, self.parameters
        total = trainer.engine.zero
        for part, names in trainer.engine.regularization.penalties:
            k = value_at(part.coefficient, trainer.iteration, trainer.epoch)
            for size in (widen(p).abs() for name, p in parameters.items() if name in names):
                total = total + k * (
                    size.sum() if isinstance(part, L1) else size.square().sum() / 2
                )
        return total

    def standing_at(self, values: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Have the model compute with other parameters for a while."""
        return standing_in(self._trainer.engine.parameters, values)

    def train(self, batch: Batch, rate: Callable[[float], float] | None = None) -> Step | None:
        """Take a step, at `rate(scheduled rate)`. None if it met a non-finite value."""
        trainer, walk = self._trainer, Walk(self._trainer, checked=True)
        step = walk.step
        vars(step)["_next_batch"] = lambda: copy_tree(batch)
        if rate is not None and step.lr is not None:
            step.lr = rate(step.lr)
        try:
            trainer.interrupts.deliver()
            walk.run()
        except Tripped:
            return None
        finally:
            self._marks = trainer.marks()
        trainer.iteration += 1
        return step

    def first_failure(self, state: State, steps: int) -> NonFiniteError | None:
        """The first non-finite value in the run's own steps from that state on."""
        trainer = self._trainer
        self.restore(state)
        if trainer.cursor.replayable and steps > 1:
            sound = self._walk_on(steps)
            if sound == steps:
                return None
            self.restore(state)
            self._walk_on(sound)
        return self.failure_in(self.next_batch())

    def failure_in(self, batch: Batch) -> NonFiniteError | None:
        """What a step on this batch would raise. The message ends with its first sentence."""
        walk = Walk(self._trainer, inspected=True, checked=True)
        vars(walk.step)["_next_batch"] = lambda: copy_tree(batch)
        try:
            walk.run()
        except Tripped:
            error = describe(walk.shown, "\0")
            error.args = (str(error).partition(" \0")[0],)
            return error
        finally:
            walk.undo()
        return None

    def _walk_on(self, steps: int) -> int:
        trainer = self._trainer
        for done in range(steps):
            if self.train(self.next_batch()) is None:
                return done
            trainer.epoch += trainer.cursor.advance()
        return steps

    def _new_step(self, batch: Batch, training: bool = True) -> Step:
        trainer = self._trainer
        iteration, epoch = trainer.iteration, trainer.epoch
        return trainer.engine.new_step(iteration, epoch, lambda: copy_tree(batch), training)

    def _settle(self) -> None:
        trainer = self._trainer
        trainer.unchecked = False
        self._marks = trainer.marks()
        # Not the trainer's own plan, where micro-batches drop the graph.
        stages = {n: adapt(n, s) if n in trainer.custom else s for n, s in trainer.settings.stages}
        self._stages = list(trainer.extend(stages).items())


def rows_of(batch: Batch) -> int:
    return count_rows(batch.y, batch.x)


def heads_of(step: Step) -> list[Head]:
    return step._engine.objective.heads(step)


def data_loss(step: Step) -> Tensor:
    """The loss without the penalty. Taking that off again could round the rest away."""
    if step.penalty is step._engine.zero:
        return step.loss
    return functools.reduce(torch.add, weighted_losses(step).values())


def weighted_losses(step: Step) -> dict[str, Any]:
    """What each output and term adds to the loss."""
    return {n: value * step.details.shares[n].loss_weight for n, value in step.output_losses.items()}


def loss_of_output(step: Step, head: Head, output: Tensor) -> Tensor:
    """The loss of one output, with its masks and weights, had the model returned this."""
    other = copy.copy(step)
    vars(other).update(outputs={**step.outputs, head.name: output}, _pairs={}, _shares={})
    other.losses = {head.name: head.losses(other)}
    return head.weigh(other)[1]


def gradients_of(step: Step, loss: Tensor | None = None) -> dict[str, Tensor]:
    """For each parameter that trains and that the loss reaches. It uses up the graph."""
    other = copy.copy(step)
    other.loss = step.loss if loss is None else loss
    found = differentiate(other) if other.loss.requires_grad else {}
    return {name: gradient.to_dense() for name, gradient in found.items()}


def last_edit(lab: Run, *kinds: str) -> int:
    """The step of the last edit of the "model" or the "settings" that lies behind the lab."""
    timeline = lab._runner.timeline
    made = timeline.edits[: max(0, timeline.applied - timeline.first)]
    return max((edit.iteration for edit in made if edit._kind in kinds), default=0)


def fork_from(lab: Run, iteration: int) -> Run:
    """A fork at an earlier step, with the settings and the model edits made at that step."""
    fork = lab.fork()
    runner, settings = fork._runner, fork._trainer.settings
    with runner.session(), runner.replay.excursion(stay=True):
        runner.replay.seek(iteration, runner.timeline.edits_before_stages(iteration))
        runner.moved()
    fork._reconfigure(settings, "present settings")
    return fork


def activity(lab: Run) -> str:
    """It is "busy" in the middle of a call, "training" in fit or Play, or "resting"."""
    return "busy" if lab._busy else "training" if lab._fitting or lab.playing else "resting"


def version(lab: Run) -> tuple[Any, ...]:
    """It changes with anything but plain training."""
    return lab._trainer.settings, lab.history.revision, lab._runner.timeline.applied


def resting_weights(lab: Run) -> Any:
    """Checksums of the weights, or None while the lab trains."""
    return lab._trainer.parts.digests() if activity(lab) == "resting" else None
