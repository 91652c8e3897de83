"""Small programs that keep state as real training code does. Each builds a lab."""

import copy
import dataclasses
import enum
import random
import warnings
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import labkit as lk
from tests.helpers import network, seeded
from tests.run import memories
from tests.run.memories import Transition, X, Y

PROGRAMS = {}


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def net(seed=0):
    return network(torch.float64, seed=seed)


def lab_of(model=None, data=None, stage=None, after="feed", **settings):
    data = lk.Data(X, Y, batch_size=2) if data is None else data
    settings = {"loss": "crossentropy", "updater": lk.SGD(0.1)} | settings
    lab = lk.Lab(net() if model is None else model, data, **settings)
    if stage is not None:
        lab.stages.insert_after(after, stage)
    return lab


class Scaled(nn.Module):
    """Scales its outputs by `factor(self, x)`, which may use these attributes."""

    def __init__(self, factor, **attributes):
        super().__init__()
        self.net, self.factor = net(), factor
        vars(self).update(attributes)

    def forward(self, x):
        output = self.net(x)
        return output * (1 + 0.3 * np.sin(float(self.factor(self, output.detach()))))


@dataclasses.dataclass
class Window:
    total: float = 0.0
    count: int = 0


@program
def object_changed_and_then_replaced():
    def factor(own, x):
        own.window.total += x.sum().item()
        own.window.count += 1
        if own.window.count == 2:
            own.window = Window(own.window.total / 2)
        return own.window.total

    return lab_of(Scaled(factor, window=Window()))


@program
def local_classes_and_enums():
    class Phase(enum.Enum):
        WARM, COLD = 1, 2

    class Flags(enum.IntFlag):
        A, B = 1, 2

    class Outer:
        @dataclasses.dataclass(slots=True)
        class Inner:
            value: np.float32

    def factor(own, x):
        own.phase = Phase(3 - own.phase.value)
        own.flags ^= Flags(own.phase.value)
        own.seen.append(Outer.Inner(np.float32(x.sum())))
        own.words |= {(len(own.seen), "a")}
        own.shape, own.octets = x.shape, own.octets + b"a"
        return own.seen[0].value + own.phase.value + own.flags + len(own.words)

    held = {"phase": Phase.WARM, "flags": Flags(0), "seen": [], "words": frozenset()}
    return lab_of(Scaled(factor, **held, octets=b""))


@program
def subclasses_of_containers():
    class Ring(list):
        at = 0

    def factor(own, x):
        own.ring[own.ring.at % 3] = x.sum().item()
        own.ring.at += 1
        return own.ring[0] + own.ring.at

    return lab_of(Scaled(factor, ring=Ring([0.0] * 3)))


class Link:
    def __init__(self, parent, value):
        self.parent, self.children, self.value = parent, [], value


@program
def tree_with_parents():
    def factor(own, x):
        own.leaf.children.append(leaf := Link(own.leaf, x.sum().item()))
        own.leaf, total = leaf, 0.0
        while (leaf := leaf.parent) is not None:
            leaf.value += 0.1
            total += leaf.children[0].value
        return total

    return lab_of(Scaled(factor, leaf=Link(None, 0.0)))


@program
def weight_and_spectral_norms():
    def build():
        layers = [nn.Linear(4, 4, dtype=torch.float64) for _ in range(4)]
        new, old = nn.utils.parametrizations, nn.utils
        norms = [old.weight_norm, old.spectral_norm, new.weight_norm, new.spectral_norm]
        return nn.Sequential(*(norm(layer) for norm, layer in zip(norms, layers)), net())

    with warnings.catch_warnings(action="ignore"):
        return lab_of(seeded(build))


@program
def averaged_teacher_in_a_stage():
    class Teach:
        def __init__(self, model):
            self.teacher = torch.optim.swa_utils.AveragedModel(model)

        def __call__(self, step):
            self.teacher.update_parameters(step.model)
            step.inputs = step.inputs + self.teacher(step.inputs).detach().mean()

    return lab_of(model := net(), stage=Teach(model))


@program
def tracked_target_network():
    model = net()
    target = copy.deepcopy(model).requires_grad_(False)

    def follow(step):
        if step.iteration % 3 == 2:
            target.load_state_dict(step.model.state_dict())
        step.inputs = step.inputs + target(step.inputs).mean()

    lab = lab_of(model, stage=follow)
    lab.track(target=target)
    return lab


