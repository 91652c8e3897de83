"""No probe changes the run, the model or the user's random streams, and each result draws."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import labkit as lk

PROBES = [
    partial(lk.probes.diagnose, confirm=True),
    lk.probes.alerts,
    partial(lk.probes.find_lr, steps=8),
    partial(lk.probes.overfit_batch, steps=3),
    lk.probes.sees_future,
    lk.probes.sample_gradients,
    lk.probes.term_gradients,
    partial(lk.probes.curvature, samples=2),
    partial(lk.probes.along_update, points=3),
    partial(lk.probes.landscape, size=3, points=3),
]


class Restless(nn.Module):
    """It has buffers, dropout, and draws from every global generator."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 3)
        )

    def forward(self, x):
        return self.layers(x + (random.random() + np.random.rand()) / 100)


def build(source):
    torch.manual_seed(0)
    x = torch.randn(40, 3)
    batches = [(part, part.flip(1)) for part in x.split(8)]
    data = {
        "arrays": lk.Data(x, x.flip(1), batch_size=8, validation=0.2),
        "loader": torch.utils.data.DataLoader(list(zip(x, x.flip(1))), 8, shuffle=True),
        "iterator": iter(batches * 9),
    }[source]
    # The rate is so low that there is a fix to confirm.
    options = {"updater": lk.Adam(1e-6), "average": lk.Average(0.9), "regularization": lk.L2(1e-4)}
    return lk.Lab(Restless(), data, loss="mse", **options)


def open_step(lab):
    lab.advance("backward").gradients["layers.0.weight"].mul_(-3)


@pytest.mark.parametrize(
    ("source", "prepare"),
    [
        ("arrays", open_step),
        ("arrays", lambda lab: lab.advance("apply")),
        ("arrays", lambda lab: lab.rewind(3)),
        ("loader", lambda lab: lab.model.eval()),
        ("iterator", open_step),
    ],
)
def test_the_run_goes_on_bit_for_bit(source, prepare):
    labs, watched = [build(source), build(source)], []
    for lab in labs:
        lab.fit(steps=7, progress=False)
        prepare(lab)
    probed, plain = labs
    handle = probed.watch("feed", watched.append)
    streams = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    for probe in PROBES:
        probe(probed)
    handle.remove()

    assert torch.equal(streams[0], torch.get_rng_state()) and streams[1] == random.getstate()
    assert (streams[2] == np.random.get_state()[1]).all()
    assert not watched and not probed.history.edits
    assert (probed.history.length, probed.iteration) == (7, plain.iteration)
    assert getattr(probed.current, "stage", None) == getattr(plain.current, "stage", None)
    assert [m.training for m in probed.model.modules()] == [
        m.training for m in plain.model.modules()
    ]
    assert all(p.grad is None for p in probed.model.parameters())
    for lab in labs:
        lab.fit(steps=9, progress=False)
    torch.testing.assert_close(probed.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert torch.equal(probed.predict(torch.ones(2, 3)), plain.predict(torch.ones(2, 3)))
    assert probed.history.steps.equals(plain.history.steps)
    assert probed.history.epochs.equals(plain.history.epochs)


def test_a_state_kept_in_a_plain_attribute_is_put_back():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    lab = lk.Lab(Counting(2, 1), lk.Data(torch.randn(8, 2), torch.randn(8)), loss="mse")
    lab.diagnose()
    assert lab.model.calls == 0


def test_the_labs_own_warning_is_not_used_up():
    model = nn.Sequential(nn.Linear(2, 2), nn.Softmax(1))
    lab = lk.Lab(model, lk.Data(torch.randn(8, 2), torch.arange(8) % 2), loss="crossentropy")
    assert lab.diagnose().codes[0] == "double-softmax"
    with pytest.warns(UserWarning, match="softmax"):
        lab.step()


def test_every_result_has_a_picture():
    lab = build("arrays")
    lab.fit(steps=7, progress=False)
    for probe in PROBES:
        result = probe(lab)
        assert result.plot().axes and "0x" not in repr(result)
