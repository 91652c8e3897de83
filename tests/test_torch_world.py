"""Datasets, loaders, bare tensors and Hugging Face models, against plain torch."""

import copy
import itertools
import os

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import labkit as lk

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
Y = (X.sum(dim=1) > 0).long()
BATCHES = list(zip(X.split(8), Y.split(8)))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y)


class Records(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return {"pixels": X[row], "label": int(Y[row]), "file": f"{row}.png"}


class Noisy(Records):
    def __getitem__(self, row):
        return X[row] + torch.randn(3), Y[row]


def endless():
    yield from itertools.cycle(BATCHES)


def pick(item):
    return {"x": item["pixels"], "y": item["label"]}


def pad(samples):
    tokens = pad_sequence(samples, batch_first=True)
    return {"x": tokens, "y": tokens % 2, "mask": tokens != 0}


def linear():
    torch.manual_seed(0)
    return nn.Linear(3, 2)


def build(model, data, **settings):
    return lk.Lab(model, data, loss="crossentropy", updater=lk.SGD(0.1), **settings)


def by_hand(model, batches, loss=lambda model, x, y: F.cross_entropy(model(x), y)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        optimizer.zero_grad()
        loss(model, x, y).backward()
        optimizer.step()
    return model


def assert_close(model, other, **tolerances):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), **tolerances)


