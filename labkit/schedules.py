"""Schedules: functions of `(iteration, epoch)`, for a rate, a coefficient or a loss weight."""

from labkit.engine.schedules import Cosine, Exponential, OneCycle, Piecewise, Warmup

__all__ = ["Cosine", "Exponential", "OneCycle", "Piecewise", "Warmup"]
