"""Copies of plain Python values, as data that a file can hold, and the way back from them.

A mutable object that was there when the lab first looked has a *home*: an address such as
"model.head.queue". A copy of it is written back into that very object, so that other references
to it stay good. Any other object is built anew, since it may share memory with the user's data.
"""

from __future__ import annotations

import functools
import math
import random
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from labkit.runtime.attributes import attributes_of, generator_state, is_plain, set_attribute
from labkit.runtime.model_tensors import can_hold, same_bits

ATOMS = frozenset({type(None), bool, int, float, str})
CONTAINERS = (list, tuple, deque, set, frozenset, dict)
ITEM_BYTES = 2048  # what an object is charged against a limit, for the time that it takes to visit
SMALL = 256  # items, or elements


class Copy(NamedTuple):
    """The content of one object. A number, a string or None is its own copy."""

    kind: str
    content: Any = None
    home: str | None = None
    form: Any = None  # the class, and whatever else it takes to build one


ABSENT = Copy("absent")


class TooLarge(Exception):
    """The value is bulk data."""


class Copier:
    """Makes copies that share whatever has not changed since the pass before."""

    def __init__(self) -> None:
        self.homes: dict[str, Any] = {}
        self.addresses: dict[int, str] = {}
        self.parameters: dict[str, Tensor] = {}  # the model's, which are copied by name
        self.foreign: set[int] = set()  # objects whose state has another owner
        self.visit: Callable[[str, object], None] = lambda address, value: None
        self.allowance = 0.0  # bytes that the value being copied may still take
        self.trusting = False  # a large value then counts as unchanged unless it shows otherwise
        self.live: dict[int, tuple[Any, Copy]] = {}  # by id, each object of this pass and its copy
        self._earlier: dict[int, tuple[Any, Copy]] = {}
        self._parameter_names: dict[int, str] = {}
        self._versions: WeakIdKeyDictionary = WeakIdKeyDictionary()  # of tensors, when last copied

    def set_parameters(self, parameters: dict[str, Tensor]) -> None:
        self.parameters = parameters
        self._parameter_names = {id(parameter): name for name, parameter in parameters.items()}

    def begin_pass(self) -> None:
        self._earlier, self.live = self.live, {}

    def adopt(self, address: str, value: object) -> None:
        if address in self.homes:
            self.addresses.pop(id(self.homes[address]), None)
        self.homes[address], self.addresses[id(value)] = value, address

    def copy(self, value: Any, address: str | None = None) -> Any:
        """Given an address, an object that has no home yet gets that one."""
        if type(value) in ATOMS:
            return value
        key = id(value)
        if key in self.live:
            return self.live[key][1]
        earlier = self._earlier.get(key, (None, None))[1]
        self.allowance -= ITEM_BYTES
        if self.allowance < 0:
            raise TooLarge
        self.live[key] = value, Copy("reference", value)  # what a cycle meets
        try:
            made = self._make(value, address, earlier)
        finally:
            del self.live[key]
        made = earlier if earlier is not None and _same_parts(made, earlier) else made
        self.live[key] = value, made
        return made

    def _make(self, value: Any, address: str | None, earlier: Copy | None) -> Copy:
        key, kind = id(value), type(value)
        if key in self._parameter_names:
            return Copy("parameter", self._parameter_names[key])
        if isinstance(value, np.generic):
            return self._array(np.asarray(value), None, earlier)._replace(kind="scalar")
        if isinstance(value, (complex, bytes, range)) and kind.__module__ == "builtins":
            return Copy("constant", value)
        content = isinstance(value, (Tensor, np.ndarray, *CONTAINERS))
        if key in self.foreign or not (content or is_plain(value) or key in self.addresses):
            return Copy("reference", value)
        if address and key not in self.addresses and not isinstance(value, (tuple, frozenset)):
            self.adopt(address, value)
        home = self.addresses.get(key)
        if isinstance(value, Tensor):
            return self._tensor(value, home, earlier)
        if isinstance(value, np.ndarray):
            return self._array(value, home, earlier)
        if content:
            return self._container(value, home, address, earlier)
        if home is not None:  # its attributes are entries of their own
            self.visit(home, value)
            return Copy("home", None, home)
        if (access := generator_state(value)) is not None:
            return Copy("generator", self.copy(access[0]()), None, kind)
        if isinstance(value, (types.MethodType, functools.partial)):
            return Copy("reference", value)
        attributes = vars(value) if isinstance(value, nn.Module) else attributes_of(value)
        parts = [self.copy(part) for pair in attributes.items() for part in pair]
        return Copy("object", parts, None, kind)

    def _tensor(self, value: Tensor, home: str | None, earlier: Copy | None) -> Copy:
        if type(value) not in (Tensor, nn.Parameter) or value.is_nested or value.is_meta:
            return Copy("reference", value)
        if torch._C._functorch.is_functorch_wrapped_tensor(value):
            return Copy("reference", value)
        self.allowance -= value.nbytes if value.layout == torch.strided else 0
        if self.allowance < 0:
            raise TooLarge
        form = (type(value), value.is_leaf and value.requires_grad, value.is_cpu)
        trusted = False
        if value.numel() > SMALL or not value.is_cpu:  # comparing takes long, or waits for a device
            version = 0 if value.is_inference() else value._version
            trusted = self.trusting and self._versions.get(value) == version
            self._versions[value] = version
        if earlier is not None and (earlier.home, earlier.form) == (home, form):
            if trusted or same_bits(value, earlier.content):
                return earlier
        return Copy("tensor", value.detach().clone(), home, form)

    def _array(self, value: np.ndarray, home: str | None, earlier: Copy | None) -> Copy:
        self.allowance -= value.nbytes
        if self.allowance < 0:
            raise TooLarge
        if isinstance(value, np.memmap):
            return Copy("reference", value)
        if value.dtype.hasobject:
            return Copy("objects", list(map(self.copy, value.flat)), home, value.shape)
        form = (np.lib.format.dtype_to_descr(value.dtype), value.shape)
        alike = earlier is not None and (earlier.home, earlier.form) == (home, form)
        if earlier is not None and alike and self.trusting and value.size > SMALL:
            return earlier
        octets = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        if earlier is not None and alike and np.array_equal(octets, earlier.content.numpy()):
            return earlier
        return Copy("array", torch.from_numpy(octets.copy()), home, form)

    def _container(
        self, value: Any, home: str | None, address: str | None, earlier: Copy | None
    ) -> Copy:
        self.allowance -= 64 * len(value)
        if self.allowance < 0:
            raise TooLarge
        is_dict, is_long = isinstance(value, dict), len(value) > SMALL
        if earlier is not None and self.trusting and is_long and earlier.kind == "container":
            if len(earlier.content) == len(value) * (1 + is_dict):
                return earlier
        items = [part for pair in value.items() for part in pair] if is_dict else list(value)
        if not ATOMS.issuperset(map(type, items)):
            names = [k for key in value for k in (None, key)] if is_dict else range(len(items))
            items = [
                self.copy(item, f"{address}[{name!r}]")
                if address and not is_long and type(name) in (int, str)
                else self.copy(item)
                for name, item in zip(names, items)
            ]
        option = getattr(value, "maxlen", None) or getattr(value, "default_factory", None)
        return Copy("container", items, home, (type(value), option))


