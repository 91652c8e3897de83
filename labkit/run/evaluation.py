"""Evaluating and predicting, in a way that leaves no trace on the run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from labkit.data.batches import Batch, as_tensors, take_rows
from labkit.data.cursors import Cursor, open_cursor
from labkit.data.data import Data, as_data
from labkit.data.streams import Streams, derive_seed
from labkit.data.trees import copy_tree, join_trees, leaves
from labkit.engine.model import call_model
from labkit.engine.values import careful
from labkit.run.tally import Row, Tally, figures_of
from labkit.run.walk import name_the_stage

PREDICTED_AT_ONCE = 256


@contextmanager
def looking(trainer: Any, averaged: bool) -> Iterator[None]:
    """Eval mode, no gradients, and a random stream that is the same every time."""
    parts, engine = trainer.parts, trainer.engine
    modes = {name: module.training for name, module in parts.modules.items()}
    buffers, kept = parts.copy_buffers(), trainer.kept()
    streams = Streams(derive_seed("evaluation", trainer.settings.seed), engine.device)
    try:
        with streams, engine.averages.in_place() if averaged else nullcontext():
            with torch.no_grad(), careful():
                trainer.model.eval()
                with trainer.interrupts.allowed():
                    yield
    finally:
        trainer.model.train(modes[""])
        parts.set_modes(modes)
        parts.put(buffers)
        trainer.load_kept(kept)


def evaluate(trainer: Any, data: Data | None, averaged: bool, together: bool = False) -> Row:
    """Walk the stages from `feed` to `metrics` over all the data. `together`: with all workers."""
    with looking(trainer, averaged):
        try:
            row = _tally(trainer, data, together).result()
        except RuntimeError as error:
            if "require grad" not in str(error):
                raise
            with torch.enable_grad():  # a term differentiates the model, as a gradient penalty does
                row = _tally(trainer, data, together).result()
        for metric in trainer.engine.metrics.of_model:
            result = metric.fn(trainer.model, data)
            named = result if isinstance(result, Mapping) else {metric.name: result}
            row |= {name: float(value) for name, value in named.items()}
    return row


def _tally(trainer: Any, data: Data | None, together: bool) -> Tally:
    tally, plan = Tally(), trainer.plan[: trainer.names.index("metrics") + 1]
    for batch in trainer.evaluation_batches(_cursor(trainer, data), together):
        step = trainer.engine.new_step(trainer.iteration, trainer.epoch, lambda b=batch: b, False)
        step._together = together
        try:
            for name, stage in plan:
                stage(step)
                step.stage = name
        except Exception as error:
            name_the_stage(error, step, trainer.names)
            raise
        tally.add(figures_of(step, bool(trainer.custom)))
        tally.feed(step)
    return tally


def _cursor(trainer: Any, data: Data | None) -> Cursor:
    """That of the validation data is kept: it holds the arrays on the device."""
    if data is not None and trainer.data is not None and data is trainer.data.validation:
        kept = trainer.evaluation_cursors
        cursor: Cursor = kept.get(id(data)) or kept.setdefault(id(data), open_cursor(data))
    else:
        cursor = open_cursor(data)
    cursor.device, cursor.dtype = trainer.engine.device, trainer.engine.dtype
    return cursor


def predict(trainer: Any, x: Any, averaged: bool) -> Any:
    with looking(trainer, averaged):
        # A model may return its input or a parameter, which must not be handed out.
        parts = [copy_tree(call_model(trainer.model, inputs)) for inputs in _inputs(trainer, x)]
    if not parts:
        raise ValueError("There is nothing to predict: the loader gave no batch.")
    if len({tuple(tensor.shape[1:] for tensor in leaves(part)) for part in parts}) > 1:
        raise ValueError(
            "The outputs differ in shape from batch to batch, so they cannot be joined. Call "
            "predict on one batch at a time, or pad all batches to one length."
        )
    return parts[0] if len(parts) == 1 else join_trees(parts)


def _inputs(trainer: Any, x: Any) -> Iterator[Any]:
    engine, cursor = trainer.engine, trainer.cursor
    if isinstance(x, (Data, Dataset, DataLoader)):
        yield from (batch.x for batch in _cursor(trainer, as_data(x)).every_batch())
        return
    packed = isinstance(x, torch.nn.utils.rnn.PackedSequence)
    x = x if packed else as_tensors(x, "x")
    lengths = {len(tensor) if tensor.ndim else 0 for tensor in leaves(x)}
    rows = lengths.pop() if len(lengths) == 1 else 0
    trained_on = [tensor.ndim for tensor in leaves(trainer.data and trainer.data.x)]
    if trained_on and sorted(trained_on) != sorted(tensor.ndim for tensor in leaves(x)):
        rows = 0  # one sample with no batch axis must not be cut
    # Only of arrays is it known that the rows lie along the first axis.
    size = trainer.settings.micro_batch or max(cursor.batch_size or rows, PREDICTED_AT_ONCE)
    for start in range(0, max(rows, 1), size):
        part = take_rows(x, slice(start, start + size), rows) if rows > size else x
        yield copy_tree(Batch(part).to(engine.device, engine.dtype).x)
