"""What metrics make of custom losses, of NaN, and of values that are dicts."""

import math

import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, recall_score
from torch import nn
from torch.nn import functional as F
from torchmetrics import MetricCollection, classification
from torchmetrics.wrappers import ClasswiseWrapper

import labkit as lk
from tests.helpers import assert_same_run, echo_lab, fitted, noisy_lab, points, seeded, tensor

X = points(40)[0]


class Ending(nn.Linear):
    def __init__(self, columns, end):
        super().__init__(4, columns)
        self.end = end

    def forward(self, x):
        return self.end(super().forward(x))


def bce(output, target):
    return F.binary_cross_entropy(output, target, reduction="none")


def with_logits(output, target):
    return F.binary_cross_entropy_with_logits(output, target, reduction="none")


def written_out(output, target):
    return -(target * (output + 1e-7).log() + (1 - target) * (1 - output + 1e-7).log())


def squared(output, target):
    return (output - target) ** 2


@pytest.mark.parametrize(
    "columns, end, loss, threshold",
    [
        (1, torch.sigmoid, bce, 0.5),
        (1, lambda z: z.sigmoid().squeeze(-1), squared, 0.5),
        (1, lambda z: z.sigmoid().clamp(0.01, 0.99), written_out, 0.5),
        (1, lambda z: (z.tanh() + 1) / 2, bce, 0.5),
        (1, lambda z: z, with_logits, 0),
        (1, lambda z: z, lambda output, target: bce(output.sigmoid(), target), 0),
        (3, torch.sigmoid, bce, 0.5),
        (3, torch.sigmoid, written_out, 0.5),
        (3, lambda z: z, with_logits, 0),
    ],
)
@pytest.mark.parametrize("trained_first", [False, True])
def test_binary_accuracy_under_a_custom_loss(columns, end, loss, threshold, trained_first):
    model = seeded(lambda: Ending(columns, end))
    y = (model(X) > threshold).float()
    y[:10] = 1 - y[:10]
    theirs = classification.BinaryAccuracy()
    lab = lk.Lab(model, lk.Data(X, y), loss=loss, metrics=["acc", theirs], updater=lk.SGD(0.0))
    row = fitted(lab, trained_first * 1).evaluate(lab.data)
    assert (row["acc"], row["BinaryAccuracy"]) == (0.75, 0.75)


def test_accuracy_under_a_custom_loss_in_a_sweep():
    def build(lr):
        model = seeded(lambda: Ending(1, torch.sigmoid))
        data = lk.Data(X, (model(X) > 0.5).float())
        return lk.Lab(model, data, loss=squared, metrics=["acc"], updater=lk.SGD(lr))

    table = lk.sweep(build, {"lr": [0.0, 1e-9]}, epochs=1, progress=False).table
    assert table["acc"].tolist() == [1, 1] and set(table["way"]) == {"vmap"}


@pytest.mark.parametrize("outputs", [[0.2, 0.7], [0.2, 7.0]])
def test_accuracy_asks_where_nothing_tells_and_never_reads_the_range(outputs):
    lab = echo_lab(tensor(outputs), tensor([0, 1]), loss=squared, metrics=["accuracy"])
    with pytest.warns(UserWarning, match="logits or probabilities"):
        assert lab.evaluate(lab.data)["accuracy"] == 0.5


def test_torchmetrics_does_not_read_the_range_under_mse():
    metrics = ["acc", classification.BinaryAccuracy()]
    lab = echo_lab(tensor([0.2, 1.3]), tensor([0, 1]), loss="mse", metrics=metrics)
    assert list(lab.evaluate(lab.data).values())[1:] == [1, 1]


@pytest.mark.parametrize("length", [3, 5])
def test_a_custom_loss_may_have_its_classes_on_axis_1(length):
    def loss(output, target):
        return F.cross_entropy(output, target, reduction="none")

    logits = seeded(lambda: torch.randn(6, 3, length))
    lab = echo_lab(logits, logits.argmax(1), loss=loss, metrics=["accuracy"])
    assert lab.evaluate(lab.data)["accuracy"] == 1


