"""Names for a ready-made data set's features and classes."""

from __future__ import annotations

from collections.abc import Sequence

from labkit.data.data import Data


def with_names(data: Data, *, features: Sequence[str] = (), classes: Sequence[str] = ()) -> Data:
    for part in (data, data.validation):
        if part is not None:
            part.features, part.classes = list(features) or None, list(classes) or None
    return data
