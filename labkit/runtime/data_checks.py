"""What the settings need to know about the training data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from labkit.data.batches import Batch, take_rows
from labkit.data.cursors import Cursor
from labkit.data.data import Data
from labkit.data.trees import leaves

MAX_LABELS = 2**20  # checked at once, since a check widens them


def all_targets(data: Data | None, cursor: Cursor) -> Iterable[Batch]:
    """The targets and masks of all the data, with no inputs where those can be left out."""
    if data is not None and data.x is not None:
        labels, rows = (data.y, data.mask), len(data)
        size = max(1, MAX_LABELS * rows // (sum(t.numel() for t in leaves(labels)) or 1))
        pieces = (take_rows(labels, slice(at, at + size), rows) for at in range(0, rows, size))
        return (Batch(None, y, None, mask) for y, mask in pieces)
    if not cursor.replayable:
        raise ValueError(
            "class_weight='balanced' counts the classes first, and that would use up this "
            "iterator. Give the weights as a dict."
        )
    return cursor.every_batch()


def with_class_numbers(class_weight: object, data: Data | None) -> Any:
    """Class weights given by the names in `data.classes`, by number."""
    classes = getattr(data, "classes", None)
    if not isinstance(class_weight, Mapping) or not isinstance(classes, (list, tuple)):
        return class_weight
    numbers = {c: i for i, c in enumerate(classes) if isinstance(c, str) and not c.isdigit()}
    return {numbers.get(key, key): weight for key, weight in class_weight.items()}