@pytest.mark.parametrize(
    "loss, columns, metrics",
    [
        ("crossentropy", 3, ["acc", "top_2", "ce", "perplexity", "nll", "kl"]),
        ("crossentropy", 3, [classification.MulticlassAccuracy(3, average="micro")]),
        ("binary_crossentropy", 1, ["acc", "ce", "hinge", "mse", "rmse", "mae", "huber"]),
        ("binary_crossentropy", 1, [MetricCollection([classification.BinaryAccuracy()])]),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_a_nan_output_shows_in_every_metric_unless_it_is_masked(loss, columns, metrics, masked):
    outputs, labels = -torch.arange(1.0, columns + 1).repeat(4, 1), torch.zeros(4).long()
    clean = echo_lab(outputs.clone(), labels, loss=loss, metrics=metrics)
    outputs[1, 0] = math.nan
    mask = torch.tensor([1, not masked, 1, 1])
    lab = echo_lab(outputs, labels, mask=mask, loss=loss, metrics=metrics, batch_size=2)
    expected = clean.evaluate(clean.data)
    expected = expected if masked else dict.fromkeys(expected, math.nan)
    assert lab.evaluate(lab.data) == pytest.approx(expected, nan_ok=True)


def collecting_lab(**settings):
    members = {
        "acc": classification.MulticlassAccuracy(3, average="micro"),
        "f1": classification.MulticlassF1Score(3),
    }
    recall = ClasswiseWrapper(classification.MulticlassRecall(3, average=None), prefix="recall_")
    return noisy_lab(metrics=[MetricCollection(members), recall], **settings)


def by_scikit_learn(outputs, labels):
    guesses = outputs.argmax(1)
    recalls = recall_score(labels, guesses, labels=[0, 1, 2], average=None, zero_division=0)
    row = {"acc": accuracy_score(labels, guesses), "f1": f1_score(labels, guesses, average="macro")}
    return pytest.approx(row | {f"recall_{c}": value for c, value in enumerate(recalls)})


@pytest.mark.parametrize("micro_batch", [None, 4])
@pytest.mark.filterwarnings("ignore:This step's batch is split")
def test_a_dict_gives_a_column_for_each_key(micro_batch):
    lab = collecting_lab(micro_batch=micro_batch)
    steps = [lab.step() for _ in range(3)]
    outputs = [step.outputs["output"] for step in steps]
    labels = [step.targets["output"] for step in steps]
    names = ["acc", "f1", "recall_0", "recall_1", "recall_2"]
    assert list(lab.history.steps) == ["loss", "penalty", *names, "lr"]
    assert dict(lab.history.steps[names].iloc[0]) == by_scikit_learn(outputs[0], labels[0])
    epoch = lab.history.epochs.iloc[0]
    assert dict(epoch[names]) == by_scikit_learn(torch.cat(outputs), torch.cat(labels))
    held = lab.data.validation
    expected, row = by_scikit_learn(lab.predict(held.x), held.y), lab.evaluate()
    assert {name: row[name] for name in names} == expected
    assert {name: epoch[f"val_{name}"] for name in names} == expected


def test_a_collection_survives_a_rewind_and_a_file_in_the_middle_of_an_epoch(tmp_path):
    whole, lab, loaded = fitted(collecting_lab(), 9), fitted(collecting_lab(), 5), collecting_lab()
    lab.save(tmp_path / "run.safetensors")
    loaded.load(tmp_path / "run.safetensors")
    assert_same_run(fitted(loaded, 4), whole)
    lab.rewind(2)
    assert_same_run(fitted(lab, 7), whole)


def test_functions_of_every_kind_may_return_dicts():
    metrics = [
        "mae",
        lambda output, target: {"mae": output - target, "twice": 2 * output},
        lk.WholeSetMetric(lambda output, target: {"max": output.max(), "min": output.min()}),
        lk.Term(lambda step: {"cube": step.outputs["output"] ** 3}),
        lk.ModelMetric(lambda model, data: {"loss": 7}),
    ]
    lab = echo_lab(tensor([1, 2, 3]), tensor([0, 0, 6]), loss="mae", metrics=metrics, batch_size=2)
    means = {"loss": 2, "mae": 2, "mae_1": 0, "twice": 4, "cube": 12}
    assert lab.evaluate(lab.data) == means | {"max": 3, "min": 1, "loss_1": 7}
    assert dict(fitted(lab, 2).history.epochs.iloc[0]) == means | {"lr": 0}
