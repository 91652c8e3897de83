"""The state on the user's own objects, found by comparing them with how they last were.

An *entry* is one attribute of one object. It is state once a step or a callback has changed it.
Only state goes into snapshots and files, and only state is ever written back. So bulk data costs
nothing there, and an option that the user sets by hand stays as it was set.
"""

from __future__ import annotations

import itertools
import operator
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from labkit.data.streams import CPU
from labkit.runtime import attributes, copies
from labkit.runtime.copies import ABSENT, ATOMS, Builder, Copier, Copy, TooLarge, equal
from labkit.runtime.model_tensors import deep_copy, digest

Key = tuple[str, str]  # an object's address, and the name of an attribute
Entries = dict[Key, Any]
Seen = dict[str, dict[str, Any]]  # the copies of all entries, by address and attribute

DECLARED = "state_dict()"  # the entry for what an object reports by itself
MODEL, DATA, TRACKED, CALLBACKS = "model", "data", "tracked", "callbacks"  # how addresses begin
MAX_BYTES, MAX_DATA_BYTES = 2**24, 2**22  # of an entry that is not yet known to be state
TRACKED_AT_ONCE = 2**20  # a smaller entry of a tracked object is state from the start
UNLIMITED = 2.0**50
LOST = Copy("lost")


class Bulk(NamedTuple):
    """An entry that is too large to copy, known by a sample of its content."""

    value: Any
    sample: object
    zeros: bool


class Box(SimpleNamespace):
    """Holds a tracked object as its attribute `value`, which makes it an entry like any other."""


def with_tracked(roots: dict[str, object], objects: dict[str, object]) -> dict[str, object]:
    """The roots, and these objects by name, if each can be written back in place."""
    roots = dict(roots)
    for name, value in objects.items():
        mutable = isinstance(value, (Tensor, np.ndarray, *copies.CONTAINERS))
        if not (mutable or attributes.is_plain(value) or attributes.has_state_dict(value)):
            raise TypeError(
                f"{name} is a {type(value).__name__}, which could not be put back in place. Keep "
                f"it in a dict or as an attribute of an object, and track that: state = "
                f"{{{name!r}: ...}}; lab.track(state=state)."
            )
        if unboxed(roots.get(f"{TRACKED}.{name}")) is not value:
            roots[f"{TRACKED}.{name}"] = Box(value=value)
    return roots


def unboxed(root: object) -> object:
    return root.value if type(root) is Box else root


