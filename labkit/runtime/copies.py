"""Copies of plain Python values, as data that a file can hold, and the way back from them.

A mutable object that was there when the lab first looked has a *home*: an address such as
"model.head.queue". A copy of it is written back into that very object, so that other references
to it stay good. Any other object is built anew, since it may share memory with the user's data.
An object that is part of a cycle has a home of a passing kind, for as long as it is in use.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import random
import types
import uuid
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from labkit.runtime import attributes, bulk
from labkit.runtime.attributes import ATOMS, CONTAINERS, generator_state, set_attribute
from labkit.runtime.model_tensors import can_hold, same_bits

ITEM_BYTES = 2048  # what an object is charged against a limit, for the time that it takes to visit
SMALL = 256  # items, or elements
NESTED = ("objects", "container", "object", "extended")  # the kinds that hold a list of copies
GROUP = 64  # items of a long container
MAX_DEPTH = 100
UNLIMITED = 2.0**50  # bytes


class Copy(NamedTuple):
    """The content of one object. A number, a string or None is its own copy."""

    kind: str
    content: Any = None
    home: str | None = None
    form: Any = None  # the class, and whatever else it takes to build one


ABSENT = Copy("absent")


class TooLarge(Exception):
    """The value is bulk data."""


Live = dict[int, tuple[Any, Copy]]  # by id, objects and their copies


class Copier:
    """Makes copies that share whatever has not changed since the pass before."""

    def __init__(self) -> None:
        self.homes: dict[str, Any] = {}
        self.addresses: dict[int, str] = {}
        self.parameters: dict[str, Tensor] = {}  # the model's, which are copied by name
        self.foreign: set[int] = set()  # objects whose state has another owner
        self.visit: Callable[[str, object], None] = lambda address, value: None
        self.allowance = UNLIMITED  # bytes that the value being copied may still take
        self.trusting = False  # a large value then counts as unchanged unless it shows otherwise
        self.admits_zeros = True  # an array of zeros then takes nothing from the allowance
        self.pages = 0  # of the large arrays in this pass
        self.live: Live = {}  # each object of this pass
        self.cycles: Live = {}  # those that hold themselves, with what stands for them inside
        self._groups: list[bulk.Group] = []
        self._open: set[int] = set()  # the objects being copied
        self._parameter_names: dict[int, str] = {}
        self._versions: WeakIdKeyDictionary = WeakIdKeyDictionary()  # of tensors, when last copied
        self.begin_pass()

    def set_parameters(self, parameters: dict[str, Tensor]) -> None:
        self.parameters = parameters
        self._parameter_names = {id(parameter): name for name, parameter in parameters.items()}

    def begin_pass(self) -> None:
        self._earlier, self._earlier_groups = self.live, self._groups
        self.cycles = {key: pair for key, pair in self.cycles.items() if key in self.live}
        self.live, self._groups, self.pages = {}, [], 0

    def adopt(self, address: str, value: object) -> None:
        if address in self.homes:
            self.addresses.pop(id(self.homes[address]), None)
        self.homes[address], self.addresses[id(value)] = value, address

    def copy(self, value: object, address: str | None = None) -> Any:
        """Given an address, an object that has no home yet gets that one."""
        if type(value) in ATOMS:
            return value
        key = id(value)
        if key in self.live:
            return self.live[key][1]
        if key in self._open:
            return self._cycle(value)
        self._charge(ITEM_BYTES if len(self._open) < MAX_DEPTH else math.inf)
        earlier = self._earlier.get(key, (None, None))[1]
        self._open.add(key)
        try:
            made = self._make(value, address, _core(earlier))
            if made.kind in ("tensor", "container") and (extras := attributes.extras_of(value)):
                parts = self._items(extras, address and f"{address}.__dict__")
                made = Copy("extended", [made, *parts], made.home)
        finally:
            self._open.remove(key)
        if key in self.cycles and made.home is None:
            made = made._replace(home=self.cycles[key][1].home)
        made = earlier if earlier is not None and _same_parts(made, earlier) else made
        self.live[key] = value, made
        return made

    def container(self, value: object, items: list[Any]) -> Copy:
        """The copy of a container whose items have these copies."""
        option: object = value.maxlen if isinstance(value, deque) else None
        option = value.default_factory if isinstance(value, defaultdict) else option
        return Copy("container", items, self.addresses.get(id(value)), (type(value), option))

    def _charge(self, nbytes: float) -> None:
        if nbytes >= self.allowance:
            raise TooLarge
        self.allowance -= nbytes

    def _cycle(self, value: object) -> Copy:
        """What stands for an object inside itself: its home, and an empty one of its kind."""
        if isinstance(value, (tuple, frozenset, Tensor, np.ndarray)):
            return Copy("reference", value)
        if id(value) not in self.cycles:
            empty = Copy("object", [], None, type(value))
            empty = self.container(value, []) if isinstance(value, CONTAINERS) else empty
            home = empty.home or f"#{uuid.uuid4().hex}"
            self.cycles[id(value)] = value, Copy("cycle", empty._replace(home=None), home)
        return self.cycles[id(value)][1]

    def _make(self, value: Any, address: str | None, earlier: Copy | None) -> Copy:
        key, kind = id(value), type(value)
        if key in self._parameter_names:
            return Copy("parameter", self._parameter_names[key])
        if isinstance(value, np.generic):
            return self._array(np.asarray(value), None, earlier)._replace(kind="scalar")
        if isinstance(value, (complex, bytes, range)) and kind.__module__ == "builtins":
            return Copy("constant", value)
        content = isinstance(value, (Tensor, np.ndarray, *CONTAINERS))
        known = content or attributes.is_plain(value) or key in self.addresses
        if key in self.foreign or not known or isinstance(value, np.memmap):
            return Copy("reference", value)
        if address and key not in self.addresses and not isinstance(value, (tuple, frozenset)):
            self.adopt(address, value)
        home = self.addresses.get(key)
        if isinstance(value, Tensor):
            return self._tensor(value, home, earlier)
        if isinstance(value, np.ndarray):
            return self._array(value, home, earlier)
        if content:
            self._charge(64 * len(value))
            if earlier is not None and self.trusting and len(value) > SMALL:
                if len(earlier.content) == len(value) * (1 + isinstance(value, dict)):
                    return earlier
            made = self.container(value, self._items(value, address))
            return earlier if earlier is not None and _same_parts(made, earlier) else made
        if home is not None:  # its attributes are entries of their own
            self.visit(home, value)
            return Copy("home", None, home, attributes.class_name(kind))
        if (access := generator_state(value)) is not None:
            return Copy("generator", self.copy(access[0]()), None, kind)
        if isinstance(value, (types.MethodType, functools.partial)):
            return Copy("reference", value)
        held = vars(value) if isinstance(value, nn.Module) else attributes.attributes_of(value)
        return Copy("object", self._items(held, None), None, kind)

    def _tensor(self, value: Tensor, home: str | None, earlier: Copy | None) -> Copy:
        if type(value) not in (Tensor, nn.Parameter) or value.is_nested or value.is_meta:
            return Copy("reference", value)
        if torch._C._functorch.is_functorch_wrapped_tensor(value):
            return Copy("reference", value)
        form: tuple[Any, ...] = (type(value), value.is_leaf and value.requires_grad, value.is_cpu)
        size = value.nbytes if value.layout == torch.strided else 0
        trusted = False
        if value.numel() > SMALL or not value.is_cpu:  # comparing takes long, or waits for a device
            version = 0 if value.is_inference() else value._version
            trusted = self.trusting and self._versions.get(value) == version
            self._versions[value] = version
        if size > 4 * bulk.PAGE_BYTES and value.is_cpu and value.is_leaf:
            if value.is_contiguous() and not (value.is_conj() or value.is_quantized):
                form += value.dtype, tuple(value.shape)
                return self._paged(Copy("tensor", None, home, form), value, earlier, trusted)
        self._charge(size if value.is_leaf else 4 * size)  # with a graph it is seldom read again
        if earlier is not None and (earlier.home, earlier.form) == (home, form):
            if trusted or same_bits(value, earlier.content):
                return earlier
        return Copy("tensor", value.detach().clone(), home, form)

    def _array(self, value: np.ndarray, home: str | None, earlier: Copy | None) -> Copy:
        form = (np.lib.format.dtype_to_descr(value.dtype), value.shape)
        if value.nbytes > 4 * bulk.PAGE_BYTES and not value.dtype.hasobject:
            return self._paged(Copy("array", None, home, form), value, earlier, self.trusting)
        self._charge(value.nbytes)
        if value.dtype.hasobject:
            return Copy("objects", self._items(list(value.flat), None), home, value.shape)
        if earlier is not None and (earlier.home, earlier.form) == (home, form):
            trusted = self.trusting and value.size > SMALL
            if trusted or value.tobytes() == earlier.content.numpy().tobytes():
                return earlier
        return Copy("array", torch.from_numpy(bulk.octets_of(value).copy()), home, form)

    def _paged(self, made: Copy, value: Any, earlier: Copy | None, trusted: bool) -> Copy:
        if earlier is not None and (earlier.home, earlier.form) != (made.home, made.form):
            earlier = None
        if not (earlier and self.admits_zeros):
            contiguous = isinstance(value, Tensor) or value.flags.c_contiguous
            if not (self.admits_zeros and contiguous and bulk.is_mostly_zeros(value)):
                self._charge(value.nbytes)
        self.pages += value.nbytes // bulk.PAGE_BYTES
        if earlier is not None and trusted:
            return earlier
        pages = bulk.to_pages(value, None if earlier is None else earlier.content)
        return earlier if earlier and pages is earlier.content else made._replace(content=pages)

    def _items(self, container: Any, address: str | None) -> list[Any]:
        items = attributes.items_of(container)
        if ATOMS.issuperset(map(type, items)):
            return items
        if len(container) > SMALL:
            self._copy_in_groups(items)
        elif address:
            is_dict = isinstance(container, dict)
            names = [n for key in container for n in (None, key)] if is_dict else range(len(items))
            places = (f"{address}[{n!r}]" if type(n) in (int, str) else None for n in names)
            return list(map(self.copy, items, places))
        return list(map(self.copy, items))

    def _copy_in_groups(self, items: list[Any]) -> None:
        """Visit only the items that are new, or in a group that has changed."""
        present, live = set(map(id, items)), self.live
        for group in self._earlier_groups:
            if group.ids <= present and not group.ids <= live.keys() and group.is_unchanged():
                self._charge(group.cost)
                live.update(group.live)
                self._groups.append(group)
        new = [item for item in items if id(item) not in live and type(item) not in ATOMS]
        for start in range(0, len(new) - GROUP + 1, GROUP):
            members, allowance = new[start : start + GROUP], self.allowance
            for item in members:
                self.copy(item)
            if (group := bulk.Group(members, live, allowance - self.allowance)).usable:
                self._groups.append(group)


class Builder:
    """Turns copies back into objects. Two uses of one copy give one object."""

    def __init__(
        self,
        copier: Copier,
        device: torch.device,
        live: Iterable[tuple[Any, Copy]] = (),
        make_home: Callable[[str, str], object] | None = None,  # from an address and a class
    ) -> None:
        self._copier, self._device, self._make_home = copier, device, make_home
        # An object that still has the content of its copy need not be built.
        self._built: dict[int, Any] = {_identity(copy): value for value, copy in live}
        self._cycles = {copy.home: value for value, copy in copier.cycles.values()}

    def build(self, copy: object) -> Any:
        if type(copy) is not Copy:
            return copy
        if copy.kind in ("reference", "constant"):
            return copy.content
        if copy.kind == "parameter":
            return self._copier.parameters[copy.content]
        if (key := _identity(copy)) not in self._built:
            self._built[key] = self._make(copy)
        return self._built[key]

    def _home(self, copy: Copy) -> Any:
        return self._copier.homes.get(copy.home or "", self._cycles.get(copy.home))

    def _make(self, copy: Copy) -> Any:
        kind, content, address, form = copy
        parts = list(map(self.build, content[kind == "extended" :])) if kind in NESTED else []
        home = self._home(copy)  # in a cycle, building the parts has given it one
        match kind:
            case "lost":
                raise LookupError
            case "home":
                if home is None and self._make_home and address and form:
                    return self._make_home(address, form)
                return self._copier.homes[address or ""]
            case "cycle":
                return self._cycles.setdefault(
                    address, self._make(content) if home is None else home
                )
            case "tensor":
                if type(content) is list:
                    if _takes_pages(home, *form[3:]):
                        return _without_gradient(bulk.write_pages(content, home))
                    content = bulk.write_pages(
                        content, torch.empty(form[4], dtype=form[3], device="cpu")
                    )
                if isinstance(home, Tensor) and is_view(home):
                    if same_bits(home, content):
                        return _without_gradient(home)
                elif isinstance(home, Tensor) and can_hold(home, content):
                    with torch.inference_mode(home.is_inference()), torch.no_grad():
                        home.data.copy_(content)
                    return _without_gradient(home)
                value = content.to("cpu" if form[2] else self._device, copy=True)
                value = nn.Parameter(value, form[1]) if form[0] is nn.Parameter else value
                return value.requires_grad_(form[1])
            case "array" | "scalar":
                dtype = np.lib.format.descr_to_dtype(form[0])
                if type(content) is not list:
                    return _into(home, np.ndarray(form[1], dtype, content.numpy()).copy(), kind)
                if _takes_pages(home, dtype, form[1]):
                    return bulk.write_pages(content, home)
                return _into(home, bulk.write_pages(content, np.zeros(form[1], dtype)), kind)
            case "objects":
                return _into(home, np.fromiter(parts, object).reshape(form), kind)
            case "container":
                return _fill(home, parts, *form)
            case "generator":
                state = self.build(content)
                generator = _new_generator(form, state)
                access = generator_state(generator)
                assert access is not None
                access[1](state)
                return generator
            case "extended":
                value = self._make(content[0]._replace(home=address))
            case _:
                value = attributes.empty(form) if home is None else home
                for name in attributes.attributes_of(home):
                    attributes.delete_attribute(value, name)
        for name, part in zip(parts[::2], parts[1::2]):
            set_attribute(value, name, part)
        return value


def snapshot_of(
    value: object, parameters: dict[str, Tensor] | None = None, copier: Copier | None = None
) -> Any:
    """A copy of any size, with no homes. Those from one `copier` share what has not changed."""
    copier = copier or Copier()
    copier.begin_pass()
    copier.allowance = UNLIMITED
    copier.set_parameters(parameters or {})
    return copier.copy(value)


def rebuilt(copy: object, device: torch.device, parameters: dict[str, Tensor] | None = None) -> Any:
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
    if new.kind not in NESTED:
        return new.content is old.content or (new.kind == "generator" and equal(new, old))
    pairs = zip(new.content, old.content)
    others = itertools.compress(pairs, map(operator.is_not, new.content, old.content))
    return len(new.content) == len(old.content) and all(
        type(a) is type(b) is not Copy and a == b for a, b in others
    )


def _core(copy: Copy | None) -> Copy | None:
    return copy.content[0] if copy is not None and copy.kind == "extended" else copy


def _without_gradient(tensor: Tensor) -> Tensor:
    if tensor.is_leaf:
        tensor.grad = None
    return tensor


def _identity(copy: Copy) -> int:
    return id(copy if copy.content is None else copy.content)


def _takes_pages(home: Any, dtype: object, shape: tuple[int, ...]) -> bool:
    if isinstance(home, Tensor):
        ready = home.is_cpu and home.layout == torch.strided and home.is_contiguous()
    else:
        ready = isinstance(home, np.ndarray) and home.flags.c_contiguous and home.flags.writeable
    return ready and (home.dtype, home.shape) == (dtype, shape) and not is_view(home)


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
    attributes.extras_of(home).clear()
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
