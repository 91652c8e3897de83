"""Rewinding, recorded edits, forks and traces."""

import gc

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

import labkit as lk
from tests.helpers import (
    assert_same_run,
    assert_weights,
    fitted,
    network,
    noisy_lab,
    noisy_network,
    plain_lab,
    points,
    refused,
    seeded,
    weights_of,
)


def test_rewind_goes_both_ways_to_any_step():
    lab = fitted(noisy_lab(), 10)
    for iteration in (4, 0, 10, 3, 9, 6, 6, 1):
        lab.rewind(iteration)
        assert_same_run(lab, fitted(noisy_lab(), iteration))
    assert_same_run(fitted(lab, 11), fitted(noisy_lab(), 12))


def test_rewind_across_many_snapshots():
    lab, kept = noisy_lab(), {}
    lab.every(lambda lab: kept.update({lab.iteration: weights_of(lab.model)}), steps=67)
    fitted(lab, 300)
    for iteration in (201, 67, 268, 134):
        lab.rewind(iteration)
        assert_weights(lab.model, kept[iteration])


@pytest.mark.parametrize("stage", ["feed", "backward", "update", "apply"])
def test_rewind_drops_an_open_step(stage):
    lab = fitted(noisy_lab(), 4)
    lab.advance(stage)
    lab.rewind(4)
    assert lab.current is None
    assert_same_run(fitted(lab, 2), fitted(noisy_lab(), 6))


@pytest.mark.parametrize("iteration", [-1, 6, 2.5])
def test_a_step_outside_the_record_is_refused(iteration):
    lab = fitted(noisy_lab(), 5)
    with refused(iteration):
        lab.rewind(iteration)
    assert lab.iteration == 5


def edit_at(stage, change):
    def edit(lab):
        change(lab.advance(stage))
        lab.step()

    return edit


def set_inside_a_step(lab):
    lab.advance("backward")
    lab.set(lr=0.3)
    lab.step()


def write_inside_a_step(lab):
    lab.advance("backward")
    lab.model[4].bias.data.add_(1)
    lab.step()


def add_a_stage(lab):
    def noise(step):
        step.inputs = step.inputs + torch.randn_like(step.inputs)

    lab.stages.insert_after("feed", noise)


EDITS = {
    "lr": lambda lab: lab.set(lr=0.3),
    "batch size": lambda lab: lab.set(batch_size=5),
    "updater": lambda lab: lab.set(updater=lk.RMSprop(0.01)),
    "loss": lambda lab: lab.set(loss=nn.CrossEntropyLoss(label_smoothing=0.2)),
    "several": lambda lab: lab.set(clip=None, train_only="4.*", class_weight={0: 3}, average=None),
    "weight": lambda lab: lab.model[0].weight.data.mul_(0.5),
    "buffer": lambda lab: lab.model[1].running_mean.add_(1),
    "freeze": lambda lab: lab.model[0].requires_grad_(False),
    "mode": lambda lab: lab.model[3].eval(),
    "stage": add_a_stage,
    "inputs": edit_at("feed", lambda step: step.inputs[0].zero_()),
    "outputs": edit_at("forward", lambda step: step.outputs["output"][0].zero_()),
    "losses": edit_at("loss", lambda step: step.losses["output"][0].zero_()),
    "gradient": edit_at("backward", lambda step: step.gradients["4.bias"].data.fill_(1)),
    "update": edit_at("update", lambda step: step.updates["0.weight"].neg_()),
    "set inside a step": set_inside_a_step,
    "weight inside a step": write_inside_a_step,
}


def edited(edit, end=8):
    lab = fitted(noisy_lab(), 4)
    EDITS[edit](lab)
    return fitted(lab, end - lab.iteration)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_marked_and_replayed(edit):
    lab = edited(edit)
    assert {mark.iteration for mark in lab.history.edits} <= {4, 5} and lab.history.edits
    for iteration, expected in [
        (2, fitted(noisy_lab(), 2)),
        (6, edited(edit, 6)),
        (0, noisy_lab()),
        (8, edited(edit)),
    ]:
        lab.rewind(iteration)
        assert_same_run(lab, expected)
    assert lab.trace(lambda step: step.loss.item()) == lab.history.steps["loss"].tolist()
    assert_same_run(fitted(lab, 2), edited(edit, 10))