class Builder:
    """Turns copies back into objects. Two uses of one copy give one object."""

    def __init__(
        self, copier: Copier, device: torch.device, live: Iterable[tuple[Any, Copy]] = ()
    ) -> None:
        self._copier, self._device = copier, device
        # An object that still has the content of its copy need not be built.
        self._built: dict[int, Any] = {_identity(copy): value for value, copy in live}

    def build(self, copy: Any) -> Any:
        if type(copy) is not Copy:
            return copy
        if copy.kind in ("reference", "constant"):
            return copy.content
        if copy.kind == "parameter":
            return self._copier.parameters[copy.content]
        if (key := _identity(copy)) not in self._built:
            self._built[key] = self._make(copy, self._copier.homes.get(copy.home or ""))
        return self._built[key]

    def _make(self, copy: Copy, home: Any) -> Any:
        kind, content, _, form = copy
        match kind:
            case "lost":
                raise LookupError
            case "home":
                return self._copier.homes[copy.home or ""]
            case "tensor":
                if isinstance(home, Tensor) and is_view(home):
                    if same_bits(home, content):
                        return home
                elif isinstance(home, Tensor) and can_hold(home, content):
                    with torch.no_grad():
                        home.data.copy_(content)
                    return home
                value = content.to("cpu" if form[2] else self._device, copy=True)
                value = nn.Parameter(value, form[1]) if form[0] is nn.Parameter else value
                return value.requires_grad_(form[1])
            case "array" | "scalar":
                dtype = np.lib.format.descr_to_dtype(form[0])
                return _into(home, content.numpy().view(dtype).reshape(form[1]).copy(), kind)
            case "objects":
                return _into(
                    home, np.fromiter(map(self.build, content), object).reshape(form), kind
                )
            case "container":
                return _fill(home, [self.build(item) for item in content], *form)
            case "generator":
                state = self.build(content)
                generator = _new_generator(form, state)
                access = generator_state(generator)
                assert access is not None
                access[1](state)
                return generator
        value = form() if form is types.SimpleNamespace else object.__new__(form)
        for name, part in zip(content[::2], content[1::2]):
            set_attribute(value, name, self.build(part))
        return value


