"""Runs that train together equal their separate labs, and open as ordinary ones."""

import copy
import signal

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import labkit as lk

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(45, 3, generator=GENERATOR, dtype=torch.float64)
Y = (X[:, 0] > 0).long() + (X[:, 1] > 0.5)
WEIGHTS = torch.rand(45, generator=GENERATOR, dtype=torch.float64)


def network(*middle):
    return nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 3))


def build(seed=0, model=network, data=None, **given):
    data = data(seed) if data else lk.Data(X, Y, batch_size=8, validation=0.2)
    given = {"loss": "crossentropy", "metrics": ["accuracy"], "updater": lk.Adam(0.05), **given}
    return lk.Lab(model().double(), data, seed=seed, **given)


def separate(settings, epochs, build=build):
    torch.manual_seed(settings["seed"])
    lab = build(**settings)
    lab.fit(epochs, progress=False)
    return lab


def assert_equal(lab, alone):
    close = {"rtol": 1e-8, "atol": 1e-10}
    assert (lab.iteration, lab.epoch) == (alone.iteration, alone.epoch)
    torch.testing.assert_close(lab.model.state_dict(), alone.model.state_dict(), **close)
    assert [m.training for m in lab.model.modules()] == [m.training for m in alone.model.modules()]
    pd.testing.assert_frame_equal(lab.history.steps, alone.history.steps, **close)
    pd.testing.assert_frame_equal(lab.history.epochs, alone.history.epochs, **close)


def check_together(runs, epochs=2):
    runs = [{"seed": number % 2, **run} for number, run in enumerate(runs)]
    result = lk.sweep(build, runs, epochs=epochs, progress=False)
    assert set(result.table["way"]) == {"vmap"}, result
    assert set(result.table["status"]) == {"done"}
    for lab, run in zip(result, runs):
        lab.fit(1, progress=False)  # this needs the updater's state, the averages and the cursor
        assert_equal(lab, separate(run, epochs + 1))
    return result


def sign_momentum(gradient, state, lr):
    state.velocity = 0.5 * state.velocity + gradient / gradient.norm()
    return lr**2 * state.velocity


VARIED = {
    "updater": [
        lk.SGD(0.1),
        lk.Adam(0.01),
        lk.SGD(0.2, momentum=0.9, nesterov=True),
        lk.SGD(0),
        lk.Adam(0.1),
        lk.SGD(0.1, momentum=lambda iteration, epoch: 0.1 * (iteration % 3), dampening=0.1),
        lk.Adam(lk.schedules.Cosine(0.1, 12), betas=(0.5, 0.9), amsgrad=True),
        lk.Adam(0.01, maximize=True),
        lk.Adagrad(0.1, lr_decay=0.1, initial_accumulator_value=0.2),
        lk.Adadelta(0.5),
        lk.RMSprop(0.01, momentum=0.5, centered=True),
        lk.Updater(sign_momentum, state=["velocity"], lr=0.3),
    ],
    "regularization": [
        (),
        lk.L2(0.1),
        lk.L2(0),
        lk.L1(0.01, on="*"),
        lk.WeightDecay(0.3),
        lk.WeightDecay(0.01, on="0.*", apply_lr=False),
        [lk.L1(0.02), lk.L2(lambda iteration, epoch: 0.1 / (1 + epoch)), lk.WeightDecay(0.1)],
    ],
    "clip": [
        None,
        lk.Clip(norm=0.1),
        lk.Clip(norm=100),
        lk.Clip(value=0.05),
        lk.Clip(norm=0.1, per="layer"),
        lk.Clip(norm=0.05, per="parameter"),
        lk.Normalize(),
        lk.Normalize(per="layer"),
    ],
    "average": [None, lk.Average(0.5), lk.Average(1)],
    "loss_weights": [1, 0.3, lambda iteration, epoch: 1 + epoch],
}


@pytest.mark.parametrize("name", VARIED)
def test_runs_may_differ_in(name):
    check_together([{"updater": lk.SGD(0.3), name: value} for value in VARIED[name]])


ANY_RUN = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in VARIED.items()})


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.lists(ANY_RUN, min_size=2, max_size=3))
def test_runs_may_differ_in_all_at_once(runs):
    check_together(runs, epochs=1)


def test_penalties_shrink_the_weights_of_runs_that_maximize_too():
    updaters = [lk.SGD(0.1), lk.SGD(0.1, maximize=True), lk.Adam(0.01, maximize=True)]
    penalties = [lk.L1(0.1), lk.L2(0.3)]
    check_together([{"updater": updater, "regularization": penalties} for updater in updaters])


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kind, self.size = nn.Linear(3, 4), nn.Linear(4, 3), nn.Linear(4, 1)

    def forward(self, points):
        hidden = lk.keep("hidden", self.body(points).tanh())
        return {"kind": self.kind(hidden), "size": self.size(hidden)}


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


