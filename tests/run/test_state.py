"""Whatever a step changes and a later step reads goes back and forth with the lab."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import itertools
import random
import signal
import sys
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import labkit as lk
from tests.helpers import (
    assert_values,
    assert_weights,
    fitted,
    network,
    noisy_lab,
    refused,
    seeded,
    weights_of,
)
from tests.run import memories
from tests.run.memories import KINDS, Memory, X, Y, zeros

STEPS, MIDDLE, RATE = 8, 4, 0.1  # an epoch is three steps


@dataclasses.dataclass
class Parts:
    """What a run is made of, from which both a lab and a torch loop can be built."""

    model: nn.Module = dataclasses.field(default_factory=lambda: network(torch.float64))
    data: object = dataclasses.field(default_factory=lambda: list(zip(X.split(2), Y.split(2))))
    loss: object = dataclasses.field(default_factory=nn.CrossEntropyLoss)
    term: object = None
    stage: object = None
    rule: object = None
    optimizer: type | None = None
    callback: object = None
    tracked: object = None

    def lab(self):
        data, loss, updater = self.data, self.loss, lk.SGD(RATE)
        if isinstance(data, memories.Rows | memories.Stream):
            data = lk.Data(data, batch_size=2, shuffle=False)
        if self.term:
            loss = {"output": loss, "term": lk.Term(self.term)}
        if self.rule:
            updater = lk.Updater(self.rule, lr=RATE)
        if self.optimizer:
            updater = lk.TorchOptimizer(self.optimizer, lr=RATE)
        lab = lk.Lab(self.model, data, loss=loss, updater=updater)
        if self.stage:
            lab.stages.insert_after("feed", self.stage)
        if self.callback:
            lab.every(self.callback, epochs=1)
        if self.tracked is not None:
            lab.track(held=self.tracked)
        return lab

    def train_by_hand(self):
        """Each step's loss."""
        data, losses = self.data, []
        if isinstance(data, memories.Rows | memories.Stream):
            data = DataLoader(data, 2)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        optimizer = (self.optimizer or torch.optim.SGD)(trained, lr=RATE)
        while True:
            for x, y in data:
                step = SimpleNamespace(inputs=x)
                if self.stage:
                    self.stage(step)
                step.outputs = {"output": self.model(step.inputs)}
                loss = self.loss(step.outputs["output"], y).mean()
                loss = loss + (self.term(step).mean() if self.term else 0)
                optimizer.zero_grad()
                loss.backward()
                if self.rule:
                    flat = nn.utils.parameters_to_vector
                    update = self.rule(flat([weight.grad for weight in trained]), None, RATE)
                    nn.utils.vector_to_parameters(flat(trained).detach() - update, trained)
                else:
                    optimizer.step()
                losses.append(loss.item())
                if len(losses) == STEPS:
                    return losses
            if self.callback:
                self.callback(SimpleNamespace(set=optimizer.param_groups[0].update))


