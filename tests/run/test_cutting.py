"""A batch that runs in pieces gives the numbers of plain torch, or is refused with the cause."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

import labkit as lk
from tests.helpers import (
    assert_weights,
    fitted,
    noisy_lab,
    points,
    refused,
    seeded,
    weights_of,
)

X = points(8, torch.float64)[0]
Y = X.sum(1, keepdim=True).sin()
SEQUENCES = points(24, torch.float64)[0].view(8, 3, 4)
TEXTS = ["a" * i for i in range(8)]
RAGGED = [X[: i + 1] for i in range(8)]


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.gru, self.out = seeded(lambda: (nn.GRU(4, 4).double(), nn.Linear(4, 1).double()))

    def forward(self, *inputs, **named):
        return self.out(self.function(self, *inputs, **named))


def attend(net, x, memory):
    return x + (x @ memory.T).softmax(-1) @ memory


def by_length(net, x, texts):
    return torch.stack([row * len(text) / 8 for row, text in zip(x, texts)])


def time_first(net, x):
    return net.gru(x)[0]


def by_hand(model, x, y, steps=3):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        functional.mse_loss(model(**x) if isinstance(x, dict) else model(*x), y).backward()
        optimizer.step()
    return model


def lab_of(model, data, micro_batch=3):
    return lk.Lab(model, data, loss="mse", updater=lk.SGD(0.05), micro_batch=micro_batch)


CUT = {
    "rows": (lambda net, x: x, (X,)),
    "texts": (by_length, (X, TEXTS)),
    "texts by name": (by_length, {"x": X, "texts": TEXTS}),
    "lists of words": (by_length, (X, [list(text) for text in TEXTS])),
    "a dict per row": (by_length, (X, [dict.fromkeys(range(i)) for i in range(8)])),
    "a tensor per row": (lambda net, x, rs: x + torch.stack([r.sum(0) for r in rs]), (X, RAGGED)),
    "shared, of another length": (attend, (X, X[:5].cos())),
}


@pytest.mark.parametrize("micro_batch", [1, 2, 3, 7])
@pytest.mark.parametrize("name", CUT)
def test_a_loaders_batch_is_cut_by_rows(name, micro_batch):
    function, x = CUT[name]
    expected = by_hand(model := Net(function), x, Y)
    assert_weights(fitted(lab_of(model, [(x, Y)], micro_batch), 3).model, expected, 1e-12)


def test_collated_texts_are_cut_also_where_each_sample_has_as_many_as_there_are_rows():
    def by_third(net, x, words):
        return by_length(net, x, words[2])

    samples = [((x, [text * k for k in range(8)]), y) for x, text, y in zip(X, TEXTS, Y)]
    expected = by_hand(Net(by_length), (X, [2 * text for text in TEXTS]), Y)
    assert_weights(fitted(lab_of(Net(by_third), DataLoader(samples, 8)), 3).model, expected, 1e-12)


REFUSED = {
    "time first": (time_first, (SEQUENCES,), SEQUENCES[..., :1]),
    "time first, as long as wide": (
        lambda net, x: net.gru(x)[0][-1],
        (X * X[:, None],),
        Y,
    ),
    "time first, one target a row": (lambda net, x: net.gru(x)[0][-1], (X * X[:5, None],), Y),
    "time first, with noise": (
        lambda net, x: net.gru(x + torch.randn_like(x))[0],
        (SEQUENCES,),
        SEQUENCES[..., :1],
    ),
    "shared": (attend, (X, X.cos()), Y),
    "a shared list": (lambda net, x, names: x * len(names), (X, TEXTS), Y),
    "a matrix of pairs": (lambda net, x, pairs: pairs @ x, (X, X @ X.T), Y),
    "packed": (lambda net, x: net.gru(x)[1][0], pack_sequence(RAGGED[::-1]), Y),
}


@pytest.mark.parametrize("micro_batch", [1, 2, 5])
@pytest.mark.parametrize("name", REFUSED)
def test_a_cut_across_anything_else_is_refused_and_the_fix_works(name, micro_batch):
    function, x, y = REFUSED[name]
    lab = lab_of(Net(function), [{"x": x, "y": y}], micro_batch)
    before = weights_of(lab.model)
    with refused("time first", "shared", "micro_batch=None", kind=ValueError):
        lab.step()
    assert_weights(lab.model, before)
    lab.set(micro_batch=None)
    assert fitted(lab, 1).iteration == 1


def test_a_shared_input_is_noticed_when_the_last_batch_happens_to_match_it():
    memory = X[:5].cos()
    lab = lab_of(Net(attend), [((X, memory), Y), ((X[:5], memory), Y[:5])])
    with refused("step.inputs[1]", kind=ValueError):
        fitted(lab, 2)
    assert lab.iteration == 1


def test_a_last_layer_of_zeros_hides_nothing_for_long():
    model = Net(time_first)
    nn.init.zeros_(model.out.weight)
    with refused("time first", kind=ValueError):
        fitted(lab_of(model, [(SEQUENCES, SEQUENCES[..., :1])]), 2)


def test_a_stage_that_puts_time_first_is_noticed():
    def transpose(step):
        step.inputs = step.inputs.transpose(0, 1)
        step.targets = step.targets["output"].transpose(0, 1)

    lab = lab_of(Net(time_first), lk.Data(SEQUENCES, SEQUENCES[..., :1]), 2)
    lab.stages.insert_after("feed", transpose)
    with refused("time first", kind=ValueError):
        lab.step()


def test_evaluation_is_refused_too():
    batches = [(SEQUENCES, SEQUENCES[..., :1])]
    with refused("time first", kind=ValueError):
        lab_of(Net(time_first), batches).evaluate(batches)


def test_a_model_that_draws_noise_in_eval_mode_is_cut():
    lab = lab_of(Net(lambda net, x: x + torch.randn_like(x)), [(X, Y)])
    assert fitted(lab, 2).iteration == 2


def test_the_experiment_leaves_no_trace_and_keeps_to_the_micro_batch():
    x, y = points(8)
    sources, sizes = ([(x, y)], lk.Data(x, y, shuffle=False)), []
    tried, known = (noisy_lab(data=data, micro_batch=4) for data in sources)
    tried.model.register_forward_pre_hook(lambda model, inputs: sizes.append(len(inputs[0])))
    for lab in (tried, known):
        with pytest.warns(UserWarning, match="BatchNorm"):
            fitted(lab, 3)
    assert max(sizes) == 4
    assert_weights(tried.model, known.model)


def test_collated_samples_need_no_experiment():
    sizes = []
    lab = lab_of(Net(lambda net, x: sizes.append(len(x)) or x), DataLoader(TensorDataset(X, Y), 8))
    lab.step()
    assert sizes == [3, 3, 2]


def test_workers_cut_texts_and_refuse_time_first():
    expected = by_hand(model := Net(by_length), (X, TEXTS), Y, steps=1)
    batches = [((X, TEXTS), Y), ((X, TEXTS), Y)]
    lab_of(model, batches, None).fit(steps=1, workers=2, progress=False)
    assert_weights(model, expected, 1e-12)
    lab = lab_of(Net(time_first), [(SEQUENCES, SEQUENCES[..., :1])], None)
    with refused("time first", "one worker", kind=ValueError):
        lab.fit(steps=1, workers=2, progress=False)
    assert lab.iteration == 0
