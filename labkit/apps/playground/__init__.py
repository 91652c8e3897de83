"""Two things to play with: a point-and-click network, and updaters racing on a surface."""

from labkit.apps.playground.playing import playground
from labkit.apps.playground.racing import race

__all__ = ["playground", "race"]
