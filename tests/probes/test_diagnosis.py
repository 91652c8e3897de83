"""Each code on a textbook fault, what must not be flagged, and the fixes."""

import math
import warnings

import pytest
import torch
from torch import nn

import labkit as lk
from tests.benchmarks.diagnosis_faults import FAULTS
from tests.benchmarks.diagnosis_setups import HALVES, Apply, Recurrent, Setup


def blobs(rows=200, **options):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(1))
    return lk.Data(x, x[:, :3].argmax(1), **{"batch_size": 50, **options})


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), *(middle or [nn.ReLU()]), nn.Linear(16, 3))


def classifier(model=None, data=None, steps=0, **settings):
    settings = {"loss": "crossentropy", "updater": lk.Adam(1e-2), **settings}
    lab = lk.Lab(model or network(), data or blobs(), **settings)
    lab.fit(steps=steps, progress=False)
    return lab


def codes(lab):
    diagnosis = lab.diagnose()
    assert diagnosis.skipped == {}
    return diagnosis.codes


@pytest.mark.parametrize(
    ("code", "plant", "fresh"), {code: (code, *rest) for code, *rest in reversed(FAULTS)}.values()
)
def test_a_planted_fault_comes_first_with_words_and_a_chart(code, plant, fresh):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lab = plant(Setup(HALVES["tuned"]["MLP"], rows=400, steps=0 if fresh else 100)).train()
    diagnosis = lab.diagnose()
    assert (diagnosis.codes[0], diagnosis.skipped) == (code, {})
    for finding in diagnosis:
        assert finding.where and finding.evidence and finding.advice in repr(finding)
        assert finding.charts()[0].marks


def test_a_nan_in_the_data_is_traced_to_its_step_and_row():
    data = blobs(shuffle=False)
    data.x[117, 2] = math.nan
    lab = classifier(data=data)
    foreseen = lab.diagnose()
    with pytest.raises(lk.NonFiniteError):
        lab.fit(progress=False)
    unchecked = classifier(data=data, steps=6, check_every=0)
    for (finding,) in (foreseen, lab.diagnose(), unchecked.diagnose()):
        facts = [finding.evidence[key] for key in ("iteration", "stage", "rows")]
        assert (finding.code, facts) == ("non-finite", [2, "feed", [117]])


def test_one_row_on_another_scale_is_named_unless_the_model_tames_it():
    data = blobs(2000, validation=0.1)
    data.x[1234, 1] = -9999
    finding = classifier(data=data).diagnose()[0]
    assert (finding.code, finding.evidence["rows"]) == ("unscaled-inputs", [data.rows[1234]])
    assert codes(classifier(nn.Sequential(nn.Tanh(), network()), data)) == []


def test_a_nan_from_a_layer_names_it():
    (finding,) = classifier(network(Apply(torch.log))).diagnose()
    assert [finding.evidence[key] for key in ("stage", "name")] == ["forward", "1"]


def test_the_rate_is_the_cause_of_a_blow_up_and_its_mend_is_confirmed():
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    lab = classifier(data=lk.Data(x, x[:, :3]), loss="mse", updater=lk.SGD(0.05), steps=30)
    lab.set(lr=30.0)
    with pytest.raises(lk.NonFiniteError):
        lab.fit(steps=100, progress=False)
    diagnosis = lab.diagnose(confirm=True)
    assert diagnosis.codes[:2] == ["lr-too-high", "non-finite"]
    finding, tried = diagnosis[0], diagnosis[0].confirmation
    assert tried.helped and tried.iterations[0] == 30 and math.isnan(tried.control[-1])

    lab.rewind(30)
    assert finding.mend is finding.fix and tried.mended is tried.fixed
    lab.set(**finding.fix)
    lab.fit(steps=int(tried.iterations[-1]) - 30, progress=False)
    assert lab.evaluate(lab.data)["loss"] == pytest.approx(tried.fixed[-1], rel=1e-4)
    assert codes(lab) == []


