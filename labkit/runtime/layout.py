"""Which parameter lies where: the blocks, and the flat buffers that they share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from labkit.data.stored import loaded
from labkit.data.trees import copy_tree
from labkit.engine.patterns import unknown
from labkit.engine.updater import Updater
from labkit.runtime.blocks import Block, MemberState
from labkit.runtime.flat import Flat, Member
from labkit.runtime.torch_optimizer import TorchBlock, TorchOptimizer

MAX_CACHED = 256  # a model that routes its rows may use other parameters in every step


class SavedState(TypedDict):
    """One parameter's updater state, with the rule and the shape that it belongs to."""

    rule: str
    shape: tuple[int, ...]
    state: MemberState
    shared: NotRequired[dict[str, Any]]  # that of its block, if it has any


class Layout:
    """The trained parameters in blocks, with a flat buffer for each field of the step."""

    def __init__(
        self, parameters: Mapping[str, Tensor], updaters: Mapping[str, Updater], old: Layout | None
    ) -> None:
        """It takes over the updater state of the `old` one, with no copy if that fits as it is."""
        groups: dict[tuple[Updater, torch.dtype, torch.device], list[str]] = {}
        for name, updater in updaters.items():
            parameter = parameters[name]
            groups.setdefault((updater, parameter.dtype, parameter.device), []).append(name)

        kinds = list(dict.fromkeys(key[1:] for key in groups))  # a buffer per dtype and device
        self.sizes = [0] * len(kinds)
        self.blocks: list[Block] = []
        for (updater, dtype, device), names in groups.items():
            buffer, members = kinds.index((dtype, device)), []
            for name in names:
                start, parameter = self.sizes[buffer], parameters[name]
                self.sizes[buffer] += parameter.numel() * (2 if parameter.is_complex() else 1)
                members.append(Member(name, parameter, start, self.sizes[buffer], buffer))
            block_type = TorchBlock if isinstance(updater, TorchOptimizer) else Block
            self.blocks.append(block_type(updater, members, buffer))

        self._by_buffer = [[b for b in self.blocks if b.buffer == i] for i in range(len(kinds))]
        self._form = [
            (type(b), rule_of(b.updater), b.updater.state, b.dtype, b.device)
            + tuple((m.name, m.parameter.shape) for m in b.members)
            for b in self.blocks
        ]
        fits = old is not None and old._form == self._form
        fits = fits and not any(type(block) is TorchBlock for block in self.blocks)
        self._states: list[Tensor] = (
            old._states
            if old and fits
            else [
                blocks[0].empty(sum(block.state_size for block in blocks)).zero_()
                for blocks in self._by_buffer
            ]
        )
        for blocks, flat_state in zip(self._by_buffer, self._states):
            start = 0
            for block in blocks:
                block.take_state(flat_state, start)
                start += block.state_size

        self.block_of = {m.name: block for block in self.blocks for m in block.members}
        members_by_name = {m.name: m for block in self.blocks for m in block.members}
        self.members = {name: members_by_name[name] for name in updaters}
        self.names = tuple(self.members)
        self._frozen: dict[str, SavedState] = {}  # state of parameters that are frozen now
        self._buffers: dict[str, list[Tensor]] = {}
        self._flats: dict[tuple[str, tuple[str, ...]], Flat] = {}
        if old is not None and fits:
            self._frozen = old._frozen
            for block, earlier in zip(self.blocks, old.blocks):
                block.counts = dict(earlier.counts)
        elif old is not None:
            self.load_state_dict(old.state_dict(lambda views: views))

    def release_buffers(self) -> None:
        """Let the next step make new ones. These go, unless a step that someone holds has them."""
        self._buffers, self._flats = {}, {}
        for block in self.blocks:
            block.forget_views()

    def buffer(self, field: str, names: tuple[str, ...]) -> Flat:
        """The views of these parameters in a field's buffer, which steps use again."""
        flat = self._flats.get((field, names))
        if flat is None:
            if field not in self._buffers:
                pairs = zip(self._by_buffer, self.sizes)
                self._buffers[field] = [blocks[0].empty(size) for blocks, size in pairs]
                for buffer in self._buffers[field] if len(names) < len(self.members) else ():
                    buffer.zero_()  # the rest is not read, but may be clamped or copied
            if len(self._flats) > MAX_CACHED:
                self._flats.clear()
            flat = self._flats[field, names] = Flat(self, self._buffers[field], names)
        return flat

    def gather(self, field: str, tensors: Mapping[str, Tensor]) -> Flat:
        """Copy tensors, in the order of the parameters, into a field's buffer."""
        flat = self.buffer(field, tuple(tensors))
        if flat:
            dense = [t.to_dense() if t.is_sparse else t for t in tensors.values()]
            torch._foreach_copy_(flat.views, dense)
        return flat

    def checked(self, name: str, value: object) -> Tensor:
        """A copy of what the user gave for a parameter, if it fits."""
        shape = self.members[name].parameter.shape
        tensor = torch.as_tensor(value).detach().to_dense()
        if tensor.shape != shape:
            raise ValueError(
                f"The value for {name!r} has the shape {tuple(tensor.shape)}, but must have that "
                f"of the parameter, {tuple(shape)}."
            )
        return tensor.clone()

    def adopt(self, field: str, given: object, known: Mapping[str, Tensor]) -> Flat:
        """Gather a dict that the user made. None, or a missing name, leaves a parameter alone."""
        if not isinstance(given, Mapping):
            raise TypeError(
                f"step.{field} must be a dict of tensors by parameter name, "
                f"not a {type(given).__name__}."
            )
        for name in given:
            if name not in known:
                raise unknown("parameter", name, known)
        names = (name for name in self.names if given.get(name) is not None)
        return self.gather(field, {name: self.checked(name, given[name]) for name in names})

    def states(self) -> dict[str, MemberState]:
        """Views of each member's updater state, by name."""
        return {name: self.block_of[name].state_of(member) for name, member in self.members.items()}

    def state_dict(self, own: Callable[[Any], Any] = copy_tree) -> dict[str, SavedState]:
        """A copy of the state of each parameter that has had an update, by name."""
        states = dict(self._frozen)
        shared = {block: block.shared_state() for block in self.blocks}
        for name, member in self.members.items():
            block = self.block_of[name]
            if block.counts[name]:
                state = own(block.state_of(member))
                shape = tuple(member.parameter.shape)
                states[name] = {"rule": rule_of(block.updater), "shape": shape, "state": state}
                if shared[block]:
                    states[name]["shared"] = shared[block]
        return states

    def load_state_dict(self, states: Mapping[str, SavedState]) -> None:
        """State follows a parameter's name, as long as its rule and its shape are the same."""
        self._frozen = loaded({n: saved for n, saved in states.items() if n not in self.members})
        for block in self.blocks:
            rule = rule_of(block.updater)
            shared: dict[str, Any] = {}
            for member in block.members:
                saved, shape = states.get(member.name), tuple(member.parameter.shape)
                if saved and (saved["rule"], saved["shape"]) == (rule, shape):
                    block.load_state(member, loaded(saved["state"]))
                    shared = saved.get("shared", shared)
                else:
                    block.load_state(member, {})
            block.load_shared_state(shared)


def rule_of(updater: Updater) -> str:
    rule = f"{type(updater).__name__} {updater.name}"
    if isinstance(updater, TorchOptimizer):  # a flag such as amsgrad changes what torch keeps
        rule += "".join(f" {key}" for key, value in updater.options.items() if value is True)
    return rule
