"""Snapshots on disk, in a private folder that goes with the lab."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
import weakref
import zlib
from collections.abc import Callable
from io import BufferedIOBase
from pathlib import Path

import torch
from torch import Tensor, nn

from labkit.data.data import whole_number
from labkit.data.stored import Stored, bytes_of, map_values, values_in
from labkit.runtime.model_tensors import same_bits
from labkit.runtime.state import State

PREFIX, LOCK = "labkit-snapshots-", "in-use"
OWN_FILE_BYTES = 2**16  # a tensor this large gets a file, which later snapshots can share
MAX_SMALL_TENSORS = 256  # on the user's objects. More stay in memory, where snapshots share them
SHARE_OF_FREE, MAX_DEFAULT_BYTES = 1 / 3, 2**36


class Disk:
    """Writes the tensors of a state to files. A file is deleted when nothing refers to it."""

    def __init__(self, parent: str | os.PathLike[str] | None, max_bytes: int | None) -> None:
        self.given = None if parent is None else Path(parent).expanduser().absolute()
        self.max_bytes = max_bytes
        self._folder: _Folder | None = None
        self._written: weakref.WeakValueDictionary[object, Stored] = weakref.WeakValueDictionary()

    @property
    def parent(self) -> Path:
        return self.given or default_folder()

    def budget(self, used: int) -> int:
        """The bytes that snapshots may take. By default that follows the free space."""
        if self.max_bytes is not None:
            return self.max_bytes
        existing = next(path for path in (self.parent, *self.parent.parents) if path.exists())
        free = shutil.disk_usage(existing).free
        return int(min(MAX_DEFAULT_BYTES, SHARE_OF_FREE * (free + used)))

    def vanished(self) -> bool:
        """Whether the folder has been removed. The next write makes a new one."""
        gone = self._folder is not None and not (self._folder.path / LOCK).exists()
        if gone:
            self._folder = None
            self.forget()
        return gone

    def forget(self) -> None:
        """Share none of the files written so far, since one has turned out to be bad."""
        self._written.clear()

    def write(self, state: State) -> State:
        """The state with its tensors in files."""
        folder = self._folder = self._folder or _Folder(self.parent)
        shared = _File(folder)
        with shared.path.open("wb") as small:

            def store(value: Tensor | Stored, min_bytes: int = 0) -> Tensor | Stored:
                tensor = value
                if isinstance(value, Stored) and type(value.file) is not _File:
                    tensor = value.load()  # from a checkpoint, which may be replaced
                if not isinstance(tensor, Tensor) or not _can_store(tensor, min_bytes):
                    return tensor
                content = bytes_of(tensor)
                form = tensor.dtype, tensor.shape, zlib.crc32(content)
                if len(content) < OWN_FILE_BYTES:
                    offset = small.tell()
                    small.write(content)
                    return Stored(shared, offset, *form)
                stored = self._written.get(form)
                if stored is None or not _holds(stored, tensor):
                    stored = Stored(file := _File(folder), 0, *form)
                    file.path.write_bytes(content)
                    self._written[form] = stored
                return stored

            on_objects = {name: state[name] for name in ("objects", "cursor", "tally")}
            many = len(values_in(on_objects)) > MAX_SMALL_TENSORS
            rest = {name: part for name, part in state.items() if name not in on_objects}
            return map_values(store, rest) | map_values(
                lambda v: store(v, OWN_FILE_BYTES * many), on_objects
            )


def default_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("labkit") / "snapshots"


def open_disk(folder: object, max_bytes: object) -> Disk | None:
    """From the options `snapshot_dir` and `snapshot_disk_bytes`."""
    limit = None if max_bytes is None else whole_number(max_bytes, "snapshot_disk_bytes", 0)
    if folder is False:
        return None
    if folder is not None and not isinstance(folder, (str, os.PathLike)):
        raise TypeError(
            f"snapshot_dir takes the path of a folder, None for the user's cache, or False to keep "
            f"to memory, not {folder!r}."
        )
    if folder is not None and Path(folder).expanduser().is_file():
        raise NotADirectoryError(f"snapshot_dir={folder} is a file. Give the path of a folder.")
    return Disk(folder, limit)


class _Folder:
    """It holds a lock for as long as it lives, so that one left by a crash can be told."""

    def __init__(self, parent: Path) -> None:
        import filelock

        for other in parent.glob(f"{PREFIX}*/{LOCK}"):
            with contextlib.suppress(OSError):  # such as the timeout of a lock that is held
                with filelock.FileLock(other, timeout=0):
                    pass
                shutil.rmtree(other.parent)
        self.path = parent / f"{PREFIX}{uuid.uuid4().hex[:12]}"
        self.path.mkdir(mode=0o700, parents=True)
        lock = filelock.FileLock(self.path / LOCK, thread_local=False)
        lock.acquire()

        def remove(path: Path) -> None:
            lock.release()
            shutil.rmtree(path)

        _when_gone(self, remove)


class _File:
    def __init__(self, folder: _Folder) -> None:
        self.folder, self.path = folder, folder.path / uuid.uuid4().hex[:12]
        _when_gone(self, Path.unlink)

    def open(self) -> BufferedIOBase:
        return self.path.open("rb")


def _when_gone(owner: _Folder | _File, remove: Callable[[Path], object]) -> None:
    def clean_up(path: Path, process: int) -> None:
        if os.getpid() == process:  # and not in a loader's worker
            with contextlib.suppress(OSError):
                remove(path)

    weakref.finalize(owner, clean_up, owner.path, os.getpid())


def _can_store(tensor: Tensor, min_bytes: int) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_meta or tensor.is_quantized) and tensor.nbytes >= min_bytes


def _holds(stored: Stored, tensor: Tensor) -> bool:
    """Equal checksums are not proof enough, among the thousands of tensors of a long run."""
    try:
        return same_bits(stored.load(), tensor.cpu())
    except OSError:
        return False
