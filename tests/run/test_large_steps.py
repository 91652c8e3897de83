"""A large model's steps are shown lazily, and give what those of a small one do."""

import gc

import pytest
import torch
from torch import nn

import labkit as lk
from labkit.data.trees import leaves
from tests.helpers import (
    STAGES,
    assert_same_run,
    assert_weights,
    fitted,
    network,
    plain_lab,
    points,
    seeded,
    train_by_hand,
)

EVERYTHING = {
    "updater": lk.Adam(0.05),
    "clip": lk.Clip(norm=0.1),
    "regularization": [lk.L2(0.01), lk.WeightDecay(0.1)],
    "average": lk.Average(0.5),
}


class Renormed(nn.Module):
    """Its forward pass writes to a parameter."""

    def __init__(self):
        super().__init__()
        self.table = seeded(lambda: nn.Embedding(8, 3, max_norm=0.2, dtype=torch.float64))

    def forward(self, x):
        return self.table((4 * x.abs()).long().clamp(max=7)).sum(1)


LABS = {
    "plain": lambda: plain_lab(updater=lk.Adam(0.05)),
    "everything": lambda: plain_lab(**EVERYTHING),
    "partly frozen": lambda: plain_lab(train_only="2.*", **EVERYTHING),
    "in phases": lambda: plain_lab(train_only=lambda i, _: f"{i % 2 * 2}.*", **EVERYTHING),
    "micro-batches": lambda: plain_lab(micro_batch=3, **EVERYTHING),
    "torch's optimizer": lambda: plain_lab(updater=lk.TorchOptimizer(torch.optim.NAdam)),
    "forward writes": lambda: plain_lab(Renormed(), **EVERYTHING),
}


@pytest.fixture(params=LABS)
def both(request, monkeypatch):
    """A function that does something to a small lab, and to its twin that counts as large."""

    def do(action):
        results = []
        for limit in (2**24, 0):
            monkeypatch.setattr("labkit.runtime.parts.LARGE_BYTES", limit)
            lab = fitted(LABS[request.param](), 2)
            results.append((lab, action(lab)))
        (small, expected), (large, actual) = results
        assert_same_run(fitted(large, 2), fitted(small, 2))
        return actual, expected

    return do


def assert_same_step(actual, expected):
    assert actual.filled == expected.filled
    assert repr(actual) == repr(expected)
    for field in (*expected.filled, "parameters"):
        pair = getattr(actual, field), getattr(expected, field)
        torch.testing.assert_close(*pair, rtol=0, atol=0, msg=field)


@pytest.mark.parametrize("look", ["step", "peek"])
def test_a_step_that_is_read_much_later_is_as_it_was(both, look):
    def action(lab):
        step = getattr(lab, look)()
        fitted(lab, 3).rewind(1)
        lab.set(lr=0.3)
        fitted(lab, 1).model.requires_grad_(True)
        return step

    assert_same_step(*both(action))


@pytest.mark.parametrize("stage", STAGES[5:-1])
def test_a_paused_step_is_undone_and_run_again(both, stage):
    def action(lab):
        lab.advance(stage)
        lab.set(lr=0.2)
        lab.peek()
        return lab.step()

    assert_same_step(*both(action))


@pytest.mark.parametrize(
    "stage, field",
    [("backward", "gradients"), ("clip", "clipped"), ("update", "updates"), ("apply", "changes")],
)
def test_an_edit_is_followed_and_replayed(both, stage, field):
    def action(lab):
        for tensor in getattr(lab.advance(stage), field).values():
            tensor.mul_(-2)
        step = lab.step()
        fitted(lab, 1).rewind(1)
        lab.rewind(4)
        return step

    assert_same_step(*both(action))


def test_what_a_watcher_does_to_a_field_changes_nothing(both):
    def spoil(lab):
        handle = lab.watch("backward", lambda step: [g.zero_() for g in step.gradients.values()])
        with pytest.warns(UserWarning, match="watcher changed"):
            fitted(lab, 2)
        handle.remove()

    both(spoil)


