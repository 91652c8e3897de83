"""The charts of a sweep: curves with a band over seeds, and a heat map of two settings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from labkit.analysis.sweeps.trial import Ranking, Trial, over_seeds, places, varied
from labkit.charts import Band, Chart, Image, Line, Points, Text
from labkit.charts.colors import SERIES
from labkit.charts.marks import Mark
from labkit.charts.recipes import spans_decades

MAX_COLORED = len(SERIES) - 2  # settings with a colour and a name; the others are grey
MAX_CELLS = 12  # along a side of a heat map of numbers; more are drawn as points
MAX_DOTS = 12
MAX_POINTS = 200  # of a grey curve


def curves(trials: Sequence[Trial], column: str, ranking: Ranking) -> Chart:
    """For each setting the mean over seeds, in a band from the lowest seed to the highest."""
    settings, telling = over_seeds(trials), varied(trials)
    drawn = {n: rows for n, runs in enumerate(settings) if len(rows := _curves_of(runs, column))}
    named = list(drawn)
    crowded = len(settings) > MAX_COLORED
    if crowded:
        scores = {n: ranking.sign * _mean(settings[n], ranking.name) for n in named}
        named = sorted(named, key=lambda n: np.nan_to_num(scores[n], nan=math.inf))[:MAX_COLORED]

    marks: list[Mark] = []
    for number in drawn.keys() - set(named):
        mean = drawn[number].mean(0)
        shown = np.unique(np.linspace(0, len(mean) - 1, MAX_POINTS).astype(int))
        marks.append(Line(shown + 1, mean[shown], color="gray", opacity=0.3, width=1, gaps=True))
    for rank, number in enumerate(named):
        rows, color = drawn[number], rank if crowded else number
        epochs, label = np.arange(rows.shape[1]) + 1, settings[number][0].describe(telling)
        if len(rows) > 1:
            marks.append(Band(epochs, rows.min(0), rows.max(0), color=color))
        dots = len(epochs) <= MAX_DOTS
        marks.append(Line(epochs, rows.mean(0), color=color, label=label, dots=dots))

    notes = ["Mean and range over seeds."] * any(len(rows) > 1 for rows in drawn.values())
    notes += [f"The best {len(named)} of {len(settings)} are named."] * (len(drawn) > len(named))
    if broken := sum(trial.error is not None for trial in trials):
        notes.append(f"Left out: {broken} diverged or failed.")
    note = " ".join(notes) if drawn else "No epoch has ended."
    longest = max((rows.shape[1] for rows in drawn.values()), default=0)
    ticks = {epoch: epoch for epoch in range(1, longest + 1)} if longest <= 6 else None
    log = "acc" not in column and spans_decades(*drawn.values())
    return Chart(column, marks, x="epoch", log_y=log, x_ticks=ticks, note=note, width=1.5)


def heat_map(trials: Sequence[Trial], x: str, y: str, column: str) -> Chart:
    """The last value of a metric, as the mean over the runs that have each pair of settings."""
    trials = [trial for trial in trials if x in trial.settings and y in trial.settings]
    (across, columns), (down, rows) = places(trials, x), places(trials, y)
    results: dict[tuple[int, int], list[Trial]] = {}
    for trial, row, place in zip(trials, rows, columns):
        results.setdefault((row, place), []).append(trial)
    means = {cell: _mean(runs, column) for cell, runs in results.items()}
    max_runs = max(map(len, results.values()), default=0)
    note = (
        f"At the last epoch; the mean of up to {max_runs} runs."
        if max_runs > 1
        else "At the last epoch."
    )
    limits = _limits(list(means.values()))

    numbers = all(isinstance(trial.settings[name], Real) for trial in trials for name in (x, y))
    if numbers and max(len(across), len(down)) > MAX_CELLS:  # as after a random search
        xs, ys = (np.array([r[0].settings[n] for r in results.values()], float) for n in (x, y))
        values = np.array(list(means.values()))
        good, names = np.isfinite(values), [r[0].describe((x, y)) for r in results.values()]
        labels = [name for name, finite in zip(names, good) if finite]
        marks: list[Mark] = [
            Points(xs[good], ys[good], values=values[good], limits=limits, size=12, names=labels),
            Points(xs[~good], ys[~good], hollow=True, color="gray", size=12),
        ]
        note += f" Dark is {limits[0]:.3g} and yellow {limits[1]:.3g}; hollow has no result."
        log_x, log_y = spans_decades(xs), spans_decades(ys)
        return Chart(column, marks, x=x, y=y, note=note, height=1.3, log_x=log_x, log_y=log_y)

    grid = np.full((len(down), len(across)), np.nan)
    for cell, mean in means.items():
        grid[cell] = mean
    marks = [Image(grid, annotate=True, limits=limits, label=column)]
    for (row, place), runs in results.items():
        if not math.isfinite(means[row, place]):
            marks.append(Text(place, row, runs[0].status, color="muted", size=9))
    return Chart(column, marks, x=x, y=y, x_ticks=across, y_ticks=down, note=note, height=1.3)


def _curves_of(runs: Sequence[Trial], column: str) -> np.ndarray:
    """[runs, epochs]: the epochs that all the runs have, of those that have come furthest."""
    found = [curve for run in runs if run.error is None and len(curve := run.curve(column))]
    ended = [run.curve(column) for run in runs if run.finished and len(run.curve(column))]
    found = ended or found
    length = min(map(len, found), default=0)
    return np.array([curve[:length] for curve in found])


def _mean(runs: Sequence[Trial], column: str) -> float:
    values = [value for run in runs if not math.isnan(value := run.last(column))]
    return sum(values) / len(values) if values else math.nan


def _limits(values: Sequence[float]) -> tuple[float, float]:
    """The ends of the colour scale, without the outliers of runs that blew up."""
    finite = np.array([value for value in values if math.isfinite(value)] or [0.0])
    low, high = np.quantile(finite, [0.25, 0.5], method="lower")
    usual = finite[finite <= high + 50 * max(high - low, abs(high))]
    return float(usual.min()), float(usual.max())
