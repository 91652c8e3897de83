"""Compare this tree's training with another's, bit for bit, on this machine.

    python -m tests.golden <git commit or folder> [--runs 100] [--first 0]

A run is a seeded configuration, taken through a seeded mix of calls. After each call the weights,
the history and the random generators are recorded. Each tree makes its traces in a process of its
own, so this file imports nothing from `tests`, and uses only labkit's public names.
"""

import argparse
import os
import pickle
import random
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import labkit as lk

ROOT = Path(__file__).resolve().parents[1]
MOVES_PER_RUN = 14
PAUSES = "feed forward loss weight metrics backward clip regularize update decay apply".split()


def jitter(step):
    if step.training:
        scale = 0.1 * random.random() + 0.1 * np.random.rand()
        step.inputs = step.inputs + scale * torch.randn_like(step.inputs)


class ClipToUsual:
    usual = 1.0

    def __call__(self, step):
        norm = sum(g.square().sum() for g in step.gradients.values()).sqrt().item()
        scale = min(1, self.usual / (norm + 1e-12))
        step.clipped = {name: scale * g for name, g in step.gradients.items()}
        self.usual += 0.1 * (scale * norm - self.usual)

    def state_dict(self):
        return {"usual": self.usual}

    def load_state_dict(self, state):
        self.usual = state["usual"]


def signum(gradient, state, lr):
    state.mean.lerp_(gradient, 0.1)
    return lr * state.mean.sign()


def size(step):
    return step.outputs["output"].square().mean(1)


def cubed(output, target):
    return (output - target).abs() ** 3


def largest(output, target):
    return output.amax(1)


def alternate(iteration, epoch):
    return "head.*" if iteration % 3 == 0 else "*"


class Network(nn.Module):
    def __init__(self, norm, dropout):
        super().__init__()
        self.body, self.head = nn.Linear(4, 6), nn.Linear(6, 3)
        self.norm, self.dropout = norm(6), nn.Dropout(dropout)

    def forward(self, x):
        return self.head(self.dropout(self.norm(self.body(x)).tanh()))


def pick_updater(pick):
    cosine, decay = lk.schedules.Cosine(0.05, 40), lk.schedules.Exponential(0.02, 0.98)
    return pick(
        lk.SGD(0.05),
        lk.SGD(cosine, momentum=0.9, nesterov=True),
        lk.SGD(0.02, momentum=0.8, dampening=0.1),
        lk.Adam(0.01),
        lk.Adam(decay, amsgrad=True),
        lk.Adagrad(0.05, lr_decay=0.01),
        lk.Adadelta(),
        lk.RMSprop(0.005, momentum=0.5, centered=True),
        lk.TorchOptimizer(torch.optim.NAdam, lr=0.01),
        lk.Updater(signum, state=["mean"], lr=0.01),
        {"*.bias": lk.SGD(0.05, momentum=0.9), "*": lk.Adam(decay)},
    )


def pick_clip(pick):
    norms = lk.Clip(norm=0.5), lk.Clip(norm=0.2, per="layer"), lk.Normalize(per="parameter")
    return pick(None, None, lk.Clip(value=0.05), *norms)


def pick_regularization(pick):
    return pick((), (), lk.L1(1e-3), lk.L2(1e-2, on="*"), [lk.L2(1e-3), lk.WeightDecay(0.1)])


def pick_data(pick, x, y):
    weights, mask = x[:, 0].abs(), x[:, 1] > -1
    held = lk.Data(x[:9] + 0.1, y[:9])
    rows = TensorDataset(x, y)
    return pick(
        lambda: lk.Data(x, y, batch_size=8, shuffle=False),
        lambda: lk.Data(x, y, batch_size=8, validation=held),
        lambda: lk.Data(x, y, batch_size=6, validation=0.2),
        lambda: lk.Data(x, y, batch_size=8, sample_weight=weights, validation=held),
        lambda: lk.Data(x, y, batch_size=8, sample_weight=weights, mask=mask),
        lambda: lk.Data(rows, batch_size=8),
        lambda: DataLoader(rows, 8, shuffle=True),
        lambda: DataLoader(rows, 8, shuffle=True, generator=torch.Generator().manual_seed(3)),
        lambda: lk.Data.from_loader(DataLoader(rows, 8), validation=DataLoader(rows, 16)),
        lambda: lk.Data.from_loader(DataLoader(rows, 8, shuffle=True), steps_per_epoch=3),
        lambda: list(zip(x.split(8), y.split(8))),
    )()


def picker(rng):
    return lambda *options: rng.choice(options)


