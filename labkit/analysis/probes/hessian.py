"""The curvature of the loss, from products of the Hessian with vectors. It is never stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from labkit.analysis.probes.vectors import flat_gradient
from labkit.charts import Band, Chart, Line, Plottable, Rule
from labkit.data.batches import Batch
from labkit.data.data import whole_number
from labkit.journal.sandbox import Sandbox, is_large, rows_of, sandbox
from labkit.journal.view import RunView

Product = Callable[[Tensor], Tensor]
MAX_LANCZOS_STEPS = 40
MAX_BASIS_BYTES = 2**29


@dataclass(frozen=True, eq=False, repr=False)
class Curvature(Plottable):
    """At each of `iterations`: the top eigenvalue in `tops`, 2 / lr in `limits`, and `traces`.

    `trace_errors` are the standard errors of the traces. `top`, `limit` and `trace` are the last.
    """

    iterations: np.ndarray
    tops: np.ndarray
    limits: np.ndarray
    traces: np.ndarray
    trace_errors: np.ndarray

    @property
    def top(self) -> float:
        return float(self.tops[-1])

    @property
    def limit(self) -> float:
        return float(self.limits[-1])

    @property
    def trace(self) -> float:
        return float(self.traces[-1])

    def __repr__(self) -> str:
        return f"Curvature(top={self.top:.3g}, limit={self.limit:.3g}, trace={self.trace:.3g})"

    def charts(self) -> list[Chart]:
        steps, traces, errors = self.iterations, self.traces, self.trace_errors
        limits = np.where(np.isfinite(self.limits), self.limits, np.nan)
        limit: Line | Rule = Line(steps, limits, label="2 / lr", dashed=True, gaps=True)
        if (limits == limits[0]).all():
            limit = Rule(y=limits[0], label="2 / lr")
        top = Line(steps, self.tops, dots=True, label="top eigenvalue")
        band = Band(steps, traces - errors, traces + errors)
        return [
            Chart("Sharpness", top, limit, x="step", log_y=bool((self.tops > 0).all())),
            Chart("Trace of the Hessian", band, Line(steps, traces, dots=True), x="step"),
        ]


def curvature(lab: RunView, *, points: int = 1, rows: int = 1024, samples: int = 20) -> Curvature:
    """The largest eigenvalue of the Hessian and its trace: now, or at `points` along the run.

    Plain gradient descent is stable only while that eigenvalue is below 2 / lr. Momentum and
    adaptive updaters have other limits. The loss is the lab's own, penalty included, on up to
    `rows` training rows. The trace is estimated from `samples` random vectors, and is exact if
    the model has no more parameters than that.

    >>> bowl = lk.Model(lambda x, w: w * w * torch.tensor([1.0, 4.0]), w=torch.ones(2))
    >>> lab = lk.Lab(bowl, None, loss=lambda output, _: output.sum(), updater=lk.SGD(0.1))
    >>> lk.probes.curvature(lab)
    Curvature(top=8, limit=20, trace=10)
    """
    whole_number(samples, "samples", 2)
    found, total = [], whole_number(points, "points") * (MAX_LANCZOS_STEPS + samples)
    with (
        sandbox(lab) as box,
        _twice_differentiable(),
        box.progress("Curvature", total, "product") as advance,
    ):
        batches = box.sample(whole_number(rows, "rows"))
        for iteration in box.along_run(points):
            product, size = _hessian(box, batches, advance)
            top = top_eigenvalue(product, size)
            trace, error = estimate_trace(product, size, samples)
            rate = box.rate
            found.append((iteration, top, 2 / rate if rate else math.inf, trace, error))
    return Curvature(*map(np.array, zip(*found)))


def _hessian(
    box: Sandbox, batches: list[Batch], advance: Callable[[], None]
) -> tuple[Product, int]:
    """Of a large model, only one batch's graph is held at a time, and made for each product."""
    parameters, rows = box.parameters, sum(map(rows_of, batches))
    groups = [[batch] for batch in batches] if is_large(box.lab) else [batches]

    def gradient(group: list[Batch]) -> Tensor:
        return flat_gradient(box.loss(group), parameters, graph=True)

    held = gradient(batches) if len(groups) == 1 else None

    def product(vector: Tensor) -> Tensor:
        total = torch.zeros_like(vector)
        for group in groups:
            slope = (gradient(group) if held is None else held) @ vector
            total += flat_gradient(slope, parameters) * (sum(map(rows_of, group)) / rows)
        advance()
        return total

    return product, sum(p.numel() * (1 + p.is_complex()) for p in parameters.values())


def top_eigenvalue(product: Product, size: int) -> float:
    """Estimate the top eigenvalue by Lanczos's method: within the span of v, Hv, HHv, ..."""
    vector = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    basis, diagonal, beside = [vector / vector.norm()], [], []  # type: ignore[var-annotated]
    for _ in range(min(size, MAX_LANCZOS_STEPS)):
        vector = product(basis[-1])
        if not vector.isfinite().all():
            return math.nan
        diagonal.append(vector.dot(basis[-1]).item())
        for earlier in basis:
            vector -= vector.dot(earlier) * earlier
        small = np.diag(diagonal) + np.diag(beside, 1) + np.diag(beside, -1)
        values, vectors = np.linalg.eigh(small)
        beside.append(vector.norm().item())
        if beside[-1] * abs(vectors[-1, -1]) <= 1e-4 * abs(values[-1]):  # a bound on the error
            break
        basis.append(vector / beside[-1])
        # The method needs two. The others only guard against rounding, which spares the top value.
        del basis[: -max(2, MAX_BASIS_BYTES // vector.nbytes)]
    return float(values[-1])


def estimate_trace(product: Product, size: int, samples: int) -> tuple[float, float]:
    """Estimate the trace by Hutchinson's method: the mean of v H v, for v of random signs."""
    if size <= samples:
        return sum(product(v).dot(v).item() for v in torch.eye(size, dtype=torch.float64)), 0.0
    generator = torch.Generator().manual_seed(0)
    signs = (torch.randint(2, (size,), generator=generator) * 2.0 - 1 for _ in range(samples))
    values = np.array([product(v).dot(v).item() for v in map(Tensor.double, signs)])
    return values.mean(), values.std(ddof=1) / math.sqrt(samples)


@contextmanager
def _twice_differentiable() -> Iterator[None]:
    """Turn off the fused attention and recurrent kernels, which have no second derivative."""
    backends = torch.backends
    with sdpa_kernel(SDPBackend.MATH), backends.cudnn.flags(enabled=False):
        with backends.mkldnn.flags(enabled=False):
            yield
