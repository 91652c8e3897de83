"""Ready-made data sets. Each docstring gives the credit, and says if it needs a download."""

from labkit.data.classics import breast_cancer, diabetes, penguins, wine
from labkit.data.images import digits, fashion_mnist, mnist
from labkit.data.sequences import names, running_sum
from labkit.data.toys import bumps, circle, gaussians, moons, plane, spiral, xor
from labkit.data.treebanks import treebank

__all__ = [
    "breast_cancer",
    "bumps",
    "circle",
    "diabetes",
    "digits",
    "fashion_mnist",
    "gaussians",
    "mnist",
    "moons",
    "names",
    "penguins",
    "plane",
    "running_sum",
    "spiral",
    "treebank",
    "wine",
    "xor",
]