def build(seed):
    """The lab of this seed, made afresh."""
    pick = picker(random.Random(seed))
    torch.manual_seed(seed)
    precision = pick(None, None, None, None, "bf16", "fp16")
    dtype = torch.float32 if precision else pick(torch.float32, torch.float32, torch.float64)
    x, settings = torch.randn(30, 4, dtype=dtype), {}
    if pick(True, False):
        y = torch.arange(30) % 3
        x[:, 2] += y
        loss = pick("crossentropy", "crossentropy", nn.CrossEntropyLoss(label_smoothing=0.1))
        settings[pick("metrics", "weighted_metrics")] = pick([], ["accuracy"], [largest])
        settings["class_weight"] = pick(None, None, {0: 2.0, 1: 1.0, 2: 0.5})
    else:
        y = x[:, :3].sin()
        loss = pick("mse", "mae", "huber", nn.SmoothL1Loss(beta=0.5), cubed)
        settings["metrics"] = pick([], ["mae"], ["mse", largest])
    if pick(False, False, True):
        loss = {"output": loss, "size": lk.Term(size)}
        settings["loss_weights"] = {"size": pick(0.1, lk.schedules.Exponential(0.2, 0.9))}
    model = Network(pick(nn.Identity, nn.BatchNorm1d, nn.LayerNorm), pick(0.0, 0.3)).to(dtype)
    lab = lk.Lab(
        model,
        pick_data(pick, x, y),
        loss=loss,
        reduction=pick("weighted_mean", "weighted_mean", "mean", "nonzero_mean", "sum"),
        updater=pick_updater(pick),
        regularization=pick_regularization(pick),
        clip=pick_clip(pick),
        average=pick(None, lk.Average(0.9), lk.Average(1.0)),
        train_only=pick(None, None, None, "head.*", alternate),
        check_every=pick(None, None, 0, 4),
        micro_batch=pick(None, None, None, 4),
        precision=precision,
        seed=seed,
        **settings,
    )
    if pick(False, False, True):
        lab.stages.insert_after("feed", jitter)
    if pick(False, False, False, True):
        lab.stages["clip"] = ClipToUsual()
    return lab


EDITS = {
    "feed": lambda step: step.inputs.mul_(0.5),
    "forward": lambda step: step.outputs["output"].detach()[0].zero_(),
    "loss": lambda step: setattr(step, "lr", 0.003),
    "backward": lambda step: step.gradients["head.weight"].neg_(),
    "clip": lambda step: step.clipped["head.bias"].zero_(),
    "regularize": lambda step: step.regularized["head.bias"].add_(0.1),
    "update": lambda step: step.updates["head.weight"].mul_(2),
    "decay": lambda step: step.decayed["head.bias"].mul_(0.5),
    "apply": lambda step: step.changes["head.bias"].zero_(),
}


class Run:
    """A lab and the moves that can be made on it. What a move returns is recorded too."""

    MOVES = """fit fit fit epoch step pause edit edit set set write gradients
        rewind rewind fork save load look""".split()

    def __init__(self, seed, folder):
        self.seed, self.path = seed, Path(folder, f"{seed}.safetensors")
        self.lab, self.rng = build(seed), random.Random(f"moves {seed}")
        self.pick = picker(self.rng)

    def fit(self):
        self.lab.fit(steps=self.pick(1, 2, 3, 5, 7, 9, 55), progress=False)

    def epoch(self):
        self.lab.fit(1, progress=False)

    def step(self):
        step = self.lab.step()
        return {"loss": step.loss, **step.gradients}

    def pause(self):
        self.lab.advance(self.pick(*PAUSES))

    def edit(self):
        stage = self.pick(*EDITS)
        EDITS[stage](self.lab.advance(stage))
        return dict(self.lab.step().changes)

    def change(self):
        pick = self.pick
        options = [
            {"lr": pick(0.002, 0.03)},
            {"updater": pick(lk.Adam(0.02), lk.SGD(0.03, momentum=0.5))},
            {"clip": pick_clip(pick)},
            {"regularization": pick_regularization(pick)},
            {"train_only": pick(None, "head.*")},
            {"average": pick(None, lk.Average(0.8))},
            {"micro_batch": pick(None, 4)},
            {"batch_size": pick(6, 12)},
        ]
        return pick(*options if self.lab.settings["batch_size"] else options[:-1])

    def set(self):
        self.lab.set(**self.change())

    def write(self):
        self.lab.model.body.weight.data.mul_(0.9)

    def gradients(self):
        named = self.lab.model.named_parameters()
        self.lab.apply_gradients({name: 0.1 * weight.detach().cos() for name, weight in named})

    def rewind(self):
        self.lab.rewind(round(self.rng.random() * self.lab.history.length))

    def fork(self):
        parent, self.lab = self.lab, self.lab.fork(**self.pick({}, self.change()))
        parent.fit(steps=2, progress=False)
        return parent.model.state_dict()

    def save(self):
        self.lab.save(self.path)

    def load(self):
        if not self.path.exists():
            self.save()
        self.lab = self.pick(self.lab, build(self.seed))
        self.lab.load(self.path)

    def look(self):
        x = torch.ones(2, 4, dtype=self.lab.model.head.bias.dtype)
        seen = {"predict": self.lab.predict(x), "peek": self.lab.peek().loss}
        return seen | self.lab.evaluate(self.lab.data)

    def draw(self):
        """The next numbers of the lab's own random stream."""
        drawn = {}

        def draw(step):
            drawn.update(torch=torch.rand(2), numpy=np.random.rand(2), python=random.random())

        self.lab.fit(steps=1, progress=False)
        self.lab.stages.insert_after("backward", draw)
        self.lab.step()
        return drawn

    def record(self, returned):
        lab, history = self.lab, self.lab.history
        groups = {
            "returned": returned or {},
            "weights": lab.model.state_dict(),
            "averaged": dict(lab.averaged_model().named_parameters()),
            "steps": dict(history.steps.items()),
            "epochs": dict(history.epochs.items()),
            "user's draws": {
                "torch": torch.rand(1),
                "numpy": np.random.rand(),
                "python": random.random(),
            },
        }
        return {
            "position": (lab.iteration, lab.epoch, history.length),
            "edits": [(edit.iteration, edit.label) for edit in history.edits],
            "columns": (list(groups["steps"]), list(groups["epochs"])),
            **{
                f"{group}[{name}]": as_array(value)
                for group, values in groups.items()
                for name, value in values.items()
            },
        }


