"""Micro-batches: the stages from `forward` to `backward`, run on a batch piece by piece.

A piece divides by its own fraction of the whole batch's divisors. So its loss is on the scale of
the whole, and the pieces add up as a mean weighted by their rows.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from labkit.data.rows import Rows, cut, cut_places, means_add_up, rows_are_apart, spread_rows
from labkit.data.streams import Streams
from labkit.data.trees import copy_tree, join_trees, map_tree
from labkit.engine.activations import Kept
from labkit.engine.losses import Term
from labkit.engine.stages import Stage
from labkit.engine.step import FIELDS, Step
from labkit.engine.values import widen
from labkit.runtime.evaluation import looking

Summary = dict[str, Any]  # a piece's fields, without their graph
NAMED = ("targets", "sample_weights", "masks")
MOST_ROWS_TRIED = 8


class Split:
    """Turns a list of stages into one that runs in pieces. Workers extend it across processes."""

    without = "set micro_batch=None"

    def __init__(self, trainer: Any, stages: Mapping[str, Stage]) -> None:
        self.trainer, self.size = trainer, trainer.settings.micro_batch
        names = list(stages)
        inner = names[names.index("forward") : names.index("backward") + 1]
        self.group = {name: stages[name] for name in inner}
        self.stages = dict(stages)
        self.stages.update({name: functools.partial(self._stage, name) for name in inner})
        # A stage of the user's may set masks, and then only running it tells the divisors.
        self.unforeseeable = bool(set(inner[: inner.index("weight")]) & trainer.custom)
        self.own_feed = bool(set(names[: names.index("forward")]) & trainer.custom)
        self.proven: set[tuple[str, ...]] = set()  # the cuts that are known to follow the rows

    def applies(self, step: Step) -> bool:
        return self.size is not None and step._rows > self.size

    def own_rows(self, step: Step) -> range:
        return range(step._rows)

    def exchange(self, own: Any) -> list[Any]:
        """What each process has to say, this one included."""
        return [own]

    def add_up(self, buffers: list[Tensor]) -> None:
        """Sum the gradient over the processes."""

    def run(self, step: Step) -> Summary:
        rows, layout = self.own_rows(step), step._engine.layout
        spans = self._spans(rows)
        if spans and spans != [slice(0, step._rows)]:
            self._check_cut(step)
        whole = None
        if not spans or (len(spans) > 1 and (self.unforeseeable or step._changes)):
            whole = self._agree(self._count(step, spans), len(rows))
        total = layout.buffer("accumulated", layout.names) if step.training else None
        for buffer in total.buffers if total is not None else ():
            buffer.zero_()
        summaries = []
        for span in spans:
            piece = self._walk(self._cut(step, span), step, span, stop="weight")
            if whole is None:
                own = piece if len(spans) == 1 else self._stretched(step, rows, piece)
                whole = self._agree(_divisors(own), len(rows))
            fraction = piece._rows / whole[1]
            heads = step._engine.objective.heads(piece)
            piece._whole_divisors = {
                h.name: fraction * (1 if h.reduction == "sum" else whole[0][h.name]) for h in heads
            }
            self._walk(piece, step, span, start="weight")
            if total is not None and piece.gradients:
                views = [total[name] for name in piece.gradients]
                torch._foreach_add_(views, list(piece.gradients.values()), alpha=fraction)
            summaries.append(self._summarize(piece, fraction))
        summaries = [summary for part in self.exchange(summaries) for summary in part]
        merged = self._merge(step, summaries)
        if total is not None:
            self.add_up(total.buffers)
            used = {name for summary in summaries for name in summary["used"]}
            names = tuple(name for name in layout.names if name in used)
            merged["gradients"] = layout.buffer("accumulated", names).copy_to("gradients")
        return merged

    def _stage(self, name: str, step: Step) -> None:
        """The first of the group does all the work. Each then shows its part of the result."""
        if name == "forward" and self.applies(step):
            step._merged = self.run(step)
        if step._merged is None:
            self.group[name](step)
            return
        fields = FIELDS.get(name, ()) + (NAMED if name == "forward" else ())
        vars(step).update({f: step._merged[f] for f in fields if f in step._merged})
        vars(step).update({f: v for f, v in step._merged.items() if f.startswith("_")})

    def _spans(self, rows: range) -> list[slice]:
        starts = list(rows[:: self.size or max(1, len(rows))])
        if len(starts) > 1 and rows.stop - starts[-1] < self.trainer.cursor.fewest_rows:
            starts.pop()
        return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], rows.stop])]

    def _rows_come_first(self, step: Step) -> bool:
        """Whether this batch is known to have its rows along the first axis of every tensor."""
        data = self.trainer.data
        if data is None or self.own_feed or any(c.field == "inputs" for c in step._changes):
            return False
        if step.training:
            return bool(data._rows_come_first())
        return step.indices is not None and data._convert is None

    def _cut(self, step: Step, rows: Rows) -> Step:
        piece, ragged = copy.copy(step), not self._rows_come_first(step)
        for name in _batch_fields(step):
            vars(piece)[name] = cut(vars(step)[name], rows, step._rows, ragged)
        vars(piece).update(_pairs={}, _shares={}, _counts={}, _samples={}, _recorder=None)
        piece._rows = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        return piece

    def _check_cut(self, step: Step) -> None:
        """Refuse a batch whose first axes, tried on a few rows, turn out not to be its rows."""
        row = vars(self._cut(step, slice(0, 1)))
        places = {n: cut_places(vars(step)[n], row[n], f"step.{n}") for n in _batch_fields(step)}
        key = tuple(place for found in places.values() for place in found)
        # New weights, such as a last layer of zeros, may hide that rows meet: ask again later.
        due = step.training and step.iteration in (1, 16, 256)
        if not self._rows_come_first(step) and (due or key not in self.proven):
            own_fields = any(found for name, found in places.items() if name not in FIELDS["feed"])
            try:
                apart, cause = self._try_cut(step, own_fields), None
            except Exception as error:
                apart, cause = False, error
            if not apart:
                outcome = f"fails ({cause})" if cause else "gives other results than the whole"
                raise ValueError(
                    f"This batch cannot be run in pieces. Taken as {step._rows} rows along the "
                    f"first axis of {', '.join(key)}, a part of it {outcome}. Either an input "
                    "has its rows along another axis (time first), is shared by all rows or "
                    "cannot be cut, or the model mixes rows. Put the rows first in each input "
                    "and target (batch_first=True) and keep what they share in the model, as a "
                    f"buffer; or {self.without}."
                ) from cause
        self.proven.add(key)

    def _try_cut(self, step: Step, with_losses: bool) -> bool:
        if any(_always_mixes(module) for module in step.model.modules()):
            return True  # no experiment can tell, and batch norm gets its own warning

        def run(field: str, rows: list[int], seed: int) -> Any:
            piece = self._cut(step, rows)
            vars(piece).update({name: copy_tree(vars(piece)[name]) for name in FIELDS["feed"]})
            piece._inspected = False
            names = list(self.group)
            with looking(self.trainer, averaged=False), Streams(seed, step._engine.device):
                with torch.enable_grad():  # a model or a term may differentiate
                    for name in names[: 1 if field == "outputs" else names.index("weight")]:
                        self.group[name](piece)
                return copy_tree(getattr(piece, field))

        def passes(count: int) -> bool:
            rows = spread_rows(step._rows, count)
            apart = rows_are_apart(functools.partial(run, "outputs"), rows)
            if apart is None or (apart and with_losses):
                return means_add_up(functools.partial(run, "losses"), rows)
            return apart

        count = min(self.size or MOST_ROWS_TRIED, MOST_ROWS_TRIED)
        try:
            return passes(count)
        except Exception:  # some models cannot take a single row
            if count >= 4:
                raise
            return passes(4)

    def _walk(
        self, piece: Step, step: Step, span: slice, start: str = "forward", stop: str | None = None
    ) -> Step:
        names = list(self.group)
        end = names.index(stop) if stop else None if step.training else names.index("metrics") + 1
        for name in names[names.index(start) : end]:
            try:
                self.group[name](piece)
            except Exception:
                step.stage = piece.stage  # so that the error names the right stage
                raise
            piece.stage = name
            for change in step._changes:
                if change.stage == name and change.field in (*FIELDS["forward"], "losses", *NAMED):
                    change.apply(piece, span, step._rows)
        return piece

    def _count(self, step: Step, spans: list[slice]) -> dict[str, Any]:
        """The divisors, by a pass over the pieces that leaves no trace."""
        marks = self.trainer.marks()
        found = []
        for span in spans:
            piece = self._cut(step, span)
            vars(piece).update({f: map_tree(Tensor.clone, vars(piece)[f]) for f in FIELDS["feed"]})
            piece._inspected = False
            found.append(_divisors(self._walk(piece, step, span, stop="weight")))
        self.trainer.put_back(marks)
        return _add(found)

    def _stretched(self, step: Step, rows: range, piece: Step) -> Step:
        """All these rows, with outputs and losses that have the right shape and no content."""

        def stretch(tensor: Tensor) -> Tensor:
            return (
                tensor.detach()[:1].expand(len(rows), *tensor.shape[1:]) if tensor.ndim else tensor
            )

        whole = self._cut(step, slice(rows.start, rows.stop))
        whole.outputs, whole.losses = map_tree(
            _if_rows(stretch, piece), (piece.outputs, piece.losses)
        )
        step._engine.objective.rename(whole)
        return whole

    def _agree(self, divisors: dict[str, Any], rows: int) -> tuple[dict[str, Any], int]:
        parts = self.exchange((divisors, rows))
        return _add([part[0] for part in parts]), sum(part[1] for part in parts)

    def _summarize(self, piece: Step, fraction: float) -> Summary:
        fields, recorder = vars(piece), piece._recorder
        touched = piece._inspected or piece._changes or self.trainer.custom
        whole_rows = touched or _is_first(piece)
        kept = ["output_losses", "penalty", "loss", "metrics", "_counts", "_samples", "outputs"]
        kept += [*NAMED, "losses", "weights", "activations", "inputs"] if whole_rows else []
        summary = map_tree(Tensor.detach, {name: fields.get(name) for name in kept})
        summary |= {
            "fraction": fraction,
            "rows": piece._rows,
            "used": list(fields.get("gradients", ())),
        }
        summary["_shares"] = map_tree(Tensor.detach, piece._shares)
        summary["shapes"] = {name: tuple(losses.shape) for name, losses in piece.losses.items()}
        if not whole_rows:  # names are all that is needed of the outputs
            summary["outputs"] = {
                name: torch.empty(0) if isinstance(value, Tensor) else None
                for name, value in piece.outputs.items()
            }
            summary["targets"] = dict.fromkeys(piece.targets)
        if recorder is not None and piece._inspected:
            summary["copies"] = recorder.copies
            summary["activation_gradients"] = map_tree(lambda g: g * fraction, recorder.gradients)
            recorder.close()
        return summary

    def _merge(self, step: Step, summaries: list[Summary]) -> Summary:
        def every(field: str) -> list[Any]:
            return [summary[field] for summary in summaries]

        def mean(values: list[Any]) -> Any:
            return sum(fraction * value for fraction, value in zip(every("fraction"), values))

        joined = ("outputs", *NAMED, "losses", "weights", "activations", "activation_gradients")
        merged = {f: join_trees(every(f)) for f in joined if all(f in s for s in summaries)}
        last = summaries[-1]
        merged |= {
            "loss": mean(every("loss")),
            "penalty": last["penalty"],
            "_rows": sum(every("rows")),
        }
        merged["output_losses"] = {
            name: mean([part[name] for part in every("output_losses")])
            for name in last["output_losses"]
        }
        merged["_shares"] = {name: _merge_shares(name, summaries) for name in last["_shares"]}
        merged["_samples"] = {
            n: sum((s[n] for s in every("_samples")), []) for n in last["_samples"]
        }
        merged["_counts"] = {
            name: tuple(map(sum, zip(*(part[name] for part in every("_counts")))))
            for name in last["_counts"]
        }
        merged["metrics"] = {
            n: mean([part.get(n, 0) for part in every("metrics")]) for n in last["metrics"]
        }
        whole = copy.copy(step)
        vars(whole).update(merged, _pairs={}, activations=Kept(merged.get("activations") or {}))
        for metric in step._engine.metrics.bound(whole)[1]:
            if metric.name in merged["_counts"]:
                merged["metrics"][metric.name] = metric.value(*merged["_counts"][metric.name])
            elif metric.has_state and step.training and metric.name in merged["_samples"]:
                merged["metrics"] |= metric.on_batch(merged["_samples"][metric.name])
        if len(summaries) > 1 and _is_first(step):
            whole.inputs = join_trees(every("inputs"))
            self._warn_of_mixing(whole)
        if all("copies" in summary for summary in summaries):
            merged["activations"] = join_trees(every("copies"))
        return merged

    def _warn_of_mixing(self, whole: Step) -> None:
        """Name what looks across rows, and so depends on how the batch was cut."""
        engine = whole._engine
        mixing = [
            f"the layer {name!r} ({type(module).__name__})"
            for name, module in whole.model.named_modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
        ][:3]
        marks = self.trainer.marks()
        for head in engine.objective.heads(whole) if not self.unforeseeable else ():
            if isinstance(head.loss, Term) or head.loss.kind == "any":
                if _differs_when_whole(head, whole):
                    mixing.append(f"the loss {head.name!r}")
        self.trainer.put_back(marks)
        if not mixing:
            engine.warned.add("split")
        engine.warn_once(
            "split",
            f"This step's batch is split, and {' and '.join(mixing)} looks across rows, but sees "
            "only one piece at a time. The result will differ from that of the whole batch.",
        )


def _batch_fields(step: Step) -> list[str]:
    """The fields that the feed filled, and those that a stage of the user's added."""
    known = vars(Step)["__annotations__"]
    own = [name for name in vars(step) if name not in known and not hasattr(Step, name)]
    return [*FIELDS["feed"], *own]


