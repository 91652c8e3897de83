"""What a sweep returns: its table, its labs and its plots."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from html import escape
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from labkit.analysis.callbacks import directions, guess_sign, sign_for, sign_of
from labkit.analysis.sweeps import plots
from labkit.analysis.sweeps.trial import (
    FAILED,
    TOGETHER,
    Ranking,
    Trial,
    identity,
    metric_names,
    over_seeds,
    varied,
)
from labkit.charts import Chart, figure
from labkit.engine.patterns import unknown

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MAX_ROWS_SHOWN = 10
MAX_REASONS_SHOWN = 6


class Sweep:
    """The runs of `lk.sweep`. `result[i]` is the lab of row `i` in the table.

    The table and the plots show the runs as the sweep left them, whatever their labs do later.

    >>> def build(lr):
    ...     return lk.Lab(nn.Linear(2, 1), lab.data, loss="mse", updater=lk.SGD(lr))
    >>> result = lk.sweep(build, {"lr": [0.01, 0.1]}, epochs=2, progress=False)
    >>> len(result), result[0].epoch, result.lab(lr=0.1) is result.best
    (2, 2, True)
    >>> result.summary["lr"].tolist(), result.errors
    ([0.1, 0.01], {})
    >>> result.plot("val_loss").axes[0].get_title(loc="left")
    'val_loss'
    """

    def __init__(self, trials: Sequence[Trial], by: str | None, mode: str | None) -> None:
        self._trials, self._by = trials, by
        self._sign = sign_of(mode)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each run: its settings, the metrics of its last epoch, and how it went.

        `status` is "done", "diverged", "failed", "interrupted" or "not started". `way` is "vmap"
        or "in turn", and `why` gives the reason. A column that has a setting's name ends in "_1".
        """
        names, rows = metric_names(self._trials), []
        for trial in self._trials:
            outcome = {name: trial.last(name) for name in names} | {
                "epochs": trial.epochs.length,
                "status": trial.status,
                "way": trial.way,
                "why": trial.why,
                "error": "" if trial.error is None else _describe_error(trial.error),
            }
            rows.append((trial, outcome))
        return self._frame(rows, self._setting_names()).rename_axis("run")

    @property
    def summary(self) -> pd.DataFrame:
        """A row for each setting, best first: the mean and the deviation of its finished seeds."""
        names, rows = metric_names(self._trials), []
        for runs in over_seeds(self._trials):
            done = [run for run in runs if run.finished]
            outcome: dict[str, float] = {"runs": len(done)}
            for name in names:
                values = np.array([run.last(name) for run in done])
                with np.errstate(all="ignore"):
                    outcome[name] = values.mean() if done else math.nan
                    outcome[f"{name}_std"] = values.std(ddof=1) if len(done) > 1 else math.nan
            rows.append((runs[0], outcome))
        by, sign = self._ranking()
        rows.sort(key=lambda row: _nan_last(sign * row[1].get(by, math.nan)))
        return self._frame(rows, [name for name in self._setting_names() if name != "seed"])

    @property
    def best(self) -> Any:
        """The lab of the run that ended best. An interrupted one counts only if none finished."""
        return self._best().lab

    @property
    def best_settings(self) -> dict[str, Any]:
        """The settings that `best` was built from."""
        return dict(self._best().settings)

    @property
    def errors(self) -> dict[int, Exception]:
        """What ended each run that diverged or failed, by row. Raise one to see where."""
        return {n: trial.error for n, trial in enumerate(self._trials) if trial.error is not None}

    def lab(self, /, **settings: object) -> Any:
        """The lab of the one run that has these settings."""
        for name in settings:
            self._check_setting(name)
        wanted = {(name, identity(value)) for name, value in settings.items()}
        rows = [
            number
            for number, trial in enumerate(self._trials)
            if wanted <= {(name, identity(value)) for name, value in trial.settings.items()}
        ]
        if len(rows) != 1:
            mend = "Name more of them" if rows else "Copy them from the table"
            raise ValueError(
                f"{len(rows)} runs have these settings. {mend}, or take a row: result[0]."
            )
        return self[rows[0]]

    def plot(self, *columns: str) -> Figure:
        """Plot metrics by epoch: for each setting the mean over seeds, in a min-max band."""
        for column in columns:
            self._check_metric(column)
        return figure(self._charts(columns))

    def heatmap(
        self, x: str | None = None, y: str | None = None, column: str | None = None
    ) -> Figure:
        """Plot a metric's last value over two settings, averaged over seeds and other settings.

        By default these are the first two settings that vary, and the metric that ranks the runs.
        """
        spare = (name for name in varied(self._trials) if name not in (x, y))
        x, y = x or next(spare, None), y or next(spare, None)
        if x is None or y is None or x == y:
            raise ValueError(
                f"A heat map takes two of the settings {self._setting_names()}, as in "
                "heatmap('lr', 'width'). For one setting use plot()."
            )
        self._check_setting(x)
        self._check_setting(y)
        self._check_metric(column := column or self._ranking().name)
        return figure(plots.heat_map(self._trials, x, y, column))

    def __len__(self) -> int:
        return len(self._trials)

    def __iter__(self) -> Iterator[Any]:
        """The labs, in the order of the table. A run that could not be built gives None."""
        return (trial.lab for trial in self._trials)

    def __getitem__(self, row: int) -> Any:
        if not isinstance(row, (int, np.integer)):
            raise TypeError(
                "result[row] takes a row of the table. By settings: result.lab(lr=0.1)."
            )
        if not -len(self) <= row < len(self):
            raise IndexError(f"There is no run {row}: they go from 0 to {len(self) - 1}.")
        trial = self._trials[row]
        if trial.lab is None:
            cause = (
                "the sweep was interrupted" if trial.error is None else _describe_error(trial.error)
            )
            raise ValueError(f"Run {row} has no lab, as it was not built: {cause}") from trial.error
        return trial.lab

    def __repr__(self) -> str:
        return "\n".join(self._report())

    def _repr_html_(self) -> str:
        heading, *lines = map(escape, self._report())
        order = [self._trials.index(trial) for trial in self._ranked()]
        table = self.table.iloc[order[:MAX_ROWS_SHOWN], :-2]  # the lines above give the reasons
        rest = len(order) - len(table)
        more = f"<small>Best first; {rest} more in <code>.table</code>.</small>" if rest else ""
        cells = table.to_html(float_format="{:.3g}".format, na_rep="", border=0)
        return f"<p><b>{heading}</b><br>{'<br>'.join(lines)}</p>{cells}{more}"

    def _report(self) -> list[str]:
        trials, name = self._trials, self._ranking().name
        lines = [f"Sweep of {_runs(len(trials))}: {self._statuses()}."]
        if not math.isnan((best := self._ranked()[0]).last(name)):
            run = f"run {trials.index(best)} ({best.describe(best.labels)})".removesuffix(" ()")
            lines.append(f"Best {name}: {best.last(name):.3g}, in {run}.")
        ways = Counter((trial.way, trial.why) for trial in trials if trial.lab and trial.why)
        if together := sum(count for (way, _), count in ways.items() if way == TOGETHER):
            lines.append(f"{_runs(together)} together, under vmap: they share an architecture.")
        alone = [f"{_runs(n)} in turn. {why}" for (way, why), n in ways.items() if way != TOGETHER]
        failures = Counter(
            _describe_error(t.error) for t in trials if t.error and t.status == FAILED
        )
        errors = [f"{_runs(n)} failed. {error.splitlines()[0]}" for error, n in failures.items()]
        return lines + alone[:MAX_REASONS_SHOWN] + errors[:MAX_REASONS_SHOWN]

    def _statuses(self) -> str:
        counts = Counter(trial.status for trial in self._trials)
        return ", ".join(f"{count} {status}" for status, count in counts.most_common())

    def _progress(self) -> str:
        ended = sum(trial.finished or trial.error is not None for trial in self._trials)
        broken = f", {len(self.errors)} diverged or failed" if self.errors else ""
        return f"{self._share_done():.0%} of {_runs(len(self))}: {ended} ended{broken}"

    def _share_done(self) -> float:
        ended = [t.finished or t.error is not None or t.share_done for t in self._trials]
        return sum(ended) / len(ended)

    def _charts(self, columns: Sequence[str] = ()) -> list[Chart]:
        """By default: the training loss, and the metric that ranks the runs."""
        ranking = self._ranking()
        columns = columns or list(dict.fromkeys(["loss", ranking.name]))
        return [plots.curves(self._trials, column, ranking) for column in columns]

    def _find_direction(self) -> None:
        """Take the direction from the first lab that has the metric, unless `mode` gave it."""
        if self._by is None or self._sign is not None:
            return
        for trial in self._trials:
            rises = {}
            with suppress(Exception):  # a run that fails says so when it trains
                rises = directions(trial.lab, self._by)
            if self._by in rises:
                self._sign = sign_for(self._by, rises[self._by])
                return
        self._sign = guess_sign(self._by)  # no lab has it, which `best` reports

    def _ranking(self) -> Ranking:
        validated = any("val_loss" in trial.epochs.arrays for trial in self._trials)
        return Ranking(self._by or ("val_loss" if validated else "loss"), self._sign or 1)

    def _ranked(self) -> list[Trial]:
        name, sign = self._ranking()

        def rank(trial: Trial) -> tuple[bool, bool, float]:
            value = sign * trial.last(name)
            return math.isnan(value), not trial.finished, _nan_last(value)

        return sorted(self._trials, key=rank)

    def _best(self) -> Trial:
        name, best = self._ranking().name, self._ranked()[0]
        self._check_metric(name)
        if math.isnan(best.last(name)):
            raise ValueError(
                f"No run has a result to rank ({self._statuses()}). See .table and .errors."
            )
        return best

    def _setting_names(self) -> list[str]:
        return list(dict.fromkeys(name for trial in self._trials for name in trial.settings))

    def _check_setting(self, name: str) -> None:
        if name not in self._setting_names():
            raise unknown("setting", name, self._setting_names())

    def _check_metric(self, name: str) -> None:
        if (names := metric_names(self._trials)) and name not in (*names, "lr"):
            raise unknown("metric", name, names)

    def _frame(
        self, rows: Sequence[tuple[Trial, Mapping[str, object]]], names: list[str]
    ) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(
            {name: _cell(trial, name) for name in names}
            | {name + "_1" * (name in names): value for name, value in outcome.items()}
            for trial, outcome in rows
        )


def _cell(trial: Trial, name: str) -> object:
    """A setting as it is; or as text, if it is an object that would show its address."""
    value = trial.settings.get(name)
    return value if _is_plain(value) else trial.labels[name]


def _is_plain(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (Real, str))


def _nan_last(value: float) -> float:
    return math.inf if math.isnan(value) else value


def _runs(count: int) -> str:
    return f"{count} run{'s' * (count != 1)}"


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
