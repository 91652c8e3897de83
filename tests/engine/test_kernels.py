"""Each fast path of `runtime/kernels.py` gives what the arithmetic written in `engine/` gives."""

import pytest
import torch

import labkit as lk
from labkit.engine import weighting
from labkit.engine.regularizers import Penalty
from labkit.engine.updater import State
from labkit.engine.updaters import adam
from labkit.runtime import kernels

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def random(*shape, dtype, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


@DTYPES
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("betas, eps", [((0.9, 0.999), 1e-8), ((0.3, 0.5), 0.1), ((0, 0), 1e-3)])
def test_fused_adam_follows_the_written_rule(dtype, amsgrad, betas, eps):
    fused = kernels.fastest(lk.Adam().rule)
    assert lk.Adam().rule is adam and fused is not adam
    names = ("mean", "square", "largest", "out")
    fast, written = (State(**{n: torch.zeros(37, dtype=dtype) for n in names}) for _ in range(2))
    for t in range(1, 30):
        gradient = random(37, dtype=dtype, seed=t) * torch.arange(37) / t
        for rule, state in ((fused, fast), (adam, written)):
            vars(state)["t"] = t
            assert rule(gradient, state, 0.5, betas, eps, amsgrad) is state.out
        for name in names:
            torch.testing.assert_close(getattr(fast, name), getattr(written, name))


class Cubic(Penalty):
    formula = "penalty = k sum(abs(p)^3)"

    def _size(self, p):
        return p.abs() ** 3

    def _slope(self, p):
        return 3 * p * p.abs()


@DTYPES
@pytest.mark.parametrize("kind", [lk.L1, lk.L2, Cubic])
def test_a_penalty_is_the_sum_of_its_size_and_its_slope_the_derivative(dtype, kind):
    penalty, parameters = kind(0.3), [random(3, 4, dtype=dtype), random(5, dtype=dtype, seed=1)]
    total = kernels.add_penalty(torch.ones((), dtype=dtype), penalty, parameters, 0.3)
    torch.testing.assert_close(total, 1 + 0.3 * sum(penalty._size(p).sum() for p in parameters))
    derivative = torch.func.grad(lambda p: penalty._size(p).sum())(parameters[0])
    torch.testing.assert_close(penalty._slope(parameters[0]), derivative)


@DTYPES
@pytest.mark.parametrize("shape", [(0,), (1,), (7,), (8,), (4, 4)])
@pytest.mark.parametrize("summed", [False, True])
def test_the_plain_mean_follows_the_written_reduction(dtype, shape, summed):
    losses = random(*shape, dtype=dtype)
    share = weighting.Share(None, None, None, losses.numel(), summed, 1.0)
    divisor = 1 if summed else share.divisor
    expected = weighting.reduce(losses, share, divisor)
    torch.testing.assert_close(kernels.reduce(losses, share, divisor), expected)
