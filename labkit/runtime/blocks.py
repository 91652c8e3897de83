"""A block: the parameters that share an updater, a dtype and a device."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from labkit.engine.updater import Elementwise, Options, State, Updater
from labkit.runtime.flat import Flat, Member, working_dtype
from labkit.runtime.kernels import fastest

MemberState = dict[str, Any]  # tensors and the count "t"; a torch optimizer may keep anything
PIECE = 2**17  # values, few enough to stay in a processor's cache


class Block:
    """Parameters that one call of an updater serves.

    `range` is their place in the flat gradient, and `state_range` in the flat state.
    `state` has a flat tensor per name, and `counts` the number of updates of each member.
    """

    def __init__(self, updater: Updater, members: list[Member], buffer: int) -> None:
        self.updater, self.members, self.buffer = updater, members, buffer
        self.range = range(members[0].start, members[-1].stop)
        self.dtype, self.device = members[0].parameter.dtype, members[0].parameter.device
        self.counts = dict.fromkeys((member.name for member in members), 0)
        self.state: dict[str, Tensor] = {}
        self.state_range = range(0)
        self.in_pieces = False  # the updates can then take the place of the gradients
        self._rule = fastest(updater.rule)
        self._negates = isinstance(updater, Elementwise) and updater._maximizes
        self._member_views: dict[str, dict[str, Tensor]] = {}
        self._views: dict[tuple[int, int, int], tuple[Tensor, State]] = {}

    @property
    def state_size(self) -> int:
        return len(self.range) * len(self.updater.state)

    def take_state(self, flat_state: Tensor, start: int) -> None:
        self.state_range = range(start, start + self.state_size)
        rows = flat_state[start : self.state_range.stop].view(-1, len(self.range))
        self.state = dict(zip(self.updater.state, rows))

    def update(self, gradients: Flat, updates: Flat, options: Options) -> None:
        """Run the updater once; or, if some members sat out, once per stretch of equal counts."""
        counts = self.counts
        if gradients.whole and len(set(counts.values())) == 1:
            count = counts[self.members[0].name] + 1
            self._run(self.range.start, self.range.stop, count, gradients, updates, options)
            self.counts = dict.fromkeys(counts, count)
            return
        for count, group in itertools.groupby(
            self.members, lambda member: counts[member.name] + 1 if member.name in gradients else 0
        ):
            if count:
                stretch = list(group)
                self._run(stretch[0].start, stretch[-1].stop, count, gradients, updates, options)
                self.counts = {**self.counts, **{member.name: count for member in stretch}}

    def _run(
        self, start: int, stop: int, t: int, gradients: Flat, updates: Flat, options: Options
    ) -> None:
        source, target = gradients.buffers[self.buffer], updates.buffers[self.buffer]
        if self.in_pieces:
            scratch = self.empty(PIECE)
            for at in range(start, stop, PIECE):
                state = self._state_from(at, scratch[: stop - at])
                self.follow_rule(source[at : at + len(state.out)], state, t, options)
                target[at : at + len(state.out)] = state.out
            return
        key = (id(source), start, stop)
        if key not in self._views:
            self._views[key] = source[start:stop], self._state_from(start, target[start:stop])
        gradient, state = self._views[key]
        self.follow_rule(gradient, state, t, options)

    def _state_from(self, start: int, out: Tensor) -> State:
        own = slice(start - self.range.start, start - self.range.start + len(out))
        return State(**{name: flat[own] for name, flat in self.state.items()}, out=out)

    def follow_rule(self, gradient: Tensor, state: State, t: int, options: Options) -> None:
        """Leave update number `t` in `state.out`."""
        vars(state)["t"] = t
        if self._negates:
            gradient = -gradient
        update = self._rule(gradient, state, **options)
        if update is not state.out:
            if not isinstance(update, Tensor) or update.shape != gradient.shape:
                came = tuple(update.shape) if isinstance(update, Tensor) else type(update).__name__
                raise ValueError(
                    f"The updater {self.updater.name!r} returned {came}, but must return the "
                    f"update: a tensor in the shape of the gradient, {tuple(gradient.shape)}."
                )
            state.out.copy_(update.detach())

    def state_of(self, member: Member) -> MemberState:
        """One member's state, as views in its own shape, and its count `t`."""
        if member.name not in self._member_views:
            views = {name: member.view(flat, self.range.start) for name, flat in self.state.items()}
            self._member_views[member.name] = views
        return {**self._member_views[member.name], "t": self.counts[member.name]}

    def load_state(self, member: Member, state: MemberState) -> None:
        """Take over a member's state. What is not given starts from zero."""
        if set(state) != {"t", *self.state} and self.updater._starts_afresh(state):
            state = {}
        self.counts[member.name] = state.get("t", 0)
        for name, flat in self.state.items():
            view = member.view(flat, self.range.start)
            view.copy_(state[name]) if name in state else view.zero_()

    def forget_views(self) -> None:
        self._views = {}

    def shared_state(self) -> dict[str, Any]:
        """A copy of what the updater keeps for all members together."""
        return {}

    def load_shared_state(self, state: dict[str, Any]) -> None:
        pass

    def empty(self, size: int) -> Tensor:
        dtype = working_dtype(self.members[0].parameter)
        return torch.empty(size, dtype=dtype, device=self.device)