def with_a_critic(make_optimizer, every=1):
    critic = net(1)
    optimizer = make_optimizer(critic.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.8**n)

    def train_critic(step):
        def closure():
            loss = critic(step.inputs).square().mean()
            loss.backward()
            return loss

        if step.iteration % every == every - 1:
            optimizer.step(closure)
            optimizer.zero_grad()
            scheduler.step()
        else:
            closure()
        step.inputs = step.inputs + critic(step.inputs).detach().mean()

    lab = lab_of(stage=train_critic)
    lab.track(optimizer=optimizer, scheduler=scheduler, critic=critic)
    return lab


@program
def tracked_optimizer_and_scheduler():
    return with_a_critic(lambda weights: torch.optim.Adam(weights, 0.05))


@program
def tracked_lbfgs():
    return with_a_critic(lambda weights: torch.optim.LBFGS(weights, 0.1, max_iter=2))


@program
def tracked_gradients_that_accumulate():
    return with_a_critic(lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9), every=3)


@program
def teacher_copied_by_a_callback():
    def refresh(lab):
        lab.model.held["teacher"] = copy.deepcopy(lab.model.net)

    def factor(own, x):
        return own.held["teacher"](X).sum().item() if own.held else 0

    lab = lab_of(Scaled(factor, held={}))
    lab.every(refresh, steps=3)
    return lab


@program
def options_set_by_a_callback():
    def anneal(lab):
        lab.model.heat *= 0.5
        lab.model.window = Window(lab.model.window.total + 1)

    def factor(own, x):
        own.window.count += 1
        return own.heat + own.window.total + own.window.count

    lab = lab_of(Scaled(factor, heat=1.0, window=Window()))
    lab.every(anneal, steps=3)
    return lab


@program
def curriculum_set_by_a_callback():
    def harder(lab):
        rows.level += 0.5

    class Rows(Dataset):
        level = 1.0

        def __len__(self):
            return len(X)

        def __getitem__(self, row):
            return X[row] * self.level, Y[row]

    lab = lab_of(data=DataLoader(rows := Rows(), 2, shuffle=True))
    lab.every(harder, epochs=1)
    return lab


@program
def steps_per_epoch_over_a_stateful_data_set():
    loader = DataLoader(memories.Rows("python_generator", "replay_memory"), 2, shuffle=True)
    return lab_of(data=lk.Data.from_loader(loader, steps_per_epoch=2))


@program
def validation_shares_the_data_set():
    rows = memories.Rows("numpy_generators", "numbers_and_strings")
    held = DataLoader(torch.utils.data.Subset(rows, [0, 1, 2]), 2)
    return lab_of(data=lk.Data.from_loader(DataLoader(rows, 2, shuffle=True), validation=held))


class Shuffled(IterableDataset):
    def __init__(self, copies):
        self.rows = [(x + n / copies, y) for n in range(copies) for x, y in zip(X, Y)]

    def __iter__(self):
        random.shuffle(self.rows)
        return iter(self.rows[:6])


@program
def few_rows_shuffled_in_place():
    return lab_of(data=DataLoader(Shuffled(2), 2))


@program
def many_rows_shuffled_in_place():
    return lab_of(data=DataLoader(Shuffled(500), 2))


class Cached(Dataset):
    """Its cache is too large to be state."""

    def __init__(self):
        self.cache, self.done = np.zeros((len(X), 2**17)), np.zeros(len(X), bool)

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        if not self.done[row]:
            self.cache[row, :4], self.done[row] = X[row].numpy(), True
        return torch.tensor(self.cache[row, :4]), Y[row]


@program
def data_set_with_a_cache():
    return lab_of(data=DataLoader(Cached(), 2, shuffle=True))


@program
def data_set_that_loads_at_first_use():
    class Lazy(Cached):
        def __init__(self):
            self.loaded, self.table = False, None

        def __getitem__(self, row):
            if not self.loaded:
                self.loaded, self.table = True, X.repeat(2**15, 1)
            return self.table[row], Y[row]

    return lab_of(data=DataLoader(Lazy(), 2, shuffle=True))


