"""The training loop of a group: one step moves every run. It touches none of their labs."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from labkit.analysis.sweeps.audit import TOLERANCE, Audit
from labkit.analysis.sweeps.feeds import Feeds
from labkit.analysis.sweeps.stack import Measured, Stack, Tensors, Unsuited
from labkit.analysis.sweeps.tallies import Tallies, as_numbers
from labkit.analysis.sweeps.trial import Trial
from labkit.analysis.sweeps.updates import PerRun, StackedUpdates, shared_options
from labkit.data.streams import Streams
from labkit.data.trees import copy_tree
from labkit.runtime.edits import same

DRAWS = "It draws random numbers as it trains, and each run must have its own stream."


class Group:
    """A run that diverges stays in its row, where it harms no other: see `is_finite`."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.trials = _equal_updaters_side_by_side(trials)
        states = [trial.lab._run.state for trial in self.trials]
        self.all_parts = [state.parts for state in states]
        self.stack, self.feeds = Stack(states), Feeds(states)
        self.audit = Audit(self.stack)
        self.updates = StackedUpdates(self.all_parts, self.stack.parameters)
        self.penalized = [bool(parts.regularization.penalties) for parts in self.all_parts]
        self.tallies = Tallies(self.stack, self.penalized)
        self.streams = Streams(0, self.all_parts[0].device)  # to find out whether anything draws

        self.iteration = self.epoch = 0
        self.whole = True  # false while a step is half done
        self.steps: dict[str, list[np.ndarray]] = {}  # by column and step, a value for each run

        rates = [math.nan if parts.rate is None else parts.rate for parts in self.all_parts]
        self._rates = PerRun(rates, self.stack.parameters)
        self._loss_weights: dict[str, PerRun] = {}
        self._gradients = list(self.stack.views(self.updates.gradients).values())
        self._health = torch.zeros_like(self.stack.parameters[:, 0])  # NaN once a run diverges
        self._undrawn = self.streams.state_dict()

    def rehearse(self, between_batches: Callable[[], None]) -> None:
        """Compare the first gradient with what a lab computes, for a run on each set of data.

        That lab also makes the checks of the data that come with a first step. Then every row
        of the data is audited.
        """
        loss = self._differentiate(copy_tree(self.stack.buffers))[0]
        self.check_pure()
        for run in {data: run for run, data in enumerate(self.feeds.data_of)}.values():
            step = self.trials[run].lab.peek()
            gradient = self.stack.flatten(step.gradients)[0]
            for ours, alone in ((loss[run], step.loss), (self.updates.gradients[run], gradient)):
                if (ours - alone).abs().max() > TOLERANCE * alone.abs().max() + 1e-6:
                    raise Unsuited("Its first step came out differently in a group than alone.")
        self.audit.every_row(
            Feeds([trial.lab._run.state for trial in self.trials]), between_batches
        )

    def audit_next_step(self) -> None:
        """Audit the last run that has not diverged, for what goes wrong only after training."""
        for run in np.flatnonzero(self.is_finite())[-1:]:
            self.audit.one_step(self.feeds.batches(), int(run), (self.iteration, self.epoch))

    def check_pure(self) -> None:
        self.stack.check_unchanged()
        if not same(self.streams.state_dict(), self._undrawn):
            raise Unsuited(DRAWS)

    def step(self) -> bool:
        """Take a step in every run, and tell whether it ended an epoch."""
        moment, buffers = (self.iteration, self.epoch), copy_tree(self.stack.buffers)
        loss, measured, penalty = self._differentiate(buffers)
        self.whole, self.stack.buffers = False, buffers
        self._health += 0 * (loss + self.updates.gradients.sum(1))
        self.updates.run(self.all_parts[0].new_step(*moment))

        metrics = self.tallies.add(measured, self._weights_as_numbers(), penalty)
        row = {"loss": as_numbers(loss), **metrics, "lr": self._rates.numbers(*moment)}
        for name, values in row.items():
            self.steps.setdefault(name, []).append(np.asarray(values))
        self.iteration += 1
        if ended := self.feeds.advance():
            self._close_epoch()
        self.whole = True
        return ended

    def validate(self) -> None:
        stack, moment = self.stack, (self.iteration, self.epoch)
        flat = stack.parameters if self.updates.averages is None else self.updates.averages
        tensors = stack.views(flat) | stack.frozen | copy_tree(stack.buffers)
        tallies, penalty = Tallies(stack, self.penalized), self.updates.penalty(flat, *moment)
        with stack.evaluating():
            for batches in self.feeds.validation_batches():
                measured = stack.measure(tensors, batches, *moment, training=False)
                tallies.add(measured, self._weights_as_numbers(), penalty)
        for run, trial in enumerate(self.trials):
            trial.epochs.complete({f"val_{n}": v for n, v in tallies.result_of(run).items()})

    def is_finite(self) -> np.ndarray:
        """For each run, whether all its losses, gradients and parameters have been finite."""
        finite: np.ndarray = np.isfinite(as_numbers(self._health + self.stack.parameters.sum(1)))
        return finite

    def _differentiate(self, buffers: Tensors) -> tuple[Tensor, Measured, Tensor | None]:
        """Fill the gradients. The forward pass may write to the `buffers`."""
        stack, moment = self.stack, (self.iteration, self.epoch)
        tensors = stack.trained | stack.frozen | buffers
        measured = stack.measure(tensors, self.feeds.batches(), *moment, training=True)
        first, *others = (
            measured.losses[name] * weights.column(*moment)[:, 0]
            for name, weights in self._weights().items()
        )
        loss = sum(others, first)  # [runs]
        # No run's loss depends on another's weights, so their sum gives each its own gradient.
        found = torch.autograd.grad(loss.sum(), list(stack.trained.values()), allow_unused=True)
        if any(gradient is None for gradient in found):
            raise Unsuited("Its loss leaves some parameters unused, which then sit the step out.")
        torch._foreach_copy_(self._gradients, found)
        penalty = self.updates.penalty(stack.parameters, *moment)
        return loss.detach() if penalty is None else loss.detach() + penalty, measured, penalty

    def _weights(self) -> dict[str, PerRun]:
        """The loss weights, by output."""
        step = self.stack.last_step
        if list(self._loss_weights) != list(step.output_losses):
            by_output = zip(*(parts.objective.heads(step) for parts in self.all_parts))
            self._loss_weights = {
                heads[0].name: PerRun([head.loss_weight for head in heads], self.stack.parameters)
                for heads in by_output
            }
        return self._loss_weights

    def _weights_as_numbers(self) -> dict[str, np.ndarray]:
        return {n: w.numbers(self.iteration, self.epoch) for n, w in self._weights().items()}

    def _close_epoch(self) -> None:
        for run, trial in enumerate(self.trials):
            ending = {"lr": self.steps["lr"][-1][run], "iteration": self.iteration}
            trial.epochs.append(self.tallies.result_of(run) | ending)
        self.tallies = Tallies(self.stack, self.penalized)
        self.epoch += 1


def _equal_updaters_side_by_side(trials: Sequence[Trial]) -> list[Trial]:
    kinds: dict[Hashable, list[Trial]] = {}
    for trial in trials:
        updaters = [block.updater for block in trial.lab._run.state.parts.layout.blocks]
        key = tuple(shared_options(updater, updater._at(0, 0)) for updater in updaters)
        kinds.setdefault(key, []).append(trial)
    return [trial for alike in kinds.values() for trial in alike]