class Halve:
    """A callback. `before` and `after` run on either side of its edit."""

    def __init__(self, before=int, after=int):
        self.calls, self.before, self.after = 0, before, after

    def __call__(self, lab):
        self.calls += 1
        self.before()
        lab.set(lr=RATE / 2**self.calls)
        self.after()

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class WarmSGD(torch.optim.Optimizer):
    """Keeps its state in `param_groups`, as Prodigy and the schedule-free optimizers do."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "k": 0})

    def factor(self, group):
        group["k"] += 1
        group.setdefault("norms", zeros(1)).add_(group["params"][0].grad.norm())
        return min(1, group["k"] / 10) / (1 + group["norms"].item())

    def step(self, closure=None):
        for group in self.param_groups:
            rate = group["lr"] * self.factor(group)
            for weight in group["params"]:
                weight.data.sub_(weight.grad, alpha=rate)


class CountingSGD(WarmSGD):
    calls = 0

    def factor(self, group):
        self.calls += 1
        return 1 / self.calls


class Teacher(nn.Module):
    """Its forward pass moves a frozen copy towards the trained layers, as in MoCo."""

    def __init__(self, in_place):
        super().__init__()
        self.student, self.in_place = network(torch.float64), in_place
        self.teacher = network(torch.float64, seed=1).requires_grad_(False)

    def forward(self, x):
        for student, teacher in zip(self.student.parameters(), self.teacher.parameters()):
            if self.in_place:
                teacher.lerp_(student.detach(), 0.1)
            else:
                teacher.data = 0.9 * teacher.data + 0.1 * student.data
        return self.student(x) + self.teacher(x)


class Renormed(nn.Module):
    """Looking a row up shrinks it in place."""

    def __init__(self):
        super().__init__()
        self.table = seeded(lambda: nn.Embedding(8, 3, max_norm=0.2, dtype=torch.float64))

    def forward(self, x):
        return self.table((4 * x.abs()).long().clamp(max=7)).sum(1)


class Growing(nn.Module):
    """Its buffer gets longer in every pass."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("log", None if how == "None at first" else zeros(0))

    def forward(self, x):
        longer = torch.cat([zeros(0) if self.log is None else self.log, x.detach()[0, :1]])
        if self.how == "resize_":
            self.log.resize_(len(longer)).copy_(longer)
        elif self.how == "data":
            self.log.data = longer
        else:
            self.log = longer
        return x + longer.mean() * x.detach().cos()


def followed_by(layer):
    return Parts(nn.Sequential(network(torch.float64), layer))


def through_a_closure(held, factor, track=True):
    def scale(step):
        step.inputs = step.inputs * factor(held, step.inputs)

    return Parts(stage=scale, tracked=held if track else None)


def add_to_tensor(total, x):
    return total.add_(x.sum()).cos()


def count_in_dict(counts, x):
    counts["n"] = counts.get("n", 0) + 1
    return 1 / counts["n"]


@torch.no_grad()
def move_module(norm, x):
    norm.weight.mul_(0.9)
    return norm(x) + norm.running_mean


class Sealed:
    """Its count can be reached only through `state_dict`."""

    def __init__(self):
        counts = {}
        self.counts = lambda: counts

    def state_dict(self):
        return dict(self.counts())

    def load_state_dict(self, state):
        self.counts().clear()
        self.counts().update(state)


def loader(**options):
    return Parts(data=DataLoader(TensorDataset(X, Y), 2, **options))


def generator():
    return torch.Generator().manual_seed(5)


CASES = {f"model with {kind}": lambda kind=kind: Parts(memories.Model(kind)) for kind in KINDS}
CASES |= {
    f"buffer resized: {how}": lambda how=how: followed_by(Growing(how))
    for how in ("resize_", "data", "assigned", "None at first")
}
CASES |= {
    "buffer resized: observer": lambda: followed_by(PerChannelMinMaxObserver(ch_axis=1)),
    "parameter assigned by forward": lambda: Parts(Teacher(in_place=False)),
    "parameter written by forward": lambda: Parts(Teacher(in_place=True)),
    "parameter under max_norm": lambda: Parts(Renormed()),
    "loss module": lambda: Parts(loss=memories.Loss()),
    "term": lambda: Parts(term=memories.Term()),
    "stage": lambda: Parts(stage=memories.Stage()),
    "rule": lambda: Parts(rule=memories.Rule()),
    "callback": lambda: Parts(callback=Halve()),
    "optimizer's groups": lambda: Parts(optimizer=WarmSGD),
    "optimizer's attribute": lambda: Parts(optimizer=CountingSGD),
    "map-style data set": lambda: Parts(data=memories.Rows()),
    "iterable data set": lambda: Parts(data=memories.Stream()),
    "map-style data set in a loader": lambda: Parts(data=DataLoader(memories.Rows(), 2)),
    "iterable data set in a loader": lambda: Parts(data=DataLoader(memories.Stream(), 2)),
    "lazy sampler": lambda: loader(sampler=memories.LazySampler()),
    "eager sampler": lambda: loader(sampler=memories.EagerSampler()),
    "sampler's generator": lambda: loader(
        sampler=WeightedRandomSampler([1, 2, 3] * 2, 6, generator=generator())
    ),
    "loader's generator": lambda: loader(shuffle=True, generator=generator()),
    "tracked tensor": lambda: through_a_closure(zeros(1), add_to_tensor),
    "tracked dict": lambda: through_a_closure({}, count_in_dict),
    "tracked module": lambda: through_a_closure(nn.BatchNorm1d(4).double(), move_module),
    "tracked state_dict": lambda: through_a_closure(
        Sealed(), lambda sealed, x: count_in_dict(sealed.counts(), x)
    ),
    "tracked object": lambda: through_a_closure(Memory(), Memory.tick),
}


