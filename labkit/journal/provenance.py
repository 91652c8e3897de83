"""What a checkpoint relies on and does not hold, as JSON: facts about the data and the model."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from labkit.data.batches import PARTS
from labkit.data.data import Data
from labkit.data.loaders import generators, parts_of

Changing = Container[tuple[int, str]]  # the attributes that are state, by their owner's id
Facts = dict[str, Any]  # a dict among the values is the `_signature` of some content
BLOCK = 4096
CHUNK = 64 * BLOCK
NO_OPTIONS = ("training", "inplace")
OTHER_ROWS = (
    "other rows were chosen for training or validation (another split, split_seed or table), so "
    "validation may use rows that were trained on"
)


def data_facts(data: Data | None, state: Changing) -> dict[str, Facts]:
    """Facts about the training and the validation data. No sample or batch is drawn for them."""
    if data is None:
        return {}
    training, validation = _source_facts(data, state), {}
    training["validation"] = "none" if data.validation is None else "given"
    if data.rows is not None:
        training["shuffle"] = data.shuffle
    if data.validation is not None:
        validation = _source_facts(data.validation, state)
    return {"training": training, "validation": validation}


def data_differences(stored: Mapping[str, Facts], own: Mapping[str, Facts]) -> list[str]:
    found = []
    for role, facts in own.items():
        theirs = stored.get(role, {})
        names = [n for n in facts if n in theirs and not _agree(theirs[n], facts[n])]
        if "rows" in names and "length" not in names:
            found.append(OTHER_ROWS)
            names = [n for n in names if not isinstance(facts[n], dict)]
        for name in names:
            if not isinstance(facts[name], dict):
                found.append(_sentence(f"the {role} data's {name}", theirs[name], facts[name]))
            elif "length" not in names:
                found.append(f"the {role} data's {name} has other values")
    return list(dict.fromkeys(found))


def model_facts(model: nn.Module, state: Changing) -> Facts:
    """Each module's type and options, and the first name of each parameter that is tied."""
    first: dict[int, str] = {}
    ties = {
        name: original
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if (original := first.setdefault(id(parameter), name)) != name
    }
    modules = {
        name: [vars(module).get("original_name") or type(module).__name__, _options(module, state)]
        for name, module in model.named_modules(remove_duplicate=False)
    }
    return {"modules": modules, "ties": ties}


def tie_differences(stored: Facts, own: Facts) -> list[str]:
    def tie(facts: Facts, name: str) -> str:
        return f"tied to {facts['ties'][name]!r}" if name in facts["ties"] else "not tied"

    return [
        _sentence(repr(name), tie(stored, name), tie(own, name))
        for name in stored["ties"] | own["ties"]
        if tie(stored, name) != tie(own, name)
    ]


def module_differences(stored: Facts, own: Facts) -> list[str]:
    found = []
    for name in stored["modules"] | own["modules"]:
        label = f"the layer {name!r}" if name else "the model"
        (kind, options), (own_kind, own_options) = (
            facts["modules"].get(name, ("missing", {})) for facts in (stored, own)
        )
        if kind != own_kind:
            found.append(_sentence(label, kind, own_kind))
            continue
        found += [
            _sentence(f"{option} of {label} ({kind})", value, own_options[option])
            for option, value in options.items()
            if own_options.get(option, value) != value
        ]
    return found


def _sentence(subject: str, stored: object, own: object) -> str:
    return f"{subject} is {stored} in the file and {own} here"


def _options(module: nn.Module, state: Changing) -> dict[str, str]:
    return {
        name: text
        for name, value in vars(module).items()
        if name not in NO_OPTIONS and (id(module), name) not in state
        if not name.startswith("_") or inspect.isroutine(value)
        if (text := _spell(value)) is not None
    }


def _spell(value: object) -> str | None:
    """An option as text that is the same in every process, or None if it has no such text."""
    if isinstance(value, (int, float, np.number)) and not isinstance(value, bool):
        return f"{value:.12g}"
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    if isinstance(value, functools.partial):
        return _spell((value.func, *value.args, *sorted(value.keywords.items())))
    if isinstance(value, tuple):
        parts = [_spell(part) for part in value]
        return None if None in parts else f"({', '.join(map(str, parts))})"
    return getattr(value, "__name__", None) if inspect.isroutine(value) else None


