"""Small grey images with labels."""

from __future__ import annotations

import numpy as np

from labkit.data.data import Data


def digits(*, batch_size: int = 32, validation: float | None = 0.2, split_seed: int = 0) -> Data:
    """1,797 handwritten digits as 1x8x8 images from 0 to 1. Needs no network.

    By Alpaydin and Kaynak (UCI Machine Learning Repository), as shipped with scikit-learn.

    >>> data = lk.datasets.digits()
    >>> data.x.shape[1:], len(data) + len(data.validation)
    (torch.Size([1, 8, 8]), 1797)
    """
    from sklearn.datasets import load_digits

    source = load_digits()
    data = Data(
        (source.images[:, None] / 16).astype(np.float32),
        source.target.astype(np.int64),
        batch_size=batch_size,
        validation=validation,
        split_seed=split_seed,
    )
    for part in (data, data.validation):
        if part is not None:
            part.classes = list("0123456789")
    return data