@pytest.mark.parametrize(
    "name", ["heavy_l2", "rare_class", "raw_second_target", "adam_at_a_millionth", "few_noisy_rows"]
)
def test_fixes_help(name):
    torch.manual_seed(0)
    code, plant = next(fault[:2] for fault in FAULTS if fault[1].__name__ == name)
    finding = plant(Setup(HALVES["tuned"]["MLP"], rows=400)).train().diagnose(confirm=True)[0]
    assert finding.code == code and finding.confirmation.helped
    assert len(finding.charts()) == 2


def test_a_rate_that_kills_units_is_named_although_the_run_recovers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    bold = classifier(model, lk.datasets.digits(), 100, updater=lk.Adam(1e-3)).fork(lr=0.1)
    bold.fit(epochs=3, progress=False)
    assert bold.evaluate()["loss"] < 1 and codes(bold) == ["lr-too-high", "dead-units"]


def test_a_gradient_that_vanishes_through_time():
    torch.manual_seed(0)
    x = torch.randn(400, 40, 3)
    model = nn.Sequential(Recurrent(nn.RNN, 3), nn.Linear(24, 3))
    lab = classifier(model, lk.Data(x, x[:, 0].argmax(1), validation=0.3), 30, updater=lk.SGD(0.1))
    assert codes(lab) == ["vanishing-gradients", "nothing-to-learn"]


def test_the_constant_guess_is_the_entropy_of_the_weighted_classes():
    data = lk.Data(torch.ones(90, 4), torch.arange(90) % 3, batch_size=90)
    lab = classifier(data=data, class_weight={0: 2}, steps=100)
    finding = lab.diagnose()[-1]
    assert finding.code == "nothing-to-learn"
    assert finding.evidence["constant"] == pytest.approx(1.5 * math.log(2), rel=1e-5)


def test_layers_in_a_plain_list_are_found():
    model = network()
    hidden = nn.Linear(16, 16)
    model[1] = Apply(lambda x: hidden(x.relu()))
    model[1].layers = [hidden]
    assert "nn.ModuleList" in classifier(model).diagnose()[0].advice


def test_a_functional_relu_of_bare_tensors_can_be_dead():
    tensors = {"W": torch.randn(4, 16), "b": torch.full((16,), -50.0), "V": torch.randn(16, 3)}
    assert (
        codes(classifier(lk.Model(lambda x, W, b, V: (x @ W + b).relu() @ V, **tensors)))[0]
        == "dead-units"
    )


def test_users_text_stays_text():
    model = nn.Sequential()
    model.add_module("<b>$x$", nn.Linear(4, 3))
    model.extend([Apply(torch.detach), nn.Linear(3, 3)])
    diagnosis = classifier(model).diagnose()
    assert "&lt;b&gt;$x$" in diagnosis._repr_html_() and diagnosis.plot().axes


def test_a_model_that_cannot_run_says_so():
    with pytest.raises(RuntimeError, match="shapes"):
        classifier(nn.Linear(5, 3)).diagnose()


def test_an_iterator_is_diagnosed_and_says_what_cannot_be_confirmed():
    data = blobs()
    lab = classifier(data=iter([(data.x, data.y)] * 9), updater=lk.Adam(1e-8), steps=3)
    diagnosis = lab.diagnose(confirm=True)
    assert diagnosis.codes == ["lr-too-low"] and "cannot be forked" in repr(diagnosis)


def used_up_iterator():
    data = blobs()
    return classifier(data=iter([(data.x, data.y)] * 5), steps=5)


