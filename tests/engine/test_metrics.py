"""How metrics resolve, what they are called and what they count."""

import math

import pytest
import torch
import torchmetrics
from sklearn.metrics import f1_score, precision_score, roc_auc_score
from torch import nn
from torch.nn import functional as F

import labkit as lk
from tests.helpers import (
    as_is,
    assert_values,
    echo_lab,
    fitted,
    noisy_lab,
    plain_lab,
    points,
    refused,
    seeded,
    tensor,
)

LOGITS = tensor([[2, 0, 1], [0, 3, 1], [1, 0, 2], [5, 1, 0]])
LABELS = torch.tensor([0, 1, 0, 2])


class RowCount:
    """A stateful metric: how many rows it has seen since its reset."""

    def __init__(self):
        self.rows = 0

    def update(self, output, target):
        self.rows += len(output)

    def compute(self):
        return self.rows

    def reset(self):
        self.rows = 0


def test_names_and_their_order():
    lab = echo_lab(
        {"a": LOGITS, "b": LOGITS},
        {"a": LABELS, "b": LABELS},
        loss="crossentropy",
        metrics=["acc", "acc"],
        weighted_metrics=["acc"],
    )
    expected = "loss a_loss b_loss a_acc a_acc_1 a_weighted_acc b_acc b_acc_1 b_weighted_acc"
    assert list(lab.evaluate(lab.data)) == expected.split()
    columns = fitted(lab, 1).history.steps.columns
    assert [name for name in columns if name in expected.split()] == expected.split()


def test_functions_and_objects_are_named_after_themselves():
    lab = echo_lab(tensor([1]), tensor([1]), loss="mse", metrics=[as_is, RowCount(), as_is, as_is])
    names = [name.lower().replace("row_", "row") for name in lab.evaluate(lab.data)]
    assert names == ["loss", "as_is", "rowcount", "as_is_1", "as_is_2"]


def test_a_metric_never_takes_the_name_of_another_column():
    def loss(output, target):
        return 0 * output + 7

    def lr(output, target):
        return 0 * output + 9

    lab = echo_lab(tensor([2]), tensor([0]), loss="mse", metrics=[loss, lr])
    row = fitted(lab, 1).history.steps.iloc[0]
    assert (row["loss"], row["loss_1"], row["lr"], row["lr_1"]) == (4, 7, 0, 9)


def test_an_output_called_val_does_not_take_the_validation_losss_column():
    outputs, targets = ({"policy": tensor([a]), "val": tensor([b])} for a, b in [(1, 2), (0, 0)])
    lab = echo_lab(outputs, targets, loss="mse")
    assert lab.evaluate(lab.data) == {"loss": 5, "policy_loss": 1, "val_loss_1": 4}


@pytest.mark.parametrize(
    "loss, outputs, targets, expected",
    [
        ("crossentropy", LOGITS, LABELS, 0.5),
        ("crossentropy", LOGITS, F.one_hot(LABELS).double(), 0.5),
        ("crossentropy", LOGITS, 0.1 + 0.7 * F.one_hot(LABELS).double(), 0.5),
        ("crossentropy", LOGITS, torch.tensor([0, 1, 0, -100]), 2 / 3),
        ("crossentropy", LOGITS[None], LABELS[None], 0.5),
        (nn.CrossEntropyLoss(), LOGITS.T[None], LABELS[None], 0.5),
        (nn.CrossEntropyLoss(ignore_index=2), LOGITS, LABELS, 2 / 3),
        ("binary_crossentropy", tensor([0.2, 3.0]), tensor([1, 1]), 1),
        ("binary_crossentropy", tensor([[0.2], [-3.0]]), torch.tensor([1, 1]), 0.5),
        ("binary_crossentropy", tensor([[1, -1], [1, 1]]), tensor([[1, 0], [0, 1]]), 0.75),
        (nn.BCEWithLogitsLoss(), tensor([[1, -1], [1, 1]]), tensor([[1, 0], [0, 1]]), 0.75),
        (nn.BCELoss(), tensor([0.2, 0.7]), tensor([0, 1]), 1),
        ("hinge", tensor([-0.2, 0.7, 0.1]), tensor([-1, 1, -1]), 2 / 3),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 64])
def test_accuracy_resolves_from_the_loss_and_the_shapes(
    loss, outputs, targets, expected, batch_size
):
    lab = echo_lab(outputs, targets, loss=loss, metrics=["accuracy"], batch_size=batch_size)
    assert lab.evaluate(lab.data)["accuracy"] == pytest.approx(expected)


def test_crossentropy_resolves_for_each_output():
    bits = tensor([1, 0, 0, 1])
    lab = echo_lab(
        {"kind": LOGITS, "odd": LOGITS[:, :1]},
        {"kind": LABELS, "odd": bits},
        loss={"kind": "crossentropy", "odd": "binary_crossentropy"},
        metrics=["ce"],
    )
    figures = lab.evaluate(lab.data)
    assert_values(figures["kind_ce"], F.cross_entropy(LOGITS, LABELS))
    assert_values(figures["odd_ce"], F.binary_cross_entropy_with_logits(LOGITS[:, 0], bits))


