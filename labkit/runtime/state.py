"""Everything that decides what the next step does, and the copying and restoring of it."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from labkit.data.batches import Batch, take_rows
from labkit.data.cursors import Cursor, RowCursor, open_cursor
from labkit.data.data import Data
from labkit.data.streams import Streams
from labkit.engine.model import call_model
from labkit.engine.stages import STAGES, Stage
from labkit.engine.step import Step
from labkit.engine.updater import Updater
from labkit.runtime import preflight
from labkit.runtime.custom_stages import adapt
from labkit.runtime.evaluation import evaluate
from labkit.runtime.finite import check_gradient, check_parameters
from labkit.runtime.interrupts import Interrupts
from labkit.runtime.micro_batches import Split
from labkit.runtime.model_state import Keeper, ModelParts, copy_of, with_gradients
from labkit.runtime.parts import Engine, placement
from labkit.runtime.settings import Settings
from labkit.runtime.tally import Figures, Row, Tally, figures_of, read_all

State = dict[str, Any]
LARGEST_BACKUP = 2**28


class Trainer:
    """Subclasses add precision and workers, by wrapping stages in `extend` and `split`."""

    engine: Engine
    settings: Settings

    def __init__(self, model: nn.Module, data: Data | None, settings: Settings) -> None:
        self.model, self.data = model, data
        self.iteration = self.epoch = 0
        self.cursor = open_cursor(data)
        self.streams = Streams(settings.seed, placement(model)[0])
        self.interrupts = Interrupts()
        self.tally = Tally()
        self.pending: list[Figures] = []  # of steps that an accelerator may still be working on
        self.evaluation_cursors: dict[int, Any] = {}
        self.parts = ModelParts(model)
        self._fewest_rows: dict[Any, int] = {}
        self.cursor.seed = settings.seed
        with self.active():
            self._materialize()
            self.configure(settings)
            self.stamp()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Train mode, gradients and the lab's random streams; afterwards, the user's again."""
        resting = not any(module.training for module in self.model.modules())
        if resting:
            self.model.train()
        self.seen = ModelParts(self.model)
        self.cursor.forget()
        try:
            with self.streams, with_gradients():
                yield
        finally:
            self.seen.set_modes(self.seen.modes)
            if resting:
                self.model.eval()

    def configure(self, settings: Settings) -> None:
        """Build the engine and the plan for these settings, and for the model as it is now."""
        old: Engine | None = vars(self).get("engine")
        if settings.batch_size is not None and not isinstance(self.cursor, RowCursor):
            raise ValueError("The loader makes the batches here, so batch_size cannot be set.")
        class_weight = preflight.with_class_numbers(settings.class_weight, self.data)
        engine = Engine(self.model, dataclasses.replace(settings, class_weight=class_weight), old)
        engine.objective.training_batches = lambda: preflight.all_targets(self.data, self.cursor)
        self.check(settings, engine)
        if self.data is not None:
            self.data._check_losses(engine.objective.kinds())

        if old is not None and (settings.seed, engine.device) != (self.settings.seed, old.device):
            self._renew_streams(settings.seed, engine.device)
        self.engine, self.settings = engine, settings
        self.parts = self.seen = ModelParts(self.model)
        cursor = self.cursor
        cursor.device, cursor.dtype, cursor.seed = engine.device, engine.dtype, settings.seed
        cursor.batch_size = settings.batch_size
        self.on_cpu = engine.device.type == "cpu"
        default = 1 if self.on_cpu else 50
        self.check_every = default if settings.check_every is None else settings.check_every
        self.unchecked = self.unproven = True  # the data, and that the parameters are finite
        self.custom = {name for name, stage in settings.stages if STAGES.get(name) is not stage}
        self.plan_stages()
        cursor.forget()
        cursor.fewest_rows = self._find_fewest_rows()

    def check(self, settings: Settings, engine: Engine) -> None:
        """Refuse settings that a subclass cannot honour, before anything has changed."""

    def extend(self, stages: dict[str, Stage]) -> dict[str, Stage]:
        return stages

    def split(self, stages: dict[str, Stage]) -> dict[str, Stage]:
        return stages if self.settings.micro_batch is None else Split(self, stages).stages

    def evaluation_batches(self, cursor: Cursor, together: bool) -> Iterator[Batch]:
        return cursor.every_batch()

    def advance_data(self, step: Step) -> bool:
        return "inputs" in vars(step) and self.cursor.advance()

    @property
    def splits(self) -> bool:
        return self.settings.micro_batch is not None

    @property
    def is_small(self) -> bool:
        return 4 * sum(p.nbytes for p in self.parts.parameters.values()) <= LARGEST_BACKUP

    def plan_stages(self) -> None:
        given = dict(self.settings.stages)
        stages = {n: adapt(n, stage) if n in self.custom else stage for n, stage in given.items()}
        stages["loss"] = self._with_preflight(stages["loss"])
        stages = self.split(self.extend(stages))
        self.names = names = list(stages)
        self.update_at = names.index("update")
        stages["update"] = self._held(stages["update"])
        stages[names[-1]] = self._then_checked(stages[names[-1]])
        self.plan = list(stages.items())

        members = self.engine.layout.members.values()
        self.narrow = any(member.parameter.dtype.itemsize < 4 for member in members)
        late = self.custom & set(names[self.update_at :])
        own_rule = any(type(block.updater) is Updater for block in self.engine.layout.blocks)
        # Otherwise a failure after the update has begun is rare, and is undone by replay.
        self.backs_up = self.is_small and bool(late or own_rule or not self.cursor.replayable)
        self.keepers = self.parts.keepers() | self.stage_keepers(given)

    def stage_keepers(self, stages: Mapping[str, Any]) -> dict[str, Keeper]:
        return {
            name: (stage.state_dict, stage.load_state_dict)
            for name, stage in stages.items()
            if hasattr(stage, "state_dict") and hasattr(stage, "load_state_dict")
        }

    # Noticing what the user did between calls.

    def stamp(self) -> None:
        self.digests = self.parts.digests()

    def differences(self) -> tuple[bool, list[str]]:
        """Whether the structure or a mode changed since `stamp`, and which tensors did."""
        seen, parts = self.seen, self.parts
        changed = [n for n, digest in seen.digests().items() if self.digests.get(n) != digest]
        return (seen.structure, seen.modes) != (parts.structure, parts.modes), changed

    # Ending a step.

    def finish(self, step: Step) -> bool:
        """Count a step that has walked all its stages, and tell whether it ended an epoch."""
        self.pending.append(figures_of(step, bool(self.custom or step._changes)))
        if step._samples:
            self.tally.feed(step)
        self.iteration += 1
        return self.advance_data(step)

    def settle(self) -> list[tuple[Figures, Row]]:
        pending, self.pending = self.pending, []
        return [(f, self.tally.add(f)) for f in (pending if self.on_cpu else read_all(pending))]

    def close_epoch(self) -> Tally:
        tally, self.tally = self.tally, Tally()
        self.epoch += 1
        return tally

    # Copies of the state: what a step changes before its update, what after, and all of it.

    def marks(self, hasty: bool = False) -> tuple[Any, ...]:
        buffers = self.parts.copy_buffers() if self.parts.slots else {}
        streams = self.streams.guess() if hasty else self.streams.get()
        return streams, buffers, self.kept() if self.keepers else {}

    def put_back(self, marks: tuple[Any, ...]) -> None:
        self.streams.set(marks[0])
        self.parts.put(marks[1])
        self.load_kept(marks[2])

    def kept(self) -> State:
        return {name: copy.deepcopy(get()) for name, (get, _) in self.keepers.items()}

    def load_kept(self, states: State) -> None:
        for name, (_, load) in self.keepers.items():
            if name in states:
                load(copy.deepcopy(states[name]))

    def backup(self, hold: Callable[[str, Tensor], Any] | None = None) -> State:
        """`hold` may give a shared copy or a checksum for a parameter that does not train."""
        members = self.engine.layout.members
        return {
            "parameters": {
                name: copy_of(parameter)
                if hold is None or name in members
                else hold(name, parameter)
                for name, parameter in self.parts.parameters.items()
            },
            "updater": self.engine.layout.state_dict(),
            "averages": self.engine.averages.state_dict(),
        }

    def load_backup(self, state: State) -> None:
        self.parts.put({n: v for n, v in state["parameters"].items() if isinstance(v, Tensor)})
        self.engine.layout.load_state_dict(state["updater"])
        self.engine.averages.load_state_dict(state["averages"])
        self.unproven = True

    def capture(self, hold: Callable[[str, Tensor], Any] | None = None) -> State:
        assert not self.pending
        return self.backup(hold) | {
            "iteration": self.iteration,
            "epoch": self.epoch,
            "settings": self.settings,
            "buffers": self.parts.copy_buffers(),
            "frozen": [n for n, p in self.parts.parameters.items() if not p.requires_grad],
            "evaluating": [name for name, mode in self.parts.modes.items() if not mode],
            "kept": self.kept(),
            "cursor": self.cursor.state_dict(),
            "streams": self.streams.state_dict(),
            "tally": self.tally.state_dict(),
        }

    def restore(self, state: State) -> None:
        parts, frozen, evaluating = self.parts, set(state["frozen"]), set(state["evaluating"])
        values = {n: v for n, v in state["parameters"].items() if isinstance(v, Tensor)}
        parts.put({n: v for n, v in values.items() if v.dtype != parts.parameters[n].dtype})
        parts.put({n: v for n, v in state["buffers"].items() if n in parts.slots})
        for name, parameter in parts.parameters.items():
            if parameter.requires_grad == (name in frozen):
                parameter.requires_grad_(name not in frozen)
        parts.set_modes({name: name not in evaluating for name in parts.modules})
        now = ModelParts(self.model)
        moved = (now.structure, now.modes) != (parts.structure, parts.modes)
        if moved or state["settings"] is not self.settings:
            self.configure(state["settings"])
        self.load_backup(state)
        self.load_kept(state["kept"])
        self.cursor.load_state_dict(state["cursor"])
        self.streams.load_state_dict(state["streams"])
        self.iteration, self.epoch = state["iteration"], state["epoch"]
        self.tally, self.pending = Tally(state["tally"]), []

    def _with_preflight(self, loss: Stage) -> Stage:
        def stage(step: Step) -> None:
            loss(step)
            if self.unchecked and step.training:
                untouched = not self.custom & set(self.names[: self.names.index("weight")])
                if self.iteration == 0:
                    self._refuse_a_lone_row(step)
                preflight.check_outputs(step, self.data, untouched and not step._changes)
                if (
                    self.data
                    and self.iteration == 0
                    and preflight.validation_looks_different(self.data)
                ):
                    evaluate(self, self.data.validation, averaged=False)
                self.unchecked = False

        return stage

    def _held(self, update: Stage) -> Stage:
        def stage(step: Step) -> None:
            if step._checked:
                check_gradient(step)
            self.interrupts.open = False
            vars(step)["_updating"] = True
            update(step)

        return stage

    def _then_checked(self, last: Stage) -> Stage:
        def stage(step: Step) -> None:
            last(step)
            doubt = self.unproven or self.narrow or self.custom or step._changes
            self.unproven = True
            if step._checked:
                check_parameters(step, shortcut=not doubt)
                self.unproven = False

        return stage

    def _materialize(self) -> None:
        """Lazy layers get their shapes from one forward pass."""
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            self.cursor.device, self.cursor.dtype = placement(self.model)
            self.model.eval()
            with torch.no_grad():
                call_model(self.model, self.cursor.batch().x)
            self.seen.set_modes(self.seen.modes)

    def _find_fewest_rows(self) -> int:
        cursor, norms = self.cursor, tuple(preflight.training_norms(self.model).values())
        if not norms or not isinstance(cursor, RowCursor):
            return 1
        lone = 1 in (
            cursor.size % cursor.batch_size,
            (cursor.size - cursor.offset) % cursor.batch_size,
        )
        if norms not in self._fewest_rows and (lone or self.splits):
            marks = self.marks()
            batch = cursor.batch()
            row = batch._replace(x=take_rows(batch.x, slice(1), len(batch.indices)))  # type: ignore[arg-type]
            self._fewest_rows = {norms: 2 if preflight.needs_two_rows(self.model, row) else 1}
            self.put_back(marks)
        return self._fewest_rows.get(norms, 1)

    def _refuse_a_lone_row(self, step: Step) -> None:
        """A loader's last batch cannot be joined to the one before, as that of arrays is."""
        norms = preflight.training_norms(self.model)
        if norms and step._rows > 1 and preflight.ends_in_one_row(self.data):
            marks = self.marks()
            row = Batch(take_rows(step.inputs, slice(1), step._rows))
            refuses = preflight.needs_two_rows(self.model, row)
            self.put_back(marks)
            if refuses:
                name, norm = next(iter(norms.items()))
                raise ValueError(
                    f"The loader's last batch has one row, and the layer {name!r} "
                    f"({type(norm).__name__}) needs two. Give the DataLoader drop_last=True, or "
                    "another batch_size."
                )

    def _renew_streams(self, seed: int, device: torch.device) -> None:
        self.streams.move(device, seed)
        if seed != self.settings.seed:
            self.streams.set(Streams(seed, device).get())
