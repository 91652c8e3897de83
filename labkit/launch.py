"""`lab.fit(workers=n)`: starting the other workers from this process, which then leads them."""

from __future__ import annotations

import datetime
import os
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from labkit.journal.run import Run
from labkit.journal.workers import Membership, pack, unpack
from labkit.runtime.objects import TRACKED
from labkit.runtime.state import TrainState
from labkit.runtime.team import Team, WorkerError
from labkit.session import Session

PATIENCE = datetime.timedelta(hours=24)  # a callback may take long; a death is noticed at once
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(open(sys.argv[1] + '/path', 'rb')); "
    "from labkit.launch import serve; from labkit import Lab; "
    "serve(Lab.__new__(Lab), *sys.argv[1:])"
)


@contextmanager
def local_team(lab: object, session: Session, size: int) -> Iterator[None]:
    """Fresh processes that get a pickled copy of the model, the data and the settings."""
    session.catch_up()
    state, threads = session.state, torch.get_num_threads()
    if not state.cursor.replayable:
        raise ValueError(
            "An iterator cannot be copied to other workers. Pass the function that makes the "
            "generator, a list, a DataLoader or arrays."
        )
    processes: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="labkit-") as name:
        folder, each = Path(name), max(1, threads // size)
        (folder / "path").write_bytes(pickle.dumps(sys.path))
        (folder / "lab").write_bytes(_parcel(lab, state))
        try:
            for rank in range(1, size):
                command = [sys.executable, "-c", _START, name, str(rank), str(size), str(each)]
                # In a session of its own a worker hears no interrupt: the leader stops it.
                processes.append(subprocess.Popen(command, start_new_session=True))
            for rank, process in enumerate(processes, 1):
                _await(folder, rank, process)
            torch.set_num_threads(each)
            session.membership = Membership(session.run, _connect(folder, 0, size))
            yield
        finally:
            torch.set_num_threads(threads)
            for process in processes:
                process.kill()
                process.wait()
            membership, session.membership = session.membership, None
            if membership is not None:
                membership.leave()


def serve(lab: Any, folder: str, *numbers: str) -> None:
    """The life of a worker: become the leader's lab, say so, and train until dismissed."""
    rank, size, threads = map(int, numbers)
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")  # the leader gives the same ones
    try:
        model, data, settings, tracked, dtype = unpack(Path(folder, "lab").read_bytes(), [lab])
        torch.set_default_dtype(dtype)
        if any(parameter.is_cuda for parameter in model.parameters()):
            model.to(torch.device("cuda", rank % torch.cuda.device_count()))
        state = TrainState(model, data, settings.seed)
        state.added = tracked
        state.start(settings)
        lab._session = session = Session(lab, Run(state, 0, None, settings))
    except Exception as error:
        Path(folder, f"failed {rank}").write_text(f"{type(error).__name__}: {error}", "utf-8")
        return
    Path(folder, f"ready {rank}").touch()
    session.membership = Membership(session.run, _connect(Path(folder), rank, size))
    with suppress(Exception), session.membership.fitting():  # the leader raises it
        session.train(lambda: False)


def _parcel(lab: object, state: TrainState) -> bytes:
    tracked = {address: box for address, box in state.added.items() if address.startswith(TRACKED)}
    try:
        return pack(
            (state.model, state.data, state.settings, tracked, torch.get_default_dtype()), [lab]
        )
    except Exception as error:
        raise ValueError(
            "Workers get a pickled copy of the model, the data, the settings and all that their "
            f"functions refer to, and something in those cannot be pickled: {error}"
        ) from error


def _await(folder: Path, rank: int, process: subprocess.Popen[bytes]) -> None:
    while not (folder / f"ready {rank}").exists():
        if process.poll() is not None:
            failure = folder / f"failed {rank}"
            cause = failure.read_text("utf-8") if failure.exists() else "it died."
            raise WorkerError(f"Worker {rank} could not start: {cause}")
        time.sleep(0.02)


def _connect(folder: Path, rank: int, size: int) -> Team:
    """A group of its own, on loopback only, that leaves torch's default group alone."""
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], PATIENCE
    return Team(gloo(distributed.FileStore(os.fspath(folder / "store"), size), rank, size, options))
