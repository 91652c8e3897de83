"""The built-in updaters. Each rule writes its result to `state.out`, which saves a copy."""

from __future__ import annotations

import inspect
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.engine.schedules import Scheduled, check_number
from labkit.engine.updater import State, Updater


class _BuiltIn(Updater):
    @property
    def formula(self) -> str:
        turn = ["g = -g"] if self._options["maximize"] else []
        return "\n".join(turn + [f"{name} = {value}" for name, value in self._equations()])

    def _equations(self) -> list[tuple[str, str]]:
        """The rule under these options, as assignments in order. State starts at zero."""
        raise NotImplementedError

    def _with_momentum(self, velocity: str, update: str, without: str) -> list[tuple[str, str]]:
        """The last equations of a rule that leaves its velocity alone while the momentum is 0."""
        momentum = self._options["momentum"]
        if callable(momentum):
            velocity = f"velocity if momentum = 0, else {velocity}"
            update = f"{without} if momentum = 0, else {update}"
        return [("velocity", velocity), ("u", update)] if momentum else [("u", without)]

    def _check(self) -> None:
        for key, value in self._options.items():
            if key == "betas":
                if not isinstance(value, (tuple, list)) or len(value) != 2:
                    raise ValueError(f"betas must be two numbers, not {value!r}.")
                for beta in value:
                    check_number(beta, "Each of the betas", high=math.nextafter(1, 0))
            elif key not in ("nesterov", "amsgrad", "centered", "maximize"):
                check_number(value, key, high=1 if key in ("rho", "alpha") else math.inf)
        if "betas" in self._options:
            self._options["betas"] = tuple(self._options["betas"])
        if self._options.get("nesterov"):
            if not self._options["momentum"] or self._options["dampening"]:
                raise ValueError("nesterov=True needs a momentum above 0, and no dampening.")

    def _arguments(self) -> dict[str, Any]:
        """The rate, and what differs from its default."""
        usual = inspect.signature(type(self)).parameters
        return {k: v for k, v in self._options.items() if k == "lr" or v != usual[k].default}

    def _at(self, iteration: int, epoch: int) -> dict[str, Any]:
        options = super()._at(iteration, epoch)
        del options["maximize"]  # the block turns the gradient round
        return options


def sgd(
    gradient: Tensor, state: State, lr: float, momentum: float, dampening: float, nesterov: bool
) -> Tensor:
    """The velocity starts as the first gradient, whatever the dampening."""
    if momentum:
        state.velocity.mul_(momentum).add_(gradient, alpha=1 - dampening if state.t > 1 else 1)
        gradient = gradient.add(state.velocity, alpha=momentum) if nesterov else state.velocity
    return torch.mul(gradient, lr, out=state.out)


class SGD(_BuiltIn):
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
        return ("velocity",) if self._options["momentum"] else ()

    def _equations(self) -> list[tuple[str, str]]:
        velocity = "momentum velocity + g"
        if self._options["dampening"]:
            velocity = "g if t = 1, else momentum velocity + (1 - dampening) g"
        update = "lr (g + momentum velocity)" if self._options["nesterov"] else "lr velocity"
        return self._with_momentum(velocity, update, without="lr g")


def adam(
    gradient: Tensor, state: State, lr: float, betas: tuple[float, float], eps: float, amsgrad: bool
) -> Tensor:
    """Divide the running mean of the gradient by the root of its running mean square."""
    beta1, beta2 = betas
    if type(gradient) is Tensor and gradient.is_cpu and gradient.ndim == 1:
        return _adam_in_one_pass(gradient, state, lr, beta1, beta2, eps, amsgrad)
    state.mean.lerp_(gradient, 1 - beta1)
    square = state.square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    if amsgrad:
        square = torch.maximum(state.largest, square, out=state.largest)
    size = torch.sqrt(square, out=state.out).div_(math.sqrt(1 - beta2**state.t)).add_(eps)
    return torch.div(state.mean, size, out=state.out).mul_(lr / (1 - beta1**state.t))


def _adam_in_one_pass(
    gradient: Tensor, state: State, lr: float, beta1: float, beta2: float, eps: float, amsgrad: bool
) -> Tensor:
    """torch's fused kernel does p -= lr (...). With p = 0 and -lr it leaves the update."""
    if "count" not in vars(state):
        number = np.zeros((), np.float32)  # writing to it sets the tensor, with no call to torch
        vars(state)["count"] = number, torch.from_numpy(number)
    number, count = vars(state)["count"]
    number[()] = state.t
    torch._fused_adam_(
        [state.out.zero_()],
        [gradient],
        [state.mean],
        [state.square],
        [state.largest] if amsgrad else [],
        [count],
        lr=-lr,
        beta1=beta1,
        beta2=beta2,
        weight_decay=0.0,
        eps=eps,
        amsgrad=amsgrad,
        maximize=False,
    )
    return state.out


class Adam(_BuiltIn):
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


class Adagrad(_BuiltIn):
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


class Adadelta(_BuiltIn):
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


class RMSprop(_BuiltIn):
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
