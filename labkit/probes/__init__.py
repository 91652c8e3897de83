"""Instruments that read a lab. None of them changes the run, and each result has a `plot()`.

>>> lk.probes.overfit_batch(lab).passed
True
"""

from labkit.probes.diagnosis import alerts, diagnose
from labkit.probes.gradients import sample_gradients, term_gradients
from labkit.probes.hessian import curvature
from labkit.probes.rates import find_lr
from labkit.probes.sanity import overfit_batch, sees_future
from labkit.probes.slices import along_update, landscape

__all__ = [
    "alerts",
    "along_update",
    "curvature",
    "diagnose",
    "find_lr",
    "landscape",
    "overfit_batch",
    "sample_gradients",
    "sees_future",
    "term_gradients",
]