@functools.cache
def plain_run(case, steps=STEPS):
    lab = fitted(CASES[case]().lab(), steps)
    return weights_of(lab.model), lab.history.steps


def assert_plain(lab, case, steps=STEPS):
    """Trained on to that many steps, the lab has the bits of the plain run."""
    weights, history = plain_run(case, steps)
    fitted(lab, steps - lab.iteration)
    np.testing.assert_array_equal(lab.history.steps, history)
    assert_weights(lab.model, weights)


@pytest.mark.parametrize("case", CASES)
def test_the_plain_run_is_that_of_torch(case):
    parts = CASES[case]()
    losses = parts.train_by_hand()
    weights, history = plain_run(case)
    assert_values(history["loss"].tolist(), losses, 1e-9)
    assert_weights(parts.model, weights, 1e-9)


def pause(lab):
    lab.advance("backward")
    lab.evaluate(lab.data)
    lab.set(lr=lab.lr)  # undoes the open step, and walks it again


LOOKS = {
    "peek": lambda lab: lab.peek(),
    "evaluate": lambda lab: lab.evaluate(lab.data),
    "predict": lambda lab: lab.predict(X),
    "pause": pause,
    "set": lambda lab: lab.set(lr=lab.lr),
}


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("case", CASES)
def test_looking_changes_nothing(case, look):
    lab = CASES[case]().lab()
    for iteration in (0, MIDDLE):  # before the first step, nothing has been seen to change
        LOOKS[look](lab := fitted(lab, iteration - lab.iteration))
        if lab.current is not None:
            lab.step()
    assert_plain(lab, case)


@pytest.mark.parametrize("case", CASES)
def test_rewind_to_the_middle_to_an_epochs_end_and_to_the_start(case):
    lab = fitted(CASES[case]().lab(), STEPS)
    for iteration in (MIDDLE, 3, 0):  # each restores a snapshot that the last must not have spoilt
        lab.rewind(iteration)
        assert_plain(lab, case)


@pytest.mark.parametrize("case", ["model with replay_memory", "callback", "lazy sampler"])
def test_rewind_to_a_later_snapshot(case):
    lab = fitted(CASES[case]().lab(), 56)
    lab.rewind(53)
    assert_plain(lab, case, 56)


@pytest.mark.parametrize("case", CASES)
def test_a_fork_and_its_parent_train_in_turns(case):
    parts = CASES[case]()
    parent = fitted(parts.lab(), MIDDLE)
    fork = parent.fork()
    if parts.callback:  # a fork has none
        fork.every(copy.deepcopy(parts.callback), epochs=1)
    for lab, steps in [(fork, 1), (parent, 2), (fork, 2), (parent, 1)]:
        fitted(lab, steps)
    assert_plain(fork, case)
    assert_plain(parent, case)


@pytest.mark.parametrize("case", CASES)
def test_a_fresh_lab_loads_trains_on_and_rewinds(case, tmp_path):
    saved, lab = fitted(CASES[case]().lab(), MIDDLE), CASES[case]().lab()
    saved.save(tmp_path / "run")
    assert_plain(saved, case)
    lab.load(tmp_path / "run")
    assert_plain(lab, case)
    lab.rewind(2)
    assert_plain(lab, case)


def test_state_is_restored_in_place():
    model = memories.Model()
    names = ["total", "ring", "torch_rng", "numpy_rng", "python_rng", "tree", "replay", "running"]
    before = {name: getattr(model, name) for name in names}
    fitted(Parts(model).lab(), MIDDLE).rewind(0)
    assert [name for name in names if getattr(model, name) is not before[name]] == []
    assert not (model.total.any() or model.ring.any() or model.replay or model.running.seen)
    assert model.hidden is None and model.first_time and not hasattr(model, "created")
    assert model.alias is model.written and not hasattr(model.slotted, "last")