def as_array(value):
    """A copy in float64, which holds every narrower float exactly."""
    return np.array(value.detach().double().numpy() if torch.is_tensor(value) else value, float)


def trace(seed, folder):
    """A list of each move's name and record. An error is recorded, and ends the run."""
    random.seed(seed)
    np.random.seed(seed)
    records, move = [], "build"
    try:
        run = Run(seed, folder)
        for move in [*run.rng.choices(Run.MOVES, k=MOVES_PER_RUN), "draw"]:
            records.append((move, run.record(getattr(run, move)())))
    except Exception as error:
        records.append((move, {"error": type(error).__name__, "message": str(error)}))
    return records


def write_traces(tree, path, seeds):
    if Path(lk.__file__).resolve().parents[1] != Path(tree).resolve():
        sys.exit(f"labkit was imported from {lk.__file__}, and not from {tree}.")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        Path(path).write_bytes(pickle.dumps({seed: trace(seed, folder) for seed in seeds}))


def differences(there, here):
    """A line for each value of two records that differs. An error's wording may differ."""
    if "error" in there or "error" in here:
        if there.get("error") != here.get("error"):
            for side, record in (("there", there), ("here", here)):
                yield f"{side}: {record.get('error', 'no error')} {record.get('message', '')}"
        return
    for name in {**there, **here}:
        a, b = there.get(name, "missing"), here.get(name, "missing")
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
            if str(a) != str(b):
                yield f"{name}: {a} there, {b} here"
        elif a.shape != b.shape:
            yield f"{name}: the shape is {a.shape} there, {b.shape} here"
        elif (other := (a.view(np.int64) != b.view(np.int64)) & ~(np.isnan(a) & np.isnan(b))).any():
            gap = np.abs(a - b)[other].max()
            yield f"{name}: {other.sum()} of {a.size} values differ, by up to {gap:.3g}"


def report(there, here):
    """Print where each run first differs, and return the number of runs that do."""
    differing = 0
    for seed, records in here.items():
        moves = [move for move, _ in records]
        for count, ((_, a), (_, b)) in enumerate(zip(there[seed], records), 1):
            if lines := list(differences(a, b)):
                print(f"run {seed}, after {', '.join(moves[:count])}:", *lines, sep="\n    ")
                differing += 1
                break
    ends = Counter(records[-1][1].get("error") for records in here.values())
    del ends[None]
    print(f"{differing} of {len(here)} runs differ, over {sum(map(len, here.values()))} calls.")
    if ends:
        print(f"Runs that an error ended early in this tree: {dict(ends)}.")
    return differing


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit, "labkit"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"{commit} is neither a folder nor a commit: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", help="a git commit, or a folder that holds the labkit package")
    parser.add_argument("--runs", type=int, default=100, help="the number of runs")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first run")
    parser.add_argument("--write", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.write:
        return write_traces(given.other, given.write, range(given.first, given.first + given.runs))
    with tempfile.TemporaryDirectory() as folder:
        other = Path(given.other if Path(given.other).is_dir() else unpack(given.other, folder))
        trees = {Path(folder, "there"): other.resolve(), Path(folder, "here"): ROOT}
        options = [f"--runs={given.runs}", f"--first={given.first}"]
        processes = [
            subprocess.Popen(
                [sys.executable, "-P", __file__, tree, f"--write={path}", *options],
                env=os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"},
            )
            for path, tree in trees.items()
        ]
        codes = [process.wait() for process in processes]
        return any(codes) or report(*(pickle.loads(path.read_bytes()) for path in trees)) > 0


if __name__ == "__main__":
    sys.exit(main())
