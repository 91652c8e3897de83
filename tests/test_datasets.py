"""The data sets that need no network."""

import functools

import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import labkit as lk

# rows, the shape of one, classes, and a score that nearest neighbours must reach
SETS = {
    "digits": (1797, (1, 8, 8), 10, 0.95),
    "penguins": (344, (10,), 3, 0.95),
    "wine": (178, (13,), 3, 0.9),
    "breast_cancer": (569, (30,), 2, 0.9),
    "diabetes": (442, (10,), None, 0.2),
    **dict.fromkeys(["circle", "xor", "gaussians", "spiral", "moons"], (500, (2,), 2, 0.95)),
    **dict.fromkeys(["plane", "bumps"], (500, (2,), None, 0.8)),
}
TOYS = ["circle", "xor", "gaussians", "spiral", "moons", "plane", "bumps"]


@pytest.mark.parametrize("name", SETS)
def test_a_set_has_its_size_and_can_be_learned(name):
    rows, shape, classes, score = SETS[name]
    data = getattr(lk.datasets, name)()
    assert (len(data) + len(data.validation), data.x.shape[1:]) == (rows, shape)
    assert (data.classes and len(data.classes)) == classes
    assert data.validation.classes == data.classes
    judge = KNeighborsClassifier(5) if classes else KNeighborsRegressor(5)
    judge.fit(data.x.flatten(1).numpy(), data.y.numpy())
    assert judge.score(data.validation.x.flatten(1).numpy(), data.validation.y.numpy()) > score


def test_malignant_is_the_rarer_class():
    data = lk.datasets.breast_cancer(validation=None)
    assert dict(zip(data.classes, data.y.bincount().tolist())) == {"benign": 357, "malignant": 212}


@pytest.mark.parametrize("name", [*TOYS, "running_sum"])
def test_a_generated_set_depends_on_its_seed_alone(name):
    make = getattr(lk.datasets, name)
    make = functools.partial(make, noise=0.1) if name == "spiral" else make
    state = torch.get_rng_state()
    assert torch.equal(make().x, make().x) and not torch.equal(make().x, make(seed=1).x)
    assert torch.equal(torch.get_rng_state(), state)
    assert make().x.abs().max() <= 6
    with pytest.raises(ValueError, match="rows must be"):
        make(rows=1)


@pytest.mark.parametrize("name", TOYS)
def test_noise_changes_a_toy(name):
    make = getattr(lk.datasets, name)
    clean, noisy = make(validation=None), make(noise=0.5, validation=None)
    assert not (torch.equal(clean.x, noisy.x) and torch.equal(clean.y, noisy.y))
    with pytest.raises(ValueError, match="noise must be"):
        make(noise=-1)


def test_running_sum_by_hand():
    data = lk.datasets.running_sum(rows=50, length=6, validation=None)
    assert set(data.mask.sum(dim=1).tolist()) == {2, 3, 4, 5, 6}
    for tokens, sums, mask in zip(data.x.tolist(), data.y.tolist(), data.mask.tolist()):
        digits = [token - 1 for token in tokens if token]
        assert mask == [at < len(digits) for at in range(6)]
        assert sums[: len(digits)] == [sum(digits[: at + 1]) % 5 for at in range(len(digits))]