def with_buffer():
    model = lk.Model(
        lambda x, W, order: (x @ W)[:, order], W=torch.randn(3, 3), order=torch.randperm(3)
    )
    return model


def changed_after(seed, **given):
    lab = build(seed, **given)
    nn.init.orthogonal_(lab.model[0].weight)
    return lab


SHARED = {
    "batch norm": {
        "model": lambda: nn.Sequential(nn.BatchNorm1d(3), network()),
        "data": lambda seed: lk.Data(X, Y, batch_size=7, validation=0.2),  # a lone last row
        "average": lk.Average(0.5),
    },
    "a model in eval mode": {"model": lambda: network(nn.LayerNorm(5), nn.Dropout(0)).eval()},
    "a layer in eval mode": {
        "model": lambda: network(nn.Dropout().eval(), nn.BatchNorm1d(5).eval())
    },
    "a convolution": {
        "model": lambda: network(
            nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 1, 3, padding=1), nn.Flatten()
        )
    },
    "attention": {
        "model": lambda: nn.Sequential(
            nn.Embedding(3, 4),
            nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True),
            nn.Linear(4, 3),
        ),
        "data": lambda seed: lk.Data(Y.view(15, 3), Y.view(15, 3).flip(1), validation=0.2),
    },
    "tied weights": {"model": tied},
    "buffers that differ": {"model": with_buffer},
    "frozen layers": {"train_only": "2.*", "regularization": lk.L2(0.1, on="*")},
    "two blocks": {
        "updater": {"*.bias": lk.SGD(0.1), "*": lk.Adam(0.02)},
        "regularization": lk.WeightDecay(0.2, on="*"),
        "clip": lk.Clip(norm=0.1, per="layer"),
    },
    "a split for each seed": {
        "data": lambda seed: lk.Data(X, Y, batch_size=8, validation=0.3, split_seed=seed),
        "class_weight": {0: 2.0},
    },
    "no shuffling or validation": {"data": lambda seed: lk.Data(X, Y, shuffle=False)},
    "weights and masks": {
        "data": lambda seed: lk.Data(
            X, Y, sample_weight=WEIGHTS, mask=WEIGHTS > 0.7, batch_size=4, validation=0.2
        ),
        "class_weight": "balanced",
        "weighted_metrics": ["accuracy"],
        "metrics": ["perplexity", "top_2_accuracy"],
    },
    "ignored labels": {
        "data": lambda seed: lk.Data(X, Y.where(WEIGHTS > 0.4, -100), batch_size=4, validation=0.2),
        "metrics": ["accuracy", "perplexity"],
    },
    "a torch loss that sums": {"loss": nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1)},
    "two outputs and a term": {
        "model": TwoHeads,
        "data": lambda seed: lk.Data({"points": X}, {"kind": Y, "size": X[:, 2]}, validation=0.2),
        "loss": {
            "kind": "crossentropy",
            "size": lambda output, target: (output - target).abs(),
            "quiet": lk.Term(lambda step: step.activations["hidden"].square().sum(1)),
        },
        "loss_weights": {"size": 0.5, "quiet": 0.1},
        "metrics": {"kind": ["accuracy"], "size": ["rmse"]},
    },
}


@pytest.mark.parametrize("name", SHARED)
def test_a_group_may_have(name):
    check_together([{"updater": lk.SGD(rate), **SHARED[name]} for rate in (0.01, 0.1, 0.05)])


def test_one_seed_and_so_one_batch_for_all():
    check_together([{"seed": 3, "updater": lk.Adam(rate)} for rate in (0.01, 0.1)])


def test_what_build_does_to_the_model_afterwards_counts():
    result = lk.sweep(changed_after, {"seed": [0, 1]}, epochs=1, progress=False)
    assert set(result.table["way"]) == {"vmap"}
    assert_equal(result[1], separate({"seed": 1}, 1, changed_after))


