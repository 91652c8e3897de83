"""The checkpoint: one safetensors file, whose metadata holds a version, JSON and a checksum."""

from __future__ import annotations

import json
import os
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from labkit.data.cursors import open_cursor
from labkit.data.files import write_atomically
from labkit.journal import provenance
from labkit.journal.codec import Decoder, Encoder, MissingCode
from labkit.journal.journal import Edit, Snapshot
from labkit.journal.run import Runner
from labkit.runtime.settings import Settings
from labkit.runtime.state import State, Trainer

FORMAT = "labkit checkpoint"
VERSION = 1
LARGEST_HEADER = 100_000_000  # the limit of safetensors itself


def save(runner: Runner, built_with: Settings, path: str | os.PathLike[str]) -> None:
    trainer, timeline, encoder = runner.trainer, runner.timeline, Encoder()
    settings: dict[Settings, int] = {built_with: 0}

    def state_of(state: State, place: str) -> Any:
        number = settings.setdefault(state["settings"], len(settings))
        return encoder.encode(state | {"settings": number}, place)

    def edit_of(edit: Edit) -> list[Any]:
        payload = edit._payload
        if edit._kind == "settings" and payload is not None:
            payload = settings.setdefault(payload[0], len(settings)), payload[1]
        return [edit.iteration, edit.label, edit._kind, encoder.encode(payload, "edits")]

    document = {
        "present": state_of(trainer.capture(), "present"),
        "snapshots": [  # the others can be rebuilt by replay
            [snapshot.applied, state_of(snapshot.state, f"snapshots/{snapshot.iteration}")]
            for snapshot in timeline.snapshots
            if snapshot.needed
        ],
        "edits": [edit_of(edit) for edit in timeline.edits],
        "first": timeline.first,
        "applied": timeline.applied,
        "history": encoder.encode(runner.history._state(), "history"),
        "owes_validation": runner.owes_validation,
        "environment": runner.replay.recorded_in,
        "data": _describe_data(trainer),
        "data_state": encoder.encode(trainer.data._state() if trainer.data else {}, "data"),
        "relies_on": {
            "data": provenance.data_facts(trainer.data),
            "model": provenance.model_facts(trainer.model),
        },
    }
    document["settings"] = [encoder.settings(one) for one in settings]
    text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    checksum = _checksum(text, encoder.tensors)
    metadata = {"format": FORMAT, "version": str(VERSION), "state": text, "checksum": checksum}
    content = safetensors.torch.save(encoder.tensors, metadata)
    write_atomically(path, lambda temporary: temporary.write_bytes(content))


