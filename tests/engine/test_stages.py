"""Walking the stages, reading and editing a paused step, and replacing a stage."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import labkit as lk
from tests.helpers import (
    STAGES,
    assert_same_run,
    assert_values,
    assert_weights,
    fitted,
    network,
    noisy_lab,
    plain_lab,
    points,
    refused,
    seeded,
    weights_of,
)

FIELDS = {
    "feed": ["inputs", "targets", "sample_weights", "masks", "indices"],
    "forward": ["outputs", "activations"],
    "loss": ["losses"],
    "weight": ["weights", "output_losses", "penalty", "loss"],
    "metrics": ["metrics"],
    "backward": ["gradients", "activation_gradients"],
    "clip": ["clipped"],
    "regularize": ["regularized"],
    "update": ["updates", "updater_state"],
    "decay": ["decayed"],
    "apply": ["changes"],
    "average": ["averages"],
}
PER_PARAMETER = ["backward", "clip", "regularize", "update", "decay"]


def frozen(value):
    """A copy in plain lists, for comparing what a field held at two moments."""
    if hasattr(value, "items"):
        return {key: frozen(each) for key, each in value.items()}
    return value.tolist() if torch.is_tensor(value) else copy.copy(value)


def test_advance_walks_the_twelve_stages_in_order():
    lab = noisy_lab()
    assert list(lab.stages) == STAGES
    assert [(lab.advance().stage, lab.iteration) for _ in range(13)] == [
        *((stage, 0) for stage in STAGES[:-1]),
        ("average", 1),
        ("feed", 1),
    ]


def test_a_field_read_too_early_names_the_stage_that_fills_it():
    lab = noisy_lab()
    step = lab.advance("feed")
    for stage in STAGES[1:]:
        for field in FIELDS[stage]:
            with refused(field, stage, kind=AttributeError):
                getattr(step, field)
        assert lab.advance() is step


def test_what_was_read_is_never_changed_by_later_stages_or_steps():
    lab, seen = fitted(noisy_lab(), 1), []
    for stage in STAGES:
        step = lab.advance(stage)
        seen += [(name, getattr(step, name), frozen(getattr(step, name))) for name in FIELDS[stage]]
    fitted(lab, 4).rewind(1)
    for name, value, then in seen:
        assert frozen(value) == then == frozen(getattr(step, name)), name


def test_steps_kept_by_a_watcher_a_breakpoint_or_a_trace_keep_their_values():
    stepped, lab, watched, tested = noisy_lab(), noisy_lab(), [], []
    expected = [frozen(stepped.step().gradients) for _ in range(4)]
    lab.watch("backward", watched.append)
    lab.fit(steps=4, until=tested.append, progress=False)
    for steps in (watched, tested, lab.trace(lambda step: step)):
        assert [frozen(step.gradients) for step in steps] == expected


def test_the_fields_hold_what_torch_computes():
    lab, model = plain_lab(), network(torch.float64)
    step = lab.step()
    x, y = lab.data.x[:8], lab.data.y[:8]
    hidden = model[:2](x)
    hidden.retain_grad()
    losses = F.cross_entropy(model[2](hidden), y, reduction="none")
    losses.mean().backward()
    assert (step.iteration, step.epoch, step.training, step.lr) == (0, 0, True, 0.1)
    assert step.model is lab.model and step.indices.tolist() == list(range(8))
    assert_values(step.inputs, x)
    assert_values(step.activations["1"], hidden)
    assert_values(step.activation_gradients["1"], hidden.grad)
    assert_values(step.losses["output"], losses)
    for name, weight in model.named_parameters():
        for unchanged in (step.gradients, step.clipped, step.regularized):
            assert_values(unchanged[name], weight.grad)
        assert_values(step.decayed[name], 0.1 * weight.grad)
        assert torch.equal(step.changes[name], lab.model.get_parameter(name) - weight)


def test_an_in_place_activation_does_not_rewrite_the_layer_before_it():
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 3), nn.ReLU(inplace=True))).double()
    step = plain_lab(model).advance("backward")
    before_relu = model[0](step.inputs)
    assert_values(step.activations["0"], before_relu)
    assert not step.activation_gradients["0"][before_relu < 0].any()


@pytest.mark.parametrize("how", ["in place", "by entry", "by field"])
@pytest.mark.parametrize("stage", PER_PARAMETER)
def test_the_next_stage_receives_an_edit(stage, how):
    lab = plain_lab()
    step, field = lab.advance(stage), FIELDS[stage][0]
    values, zeros = getattr(step, field), torch.zeros(3, dtype=torch.float64)
    if how == "in place":
        values["2.bias"].zero_()
    elif how == "by entry":
        values["2.bias"] = zeros
    else:
        setattr(step, field, {**values, "2.bias": zeros})
    lab.step()
    expected = weights_of(fitted(plain_lab(), 1).model)
    assert_weights(lab.model, {**expected, "2.bias": network(torch.float64)[2].bias})


def test_an_edit_of_the_wrong_shape_is_refused_not_broadcast():
    lab = plain_lab()
    with refused("0.weight", (4,), (5, 4)):
        lab.advance("backward").gradients["0.weight"] = torch.zeros(4)
        lab.step()
    assert_weights(lab.model, network(torch.float64))


def test_editing_a_batch_never_touches_the_users_data():
    x, y = points(dtype=torch.float64)
    lab = plain_lab(data=lk.Data(x, y, batch_size=8, shuffle=False))
    step = lab.advance("feed")
    step.inputs.zero_()
    step.targets["output"].fill_(2)
    expected = F.cross_entropy(lab.model(0 * x[:8]), torch.full((8,), 2))
    assert_values(lab.step().loss, expected)
    torch.testing.assert_close((x, y), points(dtype=torch.float64))
    fitted(lab, 2)
    assert torch.equal(lab.step().inputs, x[:8])


@pytest.mark.parametrize("stage, field", [("forward", "outputs"), ("loss", "losses")])
def test_elements_edited_before_backward_count_as_constants(stage, field):
    model = network(torch.float64).append(nn.Tanh())  # tanh's backward needs its own output
    lab = plain_lab(model)
    x, y = lab.data.x[:8], lab.data.y[:8]
    rest = F.cross_entropy(model(x[1:]), y[1:], reduction="sum") / 8
    expected = torch.autograd.grad(rest, model[0].weight)[0]
    getattr(lab.advance(stage), field)["output"][0] *= 3
    assert_values(lab.step().gradients["0.weight"], expected)


def test_a_replaced_stage_runs_under_fit_and_step_alike():
    def signs(step):
        step.clipped = {name: gradient.sign() for name, gradient in step.gradients.items()}

    labs = [plain_lab(), plain_lab()]
    for lab in labs:
        lab.stages["clip"] = signs
    fitted(labs[0], 1)
    assert_values(labs[1].step().changes["2.bias"].abs(), [0.1] * 3)
    assert_same_run(*labs)


def test_an_added_stage_runs_in_evaluation_too_and_replaces_its_namesake():
    lab, modes = plain_lab(), []
    for _ in range(2):

        def blank(step):
            modes.append(step.training)
            step.inputs = 0 * step.inputs

        lab.stages.insert_after("feed", blank)
    assert list(lab.stages) == ["feed", "blank", *STAGES[1:]]
    assert not lab.step().gradients["0.weight"].any()
    lab.evaluate(lk.Data(*points(4)))
    assert modes == [True, False]


def test_a_stage_that_writes_in_place_spares_the_users_data():
    def double(step):
        step.inputs.mul_(2)

    lab = plain_lab()
    lab.stages.insert_after("feed", double)
    fitted(lab, 4).evaluate(lab.data)
    assert torch.equal(lab.data.x, points(dtype=torch.float64)[0])


@pytest.mark.parametrize(
    "call",
    [
        lambda lab: lab.advance("backwards"),
        lambda lab: lab.watch("backwards", print),
        lambda lab: lab.stages.insert_after("backwards", print),
        lambda lab: lab.stages.__setitem__("backwards", print),
    ],
)
def test_an_unknown_stage_lists_the_known_ones(call):
    with refused("backwards", "regularize", kind=(ValueError, KeyError)):
        call(plain_lab())


@pytest.mark.parametrize("stage", STAGES)
def test_displays_are_stable_and_keep_names_as_text(stage):
    def texts():
        model = nn.Sequential()
        model.add_module("<img src=x>", network())
        lab = noisy_lab(model)
        step = lab.advance(stage)
        shown = [step, step.explain(stage), lab.blocks]
        assert not any("<img" in each._repr_html_() for each in shown)
        return [repr(each) for each in (*shown, lab, lab.stages, lab.history, lab.data)]

    first = texts()
    assert first == texts()
    assert not re.search("0x[0-9a-f]{6}", "".join(first))
