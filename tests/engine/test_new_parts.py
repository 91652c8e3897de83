"""An updater that is defined in one place is saved, exported and swept, with no other change."""

import copy
import math
import re
import runpy

import pytest
import torch
from torch import Tensor

import labkit as lk
from labkit.engine.formula import BUILT_IN, built_in
from labkit.engine.updater import Elementwise, State
from tests.helpers import assert_weights, batches, fitted, network, plain_lab, points


def soft_sign(gradient: Tensor, state: State, lr: float, beta: float) -> Tensor:
    """Squash the running mean of the gradient."""
    state.mean.lerp_(gradient, 1 - beta)
    return torch.mul(state.mean.tanh(), lr / math.sqrt(state.t), out=state.out)


class SoftSign(Elementwise):
    """An updater that `torch.optim` lacks."""

    def __init__(self, lr=0.1, beta=0.9, *, maximize=False):
        super().__init__(soft_sign, ["mean"], lr=lr, beta=beta, maximize=maximize)

    def _equations(self):
        return [("mean", "beta mean + (1 - beta) g"), ("u", "lr tanh(mean) / sqrt(t)")]


@pytest.fixture
def declared():
    built_in(SoftSign)
    yield
    del BUILT_IN["SoftSign"]


def test_it_is_saved_by_name(declared, tmp_path):
    lab = fitted(plain_lab(updater=SoftSign(0.3, beta=0.5)), 3)
    lab.save(tmp_path / "run.labkit")
    loaded = plain_lab()
    loaded.load(tmp_path / "run.labkit")
    assert loaded.blocks[0].updater == SoftSign(0.3, beta=0.5)
    assert_weights(fitted(loaded, 3).model, fitted(lab, 3).model)


@pytest.mark.parametrize("maximize", [False, True])
def test_its_rule_is_exported_as_source(declared, tmp_path, maximize):
    updater = SoftSign(lk.schedules.Cosine(0.5, 8), maximize=maximize)
    lab = plain_lab(updater=updater, regularization=[lk.L2(0.1), lk.WeightDecay(0.1)])
    model = copy.deepcopy(lab.model)
    lab.export(path := tmp_path / "train.py")
    assert not re.search(r"^\s*(import|from) labkit", path.read_text(), re.MULTILINE)
    runpy.run_path(str(path))["train"](model, batches(*points(dtype=torch.float64), steps=6))
    assert_weights(fitted(lab, 6).model, model, 1e-12)


def test_it_is_swept_under_vmap(declared):
    def build(lr):
        return plain_lab(network(torch.float64), updater=SoftSign(lr))

    result = lk.sweep(build, {"lr": [0.1, 0.5]}, epochs=2, progress=False)
    assert set(result.table["way"]) == {"vmap"}
    for lab, lr in zip(result, [0.1, 0.5]):
        assert_weights(lab.model, fitted(build(lr), 6).model, 1e-10)


def test_a_subclass_that_is_not_declared_is_refused_by_export(tmp_path):
    with pytest.raises(ValueError, match="the updater 'SoftSign'"):
        plain_lab(updater=SoftSign()).export(tmp_path / "train.py")
