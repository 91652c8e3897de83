"""Running the checks, putting causes before symptoms, and trying the fixes."""

from __future__ import annotations

import math
import warnings
import weakref
from typing import NamedTuple

import numpy as np

from labkit.analysis.probes import (
    check_balance,
    check_data,
    check_finite,
    check_layers,
    check_learning,
    check_rate,
    check_wiring,
)
from labkit.analysis.probes.case import Case, mean_loss, sample_of
from labkit.analysis.probes.findings import Confirmation, Diagnosis, Finding, Measure
from labkit.journal.sandbox import (
    activity,
    fork_from,
    last_edit,
    resting_weights,
    sandbox,
    version,
)
from labkit.journal.view import RunView
from labkit.runtime.finite import NonFiniteError

CHECKS = (
    check_finite.non_finite,
    check_data.unscaled_inputs,
    check_data.validation_leak,
    check_data.class_imbalance,
    check_wiring.double_softmax,
    check_wiring.initial_loss,
    check_wiring.no_gradient,
    check_wiring.batch_mixing,
    check_layers.identical_units,
    check_layers.dead_units,
    check_layers.saturated_units,
    check_layers.vanishing_gradients,
    check_layers.exploding_gradients,
    check_rate.lr_too_high,
    check_rate.lr_too_low,
    check_balance.penalty_dominates,
    check_balance.output_dominates,
    check_learning.generalization,
)

# Each can bring about those after it. The names with spaces are special cases of a code.
ORDER = (
    *("bad data", "batch-mixing", "double-softmax", "no-gradient", "identical-units"),
    *("unscaled-inputs", "output-dominates", "exploding-gradients", "saturated-units"),
    *("dead-units", "steep gradients", "vanishing-gradients", "initial-loss"),
    *("penalty-dominates", "lr-too-high", "non-finite"),
    *("later dead-units", "later saturated-units", "later exploding-gradients"),
    *("later identical-units", "later vanishing-gradients", "zero gradient"),
    *("validation-leak", "lr-too-low", "class-imbalance"),
    *("nothing-to-learn", "overfitting", "memorized"),
)
# With these, a higher rate may move the loss, but leaves the cause.
NOT_FIXED_BY_HIGHER_LR = {
    "no-gradient",
    "identical-units",
    "vanishing-gradients",
    "unscaled-inputs",
}

TRAINING_LOSS = Measure("training loss", lambda box: mean_loss(box, sample_of(box)))


class _CachedAlerts(NamedTuple):
    """The alerts that were found at `iteration`, for a `version` that has held `since` a step."""

    found: Diagnosis
    version: object
    since: int
    iteration: int
    weights: object

    def is_stale(self, lab: RunView) -> bool:
        waited, losses = lab.iteration - self.iteration, lab.history.values("loss")
        if not 0 <= waited < min(max(100, 2 * (self.iteration - self.since)), 20_000):
            return True
        before = losses[max(0, self.iteration - 20) : self.iteration + 1]
        return waited > 20 and losses[-20:].mean() > before.mean() + abs(losses[0]) / 2


_alerts: weakref.WeakKeyDictionary[RunView, _CachedAlerts] = weakref.WeakKeyDictionary()


def diagnose(lab: RunView, confirm: bool = False) -> Diagnosis:
    """Find what is wrong with a fresh or trained lab: a list of findings, with causes first.

    It reads the data, the model as it is and as it started, and the history, and makes short
    trials at other rates. With `confirm`, each fix that is a setting is tried on a fork from
    before the trouble, beside an unchanged control. The run itself is not changed.

    >>> lk.probes.diagnose(lab)
    No findings.
    >>> lab.set(updater=lk.SGD(5.0))
    >>> finding = lk.probes.diagnose(lab, confirm=True)[0]
    >>> finding.code, finding.confirmation.helped
    ('lr-too-high', True)
    """
    diagnosis = _examine(lab, experiments=True)
    for finding in diagnosis if confirm else ():
        if finding.fix:
            try:
                finding.confirmation = _confirm(lab, finding)
            except Exception as error:  # such as a lab that cannot be forked
                diagnosis.skipped[f"trying the fix for {finding.code}"] = _reason(error)
    return diagnosis


def alerts(lab: RunView) -> Diagnosis:
    """The findings that need no trial, cheap enough to ask for again and again.

    While the lab trains, they are renewed after an edit, after a jump in the loss, and otherwise
    at ever longer intervals. At rest, they are renewed after any change.

    >>> _ = nn.init.constant_(lab.model.bias, 100.0)
    >>> lk.probes.alerts(lab).codes
    ['initial-loss']
    """
    cached = _alerts.get(lab)
    if activity(lab) == "busy":
        return cached.found if cached else Diagnosis()
    if cached and cached.version != version(lab):
        cached = None
    weights = resting_weights(lab)
    if cached is None or weights not in (None, cached.weights) or cached.is_stale(lab):
        try:
            found = _examine(lab, experiments=False)
        except Exception as error:  # the step that meets it says more
            found = Diagnosis(skipped={"every check": _reason(error)})
        since = cached.since if cached else lab.iteration
        cached = _alerts[lab] = _CachedAlerts(found, version(lab), since, lab.iteration, weights)
    return cached.found


def _examine(lab: RunView, experiments: bool) -> Diagnosis:
    findings: list[Finding] = []
    skipped = {}
    with sandbox(lab) as box, np.errstate(all="ignore"):
        case = Case(box, experiments)
        for check in CHECKS:
            try:
                findings += check(case)
            except Exception as error:  # one check that cannot cope must not hide the others
                if not findings and not case.runs():
                    raise
                skipped[check.__name__.replace("_", " ")] = _reason(error)
    if NOT_FIXED_BY_HIGHER_LR & {finding.code for finding in findings}:
        findings = [finding for finding in findings if finding.code != "lr-too-low"]
    findings.sort(key=lambda finding: ORDER.index(finding._rank or finding.code))
    distinct = {(finding.code, finding.where): finding for finding in reversed(findings)}
    return Diagnosis([f for f in findings if distinct[f.code, f.where] is f], skipped)


def _confirm(lab: RunView, finding: Finding) -> Confirmation:
    origin = last_edit(lab, "model", "settings")
    start = max(origin, min(finding._since or 0, lab.iteration) - 100)
    stride = math.ceil(min(max(lab.iteration - start, 100), 400) / 5)
    measure, curves = finding._measure or TRAINING_LOSS, []
    for changes in ({}, finding.fix):
        fork, curve = fork_from(lab, start), np.full(6, np.nan)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the run itself gives them
            fork.set(**changes)
            for point in range(len(curve)):
                try:
                    fork.fit(steps=stride if point else 0, progress=False)
                except NonFiniteError:
                    break
                with sandbox(fork) as box:
                    curve[point] = measure.take(box)
        curves.append(curve)
    return Confirmation(measure.name, start + stride * np.arange(6), *curves)


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
