"""Sample weights, class weights, masks and the four reductions."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import labkit as lk
from tests.helpers import as_is, assert_values, echo_lab, fitted, refused, seeded, tensor

REDUCTIONS = ["weighted_mean", "mean", "nonzero_mean", "sum"]


@pytest.mark.parametrize("micro_batch", [None, 1, 3])
@pytest.mark.parametrize(
    "reduction, mask, expected",
    [
        ("weighted_mean", None, 17 / 6),
        ("mean", None, 17 / 4),
        ("nonzero_mean", None, 17 / 3),
        ("sum", None, 17),
        ("weighted_mean", tensor([0, 1, 1, 1]), 16 / 5),
        ("mean", tensor([0, 1, 1, 1]), 16 / 3),
        ("nonzero_mean", tensor([0, 1, 1, 1]), 8),
        ("sum", torch.tensor([False, True, True, True]), 16),
    ],
)
def test_reductions(reduction, mask, expected, micro_batch):
    lab = echo_lab(
        tensor([1, 2, 3, 4]),
        torch.zeros(4),
        sample_weight=tensor([1, 2, 0, 3]),
        mask=mask,
        loss=as_is,
        reduction=reduction,
        micro_batch=micro_batch,
    )
    assert_values(lab.step().loss, expected)
    assert_values(lab.evaluate(lab.data)["loss"], expected)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_zero_divisor_gives_no_loss_and_no_gradient(reduction):
    lab = echo_lab(tensor([1, 2]), tensor([0, 0]), mask=tensor([0, 0]), loss="mse")
    lab.set(reduction=reduction)
    step = lab.step()
    assert step.loss == 0 and step.gradients["shift"] == 0


def test_an_epoch_or_evaluation_with_nothing_to_count_reports_nan():
    lab = echo_lab(tensor([1, 2]), tensor([0, 0]), mask=tensor([0, 0]), loss="mse", metrics=["mae"])
    row = fitted(lab, 1).history.epochs.iloc[0]
    assert math.isnan(row["loss"]) and math.isnan(row["mae"])
    assert [math.isnan(value) for value in lab.evaluate(lab.data).values()] == [True, True]


def test_a_batch_with_no_tokens_leaves_the_epochs_loss_alone():
    mask = tensor([[1, 1, 1], [0, 0, 0]])
    lab = echo_lab(2 + 0 * mask, 0 * mask, mask=mask, loss=as_is, batch_size=1)
    assert fitted(lab, 2).history.epochs["loss"].tolist() == [2]


def test_a_column_of_weights_meets_a_row_of_losses_one_to_one():
    lab = echo_lab(
        tensor([1, 4, 9]),
        torch.zeros(3),
        sample_weight=tensor([[1], [0], [0]]),
        loss=as_is,
        reduction="mean",
    )
    assert_values(lab.step().loss, 1 / 3)


def test_weights_align_on_the_leading_axes():
    losses = tensor([[1, 2], [30, 40]])
    lab = echo_lab(losses, 0 * losses, sample_weight=tensor([1, 0]), loss=as_is)
    assert lab.step().loss == 1.5


def test_the_effective_weight_is_sample_times_class_times_mask():
    logits = seeded(lambda: torch.randn(2, 2, 2, dtype=torch.float64))
    labels = torch.tensor([[0, 1], [1, 1]])
    lab = echo_lab(
        logits,
        labels,
        sample_weight=tensor([2, 3]),
        mask=tensor([[1, 1], [1, 0]]),
        class_weight={1: 5},
        loss="crossentropy",
    )
    step, weights = lab.step(), tensor([[2, 10], [15, 0]])
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    assert_values(step.weights["output"], weights)
    assert_values(step.loss, (weights * losses).sum() / 27)


def test_weights_that_fit_no_leading_axes_name_the_output_and_both_shapes():
    outputs = {"ink": torch.zeros(4, 3)}
    with refused("ink", (4, 3), (4, 2)):
        echo_lab(outputs, outputs, sample_weight=torch.ones(4, 2), loss="mse").step()


@pytest.mark.parametrize("bad", [-1.0, math.nan, math.inf])
def test_negative_and_non_finite_weights_are_refused(bad):
    logits, labels = torch.zeros(2, 2), torch.tensor([0, 1])
    with refused(bad):
        echo_lab(logits, labels, sample_weight=tensor([1, bad]), loss="crossentropy").step()
    with refused(bad):
        echo_lab(logits, labels, class_weight={0: 1, 1: bad}, loss="crossentropy").step()


@pytest.mark.parametrize("loss", ["mse", nn.MSELoss(), lambda a, b: (a - b) ** 2])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_masked_nan_target_leaves_loss_gradient_and_metric_clean(loss, bad):
    model = lk.Model(lambda x, w: x * w, w=tensor([1, 2]))
    data = lk.Data(tensor([[1, 1]]), tensor([[3, bad]]), mask=tensor([[1, 0]]))
    step = lk.Lab(model, data, loss=loss, metrics=["mae"]).step()
    assert step.loss == 4 and step.metrics["mae"] == 2
    assert step.gradients["w"].tolist() == [-4, 0]


@pytest.mark.parametrize("loss", ["crossentropy", nn.CrossEntropyLoss()])
def test_a_masked_label_may_be_out_of_range(loss):
    lab = echo_lab(
        tensor([[0, 1], [5, 0]]),
        torch.tensor([1, 99]),
        mask=tensor([1, 0]),
        loss=loss,
        metrics=["accuracy"],
    )
    step = lab.step()
    assert_values(step.loss, math.log(1 + 1 / math.e))
    assert step.metrics["accuracy"] == 1


def test_a_nan_in_a_masked_input_row_gives_the_right_gradient_or_names_the_row():
    model = lk.Model(lambda x, w: x * w, w=tensor([1]))
    x, mask = tensor([[1]] * 7 + [[math.nan]]), tensor([1] * 7 + [0])
    try:
        data = lk.Data(x, torch.full((8, 1), 3.0), mask=mask)
        assert_values(lk.Lab(model, data, loss="mse").step().gradients["w"], [-4])
    except (ValueError, lk.NonFiniteError) as error:
        assert "row 7" in str(error)
    assert model.w.isfinite().all()


def test_a_stage_may_set_a_mask_that_the_model_computes():
    def hide_large_outputs(step):
        step.masks = {"output": step.outputs["output"] < 5}

    lab = echo_lab(tensor([1, 3, 50]), torch.zeros(3), loss=as_is, metrics=["mae"])
    lab.stages.insert_after("forward", hide_large_outputs)
    assert lab.step().loss == 2
    assert lab.evaluate(lab.data) == {"loss": 2, "mae": 2}


def test_each_output_has_its_own_weights_and_mask():
    values = {"a": tensor([1, 3]), "b": tensor([10, 30])}
    lab = echo_lab(
        values, values, sample_weight={"a": tensor([3, 1])}, mask={"b": tensor([0, 1])}, loss=as_is
    )
    assert {name: value.item() for name, value in lab.step().output_losses.items()} == {
        "a": 1.5,
        "b": 30,
    }


@pytest.mark.parametrize("reduction, factor", [("weighted_mean", 1), ("mean", 7 / 3), ("sum", 7)])
@pytest.mark.parametrize("targets", [torch.tensor([0, 1, 1]), tensor([[1, 0], [0, 1], [0, 1]])])
def test_class_weights_go_by_class_whatever_the_encoding(targets, reduction, factor):
    lab = echo_lab(
        tensor([[0, 0]] * 3),
        targets,
        loss="crossentropy",
        class_weight={0: 1, 1: 3},
        reduction=reduction,
    )
    assert_values(lab.step().loss, factor * math.log(2))


@pytest.mark.parametrize(
    "loss, outputs, targets, class_weight, expected",
    [
        ("crossentropy", (2, 2), tensor([[0.25, 0.75], [1, 0]]), {0: 2, 1: 6}, [5, 2]),
        ("crossentropy", (3, 3), torch.tensor([0, 1, 2]), {1: 4}, [1, 4, 1]),
        ("crossentropy", (3, 3), torch.tensor([0, -100, 2]), {2: 4}, [1, 0, 4]),
        ("crossentropy", (4, 2), torch.tensor([0, 0, 0, 1]), "balanced", [2 / 3] * 3 + [2]),
        ("binary_crossentropy", (2, 1), tensor([0, 1]), {0: 2, 1: 5}, [2, 5]),
        ("binary_crossentropy", (4,), tensor([0, 0, 0, 1]), "balanced", [2 / 3] * 3 + [2]),
    ],
)
def test_class_weights(loss, outputs, targets, class_weight, expected):
    lab = echo_lab(torch.zeros(outputs).double(), targets, loss=loss, class_weight=class_weight)
    assert_values(lab.step().weights["output"].flatten(), expected, 1e-7)


def test_balanced_weights_come_from_the_whole_training_set():
    labels = torch.tensor([0, 0, 0, 1])
    lab = echo_lab(
        torch.zeros(4, 2), labels, loss="crossentropy", class_weight="balanced", batch_size=2
    )
    assert_values(lab.step().weights["output"], [2 / 3, 2 / 3], 1e-7)


@pytest.mark.parametrize(
    "class_weight, facts",
    [({"0": 1, "1": 5}, ["'0'", "'1'"]), ({0: 1, 7: 5}, [7]), ("balance", ["balanced"])],
)
def test_class_weights_that_name_no_class_are_refused(class_weight, facts):
    with refused(*facts):
        echo_lab(
            torch.zeros(2, 2), torch.tensor([0, 1]), loss="crossentropy", class_weight=class_weight
        ).step()


def test_class_weights_on_a_regression_are_refused():
    with refused("class_weight"):
        echo_lab(tensor([1, 2]), tensor([0.5, 1.5]), loss="mse", class_weight={0: 2}).step()


def test_unequal_micro_batches_give_the_whole_batchs_loss_and_gradient():
    step = echo_lab(torch.zeros(4).double(), tensor([0, 0, 0, 4]), loss="mse", micro_batch=3).step()
    assert (step.loss, step.gradients["shift"]) == (4, -2)


def test_following_a_sample_shows_its_loss_weight_divisor_and_share():
    lab = echo_lab(tensor([7, 13]), torch.zeros(2), sample_weight=tensor([5, 3]), loss=as_is)
    text = repr(lab.advance("metrics").follow_sample(1))
    assert all(figure in text for figure in ("13", "3", "8", "4.8"))
