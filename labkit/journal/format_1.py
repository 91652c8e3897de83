"""Checkpoints of format 1. Their JSON is rewritten as that of format 2, with no class of labkit's.

Format 1 has "kept" where format 2 has "objects": the `state_dict` of each stage and of the loss
scale, and the extra state and the generators of modules. It stores only the snapshots that replay
needs, and a metric object as its plain attributes and its inner metrics.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

Json = Any


def upgrade(document: dict[str, Json]) -> dict[str, Json]:
    edits = [
        [iteration, label, kind, _settings_edit(payload) if kind == "settings" else payload]
        for iteration, label, kind, payload in document["edits"]
    ]
    return document | {
        "present": _state(document["present"]),
        "snapshots": [[applied, _state(state), True] for applied, state in document["snapshots"]],
        "edits": edits,
        "initial": {"dict": []},
        "copies": [],
        "absent": {},
        "unchanged": _fields(document["present"])["frozen"],
        "relies_on": document.get("relies_on"),
    }


def _fields(encoded: Json) -> dict[str, Json]:
    return dict(encoded["dict"])


def _encoded(fields: dict[str, Json]) -> Json:
    return {"dict": [list(pair) for pair in fields.items()]}


def _entry(address: str, name: str, value: Json) -> Json:
    return [{"tuple": [address, name]}, {"copy of": value}]


def _state(encoded: Json) -> Json:
    state = _fields(encoded)
    tally = _fields(state["tally"])
    metrics = _fields(tally["objects"])
    entries = {name: {"dict": list(_metric(one, "tracked"))} for name, one in metrics.items()}
    state["tally"] = _encoded(tally | {"objects": _encoded(entries)})
    state["objects"] = _objects(state.pop("kept"))
    return _encoded(state)


def _settings_edit(payload: Json) -> Json:
    return payload and {"tuple": [payload["tuple"][0], _objects(payload["tuple"][1])]}


def _objects(kept: Json) -> Json:
    def address(name: str) -> str:
        if name.startswith("model."):
            return name.replace("..", ".").rstrip(".")
        return name if name == "loss scale" else f"stages.{name}"

    return {"dict": [_entry(address(n), "state_dict()", v) for n, v in _fields(kept).items()]}


def _metric(encoded: Json, address: str) -> Iterator[Json]:
    metric = _fields(encoded)
    yield from (_entry(address, name, value) for name, value in _fields(metric["own"]).items())
    for name, inner in _fields(metric["inner"]).items():
        yield from _metric(inner, f"{address}.{name}")