def _source_facts(data: Data, state: Changing) -> Facts:
    if data.rows is not None:
        facts: Facts = {"length": len(data), "rows": _signature(data.rows)}
        if data._dataset is not None:
            return facts | _dataset_facts(data._dataset, state)
        return facts | {name: _signature(getattr(data, name)) for name in PARTS}
    loader = data._loader
    facts = {"steps_per_epoch": data._steps_per_epoch}
    with contextlib.suppress(TypeError, NotImplementedError):
        facts["length"] = len(loader)
    if isinstance(loader, (list, tuple)):
        facts["content"] = _signature(loader)
    if isinstance(loader, DataLoader):
        outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        samplers = parts_of(outer, ("sampler",))
        facts["sampler (shuffle)"] = type(samplers[-1]).__name__
        facts["number of generators"] = len(generators(loader))
        for name in ("batch_size", "drop_last", "shuffle", "seed", "replacement"):
            given = (vars(s)[name] for s in samplers if name in getattr(s, "__dict__", ()))
            facts[f"loader's {name}"] = _spell(next(given, None))
        if isinstance(loader.dataset, IterableDataset):  # workers take turns at its samples
            facts["num_workers"] = loader.num_workers
        facts |= _dataset_facts(loader.dataset, state)
        if chosen := [s.indices for s in samplers if hasattr(s, "indices")]:
            facts["rows"] = _signature([_numbers(indices) for indices in chosen])
        facts["sampler's weight"] = _signature([getattr(s, "weights", None) for s in samplers])
    return facts


def _dataset_facts(dataset: object, state: Changing) -> Facts:
    """The arrays that a data set holds. Reading a sample could move a generator of its own."""
    parts = parts_of(dataset, ("dataset", "datasets"))
    held = [
        {k: v for k, v in vars(part).items() if _is_content(v) and (id(part), k) not in state}
        if hasattr(part, "__dict__") and not isinstance(part, (Tensor, np.ndarray, list, tuple))
        else part
        for part in parts
        if not isinstance(part, Subset)
    ]
    facts = {"content": _signature(held)}
    if chosen := [_numbers(part.indices) for part in parts if isinstance(part, Subset)]:
        facts["rows"] = _signature(chosen)
    return facts


def _is_content(value: object) -> bool:
    """A list or a dict may be a cache or a log."""
    return isinstance(value, (Tensor, np.ndarray, tuple))


def _numbers(indices: Any) -> Tensor:
    return torch.tensor([int(index) for index in indices])


def _values_in(value: object) -> Iterator[np.ndarray]:
    """All the numbers in a structure, as flat arrays of a bounded length."""
    if isinstance(value, Tensor):
        value = value.detach().resolve_conj()
        value = value if value.layout == torch.strided else value.to_sparse().coalesce().values()
        flat = (torch.view_as_real(value) if value.is_complex() else value).reshape(-1)
        for start in range(0, len(flat), CHUNK):
            part = flat[start : start + CHUNK].cpu()
            yield (part.double() if part.is_floating_point() else part).numpy()
    elif isinstance(value, (np.ndarray, np.number, int, float)):
        array = np.asarray(value)
        if array.dtype.kind in "biuf" and not isinstance(value, np.memmap):
            array = array.reshape(-1)
            yield from (array[start : start + CHUNK] for start in range(0, len(array), CHUNK))
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _values_in(value[key])
    elif isinstance(value, (tuple, list)):
        for part in value:
            yield from _values_in(part)


def _signature(content: object) -> dict[str, list[float]]:
    """The count, the norm and two weighted sums of the values, apart for whole numbers and floats.

    Unlike a checksum, these tell a changed value from one that another processor rounded otherwise.
    """
    totals = {"whole": np.zeros(4), "float": np.zeros(4)}
    waiting: dict[str, list[np.ndarray]] = {kind: [] for kind in totals}
    counts = dict.fromkeys(totals, 0)
    for values in _values_in(content):
        kind = "float" if values.dtype.kind == "f" else "whole"
        waiting[kind].append(values)
        counts[kind] += len(values)
        if counts[kind] >= CHUNK:
            totals[kind] += _sums(waiting[kind], totals[kind][0])
            waiting[kind], counts[kind] = [], 0
    for kind, parts in waiting.items():
        totals[kind] += _sums(parts, totals[kind][0]) if parts else 0
    return {kind: [t[0], math.sqrt(t[1]), t[2], t[3]] for kind, t in totals.items()}


def _sums(parts: list[np.ndarray], offset: float) -> np.ndarray:
    """The count, the sum of squares, and two sums whose weights depend on a value's position."""
    values = np.concatenate(parts, dtype=float)
    if not np.abs(values).max() < 1e100:
        values = np.nan_to_num(values, nan=0.37, posinf=0.59, neginf=-0.83).clip(-1e100, 1e100)
    width = min(BLOCK, len(values))
    grid = np.concatenate([values, np.zeros(-len(values) % width)]).reshape(-1, width)
    columns = np.sin(np.arange(1.0, width + 1)[:, None] ** 2 * [0.7, 1.3])
    rows = 2 + np.sin((offset // BLOCK + np.arange(len(grid))) * 0.9)
    return np.array([len(values), values @ values, *(rows @ grid @ columns / 2)])


def _agree(stored: object, own: object) -> bool:
    if not (isinstance(stored, dict) and isinstance(own, dict)):
        return bool(stored == own)
    return all(
        stored[kind][0] == own[kind][0]
        and np.allclose(stored[kind], own[kind], rtol=0, atol=tolerance * own[kind][1])
        for kind, tolerance in (("whole", 1e-11), ("float", 1e-6))
    )
