"""`fit`, its history, watchers and callbacks, and cells that are run again."""

import pytest
import torch
from torch.nn import functional as F

import labkit as lk
from tests.helpers import (
    assert_same_run,
    assert_values,
    assert_weights,
    fitted,
    noisy_lab,
    plain_lab,
    points,
    refused,
)


def test_fit_trains_that_much_more():
    lab = noisy_lab()
    lab.fit(epochs=2, progress=False)
    assert (lab.iteration, lab.epoch) == (6, 2)
    lab.fit(1, progress=False)
    lab.fit(steps=1, progress=False)
    assert (lab.iteration, lab.epoch) == (10, 3)


def test_fit_finishes_an_open_step_first():
    lab = noisy_lab()
    step = lab.advance("backward")
    lab.fit(steps=3, progress=False)
    assert step.stage == "average" and lab.current is None
    assert_same_run(lab, fitted(noisy_lab(), lab.iteration))


def test_a_progress_bar_shows_unless_it_is_turned_off(capsys):
    lab = fitted(noisy_lab(), 2)
    assert capsys.readouterr() == ("", "")
    lab.fit(steps=2)
    assert "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "arguments, facts",
    [({"epochs": -1}, [-1]), ({"steps": 2.5}, [2.5]), ({"epochs": "3"}, ["epochs"])],
)
def test_bad_lengths_are_refused(arguments, facts):
    with refused(*facts):
        plain_lab().fit(**arguments, progress=False)


def test_until_is_a_breakpoint():
    lab = noisy_lab()
    lab.fit(epochs=9, until=lambda step: step.iteration == 4, progress=False)
    assert_same_run(lab, fitted(noisy_lab(), 5))


def test_history_has_a_row_for_each_step_and_epoch():
    lab = fitted(noisy_lab(regularization=()), 6)
    steps, epochs = lab.history.steps, lab.history.epochs
    assert len(steps) == 6 and {"loss", "accuracy", "lr"} <= set(steps)
    assert len(epochs) == 2
    for name in ("loss", "accuracy"):
        by_rows = (steps[name].iloc[3:] * [8, 8, 6]).sum() / 22
        assert epochs[name].iloc[1] == pytest.approx(by_rows)
        assert epochs[f"val_{name}"].iloc[1] == pytest.approx(lab.evaluate()[name])


def test_a_table_that_was_handed_out_is_the_users_own():
    lab = fitted(noisy_lab(), 4)
    table, losses = lab.history.steps, lab.history.steps["loss"].tolist()
    scribbled = lab.history.steps
    scribbled.loc[:, "loss"] = 0.0
    lab.rewind(1)
    lab.set(lr=0.5)
    assert fitted(lab, 3).history.steps["loss"].iloc[0] == losses[0]
    assert table["loss"].tolist() == losses


def test_evaluate_returns_floats_for_the_validation_data():
    lab = fitted(noisy_lab(regularization=(), average=None), 2)
    figures, (x, y) = lab.evaluate(), points(9, seed=2)
    assert {type(value) for value in figures.values()} == {float}
    assert_values(figures["loss"], F.cross_entropy(lab.model.eval()(x), y), 1e-6)


def test_evaluate_without_validation_data_says_so():
    with refused("validation"):
        plain_lab().evaluate()


def test_a_metric_added_midway_has_gaps_before_it():
    lab = fitted(plain_lab(), 2)
    lab.set(metrics=["accuracy"])
    assert fitted(lab, 2).history.steps["accuracy"].isna().tolist() == [True, True, False, False]


def test_a_new_batch_size_takes_up_the_epoch_where_it_stood():
    lab = noisy_lab()
    rows = lab.step().indices.tolist()
    lab.set(batch_size=7)
    rows += lab.step().indices.tolist() + lab.step().indices.tolist()
    assert sorted(rows) == list(range(22)) and lab.epoch == 1
    assert noisy_lab(data=lab.data).step().indices.shape == (8,)


@pytest.mark.parametrize(
    "changes, facts",
    [
        ({"learning_rate": 0.1}, ["learning_rate", "lr"]),
        ({"lr": -1}, [-1]),
        ({"batch_size": 0}, ["batch_size"]),
        ({"lr": 0.5, "train_only": "head.*"}, ["head.*"]),
        ({"lr": 0.5, "loss": "msee"}, ["msee"]),
    ],
)
def test_a_refused_change_changes_nothing(changes, facts):
    lab = fitted(noisy_lab(), 2)
    with refused(*facts):
        lab.set(**changes)
    assert not lab.history.edits
    assert_same_run(fitted(lab, 2), fitted(noisy_lab(), 4))


def test_watchers_fire_on_training_steps_until_removed():
    lab, seen = noisy_lab(), []
    handle = lab.watch("loss", lambda step: seen.append((step.iteration, step.stage)), every=2)
    fitted(lab, 5).evaluate()
    handle.remove()
    handle.remove()
    fitted(lab, 2)
    assert seen == [(0, "loss"), (2, "loss"), (4, "loss")]


def test_callbacks_fire_between_steps_and_after_an_epochs_evaluation():
    lab, by_step, by_epoch = noisy_lab(), [], []
    lab.every(lambda lab: by_step.append(lab.iteration), steps=4)
    lab.every(lambda lab: by_epoch.append(lab.history.epochs["val_loss"].count()), epochs=2)
    fitted(lab, 11).step()
    assert (by_step, by_epoch) == ([4, 8, 12], [2, 4])


