"""Two things to play with: a point-and-click network, and updaters racing on a surface."""

from labkit.playground.playing import playground
from labkit.playground.racing import race

__all__ = ["playground", "race"]
