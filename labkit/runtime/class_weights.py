"""The `class_weight` setting, checked and made into a table for each output."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Integral

import torch
from torch import Tensor

from labkit.engine.losses import Loss, is_binary
from labkit.engine.patterns import check_number
from labkit.engine.step import Pair
from labkit.engine.weighting import class_weights_of
from labkit.runtime.pairs import mismatch, require


class ClassWeights:
    """A weight for each class, looked up by the class of each target."""

    def __init__(self, given: object, name: str, balance: Callable[..., dict[int, float]]) -> None:
        self.balance = balance if isinstance(given, str) and given == "balanced" else None
        given = {} if self.balance else given
        if hasattr(given, "tolist"):
            given = given.tolist()
        if isinstance(given, (list, tuple)):
            given = dict(enumerate(given))
        if not isinstance(given, Mapping):
            raise ValueError(
                f"class_weight must be 'balanced' or a dict such as {{0: 1, 1: 5}}, not {given!r}."
            )
        if odd := [key for key in given if not isinstance(key, Integral) or int(key) < -1]:
            raise ValueError(
                f"class_weight has the keys {odd}, but classes are the integers from 0, as in "
                "{0: 1, 1: 5}. For several outputs, give such a dict under each output's name."
            )
        for key, weight in given.items():
            check_number(weight, f"The weight of class {key}", scheduled=False)
        self.name, self.weights = name, {int(key): float(w) for key, w in given.items()}
        self._tables: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}

    def __call__(self, loss: Loss, pair: Pair) -> Tensor:
        output, target, _ = pair
        if loss.kind == "values" and output.ndim > 1 and output.shape[-1] > 1:
            self._require_labels((target >= 0) & (target <= 1), pair)
        if not isinstance(target, Tensor) or not isinstance(output, Tensor):
            raise ValueError(f"class_weight needs a tensor of labels for {self.name!r}.")
        binary = is_binary(loss, output)
        if binary and loss.kind in ("values", "any"):
            self._require_labels((target == 0) | (target == 1), pair)
        table = self.table(loss, output)
        if not binary and target.shape != output.shape and target.is_floating_point():
            raise mismatch(self.name, output, target, "class_weight needs labels or one-hot rows.")
        return class_weights_of(loss, pair, table)

    def _require_labels(self, valid: Tensor, pair: Pair) -> None:
        expected = f"class_weight needs class labels for {self.name!r} (give a dict by output name)"
        require(valid, pair.mask, pair.target, expected)

    def table(self, loss: Loss, like: Tensor) -> Tensor:
        """The weight of each class of an output `like` this one."""
        classes = 2 if is_binary(loss, like) else like.shape[loss.class_axis]
        key = (classes, like.dtype, like.device)
        if key not in self._tables:
            weights = self.balance(self.name, loss, like) if self.balance else self.weights
            if loss.kind == "signs":
                weights = {max(label, 0): weight for label, weight in weights.items()}
            if odd := [label for label in weights if not 0 <= label < classes]:
                raise ValueError(
                    f"class_weight has the keys {odd}, but output {self.name!r} has {classes} "
                    f"classes, from 0 to {classes - 1}."
                )
            values = [weights.get(label, 1.0) for label in range(classes)]
            self._tables[key] = torch.tensor(values, dtype=like.dtype, device=like.device)
        return self._tables[key]