class Objects:
    """The part of a lab's state that lives in attributes of the objects that it was given."""

    def __init__(self) -> None:
        self.initial: Entries = {}  # each entry that is state, as it was before it first changed
        self.waiting: Entries = {}  # loaded for objects that the lab has yet to be given
        self.device = CPU
        self.size = 0  # the number of objects in the last look
        self._roots: dict[str, object] = {}
        self._modules: Collection[int] = ()
        self._tracked: Collection[int] = ()
        self._seen: Seen = {}
        self._constant: dict[str, tuple[Any, ...]] = {}  # the values of objects with no mutable one
        self._bulk: dict[Key, Bulk] = {}
        self._retired: dict[int, tuple[object, dict[str, Any], Entries]] = {}
        self._pinned: list[dict[int, tuple[Any, Copy]]] = []
        self._copier = Copier()
        # A fork shares the data and the tracked objects with its parent.
        self._shared: tuple[str, ...] = ()
        self._family: set[Key] = set()  # what is state in any of them
        self._own: Seen | None = None  # how this fork left them; None while it has them

    def set_roots(
        self,
        roots: dict[str, object],
        modules: Collection[object] = (),
        parameters: dict[str, Tensor] | None = None,
        foreign: Collection[object] = (),
    ) -> None:
        """Look at these objects from now on. `modules` and `parameters` are the model's."""
        copier, old = self._copier, self._roots
        copier.set_parameters(parameters or {})
        if roots.keys() == old.keys() and all(roots[a] is old[a] for a in roots):
            return
        self.look()
        copier.foreign, self._modules = set(map(id, foreign)), set(map(id, modules))
        self._tracked = {id(unboxed(root)) for a, root in roots.items() if a.startswith(TRACKED)}
        for address, root in old.items():
            if roots.get(address) is not root:
                self._retire(address, root)
        for address, root in roots.items():
            _, homes, initial = self._retired.pop(id(root), (None, {address: root}, {}))
            if id(root) not in copier.addresses:
                for place, value in homes.items() if address in homes else [(address, root)]:
                    copier.adopt(place, value)
                self.initial |= initial
            held = unboxed(root)
            if id(held) not in copier.addresses and attributes.has_state_dict(held):
                copier.adopt(f"{address}.value", held)  # it is looked at even if it is not plain
        self._roots, self._constant = roots, {}
        self._scan(adopting=True)
        if found := {key: self.waiting.pop(key) for key in list(self.waiting) if self._has(key)}:
            self.put(found)

    def look(self, quick: bool = False) -> Entries:
        """Take whatever changed since the last look for state, and return it."""
        changed = self._changes(quick)
        for key, before in changed.items():
            self._mark(key, before)
        return {key: self._value(key) for key in changed}

    def changed_by_hand(self) -> Entries:
        """What changed since the last look. That makes it state only on a tracked object."""
        changed = self._changes(adopting=True)
        for key, before in changed.items():
            if key[0].startswith((TRACKED, CALLBACKS)):
                self._mark(key, before)
        return {key: self._value(key) for key in changed}

    def state(self, root: str | tuple[str, ...] = "") -> Entries:
        """The state as of the last look, or that under some roots."""
        keys = (key for key in self.initial if key[0].startswith(root) and self._has(key))
        return {key: self._value(key) for key in keys}

    def copy(self, quick: bool = False, root: str = "") -> Entries:
        """The state now. A quick look trusts a large value that shows no sign of a change."""
        self.look(quick)
        return self.state(root)

    def changed(self) -> Entries:
        """The state that is no longer as it first was."""
        return {k: value for k, value in self.copy().items() if not equal(value, self.initial[k])}

    def restore(self, saved: Mapping[Key, Any], quick: bool = False, root: str = "") -> None:
        """Write a copy back. What became state after it was made goes back to its first value."""
        self.look(quick)
        self.put(
            {k: v for k, v in self.initial.items() if k[0].startswith(root)} | {**saved}, quick
        )

    def restore_known(self, saved: Mapping[Key, Any], quick: bool = False) -> None:
        """Write a copy back, and leave alone whatever else has changed."""
        self._changes(quick)
        self.put(saved, quick)

    def put(self, entries: Mapping[Key, Any], quick: bool = False) -> None:
        """Write these entries where they differ from the last look. They are state from now on."""
        wanted = {}
        for key, value in entries.items():
            if self._has(key) and key not in self._bulk:
                self._mark(key, self._value(key))
                if not equal(value, self._value(key)):
                    wanted[key] = value
        if wanted:
            self._write({key: value for key, value in wanted.items() if key[1] != DECLARED})
            self._scan(quick=quick)
        for key, value in wanted.items():
            access = attributes.declared_state(self._copier.homes[key[0]])
            if key[1] == DECLARED and access and not equal(value, self._value(key)):
                # The object may keep what it loads, so that is built anew.
                access[1](copies.rebuilt(value, self.device, self._copier.parameters))
                self.look(quick)

    def take_over(self, initial: Entries, present: Entries) -> None:
        """After a load. What belongs to an object that the lab lacks waits until it is given."""
        self.initial |= {key: value for key, value in initial.items() if key in self.initial}
        self.waiting = {key: value for key, value in present.items() if not self._has(key)}

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keep the tensors of the last look alive, so that a restore gives those very ones back."""
        self._pinned.append(self._copier.live)
        try:
            yield
        finally:
            self._pinned.pop()

    def home(self, address: str) -> object:
        return self._copier.homes[address]

    def by_owner(self, keys: Iterable[Key]) -> set[tuple[int, str]]:
        """These entries, with the id of each object in place of its address."""
        homes = self._copier.homes
        return {(id(homes[address]), name) for address, name in keys if address in homes}

    def data_objects(self) -> list[object]:
        return [value for address, value in self._copier.homes.items() if address.startswith(DATA)]

    def fork(self, memo: dict[int, Any]) -> Objects:
        """The same for the deep copies in `memo`. What is not in there, the two share."""
        other = Objects()
        copied = {key for key, value in memo.items() if id(value) != key}
        other.initial, other._family = dict(self.initial), self._family
        other._shared = tuple(
            address
            for address, root in self._roots.items()
            if address.startswith((DATA, TRACKED)) and id(unboxed(root)) not in copied
        )
        for address, value in self._copier.homes.items():
            if address.startswith(other._shared):
                other._copier.adopt(address, value)
            elif not address.startswith(CALLBACKS):
                other._copier.adopt(address, deep_copy(value, memo))
        return other

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For a fork: have its own state on the objects that it shares, and then give them back."""
        if (own := self._own) is None:
            yield
            return
        self._own = None
        self._scan()
        outside = dict(self._seen)
        self._put_shared(own)
        # Other differences are changes by hand, for the next look to find.
        self._seen, self._constant = self._seen | own, {}
        try:
            yield
        finally:
            self._changes()
            self.lend()
            self._put_shared(outside)

    def lend(self) -> None:
        """For a fork: note how it leaves the objects that it shares."""
        self._own = dict(self._seen) if self._shared else None

    def _put_shared(self, seen: Seen) -> None:
        keys = (key for key in self._family if key[0].startswith(self._shared) and key[0] in seen)
        entries = {key: seen[key[0]].get(key[1], ABSENT) for key in keys}
        self.initial = entries | self.initial
        self.put(entries)

    def _retire(self, address: str, root: object) -> None:
        """Set aside what is known about an object, which a rewind may bring back."""
        copier, inside = self._copier, (f"{address}.", f"{address}[")
        homes = {a: v for a, v in copier.homes.items() if a == address or a.startswith(inside)}
        for place, value in homes.items():
            del copier.homes[place]
            copier.addresses.pop(id(value), None)
            self._seen.pop(place, None)
        initial = {key: self.initial.pop(key) for key in list(self.initial) if key[0] in homes}
        if not address.startswith((MODEL, DATA, TRACKED, CALLBACKS)):
            self._retired[id(root)] = root, homes, initial

    def _write(self, entries: Entries) -> None:
        copier, homes = self._copier, self._copier.homes
        live = list(copier.live.values()) + [
            (value, copy)  # with its graph, which a paused step may need
            for pinned in self._pinned
            for key, (value, copy) in pinned.items()
            if key not in copier.live and copy.kind == "tensor"
            if copies.same_bits(copy.content, value)
        ]
        builder = Builder(copier, self.device, live)

        def is_view(key: Key) -> bool:  # it comes last, and is then right if its base is state
            return copies.is_view(homes.get(getattr(entries[key], "home", None) or ""))

        for address, name in sorted(entries, key=is_view):
            value = entries[address, name]
            if equal(value, ABSENT):
                attributes.delete_attribute(homes[address], name)
                continue
            try:
                attributes.set_attribute(homes[address], name, builder.build(value))
            except LookupError:
                warnings.warn(
                    f"{address}.{name} cannot be put back. It was too large to copy before a step "
                    "first changed it, or it holds an object that this lab was not built with. "
                    "Pass it to lab.track when you make the lab.",
                    stacklevel=2,
                )

    def _has(self, key: Key) -> bool:
        return key[0] in self._seen and key[1] not in attributes.BOOKKEEPING

    def _value(self, key: Key) -> Any:
        return self._seen[key[0]].get(key[1], ABSENT)

    def _mark(self, key: Key, first: object) -> None:
        """Count an entry as state."""
        if key not in self._bulk:
            self.initial.setdefault(key, first)
            self._family.add(key)

    def _changes(self, quick: bool = False, adopting: bool = False) -> Entries:
        """Look again, and return the earlier values of the entries that have changed."""
        before = dict(self._seen)
        self._scan(adopting, quick)
        return {
            (address, name): old.get(name, ABSENT)
            for address, new in self._seen.items()
            if (old := before.get(address, new)) is not new
            for name in old | new
            if not equal(old.get(name, ABSENT), new.get(name, ABSENT))
            if (address, name) not in self._bulk
        }

    def _scan(self, adopting: bool = False, quick: bool = False) -> None:
        """Copy every entry that can be reached from the roots."""
        copier, done = self._copier, set()
        queue = [(copier.addresses.get(id(root), a), root) for a, root in self._roots.items()]
        copier.visit = lambda address, value: queue.append((address, value))
        copier.begin_pass()
        for address, owner in queue:
            if (known := self._constant.get(address)) is not None:
                values = vars(owner).values()
                if len(known) == len(values) and all(map(operator.is_, known, values)):
                    continue
                del self._constant[address]
            if address not in done:
                done.add(address)
                self._scan_object(address, owner, adopting, quick)
        self.size = len(copier.live)

    def _scan_object(self, address: str, owner: Any, adopting: bool, quick: bool) -> None:
        copier, old, new = self._copier, self._seen.get(address), {}
        of_model, of_data = id(owner) in self._modules, address.startswith(DATA)
        tracked = address.startswith(TRACKED) or id(owner) in self._tracked
        # The `state_dict` of a loader or a data set moves its iterator, which the cursor does here.
        access = attributes.generator_state(owner) if of_data else attributes.declared_state(owner)
        hidden = address.startswith(CALLBACKS) or not (of_model or attributes.is_plain(owner))
        held = {} if hidden else attributes.attributes_of(owner, of_model)
        for name, value in held.items():
            key = address, name
            known, free = key in self.initial, tracked or id(value) in self._tracked
            if free or type(value) in ATOMS:
                self._bulk.pop(key, None)
            elif key in self._bulk and not self._bulk_changed(key, value, quick):
                continue
            free |= key in self.initial and not of_data
            allowance = UNLIMITED if free else MAX_DATA_BYTES if of_data else MAX_BYTES
            copier.allowance, copier.trusting = allowance, quick and not known
            try:
                new[name] = copier.copy(
                    value, f"{address}.{name}" if adopting and not known else None
                )
            except TooLarge:
                self._bulk[key] = Bulk(value, _sample(value), not of_data and _is_zeros(value))
                self.initial.pop(key, None)
                continue
            if tracked and old is None and allowance - copier.allowance < TRACKED_AT_ONCE:
                self._mark(key, new[name])
        if access is not None:
            state = copies.snapshot_of(access[0](), copier.parameters)
            earlier = (old or {}).get(DECLARED, ABSENT)
            new[DECLARED] = earlier if equal(state, earlier) else state
            self._mark((address, DECLARED), new[DECLARED])
        elif of_model and all(map(_is_constant, held.values())):
            self._constant[address] = tuple(vars(owner).values())
        if old is None or old.keys() != new.keys() or any(old[n] is not new[n] for n in new):
            self._seen[address] = new

    def _bulk_changed(self, key: Key, value: Any, quick: bool) -> bool:
        """Whether bulk turns out to be state. In data it is a cache, and elsewhere if replaced."""
        bulk = self._bulk[key]
        if key[0].startswith(DATA) or value is not bulk.value:
            self._bulk[key] = Bulk(None, None, False)
            return False
        if _sample(value) == bulk.sample and (quick or not bulk.zeros or _is_zeros(value)):
            return False
        del self._bulk[key]
        first = LOST
        if bulk.zeros:
            like = torch.zeros_like(value) if isinstance(value, Tensor) else np.zeros_like(value)
            first = copies.snapshot_of(like)._replace(home=self._copier.addresses.get(id(value)))
        self._mark(key, first)
        return True


def _is_constant(value: object) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(map(_is_constant, value)))


def _is_zeros(value: object) -> bool:
    """A memory that is allocated ahead of its use starts so, and then needs no copy."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return not value.any()
    return isinstance(value, Tensor) and not value.any()


def _sample(value: Any, depth: int = 3) -> object:
    """Something that most changes to a large value alter."""
    if isinstance(value, Tensor) and value.layout == torch.strided and value.ndim:
        version = 0 if value.is_inference() else value._version
        return version, value.is_cpu and digest(value[:: 1 + len(value) // 16])
    if isinstance(value, np.ndarray) and value.ndim:
        return value[:: 1 + len(value) // 16].tobytes()
    if isinstance(value, copies.CONTAINERS) and depth:
        items = value.values() if isinstance(value, dict) else value
        return len(value), [_sample(item, depth - 1) for item in itertools.islice(items, 8)]
    return value if type(value) in ATOMS else id(value)