def test_a_callback_may_set_and_pause():
    lab = plain_lab()
    lab.every(lambda lab: lab.set(lr=lab.lr / 2), steps=2)
    lab.every(lambda lab: lab.pause(), steps=5)
    assert fitted(lab, 99).history.steps["lr"].tolist() == [0.1, 0.1, 0.05, 0.05, 0.025]
    assert fitted(lab, 2).iteration == 7


def test_a_pause_with_nothing_running_does_not_stop_the_next_fit():
    lab = plain_lab()
    lab.pause()
    assert fitted(lab, 3).iteration == 3


def test_a_function_added_again_replaces_its_namesake_but_lambdas_add_up():
    lab, calls = plain_lab(), []
    for run in (1, 2):

        def watcher(step, run=run):
            calls.append(f"watcher {run}")

        def callback(lab, run=run):
            calls.append(f"callback {run}")

        lab.watch("loss", watcher)
        lab.every(callback, steps=1)
        lab.watch("loss", lambda step, run=run: calls.append(f"lambda {run}"))
    fitted(lab, 1)
    assert sorted(calls) == ["callback 2", "lambda 1", "lambda 2", "watcher 2"]


def test_the_same_method_of_two_objects_makes_two_watchers():
    lab, first, second = plain_lab(), [], []
    lab.watch("loss", first.append)
    lab.watch("loss", second.append)
    fitted(lab, 1)
    assert (len(first), len(second)) == (1, 1)


def test_a_watcher_may_not_train():
    lab = plain_lab()
    lab.watch("loss", lambda step: lab.step())
    with pytest.raises(RuntimeError) as caught:
        fitted(lab, 1)
    assert caught.type is not RecursionError and lab.iteration == 0


def overshooting_lab():
    """w goes 1, 2, 3, ... an epoch, and validation is best at w = 3."""
    model = lk.Model(lambda x, w: x * w, w=torch.zeros(1))
    ones = torch.ones(1, 1)
    data = lk.Data(ones, 100 * ones, validation=lk.Data(ones, 3 * ones))
    return lk.Lab(model, data, loss="mae", updater=lk.SGD(1.0))


def test_early_stopping_stops_and_restores_the_best():
    lab, reached = overshooting_lab(), []
    lab.watch("feed", lambda step: reached.append(step.epoch + 1))
    lab.every(lk.EarlyStopping("val_loss", patience=2), epochs=1)
    lab.fit(epochs=20, progress=False)
    assert reached[-1] == 5 and lab.model.w.item() == 3


def test_early_stopping_knows_that_accuracy_should_rise():
    lab = noisy_lab(average=None)
    lab.every(lk.EarlyStopping("val_accuracy", patience=3), epochs=1)
    lab.fit(epochs=60, progress=False)
    best = lab.history.epoch_values("val_accuracy", future=True).max()
    assert lab.evaluate()["accuracy"] == best


@pytest.mark.parametrize("best, expected", [(None, 6), ("val_loss", 3)])
def test_a_checkpoint_holds_the_latest_or_the_best(tmp_path, best, expected):
    lab, loaded = overshooting_lab(), overshooting_lab()
    lab.every(lk.Checkpoint(tmp_path / "run.labkit", best=best), epochs=1)
    lab.fit(epochs=6, progress=False)
    loaded.load(tmp_path / "run.labkit")
    assert loaded.iteration == expected
    assert_weights(loaded.model, {"w": torch.tensor([float(expected)])})


def test_monitoring_an_unknown_figure_lists_the_known_ones():
    lab = overshooting_lab()
    with refused("valid_loss", "val_loss", kind=(ValueError, KeyError)):
        lab.every(lk.EarlyStopping("valid_loss"), epochs=1)
        lab.fit(epochs=2, progress=False)


def test_a_number_scales_a_schedule_that_was_set_as_the_rate():
    lab = plain_lab()
    lab.set(lr=lk.schedules.Exponential(0.2, 0.5))
    fitted(lab, 2).set(lr=0)
    fitted(lab, 1).set(lr=0.4)
    assert fitted(lab, 1).history.values("lr").tolist() == [0.2, 0.1, 0, 0.05]
    assert lab.lr == 0.4


def test_a_stage_reads_the_updater_state_and_the_changes():
    lab, seen = plain_lab(updater=lk.SGD(0.1, momentum=0.9)), []

    def note(step):
        seen.append((step.updater_state["0.bias"]["velocity"].clone(), step.changes["0.bias"]))

    lab.stages.insert_after("apply", note)
    lab.fit(steps=2, progress=False)
    velocity, change = seen[1]
    assert velocity.abs().sum() > 0
    torch.testing.assert_close(change, -0.1 * velocity)


def test_the_history_is_up_to_date_for_code_that_runs_inside_a_fit():
    lab, lengths = plain_lab(data=lk.Data(*points(80, torch.float64), batch_size=8)), []

    def rate(iteration, epoch):
        lengths.append((iteration, len(lab.history.values("loss"))))
        return 0.1

    lab.set(lr=rate)
    lab.fit(steps=5, progress=False)
    assert set(lengths) == {(i, i) for i in range(5)}
