"""The methods that move a lab forward: fitting, stepping and playing."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from labkit.data.data import Data, whole_number
from labkit.data.trees import copy_tree
from labkit.engine.patterns import unknown
from labkit.journal import player
from labkit.journal.history import History
from labkit.journal.progress import in_notebook, progress_bar
from labkit.journal.run import Runner
from labkit.runtime.given_gradients import by_name, stand_ins, walk_given
from labkit.runtime.hooks import Handle, add_hook
from labkit.runtime.inspection import InspectedStep
from labkit.runtime.parts import Engine

FRAME_SECONDS = 0.1


class Stepping:
    """The part of a lab that moves forward. The examples use `lab`, a small lab on 64 rows."""

    def _start(self, runner: Runner) -> None:
        self._runner, self._trainer = runner, runner.trainer
        self._observers: list[Callable[[], None]] = []  # displays, told after each change
        self._task: Any = None
        self._error: Exception | None = None
        self._playing = self._fitting = self._calling_back = False
        self._next_frame = 0.0

    @property
    def model(self) -> nn.Module:
        """The model itself.

        >>> lab.model
        Linear(in_features=2, out_features=1, bias=True)
        """
        return self._trainer.model

    @property
    def data(self) -> Data | None:
        """What the lab trains on. A bare loader is wrapped in a `Data`.

        >>> len(lab.data), len(lab.data.validation)
        (64, 16)
        """
        return self._trainer.data

    @property
    def iteration(self) -> int:
        """The whole steps done.

        >>> lab.step().iteration, lab.iteration
        (0, 1)
        """
        return self._trainer.iteration

    @property
    def epoch(self) -> int:
        """The whole epochs done.

        >>> lab.fit(steps=7, progress=False)
        >>> lab.epoch
        1
        """
        return self._trainer.epoch

    @property
    def history(self) -> History:
        """The figures so far: `history.steps` and `history.epochs` are DataFrames.

        >>> lab.fit(epochs=2, progress=False)
        >>> len(lab.history.steps), list(lab.history.epochs)
        (8, ['loss', 'lr', 'val_loss'])
        """
        return self._runner.history

    @property
    def current(self) -> InspectedStep | None:
        """The step that is paused after one of its stages, or None.

        >>> lab.advance("loss") is lab.current
        True
        """
        return None if self._runner.walk is None else self._runner.walk.shown

    @property
    def playing(self) -> bool:
        """Whether `play` is training in the background.

        >>> lab.playing
        False
        """
        return self._playing

    @property
    def error(self) -> Exception | None:
        """What stopped Play, if something did.

        >>> import asyncio
        >>> async def cell():
        ...     lab.every(lambda lab: 1 / 0, steps=1)
        ...     lab.play()
        ...     while lab.playing:
        ...         await asyncio.sleep(0)
        >>> asyncio.run(cell())
        >>> lab.error
        ZeroDivisionError('division by zero')
        """
        return self._error

    def fit(
        self,
        epochs: int | None = None,
        *,
        steps: int | None = None,
        until: Callable[[InspectedStep], Any] | None = None,
        progress: bool = True,
    ) -> None:
        """Train in this process. `Lab.fit` adds workers, and describes the arguments."""
        with self._fit(epochs, steps, until, progress) as done:
            self._train(done, until)

    def step(self) -> InspectedStep:
        """Finish the open step, or take a whole one, and return it.

        >>> lab.step().stage, lab.iteration
        ('average', 1)
        """
        return self.advance(self._trainer.names[-1])

    def advance(self, stage: str | None = None) -> InspectedStep:
        """Run one stage, or all up to and including this one, and return the paused step.

        Its newest field may be edited, in place or by assignment, and the next stage gets the
        edit. A stage that the open step has passed is that of the next step.

        >>> step = lab.advance("backward")
        >>> _ = step.gradients["bias"].zero_()
        >>> lab.step().changes["bias"]
        tensor([0.])
        """
        runner, names = self._runner, self._trainer.names
        if stage is not None and stage not in names:
            raise unknown("stage", stage, names)
        self._take_over()
        self._tell_callbacks("_before_training")
        if stage and runner.walk is not None and runner.walk.position > names.index(stage):
            self.step()
        self._catch_up()
        with self._changing():
            walk, runner.finished = runner.finished, None
            if walk is None or (stage and names.index(stage) <= names.index("apply")):
                position = 0 if runner.walk is None else runner.walk.position
                runner.replay.note_environment()
                walk = runner.advance(1 + (names.index(stage) if stage else position))
        self._catch_up()
        return walk.shown

    def apply_gradients(self, g: Any, parameters: Any = None) -> InspectedStep:
        """One step from `clip` on, with a dict by name or a flat vector as the gradient.

        A flat vector is in the order of `model.parameters()`. Given flat `parameters`, the step
        updates those in place, and not the model. The step has no loss, and uses no batch.

        >>> lab.set(updater=lk.SGD(0.5))
        >>> flat = torch.zeros(3)
        >>> _ = lab.apply_gradients(torch.ones(3), flat)
        >>> flat
        tensor([-0.5000, -0.5000, -0.5000])
        """
        self._take_over(finish=True)
        self._tell_callbacks("_before_training")
        runner = self._runner
        with self._changing():
            gradients = copy_tree(by_name(self._engine, g, "The gradient"))
            views = None if parameters is None else stand_ins(self._engine, parameters)
            payload, walk = (gradients, copy_tree(views)), runner.open(inspected=True)
            with runner.guarded(walk):
                updated = walk_given(walk, *payload, runner.tell_watchers)
            runner.record("gradients given", "gradients", payload)
            runner.commit(walk)
            for name, view in (views or {}).items():
                view.copy_(updated[name])
        self._catch_up()
        return walk.shown

    def play(self) -> None:
        """Train in the background of a notebook's kernel. Other cells run meanwhile.

        >>> import asyncio
        >>> async def cell():
        ...     lab.play()
        ...     await asyncio.sleep(0.05)
        ...     lab.pause()
        >>> asyncio.run(cell())
        >>> lab.iteration > 0, lab.playing
        (True, False)
        """
        if not self._playing:
            self._take_over()
            self._tell_callbacks("_before_training")
            self._task, self._playing = player.start(self), True
            self._notify()

    def pause(self) -> None:
        """Stop Play, or a `fit`, after the step under way. It is safe from any thread.

        >>> _ = lab.every(lambda lab: lab.pause(), steps=3)
        >>> lab.fit(epochs=100, progress=False)
        >>> lab.iteration
        3
        """
        self._playing, self._runner.stopping = False, True

    def watch(self, stage: str, fn: Callable[[InspectedStep], Any], every: int = 1) -> Handle:
        """Call `fn(step)` after this stage, in every training step or every so many.

        It reads copies, and so cannot change the run. It returns a handle with `remove()`.

        >>> losses = []
        >>> handle = lab.watch("weight", lambda step: losses.append(step.loss), every=2)
        >>> lab.fit(steps=4, progress=False)
        >>> len(losses)
        2
        """
        if stage not in self._trainer.names:
            raise unknown("stage", stage, self._trainer.names)
        return add_hook(self._runner.watchers, fn, stage, whole_number(every, "every"), True)

    def every(
        self, fn: Callable[[Any], Any], steps: int | None = None, epochs: int | None = None
    ) -> Handle:
        """Call `fn(lab)` after every so many steps, or epochs and their validation.

        It may evaluate, predict, set, save and pause. It returns a handle with `remove()`.

        >>> handle = lab.every(lambda lab: print("epoch", lab.epoch), epochs=2)
        >>> lab.fit(epochs=3, progress=False)
        epoch 2
        """
        if (steps is None) == (epochs is None):
            raise ValueError("every takes one of steps and epochs, as in lab.every(fn, epochs=1).")
        unit, count = ("steps", steps) if epochs is None else ("epochs", epochs)
        return add_hook(self._runner.callbacks, fn, unit, whole_number(count, unit), False)

    @property
    def _engine(self) -> Engine:
        return self._trainer.engine

    @property
    def _busy(self) -> bool:
        return self._runner.busy

    @contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            with self._runner.session():
                yield
        finally:
            if not (self._busy or self._calling_back):
                self._notify()

    @contextmanager
    def _fit(self, epochs: Any, steps: Any, until: Any, progress: bool) -> Iterator[Any]:
        """The frame of a blocking fit. It yields the function that tells when it is done."""
        for name, count in (("epochs", epochs), ("steps", steps)):
            if count is not None:
                whole_number(count, name, 0)
        if until is not None and not callable(until):
            raise TypeError(f"until takes a function of the step, not a {type(until).__name__}.")
        if epochs is None and steps is None and until is None:
            epochs = 1
        self._take_over(finish=True)
        trains = 0 not in (epochs, steps)
        if trains:
            self._tell_callbacks("_before_training")
        trainer = self._trainer
        last_step = math.inf if steps is None else trainer.iteration + steps
        last_epoch = math.inf if epochs is None else trainer.epoch + epochs
        totals = [steps, None if epochs is None else trainer.cursor.steps_left(epochs)]
        total = min((count for count in totals if count is not None), default=None)
        try:
            self._fitting, self._runner.stopping = True, False
            with self._progress(total) if progress else nullcontext() as tick:

                def done() -> bool:
                    if tick is not None:
                        tick()
                    return trainer.iteration >= last_step or trainer.epoch >= last_epoch

                self._notify()
                yield done
                if self._runner.sound < trainer.iteration:
                    with self._runner.session():
                        self._runner.check_unchecked()
                if trains and not self._runner.stopping:  # it ran out, and was not paused
                    self._tell_callbacks("_after_fit")
        except KeyboardInterrupt:
            if not in_notebook():
                raise
        finally:
            self._fitting = False
            self._notify()

    def _progress(self, total: int | None) -> AbstractContextManager[Any]:
        return progress_bar(self, total)

    def _train(
        self, done: Callable[[], bool], until: Any = None, seconds: float = math.inf
    ) -> None:
        """Train in bursts. Between them the lab is at rest, for callbacks and displays."""
        runner, end = self._runner, time.perf_counter() + seconds
        while True:
            with runner.session():
                if runner.walk is not None:
                    runner.advance()
                runner.train(done, until, min(end, self._next_frame) if self._observers else end)
            self._call_back()
            if time.perf_counter() >= self._next_frame:
                self._notify()
            if runner.stopping or done() or time.perf_counter() >= end:
                return

    def _take_over(self, finish: bool = False) -> None:
        """Before moving the lab: stop Play, here and in any other lab on these parameters."""
        if self._calling_back and not self._busy:
            raise RuntimeError(
                "A callback runs between steps, and cannot take steps itself. It may evaluate, "
                "predict, set, save, fork and pause."
            )
        if not self._busy:
            self._playing, self._runner.stopping, self._error = False, False, None
            if self._runner.walk is None:  # their edits are made again, as in the unbroken run
                owed = (*self._runner.due, *self._runner.timeline.callbacks_ahead())
                self._runner.due[:] = dict.fromkeys(owed)
        player.pause_others(self.model, but=self)
        if finish and self._runner.walk is not None:
            self.step()
        if finish:
            self._runner.finished = None

    def _tell_callbacks(self, method: str) -> None:
        """Call this method of each callback that has it."""
        for handle in list(self._runner.callbacks):
            if hasattr(type(handle._function), method):
                getattr(handle._function, method)(self)

    def _catch_up(self) -> None:
        """Run the validation and the callbacks that the last step left to do."""
        runner = self._runner
        if runner.walk is None and (runner.owes_validation or runner.due):
            with self._changing():
                runner.validate()
            self._call_back()

    def _call_back(self) -> None:
        runner = self._runner
        try:
            self._calling_back = True
            while runner.due:
                if (handle := runner.due.pop(0)) in runner.callbacks:
                    last = runner.timeline.edits[-1:]
                    handle._function(self)
                    if self._trainer.parts.digests() != self._trainer.digests:
                        with runner.session():  # it wrote to the model: record that now
                            pass
                    if runner.timeline.edits[-1:] not in (last, []) and not runner.stopping:
                        runner.timeline.edits[-1]._made_by += (handle,)
        finally:
            self._calling_back = False

    def _notify(self) -> None:
        began = time.perf_counter()
        for observer in list(self._observers):
            observer()
        # Looking a large model over takes a while, so it then gets fewer frames.
        self._next_frame = began + max(FRAME_SECONDS, 20 * self._runner.overhead)
