"""Exported scripts reach the lab's parameters, in a process that cannot import labkit."""

import copy
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import cloudpickle
import pytest
import torch
from torch import nn

import labkit as lk
from labkit.engine.schedules import Cosine, Exponential, OneCycle, Piecewise, Warmup

ROWS, BATCH, STEPS = 12, 3, 10  # batch = positions = classes = 3, where a wrong axis goes unseen
RANDOM = torch.Generator().manual_seed(0)
X = torch.randn(ROWS, 4, generator=RANDOM).double()
SEQUENCES = torch.randn(ROWS, 3, 4, generator=RANDOM).double()
LABELS = torch.randint(3, (ROWS,), generator=RANDOM)
TAGS = torch.randint(3, (ROWS, 3), generator=RANDOM)
SOFT = torch.randn(ROWS, 3, 3, generator=RANDOM).double().softmax(-1)
WEIGHTS = torch.rand(ROWS, generator=RANDOM).double() * (torch.arange(ROWS) != 4)
MASK = (torch.rand(ROWS, 3, generator=RANDOM) > 0.3) & (torch.arange(ROWS) < 9)[:, None]
NAME = "a\")\nimport os  # '\\ é"

RUNNER = """
import pickle, runpy, sys
import torch
sys.modules["labkit"] = None
with open("jobs", "rb") as file:
    jobs = pickle.load(file)
results = {}
for path, (model, batches) in jobs.items():
    try:
        returned = runpy.run_path(path)["train"](model, batches)
        results[path] = model.state_dict(), returned[1] if type(returned) is tuple else None
    except Exception as error:
        results[path] = repr(error)
torch.save(results, "results")
"""


def network(outputs=3, *middle):
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, outputs))


def two_heads(pack):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.unused = network(4), nn.Linear(2, 2)

        def forward(self, left, right=0):
            both = self.body(left + right)
            return pack(both[:, :3], both[:, 3:])

    return TwoHeads()


def partly_frozen():
    model = network(3, nn.BatchNorm1d(5), nn.Dropout(0.3))
    model[0].requires_grad_(False)
    model[1].eval()
    return model


def case(model=network, x=X, y=LABELS, sample_weight=None, mask=None, **settings):
    return model, (x, y, sample_weight, mask), {"loss": "crossentropy", **settings}


def one():
    return network(1)


