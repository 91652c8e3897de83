"""What came of the run: a non-finite value, nothing learned, or the training rows learned by heart."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from labkit.charts import Bars, Chart, Line, Rule
from labkit.data.batches import Batch
from labkit.data.trees import leaves
from labkit.engine.clipping import Clip
from labkit.engine.regularizers import WeightDecay
from labkit.probes.case import DOING_WELL, Case, mean_loss, sample_of
from labkit.probes.check_data import error_rate
from labkit.probes.findings import Finding, Measure, number, quoted
from labkit.probes.guessing import constant_loss
from labkit.probes.sandbox import Sandbox, heads_of
from labkit.run.guards import NonFiniteError

LOOKAHEAD = 300  # steps, to find where a non-finite value that is known to come does so
LEARNED = 0.03  # the least skill that counts
ENOUGH_STEPS = 80  # before that, a run that has learned nothing has only just begun


def non_finite(case: Case) -> Iterator[Finding]:
    box, data = case.box, case.lab.data
    error, rows = None, _bad_rows(data)
    for step in np.flatnonzero(~np.isfinite(case.recorded))[:1].tolist():  # it went unchecked
        box.restore(box.present)
        if state := box.state_at(max(0, step - 1)):
            error = box.first_failure(state, 2)
    error = error or box.first_failure(box.present, 1)
    if error is None and rows:
        error = box.first_failure(box.present, LOOKAHEAD)
        box.restore(box.present)
        if error is None and box.failure_in(box.batches(1, data=data.take(rows[:2] * 2))[0]):  # type: ignore[union-attr]
            yield _in_data(data, rows, "training")
    elif error is None and case.experiments:
        if not math.isfinite(case.now.loss + case.trial(case.now).peak):
            error = box.first_failure(box.present, LOOKAHEAD)
    if error is not None:
        yield _failure(case, error, [int(data.rows[row]) for row in rows])  # type: ignore[union-attr, index]
    elif data is not None and not rows and (rows := _bad_rows(data.validation)):
        box.restore(box.present)
        batch = box.batches(1, data=data.validation.take(rows[:2]))  # type: ignore[union-attr]
        if not math.isfinite(mean_loss(box, batch, training=False)):
            yield _in_data(data.validation, rows, "validation")


def _bad_rows(data: Any) -> list[int]:
    """Where the arrays hold a NaN or an infinity. It may be masked, so this is only a suspicion."""
    tensors = [] if data is None else list(leaves((data.x, data.y)))
    bad = [
        ~t.isfinite().reshape(len(t), -1).all(1).cpu() for t in tensors if not t.sum().isfinite()
    ]
    return torch.stack(bad).any(0).nonzero().flatten().tolist() if bad else []


def _in_data(data: Any, positions: list[int], part: str) -> Finding:
    rows = data.rows[positions].tolist()
    message = f"The {part} data holds NaN or an infinity, in row {quoted(rows, 8)}."
    evidence = {"iteration": None, "stage": "feed", "name": "data", "rows": rows}
    chart = Chart("Rows", Bars(["finite", "not finite"], [len(data) - len(rows), len(rows)]))
    advice = "Fill or drop those values."
    return Finding(
        "non-finite", f"the {part} data", message, advice, evidence, chart, _rank="bad data"
    )


def _failure(case: Case, error: NonFiniteError, suspects: list[int]) -> Finding:
    step, rows = error.step, []
    for tensor in leaves(
        [vars(step).get(field) for field in ("inputs", "targets", "outputs", "losses")]
    ):
        if not rows and tensor.shape[:1] == (step._rows,):
            bad = ~tensor.isfinite().reshape(len(tensor), -1).all(1).cpu()
            rows = (torch.arange(len(bad)) if step.indices is None else step.indices)[bad].tolist()
    message = str(error)
    if error.iteration >= case.iteration:
        message = message.replace(" met ", " meets ", 1)
    in_data = error.stage == "feed"
    if in_data and len(suspects) > len(rows):
        message += f" In all, {len(suspects)} rows of the data hold such values."
    advice = (
        "Fill or drop those values."
        if in_data
        else (
            "If the loss was growing, lower the rate or clip. If not, look there for a log, a root or "
            "a division that can meet zero."
        )
    )
    marks = Line(case.recorded), Rule(x=error.iteration, label="not finite")
    grew = len(case.recorded) > 1 and not abs(case.recorded[-1]) < 10 * abs(case.recorded[0])
    return Finding(
        "non-finite",
        f"{error.name!r}, at the stage {error.stage!r} of step {error.iteration}",
        *(message, advice),
        {
            "iteration": error.iteration,
            "stage": error.stage,
            "name": error.name,
            "rows": rows,
            "step": step,
        },
        case.chart("Loss", *marks),
        mend={"clip": Clip(norm=1.0)} if grew and not (in_data or case.settings["clip"]) else {},
        _rank="" if (grew or error.iteration > case.iteration) and not in_data else "bad data",
        _since=error.iteration,
    )


def generalization(case: Case) -> Iterator[Finding]:
    """Both `nothing-to-learn` and `overfitting`, which share their measurements."""
    if not (case.iteration and case.constants and math.isfinite(case.now.loss)):
        return
    box, data = case.box, case.lab.data
    box.restore(box.present)
    held = sample_of(box, data.validation) if data and data.validation else []
    with torch.no_grad():
        seen, unseen = (
            [box.forward(b, training=False) for b in part] for part in (case.sample, held)
        )
    for head in heads_of(seen[0]):
        if (name := head.name) not in case.constants:
            continue
        # As shares of the constant guess's loss.
        train = min(_mean(seen, name), case.now.losses[name]) / case.constants[name]
        constant = constant_loss(head, unseen) if unseen else math.nan
        val = _mean(unseen, name) / constant if unseen else math.nan
        column = "val_loss" if len(case.now.heads) == 1 else f"val_{name}_loss"
        curve = case.epochs.get(column, np.empty(0)) / constant
        if len(case.now.heads) == 1:
            curve = curve / (seen[0]._shares[name].loss_weight or 1)
        best = float(np.fmin.reduce(curve, initial=val))
        rows = sum(step._rows for step in unseen)
        stuck = train > 1 - LEARNED and not val < 1 - 2 * LEARNED
        by_heart = (
            train < 1 - LEARNED and best > 1 - LEARNED and val > train + LEARNED and rows >= 30
        )
        if case.iteration >= ENOUGH_STEPS and not unseen and DOING_WELL < train <= 1 - LEARNED:
            by_heart = case.experiments and _only_memorizes(case, name, train)
        if case.iteration >= ENOUGH_STEPS and (by_heart or (stuck and not _is_taking_off(case))):
            yield _nothing_to_learn(case, name, train, val, by_heart)
        # Mistakes that are ever surer raise the loss, but only more mistakes are a worse model.
        errs = not error_rate(head, unseen) - error_rate(head, seen) < 0.06 if unseen else False
        gap, risen = val - _mean(seen, name) / case.constants[name], val - best
        lasts = not (curve[-3:] < train + gap / 2).any()
        wide = gap > 0.2 + 1.5 * val / math.sqrt(rows or 1) or (gap > 0.15 and risen > 0.1)
        if errs and lasts and wide and train < 0.6 * min(val, 1.2):
            yield _overfitting(case, name, train * case.constants[name], val * constant, curve)


def _mean(steps: list[Any], name: str) -> float:
    losses = [step.output_losses[name].item() for step in steps]
    return float(np.average(losses, weights=[step._rows for step in steps]))


def _is_taking_off(case: Case) -> bool:
    """Many runs idle near the constant guess for a while, and then fall."""
    return (
        case.experiments
        and case.trial(case.now).losses[-1]
        < min(case.trial(case.now).losses[0], case.constant) - 3 * LEARNED * case.scale
    )


def _only_memorizes(case: Case, name: str, train: float) -> bool:
    """With no validation data: train again without some batches, and see if those gain anything."""
    box, start = case.box, case.start
    kept: list[Batch] = case.pool[: len(case.pool) * 3 // 4]
    held = case.pool[len(kept) :]
    if start is None or not kept:
        return False
    box.restore(start.state)
    with torch.no_grad():
        steps = [box.forward(batch) for batch in held]
    constant, least = (
        constant_loss(next(h for h in heads_of(steps[0]) if h.name == name), steps),
        math.inf,
    )
    for done, batch in zip(range(1, min(case.iteration, 400) + 1), itertools.cycle(kept)):
        if box.train(batch) is None:
            return False
        if (
            done % 20 == 0
            and (least := min(least, mean_loss(box, held, name))) < (1 - LEARNED / 3) * constant
        ):
            return False
    fitted = 1 - mean_loss(box, kept[:16], name) / case.constants[name]
    return fitted > min(2 * LEARNED, 1 - train) and least < math.inf


def _nothing_to_learn(case: Case, name: str, train: float, val: float, by_heart: bool) -> Finding:
    constant = case.constants[name]
    message = (
        f"After {case.iteration} steps the loss is {number(train * constant)}, and a constant guess "
        f"that ignores the inputs has {number(constant)}."
    )
    if by_heart:
        message += " All of that gain is learned by heart: rows that were held out never gained."
    advice = (
        "Check that each target still belongs to its input, and that the inputs hold the answer. "
        "lk.probes.overfit_batch(lab) tells whether the model can learn at all."
    )
    evidence = {"loss": train * constant, "constant": constant, "validation_share": val}
    rank = "memorized" if by_heart and train < 0.3 else ""
    chart = _curves(case) if by_heart else case.chart("Loss", Line(case.recorded))
    return Finding(
        "nothing-to-learn", f"output {name!r}", message, advice, evidence, chart, _rank=rank
    )


def _overfitting(case: Case, name: str, train: float, val: float, curve: np.ndarray) -> Finding:
    best = int(case.epochs["iteration"][np.nanargmin(curve)]) if np.isfinite(curve).any() else None
    message = (
        f"The loss is {number(train)} on the training rows, but {number(val)} on the validation "
        "rows: the model has learned much that holds for the training rows alone."
    )
    advice = "Get more data, or add dropout or weight decay."
    if best is not None and best < 0.8 * case.iteration:
        advice = (
            f"Go back to the best epoch with lab.rewind({best}), or use lk.EarlyStopping. {advice}"
        )
    mend = {}
    if case.lr:  # enough to forget a weight within a few hundred steps
        mend["regularization"] = [
            *case.settings["regularization"],
            WeightDecay(float(f"{0.01 / case.lr:.1g}")),
        ]
    return Finding(
        "overfitting",
        f"output {name!r}",
        *(message, advice, {"loss": train, "val_loss": val, "best_iteration": best}, _curves(case)),
        mend=mend,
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
