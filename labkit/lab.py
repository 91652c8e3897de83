"""`Lab`, the face of labkit: thin methods over the rooms below, for tab completion to find."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import nn

from labkit.data.data import as_data, whole_number
from labkit.engine.averaging import Average
from labkit.engine.updaters import Adam
from labkit.journal import player
from labkit.journal.progress import in_notebook
from labkit.journal.run import nothing_to_train
from labkit.journal.view import Run
from labkit.journal.workers import TeamRunner, TeamTrainer
from labkit.launch import local_team
from labkit.runtime.devices import choose_device
from labkit.runtime.inspection import InspectedStep
from labkit.runtime.settings import Settings
from labkit.runtime.team import launched_team, launched_together

_ADAM = Adam()


class Lab(Run):
    """A model, its data and how to train it. Showing a lab in a notebook gives its dashboard.

    `data` is a `Data`, a loader of `(x, y)`, or None for a loss with no data.

    | setting | takes |
    | --- | --- |
    | `loss` | a name, a torch loss module, a function `(output, target)` or a `Term` |
    | `loss_weights`, `class_weight` | numbers or schedules; a dict by class, or "balanced" |
    | `reduction` | "weighted_mean", "mean", "nonzero_mean" or "sum" |
    | `metrics`, `weighted_metrics` | names, functions, or objects like those of torchmetrics |
    | `updater` | an updater, or a dict of them by pattern, where the first match wins |
    | `regularization` | `L1`, `L2` or `WeightDecay`, or a list of them |
    | `clip`, `average` | `Clip` or `Normalize`; `Average` |
    | `train_only` | patterns, or a function of `(iteration, epoch)` that returns them |
    | `check_every` | steps between finite checks: 1 on a CPU, 50 elsewhere, 0 for never |
    | `micro_batch` | the most rows to run through the model at once |
    | `precision`, `device` | "bf16" or "fp16"; "auto" or a device, to which the model is moved |
    | `seed`, `snapshot_bytes` | the lab's own random stream; the memory for rewinding |

    With several outputs, the losses, weights and metrics take one value for all, or a dict by name.
    In the examples of the methods, `lab` is a small regression with four steps to an epoch.

    >>> model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    >>> lab = lk.Lab(model, lk.datasets.digits(), loss="crossentropy", metrics=["accuracy"],
    ...              updater=lk.Adam(1e-2))
    >>> lab.fit(epochs=5, progress=False)
    >>> lab.evaluate()["accuracy"] > 0.9
    True
    """

    _runner: TeamRunner

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        loss: Any,
        loss_weights: Any = None,
        class_weight: Any = None,
        reduction: str = "weighted_mean",
        metrics: Any = (),
        weighted_metrics: Any = (),
        updater: Any = _ADAM,
        regularization: Any = (),
        clip: Any = None,
        train_only: Any = None,
        average: Average | None = None,
        check_every: int | None = None,
        micro_batch: int | None = None,
        precision: str | None = None,
        device: Any = None,
        seed: int = 0,
        snapshot_bytes: int = 2**28,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"The model must be a torch.nn.Module, not a {type(model).__name__}. For a "
                "function and bare tensors, use lk.Model(fn, W=W, b=b)."
            )
        data = as_data(data)
        self._built_with = Settings.of(
            loss=loss,
            loss_weights=loss_weights,
            class_weight=class_weight,
            reduction=reduction,
            metrics=metrics,
            weighted_metrics=weighted_metrics,
            updater=updater,
            regularization=regularization,
            clip=clip,
            train_only=train_only,
            average=average,
            check_every=check_every,
            micro_batch=micro_batch,
            precision=precision,
            batch_size=None if data is None else data.batch_size,
            seed=seed,
        )
        budget = whole_number(snapshot_bytes, "snapshot_bytes", 0)
        if (device := choose_device(device)) is not None:
            model.to(device)
        trainer = TeamTrainer(model, data, self._built_with)
        if not trainer.engine.layout.members:
            raise nothing_to_train()
        self._start(TeamRunner(trainer, budget))
        if launched_together():
            self._runner.join(launched_team())
        player.pause_others(model, but=self)

    def fit(
        self,
        epochs: int | None = None,
        *,
        steps: int | None = None,
        until: Callable[[InspectedStep], Any] | None = None,
        progress: bool = True,
        workers: int = 1,
    ) -> None:
        """Train that much more, after pausing Play and finishing an open step.

        An epoch that is under way counts as one. Given `epochs` and `steps`, it stops at the
        first; given neither, it trains one epoch, or with `until` as long as it takes.
        `until(step)` is a breakpoint: training stops after the first step for which it is true.
        An interrupt leaves the lab at a whole step, and in a notebook ends the fit quietly.

        With `workers`, each batch is divided among that many processes, this one included.
        Under `torchrun` the processes that it started are the workers.

        >>> lab.fit(epochs=2, progress=False)
        >>> lab.fit(until=lambda step: step.iteration == 11, progress=False)
        >>> lab.iteration, lab.epoch
        (12, 3)
        """
        runner, size = self._runner, whole_number(workers, "workers")
        team = runner.trainer.team
        if team is not None and size not in (1, team.size):
            raise ValueError(f"torchrun started {team.size} workers. Leave out workers={size}.")
        follows = team is not None and not team.leads
        with (
            self._fit(epochs, steps, until, progress and not follows) as done,
            ExitStack() as stack,
        ):
            if team is None and size > 1:
                self._catch_up()
                team = stack.enter_context(local_team(self, size))
                stack.callback(runner.join, None)
                runner.join(team)
            with runner.fitting(team):
                self._train(lambda: False) if follows else self._train(done, until)

    def show(
        self, panels: Sequence[Any] | None = None, controls: Sequence[str] | None = None
    ) -> Any:
        """A dashboard with these panels and controls. A panel is a name or a function of the lab.

        >>> dashboard = lab.show(panels=["loss"], controls=["lr"])
        >>> dashboard.close()
        """
        from labkit.ui.widgets.dashboard import Dashboard

        return Dashboard(self, panels, controls)

    def plot(self, panel: Any = "loss") -> Any:
        """A panel as a matplotlib figure.

        >>> lab.fit(epochs=2, progress=False)
        >>> lab.plot("loss").savefig("loss.png")
        """
        from labkit.panels import plot

        return plot(self, panel)

    def diagnose(self, confirm: bool = False) -> Any:
        """What is wrong with this run: a list of findings, each cause before its symptoms.

        A finding has a `code`, `where`, `message`, `advice`, `evidence` and `plot()`. With
        `confirm`, each `mend` that is a setting is tried on a fork. The run is not changed.

        >>> lab.set(lr=1e-9)
        >>> lab.fit(steps=200, progress=False)
        >>> lab.diagnose()[0].code
        'lr-too-low'
        """
        from labkit.probes import diagnose

        return diagnose(self, confirm=confirm)

    def find_lr(self, **options: Any) -> Any:
        """Try ever higher rates, go back, and suggest one. For options see `lk.probes.find_lr`.

        >>> lab.find_lr().suggestion > 0
        True
        """
        from labkit.probes import find_lr

        return find_lr(self, **options)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write this training as a script that needs only torch.

        Its `train(model, batches)` takes one step per batch, from step 0, with the settings as
        they stand. A batch is `(x, y)`, followed by `sample_weight` and `mask` if this lab's data
        has them. What a script cannot express is refused by name.

        >>> lab.export("train.py")
        """
        from labkit.analysis.export.export import export

        export(self, path)

    def __repr__(self) -> str:
        return f"Lab({type(self.model).__name__}, step {self.iteration}, epoch {self.epoch})"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if in_notebook():
            display(self.show())
        else:
            print(repr(self))

    def _progress(self, total: int | None) -> AbstractContextManager[Any]:
        if not in_notebook():
            return super()._progress(total)
        from labkit.ui.widgets.live import live_fit

        return live_fit(self)