SOURCES = {
    "list": lambda: BATCHES,
    "map Dataset": lambda: lk.Data(TensorDataset(X, Y), batch_size=8, shuffle=False),
    "iterable Dataset": lambda: lk.Data(Stream(), batch_size=8),
    "DataLoader": lambda: DataLoader(TensorDataset(X, Y), batch_size=8),
    "DataLoader without a length": lambda: DataLoader(Stream(), batch_size=8),
    "workers": lambda: DataLoader(TensorDataset(X, Y), batch_size=8, num_workers=1),
    "dict batches": lambda: lk.Data.from_loader(DataLoader(Records(), batch_size=8), batch=pick),
    "numpy batches": lambda: [(x.double().numpy(), y.numpy()) for x, y in BATCHES],
    "endless generator": lambda: lk.Data.from_loader(endless(), steps_per_epoch=3),
    "generator function": lambda: lk.Data.from_loader(endless, steps_per_epoch=3),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_trains_as_a_hand_written_loop(source):
    lab = build(linear(), SOURCES[source]())
    lab.fit(epochs=2, progress=False)
    assert (lab.iteration, lab.epoch) == (6, 2)
    assert_close(lab.model, by_hand(linear(), BATCHES * 2))


@pytest.mark.parametrize("source", [name for name in SOURCES if name != "endless generator"])
def test_every_repeatable_source_rewinds(source):
    lab = build(linear(), SOURCES[source]())
    lab.fit(epochs=2, progress=False)
    lab.rewind(4)
    assert_close(lab.model, by_hand(linear(), (BATCHES * 2)[:4]))
    lab.fit(steps=3, progress=False)
    assert_close(lab.model, by_hand(linear(), (BATCHES * 3)[:7]))


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_a_shuffled_noisy_loader_resumes_bit_for_bit(tmp_path, options):
    def fresh():
        return build(linear(), DataLoader(Noisy(), batch_size=8, shuffle=True, **options))

    straight, first, resumed = fresh(), fresh(), fresh()
    straight.fit(steps=7, progress=False)
    first.fit(steps=4, progress=False)
    first.save(tmp_path / "lab")
    torch.rand(5)
    resumed.load(tmp_path / "lab")
    resumed.fit(steps=3, progress=False)
    assert_close(resumed.model, straight.model, rtol=0, atol=0)


def test_a_collate_function_pads_and_masks():
    sentences = [torch.arange(1, length + 1) for length in (2, 5, 3, 1, 4, 4)]
    loader = DataLoader(sentences, batch_size=2, collate_fn=pad, num_workers=1)
    model = nn.Embedding(6, 2)
    expected = by_hand(
        copy.deepcopy(model),
        [(tokens, tokens % 2) for tokens in map(torch.cat, zip(sentences[::2], sentences[1::2]))],
    )
    build(model, loader).fit(epochs=1, progress=False)
    assert_close(model, expected)


def test_a_validation_loader_is_read_with_the_same_batch_function():
    loader = DataLoader(Records(), batch_size=5)
    lab = build(linear(), lk.Data.from_loader(loader, validation=loader, batch=pick))
    lab.fit(epochs=1, progress=False)
    expected = pytest.approx(F.cross_entropy(lab.model(X), Y).item())
    assert lab.history.epochs["val_loss"].iloc[-1] == expected
    assert lab.evaluate(loader)["loss"] == expected


def test_an_unknown_dict_batch_shows_its_keys_and_the_mend():
    with pytest.raises(ValueError, match="'pixels', 'label', 'file'.*batch="):
        build(linear(), DataLoader(Records(), batch_size=8)).step()


def test_a_running_generator_loses_no_batch_to_looking_and_says_that_it_cannot_rewind():
    lab = build(linear(), endless())
    lab.fit(steps=2, progress=False)
    lab.peek()
    lab.advance("backward")
    lab.fit(steps=3, progress=False)
    with pytest.raises((lk.ReplayError, ValueError), match="generator|iterator"):
        lab.rewind(1)
    assert_close(lab.model, by_hand(linear(), itertools.islice(endless(), lab.iteration)))


def test_bare_tensors_train_in_place_and_kept_values_are_shown():
    def network(x, W1, W2):
        return lk.keep("hidden", torch.tanh(x @ W1)) @ W2

    torch.manual_seed(0)
    W1, W2 = torch.randn(3, 4), torch.randn(4, 2, requires_grad=True)
    plain = nn.ParameterDict({"W1": W1.clone(), "W2": W2.detach().clone()})
    hidden = torch.tanh(X[:8] @ W1).requires_grad_()
    [gradient] = torch.autograd.grad(F.cross_entropy(hidden @ W2, Y[:8]), hidden)

    lab = build(lk.Model(network, W1=W1, W2=W2), BATCHES)
    step = lab.step()
    torch.testing.assert_close(step.activations["hidden"], hidden)
    torch.testing.assert_close(step.activation_gradients["hidden"], gradient)
    lab.fit(steps=2, progress=False)
    by_hand(plain, BATCHES, lambda weights, x, y: F.cross_entropy(network(x, **weights), y))
    torch.testing.assert_close([W1, W2], [plain["W1"], plain["W2"]])
    assert "hidden" in plotted_text(lab, "activations")


def plotted_text(lab, panel):
    from matplotlib.text import Text

    return " ".join(text.get_text() for text in lab.plot(panel).findobj(Text))


@pytest.mark.skipif(
    not os.environ.get("LABKIT_TEST_HUGGING_FACE"),
    reason="set LABKIT_TEST_HUGGING_FACE=1, and install transformers: it downloads 270 MB",
)
def test_a_hugging_face_model_fine_tunes_without_a_wrapper():
    import transformers

    name = "distilbert/distilbert-base-uncased"
    texts = ["a wonderful film", "a dull film", "I loved it", "I hated every minute of it"]
    labels = torch.tensor([1, 0, 1, 0])
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    before = copy.deepcopy(model.state_dict())
    lab = lk.Lab(
        model,
        lk.Data(tokens, labels, batch_size=4, validation=lk.Data(tokens, labels)),
        loss="crossentropy",
        metrics=["accuracy"],
        updater=lk.Adam(1e-3),
        train_only=["*classifier.*", "*.layer.5.*"],
    )
    step = lab.advance("backward")
    assert step.gradients["classifier.weight"].abs().sum() > 0
    assert "distilbert.transformer.layer.5.ffn.lin1" in step.activations
    lab.step()
    after_one = model.classifier.weight.detach().clone()
    lab.fit(steps=9, progress=False)
    assert lab.evaluate()["accuracy"] == 1
    assert torch.equal(lab.predict(tokens)["logits"].argmax(dim=1), labels)
    moved = {key for key, value in model.state_dict().items() if not value.equal(before[key])}
    assert moved and all("classifier." in key or ".layer.5." in key for key in moved)
    assert "classifier" in plotted_text(lab, "gradients")
    lab.rewind(1)
    assert torch.equal(model.classifier.weight, after_one)
