"""What came of the run: nothing learned, or the training rows learned by heart."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from labkit.analysis.probes.case import Case, mean_loss, sample_of, steps_on
from labkit.analysis.probes.check_data import error_rate
from labkit.analysis.probes.check_layers import forgetting
from labkit.analysis.probes.findings import Finding, Measure, number
from labkit.analysis.probes.guessing import constant_loss
from labkit.charts import Chart, Line
from labkit.data.batches import Batch
from labkit.engine.regularizers import WeightDecay
from labkit.engine.step import Step
from labkit.engine.updaters import Adam
from labkit.journal.sandbox import OutOfTime, Sandbox, rows_of

LEARNED = 0.03  # the min skill that counts
MIN_STEPS, LONG_RUN = 20, 500  # in between, a run that has learned nothing may have only begun


class Fit(NamedTuple):
    """How well one output is learned. The losses are shares of the constant guess's."""

    name: str
    train: float
    val: float  # NaN without validation data
    curve: np.ndarray  # of the validation loss, by epoch
    constants: tuple[float, float]  # on the training and the validation rows
    more_errors: float  # on the validation rows; NaN if it does not classify
    held_out: list[Batch]

    @property
    def best(self) -> float:
        return float(np.fmin.reduce(self.curve, initial=self.val))

    @property
    def rows(self) -> int:
        return sum(map(rows_of, self.held_out))


def generalization(case: Case) -> Iterator[Finding]:
    """Find `nothing-to-learn` and `overfitting`, which share their measurements."""
    if not (case.iteration and case.constants and math.isfinite(case.now.loss)):
        return
    if case.unread:  # on a few rows, the best constant guess is far too good
        raise OutOfTime
    for fit in _fits(case):
        if case.iteration >= LONG_RUN or (case.iteration >= MIN_STEPS and case.may_try()):
            by_heart = fit.train < 1 - LEARNED
            if _learns_by_heart(case, fit) if by_heart else _is_stuck(case, fit):
                yield _nothing_to_learn(case, fit, by_heart)
                yield from forgetting(case)
        if fit.held_out and _overfits(fit):
            yield _overfitting(case, fit)


def _fits(case: Case) -> list[Fit]:
    box, data, fits = case.box, case.lab.data, []
    box.restore(box.present)
    held_out = sample_of(box, data.validation) if data and data.validation else []
    box.check(len(case.sample) + len(held_out), "weight")
    seen, unseen = (steps_on(box, part, training=False) for part in (case.sample, held_out))
    for head in (head for head in case.box.heads(seen[0]) if head.name in case.constants):
        name, constants = head.name, (case.constants[head.name], math.nan)
        train, val, errors = _mean(seen, name), math.nan, math.nan
        if held_out:
            constants, val = (constants[0], constant_loss(head, unseen)), _mean(unseen, name)
            errors = error_rate(head, unseen) - error_rate(head, seen)
        curve = case.epochs.get(f"val_{name}_loss", np.empty(0))
        if len(case.now.heads) == 1:
            curve = case.epochs.get("val_loss", curve) / seen[0].details.shares[name].loss_weight
        if train > case.now.losses[name] + LEARNED * constants[0]:
            # Batch norm's running statistics lag, so eval mode says nothing of learning yet.
            train, val, curve = case.now.losses[name], math.nan, np.empty(0)
        shares = train / constants[0], val / constants[1], curve / constants[1]
        fits.append(Fit(name, *shares, constants, errors, held_out))
    return fits


def _mean(steps: list[Step], name: str) -> float:
    losses = [step.output_losses[name].item() for step in steps]
    return float(np.average(losses, weights=[step.details.rows for step in steps]))


def _overfits(fit: Fit) -> bool:
    gap = fit.val - fit.train
    wide = gap > 0.2 + 1.5 * fit.val / math.sqrt(fit.rows) or (
        gap > 0.15 and fit.val > fit.best + 0.1
    )
    lasts = not (fit.curve[-3:] < fit.train + gap / 2).any()
    # Mistakes that are ever surer raise the loss, but only more mistakes are a worse model.
    return wide and lasts and not fit.more_errors < 0.07 and fit.train < 0.6 * min(fit.val, 1.2)