def snapshot_of(value: object, parameters: dict[str, Tensor] | None = None) -> Any:
    """A copy of any size, with no homes."""
    copier = Copier()
    copier.allowance = math.inf
    copier.set_parameters(parameters or {})
    return copier.copy(value)


def rebuilt(copy: Any, device: torch.device, parameters: dict[str, Tensor] | None = None) -> Any:
    """New objects with the content of a copy."""
    copier = Copier()
    copier.set_parameters(parameters or {})
    return Builder(copier, device).build(copy)


def is_view(value: object) -> bool:
    """Whether it is part of a larger array, such as the user's data, and so must not be written."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return value.untyped_storage().nbytes() > value.nbytes
    return isinstance(value, np.ndarray) and getattr(value.base, "nbytes", 0) > value.nbytes


def equal(a: Any, b: Any) -> bool:
    """Whether two copies hold the same content. NaN equals NaN."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is Copy:
        if (a.kind, a.home, a.form) != (b.kind, b.home, b.form):
            return False
        return a.content is b.content if a.kind == "reference" else equal(a.content, b.content)
    if isinstance(a, Tensor):
        return same_bits(a, b)
    if type(a) is list:
        return len(a) == len(b) and all(map(equal, a, b))
    return bool(a == b or (a != a and b != b))


def _same_parts(new: Copy, old: Copy) -> bool:
    if new is old or (new.kind, new.home, new.form) != (old.kind, old.home, old.form):
        return new is old
    if type(new.content) is not list or new.kind == "reference":
        return new.content is old.content or (new.kind == "generator" and equal(new, old))
    return len(new.content) == len(old.content) and all(
        a is b or (type(a) is type(b) is not Copy and a == b)
        for a, b in zip(new.content, old.content)
    )


def _identity(copy: Copy) -> int:
    return id(copy if copy.content is None else copy.content)


def _into(home: object, array: np.ndarray, kind: str) -> Any:
    if kind == "scalar":
        return array[()]
    fits = isinstance(home, np.ndarray) and (home.shape, home.dtype) == (array.shape, array.dtype)
    if isinstance(home, np.ndarray) and fits and is_view(home):
        return home if home.tobytes() == array.tobytes() else array
    if isinstance(home, np.ndarray) and fits and home.flags.writeable:
        home[...] = array
        return home
    return array


def _fill(home: Any, items: list[Any], kind: Any, option: Any) -> Any:
    """The container at home or a new one, with these items. No code of a subclass runs."""
    base: Any = next(
        c for c in (OrderedDict, defaultdict, torch.Size, *CONTAINERS) if issubclass(kind, c)
    )
    if issubclass(base, (tuple, frozenset)):
        return base.__new__(kind, items)
    if type(home) is not kind:
        home = base.__new__(kind)
        if base in (deque, defaultdict):
            base.__init__(home, *([(), option] if base is deque else [option]))
    base.clear(home)
    if isinstance(home, dict):
        for key, value in zip(items[::2], items[1::2]):
            base.__setitem__(home, key, value)
    else:
        (base.update if isinstance(home, set) else base.extend)(home, items)
    return home


def _new_generator(kind: type, state: Any) -> object:
    if kind is np.random.Generator:
        return np.random.Generator(getattr(np.random, state["bit_generator"])())
    if issubclass(kind, random.Random):
        return random.Random()
    return np.random.RandomState() if kind is np.random.RandomState else torch.Generator()