def test_accuracy_on_a_regression_head_shows_the_dict_form():
    outputs = {"kind": LOGITS, "ink": LOGITS[:, :1]}
    targets = {"kind": LABELS, "ink": tensor([0.3, 1.7, 2.2, 0.1])}
    loss = {"kind": "crossentropy", "ink": "mse"}
    with refused("ink", "metrics={"):
        echo_lab(outputs, targets, loss=loss, metrics=["accuracy"]).step()
    lab = echo_lab(outputs, targets, loss=loss, metrics={"kind": ["accuracy"], "ink": "mae"})
    assert list(lab.evaluate(lab.data))[3:] == ["kind_accuracy", "ink_mae"]


def test_plain_metrics_see_the_mask_and_weighted_metrics_see_everything():
    lab = echo_lab(
        tensor([1, 2, 3, 4]),
        torch.zeros(4),
        sample_weight=tensor([1, 2, 0, 3]),
        mask=tensor([0, 1, 1, 1]),
        loss=as_is,
        reduction="sum",
        metrics=["mae"],
        weighted_metrics=["mae"],
        batch_size=3,
    )
    assert lab.evaluate(lab.data) == pytest.approx({"loss": 16, "mae": 3, "weighted_mae": 16 / 5})


def test_perplexity_is_the_exponential_of_the_whole_mean():
    lab = echo_lab(LOGITS, LABELS, loss="crossentropy", metrics=["perplexity"], batch_size=3)
    expected = math.exp(F.cross_entropy(LOGITS, LABELS))
    assert lab.evaluate(lab.data)["perplexity"] == pytest.approx(expected)
    assert fitted(lab, 2).history.epochs["perplexity"].tolist() == pytest.approx([expected])


def test_top_k_accuracy():
    lab = echo_lab(LOGITS, LABELS, loss="crossentropy", metrics=["top2_accuracy"])
    assert lab.evaluate(lab.data)["top2_accuracy"] == 0.75


def test_a_steps_figures_come_from_one_forward_pass_before_the_update():
    lab = fitted(plain_lab(metrics=["accuracy"], updater=lk.SGD(50.0)), 1)
    x, y = lab.data.x[8:16], lab.data.y[8:16]
    expected = (lab.model(x).argmax(1) == y).double().mean()
    calls = []
    lab.model.register_forward_hook(lambda *_: calls.append(1))
    assert_values(lab.step().metrics["accuracy"], expected)
    assert len(calls) == 1


def test_state_is_separate_for_training_and_evaluation_and_resets_each_epoch():
    lab = fitted(noisy_lab(metrics=[RowCount()]), 1)
    name = list(lab.evaluate())[-1]
    epochs = fitted(lab, 5).history.epochs
    assert epochs[name].tolist() == [22, 22]
    assert epochs[f"val_{name}"].tolist() == [9, 9]


def test_state_is_separate_for_each_output():
    values = {"a": tensor([1, 2, 3]), "b": tensor([1, 2, 3])}
    lab = echo_lab(values, values, mask={"b": tensor([1, 0, 1])}, loss="mse", metrics=[RowCount()])
    assert list(lab.evaluate(lab.data).values())[-2:] == [3, 2]


def test_torchmetrics_objects_see_masks_and_match_scikit_learn():
    logits = seeded(lambda: torch.randn(6, 5, 3))
    labels = seeded(lambda: torch.randint(3, (6, 5)), 1)
    mask = torch.arange(5) < torch.tensor([5, 2, 4, 1, 3, 5])[:, None]
    options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
    kinds = (torchmetrics.Precision, torchmetrics.F1Score, torchmetrics.AUROC)
    lab = echo_lab(
        logits,
        labels.masked_fill(~mask, 99),
        mask=mask,
        loss="crossentropy",
        metrics=[kind(**options) for kind in kinds],
        batch_size=4,
    )
    truth, scores = labels[mask], logits[mask].softmax(-1)
    assert list(lab.evaluate(lab.data).values())[1:] == pytest.approx(
        [
            precision_score(truth, scores.argmax(1), average="macro"),
            f1_score(truth, scores.argmax(1), average="macro"),
            roc_auc_score(truth, scores, multi_class="ovr"),
        ]
    )


def test_whole_set_and_model_metrics_run_at_evaluation_only():
    modes = []

    def rows(outputs, targets):
        return len(outputs)

    def decoded(model, data):
        modes.append(model.training)
        return 0.25

    validation = lk.Data(*points(9), batch_size=2)
    data = lk.Data(*points(), batch_size=8, validation=validation)
    lab = noisy_lab(data=data, metrics=[lk.WholeSetMetric(rows), lk.ModelMetric(decoded)])
    row = fitted(lab, 3).history.epochs.iloc[0]
    assert (row["val_rows"], row["val_decoded"], modes) == (9, 0.25, [False])
    assert "rows" not in lab.history.steps


@pytest.mark.parametrize(
    "metrics, facts",
    [
        (["acuracy"], ["acuracy", "accuracy"]),
        ({"head": ["acc"]}, ["head", "output"]),
        ([3], ["int"]),
    ],
)
def test_unknown_metrics_and_outputs_are_refused(metrics, facts):
    with refused(*facts):
        plain_lab(metrics=metrics).step()