CASES = {
    "defaults": case(),
    "sgd": case(updater=lk.SGD(0.1, momentum=0.9, nesterov=True), clip=lk.Clip(value=0.05)),
    "adamw": case(regularization=lk.WeightDecay(0.5), clip=lk.Clip(norm=0.3)),
    "adagrad": case(updater=lk.Adagrad(0.1, lr_decay=0.1), clip=lk.Clip(norm=0.1, per="layer")),
    "adadelta": case(updater=lk.Adadelta(maximize=True), clip=lk.Normalize(per="parameter")),
    "rmsprop": case(updater=lk.RMSprop(momentum=0.5, centered=True), average=lk.Average(0.3)),
    "torch": case(
        updater=lk.TorchOptimizer(torch.optim.NAdam, weight_decay=0.1),
        regularization=lk.WeightDecay(0.1),
        average=lk.Average(1),
    ),
    "blocks": case(
        updater={"*.bias": lk.SGD(Cosine(0.1, 8, 0.01)), "*": lk.Adam(OneCycle(0.1, 8))},
        regularization=[
            lk.L1(0.01, on="!0.*"),
            lk.L2(Exponential(0.1, 0.5, 3, staircase=True), on="*"),
            lk.WeightDecay(0.1, on="*"),
            lk.WeightDecay(0.01, apply_lr=False),
        ],
    ),
    "schedules": case(
        updater=lk.Adam(
            Warmup(Piecewise({0: 0.1, 1: 0.03, 2: 0.01}, by="epoch"), 3),
            betas=(Exponential(0.9, 0.99), 0.99),
            amsgrad=True,
        ),
        loss_weights=Warmup(2, 5),
    ),
    "maximize": case(
        updater={"0.*": lk.SGD(0.1, maximize=True), "*": lk.SGD(0.1)},
        regularization=[lk.L1(0.1), lk.L2(0.3, on="*")],
    ),
    "frozen": case(partly_frozen, regularization=lk.L2(0.1), seed=3),
    "train_only": case(train_only=["2.*", "0.bias"], regularization=lk.WeightDecay(1)),
    "micro_batch": case(micro_batch=2, sample_weight=WEIGHTS),
    "sparse": case(lambda: nn.Embedding(3, 3, sparse=True), TAGS[:, 0], clip=lk.Clip(norm=0.1)),
    "odd names": case(
        lambda: nn.Sequential(OrderedDict({NAME: nn.Linear(4, 3), "last": nn.Linear(3, 3)})),
        train_only=f"{NAME}.*",
    ),
    "tuple": case(
        lambda: two_heads(lambda *outputs: outputs),
        (X, X / 2),
        (LABELS, X[:, 0]),
        WEIGHTS,
        loss=["crossentropy", "mae"],
        loss_weights=[0.5, 2],
        regularization=[lk.WeightDecay(1), lk.L2(0.1)],
    ),
    "dict": case(
        lambda: two_heads(lambda kind, size: {NAME: kind, "size": size, "extra": size}),
        {"left": X},
        {"size": X[:, 0], NAME: LABELS},
        {"size": WEIGHTS},
        loss={"size": "huber", NAME: "crossentropy"},
        class_weight={NAME: {1: 4}},
    ),
    "balanced": case(class_weight="balanced", updater=lk.SGD(0.1)),
    "many names": case(
        lambda: nn.Sequential(*(nn.Linear(4, 4).requires_grad_(i % 2 == 0) for i in range(12))),
    ),
    "column labels": case(y=LABELS[:, None].int(), sample_weight=WEIGHTS[:, None]),
    "masked NaN": case(y=SOFT[:, 0].where(MASK, torch.nan), mask=MASK, loss="mse"),
    "masked labels": case(x=SEQUENCES, y=TAGS.where(MASK, 99), mask=MASK),
    "ignored labels": case(
        x=SEQUENCES, y=TAGS.where(TAGS.sum(1, True) != 3, -100), reduction="sum"
    ),
}
WEIGHTED = {"sample_weight": WEIGHTS, "class_weight": {1: 3.0}}
LOSSES = {
    "mse": (one, X, LABELS % 2, "mse"),
    "one-hot mse": (network, X, SOFT[:, 0].round(), "mse"),
    "binary": (one, X, LABELS % 2, "binary_crossentropy"),
    "hinge": (one, X, LABELS % 2 * 2 - 1, "hinge"),
    "tags": (network, SEQUENCES, TAGS, "crossentropy"),
    "soft": (network, SEQUENCES, SOFT, "crossentropy"),
    "kl": (network, SEQUENCES, SOFT, "kl"),
    "nll": (network, SEQUENCES, TAGS, "nll"),
    "soft nll": (network, SEQUENCES, SOFT, "nll"),
    "sequence": (network, SEQUENCES, TAGS, lk.SequenceLoss()),
    "module": (network, SEQUENCES, TAGS, nn.CrossEntropyLoss(WEIGHTS[:3], ignore_index=2)),
    "soft module": (network, SEQUENCES, SOFT, nn.CrossEntropyLoss(label_smoothing=0.1)),
    "pos_weight": (one, X, LABELS % 2, nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0]))),
    "batchmean": (network, X, SOFT[:, 0], nn.KLDivLoss(reduction="batchmean")),
    "summed": (one, X, LABELS % 2, nn.SmoothL1Loss(beta=0.5, reduction="sum")),
}
for name, (model, x, y, loss) in LOSSES.items():
    common = {"loss": loss, "updater": lk.SGD(0.05)}  # Adam would hide a wrong divisor
    mask = MASK if x is SEQUENCES else MASK[:, 0]
    CASES[name] = case(model, x, y, **common)
    CASES[f"{name}, weighted"] = case(model, x, y, reduction="mean", **WEIGHTED, **common)
    for reduction in ("weighted_mean", "mean", "nonzero_mean", "sum"):
        CASES[f"{name}, masked, {reduction}"] = case(
            model, x, y, mask=mask, reduction=reduction, **WEIGHTED, **common
        )


def build(make, parts, settings):
    torch.manual_seed(0)
    x, y, sample_weight, mask = parts
    data = lk.Data(x, y, sample_weight=sample_weight, mask=mask, batch_size=BATCH, shuffle=False)
    return lk.Lab(make().double(), data, **{"updater": lk.Adam(0.05), **settings})


