"""Small models and tasks for the diagnosis benchmark, in two halves that share no architecture."""

from dataclasses import dataclass, field

import torch
from torch import nn

import labkit as lk

WIDTH = 24


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recurrent(nn.Module):
    def __init__(self, kind, inputs, every_position=False):
        super().__init__()
        self.cell, self.every_position = kind(inputs, WIDTH, batch_first=True), every_position

    def forward(self, x):
        states = self.cell(x)[0]
        return states if self.every_position else states[:, -1]


class Attention(nn.Module):
    def __init__(self, embedding, dropout, **options):
        super().__init__()
        self.embedding, self.positions = embedding, nn.Parameter(torch.randn(6, WIDTH) / 2)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout, batch_first=True, **options)

    def forward(self, x):
        return self.block(self.embedding(x) + self.positions).mean(1)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(self.norm(x))))


def digits(rows):
    data = lk.datasets.digits(validation=None)
    order = torch.randperm(len(data))[:rows]
    return data.x[order].reshape(-1, 1, 8, 8), data.y[order]


def blurred_pictures(rows):
    x = nn.functional.avg_pool2d(torch.randn(rows, 1, 8, 8), 3, 1) * 3
    return x, x[:, 0, :3].mean((1, 2)) + x[:, 0, 3:, 3:].mean((1, 2)).abs()


def table(rows):
    x = torch.randn(rows, 8)
    return x, x[:, 0] * x[:, 1] / 2 + x[:, 2].sin() + x[:, 3]


def series(rows):
    x = torch.randn(rows, 6, 3)
    return x, x[:, 2:, 0].mean(1) * 2 + x[:, -1, 1].abs()


def tokens(rows):
    x = torch.randint(12, (rows, 6))
    return x, (x % 4).float().mean(1) + (x[:, 0] > 5) + torch.rand(rows) / 100


def normalization(options, size, kind=nn.BatchNorm1d):
    return kind(size) if options.norm else nn.Identity()


def mlp(o):
    first = nn.Flatten(), nn.Linear(64, 48), normalization(o, 48), o.activation()
    return [*first, nn.Dropout(o.dropout), nn.Linear(48, WIDTH), o.activation()]


def tanh_mlp(o):
    return [nn.Linear(8, 32), normalization(o, 32), nn.Tanh(), nn.Linear(32, WIDTH), nn.Tanh()]


def residual_mlp(o):
    return [nn.Linear(8, WIDTH), normalization(o, WIDTH), Residual(), Residual()]


def cnn(o):
    first = nn.Conv2d(1, 8, 3), normalization(o, 8, nn.BatchNorm2d), o.activation()
    return [*first, nn.Flatten(), nn.Linear(128, WIDTH), o.activation()]


def pooled_cnn(o):
    first = nn.Conv2d(1, 8, 3), normalization(o, 8, nn.BatchNorm2d), o.activation()
    second = nn.MaxPool2d(2), nn.Conv2d(8, WIDTH, 3), o.activation()
    return [*first, *second, nn.Flatten()]


def cnn_1d(o):
    first = Apply(lambda x: x.transpose(1, 2)), nn.Conv1d(3, 12, 3), normalization(o, 12)
    return [*first, o.activation(), nn.Flatten(), nn.Linear(48, WIDTH), o.activation()]


def recurrent(kind):
    return lambda o: [Recurrent(kind, 3), normalization(o, WIDTH)]


def transformer(o):
    return [Attention(nn.Linear(3, WIDTH), o.dropout), normalization(o, WIDTH)]


def token_transformer(o):
    block = Attention(nn.Embedding(12, WIDTH), o.dropout, norm_first=True, activation="gelu")
    return [block, normalization(o, WIDTH)]


# The body, the task, and the number of classes: 0 for regression, and 1 for a single logit.
HALVES = {
    "tuned": {
        "MLP": (mlp, digits, 10),
        "tanh MLP": (tanh_mlp, table, 0),
        "CNN": (cnn, blurred_pictures, 0),
        "GRU": (recurrent(nn.GRU), series, 3),
        "transformer": (transformer, series, 1),
    },
    "held out": {
        "residual MLP": (residual_mlp, table, 1),
        "pooled CNN": (pooled_cnn, digits, 10),
        "1-D CNN": (cnn_1d, series, 0),
        "LSTM": (recurrent(nn.LSTM), series, 0),
        "token transformer": (token_transformer, tokens, 4),
    },
}


@dataclass
class Setup:
    """A healthy run. A fault or a recipe changes it, before `build` or after."""

    architecture: tuple
    rows: int = 800
    steps: int = 150
    norm: bool = False
    dropout: float = 0.0
    activation: type = nn.ReLU
    extra: list = field(default_factory=list)  # layers between the body and the head
    settings: dict = field(default_factory=lambda: {"updater": lk.Adam(3e-3)})

    def build(self):
        body, task, self.classes = self.architecture
        self.x, self.y = task(self.rows + 250)
        if self.y.is_floating_point() and self.classes:
            edges = self.y.quantile(torch.linspace(0, 1, max(2, self.classes) + 1)[1:-1])
            self.y = torch.bucketize(self.y, edges)
        elif not self.classes:
            self.y = (self.y - self.y.mean()) / self.y.std() + torch.randn_like(self.y) / 5
        self.body, self.head = nn.Sequential(*body(self)), nn.Linear(WIDTH, self.classes or 1)
        self.model = nn.Sequential(self.body, *self.extra, nn.Dropout(self.dropout), self.head)
        self.held = slice(-250, None)
        loss = {0: "mse", 1: "binary_crossentropy"}.get(self.classes, "crossentropy")
        self.settings = {"loss": loss, **self.settings}
        return self

    def train(self):
        def part(rows, **options):
            y = (
                {n: y[rows] for n, y in self.y.items()}
                if isinstance(self.y, dict)
                else self.y[rows]
            )
            return lk.Data(self.x[rows], y, **options)

        data = part(slice(-250), validation=part(self.held, batch_size=250))
        lab = lk.Lab(self.model, data, **self.settings)
        try:
            lab.fit(steps=self.steps, progress=False)
        except lk.NonFiniteError:
            pass
        return lab
