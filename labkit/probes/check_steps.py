"""Faults in the size of the steps: the rate, the penalties, and the weights of the losses."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from labkit.charts import Bars, Chart, Line
from labkit.engine.losses import Term
from labkit.engine.regularizers import WeightDecay
from labkit.engine.schedules import base_of, value_at
from labkit.probes.case import TRIAL_STEPS, Case, Reading, Trial, matrices, mean_loss, sample_of
from labkit.probes.findings import Finding, Measure, number
from labkit.probes.layers import norm
from labkit.probes.sandbox import Sandbox

CLEARLY = 0.15  # of `Case.scale`: a difference between two losses that is no accident
BLOWN_UP = 5  # times the loss of knowing nothing


def lr_too_high(case: Case) -> Iterator[Finding]:
    """The evidence is that the same steps go clearly better at a tenth of the rate, or less."""
    if not case.lr:
        return
    origin, now = case.origin, case.now
    since = case.recorded[origin.iteration if origin is not now else 0 :]
    first = since[0] if len(since) else now.loss
    ceiling = first + (BLOWN_UP - 1) * np.fmax(abs(first), case.scale)
    blown = np.flatnonzero(~(since <= ceiling))
    steps = np.arange(case.iteration - len(since), case.iteration)
    spiked = len(blown) > 0 and not now.skill() > 0.1 and not now.loss < first - 0.1 * case.scale
    if case.origin is now and case.start not in (None, now):
        spiked = False  # the settings have been changed since
    if not case.experiments:
        if spiked and np.isfinite(since).all():
            message = f"The loss blew up at step {steps[blown[0]]}, and has not recovered."
            yield _too_high(case, 0.1, message, case.chart("Loss", Line(steps, since)), {})
        return

    for reading in dict.fromkeys([now] if case.doing_well else [origin, now]):
        own = case.trial(reading)
        if not math.isfinite(own.losses[0]) or (case.in_phases and own.peak <= ceiling):
            continue
        # A run that has got further than the trial shows that the trial was only a rough start.
        reached = min(own.final, now.loss) if reading is not now else own.final
        if case.iteration - reading.iteration > TRIAL_STEPS:
            reached = now.loss
        reached = math.inf if math.isnan(reached) else reached
        blows_up = spiked and reading is origin
        if not blows_up and not reached > 0.25 * case.scale and case.constants:
            continue
        lower = _lower_rates(case, reading)
        factor = min(lower, key=lambda each: lower[each].final)
        better = lower[factor]
        level = min(own.losses[0], case.scale) if case.constants else own.losses[0]
        gain, stalled = reached - better.final, level - reached < (level - better.final) / 2
        wild = own.peak > own.losses[0] + (BLOWN_UP - 1) * max(abs(own.losses[0]), case.scale)
        if (gain > CLEARLY * case.scale and stalled and own.final > better.final) or (
            (blows_up or (wild and reached > 0.9 * level))
            and better.peak < own.peak / 2
            and better.final <= 1.05 * own.losses[0]
        ):
            message = (
                f"At lr={case.lr:g}, {TRIAL_STEPS} steps from step {reading.iteration} end with a "
                f"loss of {number(own.final)}; at {case.lr * factor:.2g}, with {number(better.final)}."
            )
            if blows_up:
                message = f"The loss blew up at step {steps[blown[0]]}. {message}"
            trials = {1.0: own, **lower}
            evidence = {"losses": {case.lr * k: trial.final for k, trial in trials.items()}}
            finding = _too_high(case, factor, message, _trials(case, trials), evidence)
            finding._since = int(steps[blown[0]]) if blows_up else reading.iteration
            yield finding
            return


def _lower_rates(case: Case, reading: Reading) -> dict[float, Trial]:
    """A tenth, a hundredth, and so on while the loss keeps gaining by it."""
    trials: dict[float, Trial] = {}
    last, power = case.trial(reading), 0
    for _ in range(5):
        power += 2 if last.peak > 1e6 * abs(last.losses[0]) and power else 1
        trial = trials[10.0**-power] = case.trial(reading, 10.0**-power)
        calm = trial.peak < trial.losses[0] + max(abs(trial.losses[0]), case.scale)
        if (
            calm
            and (power > 1 or trial.final > last.final)
            and not trial.final < last.final - CLEARLY * case.scale
        ):
            break
        last = trial
    return trials


def _too_high(case: Case, factor: float, message: str, chart: Chart, evidence: dict) -> Finding:
    assert case.lr is not None
    advice = "Lower the rate. If the loss blew up, first rewind to before that."
    mend, evidence = {"lr": float(f"{case.lr * factor:.2g}")}, {"lr": case.lr, **evidence}
    return Finding("lr-too-high", "the updater", message, advice, evidence, chart, mend=mend)


def lr_too_low(case: Case) -> Iterator[Finding]:
    """The evidence is that the weights hardly move, and a far higher rate does far more."""
    if case.lr is None or case.doing_well or case.in_phases or not math.isfinite(case.now.loss):
        return
    origin, now = case.origin, case.now
    done = case.iteration - origin.iteration
    if not case.experiments or not case.lr:
        moved = max(_moved(origin, now, name) for name in matrices(now.weights))
        if (done >= 100 and moved < 1e-5 * done**0.5 and not now.skill() > 0.05) or _rates(
            case
        ) == [0]:
            message = f"At lr={case.lr:g}, the weights have moved by {moved:.0e} of their size."
            chart = case.chart("Loss", Line(case.recorded))
            yield _too_low(case.lr, None, message, chart, {"moved": moved})
        return
    own = case.trial(origin)
    peak = max([own.rate, *case.rates[origin.iteration :]])
    if not own.ratios or max(_rates(case)) > 3 * peak and max(_rates(case)) > 1e-5:
        return  # it is warming up
    ratio, patient = float(np.median(list(own.ratios.values()))), done >= 200
    if not 0 < ratio < (1e-3 if patient else 1.5e-4):
        return
    least = max(2, math.ceil(math.log10(3e-4 / ratio)))
    trials = {10.0**power: case.trial(origin, 10.0**power) for power in range(least, least + 3)}
    factor = min(trials, key=lambda each: trials[each].final)
    gain = own.losses[0] - trials[factor].final
    pace = (
        (origin.loss - now.loss) / done
        if done > TRIAL_STEPS
        else (own.losses[0] - own.losses[-1]) / TRIAL_STEPS
    )
    outrun = gain > case.scale / 20 and pace * max(done, 300) < gain / 5
    frozen = max(own.ratios.values()) < 1e-5 and not now.skill() > 0.05 and bool(case.constants)
    if frozen or (outrun and (patient or factor > 100)):
        message = f"At lr={case.lr:g}, a step moves the weights by {ratio:.0e} of their size."
        if outrun:
            message += (
                f" In {TRIAL_STEPS} steps the loss goes from {number(own.losses[0])} to "
                f"{number(own.final)}; at {case.lr * factor:.2g}, to {number(trials[factor].final)}."
            )
        trials = {1.0: own, **trials}
        evidence = {"ratio": ratio, "losses": {case.lr * k: t.final for k, t in trials.items()}}
        better = case.lr * (factor if outrun else 10.0**least)
        yield _too_low(case.lr, better, message, _trials(case, trials), evidence)


def _too_low(
    lr: float, better: float | None, message: str, chart: Chart, evidence: dict
) -> Finding:
    advice = "Raise the rate. lab.find_lr() suggests one."
    mend = {} if better is None else {"lr": float(f"{better:.2g}")}
    return Finding(
        "lr-too-low", "the updater", message, advice, {"lr": lr, **evidence}, chart, mend=mend
    )


def _rates(case: Case) -> list[float]:
    """The rates that the updaters have now, or will have later."""
    given = case.settings["updater"]
    rates = [updater.lr for updater in (given.values() if isinstance(given, dict) else [given])]
    epoch, found = case.box.present["epoch"], set()
    for rate in rates:
        for ahead in (0, 3, 10, 30, 100, 300, 1000, 3000) if rate is not None else ():
            try:
                found.add(value_at(rate, case.iteration + ahead, epoch + ahead // 30))
            except (ValueError, IndexError, ArithmeticError):  # a schedule may end
                break
    return sorted(found)


def _moved(before: Reading, after: Reading, name: str) -> float:
    old = before.weights.get(name, after.weights[name])
    return norm(after.weights[name] - old) / (norm(old) or 1)


def _trials(case: Case, trials: dict[float, Trial]) -> Chart:
    lines = [trial.line(f"lr={(case.lr or 0) * k:.2g}") for k, trial in trials.items()]
    chart = case.chart("Trials at other rates", *lines)
    first = trials[1.0].losses[0]
    if first > 0 and max(max(trial.losses) for trial in trials.values()) > 1e3 * first:
        chart.y_range = (None, 1e3 * first)
    return chart


def penalty_dominates(case: Case) -> Iterator[Finding]:
    """The evidence is that the weights shrink, and that the same steps go better without it."""
    parts = case.settings["regularization"]
    if not parts or case.doing_well or not case.experiments or case.in_phases:
        return
    origin, now = case.origin, case.now
    own, free = case.trial(origin), case.trial(origin, regularization=())
    long = case.iteration - origin.iteration > TRIAL_STEPS
    reached, weights = (now.loss, now.weights) if long else (own.final, own.weights)
    if not free.weights:
        return
    sizes = [
        (norm(weights[n]), norm(origin.weights[n]))
        for n in matrices(weights)
        if n in origin.weights
    ]
    left = float(np.median([new / old for new, old in sizes if old] or [math.inf]))
    level = min(own.losses[0], case.scale) if case.constants else own.losses[0]
    gain = min(reached, own.final) - free.final
    outrun = gain > case.scale / 10 and level - reached < (level - free.final) / 2
    drag = _shrinkage(own, origin) < 0.7 and _shrinkage(free, origin) > 0.9
    crushed = left < 0.25 and drag and not level - reached > case.scale / 20
    if not (crushed or (outrun and not 0.9 < left < 10)):
        return
    message = (
        f"The regularization leaves the weights at {number(left)} times their size. With it, "
        f"{TRIAL_STEPS} steps end with a loss of {number(own.final)} before the penalty; without it, "
        f"with {number(free.final)}."
    )
    weaker = [
        dataclasses.replace(
            p, coefficient=float(f"{base_of(p.coefficient) / _excess(case, p):.1g}")
        )
        for p in parts
    ]
    yield Finding(
        "penalty-dominates",
        "the regularization",
        *(message, "Make the coefficient smaller, and start again from larger weights."),
        {"weights_left": left, "with": own.final, "without": free.final},
        case.chart("Trials", own.line("as it is"), free.line("without regularization")),
        mend={"regularization": weaker},
    )


def _shrinkage(trial: Trial, reading: Reading) -> float:
    sizes = [
        (norm(trial.weights[n]), norm(reading.weights[n]))
        for n in matrices(trial.weights)
        if n in reading.weights
    ]
    return float(np.median([new / old for new, old in sizes if old] or [math.inf]))


def _excess(case: Case, part: object) -> float:
    """By how much to divide a coefficient: to one that is usual, and at least by 100."""
    usual = 1e-2 if isinstance(part, WeightDecay) and part.apply_lr else 1e-4
    return max(100, base_of(part.coefficient) / usual)  # type: ignore[attr-defined]


def output_dominates(case: Case) -> Iterator[Finding]:
    """A small term is meant to be small, and an output that is learned has no gradient left."""
    now = case.now
    if len(now.heads) < 2 or callable(case.settings["train_only"]):
        return
    reading = (
        now if math.isfinite(now.loss) and not now.loss > 10 * case.origin.loss else case.origin
    )
    sizes, earlier = reading.head_gradients, case.origin.head_gradients
    outputs = [h.name for h in now.heads if not isinstance(h.loss, Term) and h.name in sizes]
    if not outputs:
        return
    strong, weak = max(sizes, key=sizes.__getitem__), min(outputs, key=sizes.__getitem__)
    ratio, before = (
        sizes[strong] / sizes[weak],
        earlier.get(strong, 0) / earlier.get(weak, math.inf),
    )
    learned = reading.skill(weak) > 0.5
    if not (min(ratio, before) > (300 if learned else 30) or (before > 100 and not learned)):
        return
    ratio = max(ratio, before) if ratio < 30 else ratio
    shares = now.steps[0]._shares
    weights = {name: share.loss_weight for name, share in shares.items()}
    # The two meet at the loss weight of 1, so that the gradient keeps a usual size.
    if weights[weak] < 0.1:
        weights[weak] = float(f"{weights[weak] * before:.1g}")
    else:
        weights[strong] = float(f"{weights[strong] / before:.1g}")
    message = (
        f"The gradient of {strong!r} is {number(ratio)} times that of {weak!r} in the layers that "
        f"they share, so those layers learn next to nothing for {weak!r}."
    )
    chart = Chart(
        "Gradient of each loss", Bars(list(sizes), list(sizes.values())), y="norm", log_y=True
    )
    yield Finding(
        "output-dominates",
        f"output {strong!r}",
        *(message, "Standardize the targets, or even out the loss weights."),
        *({"ratio": ratio, "norms": sizes}, chart),
        mend={"loss_weights": weights},
        _measure=Measure(f"loss of {weak!r}", partial(_output_loss, name=weak)),
    )


def _output_loss(box: Sandbox, name: str) -> float:
    return mean_loss(box, sample_of(box), name)
