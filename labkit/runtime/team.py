"""How workers talk: small messages that each sends to all, and sums of flat buffers."""

from __future__ import annotations

import atexit
import functools
import os
import pickle
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cloudpickle
import torch
from torch import Tensor, distributed

FRAME = 8192  # bytes: most messages fit, and then take one round


class WorkerError(RuntimeError):
    """Another worker failed or died. This one stands at a whole step."""


class Team:
    """`group` is gloo's, and carries all that `nccl` cannot: messages, and sums on the host."""

    def __init__(self, group: Any, nccl: Any = None) -> None:
        self.group, self.nccl = group, nccl
        self._uses_nccl = False
        self.rank, self.size = group.rank(), group.size()
        self.stopped = False  # all have heard of a failure, so nobody is listening

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def exchange(self, own: object) -> list[Any]:
        """What each worker sent, by rank. A failure sent in its place is raised."""
        messages = self._gather((None, own))
        for rank, (failure, _) in enumerate(messages):
            if failure is not None:
                self.stopped = True
                raise WorkerError(
                    f"Worker {rank} of {self.size} failed, so all have stopped, at a whole step. "
                    f"Its error was {failure}"
                )
        return [own if rank == self.rank else message[1] for rank, message in enumerate(messages)]

    def own_gpu(self, devices: Collection[torch.device]) -> str | None:
        """What tells this worker's GPU from all others, if NCCL can reach these devices."""
        if self.nccl is None or [device.type for device in devices] != ["cuda"]:
            return None
        return str(torch.cuda.get_device_properties(*devices).uuid)

    def choose_back_end(self, gpus: Sequence[str | None]) -> None:
        """NCCL needs each worker on a GPU of its own. `gpus` holds the `own_gpu` of each."""
        self._uses_nccl = None not in gpus and len(set(gpus)) == self.size

    def add_up(self, buffer: Tensor) -> None:
        """Sum a contiguous buffer over the workers, in place.

        Call it right after an `exchange`. That notices a death, which NCCL would wait out.
        """
        if self._uses_nccl and buffer.is_cuda:
            with torch.cuda.device(buffer.device), self._connected():
                distributed.all_reduce(buffer, group=self.nccl)
            return
        on_host = buffer.cpu()
        with self._connected():
            distributed.all_reduce(on_host, group=self.group)
        if on_host is not buffer:
            buffer.copy_(on_host)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Answer the others' next message with the failure, so that none is left waiting."""
        self.stopped = False
        try:
            yield
        except BaseException as error:
            if not self.stopped:
                self.stopped = True
                try:
                    self._gather((f"{type(error).__name__}: {error}", None))
                except WorkerError:
                    pass
            raise

    def _gather(self, message: object) -> list[Any]:
        data = cloudpickle.dumps(message)
        data = len(data).to_bytes(8, "little") + data
        frames = self._all_gather(data[:FRAME], FRAME)
        longest = 8 + max(int.from_bytes(frame[:8], "little") for frame in frames)
        if longest > FRAME:
            frames = self._all_gather(data, longest)
        return [
            message if rank == self.rank else pickle.loads(frame[8:])
            for rank, frame in enumerate(frames)
        ]

    def _all_gather(self, data: bytes, length: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8)
        frames = [torch.empty_like(own) for _ in range(self.size)]
        with self._connected():
            self.group.allgather([frames], [own]).wait()
        return [frame.numpy().tobytes() for frame in frames]

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            self.stopped = True
            raise WorkerError(
                f"A worker died or cannot be reached, so worker {self.rank} of {self.size} has "
                "stopped. Its lab stands at a whole step, and the last checkpoint is untouched. "
                "Look in that worker's output for the cause; running out of memory is a common one."
            ) from error


def launched_together() -> bool:
    """Whether this process is one of several that `torchrun`, or the user's code, started."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size() > 1
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def launched_team() -> Team:
    if not distributed.is_initialized():
        # NCCL connects at its first use, so naming it binds no worker to a GPU.
        with_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
        distributed.init_process_group("cpu:gloo,cuda:nccl" if with_nccl else "gloo")
        atexit.register(_leave)
    return _team_of(distributed.group.WORLD)


@functools.lru_cache(maxsize=1)
def _team_of(world: Any) -> Team:
    back_ends = distributed.get_backend_config(world)
    group = world if "cpu:gloo" in back_ends else distributed.new_group(backend="gloo")
    return Team(group, world if "cuda:nccl" in back_ends else None)


def _leave() -> None:
    _team_of.cache_clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()
