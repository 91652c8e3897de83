"""What the model says about rows of data, beside the truth, in evaluation mode."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from time import process_time
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from labkit.data.batches import Batch, count_rows, take_rows
from labkit.data.cursors import open_cursor
from labkit.data.data import Data
from labkit.data.trees import leaves
from labkit.engine.losses import Loss
from labkit.engine.step import Step
from labkit.engine.values import align
from labkit.journal.view import RunView, batches_in, forward_all, heads_of
from labkit.runtime.objective import Head
from labkit.ui.panels.panel import NothingToShow
from labkit.ui.panels.steps import PATIENCE, Extras, is_training

T = TypeVar("T")
MAX_ROWS = 20_000
MAX_ROWS_LIVE = 512
LIVE_SECONDS = 0.05
SMALL_ROW = 256  # values; rows up to this size are evaluated hundreds at a time


class Verdict(NamedTuple):
    """One output. `classes` is 0 for values. The tensors have one shape, batch axis first."""

    classes: int
    predicted: Tensor
    true: Tensor
    counted: Tensor


def judged_heads(lab: RunView, step: Step) -> list[Head]:
    """The outputs that have a loss against a target."""
    return [head for head in heads_of(lab, step) if isinstance(head.loss, Loss)]


def verdict_of(head: Head, step: Step) -> Verdict | None:
    """An output beside its target. None if a custom loss and the shapes leave it unclear."""
    output, target, mask = head.pair(step)
    if not (isinstance(output, Tensor) and isinstance(target, Tensor) and output.ndim):
        return None
    assert isinstance(head.loss, Loss)
    output, kind, axis = output.detach(), head.loss.kind, head.loss.axis
    labelled = not target.is_floating_point() and target.shape == output.shape[:-1]
    if kind == "classes" or (kind == "any" and labelled and output.shape[-1] > 1):
        classes, predicted = output.shape[axis], output.argmax(axis)
        true = target.argmax(axis) if target.shape == output.shape else target.long()
        counted = ~output.isnan().any(axis) & (true >= 0) & (true < classes)
    elif output.shape != target.shape or output.is_complex():
        return None
    elif kind in ("binary", "signs"):
        classes, predicted = 2, (output > threshold(head.loss)).long()
        true, counted = (target > (0.5 if kind == "binary" else 0)).long(), ~output.isnan()
    else:
        classes, predicted, true = 0, output.float(), target.float()
        counted = predicted.isfinite() & true.isfinite()
    if mask is not None and mask.shape[0] == len(counted):
        counted = counted & align(mask, counted, "mask", head.name)
    return Verdict(classes, predicted.cpu(), true.cpu(), counted.cpu())


def threshold(loss: Loss) -> float:
    return 0.5 if loss.scores == "probabilities" else 0.0


def held_out(lab: RunView) -> tuple[Data, str]:
    """The validation data, or else the training data, and which of the two it is."""
    if lab.data is None:
        raise NothingToShow("This lab has no data.")
    if lab.data.validation is not None:
        return lab.data.validation, "validation"
    if not can_read(lab.data):
        raise NothingToShow("Reading ahead would use up the iterator. Give the data a validation=.")
    return lab.data, "training"


def readable_data(lab: RunView) -> dict[str, Data]:
    """The training and the validation data, as far as they exist and can be read ahead."""
    data, which = held_out(lab)
    training = {"training": lab.data} if lab.data is not None and can_read(lab.data) else {}
    return training | {which: data}


def can_read(training: Data) -> bool:
    return training.rows is not None or open_cursor(training).replayable


def some_rows(data: Data, limit: int) -> Data:
    """Up to so many rows, always the same ones, in an order of which any start is a fair sample."""
    if data.rows is None:
        return data
    part = data.take(torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[:limit])
    inputs = list(leaves(part.x))
    if inputs and all(x.is_floating_point() and x[0].numel() <= SMALL_ROW for x in inputs):
        part.batch_size = max(part.batch_size or 1, MAX_ROWS_LIVE)
    return part


def batches_of(lab: RunView, data: Data, limit: int) -> Iterable[Batch]:
    for batch in batches_in(lab, some_rows(data, limit)):
        yield from pieces_of(lab, batch)


def pieces_of(lab: RunView, batch: Batch) -> Iterable[Batch]:
    """No more rows at once than the lab's `micro_batch`."""
    rows, size = count_rows(batch.y, batch.x), lab.settings["micro_batch"]
    if size is None or rows <= size:
        return [batch]
    spans = (slice(start, start + size) for start in range(0, rows, size))
    return (Batch(*(take_rows(part, span, rows) for part in batch)) for span in spans)


def survey(
    lab: RunView, data: Data, which: str, read: Callable[[Step], T], limit: int = MAX_ROWS
) -> tuple[list[T], str]:
    """`read(step)` over as much of the data as there is time for, and how much that was."""
    live = is_training(lab)
    limit, rows = min(limit, MAX_ROWS_LIVE) if live else limit, 0
    began = process_time()
    deadline = began + (LIVE_SECONDS if live else PATIENCE)

    def go_on(batch: Batch) -> bool:
        nonlocal rows
        if rows and (rows >= limit or process_time() > deadline):
            return False
        rows += count_rows(batch.y, batch.x)
        return True

    def batches() -> Iterator[Batch]:
        for batch in itertools.takewhile(go_on, batches_of(lab, data, limit)):
            first = rows == count_rows(batch.y, batch.x)
            with Extras.timed(not (live or first) and process_time() > began + LIVE_SECONDS):
                yield batch

    results = forward_all(lab, batches(), read)
    if not results:
        raise NothingToShow(f"The {which} data gave no batch.")
    out_of = f" of {len(data):,}" if data.rows is not None and rows < len(data) else ""
    return results, f"{rows:,}{out_of} {which} rows"


def in_own_units(lab: RunView, output: str, verdict: Verdict) -> dict[str, Verdict]:
    """The verdict by target name, with a table's numeric targets scaled back to their units."""
    encoding = lab.data._table.encoding if lab.data and lab.data._table else None
    if encoding is None or encoding.classes or verdict.classes or output != "output":
        return {output: verdict}
    predicted, true, counted = (part.reshape(len(part), -1).T for part in verdict[1:])
    found = {}
    for column, target in enumerate(encoding.targets):
        restored = (target.restore(part[column].double().numpy()) for part in (predicted, true))
        said, real = map(torch.tensor, restored)
        found[target.name] = Verdict(0, said, real, counted[column])
    return found


def one_per_row(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.true.numel() == len(verdict.true)


def is_plane(inputs: object) -> bool:
    return isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.shape[1:] == (2,)
