"""Named losses, torch modules, several outputs and terms."""

import functools
import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import labkit as lk
from tests.helpers import (
    as_is,
    assert_values,
    assert_weights,
    echo_lab,
    fitted,
    network,
    plain_lab,
    refused,
    seeded,
    tensor,
    weights_of,
)

LOGITS = seeded(lambda: 2 * torch.randn(6, 3, dtype=torch.float64))
REALS = seeded(lambda: torch.randn(6, 3, dtype=torch.float64), 1)
SOFT = REALS.softmax(-1)
BITS = (REALS > 0).double()
LABELS = torch.tensor([0, 2, 1, 1, 0, 2])
PADDED = torch.tensor([0, -100, 1, 1, -100, 2])
ONE_HOT = F.one_hot(LABELS).double()
CLASS_WEIGHTS = tensor([1.0, 3.0, 0.5])


@pytest.mark.parametrize(
    "name, targets, expected",
    [
        ("mse", REALS, F.mse_loss(LOGITS, REALS)),
        ("mae", REALS, F.l1_loss(LOGITS, REALS)),
        ("huber", REALS, F.huber_loss(LOGITS, REALS)),
        ("crossentropy", LABELS, F.cross_entropy(LOGITS, LABELS)),
        ("crossentropy", LABELS.int(), F.cross_entropy(LOGITS, LABELS)),
        ("crossentropy", LABELS.to(torch.uint8), F.cross_entropy(LOGITS, LABELS)),
        ("crossentropy", LABELS[:, None], F.cross_entropy(LOGITS, LABELS)),
        ("crossentropy", PADDED, F.cross_entropy(LOGITS, PADDED)),
        ("crossentropy", ONE_HOT, F.cross_entropy(LOGITS, LABELS)),
        ("crossentropy", ONE_HOT.long(), F.cross_entropy(LOGITS, LABELS)),
        ("crossentropy", SOFT, F.cross_entropy(LOGITS, SOFT)),
        ("binary_crossentropy", BITS, F.binary_cross_entropy_with_logits(LOGITS, BITS)),
        ("binary_crossentropy", BITS.long(), F.binary_cross_entropy_with_logits(LOGITS, BITS)),
        ("binary_crossentropy", BITS.bool(), F.binary_cross_entropy_with_logits(LOGITS, BITS)),
        ("nll", LABELS, F.nll_loss(LOGITS, LABELS)),
        ("kl", SOFT, F.kl_div(LOGITS.log_softmax(-1), SOFT, reduction="batchmean")),
        ("kl", ONE_HOT, F.cross_entropy(LOGITS, LABELS)),
        ("hinge", 2 * BITS - 1, (1 - (2 * BITS - 1) * LOGITS).clamp(min=0).mean()),
    ],
)
def test_named_losses_match_torch(name, targets, expected):
    assert_values(echo_lab(LOGITS, targets, loss=name).step().loss, expected)


