"""The average stage: the averaged parameters against the raw ones, on held-out rows."""

from __future__ import annotations

from functools import partial
from time import process_time

from labkit.charts import Chart
from labkit.engine.step import Step
from labkit.journal.sandbox import is_large
from labkit.journal.view import RunView
from labkit.ui.panels import by_layer, verdicts
from labkit.ui.panels.curves import title_of
from labkit.ui.panels.panel import NothingToShow
from labkit.ui.panels.steps import trail_of
from labkit.ui.panels.timeline import needs_log

MAX_ROWS = 2048
LARGE_MODEL_BATCHES = 8
SAMPLES = 24
MAX_METRICS = 3


def average(lab: RunView) -> list[Chart]:
    """The average lags at first. Once training only jitters, it should be smoother and better."""
    if lab.settings["average"] is None:
        raise NothingToShow("This lab keeps no average. Try lab.set(average=lk.Average(0.99)).")
    data, which = verdicts.held_out(lab)
    if data.rows is not None:
        limit = LARGE_MODEL_BATCHES * (data.batch_size or MAX_ROWS) if is_large(lab) else MAX_ROWS
        whole, data = len(data), verdicts.some_rows(data, min(limit, MAX_ROWS))
        which = f"{len(data):,} {which} rows" if whole > len(data) else which

    def measure(step: Step | None = None) -> dict[str, dict[str, float]]:
        return {"raw": lab.evaluate(data, averaged=False), "averaged": lab.evaluate(data)}

    started = process_time()
    now = measure()
    trail = trail_of(lab, "average", SAMPLES)
    found = trail.fill(lab, measure, process_time() - started)
    # A traced step is measured once it is done.
    found = {iteration + 1: value for iteration, value in found.items()} | {lab.iteration: now}
    sampled = trail.sampled(lab, found, None, now)  # type: ignore[arg-type]  # it reads no step
    charts = []
    for name in [name for name in now["raw"] if name != "penalty"][:MAX_METRICS]:
        curve = sampled.pick(partial(_metric, name))
        note = ", ".join(f"{kind} {value:.3g}" for kind, value in curve.now.items())
        values = [value for both in curve.values for value in both.values()]
        log = "accuracy" not in name and needs_log(values, ratio=10)  # the gap opens late
        charts.append(
            by_layer.over_time(lab, f"{title_of(name)} on {which}", curve, note=note, log=log)
        )
    return charts


def _metric(name: str, both: dict[str, dict[str, float]]) -> dict[str, float]:
    """One metric, raw and averaged. It is absent from before it was added."""
    return {kind: metrics[name] for kind, metrics in both.items() if name in metrics}
