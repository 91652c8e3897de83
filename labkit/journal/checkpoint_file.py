"""The file of a checkpoint: safetensors, whose metadata holds a version, JSON and a checksum."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from labkit.data.files import write_atomically
from labkit.journal import format_1

FORMAT = "labkit checkpoint"
VERSION = 2
MAX_HEADER = 100_000_000  # the limit of safetensors itself
# These parts of the document grow with the run. They are a compressed tensor, outside the header.
LONG_PARTS, LONG = ("snapshots", "copies"), "snapshots.json.z"

Document = dict[str, Any]


def write(path: str | os.PathLike[str], document: Document, tensors: dict[str, Tensor]) -> None:
    def as_json(names: Iterable[str]) -> str:
        return json.dumps({n: document[n] for n in names}, allow_nan=False, separators=(",", ":"))

    long = bytearray(zlib.compress(as_json(LONG_PARTS).encode()))
    tensors = tensors | {LONG: torch.frombuffer(long, dtype=torch.uint8)}
    text = as_json(name for name in document if name not in LONG_PARTS)
    metadata = {"format": FORMAT, "version": str(VERSION), "state": text}
    metadata["checksum"] = _checksum(text, tensors)
    write_atomically(path, lambda file: safetensors.torch.save_file(tensors, file, metadata))


def read(path: Path) -> tuple[Document, dict[str, Tensor]]:
    """The document, in the present format, and the tensors of a file that is whole."""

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
    if len(start) < 9 or header > min(MAX_HEADER, size - 8):
        raise refusal(
            f"it is truncated, damaged or not a checkpoint: its header claims {header:,} bytes, "
            f"and the file has {size:,}"
        )
    try:
        with safetensors.safe_open(path, "pt") as stored:
            metadata = stored.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise refusal("it is a safetensors file, but not a labkit checkpoint")
            if metadata.get("version") not in ("1", str(VERSION)):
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
    document = json.loads(metadata["state"])
    if metadata["version"] == "1":
        return format_1.upgrade(document), tensors
    return document | json.loads(zlib.decompress(tensors.pop(LONG).numpy().data)), tensors


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(text.encode())
    for key, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