def no_data():
    model = lk.Model(
        lambda x, w: (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2, w=torch.tensor([-1.2, 1])
    )
    lab = lk.Lab(model, None, loss=lambda output, _: output, updater=lk.SGD(1e-3))
    lab.fit(steps=100, progress=False)
    return lab


def masked_nans():
    x = torch.randn(100, 5, 4)
    y = x[..., :3].clone()
    y[:, 3:] = math.nan
    return classifier(data=lk.Data(x, y, mask=y[..., 0].isfinite()), loss="mse", steps=100)


def scales_its_own_inputs():
    data = blobs()
    data.x.mul_(255)
    return classifier(nn.Sequential(Apply(lambda x: x / 255), network()), data)


def weighted_imbalance():
    x = torch.randn(400, 4)
    return classifier(data=lk.Data(x, (x[:, 0] > 1.5).long()), class_weight="balanced")


def rows_that_repeat_by_chance():
    x = torch.randint(2, (300, 4)).float()
    return classifier(data=lk.Data(x, x[:, :2].sum(1).long(), validation=0.3))


def an_output_without_a_loss():
    model = lk.Model(lambda x, a, b: {"a": a(x), "b": b(x)}, a=network(), b=nn.Linear(4, 1))
    return classifier(model, loss={"a": "crossentropy", "b": None})


def a_branch_that_starts_at_zero():
    branch = network()
    nn.init.zeros_(branch[2].weight)
    return classifier(lk.Model(lambda x, a, b: a(x) + b(x), a=nn.Linear(4, 3), b=branch))


def a_small_term():
    size = lk.Term(lambda step: step.outputs["output"].square().sum(1))
    return classifier(loss={"output": "crossentropy", "size": size}, loss_weights={"size": 1e-5})


def a_gradient_penalty():
    def slope(step):
        x = step.inputs.clone().requires_grad_()
        return torch.autograd.grad(step.model(x).sum(), x, create_graph=True)[0].square().sum(1)

    return classifier(
        loss={"output": "crossentropy", "slope": lk.Term(slope)}, loss_weights={"slope": 0.01}
    )


def a_perfect_fit():
    x = torch.randn(64, 4)
    return classifier(nn.Linear(4, 3), lk.Data(x, x[:, :3]), 400, loss="mse", updater=lk.SGD(0.5))


SOUND = {
    "log_softmax": lambda: classifier(network().append(nn.LogSoftmax(1))),
    "nll": lambda: classifier(network().append(nn.LogSoftmax(1)), loss="nll", steps=90),
    "batch norm": lambda: classifier(network(nn.BatchNorm1d(16), nn.ReLU()), blobs(201)),
    "train_only": lambda: classifier(train_only="2.*", steps=90),
    "phases": lambda: classifier(train_only=lambda i, epoch: "0.*" if i % 2 else "2.*", steps=90),
    "micro-batches": lambda: classifier(micro_batch=25, precision="bf16", reduction="sum"),
    "no snapshots": lambda: classifier(snapshot_bytes=0, steps=90),
    "no rate": lambda: classifier(updater=lk.Updater(lambda g, state: g / 10), steps=20),
    "one row": lambda: classifier(data=blobs(1), steps=20),
    **{
        build.__name__: build
        for build in (
            *(used_up_iterator, no_data, masked_nans, scales_its_own_inputs, weighted_imbalance),
            *(rows_that_repeat_by_chance, an_output_without_a_loss, a_branch_that_starts_at_zero),
            *(a_small_term, a_gradient_penalty, a_perfect_fit),
        )
    },
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_lab_has_no_findings(name):
    torch.manual_seed(0)
    lab = SOUND[name]()
    assert codes(lab) == [] and lk.probes.alerts(lab) == []


def test_alerts_follow_the_run_and_are_kept_in_between():
    lab = classifier(steps=20)
    assert lk.probes.alerts(lab) is lk.probes.alerts(lab) == []
    lab.set(updater=lk.Adam(50.0))
    lab.fit(steps=20, progress=False)
    assert lk.probes.alerts(lab).codes[0] == "lr-too-high"
    lab.rewind(10)
    assert lk.probes.alerts(lab) == []


def test_training_on_after_a_rest_starts_with_the_alerts_of_that_rest():
    lab, seen = classifier(steps=20), []
    at_rest = lk.probes.alerts(lab)
    lab.every(lambda lab: seen.append(lk.probes.alerts(lab)), steps=1)
    lab.fit(steps=5, progress=False)
    assert [found is at_rest for found in seen] == [True] * 5
    assert lk.probes.alerts(lab) is not at_rest


def test_alerts_are_renewed_seldom_in_a_fit_but_at_once_when_the_loss_jumps():
    lab, seen = classifier(updater=lk.Adam(lambda i, epoch: 1e-2 if i < 400 else 50.0)), []
    lab.every(lambda lab: seen.append(lk.probes.alerts(lab)), steps=10)
    lab.fit(steps=440, progress=False)
    assert len({id(found) for found in seen[:40]}) == 3 and not any(seen[:40])
    assert seen[-1].codes[0] == "lr-too-high"
