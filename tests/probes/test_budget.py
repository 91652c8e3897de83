"""Probes within a budget of time or memory. The clock moves only when the model runs."""

import math
import signal
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import labkit as lk
from labkit.analysis.probes import gradients, guessing, hessian
from labkit.analysis.probes.case import Case
from labkit.journal import sandbox, waiting
from tests.benchmarks.diagnosis_faults import FAULTS
from tests.benchmarks.diagnosis_setups import HALVES, Apply, Setup
from tests.probes.test_diagnosis import SOUND, blobs, classifier, network
from tests.probes.test_unchanged import PROBES, build


@pytest.fixture
def slow(monkeypatch):
    """`slow(lab)` makes each pass of its model take a second, and returns the clock."""
    clock = SimpleNamespace(now=0, on_pass=lambda: None)
    monkeypatch.setattr(sandbox, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(waiting, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def tick(module, inputs):
        if type(module) is clock.kind:
            clock.now += 1
            clock.on_pass()

    def slow_down(lab):
        clock.kind = type(lab.model)
        return clock

    clock.kind = None
    with nn.modules.module.register_module_forward_pre_hook(tick):
        yield slow_down


def assert_they_go_on_alike(lab, plain):
    for each in (lab, plain):
        each.fit(steps=5, progress=False)
    torch.testing.assert_close(lab.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert lab.history.steps.equals(plain.history.steps)


@pytest.mark.parametrize("seconds", [0.5, 4, 20, 150, 700])
def test_it_keeps_to_the_time_and_leaves_the_run_as_it_was(slow, seconds):
    lab, plain = (
        classifier(data=blobs(batch_size=8), steps=30, updater=lk.Adam(1e-7)) for _ in range(2)
    )
    clock = slow(lab)
    diagnosis = lab.diagnose(confirm=True, seconds=seconds)
    assert clock.now <= seconds + 1
    assert diagnosis.skipped and all(name in repr(diagnosis) for name in diagnosis.skipped)
    assert_they_go_on_alike(lab, plain)


@pytest.mark.parametrize(
    ("plant", "fresh"), {code: rest for code, *rest in reversed(FAULTS)}.values()
)
def test_less_time_finds_nothing_else_and_enough_time_finds_the_same(slow, plant, fresh):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lab = plant(Setup(HALVES["tuned"]["MLP"], rows=400, steps=0 if fresh else 100)).train()
    whole = lab.diagnose()
    slow(lab)
    for seconds in (6, 25, 120, 300):
        short = lab.diagnose(seconds=seconds)
        assert set(short.codes) <= set(whole.codes)
        assert short.skipped or short.codes == whole.codes
    assert repr(lab.diagnose(seconds=1e6)) == repr(whole)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_lab_has_no_findings_on_a_few_rows(slow, name):
    torch.manual_seed(0)
    lab = SOUND[name]()
    if lab.data is not None and lab.data.x is not None and name != "one row":
        lab.set(batch_size=4)
    slow(lab)
    assert lab.diagnose(seconds=20) == []


@pytest.mark.parametrize(
    ("code", "model"),
    [
        ("double-softmax", lambda: network().append(nn.Softmax(1))),
        ("no-gradient", lambda: network(Apply(torch.detach))),
        ("batch-mixing", lambda: network(Apply(lambda x: x - x.mean(0)))),
    ],
)
def test_what_a_few_rows_prove_is_found(slow, code, model):
    lab = classifier(model(), blobs(batch_size=4))
    slow(lab)
    diagnosis = lab.diagnose(seconds=20)
    assert diagnosis.codes == [code] and "of the 200 rows" in repr(diagnosis)


def test_an_expert_that_a_few_rows_miss_is_only_suspected(slow):
    largest = blobs().x[:, 0].max()

    def route(x, common, rare):
        chosen, output = x[:, :1] >= largest, common(x)
        return output + chosen * rare(x) if chosen.any() else output

    model = lk.Model(route, common=network(), rare=nn.Linear(4, 3))
    lab = classifier(model, blobs(batch_size=4))
    assert lab.diagnose() == []
    slow(lab)
    diagnosis = lab.diagnose(seconds=20)
    assert diagnosis == [] and diagnosis.skipped["no gradient"].startswith("Suspected")


def test_an_adapter_that_starts_at_zero_on_a_good_model_is_sound():
    base = classifier(steps=100).model.requires_grad_(False)
    down, up = nn.Linear(4, 2, bias=False), nn.Linear(2, 3, bias=False)
    nn.init.zeros_(up.weight)
    model = lk.Model(lambda x, base, down, up: base(x) + up(down(x)), base=base, down=down, up=up)
    assert classifier(model).diagnose() == []


@pytest.mark.parametrize("seconds", [0, -1, math.nan, "20", True])
def test_what_is_no_time_is_refused(seconds):
    with pytest.raises((TypeError, ValueError), match="None for no limit"):
        classifier().diagnose(seconds=seconds)


LONG = [p for p in PROBES if p not in (lk.probes.sample_gradients, lk.probes.term_gradients)]


@pytest.mark.parametrize("probe", LONG)
def test_an_interrupt_ends_a_probe_at_once_and_loses_nothing(slow, probe):
    lab, plain = build("arrays"), build("arrays")
    for each in (lab, plain):
        each.fit(steps=7, progress=False)
    clock = slow(lab)
    clock.on_pass = lambda: clock.now == 2 and signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        probe(lab)
    assert clock.now == 2
    assert_they_go_on_alike(lab, plain)


@pytest.mark.parametrize("probe", [p for p in LONG if p is not lk.probes.alerts])
def test_only_a_slow_probe_shows_a_bar(slow, capsys, probe):
    lab = build("arrays")
    probe(lab)
    assert not capsys.readouterr().err
    slow(lab)
    probe(lab)
    assert "%|" in capsys.readouterr().err


def test_a_reading_holds_the_scores_of_only_one_batch(monkeypatch):
    monkeypatch.setattr(guessing, "MAX_SCORES", 0)
    x = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] > 1.4).long()
    lab = classifier(nn.Linear(4, 2), lk.Data(x, y, batch_size=50), steps=3)
    with sandbox.sandbox(lab) as box:
        case = Case(box, trials=False)
        held = [step.outputs["output"].untyped_storage().nbytes() for step in case.now.steps]
        assert held == [50 * 2 * 4] + [4] * 7
        shares = y.bincount() / 400
        assert case.constant == pytest.approx(-(shares * shares.log()).sum().item(), rel=1e-5)
    finding = next(one for one in lab.diagnose() if one.code == "class-imbalance")
    recall = lab.model(x[y == 1]).argmax(1).float().mean().item()
    assert finding.evidence["recall"] == pytest.approx(recall)


def test_a_large_model_has_the_same_curvature_a_batch_at_a_time(monkeypatch):
    monkeypatch.setattr(sandbox, "LARGE_MODEL", 0)
    monkeypatch.setattr(hessian, "MAX_BASIS_BYTES", 0)
    data = blobs(70, batch_size=20)
    lab = classifier(nn.Linear(4, 3, bias=False), data, regularization=lk.L2(0.1))

    def loss(w):
        return F.cross_entropy(data.x @ w.view(3, 4).T, data.y) + 0.1 * w.square().sum() / 2

    exact = torch.autograd.functional.hessian(loss, lab.model.weight.detach().flatten())
    found = lk.probes.curvature(lab)
    assert found.top == pytest.approx(torch.linalg.eigvalsh(exact)[-1].item(), rel=1e-3)
    assert found.trace == pytest.approx(exact.trace().item(), rel=1e-4)


def test_a_large_model_has_the_same_sample_gradients_in_pieces(monkeypatch):
    monkeypatch.setattr(gradients, "MAX_AT_ONCE", 0)
    monkeypatch.setattr(gradients, "MAX_WIDENED", 120)
    lab = classifier()
    found, step = lk.probes.sample_gradients(lab), lab.peek()
    losses = F.cross_entropy(lab.model(step.inputs), step.targets["output"], reduction="none")
    rows = [
        torch.autograd.grad(loss, [*lab.model.parameters()], retain_graph=True) for loss in losses
    ]
    flat = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])
    assert found.method == "loop" and found.norms == pytest.approx(flat.norm(dim=1), rel=1e-4)
    noise = flat.var(0).sum() / flat.mean(0).square().sum()
    assert found.noise == pytest.approx(noise.item(), rel=1e-4)
