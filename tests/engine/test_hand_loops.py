"""Whole trainings against loops written by hand in plain torch."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import labkit as lk
from tests.helpers import assert_values, assert_weights, batches, fitted, seeded, train_by_hand

STEPS = 12


@pytest.fixture(scope="module")
def digits():
    data = lk.datasets.digits()
    return data.x[:30].flatten(1).double(), data.y[:30]


def twins(build):
    model = seeded(build).double()
    return model, copy.deepcopy(model)


def in_order(x, y=None, **options):
    return lk.Data(x, y, batch_size=8, shuffle=False, **options)


def assert_same_training(lab, model, losses):
    fitted(lab, len(losses))
    assert_values(lab.history.steps["loss"].tolist(), losses, 1e-9)
    assert_weights(lab.model, model, 1e-9)


def test_the_first_example_reaches_96_percent_on_digits():
    model = seeded(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    )
    lab = lk.Lab(
        model,
        lk.datasets.digits(),
        loss="crossentropy",
        metrics=["accuracy"],
        updater=lk.Adam(1e-3),
        regularization=lk.WeightDecay(1e-2),
    )
    lab.fit(epochs=30, progress=False)
    assert lab.history.epochs["val_accuracy"].iloc[-1] >= 0.96


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.digit, self.ink = nn.Linear(64, 8), nn.Linear(8, 10), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.trunk(x).relu()
        return {"digit": self.digit(hidden), "ink": self.ink(hidden)}


@pytest.mark.parametrize("micro_batch", [None, 3])
def test_two_heads(digits, micro_batch):
    x, labels = digits
    ours, theirs = twins(TwoHeads)
    class_weights = torch.ones(10).double().index_fill(0, labels[:1], 4.0)

    def loss(model, x, labels):
        outputs = model(x)
        digit = F.cross_entropy(outputs["digit"], labels, weight=class_weights)
        return digit + 0.3 * F.mse_loss(outputs["ink"][:, 0], x.mean(1))

    optimizer = optim.Adam(theirs.parameters(), 0.01)
    losses = train_by_hand(theirs, optimizer, batches(x, labels, steps=STEPS), loss)
    lab = lk.Lab(
        ours,
        in_order(x, {"ink": x.mean(1), "digit": labels}),
        loss={"digit": "crossentropy", "ink": "mse"},
        loss_weights={"ink": 0.3},
        class_weight={"digit": {labels[0].item(): 4.0}},
        updater=lk.Adam(0.01),
        micro_batch=micro_batch,
    )
    assert_same_training(lab, theirs, losses)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(64, 6), nn.Linear(3, 64)

    def forward(self, x, noise):
        mean, log_variance = lk.keep("code", self.encode(x)).chunk(2, dim=1)
        return {"image": self.decode(mean + noise * (log_variance / 2).exp())}


def divergence(code):
    mean, log_variance = code.chunk(2, dim=1)
    return (mean**2 + log_variance.exp() - 1 - log_variance).sum(1) / 2


def test_a_variational_autoencoder(digits):
    x, noise = digits[0], seeded(lambda: torch.randn(30, 3, dtype=torch.float64))
    ours, theirs = twins(VAE)

    def loss(model, x, noise):
        pixels = F.mse_loss(model(x, noise)["image"], x, reduction="sum") / len(x)
        return pixels + 0.5 * divergence(model.encode(x)).mean()

    optimizer = optim.Adam(theirs.parameters(), 0.01)
    losses = train_by_hand(theirs, optimizer, batches(x, noise, steps=STEPS), loss)
    lab = lk.Lab(
        ours,
        in_order((x, noise), {"image": x}),
        loss={
            "image": lambda output, target: (output - target).square().sum(1),
            "kl": lk.Term(lambda step: divergence(step.activations["code"])),
        },
        loss_weights={"kl": 0.5},
        updater=lk.Adam(0.01),
    )
    assert_same_training(lab, theirs, losses)


class Characters(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(27, 4, padding_idx=0)
        self.lstm, self.head = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 27)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])  # [B, T, 27]


@pytest.mark.parametrize("padding", ["mask", "ignored label", "sequence loss"])
def test_a_padded_character_model(padding):
    words = "gradient loss up epoch momentum bias weight decay net batch".split()
    rows = [torch.tensor([ord(letter) - ord("a") + 1 for letter in word]) for word in words]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    x, y = ids[:, :-1], ids[:, 1:]
    ours, theirs = twins(Characters)

    def loss(model, x, y):
        return F.cross_entropy(model(x).transpose(1, 2), y, ignore_index=0)

    optimizer = optim.RMSprop(theirs.parameters())
    losses = train_by_hand(theirs, optimizer, batches(x, y, steps=STEPS), loss)
    data, lab_loss = {
        "mask": (in_order(x, y, mask=y != 0), "crossentropy"),
        "ignored label": (in_order(x, y.masked_fill(y == 0, -100)), "crossentropy"),
        "sequence loss": (in_order(x, y, sample_weight=(y != 0).double()), lk.SequenceLoss()),
    }[padding]
    assert_same_training(lk.Lab(ours, data, loss=lab_loss, updater=lk.RMSprop()), theirs, losses)


class GAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.G = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
        self.D = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, real, noise):
        return {"real": self.D(real)[:, 0], "fake": self.D(self.G(noise))[:, 0]}


def game(scores, iteration):
    if iteration % 2:
        return F.softplus(-scores["fake"])
    return F.softplus(-scores["real"]) + F.softplus(scores["fake"])


def test_a_gan_takes_turns():
    real, noise = seeded(lambda: torch.randn(24, 5, dtype=torch.float64)).split([2, 3], dim=1)
    ours, theirs = twins(GAN)
    turns = [optim.Adam(theirs.D.parameters(), 0.02), optim.Adam(theirs.G.parameters(), 0.01)]
    losses = []
    for iteration, batch in enumerate(batches(real, noise, steps=STEPS)):
        theirs.zero_grad()
        loss = game(theirs(*batch), iteration).mean()
        loss.backward()
        turns[iteration % 2].step()
        losses.append(loss.item())
    lab = lk.Lab(
        ours,
        in_order({"real": real, "noise": noise}),
        loss={"game": lk.Term(lambda step: game(step.outputs, step.iteration))},
        updater={"D.*": lk.Adam(0.02), "G.*": lk.Adam(0.01)},
        train_only=lambda iteration, epoch: "G.*" if iteration % 2 else "D.*",
    )
    assert_same_training(lab, theirs, losses)


class Pretrained(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.head = nn.Linear(64, 6), nn.Linear(6, 64), nn.Linear(6, 10)

    def forward(self, x):
        code = self.encoder(x).tanh()
        return {"image": self.decoder(code), "digit": self.head(code)}


def test_an_autoencoder_is_pretrained_and_then_fine_tuned(digits):
    x, labels = digits
    ours, theirs = twins(Pretrained)
    optimizer = optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.1)
    losses = []
    for loss in (
        lambda model, x, labels: F.mse_loss(model(x)["image"], x),
        lambda model, x, labels: F.cross_entropy(model(x)["digit"], labels),
    ):
        losses += train_by_hand(theirs, optimizer, batches(x, labels, steps=8), loss)
    lab = lk.Lab(
        ours,
        in_order(x, {"image": x, "digit": labels}),
        loss={"image": "mse", "digit": "crossentropy"},
        loss_weights={
            "image": lk.schedules.Piecewise({0: 1, 2: 0}, by="epoch"),
            "digit": lk.schedules.Piecewise({0: 0, 2: 1}, by="epoch"),
        },
        updater=lk.Adam(0.01),
        regularization=lk.WeightDecay(0.1, on="*"),
        train_only=lambda iteration, epoch: "!head.*" if epoch < 2 else "!decoder.*",
    )
    assert_same_training(lab, theirs, losses)