def load(runner: Runner, built_with: Settings, path: str | os.PathLike[str]) -> None:
    """Read and check everything first, so that a bad file leaves the lab untouched."""
    trainer, timeline = runner.trainer, runner.timeline
    document, tensors = _read(Path(path).expanduser())
    known = [trainer.settings, built_with, *(s.state["settings"] for s in timeline.snapshots)]
    known += [e._payload[0] for e in timeline.edits if e._kind == "settings" and e._payload]
    decoder = Decoder(tensors, list(dict.fromkeys(known)), document["settings"][0])

    present = decoder.decode(document["present"])
    relies_on, model = document.get("relies_on"), provenance.model_facts(trainer.model)
    ties = provenance.tie_differences(relies_on["model"], model) if relies_on else []
    _check_model(trainer, present, ties, path)
    if (stored := document["data"]) != (own := _describe_data(trainer)):
        raise ValueError(
            f"{path} was trained on {stored}, but this lab has {own}. Build it with the same data."
        )
    settings: list[Settings | None] = []
    for number, encoded in enumerate(document["settings"]):
        try:
            settings.append(decoder.settings(encoded))
        except MissingCode:
            if number == present["settings"]:
                raise
            settings.append(None)  # the stretch that used it cannot be replayed
    present["settings"] = settings[present["settings"]]

    snapshots, edits = [], []
    for applied, encoded in document["snapshots"]:
        state = decoder.decode(encoded)
        if (found := settings[state["settings"]]) is not None:
            snapshots.append(
                Snapshot(state["iteration"], applied, state | {"settings": found}, True)
            )
    for iteration, label, kind, encoded in document["edits"]:
        payload = decoder.decode(encoded)
        if kind == "settings" and payload is not None:
            payload = (settings[payload[0]], payload[1]) if settings[payload[0]] else None
        edits.append(Edit(iteration, label, kind, payload))
    history = decoder.decode(document["history"])

    stored = decoder.decode(document["data_state"])
    data = trainer.data._load_state(stored) if trainer.data is not None else None
    if relies_on:  # before anything changes, since a warning may be set to raise
        _warn_of_other_modules(provenance.module_differences(relies_on["model"], model), path)
        facts = provenance.data_facts(data)
        _warn_of_other_data(provenance.data_differences(relies_on["data"], facts), path)

    with runner.replay.excursion(stay=True):
        trainer.restore(present)
    if data is not None and data is not trainer.data:  # it has encoded its rows anew
        trainer.data, trainer.cursor, trainer.evaluation_cursors = data, open_cursor(data), {}
        trainer.configure(trainer.settings)
        trainer.cursor.load_state_dict(present["cursor"])
    runner.history._load_state(history)
    timeline.replace(snapshots, edits, document["first"], document["applied"])
    if (trainer.iteration, timeline.applied) not in [(s.iteration, s.applied) for s in snapshots]:
        timeline.snapshot()
    runner.moved()
    runner.owes_validation = document["owes_validation"]
    runner.replay.recorded_in = document["environment"]
    if not trainer.cursor.replayable:
        warnings.warn(
            "The data comes from an iterator, which cannot be replayed: training goes on from its "
            "next batch. All the rest was restored.",
            stacklevel=3,
        )


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    def refusal(reason: str) -> ValueError:
        return ValueError(
            f"{path} cannot be loaded: {reason}. The lab is untouched. Use a whole file that "
            "lab.save wrote."
        )

    with open(path, "rb") as file:
        start, size = file.read(9), os.fstat(file.fileno()).st_size
    if start[:2] == b"PK" and start[8:] != b"{":
        raise refusal("it is a zip file, such as torch.save writes, and not a labkit checkpoint")
    header = int.from_bytes(start[:8], "little")
    if len(start) < 9 or header > min(LARGEST_HEADER, size - 8):
        raise refusal(
            f"it is truncated, damaged or not a checkpoint: its header claims {header:,} bytes, "
            f"and the file has {size:,}"
        )
    try:
        with safetensors.safe_open(path, "pt") as stored:
            metadata = stored.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise refusal("it is a safetensors file, but not a labkit checkpoint")
            if metadata.get("version") != str(VERSION):
                version = str(metadata.get("version"))[:20]
                raise refusal(
                    f"its format has the version {version}, and this labkit reads up to {VERSION}. "
                    "A newer labkit may open it"
                )
            tensors = {key: stored.get_tensor(key).clone() for key in stored.keys()}
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise refusal(f"it is truncated or damaged ({error})") from None
    if metadata.get("checksum") != _checksum(metadata.get("state", ""), tensors):
        raise refusal("it is damaged: its content does not match its checksum")
    return json.loads(metadata["state"]), tensors


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(text.encode())
    for key, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _describe_data(trainer: Trainer) -> str:
    data = trainer.data
    return "no data" if data is None else "a loader" if data.rows is None else f"{len(data)} rows"


def _check_model(trainer: Trainer, state: State, ties: list[str], path: Any) -> None:
    def form(tensor: Tensor | None) -> str:
        return "missing" if tensor is None else f"{list(tensor.shape)} {tensor.dtype}"

    stored, own = state["parameters"], trainer.parts.parameters
    differences = ties + [
        f"{name!r} is {form(stored.get(name))} in the file and {form(own.get(name))} here"
        for name in {**stored, **own}
        if form(stored.get(name)) != form(own.get(name))
    ]
    differences += [
        f"the buffer {name!r} is only {'here' if name in trainer.parts.slots else 'in the file'}"
        for name in sorted(set(state["buffers"]) ^ set(trainer.parts.slots))
    ]
    if differences:
        raise ValueError(
            f"{path} is a checkpoint of another model: {_some(differences)}. The lab is "
            "untouched. Build the model with the code that trained it."
        )


def _warn_of_other_modules(differences: list[str], path: Any) -> None:
    if differences:
        warnings.warn(
            f"{path} was saved from a model that is built otherwise: {_some(differences)}. The "
            "weights fit, but may give other outputs, and the saved steps may not replay. To go "
            "on with the saved run, build the model as it was then, and load again.",
            stacklevel=4,
        )


def _warn_of_other_data(differences: list[str], path: Any) -> None:
    if differences:
        warnings.warn(
            f"{path} was saved with other data: {_some(differences)}. You can predict and train "
            "on, but the history is that of the file's data, and its steps may not replay. To go "
            "on with the saved run, build the lab with the same data, and load again.",
            stacklevel=4,
        )


def _some(differences: list[str]) -> str:
    more = f"; and {len(differences) - 4} more" if len(differences) > 4 else ""
    return "; ".join(differences[:4]) + more