@pytest.mark.parametrize("edit", sorted(set(EDITS) - {"stage"}))
def test_training_on_from_before_an_edit_uses_the_settings_of_then(edit):
    lab = edited(edit)
    lab.rewind(3)
    assert_same_run(fitted(lab, 5), fitted(noisy_lab(), 8))
    assert not lab.history.edits


@pytest.mark.parametrize("iteration", [2, 3, 6])
@pytest.mark.parametrize(
    "edit", [lambda lab: lab.set(lr=lab.lr / 2), lambda lab: lab.model[0].weight.data.mul_(0.9)]
)
def test_training_on_from_where_a_callback_made_an_edit_calls_it_again(iteration, edit):
    straight, lab, counted = noisy_lab(), noisy_lab(), []
    for each in (straight, lab):
        each.every(edit, epochs=1)
    fitted(lab, 8).rewind(iteration)
    lab.every(lambda lab: counted.append(lab.iteration), epochs=1)
    assert_same_run(fitted(lab, 8 - iteration), fitted(straight, 8))
    assert iteration not in counted


def test_the_old_future_stays_visible_but_cannot_be_reached():
    lab = fitted(noisy_lab(), 8)
    old = lab.history.values("loss").copy()
    lab.rewind(3)
    np.testing.assert_array_equal(lab.history.values("loss", future=True), old)
    lab.set(lr=0.5)
    (future,) = fitted(lab, 1).history.abandoned
    np.testing.assert_array_equal(future.columns["loss"][-5:], old[3:])
    with refused(8):
        lab.rewind(8)


def test_abandoned_futures_are_capped():
    lab = plain_lab()
    for attempt in range(1, 60):
        fitted(lab, 2).rewind(0)
        lab.set(lr=1 / attempt)
    assert 0 < len(lab.history.abandoned) < 50


def test_replay_fires_no_watcher_or_callback():
    lab, calls = noisy_lab(), []
    lab.watch("backward", calls.append)
    lab.every(calls.append, steps=1)
    fitted(lab, 5)
    calls.clear()
    lab.rewind(4)
    lab.trace(id)
    lab.peek()
    assert calls == []


@pytest.mark.parametrize("replay", [lambda lab: lab.rewind(5), lambda lab: lab.trace(id)])
def test_a_replay_that_differs_names_the_step_and_leaves_the_lab_as_it_was(replay):
    broken = []

    def drift(step):
        if broken and step.iteration == 3:
            step.inputs = -step.inputs

    lab = noisy_lab()
    lab.stages.insert_after("feed", drift)
    fitted(lab, 7)
    broken.append(True)
    with refused(3, kind=lk.ReplayError):
        replay(lab)
    assert_same_run(fitted(lab, 2), fitted(noisy_lab(), 9))


class Smooth:
    """A stage with state: a running mean of one gradient."""

    def __init__(self):
        self.mean = torch.zeros(3)

    def __call__(self, step):
        self.mean.lerp_(step.gradients["4.bias"], 0.5)
        step.clipped = {**step.gradients, "4.bias": self.mean.clone()}

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


def test_the_state_of_stages_and_metrics_is_rewound_forked_and_saved(tmp_path):
    def build():
        lab = noisy_lab(metrics=[torchmetrics.F1Score("multiclass", num_classes=3)])
        lab.stages["clip"] = Smooth()
        return lab

    straight, lab, loaded = fitted(build(), 7), fitted(build(), 6), build()
    lab.rewind(2)
    lab.rewind(4)
    lab.save(tmp_path / "run.labkit")
    loaded.load(tmp_path / "run.labkit")
    for each in (lab.fork(), loaded, lab):
        assert_same_run(fitted(each, 3), straight)