@pytest.mark.parametrize("convert", [torch.clone, lambda x: x.numpy().copy()])
def test_the_data_behind_a_view_is_never_written_to(convert, tmp_path):
    table = convert(X)

    class Reader:
        def __init__(self):
            self.at, self.row = 0, table[0]

        def __call__(self, step):
            step.inputs = step.inputs + float(self.row.sum())
            self.at += 1
            self.row = table[self.at % len(table)]

    lab, plain = (fitted(Parts(stage=Reader()).lab(), STEPS) for _ in range(2))
    lab.save(tmp_path / "run")
    for move in (lab.peek, lambda: lab.rewind(3), lab.fork, lambda: lab.load(tmp_path / "run")):
        move()
        assert_values(torch.as_tensor(table), X, 0)
    assert_weights(fitted(lab, 2).model, fitted(plain, 2).model)


@pytest.mark.parametrize("holder", ["model", "data", "stage"])
def test_bulk_data_that_no_step_changes_is_not_saved(holder, tmp_path):
    def size(rows):
        held = {"model": memories.Model, "data": memories.Rows, "stage": memories.Stage}[holder]()
        words = [f"word number {n}" for n in range(rows // 10)]
        held.bulk = {"tensor": torch.ones(rows), "array": np.ones(rows), "words": words}
        held.lookup = torch.ones(rows)
        fitted(Parts(**{holder: held}).lab(), MIDDLE).save(tmp_path / "run")
        return (tmp_path / "run").stat().st_size

    assert size(50_000) < size(10) + 10_000


@pytest.mark.parametrize("steps_after", [0, 2])
def test_an_option_set_by_hand_is_not_reverted(steps_after):
    lab = fitted(noisy_lab(), MIDDLE)
    lab.model[3].p = 0.6
    with warnings.catch_warnings(action="ignore"):  # that the recorded steps no longer replay
        fitted(lab, steps_after).peek()
        lab.evaluate()
        lab.rewind(0)
    assert lab.iteration == 0 and lab.model[3].p == 0.6


def test_reassigned_data_is_followed_or_refused():
    data = lk.Data(X, X[:, :3], batch_size=6)
    lab = fitted(lk.Lab(network(torch.float64), data, loss="mse"), 2)
    with contextlib.suppress(AttributeError):
        data.y = data.y + 100
    expected = nn.functional.mse_loss(lab.model(X), data.y)
    assert_values(lab.evaluate(data)["loss"], expected)
    assert_values(lab.step().loss, expected)


@pytest.mark.parametrize("value", [3, 0.5, None])
def test_track_refuses_what_could_not_be_put_back(value):
    lab = Parts().lab()
    with refused("counter"):
        lab.track(counter=value)
    assert fitted(lab, 1).iteration == 1


def test_tracking_a_name_again_replaces_the_earlier_object():
    parts, earlier = CASES["tracked dict"](), {"n": 0}
    lab = dataclasses.replace(parts, tracked=earlier).lab()
    lab.track(held=parts.tracked)
    fitted(lab, MIDDLE)
    earlier["n"] = 5
    lab.rewind(0)
    assert (earlier, parts.tracked) == ({"n": 5}, {})


GLOBAL_RNG = random.Random(0)


def draw_from_a_global(step):
    step.inputs = step.inputs * GLOBAL_RNG.uniform(0.5, 1.5)


@pytest.fixture(params=["closure", "global"])
def untracked(request):
    """A lab whose steps change something that it was not given."""
    GLOBAL_RNG.seed(0)
    closure = through_a_closure({}, count_in_dict, track=False)
    parts = closure if request.param == "closure" else Parts(stage=draw_from_a_global)
    return fitted(parts.lab(), STEPS)


def test_untracked_state_stops_a_replay(untracked):
    before = weights_of(untracked.model)
    with refused("track", kind=lk.ReplayError):
        untracked.rewind(MIDDLE)
    assert untracked.iteration == STEPS
    assert_weights(untracked.model, before)
    assert "any step" not in untracked.history.reach


def test_untracked_state_is_warned_of_where_no_replay_is_needed(untracked):
    with pytest.warns(Warning, match="track"):
        untracked.rewind(0)
    assert_weights(untracked.model, network(torch.float64))
    assert "any step" not in untracked.history.reach


def test_untracked_state_is_warned_of_in_the_step_after_a_peek(untracked):
    untracked.peek()
    with pytest.warns(Warning, match="track"):
        untracked.step()
    assert untracked.iteration == STEPS + 1


STORED_CLASSES = """
from collections import namedtuple

calls = []

class Pair(namedtuple("Pair", "x count")):
    def __new__(cls, *values):
        calls.append("Pair.__new__")
        return super().__new__(cls, *values)

class Box:
    def __new__(cls, *values):
        calls.append("Box.__new__")
        return super().__new__(cls)

    def __init__(self, x, count):
        calls.append("Box.__init__")
        self.x, self.count = x, count

    def __setstate__(self, state):
        calls.append("Box.__setstate__")
        vars(self).update(state)
"""


class Collector:
    def __init__(self, name):
        self.name, self.entries = name, deque()

    def __call__(self, step):
        entry = getattr(sys.modules["stored_classes"], self.name)
        self.entries.append(entry(step.inputs.clone(), len(self.entries)))


@pytest.fixture(params=["Pair", "Box"])
def stored(request, tmp_path, monkeypatch):
    """The name of a class of which `tmp_path / "run"` holds two instances."""
    (tmp_path / "stored_classes.py").write_text(STORED_CLASSES)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("stored_classes")
    fitted(Parts(stage=Collector(request.param)).lab(), 2).save(tmp_path / "run")
    yield request.param
    sys.modules.pop("stored_classes", None)


def test_loading_calls_no_code_of_a_stored_class(stored, tmp_path):
    module, stage = sys.modules["stored_classes"], Collector(stored)
    lab = Parts(stage=stage).lab()
    module.calls.clear()
    lab.load(tmp_path / "run")
    assert module.calls == []
    kind = getattr(module, stored)
    assert [(type(entry), entry.count) for entry in stage.entries] == [(kind, 0), (kind, 1)]
    assert_values(stage.entries[1].x, X[2:4], 0)


def test_loading_imports_no_module(stored, tmp_path):
    del sys.modules["stored_classes"]
    lab = Parts(stage=Collector(stored)).lab()
    with refused("stored_classes", stored, kind=ValueError):
        lab.load(tmp_path / "run")
    assert "stored_classes" not in sys.modules and lab.iteration == 0


def presses_once(presses, at=1):
    """A function that presses Ctrl-C so many times, in its call of this number."""
    calls = itertools.count(1)

    def press():
        for _ in range(presses * (next(calls) == at)):
            signal.raise_signal(signal.SIGINT)

    return press


@pytest.mark.parametrize("presses", [1, 3, 5])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_an_interrupted_callback_counts_once(moment, presses):
    lab = Parts(callback=Halve(**{moment: presses_once(presses)})).lab()
    with pytest.raises(KeyboardInterrupt):
        fitted(lab, STEPS)
    assert_plain(lab, "callback")
    assert [edit.iteration for edit in lab.history.edits] == [3, 6]


@pytest.mark.parametrize("presses", [1, 3, 5])
@pytest.mark.parametrize("at", [2, 3, 4])
def test_an_interrupted_metric_counts_once(at, presses):
    def build(press):
        class Count:
            def reset(self):
                self.total = 0.0

            def update(self, output, target):
                self.total += len(output)
                press()

            def compute(self):
                return self.total

        return noisy_lab(metrics=[Count()])

    lab, plain = build(presses_once(presses, at)), fitted(build(int), STEPS)
    with pytest.raises(KeyboardInterrupt):
        fitted(lab, STEPS)
    assert lab.history.length == lab.iteration
    assert_weights(fitted(lab, STEPS - lab.iteration).model, plain.model)
    np.testing.assert_array_equal(lab.history.steps, plain.history.steps)
    np.testing.assert_array_equal(lab.history.epochs, plain.history.epochs)