def batches(data):
    pieces = [
        data.take(slice(step * BATCH % ROWS, None)).take(slice(BATCH)) for step in range(STEPS)
    ]
    parts = [(piece.x, piece.y, piece.sample_weight, piece.mask) for piece in pieces]
    return [tuple(part for part in batch if part is not None) for batch in parts]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each case the trained lab, and what its script made of the same start."""
    folder = tmp_path_factory.mktemp("export")
    labs, jobs = {}, {}
    for number, (name, arguments) in enumerate(CASES.items()):
        path = str(folder / f"train_{number}.py")
        lab = build(*arguments)
        jobs[path] = copy.deepcopy(lab.model), batches(lab.data)
        lab.fit(steps=2, progress=False)
        lab.export(path)
        lab.fit(steps=STEPS - 2, progress=False)
        labs[name] = lab, path
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    (folder / "jobs").write_bytes(cloudpickle.dumps(jobs))
    subprocess.run([sys.executable, "-W", "error", "-c", RUNNER], cwd=folder, check=True)
    results = torch.load(folder / "results")
    return {name: (lab, Path(path), results[path]) for name, (lab, path) in labs.items()}


@pytest.mark.parametrize("name", CASES)
def test_the_script_reaches_the_labs_parameters(outcomes, name):
    lab, path, result = outcomes[name]
    assert not isinstance(result, str), path.read_text(encoding="utf-8")
    parameters, averages = result
    torch.testing.assert_close(parameters, lab.model.state_dict(), rtol=1e-9, atol=1e-11)
    start = build(*CASES[name]).model.state_dict()
    assert any(not torch.equal(start[key], parameters[key]) for key in start)
    if "average" in CASES[name][2]:
        output = torch.func.functional_call(lab.model, averages, X)
        torch.testing.assert_close(output, lab.predict(X))


def test_an_ordinary_script_is_short(outcomes):
    assert len(outcomes["defaults"][1].read_text().splitlines()) <= 26
    assert len(outcomes["adamw"][1].read_text().splitlines()) <= 40
    for _, path, _ in outcomes.values():
        assert max(map(len, path.read_text(encoding="utf-8").splitlines())) <= 100


def test_a_changed_rate_is_exported_with_a_remark(tmp_path):
    lab = build(*case(updater=lk.SGD(Cosine(0.1, 20))))
    lab.fit(steps=3, progress=False)
    lab.set(lr=0.5)
    lab.export(tmp_path / "train.py")
    script, fresh = {}, build(*case(updater=lk.SGD(Cosine(0.5, 20))))
    exec(text := (tmp_path / "train.py").read_text(), script)
    model = script["train"](copy.deepcopy(fresh.model), batches(fresh.data))
    fresh.fit(steps=STEPS, progress=False)
    torch.testing.assert_close(model.state_dict(), fresh.model.state_dict())
    assert "does not retrace" in text


def my_own(*arguments):
    return 0.1


def focal(output, target):
    return output[:, 0]


@pytest.mark.parametrize(
    "settings, named",
    [
        ({"loss": focal}, "the loss 'focal'"),
        ({"loss": {"output": "crossentropy", "extra": lk.Term(my_own)}}, "the Term 'my_own'"),
        ({"updater": lk.Updater(my_own)}, "the updater 'my_own'"),
        ({"updater": lk.SGD(Warmup(my_own, 5))}, "'my_own' that schedules lr of SGD"),
        ({"regularization": lk.L2(my_own)}, "'my_own' that schedules the coefficient of L2"),
        ({"train_only": lambda iteration, epoch: "*"}, "train_only function"),
        ({"precision": "bf16"}, "precision='bf16'"),
        ({"loss": focal, "updater": lk.Updater(my_own)}, "'focal', or the updater 'my_own'"),
    ],
    ids=range(8),
)
def test_what_cannot_be_written_is_refused_by_name(tmp_path, settings, named):
    (tmp_path / "train.py").write_text("earlier")
    with pytest.raises(ValueError, match=named):
        build(*case(**settings)).export(tmp_path / "train.py")
    assert (tmp_path / "train.py").read_text() == "earlier"


def test_an_added_stage_is_refused_by_name(tmp_path):
    lab = build(*case())
    lab.stages.insert_after("feed", my_own)
    with pytest.raises(ValueError, match="the stage 'my_own'"):
        lab.export(tmp_path / "train.py")
