"""What can be chosen in the playground, and some sets of choices that are worth trying."""

from collections.abc import Collection
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from torch import nn

from labkit import datasets
from labkit.data.data import whole_number
from labkit.engine.patterns import as_list, unknown
from labkit.engine.regularizers import L1
from labkit.engine.updaters import SGD, Adam


class Feature(NamedTuple):
    label: str
    code: str


FEATURES = {
    "x1": Feature("x₁", "x1"),
    "x2": Feature("x₂", "x2"),
    "x1^2": Feature("x₁²", "x1 * x1"),
    "x2^2": Feature("x₂²", "x2 * x2"),
    "x1*x2": Feature("x₁x₂", "x1 * x2"),
    "sin(x1)": Feature("sin x₁", "x1.sin()"),
    "sin(x2)": Feature("sin x₂", "x2.sin()"),
}
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "sigmoid": nn.Sigmoid,
    "linear": nn.Identity,
}
SHAPES = {
    name: getattr(datasets, name)
    for name in ("circle", "xor", "gaussians", "spiral", "moons", "plane", "bumps")
}
OWN = "yours"  # stands for the user's data among the shapes
INITIAL_WEIGHTS = ("random", "zero")
MAX_LAYERS, MAX_UNITS = 6, 16

# These can change while a lab runs, so the lab keeps them. Any other choice needs a new lab.
TRAINING = {
    "updater": SGD(0.03),
    "regularization": (),
    "clip": None,
    "average": None,
    "batch_size": 10,
}

PRESETS: dict[str, dict[str, Any]] = {
    "circle": {},
    "good features": {"features": ("x1^2", "x2^2"), "layers": ()},
    "xor": {"data": "xor", "layers": (4,), "activation": "relu"},
    "spiral": {
        "data": "spiral",
        "layers": (12, 12),
        "activation": "gelu",
        "updater": Adam(0.01),
        "batch_size": 32,
    },
    "overfitting": {
        "data": "gaussians",
        "noise": 0.5,
        "validation": 0.8,
        "layers": (16, 16),
        "activation": "relu",
        "updater": Adam(0.01),
    },
    "sparse": {
        "data": "xor",
        "features": tuple(FEATURES),
        "layers": (6,),
        "regularization": (L1(0.01),),
    },
    "regression": {
        "data": "bumps",
        "layers": (8, 8),
        "activation": "gelu",
        "updater": Adam(0.01),
        "batch_size": 32,
    },
}


@dataclass(frozen=True)
class Choices:
    """All that decides the data and the network. `validation=None` keeps the user's own split."""

    data: str = "circle"
    columns: tuple[str, ...] = ()
    noise: float = 0.0
    validation: float | None = 0.3
    data_seed: int = 0
    features: tuple[str, ...] = ("x1", "x2")
    layers: tuple[int, ...] = (4, 2)
    activation: str = "tanh"
    dropout: float = 0.0
    initial_weights: str = "random"
    seed: int = 0

    def __post_init__(self) -> None:
        features = [_one_of(FEATURES, "feature", name) for name in as_list(self.features)]
        if not features:
            raise ValueError("The network needs at least one feature. Switch another on first.")
        layers = [whole_number(units, "The size of a layer") for units in as_list(self.layers)]
        if len(layers) > MAX_LAYERS or max(layers, default=0) > MAX_UNITS:
            raise ValueError(
                f"The playground draws up to {MAX_LAYERS} layers of up to {MAX_UNITS} units, not "
                f"{layers}. For a larger network, start from the playground's code."
            )
        tidied = {
            "columns": tuple(map(str, as_list(self.columns))),
            "noise": _share(self.noise, "noise"),
            "validation": None
            if self.validation is None
            else _share(self.validation, "validation"),
            "data_seed": whole_number(self.data_seed, "data_seed", 0),
            "features": tuple(name for name in FEATURES if name in features),
            "layers": tuple(layers),
            "activation": _one_of(ACTIVATIONS, "activation", self.activation),
            "dropout": _share(self.dropout, "dropout"),
            "initial_weights": _one_of(INITIAL_WEIGHTS, "initial_weights", self.initial_weights),
            "seed": whole_number(self.seed, "seed", 0),
        }
        vars(self).update(tidied)


def _one_of(names: Collection[str], kind: str, given: object) -> str:
    if not isinstance(given, str) or given.lower() not in names:
        raise unknown(kind, given, names)
    return given.lower()


def _share(given: object, name: str) -> float:
    if not isinstance(given, Real) or not 0 <= float(given) < 1:
        raise ValueError(f"{name} must be a number from 0 to below 1, not {given!r}.")
    return float(given)