@pytest.mark.parametrize(
    "module, targets",
    [
        (nn.MSELoss(), REALS),
        (nn.MSELoss(reduction="sum"), REALS),
        (nn.SmoothL1Loss(beta=0.3), REALS),
        (nn.CrossEntropyLoss(label_smoothing=0.2), LABELS),
        (nn.CrossEntropyLoss(weight=CLASS_WEIGHTS), LABELS),
        (nn.CrossEntropyLoss(weight=CLASS_WEIGHTS), SOFT),
        (nn.CrossEntropyLoss(weight=CLASS_WEIGHTS, label_smoothing=0.1), PADDED),
        (nn.CrossEntropyLoss(weight=CLASS_WEIGHTS, reduction="sum"), LABELS),
        (nn.CrossEntropyLoss(ignore_index=1), LABELS),
        (nn.NLLLoss(weight=CLASS_WEIGHTS, ignore_index=0), LABELS),
        (nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHTS), BITS),
        (nn.BCEWithLogitsLoss(weight=CLASS_WEIGHTS), BITS),
        (nn.KLDivLoss(reduction="batchmean"), SOFT),
        (nn.MultiMarginLoss(weight=CLASS_WEIGHTS), LABELS),
        (nn.MultiLabelSoftMarginLoss(), BITS),
        (nn.PoissonNLLLoss(), BITS),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_torch_module_keeps_its_options_and_divisor(module, targets):
    reduction, shift = module.reduction, tensor(0.0).requires_grad_()
    expected = module(LOGITS + shift, targets)
    step = echo_lab(LOGITS, targets, loss=module).step()
    assert_values(step.loss, expected)
    assert_values(step.gradients["shift"], torch.autograd.grad(expected, shift)[0])
    assert module.reduction == reduction


class Renamed(nn.CrossEntropyLoss):
    pass


@pytest.mark.parametrize("build", [Renamed, functools.partial(functools.partial, F.cross_entropy)])
def test_torchs_loss_in_another_wrapping_keeps_its_divisor_too(build):
    loss = build(weight=CLASS_WEIGHTS, ignore_index=0)
    assert_values(echo_lab(LOGITS, LABELS, loss=loss).step().loss, loss(LOGITS, LABELS))


def test_the_name_has_classes_last_and_the_module_has_them_second():
    logits = seeded(lambda: torch.randn(3, 3, 3, dtype=torch.float64))
    labels = seeded(lambda: torch.randint(3, (3, 3)))
    by_name = echo_lab(logits, labels, loss="crossentropy").step()
    by_module = echo_lab(logits, labels, loss=nn.CrossEntropyLoss()).step()
    assert_values(by_name.loss, F.cross_entropy(logits.transpose(1, 2), labels))
    assert_values(by_module.loss, F.cross_entropy(logits, labels))


def test_elementwise_losses_keep_the_outputs_shape():
    step = echo_lab(LOGITS, REALS, loss="mse").advance("loss")
    assert_values(step.losses["output"], (LOGITS - REALS) ** 2)


@pytest.mark.parametrize("loss", ["mse", "mae", nn.MSELoss(), lambda a, b: (a - b) ** 2])
def test_a_column_of_outputs_meets_a_row_of_targets_one_to_one(loss):
    assert echo_lab(tensor([[1], [2], [3]]), tensor([1, 2, 3]), loss=loss).step().loss == 0


@pytest.mark.parametrize("loss", ["mse", nn.MSELoss(), "binary_crossentropy"])
@pytest.mark.parametrize(
    "outputs, targets", [((3, 3), (3,)), ((4, 2), (4, 1)), ((4, 2), (4, 3)), ((4, 1), (4, 4))]
)
def test_any_other_mismatch_names_the_output_and_both_shapes(loss, outputs, targets):
    with refused("ink", outputs, targets):
        echo_lab({"ink": torch.zeros(outputs)}, {"ink": torch.zeros(targets)}, loss=loss).step()


@pytest.mark.parametrize("loss", ["crossentropy", "kl"])
def test_log_probabilities_as_targets_are_refused(loss):
    with refused("probabilities", -0.5):
        echo_lab(tensor([[1, 2]]), tensor([[-0.5, 0]]), loss=loss).step()


@pytest.mark.parametrize(
    "outputs, targets, wrong, right",
    [
        (
            tensor([1, 2, 3]),
            tensor([[1], [2], [3]]),
            lambda a, b: (a - b).square().mean(-1),
            lambda a, b: (a - b.squeeze()).square(),
        ),
        (
            tensor([[1] * 3, [2] * 3, [3] * 3]),
            tensor([1, 2, 3]),
            lambda a, b: (a - b).square(),
            lambda a, b: (a - b[:, None]).square(),
        ),
    ],
)
def test_a_broadcast_that_leaves_no_trace_in_the_shape_is_found(outputs, targets, wrong, right):
    with refused(tuple(outputs.shape), tuple(targets.shape)):
        echo_lab(outputs, targets, loss=wrong).step()
    assert echo_lab(outputs, targets, loss=right).step().loss == 0


def test_outputs_targets_and_losses_pair_by_name():
    lab = echo_lab(
        {"z": tensor([1]), "a": tensor([10])},
        {"a": tensor([13]), "z": tensor([3])},
        loss={"z": "mse", "a": "mae"},
    )
    assert lab.step().loss == 7


def test_lists_pair_by_position_and_output_losses_are_reported_unweighted():
    lab = echo_lab(
        (tensor([1]), tensor([10])),
        (tensor([3]), tensor([13])),
        loss=["mse", "mae"],
        loss_weights=[0.5, 10],
    )
    row = fitted(lab, 1).history.steps.iloc[0]
    assert (row["loss"], row["output_0_loss"], row["output_1_loss"]) == (32, 4, 3)


@pytest.mark.parametrize("loss", [{"a": "mse", "b": None}, {"a": "mse"}])
def test_a_skipped_output_needs_no_target_and_gets_no_metric(loss):
    outputs = {"a": tensor([1]), "b": tensor([5])}
    lab = echo_lab(outputs, {"a": tensor([3])}, loss=loss, metrics=["mae"])
    step = lab.step()
    assert step.loss == 4 and list(step.losses) == ["a"]
    assert not [name for name in lab.history.names if name.startswith("b_")]


@pytest.mark.parametrize("reduce", [lambda values: values, torch.mean], ids=["samples", "mean"])
def test_a_term_has_its_own_weight_curve_and_gradient(reduce):
    lab = echo_lab(
        tensor([1, 3]),
        tensor([1, 3]),
        loss={"output": "mse", "size": lk.Term(lambda step: reduce(step.outputs["output"] ** 2))},
        loss_weights={"size": 0.1},
    )
    step = lab.step()
    assert_values(step.loss, 0.5)
    assert_values(step.gradients["shift"], 0.4)
    assert lab.history.steps["size_loss"].tolist() == [5]


def test_a_loss_weight_may_be_a_schedule():
    weight = lk.schedules.Piecewise({0: 1.0, 2: 0.25})
    lab = echo_lab(tensor([4]), tensor([0]), loss=as_is, loss_weights={"output": weight})
    assert fitted(lab, 3).history.steps["loss"].tolist() == [4, 4, 1]


def test_the_penalty_is_in_the_loss_of_training_and_of_evaluation():
    lab = plain_lab(regularization=lk.L2(0.1))
    penalty = 0.05 * sum(lab.model[layer].weight.square().sum().item() for layer in (0, 2))
    figures = lab.evaluate(lab.data)
    data_loss = F.cross_entropy(lab.model(lab.data.x), lab.data.y).item()
    assert figures == pytest.approx({"loss": data_loss + penalty, "penalty": penalty})
    step = lab.step()
    assert_values(step.loss, step.output_losses["output"] + penalty)
    assert lab.history.steps["penalty"].tolist() == pytest.approx([penalty])


def test_an_epochs_loss_counts_samples_not_batches():
    lab = echo_lab(tensor([1, 1, 1, 1, 6]), torch.zeros(5), loss=as_is, batch_size=4)
    assert fitted(lab, 2).history.epochs["loss"].tolist() == [2]
    assert lab.evaluate(lab.data) == {"loss": 2}


def test_extreme_logits_give_a_finite_loss():
    logits = tensor([[1e4, -1e4], [-1e300, 0.0]])
    for targets in (torch.tensor([1, 1]), tensor([[0, 1], [0, 1]])):
        assert echo_lab(logits, targets, loss="crossentropy").step().loss == 1e4


@pytest.mark.parametrize(
    "layer, loss", [(nn.Softmax(-1), "crossentropy"), (nn.Softmax(-1), nn.CrossEntropyLoss())]
)
def test_a_softmax_before_crossentropy_gets_one_warning_that_names_it(layer, loss):
    model = network(torch.float64)
    model.add_module("squash", layer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted(plain_lab(model, loss=loss), 7).rewind(2)
    assert ["squash" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    "settings, facts",
    [
        ({"loss": "crossentropi"}, ["crossentropi", "crossentropy"]),
        ({"loss": {"logits": "crossentropy"}}, ["logits", "output"]),
        ({"loss": ["crossentropy", "mse"]}, [2, 1]),
        ({"loss": None}, ["loss"]),
        ({"loss": nn.CrossEntropyLoss}, ["CrossEntropyLoss"]),
        ({"loss_weights": {"head": 2.0}}, ["head", "output"]),
        ({"loss_weights": math.nan}, ["nan"]),
        ({"reduction": "average"}, ["average", "weighted_mean"]),
        ({"loss": lambda output, target: output.T}, [(3, 8)]),
    ],
)
def test_bad_settings_are_refused_before_a_weight_moves(settings, facts):
    model = network(torch.float64)
    before = weights_of(model)
    with refused(*facts):
        plain_lab(model, **settings).step()
    assert_weights(model, before)


@pytest.mark.parametrize("loss", ["crossentropy", "nll", nn.CrossEntropyLoss()])
@pytest.mark.parametrize("label", [10, -1, 77])
def test_a_label_out_of_range_in_the_last_batch_is_named_before_the_first_step(loss, label):
    model = seeded(lambda: nn.Linear(2, 10))
    before = weights_of(model)
    data = lk.Data(torch.ones(6, 2), torch.tensor([0] * 5 + [label]), batch_size=2, shuffle=False)
    with refused(label, 10):
        fitted(lk.Lab(model, data, loss=loss), 3)
    assert_weights(model, before)


class Doubled(torch.nn.CrossEntropyLoss):
    def forward(self, output, target):
        return 2 * super().forward(output, target)


class OwnMean(torch.nn.CrossEntropyLoss):
    def forward(self, output, target):
        options = {"weight": self.weight, "ignore_index": self.ignore_index, "reduction": "none"}
        losses = torch.nn.functional.cross_entropy(output, target, **options).square()
        return losses.mean() if self.reduction == "mean" else losses


@pytest.mark.parametrize("kind", [Doubled, OwnMean])
@pytest.mark.parametrize("options", [{"weight": torch.tensor([1.0, 2, 5])}, {"ignore_index": 2}])
def test_a_subclass_of_a_torch_loss_is_divided_as_its_own_mean_is(kind, options):
    x, y = torch.arange(24.0).sin().view(12, 2), torch.tensor([0, 1, 0, 1, 2, 1, 0, 0, 2, 2, 2, 1])
    data = lk.Data(x, y, batch_size=4, shuffle=False)
    lab = lk.Lab(torch.nn.Linear(2, 3), data, loss=kind(**options))
    for inputs, labels in zip(x.split(4), y.split(4)):
        expected = kind(**options)(lab.model(inputs), labels).item()
        assert lab.step().loss.item() == pytest.approx(expected, rel=1e-5)
