"""A validation split that keeps each class's share."""

from __future__ import annotations

import numpy as np


def stratified_split(strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """True for the validation rows. `strata` numbers the groups; each keeps a training row."""
    random = np.random.default_rng(seed)
    _, strata, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    due = sizes * fraction
    quotas = np.minimum(due.astype(np.int64), sizes - 1)
    # The rows that rounding down left over go to the groups that lost most by it.
    spare = max(1, round(len(strata) * fraction)) - quotas.sum()
    order = np.lexsort((random.random(len(sizes)), quotas - due))
    quotas[order[(quotas < sizes - 1)[order]][:spare]] += 1

    shuffled = random.permutation(len(strata))
    grouped = shuffled[np.argsort(strata[shuffled], kind="stable")]
    rank_in_group = np.arange(len(strata)) - np.repeat(sizes.cumsum() - sizes, sizes)
    held_out = np.zeros(len(strata), dtype=bool)
    held_out[grouped] = rank_in_group < np.repeat(quotas, sizes)
    return held_out
