"""The built-in updaters. Each rule writes its result to `state.out`, which avoids a copy.

To add one, write its rule and its class here, as for `Adagrad`, and name it in
`labkit/__init__.py`. Checkpoints, sweeps and export then know it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from labkit.engine.formula import built_in
from labkit.engine.schedules import Scheduled
from labkit.engine.updater import Elementwise, State


def sgd(
    gradient: Tensor, state: State, lr: float, momentum: float, dampening: float, nesterov: bool
) -> Tensor:
    """The velocity starts as the first gradient that meets a momentum, whatever the dampening."""
    # With dampening and a scheduled momentum, `state.unstarted` is 1 until that momentum leaves 0.
    may_start_late = "unstarted" in vars(state)
    if momentum:
        state.velocity.mul_(momentum).add_(gradient, alpha=1 - dampening if state.t > 1 else 1)
        if may_start_late:
            state.velocity.copy_(torch.where(state.unstarted == 1, gradient, state.velocity))
            state.unstarted.zero_()
        gradient = gradient.add(state.velocity, alpha=momentum) if nesterov else state.velocity
    elif may_start_late and state.t == 1:
        state.unstarted.fill_(1)
    return torch.mul(gradient, lr, out=state.out)


@built_in
class SGD(Elementwise):
    """Stochastic gradient descent, with momentum if asked, as `torch.optim.SGD`.

    >>> lk.SGD(0.1, momentum=0.9).state
    ('velocity',)
    """

    def __init__(
        self,
        lr: Scheduled = 1e-3,
        momentum: Scheduled = 0,
        dampening: Scheduled = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            sgd, lr=lr, momentum=momentum, dampening=dampening, nesterov=nesterov, maximize=maximize
        )

    @property
    def state(self) -> tuple[str, ...]:
        momentum = self._options["momentum"]
        if callable(momentum) and self._options["dampening"]:
            return ("velocity", "unstarted")
        return ("velocity",) if momentum else ()

    def _starts_afresh(self, state: Mapping[str, object]) -> bool:
        velocity = state.get("velocity")
        started = isinstance(velocity, Tensor) and bool(velocity.any())
        return bool(self._options["dampening"]) and not started

    def _equations(self) -> list[tuple[str, str]]:
        update = "lr (g + momentum velocity)" if self._options["nesterov"] else "lr velocity"
        if "unstarted" in self.state:
            velocity = "momentum velocity + (1 - dampening (1 - unstarted)) g"
            return [
                ("unstarted", "1 if t = 1, else unstarted"),
                *self._with_momentum(velocity, update, without="lr g"),
                ("unstarted", "unstarted if momentum = 0, else 0"),
            ]
        velocity = "momentum velocity + g"
        if self._options["dampening"]:
            velocity = "g if t = 1, else momentum velocity + (1 - dampening) g"
        return self._with_momentum(velocity, update, without="lr g")


def adam(
    gradient: Tensor, state: State, lr: float, betas: tuple[float, float], eps: float, amsgrad: bool
) -> Tensor:
    """Divide the running mean of the gradient by the root of its running mean square."""
    beta1, beta2 = betas
    state.mean.lerp_(gradient, 1 - beta1)
    square = state.square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    if amsgrad:
        square = torch.maximum(state.largest, square, out=state.largest)
    size = torch.sqrt(square, out=state.out).div_(math.sqrt(1 - beta2**state.t)).add_(eps)
    return torch.div(state.mean, size, out=state.out).mul_(lr / (1 - beta1**state.t))


@built_in
class Adam(Elementwise):
    """Steps of about the size `lr`, whatever the gradient's scale, as `torch.optim.Adam`.

    With `lk.WeightDecay` it is AdamW.

    >>> lk.Adam(1e-3).state
    ('mean', 'square')
    """

    def __init__(
        self,
        lr: Scheduled = 1e-3,
        betas: tuple[Scheduled, Scheduled] = (0.9, 0.999),
        eps: Scheduled = 1e-8,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(adam, lr=lr, betas=betas, eps=eps, amsgrad=amsgrad, maximize=maximize)

    @property
    def state(self) -> tuple[str, ...]:
        return ("mean", "square") + ("largest",) * bool(self._options["amsgrad"])

    def _equations(self) -> list[tuple[str, str]]:
        amsgrad = self._options["amsgrad"]
        size = "largest" if amsgrad else "square"
        return [
            ("mean", "beta1 mean + (1 - beta1) g"),
            ("square", "beta2 square + (1 - beta2) g^2"),
            *([("largest", "max(largest, square)")] if amsgrad else []),
            ("u", f"lr (mean / (1 - beta1^t)) / (sqrt({size} / (1 - beta2^t)) + eps)"),
        ]


def adagrad(
    gradient: Tensor,
    state: State,
    lr: float,
    lr_decay: float,
    initial_accumulator_value: float,
    eps: float,
) -> Tensor:
    """Divide the gradient by the root of the sum of all its squares so far."""
    if state.t == 1:
        state.total.fill_(initial_accumulator_value)
    size = state.total.addcmul_(gradient, gradient).sqrt().add_(eps)
    return torch.div(gradient, size, out=state.out).mul_(lr / (1 + (state.t - 1) * lr_decay))


@built_in
class Adagrad(Elementwise):
    """Steps that shrink as a weight's squared gradients add up, as `torch.optim.Adagrad`.

    >>> lk.Adagrad().lr
    0.01
    """

    def __init__(
        self,
        lr: Scheduled = 1e-2,
        lr_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: Scheduled = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            adagrad,
            ["total"],
            lr=lr,
            lr_decay=lr_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
        )

    def _equations(self) -> list[tuple[str, str]]:
        total = "total + g^2"
        if self._options["initial_accumulator_value"]:
            total = f"initial_accumulator_value + g^2 if t = 1, else {total}"
        return [("total", total), ("u", "(lr / (1 + (t - 1) lr_decay)) g / (sqrt(total) + eps)")]


def adadelta(gradient: Tensor, state: State, lr: float, rho: float, eps: float) -> Tensor:
    """Scale the gradient by the size of recent steps, over its own recent size."""
    state.square.mul_(rho).addcmul_(gradient, gradient, value=1 - rho)
    delta = (state.moved + eps).sqrt_().div_((state.square + eps).sqrt_()).mul_(gradient)
    state.moved.mul_(rho).addcmul_(delta, delta, value=1 - rho)
    return torch.mul(delta, lr, out=state.out)


@built_in
class Adadelta(Elementwise):
    """Steps scaled by the size of recent steps, as `torch.optim.Adadelta`.

    >>> lk.Adadelta().state
    ('square', 'moved')
    """

    def __init__(
        self,
        lr: Scheduled = 1.0,
        rho: Scheduled = 0.9,
        eps: Scheduled = 1e-6,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(adadelta, ["square", "moved"], lr=lr, rho=rho, eps=eps, maximize=maximize)

    def _equations(self) -> list[tuple[str, str]]:
        return [
            ("square", "rho square + (1 - rho) g^2"),
            ("d", "g sqrt(moved + eps) / sqrt(square + eps)"),
            ("moved", "rho moved + (1 - rho) d^2"),
            ("u", "lr d"),
        ]


def rmsprop(
    gradient: Tensor,
    state: State,
    lr: float,
    alpha: float,
    eps: float,
    momentum: float,
    centered: bool,
) -> Tensor:
    """Divide the gradient by the root of its running mean square, or variance if centered."""
    square = state.square.mul_(alpha).addcmul_(gradient, gradient, value=1 - alpha)
    if centered:
        mean = state.mean.lerp_(gradient, 1 - alpha)
        square = square.addcmul(mean, mean, value=-1)
    scaled = gradient / square.sqrt().add_(eps)
    if momentum:
        scaled = state.velocity.mul_(momentum).add_(scaled)
    return torch.mul(scaled, lr, out=state.out)


@built_in
class RMSprop(Elementwise):
    """The gradient divided by its recent size, as `torch.optim.RMSprop`.

    >>> lk.RMSprop(centered=True).state
    ('square', 'mean')
    """

    def __init__(
        self,
        lr: Scheduled = 1e-2,
        alpha: Scheduled = 0.99,
        eps: Scheduled = 1e-8,
        momentum: Scheduled = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            rmsprop,
            lr=lr,
            alpha=alpha,
            eps=eps,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
        )

    @property
    def state(self) -> tuple[str, ...]:
        return (
            ("square",)
            + ("mean",) * bool(self._options["centered"])
            + ("velocity",) * bool(self._options["momentum"])
        )

    def _equations(self) -> list[tuple[str, str]]:
        centered = self._options["centered"]
        scaled = f"g / (sqrt({'square - mean^2' if centered else 'square'}) + eps)"
        return [
            ("square", "alpha square + (1 - alpha) g^2"),
            *([("mean", "alpha mean + (1 - alpha) g")] if centered else []),
            *self._with_momentum(f"momentum velocity + {scaled}", "lr velocity", f"lr {scaled}"),
        ]
