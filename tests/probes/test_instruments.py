"""Each instrument against brute force in plain torch, on models small enough for that."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import labkit as lk
from labkit.analysis.probes.hessian import top_eigenvalue


def tiny(middle=None, rows=12, data=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), middle or nn.Identity(), nn.Tanh(), nn.Linear(4, 2))
    x, y = torch.randn(rows, 3).double(), torch.randint(2, (rows,))
    data = lk.Data(x, y, **{"batch_size": rows, "shuffle": False, **(data or {})})
    options = {"loss": "crossentropy", "updater": lk.SGD(0.5), **options}
    return lk.Lab(model.double(), data, **options), x, y


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def loss_function(model, x, y, l2=0.0):
    def loss(vector):
        parts = vector.split([p.numel() for p in model.parameters()])
        values = {n: part.view_as(p) for (n, p), part in zip(model.named_parameters(), parts)}
        penalty = sum(value.square().sum() for value in values.values() if value.ndim > 1)
        logits = torch.func.functional_call(model, values, x)
        return functional.cross_entropy(logits, y) + l2 * penalty / 2

    return loss


@pytest.mark.parametrize(("middle", "method"), [(None, "vmap"), (nn.BatchNorm1d(4), "loop")])
def test_sample_gradients_are_those_of_each_weighted_loss(middle, method):
    weights = torch.arange(12.0)
    lab, x, y = tiny(middle, data={"sample_weight": weights})
    model = copy.deepcopy(lab.model)
    losses = functional.cross_entropy(model(x), y, reduction="none") * weights / weights.mean()
    each = [torch.autograd.grad(loss, model.parameters(), retain_graph=True) for loss in losses]
    expected = torch.stack([flat(gradients) for gradients in each])
    mean = expected.mean(0)

    found = lk.probes.sample_gradients(lab)
    assert found.method == method
    torch.testing.assert_close(
        torch.cat([g.flatten(1) for g in found.gradients.values()], 1), expected
    )
    np.testing.assert_allclose(found.norms, expected.norm(dim=1), atol=1e-12)
    assert found.noise == pytest.approx((expected.T.cov().trace() / mean.dot(mean)).item())
    assert found.influence.sum() == pytest.approx(1)
    assert found.drivers[0] == (expected @ mean).argmax()


@pytest.mark.parametrize("options", [{}, {"micro_batch": 5}])
def test_sample_gradients_add_up_to_the_step_with_a_term(options):
    size = lk.Term(lambda step: step.parameters["0.weight"].square().sum())
    lab, _, _ = tiny(loss={"output": "crossentropy", "size": size}, **options)
    found = lk.probes.sample_gradients(lab)
    for name, gradient in lab.step().gradients.items():
        torch.testing.assert_close(found.gradients[name].mean(0), gradient)


def test_sample_gradients_use_the_dropout_and_the_rows_of_the_open_step():
    lab, _, _ = tiny(nn.Dropout(0.5), data={"shuffle": True, "batch_size": 5})
    lab.fit(steps=4, progress=False)
    step = lab.advance("backward")
    found = lk.probes.sample_gradients(lab)
    assert found.rows.tolist() == step.indices.tolist()
    torch.testing.assert_close(found.gradients["0.weight"].mean(0), step.gradients["0.weight"])


def test_masked_positions_have_no_gradient_even_if_they_hold_nan():
    y = torch.tensor([[1.0, torch.nan], [2.0, 3.0]])
    data = lk.Data(torch.ones(2, 2), y, mask=y.isfinite(), shuffle=False)
    lab = lk.Lab(lk.Model(lambda x, w: x * w, w=torch.zeros(2)), data, loss="mse")
    expected = torch.tensor([[-2.0, 0], [-4, -6]]) * 2 / 3
    torch.testing.assert_close(lk.probes.sample_gradients(lab).gradients["w"], expected)


def test_term_gradients_by_hand():
    model = lk.Model(lambda x, w: {"a": w[:1], "b": w[1:] - w[:1]}, w=torch.tensor([3.0, 4.0]))
    loss, weights = (lambda output, _: output), {"a": 2, "b": 1}
    lab = lk.Lab(model, None, loss=loss, loss_weights=weights, regularization=lk.L2(0.1, on="*"))
    found = lk.probes.term_gradients(lab)
    assert found.norms == pytest.approx({"a": 2, "b": 2**0.5, "penalty": 0.5})
    assert found.cosines["a"] == pytest.approx({"a": 1, "b": -(0.5**0.5), "penalty": 0.6})


@pytest.mark.parametrize("batch_size", [12, 5])
def test_curvature_against_the_whole_hessian(batch_size):
    lab, x, y = tiny(regularization=lk.L2(0.1), data={"batch_size": batch_size})
    loss, hessians = loss_function(lab.model, x, y, l2=0.1), []
    for lr in (0.5, 0.25, 0.1):
        lab.set(lr=lr)
        hessians.append(torch.autograd.functional.hessian(loss, flat(lab.model.parameters())))
        lab.fit(steps=5 * (lr != 0.1), progress=False)
    found = lk.probes.curvature(lab, points=3, samples=26)
    assert found.iterations.tolist() == [0, 5, 10]
    assert found.limits.tolist() == [4, 8, 20]
    assert found.tops == pytest.approx(
        [torch.linalg.eigvalsh(h)[-1].item() for h in hessians], 1e-4
    )
    assert found.traces == pytest.approx([h.trace().item() for h in hessians])
    guess = lk.probes.curvature(lab, samples=20)
    assert 0 < abs(guess.trace - found.trace) < 4 * guess.trace_errors[0]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(-50, 50), min_size=1, max_size=12))
def test_the_top_eigenvalue_is_the_largest_and_not_the_largest_in_size(values):
    diagonal = torch.tensor(values).double()
    assert top_eigenvalue(lambda v: diagonal * v, len(values)) == pytest.approx(
        max(values), abs=1e-2
    )


class Sequence(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.embedding = kind, nn.Embedding(6, 4)
        self.lstm = nn.LSTM(4, 4, batch_first=True, bidirectional=kind == "both ways")
        self.attention = nn.TransformerEncoderLayer(4, 1, 8, batch_first=True)

    def forward(self, x):
        h, mask = self.embedding(x), nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        if self.kind in ("one way", "both ways"):
            return self.lstm(h)[0][..., -4:]
        return self.attention(
            h, {"masked": mask, "unmasked": None, "off by one": mask.triu(2)}[self.kind]
        )


def sequence_lab(kind):
    torch.manual_seed(0)
    data = lk.Data(torch.randint(6, (8, 5)), torch.randint(4, (8, 5)))
    return lk.Lab(Sequence(kind), data, loss="crossentropy")


@pytest.mark.parametrize(
    ("kind", "ahead"),
    [("one way", 0), ("masked", 0), ("off by one", 1), ("both ways", 4), ("unmasked", 4)],
)
def test_sees_future_finds_how_far_ahead(kind, ahead):
    found = lk.probes.sees_future(sequence_lab(kind))
    assert bool(found) == found.leaks == (ahead > 0)
    assert np.triu(found.effects, ahead).any() and not np.triu(found.effects, ahead + 1).any()


@pytest.mark.parametrize("kind", ["one way", "masked"])
def test_fused_layers_have_a_curvature_and_sample_gradients(kind):
    lab = sequence_lab(kind)
    assert lk.probes.curvature(lab, samples=2).top > 0
    mean = lk.probes.sample_gradients(lab).gradients["embedding.weight"].mean(0)
    torch.testing.assert_close(mean, lab.step().gradients["embedding.weight"])


def test_the_loss_along_the_update():
    lab, x, y = tiny(updater=lk.Adam(0.1))
    lab.fit(steps=3, progress=False)
    found, before = lk.probes.along_update(lab, points=5), flat(lab.model.parameters())
    change, loss = flat(lab.step().changes.values()), loss_function(lab.model, x, y)
    assert found.losses == pytest.approx([loss(before + k * change).item() for k in range(-1, 4)])


@pytest.mark.parametrize("steps", [0, 1, 12])
def test_the_landscape_is_the_loss_in_its_plane(steps):
    lab, x, y = tiny()
    start = flat(lab.model.parameters())
    lab.fit(steps=steps, progress=False)
    found, here = lk.probes.landscape(lab, size=3, points=4), flat(lab.model.parameters())
    (u, v), loss = (flat(d.values()) for d in found.directions), loss_function(lab.model, x, y)
    expected = [[loss(here + a * u + b * v).item() for a in found.x] for b in found.y]
    np.testing.assert_allclose(found.losses, expected)
    np.testing.assert_allclose(found.path[0], [(start - here) @ u, (start - here) @ v], atol=1e-12)
    assert [u @ u, u @ v, v @ v] == pytest.approx([1, 0, 1])
    assert 0.9 < found.explained < 1 + 1e-9


def test_the_range_test_is_a_hand_loop_with_a_growing_rate():
    lab, x, y = tiny()
    found = lab.find_lr(low=1e-3, high=1, steps=10)
    here, loss, expected = flat(lab.model.parameters()), loss_function(lab.model, x, y), []
    for rate in np.geomspace(1e-3, 1, 10):
        here = here - rate * torch.func.grad(loss)(here)
        expected.append(loss(here).item())
    assert found.losses == pytest.approx(expected)


@pytest.mark.parametrize("sharpness", [0.1, 10, 1e4])
def test_the_suggested_rate_is_stable_and_not_timid(sharpness):
    bowl = lk.Model(lambda x, w: sharpness * w * w / 2, w=torch.ones(1))
    lab = lk.Lab(bowl, None, loss=lambda output, _: output, updater=lk.SGD(1.0))
    assert 0.01 < lab.find_lr().suggestion * sharpness < 1


def test_overfit_batch_tells_a_sound_model_from_a_broken_one():
    smoothed = nn.CrossEntropyLoss(label_smoothing=0.2)
    lab, _, _ = tiny(nn.Dropout(0.5), loss=smoothed, regularization=lk.L2(9.0), updater=lk.SGD(0))
    assert lk.probes.overfit_batch(lab, rows=4)
    lab.model.append(nn.Softmax(1))
    lab.set(loss="crossentropy")
    assert not lk.probes.overfit_batch(lab, rows=4, steps=100)


@pytest.mark.parametrize(
    ("probe", "options", "words"),
    [
        ("find_lr", {"low": 1, "high": 0.1}, "low < high"),
        ("curvature", {"points": 0}, "points"),
        ("along_update", {"reach": float("nan")}, "reach"),
        ("landscape", {"size": 1}, "size"),
        ("overfit_batch", {"rows": 0}, "rows"),
        ("sees_future", {}, "same positions"),
    ],
)
def test_bad_arguments_are_explained(probe, options, words):
    with pytest.raises(ValueError, match=words):
        getattr(lk.probes, probe)(tiny()[0], **options)
    with pytest.raises(TypeError, match="takes a lab"):
        lk.probes.curvature(nn.Linear(1, 1))
