"""The user's data, of which the playground shows two columns at a time."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from labkit.charts.colors import SERIES
from labkit.data.data import Data
from labkit.data.naming import with_names
from labkit.engine.patterns import unknown

STD = 2.5  # the standard deviation that a column is given: about that of the built-in shapes


class OwnData:
    """A copy of all the rows, of which the first `trained` are those that were not held out.

    `y` holds class numbers (rows,) if there are `classes`, and else standardized values (rows, 1).
    """

    def __init__(self, given: object, target: str | None = None) -> None:
        data = _as_data(given, target)
        parts = [part for part in (data, data.validation) if part is not None]
        for part in parts:
            _check_shapes(part, data)
        self.trained, self.batch_size, self.shuffle = len(data), data.batch_size, data.shuffle
        x = torch.cat([part.x.detach().cpu() for part in parts]).double().numpy()
        y = torch.cat([part.y.detach().cpu().reshape(-1) for part in parts])
        if not (np.isfinite(x).all() and y.isfinite().all()):
            raise ValueError("The data holds NaN or an infinity. Fill or drop those rows first.")
        names = list(map(str, data.features or [f"x{i + 1}" for i in range(x.shape[1])]))
        if len(set(names)) != x.shape[1]:
            raise ValueError(f"data.features must name each of the {x.shape[1]} columns once.")
        self.columns = {
            name: torch.tensor(_in_own_units(values, name, parts), dtype=torch.float32)
            for name, values in zip(names, x.T)
            if np.ptp(values[: self.trained]) > 0
        }
        if len(self.columns) < 2:
            raise ValueError(
                f"The playground needs two columns that vary, but the data has {len(self.columns)}."
            )
        self.y, self.classes = _targets(y, data.classes, self.trained)
        weights = [
            torch.ones(len(part)) if part.sample_weight is None else part.sample_weight.reshape(-1)
            for part in parts
        ]
        weighted = any(part.sample_weight is not None for part in parts)
        self.sample_weight = torch.cat([w.cpu().float() for w in weights]) if weighted else None

    @property
    def is_split(self) -> bool:
        return self.trained < len(self.y)

    def pair(self, columns: Sequence[str]) -> tuple[str, ...]:
        """These two columns; if none are named, the first two that make more than stripes."""
        if not columns:
            ranked = sorted(self.columns, key=lambda name: len(self.columns[name].unique()) < 10)
            return tuple(ranked[:2])
        for name in columns:
            if name not in self.columns:
                raise unknown("column", name, self.columns)
        if len(columns) != 2:
            raise ValueError(f"columns must name two columns, not {len(columns)}.")
        return tuple(columns)

    def x(self, columns: Sequence[str]) -> Tensor:
        return torch.stack([self.columns[name] for name in columns], dim=1)

    def scaling(self, columns: Sequence[str]) -> tuple[list[float], list[float]]:
        """The centre and the unit of each column, with no more digits than matter."""
        x = self.x(columns)[: self.trained].double()
        units = [float(f"{std / STD:.3g}") or 1.0 for std in x.std(dim=0).tolist()]
        digits = [2 - math.floor(math.log10(unit)) for unit in units]
        return list(map(round, x.mean(dim=0).tolist(), digits)), units

    def data(self, columns: Sequence[str], validation: float | None, seed: int, size: int) -> Data:
        x, weights = self.x(columns), self.sample_weight
        split = partial(Data, batch_size=size, shuffle=self.shuffle, split_seed=seed)
        data = split(x, self.y, sample_weight=weights, validation=validation)
        if validation is None and self.is_split:
            held_out = data.take(slice(self.trained, None))
            data = data.take(slice(self.trained))
            data.validation = held_out
        return with_names(data, features=columns, classes=self.classes)


def _as_data(given: object, target: str | None) -> Data:
    if target is not None:
        if isinstance(given, Data | tuple):
            raise ValueError("target names a column of a table. This data already has its targets.")
        return Data.from_table(given, target)
    if isinstance(given, tuple | list) and len(given) == 2:
        return Data(*given)
    if not isinstance(given, Data):
        raise TypeError(
            f"The playground takes the name of a shape, lk.Data, (x, y) or a table, but got a "
            f"{type(given).__name__} alone. With a table, name the column to predict: target=..."
        )
    return given


def _check_shapes(part: Data, data: Data) -> None:
    if not isinstance(part.x, Tensor) or not isinstance(part.y, Tensor):
        raise ValueError(
            "The playground draws every row, so it needs one array of inputs and one of targets, "
            "as in lk.Data(x, y). For loaders and several inputs or targets, use lk.Lab."
        )
    if part.x.ndim != 2 or part.x.shape[1:] != data.x.shape[1:]:
        raise ValueError(
            f"The playground needs x of shape (rows, columns), but got {tuple(part.x.shape)}. "
            "Pick or compute two columns."
        )
    if part.y.numel() != len(part):
        raise ValueError(
            f"The playground needs one class number or value for each row, but y has the shape "
            f"{tuple(part.y.shape)}. For one-hot rows, pass y.argmax(1)."
        )
    if part.mask is not None:
        raise ValueError("The playground has no masks. Pass only the rows that count: data.take().")


def _in_own_units(values: np.ndarray, name: str, parts: Sequence[Data]) -> np.ndarray:
    """A table's column as it was before scaling. Its gaps stay filled."""
    if not all(part.table is not None and name in part.table for part in parts):
        return values
    if any(part.table[name].dtype.kind not in "fiu" for part in parts):
        return values
    raw = np.concatenate([part.table[name].to_numpy(float, na_value=np.nan) for part in parts])
    known = np.isfinite(raw)
    order = np.argsort(values[known])
    return np.where(known, raw, np.interp(values, values[known][order], raw[known][order]))


def _targets(y: Tensor, classes: Sequence[object] | None, trained: int) -> tuple[Tensor, list[str]]:
    """The targets and their class names. Whole numbers are classes, as is what has names."""
    if y.is_floating_point() and not classes:
        known = y[:trained].double()
        return ((y - known.mean()) / (known.std(correction=0) or 1)).float()[:, None], []
    found, numbers = y.long().unique(return_inverse=True)
    if not 2 <= len(found) <= len(SERIES):
        raise ValueError(
            f"The playground tells 2 to {len(SERIES)} classes apart, but y has {len(found)}. "
            "If y holds amounts, pass it as floats."
        )
    named = dict(enumerate(classes or ()))
    return numbers, [str(named.get(number, number)) for number in found.tolist()]