def _always_mixes(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and not module.track_running_stats


def _is_first(step: Step) -> bool:
    """Until one split step has been looked over for what mixes rows."""
    return step.training and "split" not in step._engine.warned


def _differs_when_whole(head: Any, whole: Step) -> bool:
    state = torch.get_rng_state()
    try:
        with torch.no_grad():
            together = head.losses(whole).double().nanmean()
    except Exception:  # it needs a graph, or something else that a summary lacks
        return False
    drew = not torch.equal(state, torch.get_rng_state())
    apart = whole.losses[head.name].double().nanmean()
    return not drew and not torch.isclose(together, apart, rtol=1e-3, atol=1e-6, equal_nan=True)


def _if_rows(function: Any, piece: Step) -> Any:
    return lambda tensor: function(tensor) if tensor.shape[:1] == (piece._rows,) else tensor


def _divisors(step: Step) -> dict[str, Any]:
    with torch.no_grad():
        return {
            head.name: head.share(step, widen(step.losses[head.name])).divisor
            for head in step._engine.objective.heads(step)
        }


def _add(parts: list[dict[str, Any]]) -> dict[str, Any]:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: sum(part.get(name, 0) for part in parts) for name in names}


def _merge_shares(name: str, summaries: list[Summary]) -> Any:
    shares = [summary["_shares"][name] for summary in summaries]
    shapes = [summary["shapes"][name] for summary in summaries]
    if len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(
            f"The losses of {name!r} differ in shape from piece to piece ({shapes[0]} and others), "
            "so their divisor is not known in time. Return one value per sample."
        )

    def join(field: str) -> Tensor | None:
        parts = [getattr(share, field) for share in shares]
        like = next((part for part in parts if part is not None), None)
        if like is None or "losses" not in summaries[0]:
            return None
        filled = (like.new_ones(()) if part is None else part for part in parts)
        return torch.cat([part.expand(shape) for part, shape in zip(filled, shapes)])

    joined = {field: join(field) for field in ("weights", "mask", "class_weights")}
    return shares[-1]._replace(**joined, divisor=sum(share.divisor for share in shares))