@program
def data_set_that_holds_one_shard():
    class Sharded(Cached):
        def __init__(self):
            self.number, self.shard = None, None

        def __getitem__(self, row):
            if self.number != row // 4:
                self.number, self.shard = row // 4, X.repeat(2**15, 1) + row // 4
            return self.shard[row], Y[row]

    return lab_of(data=DataLoader(Sharded(), 2))


@program
def data_set_that_opens_a_file_at_first_use():
    class Opening(Cached):
        def __init__(self):
            self.file = None

        def __getitem__(self, row):
            if self.file is None:
                self.file = np.memmap(__file__, mode="r")
            return X[row] + int(self.file[row]) / 100, Y[row]

    return lab_of(data=DataLoader(Opening(), 2, shuffle=True))


def remember(own, x):
    if isinstance(own.memory, deque):
        own.memory.append(Transition(x[0].clone(), own.at))
    else:
        own.memory[own.at] = Transition(x[0].clone(), own.at)
    own.at += 1
    latest = [*own.memory][-9:] if isinstance(own.memory, deque) else own.memory[100:120]
    return own.memory[0].reward + sum(entry.state.sum() for entry in latest)


def transitions(count):
    return [Transition(row.clone(), n) for n, row in enumerate(X.repeat(count // len(X), 1))]


@program
def large_full_deque():
    return lab_of(Scaled(remember, memory=deque(transitions(600), 600), at=0))


@program
def memory_too_large_to_copy_at_first():
    words = ["0"] * (2**20 + 1)

    def factor(own, x):
        own.words[own.at], own.at = str(x.sum().item()), own.at + 1
        return sum(map(float, own.words[100:120]))

    return lab_of(Scaled(factor, words=words, at=101))


@program
def entries_of_a_long_memory_written_in_place():
    @dataclasses.dataclass(slots=True)
    class Entry:
        priority: float = 0.0

    def factor(own, x):
        own.at += 1
        tensor, array, listed, named, slotted, window = own.memory[own.at]
        parts = [(tensor, 0), (array, 0), (listed, 0), (named, "n")]
        if own.at % 6 < 4:
            parts[own.at % 6][0][parts[own.at % 6][1]] += 1
        slotted.priority += own.at % 6 == 4
        window.total += own.at % 6 == 5
        first = own.memory[:12]
        return sum(e[0] + e[1][0] + e[2][0] + e[3]["n"] + e[4].priority + e[5].total for e in first)

    def entry():
        return torch.zeros(1), np.zeros(1), [0], {"n": 0}, Entry(), Window()

    return lab_of(Scaled(factor, memory=[entry() for _ in range(257)], at=0))


@program
def large_full_list():
    return lab_of(Scaled(remember, memory=transitions(600), at=101))


def write_to_ring(own, x):
    ring = own.ring["rows"] if isinstance(own.ring, dict) else own.ring
    ring[own.at, :3] += x[0] if isinstance(ring, torch.Tensor) else x[0].numpy()
    own.at += 1
    return ring[:30, :3].sum()


@program
def large_rings_of_zeros_in_a_dict():
    ring = {"rows": np.zeros((20_000, 128)), "others": torch.zeros(20_000, 128)}
    return lab_of(Scaled(write_to_ring, ring=ring, at=1))


@program
def large_filled_array():
    return lab_of(Scaled(write_to_ring, ring=np.full((20_000, 128), 0.01), at=1))


@program
def large_filled_tensor():
    return lab_of(Scaled(write_to_ring, ring=torch.full((20_000, 128), 0.01).double(), at=1))


@program
def small_transformer():
    transformers = pytest.importorskip("transformers")

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 4}
            config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
            self.gpt = transformers.GPT2LMHeadModel(config).double()

        def forward(self, x):
            return self.gpt((4 * x.abs()).long().clamp(max=15)).logits[:, -1, :3]

    return lab_of(seeded(Classifier))


@program
def torchmetrics_in_the_model_and_the_lab():
    torchmetrics = pytest.importorskip("torchmetrics")

    def factor(own, x):
        own.mean[0].update(x.sum().float())
        own.all[0].update(x.float())
        return own.mean[0].compute() + own.all[0].compute().sum()

    model = Scaled(factor, mean=[torchmetrics.MeanMetric()], all=[torchmetrics.CatMetric()])
    model.registered = model.mean[0]
    return lab_of(model, metrics=[torchmetrics.classification.MulticlassCalibrationError(3)])
