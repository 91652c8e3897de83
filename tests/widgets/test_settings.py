import pytest
import torch

import labkit as lk
from labkit.ui.widgets.board import walk
from tests.helpers import assert_same_run, echo_lab, fitted, noisy_lab, plain_lab, weights_lab


def controls(board):
    return {w.description: w for w in walk(board) if "lk-setting" in w._dom_classes}


def test_the_controls_make_the_same_run_as_set_does():
    lab, expected = fitted(plain_lab(), 2), fitted(plain_lab(), 2)
    widgets = controls(lab.show())
    for label, value, change in [
        ("learning rate", 10**-1.5, {"lr": 0.032}),
        ("momentum", 0.9, {"updater": lk.SGD(0.032, momentum=0.9)}),
        ("updater", "Adam", {"updater": lk.Adam(0.032)}),
        ("batch size", 4, {"batch_size": 4}),
        ("L1", 0.01, {"regularization": lk.L1(0.01)}),
        ("weight decay", 0.1, {"regularization": [lk.L1(0.01), lk.WeightDecay(0.1)]}),
        ("L1", 0, {"regularization": lk.WeightDecay(0.1)}),
        ("clip", 0.1, {"clip": lk.Clip(norm=0.1)}),
        ("updater", "SGD", {"updater": lk.SGD(0.032, momentum=0.9)}),
    ]:
        widgets[label].value = value
        expected.set(**change)
        assert_same_run(fitted(lab, 2), fitted(expected, 2))
    assert len(lab.history.edits) == 9


def test_the_controls_follow_the_lab_without_editing_it():
    lab = fitted(plain_lab(), 2)
    widgets = controls(lab.show())
    lab.set(lr=3e-8, batch_size=7, clip=lk.Normalize())
    fitted(lab, 2)
    shown = [widgets[name].value for name in ("learning rate", "batch size", "clip")]
    assert shown == [3e-8, 7, "normalize"]
    lab.rewind(1)
    assert [widgets[name].value for name in ("learning rate", "batch size", "clip")] == [0.1, 8, 0]
    assert (len(lab.history.edits), lab.history.length) == (1, 4)


def test_a_change_keeps_patterns_schedules_and_scopes():
    lab = noisy_lab(regularization=lk.L2(0.1, on="0.*"), clip=lk.Clip(norm=1, per="layer"))
    schedule = lab.settings["updater"]["*"].lr
    widgets = controls(lab.show())
    widgets["L2"].value, widgets["clip"].value, widgets["updater"].value = 0.01, 3, "RMSprop"
    assert list(lab.settings["regularization"]) == [lk.L2(0.01, on="0.*")]
    assert lab.settings["clip"] == lk.Clip(norm=3, per="layer")
    assert lab.settings["updater"] == {"*.bias": lk.RMSprop(0.05), "*": lk.RMSprop(schedule)}
    widgets["updater"].value = "SGD + Adam"
    assert lab.settings["updater"]["*.bias"] == lk.SGD(0.05, momentum=0.9)


def test_a_refused_change_is_explained_and_undone():
    board = plain_lab(updater=lk.SGD(0.1, momentum=0.9, nesterov=True)).show()
    controls(board)["momentum"].value = 0
    assert "esterov" in board.message
    assert controls(board)["momentum"].value == 0.9


@pytest.mark.parametrize("loss_weights", [[1, 2], {"output_1": 2}])
def test_each_output_has_a_weight(loss_weights):
    ones = torch.ones(4, 1)
    lab = echo_lab((ones, 2 * ones), (0 * ones, 0 * ones), loss="mse", loss_weights=loss_weights)
    controls(lab.show())["output_0 weight"].value = 10
    assert lab.step().loss.item() == 10 * 1 + 2 * 4


def test_what_does_not_apply_is_disabled():
    widgets = controls(weights_lab(lk.Adagrad(0.1), w=torch.ones(2)).show())
    assert [name for name, widget in widgets.items() if widget.disabled] == [
        "momentum",
        "batch size",
    ]


def test_a_teacher_picks_the_controls():
    lab = plain_lab()
    chosen = controls(lab.show(controls=["regularization", "lr", "!l1"]))
    assert list(chosen) == ["L2", "weight decay", "learning rate"]
    assert controls(lab.show(controls=[])) == {}
    with pytest.raises(ValueError, match="no control 'speed'.* lr, updater"):
        lab.show(controls="speed")
