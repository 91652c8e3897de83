"""Kinds of state, and objects that hold them as plain attributes."""

import dataclasses
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Sampler

from tests.helpers import network, points

X, Y = points(6, torch.float64)
KINDS = {}

Transition = namedtuple("Transition", "state reward")


@dataclasses.dataclass
class Running:
    mean: torch.Tensor
    seen: list


@dataclasses.dataclass(frozen=True)
class Frozen:
    total: float


class Slotted:
    __slots__ = ("count", "last")

    def __init__(self):
        self.count = 0


class Node:
    def __init__(self):
        self.visits, self.parent = 0, self


def zeros(size=3):
    return torch.zeros(size, dtype=torch.float64)


def kind(start):
    """Register `fn(owner, x)`, which changes and reads the attributes that `start()` gives."""

    def register(fn):
        KINDS[fn.__name__] = start, fn
        return fn

    return register


@kind(lambda: {"count": 0, "level": 1.0, "flag": False, "word": "", "scalar": np.float32(1)})
def numbers_and_strings(own, x):
    own.count, own.level, own.flag = own.count + 1, own.level * 0.9, not own.flag
    own.word, own.scalar = own.word + "a", own.scalar / np.float32(3)
    return own.count + own.level + own.flag + len(own.word) / 7 + float(own.scalar * 0.1)


@kind(lambda: {"hidden": None, "total": zeros(), "grown": zeros(0)})
def carried_tensors(own, x):
    own.hidden = x if own.hidden is None else (own.hidden + x).tanh()
    own.total += x
    own.grown = torch.cat([own.grown, x[:1]])
    return own.hidden.sum() + own.total.sum() + own.grown.sum()


@kind(lambda: {"carried": None, "steps": 0})
def none_and_zero_at_first(own, x):
    own.carried, own.steps = x if own.carried is None else own.carried + x, own.steps + 1
    return own.carried.sum() + own.steps


@kind(lambda: {"first_time": True})
def created_and_deleted(own, x):
    own.created = getattr(own, "created", 0.0) + 0.3
    own.class_default += 0.2
    if hasattr(own, "first_time"):
        del own.first_time
        return -1.0
    if hasattr(own, "every_other"):
        del own.every_other
    else:
        own.every_other = x
    return own.created + own.class_default + hasattr(own, "every_other")


@kind(lambda: {"ring": np.zeros((3, 3)), "place": np.zeros(1, int)})
def arrays_written_in_place(own, x):
    own.ring[own.place[0] % 3] += x.numpy()
    own.place += 1
    return (own.ring.sum(1) * [1, 2, 3]).sum()


@kind(lambda: {"torch_rng": torch.Generator().manual_seed(1)})
def torch_generator(own, x):
    return torch.randn((), generator=own.torch_rng)


@kind(lambda: {"numpy_rng": np.random.default_rng(2), "legacy": np.random.RandomState(3)})
def numpy_generators(own, x):
    return own.numpy_rng.normal() + own.legacy.normal()


@kind(lambda: {"python_rng": random.Random(4)})
def python_generator(own, x):
    return own.python_rng.gauss(0, 1)


@kind(
    lambda: {
        "tree": {"pair": (zeros(), []), 7: {"seen": set()}},
        "groups": defaultdict(list),
        "votes": Counter(),
        "recent": OrderedDict(a=1.0, b=2.0, c=4.0),
    }
)
def nested_containers(own, x):
    (total, log), seen = own.tree["pair"], own.tree[7]["seen"]
    total.add_(x)
    log.append({"x": x})
    seen.add(len(log))
    own.groups[len(log) % 3, "key"].append(1)
    own.votes[len(log) % 2] += 1
    own.recent.move_to_end(oldest := next(iter(own.recent)))
    sizes = len(seen) + len(own.groups) + own.votes[1] + own.recent[oldest]
    return total.sum() + log[len(log) // 2]["x"].sum() + sizes / 3


@kind(lambda: {"replay": deque(maxlen=3)})
def replay_memory(own, x):
    own.replay.append(Transition(x, len(own.replay)))
    return sum(entry.state.sum() + entry.reward for entry in own.replay)


@kind(lambda: {"running": Running(zeros(), []), "frozen": Frozen(0.0), "node": Node()})
def dataclasses_and_cycles(own, x):
    own.running.mean.lerp_(x, 0.3)
    own.running.seen.append(Frozen(x[0].item()))
    own.frozen = Frozen(own.frozen.total + 0.4)
    own.node.parent.visits += 1
    return own.running.mean.sum() + own.running.seen[0].total + own.frozen.total + own.node.visits


@kind(lambda: {"slotted": Slotted()})
def slots(own, x):
    last = getattr(own.slotted, "last", zeros())
    own.slotted.count, own.slotted.last = own.slotted.count + 1, x
    return own.slotted.count + last.sum()


@kind(lambda: {"written": (both := zeros()), "alias": both, "view": both[1:]})
def aliased_tensors(own, x):
    own.written.add_(x)
    return own.alias.sum() + own.view.sum()


@kind(lambda: {"table": (table := X.clone()), "row": table[0], "at": 0})
def views_of_bulk_data(own, x):
    """A restore that copies into `row` would write to the table."""
    before, own.at = own.row.sum(), own.at + 1
    own.row = own.table[own.at % len(own.table)]
    return before + own.table.sum()


class Memory:
    """Holds these kinds of state, or all. `tick` moves them on, in evaluation too."""

    class_default = 0.0

    def __init__(self, *kinds):
        super().__init__()
        self.kinds = kinds or tuple(KINDS)
        for name in self.kinds:
            vars(self).update(KINDS[name][0]())

    def tick(self, seen):
        """A factor near 1 that depends on all the state, and on the values seen so far."""
        x = seen.detach().flatten()[:3].clone()
        return 1 + 0.3 * math.sin(sum(float(KINDS[name][1](self, x)) for name in self.kinds))


class Model(Memory, nn.Module):
    def __init__(self, *kinds):
        super().__init__(*kinds)
        self.net = network(torch.float64)

    def forward(self, x):
        output = self.net(x)
        return output * self.tick(output)


class Loss(Memory, nn.Module):
    def forward(self, output, target):
        return nn.functional.cross_entropy(output * self.tick(output), target, reduction="none")


class Term(Memory):
    def __call__(self, step):
        output = step.outputs["output"]
        return output.square().sum(1) * self.tick(output)


class Stage(Memory):
    def __call__(self, step):
        step.inputs = step.inputs * self.tick(step.inputs)


class Rule(Memory):
    def __call__(self, gradient, state, lr):
        return lr * self.tick(gradient.norm().expand(3)) * gradient


class Rows(Memory, Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] * self.tick(X[row]), Y[row]


class Stream(Memory, IterableDataset):
    def __iter__(self):
        for x, y in zip(X, Y):
            yield x * self.tick(x), y


class LazySampler(Memory, Sampler):
    def __len__(self):
        return len(X)

    def __iter__(self):
        for x in X:
            yield int(1000 * self.tick(x)) % len(X)


class EagerSampler(LazySampler):
    def __iter__(self):
        return iter(list(super().__iter__()))
