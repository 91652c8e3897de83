"""The user's stages: the list that holds them, and the tidying after each has run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext

from torch import Tensor

from labkit.data.batches import count_rows
from labkit.engine.model import name_outputs
from labkit.engine.patterns import listing, name_of, unknown
from labkit.engine.stages import STAGES, recording
from labkit.engine.step import Stage, Step, has
from labkit.runtime.built_in_stages import BUILT_IN_STAGES, lending
from labkit.runtime.parts import Parts

Listed = tuple[tuple[str, Stage], ...]

# The gradient, and what each later stage makes of it.
PER_PARAMETER = ("gradients", *(spec.fills[0] for spec in STAGES.values() if spec.source))
MAY_LEAVE_EMPTY = {
    "feed": ("targets", "sample_weights", "masks", "indices"),
    "weight": ("weights", "output_losses"),
    "metrics": ("metrics",),
    "average": ("averages",),
}


class Stages(Mapping[str, Stage]):
    """A lab's stages by name, in order. A stage is a function that writes to the step.

    Assign to replace one, or insert one, which is named after its function. A stage that is an
    object is rewound and saved with the lab. Those before `metrics` run in evaluation too, where
    `step.training` is false.

    >>> def halve(step):
    ...     for gradient in step.gradients.values():
    ...         gradient /= 2
    >>> lab = lk.Lab(nn.Linear(2, 1), lk.Data(torch.ones(4, 2), torch.ones(4)), loss="mse")
    >>> lab.stages.insert_after("backward", halve)
    >>> list(lab.stages)[5:8]
    ['backward', 'halve', 'clip']
    """

    def __init__(self, read: Callable[[], Listed], write: Callable[[Listed, str], None]) -> None:
        self._read, self._write = read, write

    def __getitem__(self, name: str) -> Stage:
        stages = dict(self._read())
        if name not in stages:
            raise UnknownStage(str(unknown("stage", name, stages)))
        return stages[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict(self._read()))

    def __len__(self) -> int:
        return len(self._read())

    def __setitem__(self, name: str, function: Stage) -> None:
        self[name]
        stages = dict(self._read()) | {name: _checked(function)}
        self._write(tuple(stages.items()), f"stage {name} replaced")

    def __delitem__(self, name: str) -> None:
        """Take out an inserted stage, or put back the one that was replaced."""
        self[name]
        stages = (pair for pair in (dict(self._read()) | _stock(name)).items())
        kept = tuple(pair for pair in stages if pair[0] != name or name in STAGES)
        self._write(kept, f"stage {name} removed")

    def insert_after(self, name: str, fn: Stage) -> None:
        """Add a stage after this one. One of the same name is replaced, lambdas aside."""
        self[name]
        stages, own = list(self._read()), name_of(_checked(fn))
        if own in STAGES:
            raise ValueError(
                f"{own!r} is the name of a built-in stage. To replace it write "
                f"lab.stages[{own!r}] = {own}; to add a stage, give your function another name."
            )
        if own == "lambda":
            free = (f"lambda_{number}" for number in range(1, len(stages)))
            own = next(label for label in (own, *free) if label not in self)
        if own in self and (own == name or self._follows(own, name)):
            self[own] = fn
            return
        stages = [pair for pair in stages if pair[0] != own]
        stages.insert([label for label, _ in stages].index(name) + 1, (own, fn))
        self._write(tuple(stages), f"stage {own} added")

    def __repr__(self) -> str:
        names = (
            name if BUILT_IN_STAGES.get(name) in (stage, None) else f"{name} ({name_of(stage)})"
            for name, stage in self._read()
        )
        return f"Stages({', '.join(names)})"

    def _follows(self, name: str, earlier: str) -> bool:
        """Whether only inserted stages lie between the two."""
        names = list(self)
        start, stop = names.index(earlier), names.index(name)
        return start < stop and not set(names[start + 1 : stop]) & set(STAGES)


class UnknownStage(KeyError, ValueError):
    __str__ = ValueError.__str__


def _stock(name: str) -> dict[str, Stage]:
    return {name: BUILT_IN_STAGES[name]} if name in STAGES else {}


def _checked(function: Stage) -> Stage:
    if not callable(function):
        raise TypeError(f"A stage is a function of the step, not a {type(function).__name__}.")
    return function


def adapt(name: str, function: Stage, parts: Parts) -> Stage:
    """Let a user's stage write plain values, and leave out what it has no opinion on."""
    spec, names = STAGES.get(name), [name for name, _ in parts.settings.stages]
    source = spec.source if spec and not spec.required else ""  # it may pass this on unchanged
    after_apply = names.index(name) > names.index("apply")

    def stage(step: Step) -> None:
        if has(step, "updates"):  # the built-in stages skip these two, which only users read
            step.updater_state = parts.layout.states()
            if after_apply and step.details.before is not None:
                step.changes = changes_of(step)
        if spec and source:
            setattr(step, spec.fills[0], passed := getattr(step, source))
        with lending(parts), recording(step) if name == "forward" else nullcontext():
            function(step)
        if spec and source and getattr(step, spec.fills[0]) is passed:
            setattr(step, spec.fills[0], getattr(step, source))
        if spec and spec.required and not has(step, spec.required):
            raise ValueError(
                f"{name_of(function)} stands in for the stage {name!r}, so it must set "
                f"step.{spec.required}. What a stage returns is not used."
            )
        for field in MAY_LEAVE_EMPTY.get(name, ()):
            if not has(step, field):
                setattr(step, field, None if field == "indices" else {})
        if name == "weight" and not has(step, "penalty"):
            step.penalty = parts.penalty(step)
            step.loss = step.loss + step.penalty
        tidy(step, parts)

    return stage


def changes_of(step: Step) -> dict[str, Tensor]:
    """How far each parameter has moved in this step."""
    before = step.details.before
    assert before is not None
    return {name: step.parameters[name].detach() - before[name] for name in step.decayed}


def tidy(step: Step, parts: Parts) -> None:
    """Bring what the user wrote into the form that the next stage reads."""
    if has(step, "gradients"):
        for field in PER_PARAMETER:
            for view in parts.flat(step, field).views if has(step, field) else ():
                if view.requires_grad:  # a parameter was added to it, outside no_grad
                    view.detach_()
        return
    step.details.pairs = {}
    step.targets = parts.by_output(step.targets)
    step.sample_weights = parts.by_output(step.sample_weights, like=step.targets)
    step.masks = parts.by_output(step.masks, like=step.targets)
    if not has(step, "outputs"):
        step.details.rows = count_rows(step.targets, step.inputs)
        return
    step.outputs = name_outputs(step.outputs)
    parts.match_targets(step)
    if has(step, "losses"):
        names = [head.name for head in parts.heads(step)]
        if isinstance(step.losses, Tensor) and len(names) == 1:
            step.losses = {names[0]: step.losses}
        if not isinstance(step.losses, Mapping) or set(step.losses) != set(names):
            raise ValueError(
                f"step.losses must be a dict of unreduced losses with the keys {listing(names)}. "
                "To add a loss of your own, put an lk.Term in loss=."
            )
    if has(step, "loss") and not (isinstance(step.loss, Tensor) and step.loss.numel() == 1):
        raise ValueError("step.loss must be a tensor of one number. Take a mean or a sum.")
