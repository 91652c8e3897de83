"""Large values: telling cheaply whether one has changed, and copying only the part that has."""

from __future__ import annotations

import ctypes
import itertools
import operator
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from labkit.runtime.attributes import ATOMS, CONTAINERS, attributes_of, items_of
from labkit.runtime.model_tensors import digest

PAGE_BYTES = 2**18
SAMPLE = 64  # items or rows

Array = TypeVar("Array", Tensor, np.ndarray)
Pages = list[Tensor | int]  # the bytes of an array; a page of zeros is just its length


def octets_of(value: Tensor | np.ndarray) -> np.ndarray:
    """The bytes of an array, or of a contiguous tensor that the caller keeps alive."""
    if isinstance(value, Tensor):  # `.numpy()` would forbid resizing it
        memory = (ctypes.c_char * value.nbytes).from_address(value.data_ptr())
        return np.frombuffer(memoryview(memory), np.uint8)
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)


def to_pages(value: Tensor | np.ndarray, earlier: Pages | None) -> Pages:
    """A copy that shares the pages that are as they were. If all are, it is `earlier` itself."""
    pages: Pages = []
    octets = octets_of(value)
    for number, start in enumerate(range(0, len(octets), PAGE_BYTES)):
        part, old = octets[start : start + PAGE_BYTES], earlier and earlier[number]
        if isinstance(old, Tensor) and np.array_equal(part, old.numpy()):
            pages.append(old)
        elif part.max():
            pages.append(torch.from_numpy(part.copy()))
        else:
            pages.append(old if isinstance(old, int) else len(part))
    return earlier if earlier and same_items(pages, earlier) else pages


def write_pages(pages: Pages, value: Array) -> Array:
    """Fill a contiguous array. Zeros are not written over zeros, which may take no memory yet."""
    octets = octets_of(value)
    for start, page in zip(range(0, len(octets), PAGE_BYTES), pages):
        part = octets[start : start + PAGE_BYTES]
        if isinstance(page, Tensor):
            part[:] = page.numpy()
        elif part.max():
            part[:] = 0
    return value


def is_mostly_zeros(value: Tensor | np.ndarray) -> bool:
    """A memory that is allocated ahead of its use is, and its copy then takes little room."""
    sample = _spread(value)
    return bool(100 * np.count_nonzero(sample) <= len(sample))


def same_items(a: Collection[object], b: Collection[object]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


class Group:
    """Some items of a long container, such as a replay memory, that are checked together.

    It sees a write to a tensor by its version, and one to a large array by a sample.
    """

    def __init__(
        self, items: Sequence[object], live: dict[int, tuple[Any, Any]], cost: float
    ) -> None:
        self.ids, self.cost, self.usable = set(map(id, items)), cost, True
        self.live: dict[int, tuple[Any, Any]] = {}  # by id, all that they hold, with its copy
        self._views: list[Iterable[object]] = []
        self._tensors: list[Tensor] = []
        self._arrays: list[np.ndarray] = []
        waiting = list(items)
        for value in waiting:
            if type(value) not in ATOMS and id(value) not in self.live:
                self.live[id(value)] = live.get(id(value), (value, None))
                waiting += self._add(*self.live[id(value)])
        self._held, self._marks = self._read()

    def is_unchanged(self) -> bool:
        held, marks = self._read()
        return marks == self._marks and same_items(held, self._held)

    def _add(self, value: Any, copy: Any) -> Iterable[object]:
        """Start to watch an object, and return those that it holds."""
        kind = copy.kind if copy is not None and copy.home is None else None
        if kind == "tensor" and not (value.requires_grad and value.is_leaf):
            self._tensors += [] if value.is_inference() else [value]
        elif kind == "array":
            whole = value.size <= 16 * SAMPLE or not value.flags.c_contiguous
            self._arrays.append(value if whole else value.ravel()[:: value.size // SAMPLE | 1])
        elif kind == "container":
            if not isinstance(value, tuple):
                self._views += (
                    [value.keys(), value.values()] if isinstance(value, dict) else [value]
                )
            return items_of(value)
        elif kind == "object" and not isinstance(value, torch.nn.Module):
            slotted = hasattr(value, "__slots__")
            self._views.append(_Slots(value) if slotted else vars(value).values())
            return attributes_of(value).values()
        elif kind not in ("scalar", "constant", "reference"):
            self.usable = False
        return ()

    def _read(self) -> tuple[list[object], list[object]]:
        versions = map(operator.attrgetter("_version"), self._tensors)
        marks = [*versions, *map(np.ndarray.tobytes, self._arrays)]
        return list(itertools.chain.from_iterable(self._views)), marks


class _Slots:
    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __iter__(self) -> Iterator[object]:
        return iter(attributes_of(self._owner).values())


class Bulk:
    """A value that is too large to copy, known by a sample and by the items that it held."""

    def __init__(self, value: Any, keep_items: bool) -> None:
        self.note(value)
        self.began_empty = _is_empty(value)
        self.items = items_of(value) if keep_items and isinstance(value, CONTAINERS) else None

    def note(self, value: Any) -> None:
        self.value, self.sample = value, _sample(value)

    def has_other_items(self) -> bool:
        return self.items is not None and not same_items(items_of(self.value), self.items)

    def differs_from(self, value: object) -> bool:
        return value is not self.value or _sample(value) != self.sample

    def order_of(self, value: object) -> Tensor | None:
        """If this is a list of the same items, the place that each had at first."""
        if self.items is None or type(value) is not list or len(value) != len(self.items):
            return None
        places = dict(zip(map(id, self.items), itertools.count()))
        order = [places.get(id(item), -1) for item in value]
        return None if -1 in order else torch.tensor(order, dtype=torch.int32)

    def put_in_order(self, order: Tensor | None) -> None:
        if self.items is None or (order is not None and len(order) != len(self.items)):
            raise LookupError
        self.value[:] = self.items if order is None else [self.items[i] for i in order.tolist()]


def _is_empty(value: object) -> bool:
    if isinstance(value, Tensor):
        dense = value.layout == torch.strided and value.is_cpu and value.is_contiguous()
        return dense and type(value) is Tensor and not _spread(value).any()
    dense = type(value) is np.ndarray and value.flags.c_contiguous and not value.dtype.hasobject
    return dense and not _spread(cast(np.ndarray, value)).any()


def _spread(value: Tensor | np.ndarray) -> np.ndarray:
    return octets_of(value)[:: value.nbytes // 4099 | 1]


def _sample(value: Any, depth: int = 3) -> object:
    """Something that most changes to a large value alter."""
    if isinstance(value, Tensor) and value.layout == torch.strided and value.ndim:
        version = 0 if value.is_inference() else value._version
        return version, value.is_cpu and digest(value[:: 1 + len(value) // 16])
    if isinstance(value, np.ndarray) and value.ndim:
        return value[:: 1 + len(value) // 16].tobytes()
    if isinstance(value, CONTAINERS) and depth:
        items = value.values() if isinstance(value, dict) else value
        spread = value[:: 1 + len(value) // SAMPLE] if isinstance(value, list) else []
        last = [value[-1]] if isinstance(value, deque) and value else []
        first = [_sample(item, depth - 1) for item in itertools.islice(items, 8)]
        return len(value), first, list(map(id, spread + last))
    return repr(value) if type(value) is float else value if type(value) in ATOMS else id(value)