def test_a_run_equals_a_plain_torch_loop():
    start = network().double()

    def make(lr):
        data = lk.Data(X, Y, batch_size=len(X), shuffle=False)
        decay = lk.WeightDecay(0.1, on="*")
        model = copy.deepcopy(start)
        return lk.Lab(model, data, loss="crossentropy", updater=lk.Adam(lr), regularization=decay)

    result = lk.sweep(make, {"lr": [0.01, 0.1]}, epochs=5, progress=False)
    optimizer = torch.optim.AdamW(start.parameters(), 0.1, weight_decay=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(start(X), Y).backward()
        optimizer.step()
    assert set(result.table["way"]) == {"vmap"}
    torch.testing.assert_close(result[1].model.state_dict(), start.state_dict())


def test_several_architectures_form_several_groups():
    def make(width, seed):
        return build(seed, lambda: nn.Sequential(nn.Linear(3, width), nn.Linear(width, 3)))

    runs = [{"width": width, "seed": seed} for seed, width in enumerate([2, 4, 2, 6, 4])]
    result = lk.sweep(make, runs, epochs=1, progress=False)
    assert result.table["way"].tolist() == ["vmap", "vmap", "vmap", "in turn", "vmap"]
    assert "architecture" in result.table["why"][3]
    for lab, run in zip(result, runs):
        assert_equal(lab, separate(run, 1, make))


def test_a_run_can_be_rewound_traced_forked_and_saved(tmp_path):
    run = {
        "data": lambda seed: lk.Data(X, Y, batch_size=5, validation=0.2),
        "average": lk.Average(0.9),
        "regularization": lk.L2(0.01),
    }
    result = lk.sweep(build, [run | {"seed": 0}, run | {"seed": 1}], epochs=8, progress=False)
    lab, alone = result[1], separate(run | {"seed": 1}, 8)
    assert (result.table["way"][1], lab.history.landmarks) == ("vmap", [0, 50, 64])
    exact = lab.trace(lambda step: step.parameters["0.bias"], at=[50])
    assert torch.equal(lab.trace(lambda step: step.parameters["0.bias"])[50], exact[0])
    losses = lab.trace(lambda step: step.loss.item(), every=9)
    assert losses == pytest.approx(alone.history.values("loss")[::9])

    lab.save(tmp_path / "run.safetensors")
    loaded = build(seed=1, **run)
    loaded.load(tmp_path / "run.safetensors")
    assert_equal(loaded, alone)
    assert_equal(lab.fork(), alone)

    for each in (lab, alone):
        each.rewind(53)  # from a snapshot in the middle of an epoch
        each.fit(2, progress=False)
    assert_equal(lab, alone)
    lab.rewind(0)
    torch.manual_seed(1)
    torch.testing.assert_close(lab.model.state_dict(), build(seed=1, **run).model.state_dict())
    assert result.table["epochs"].tolist() == [8, 8]


@pytest.mark.parametrize("rate", [1e100, 1e308])
def test_a_diverging_run_is_marked_and_harms_no_other(rate):
    def make(seed, lr):
        return lk.Lab(network().double(), lk.Data(X, 9 * X), loss="mse", updater=lk.SGD(lr))

    result = lk.sweep(make, {"seed": 0, "lr": [0.01, rate, 0.1]}, epochs=3, progress=False)
    assert result.table["status"].tolist() == ["done", "diverged", "done"]
    assert result.table["way"].tolist() == ["vmap", "in turn", "vmap"]
    assert_equal(result[2], separate({"seed": 0, "lr": 0.1}, 3, make))
    assert result[1].iteration == result.errors[1].iteration
    assert all(parameter.isfinite().all() for parameter in result[1].model.parameters())


def press_stop_at(step):
    pressed = []

    def rate(iteration, epoch):
        if iteration == step and not pressed:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)
        return 0.05

    return rate


@pytest.mark.parametrize("step", [4, 7])
def test_an_interrupt_leaves_a_group_at_a_whole_step(step):
    runs = [{"seed": 0, "updater": lk.Adam(press_stop_at(step))}, {"seed": 1}]
    runs.append({"seed": 0, "model": tied})
    result = lk.sweep(build, runs, epochs=3, progress=False)
    assert result.table["status"].tolist() == ["interrupted", "interrupted", "not started"]
    assert [lab.iteration for lab in result] == [step + 1, step + 1, 0]
    assert result.table["epochs"].tolist() == [1, 1, 0]
    for lab, run in zip(result, runs):
        lab.fit(3 - lab.epoch, progress=False)
        assert_equal(lab, separate(run, 3))


def test_a_run_that_diverged_before_an_interrupt_is_still_marked():
    runs = [{"updater": lk.SGD(press_stop_at(3))}, {"updater": lk.SGD(1e308), "loss_weights": 1e9}]
    result = lk.sweep(build, runs, epochs=3, progress=False)
    assert result.table["status"].tolist() == ["interrupted", "diverged"]


@pytest.mark.parametrize(("runs", "rows", "ways"), [(9, 8, "one of 3 runs"), (2, 45, "too large")])
def test_groups_keep_to_their_memory(runs, rows, ways, monkeypatch):
    monkeypatch.setattr("labkit.analysis.sweeps.grouping.MAX_BYTES", 9500)

    def make(seed):
        return build(seed, data=lambda seed: lk.Data(X, Y, batch_size=rows))

    result = lk.sweep(make, {"seed": range(runs)}, epochs=1, progress=False)
    assert all(ways in why for why in result.table["why"])
