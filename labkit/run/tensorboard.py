"""The history as TensorBoard's event files."""

from __future__ import annotations

import importlib.util
import os
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from labkit.run.run import Run


class TensorBoard:
    """A callback that copies the history into a folder, for `tensorboard --logdir`.

    Each call writes all that is new, as `step/<name>` and `epoch/<name>` over the count of steps,
    so how often it is called only sets how fresh the curves are. After a rewind the steps that
    were undone leave the curves. Give each lab its own folder. Needs `pip install tensorboard`.

    >>> lab = lk.Lab(nn.Linear(2, 2), lk.datasets.moons(), loss="crossentropy")
    >>> _ = lab.every(lk.TensorBoard("runs/moons"), epochs=1)
    >>> lab.fit(epochs=2, progress=False)
    >>> import os
    >>> len(os.listdir("runs/moons"))
    1
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise ModuleNotFoundError(
                "lk.TensorBoard needs the tensorboard package: pip install tensorboard",
                name="tensorboard",
            )
        self._folder = Path(folder)
        self._path = self._folder.expanduser().absolute() / f"events.out.tfevents.{time.time_ns()}"
        self._lab: weakref.ref[Run] | None = None
        self._revision = 0
        self._losses: list[float] = []  # as written, to find where a new future parts from them
        self._epochs = 0

    def __repr__(self) -> str:
        return f"TensorBoard({str(self._folder)!r})"

    def __call__(self, lab: Run) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._path.parent.mkdir(parents=True, exist_ok=True)
        # No file or thread stays open between calls, so there is nothing to close.
        with self._path.open("ab") as file:
            writer = RecordWriter(file)
            for event in self._events(lab, new_file=file.tell() == 0):
                event.wall_time = time.time()
                writer.write(event.SerializeToString())

    def _events(self, lab: Run, new_file: bool) -> Iterator[Any]:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        history = lab.history
        losses = history.values("loss") if lab.iteration else np.zeros(0)
        ends = history.epoch_values("iteration") if lab.epoch else np.zeros(0)
        start = len(self._losses)
        if new_file or self._lab is None or self._lab() is not lab:
            start = 0
        elif history.revision != self._revision or len(losses) < start:
            old, new = np.array(self._losses[: len(losses)]), losses[:start]
            same = (old == new) | np.isnan(old) & np.isnan(new)
            # A step's rate can differ though its loss, which comes before the update, does not.
            start = max(0, int(np.append(same, False).argmin()) - 1)
        if new_file:
            yield Event(file_version="brain.Event:2")
        if new_file or start < len(self._losses):
            # This makes TensorBoard forget all that it has from `start` on.
            yield Event(step=start, session_log=SessionLog(status=SessionLog.START))
            self._epochs = int((ends < start).sum())

        steps = {f"step/{name}": history.values(name) for name in history.names}
        names = [name for name in history.epoch_names if name not in ("iteration", "epoch")]
        epochs = {f"epoch/{name}": history.epoch_values(name) for name in names}
        rows = [(row, steps, row) for row in range(start, len(losses))]
        rows += [(int(ends[row]), epochs, row) for row in range(self._epochs, len(ends))]
        for step, columns, row in sorted(rows, key=lambda entry: entry[0]):
            event = Event(step=step)
            for tag, values in columns.items():
                event.summary.value.add(tag=tag, simple_value=float(values[row]))
            yield event
        self._losses[start:] = losses[start:].tolist()
        self._lab, self._revision, self._epochs = weakref.ref(lab), history.revision, len(ends)