def test_a_fork_is_independent_and_has_its_parents_past():
    parent = fitted(noisy_lab(), 4)
    fork = fitted(parent.fork(lr=0.3), 4)
    assert_same_run(fork, edited("lr"))
    assert_same_run(fitted(parent, 4), fitted(noisy_lab(), 8))
    fork.rewind(2)
    assert_same_run(fork, fitted(noisy_lab(), 2))
    assert_same_run(parent, fitted(noisy_lab(), 8))


def test_a_fork_whose_loss_reaches_its_parent_through_a_closure_is_refused():
    model = network(torch.float64)
    size = lk.Term(lambda step: model[0].weight.square().mean())
    parent = fitted(plain_lab(model, loss={"output": "crossentropy", "size": size}), 1)
    before = weights_of(model)
    with refused("0.weight", "step.", kind=(ValueError, RuntimeError)):
        parent.fork().step()
    assert_weights(model, before)


def test_a_fork_whose_stage_writes_to_its_parent_is_refused():
    parent = plain_lab()
    parent.stages.insert_after("apply", lambda step: parent.model[2].bias.data.mul_(0.9))
    with refused("2.bias", "step."):
        parent.fork()
    assert_weights(parent.model, network(torch.float64))


@pytest.mark.parametrize("edit", ["inputs", "outputs", "losses", "gradient"])
def test_an_edit_of_a_batch_in_pieces_is_that_of_the_whole_batch_and_is_replayed(edit):
    whole, pieces = (plain_lab(noisy_network().double(), micro_batch=size) for size in (None, 3))
    for lab in (whole, pieces):
        lab.model[1:4].eval()
        EDITS[edit](fitted(lab, 1))
        fitted(lab, 2).rewind(0)
        lab.rewind(4)
    assert_weights(pieces.model, whole.model, 1e-12)


def test_trace_answers_a_question_that_nobody_logged():
    def size(step):
        return step.activations["2"].norm().item(), step.gradients["0.weight"].norm().item()

    stepped = noisy_lab()
    expected = [size(stepped.step()) for _ in range(7)]
    lab = fitted(noisy_lab(), 7)
    assert lab.trace(size) == expected
    assert lab.trace(size, every=3) == expected[::3]
    assert lab.trace(size, at=[2, 5]) == [expected[2], expected[5]]


def tensor_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    storages = [each.untyped_storage() for each in tensors if each.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def wide_lab(**settings):
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 3)))  # 160 kB
    return plain_lab(model, updater=lk.SGD(1e-4), **settings)


def test_snapshots_and_edits_keep_to_the_budget():
    lab = fitted(wide_lab(snapshot_bytes=1_000_000), 1)
    start = tensor_bytes()
    for _ in range(30):
        lab.model[0].weight.data.mul_(0.99)
        lab.advance("backward").gradients["1.weight"].mul_(0.5)
        fitted(lab, 2)
    assert tensor_bytes() - start <= 1_000_000
    end, last = weights_of(lab.model), lab.iteration
    lab.rewind(last - 1)
    lab.rewind(last)
    assert_weights(lab.model, end)


def test_a_model_too_big_for_the_budget_trains_and_says_how_to_rewind():
    lab = fitted(wide_lab(snapshot_bytes=1000, snapshot_dir=False), 5)
    assert "snapshot_bytes" in lab.history.reach
    with refused("snapshot_bytes", kind=(ValueError, lk.ReplayError)):
        lab.rewind(2)
    assert_weights(fitted(lab, 1).model, fitted(wide_lab(), 6).model)


def test_snapshots_hold_only_what_can_change():
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 4), nn.Linear(4, 3)))
    model[:2].requires_grad_(False)
    data = lk.Data(*points(), batch_size=8)
    lab = fitted(plain_lab(model, data, snapshot_bytes=100_000), 5)
    end = weights_of(model)
    lab.rewind(0)
    assert_weights(fitted(lab, 5).model, end)