def held_bytes():
    gc.collect()
    tensors = (value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter))
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_only_a_step_that_is_held_takes_memory_and_only_for_what_it_cannot_make(monkeypatch):
    monkeypatch.setattr("labkit.runtime.parts.LARGE_BYTES", 0)
    model = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500), nn.Linear(500, 3))
    size, start = sum(weight.nbytes for weight in model.parameters()), held_bytes()
    lab = lk.Lab(model, lk.Data(*points()), loss="crossentropy", snapshot_bytes=0)
    fitted(lab, 2)
    assert (held_bytes() - start) / size < 2.1  # Adam's two means
    step = lab.step()
    repr(step), step.explain("update"), step.follow_weight("1.weight", 3)
    assert (held_bytes() - start) / size < 5.4  # and the old weights, gradients and updates
    del step
    assert (held_bytes() - start) / size < 2.1


def test_a_frozen_backbone_is_never_copied(monkeypatch):
    monkeypatch.setattr("labkit.runtime.parts.LARGE_BYTES", 10_000)
    body = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500), nn.Linear(500, 4))
    model = nn.Sequential(body.requires_grad_(False), network())
    size, start = sum(weight.nbytes for weight in model.parameters()), held_bytes()
    lab = lk.Lab(model, lk.Data(*points()), loss="crossentropy", snapshot_bytes=size)
    steps = [fitted(lab, 30).step(), lab.peek()]
    lab.rewind(27)
    assert sum(tensor.nbytes for tensor in leaves(steps[0].parameters)) == size
    assert (held_bytes() - start) / size < 0.5


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", ["SGD", "Adam", "Adagrad", "Adadelta", "RMSprop"])
def test_an_update_in_pieces_is_that_of_torch_whether_watched_or_not(name, threads, monkeypatch):
    monkeypatch.setattr("labkit.runtime.parts.LARGE_BYTES", 0)
    monkeypatch.setattr("labkit.runtime.blocks.PIECE", 40_001)

    def wide():
        return seeded(lambda: nn.Sequential(nn.Linear(4, 12_000), nn.Linear(12_000, 3)).double())

    (x, y), model, before = points(), wide(), torch.get_num_threads()
    data = lk.Data(x.double(), y, batch_size=len(x), shuffle=False)
    updater, optimizer = getattr(lk, name)(1e-4), getattr(torch.optim, name)
    labs = [lk.Lab(wide(), data, loss="crossentropy", updater=updater) for _ in range(2)]
    torch.set_num_threads(threads)
    try:
        train_by_hand(model, optimizer(model.parameters(), 1e-4), [(x.double(), y)] * 3)
        fitted(labs[0], 3)
        for _ in range(3):
            labs[1].step()
    finally:
        torch.set_num_threads(before)
    assert_weights(labs[0].model, model, 1e-9)
    assert_same_run(*labs)


def test_a_bad_update_is_not_blamed_on_the_gradient_that_it_replaced(monkeypatch):
    monkeypatch.setattr("labkit.runtime.parts.LARGE_BYTES", 0)
    x = torch.tensor([[0.0, 1.0]])  # with no eps, a gradient of 0 gives 0 / 0
    settings = {"loss": "mse", "updater": lk.RMSprop(eps=0), "snapshot_bytes": 0}
    with pytest.raises(lk.NonFiniteError) as caught:
        fitted(lk.Lab(nn.Linear(2, 1), lk.Data(x, torch.ones(1)), **settings), 1)
    assert caught.value.stage == "update"


def test_a_large_model_has_close_snapshots_from_the_start(monkeypatch):
    monkeypatch.setattr("labkit.runtime.parts.LARGE_BYTES", 0)
    assert fitted(plain_lab(), 60).history.landmarks == [0, 24, 48]
