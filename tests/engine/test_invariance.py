"""No figure depends on how the data was cut, padded or ordered."""

import warnings

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import labkit as lk
from tests.helpers import assert_values, assert_weights, fitted, noisy_lab, plain_lab, seeded

sizes = st.integers(2, 5)
reductions = st.sampled_from(["weighted_mean", "mean", "nonzero_mean", "sum"])
problems = st.tuples(sizes, sizes, sizes, st.integers(0, 99))  # rows, length, classes, seed
CUBE = (3, 3, 3, 0)  # where a wrong axis raises no error


class Tagger(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.tag = nn.Linear(2, classes, dtype=torch.float64)
        self.size = nn.Linear(2, 1, dtype=torch.float64)

    def forward(self, x):
        return {"tag": self.tag(x), "size": self.size(x)}  # [B, T, C] and [B, T, 1]


def draw(problem):
    rows, length, classes, seed = problem
    return seeded(
        lambda: {
            "x": torch.randn(rows, length, 2, dtype=torch.float64),
            "tag": torch.randint(classes, (rows, length)),
            "size": torch.randn(rows, length, dtype=torch.float64),
            "weight": torch.randint(3, (rows,)).double().index_fill(0, torch.tensor(0), 1.5),
            "mask": (torch.rand(rows, length) < 0.6).index_fill(1, torch.tensor(0), True),
        },
        seed,
    )


def tagger_lab(problem, reduction, batch_size=64, padding=0, order=("tag", "size"), **settings):
    drawn = draw(problem)
    fill = {"tag": 999, "size": float("nan")}
    data = lk.Data(
        F.pad(drawn["x"], (0, 0, 0, padding), value=7.0),
        {name: F.pad(drawn[name], (0, padding), value=fill[name]) for name in order},
        sample_weight=drawn["weight"],
        mask=F.pad(drawn["mask"], (0, padding)),
        batch_size=batch_size,
        shuffle=False,
    )

    def ordered(**by_output):
        return {name: by_output[name] for name in order}

    return lk.Lab(
        seeded(lambda: Tagger(problem[2])),
        data,
        loss=ordered(tag="crossentropy", size="mse"),
        loss_weights=ordered(tag=1.0, size=0.3),
        class_weight={"tag": {1: 2.5}},
        reduction=reduction,
        metrics=ordered(tag=["accuracy"], size=["mae"]),
        weighted_metrics=ordered(tag=["accuracy"], size=["mae"]),
        updater=lk.SGD(0.0),
        **settings,
    )


def assert_same_step(lab, expected):
    step, other = lab.step(), expected.step()
    torch.testing.assert_close(dict(step.gradients), dict(other.gradients))
    assert_values(step.loss, other.loss)
    for name in expected.history.names:
        assert_values(lab.history.values(name), expected.history.values(name), 1e-6)


@given(problems, reductions)
@example(CUBE, "weighted_mean")
def test_the_loss_equals_a_sum_written_out_position_by_position(problem, reduction):
    lab, drawn = tagger_lab(problem, reduction), draw(problem)
    logits = lab.model(drawn["x"])["tag"]
    weights, losses = [], []
    for row, position in drawn["mask"].nonzero().tolist():
        label = drawn["tag"][row, position]
        weights.append(drawn["weight"][row].item() * (2.5 if label == 1 else 1))
        losses.append(-logits[row, position].log_softmax(0)[label].item())
    divisor = {
        "weighted_mean": sum(weights),
        "mean": len(weights),
        "nonzero_mean": sum(weight != 0 for weight in weights),
        "sum": 1,
    }[reduction]
    total = sum(weight * loss for weight, loss in zip(weights, losses))
    assert_values(lab.step().output_losses["tag"], total / divisor)


@given(problems, reductions, st.integers(1, 4))
@example(CUBE, "weighted_mean", 2)
def test_batch_size_changes_no_figure_of_an_epoch_or_evaluation(problem, reduction, batch_size):
    whole, cut = tagger_lab(problem, reduction), tagger_lab(problem, reduction, batch_size)
    expected = whole.evaluate(whole.data)
    assert cut.evaluate(cut.data) == pytest.approx(expected)
    cut.fit(epochs=1, progress=False)
    assert {name: cut.history.epoch_values(name)[0] for name in expected} == pytest.approx(expected)


@given(problems, reductions, st.integers(1, 6))
@example(CUBE, "nonzero_mean", 2)
def test_micro_batches_change_no_figure_or_gradient(problem, reduction, micro_batch):
    cut = tagger_lab(problem, reduction, micro_batch=micro_batch)
    assert_same_step(cut, tagger_lab(problem, reduction))


@given(problems, reductions, st.integers(1, 3))
@example((3, 2, 3, 0), "mean", 1)
def test_padding_changes_no_figure_or_gradient(problem, reduction, padding):
    padded = tagger_lab(problem, reduction, padding=padding)
    assert_same_step(padded, tagger_lab(problem, reduction))


@given(problems, reductions)
@example(CUBE, "sum")
def test_the_order_of_a_dict_changes_no_figure_or_gradient(problem, reduction):
    swapped = tagger_lab(problem, reduction, order=("size", "tag"))
    assert_same_step(swapped, tagger_lab(problem, reduction))


def test_micro_batches_respect_a_mask_that_the_model_computes():
    def hide_confident_rows(step):
        step.masks = {"output": step.outputs["output"][:, 0] < 0}

    labs = [plain_lab(), plain_lab(micro_batch=3)]
    for lab in labs:
        lab.stages.insert_after("forward", hide_confident_rows)
        fitted(lab, 6)
    assert_weights(labs[1].model, labs[0].model, 1e-12)


def test_micro_batches_count_the_penalty_and_a_term_once():
    size = lk.Term(lambda step: step.outputs["output"].square().mean())
    settings = {"loss": {"output": "crossentropy", "size": size}, "regularization": lk.L2(0.1)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a batch mean might be a contrastive term
        assert_same_step(plain_lab(micro_batch=3, **settings), plain_lab(**settings))


def test_the_model_sees_no_more_rows_than_a_micro_batch():
    lab, rows = plain_lab(micro_batch=3), []
    lab.step()
    lab.model.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    lab.step()
    assert rows == [3, 3, 2]


def test_batch_norm_under_micro_batches_gets_one_warning_that_names_it():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted(noisy_lab(micro_batch=4), 4)
    assert ["BatchNorm1d" in str(warning.message) for warning in caught] == [True]