def _is_stuck(case: Case, fit: Fit) -> bool:
    """Whether the loss stays at the constant guess. Many runs idle there first, and then fall."""
    if fit.val < 1 - 2 * LEARNED:
        return False
    if case.iteration >= LONG_RUN:
        return True
    if len(case.pool) < 4 and not fit.held_out:
        return case.iteration >= 100 and case.trial(case.now).final > (1 - LEARNED) * case.scale
    return not _held_out_trial(case, fit)[0]


def _learns_by_heart(case: Case, fit: Fit) -> bool:
    if fit.held_out:
        never = fit.best > 1 - LEARNED and fit.val > fit.train + LEARNED and fit.rows >= 30
        return never and (case.iteration >= LONG_RUN or not _held_out_trial(case, fit)[0])
    if not case.may_try() or case.start is None or len(case.pool) < 4:
        return False
    gains, fitted = _held_out_trial(case, fit)
    return not gains and fitted > min(0.2, 1 - fit.train)


def _held_out_trial(case: Case, fit: Fit) -> tuple[bool, float]:
    """Train afresh with Adam: do rows that are held out gain, and how much do the others?"""
    box, name, split = case.box, fit.name, len(case.pool) * 3 // 4
    training = case.pool if fit.held_out else case.pool[:split]
    held_out = fit.held_out or case.pool[split:]
    box.restore((case.start or case.now).state | {"updater": {}}, updater=Adam(3e-3))
    steps = steps_on(box, held_out)
    constant = constant_loss(next(head for head in box.heads(steps[0]) if head.name == name), steps)
    for done, batch in zip(range(1, 241), itertools.cycle(training)):
        if box.train(batch) is None:
            return False, 0
        if done % 30 == 0 and mean_loss(box, held_out, name) < (1 - LEARNED) * constant:
            return True, math.nan
    return False, 1 - mean_loss(box, training[:16], name) / fit.constants[0]


def _nothing_to_learn(case: Case, fit: Fit, by_heart: bool) -> Finding:
    constant = fit.constants[0]
    message = (
        f"After {case.iteration} steps the loss is {number(fit.train * constant)}, and a constant "
        f"guess that ignores the inputs has {number(constant)}."
    )
    if by_heart:
        message += " The difference is learned by heart: rows that were held out never gained."
    advice = (
        "Check that each target still belongs to its input, and that the inputs hold the answer. "
        "lk.probes.overfit_batch(lab) tells whether the model can learn at all."
    )
    evidence = {"loss": fit.train * constant, "constant": constant, "by_heart": by_heart}
    chart = (
        _curves(case) if by_heart and len(fit.curve) else case.chart("Loss", Line(case.recorded))
    )
    rank, where = "memorized" * (fit.train < 0.3), f"output {fit.name!r}"
    return Finding("nothing-to-learn", where, message, advice, evidence, chart, _rank=rank)


def _overfitting(case: Case, fit: Fit) -> Finding:
    train, val, best = fit.train * fit.constants[0], fit.val * fit.constants[1], None
    message = (
        f"The loss is {number(train)} on the training rows, but {number(val)} on the validation "
        "rows: the model has learned much that holds for the training rows alone."
    )
    advice = "Get more data, or add dropout or weight decay."
    if np.isfinite(fit.curve).any():
        best = int(case.epochs["iteration"][np.nanargmin(fit.curve)])
        if fit.val > fit.best + LEARNED:
            advice = (
                f"Go back to the best epoch, with lab.rewind({best}) or lk.EarlyStopping. {advice}"
            )
    fix = {}
    if case.lr:  # enough to forget a weight within a few hundred steps
        decay = WeightDecay(float(f"{0.01 / case.lr:.1g}"))
        fix["regularization"] = [*case.settings["regularization"], decay]
    evidence = {"loss": train, "val_loss": val, "best_iteration": best}
    return Finding(
        "overfitting",
        f"output {fit.name!r}",
        *(message, advice, evidence, _curves(case)),
        fix=fix,
        _measure=Measure("validation loss", _validation_loss),
        _since=best,
    )


def _curves(case: Case) -> Chart:
    names = {"loss": "training", "val_loss": "validation"}
    steps = case.epochs["iteration"]
    lines = [Line(steps, case.epochs[n], label=names[n]) for n in names if n in case.epochs]
    return case.chart("Loss by epoch", *lines)


def _validation_loss(box: Sandbox) -> float:
    return mean_loss(box, sample_of(box, box.lab.data.validation), training=False)  # type: ignore[union-attr]
