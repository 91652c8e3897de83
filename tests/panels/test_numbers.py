"""The numbers behind each panel, against plain torch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import labkit as lk
from labkit.charts import Band, Bars, Image, Line, Points, Text
from labkit.panels import PANELS
from tests.panels import labs
from tests.panels.labs import chart_of, marks_of, trained

STEPS, RATE, LIMIT, L2, DECAY = 6, 0.1, 0.45, 0.01, 0.05
LINEAR = {"0 Linear": 0, "2 Linear": 2, "4 Linear": 4}
LAYERS = ["0 Linear", "1 ReLU", "2 Linear", "3 Tanh", "4 Linear"]


def close(found, expected, atol=1e-6):
    np.testing.assert_allclose(found, torch.as_tensor(expected).detach(), rtol=1e-4, atol=atol)


def norm(*tensors):
    return float(torch.cat([tensor.detach().flatten() for tensor in tensors]).norm())


def by_hand(model, batches):
    """SGD with momentum, clipping, L2 and decay. Everything that a panel shows of each step."""
    velocity, records = {name: 0 for name, _ in model.named_parameters()}, []
    for x, y in batches:
        outputs = [x]
        for layer in model:
            outputs.append(layer(outputs[-1]))
            outputs[-1].retain_grad()
        model.zero_grad()
        F.cross_entropy(outputs[-1], y).backward()
        step = {
            "outputs": [h.detach() for h in outputs[1:]],
            "signals": [h.grad for h in outputs[1:]],
        }
        step["weights"] = weights = {n: p.detach().clone() for n, p in model.named_parameters()}
        step["raw"] = {n: p.grad.clone() for n, p in model.named_parameters()}
        factor = min(1, LIMIT / norm(*step["raw"].values()))
        step["gradient"] = {n: g * factor for n, g in step["raw"].items()}
        step["penalty"] = {n: L2 * w * (w.ndim > 1) for n, w in weights.items()}
        velocity = {
            n: 0.9 * v + step["gradient"][n] + step["penalty"][n] for n, v in velocity.items()
        }
        step["update"] = {n: RATE * v for n, v in velocity.items()}
        step["decay"] = {n: RATE * DECAY * w * (w.ndim > 1) for n, w in weights.items()}
        for name, parameter in model.named_parameters():
            parameter.data -= step["update"][name] + step["decay"][name]
        records.append(step)
    return records


def of_layer(field, number):
    return norm(field[f"{number}.weight"], field[f"{number}.bias"])


@pytest.fixture(scope="module")
def run():
    torch.manual_seed(0)
    model = labs.network()
    model[0].bias.data[:2], model[2].bias.data[0] = -50, 9  # two dead units, one saturated
    batches = [(x, x[:, :3].argmax(1)) for x in torch.randn(STEPS + 1, 8, 4)]
    records = by_hand(copy.deepcopy(model), batches)
    lab = labs.classifier(
        batches,
        model,
        updater=lk.SGD(RATE, momentum=0.9),
        clip=lk.Clip(norm=LIMIT),
        regularization=[lk.L2(L2), lk.WeightDecay(DECAY)],
    )
    lab.fit(steps=STEPS, progress=False)
    return lab, records


def shown(chart, label=""):
    """A series of a chart with a row for each layer, whether it is drawn as bars or as dots."""
    [mark] = marks_of(chart, Bars | Points, label)
    return mark.heights if isinstance(mark, Bars) else mark.x


def line(chart, label):
    [mark] = marks_of(chart, Line, label)
    assert mark.x.tolist() == list(range(STEPS + 1))
    return mark.y


def test_activations(run):
    lab, records = run
    ridges, spread, stuck = PANELS["activations"](lab)
    outputs = records[-1]["outputs"]
    assert list(spread.y_ticks.values()) == LAYERS
    close(shown(spread, "standard deviation"), [h.std(correction=0) for h in outputs])
    close(shown(spread, "size of the mean"), [h.mean().abs() for h in outputs])  # a log axis
    close(shown(stuck, "dead units"), [100 * 2 / 6])
    close(shown(stuck, "saturated values"), [100 * (outputs[3].abs() > 0.97).float().mean()])
    width = float(max(h.max() for h in outputs) - min(h.min() for h in outputs)) / 48
    for ridge, h in zip(marks_of(ridges, Band), outputs, strict=True):
        close(ridge.x[[0, -1]], [h.min(), h.max()], atol=1.5 * width)


def test_activation_history(run):
    lab, records = run
    charts = {chart.title: chart for chart in PANELS["activation_history"](lab)}
    for number, name in enumerate(LAYERS):
        outputs = [step["outputs"][number] for step in records]
        close(line(charts["Mean"], name), [h.mean() for h in outputs])
        close(line(charts["Standard deviation"], name), [h.std(correction=0) for h in outputs])
    dead = [100 * (step["outputs"][1] == 0).all(0).float().mean() for step in records]
    close(line(charts["Dead or saturated"], "1 ReLU"), dead)
    [heat] = marks_of(charts["3 Tanh"], Image)
    for column, step in ((0, records[0]), (-1, records[-1])):
        counts = heat.values[:, column] ** 2
        below = np.histogram(step["outputs"][3], 48, heat.y)[0].cumsum() / 48
        close(counts.cumsum() / counts.sum(), below, atol=0.07)


def test_gradients(run):
    lab, records = run
    now, sizes, course = PANELS["gradients"](lab)
    close(shown(now), [of_layer(records[-1]["raw"], number) for number in LINEAR.values()])
    for name, number in LINEAR.items():
        close(line(course, name), [of_layer(step["raw"], number) for step in records])
    largest = max(float(g.abs().max()) for g in records[-1]["raw"].values())
    close(max(ridge.x[-1] for ridge in marks_of(sizes, Band)), largest)


def test_activation_gradients(run):
    lab, records = run
    now, _, course = PANELS["activation_gradients"](lab)
    close(shown(now), [norm(signal) for signal in records[-1]["signals"]])
    close(line(course, "1 ReLU"), [norm(step["signals"][1]) for step in records])


def test_clipping(run):
    lab, records = run
    norms, often, _ = PANELS["clipping"](lab)
    before = np.array([norm(*step["raw"].values()) for step in records])
    bitten = np.flatnonzero(before > LIMIT)
    assert 0 < len(bitten) < len(before)
    close(line(norms, "before"), before)
    close(line(norms, "after"), before.clip(max=LIMIT))
    assert marks_of(norms, Points, "clipped")[0].x.tolist() == bitten.tolist()
    close(marks_of(often, Bars)[0].heights, 100.0 * (before > LIMIT))


def test_sizes(run):
    lab, records = run
    now, course = PANELS["sizes"](lab)
    for part in ("gradient", "penalty", "update", "decay"):
        close(shown(now, part), [of_layer(records[-1][part], n) for n in LINEAR.values()])
        close(line(course, part), [norm(*step[part].values()) for step in records])


def test_updater_state(run):
    lab, records = run
    count = sum(parameter.numel() for parameter in lab.model.parameters())
    expected = [norm(*step["update"].values()) / RATE / count**0.5 for step in records]
    close(line(PANELS["updater_state"](lab)[-1], "velocity"), expected)


def test_weights_and_their_update_ratio(run):
    lab, records = run
    now, course = PANELS["update_ratio"](lab)
    for row, (name, number) in enumerate(LINEAR.items()):
        key = f"{number}.weight"
        ratios = [
            norm(s["update"][key] + s["decay"][key]) / norm(s["weights"][key]) for s in records
        ]
        close(line(course, name), ratios)
        close(shown(now)[row], ratios[-1])
        spreads = [step["weights"][key].std(correction=0) for step in records]
        close(line(PANELS["weights"](lab)[1], name), spreads)


def test_blocks():
    places, counts = PANELS["blocks"](trained(labs.two_heads, steps=3))
    [adam], [sgd] = (
        marks_of(places, Bars, name) for name in ("0: Adam(0.001)", "1: SGD(0.1, momentum=0.9)")
    )
    assert (adam.base.tolist(), adam.heights.tolist()) == ([0, 24, 42], [24, 18, 6])
    assert (sgd.base.tolist(), sgd.names) == ([48, 54, 57], ["body.bias", "kind.bias", "size.bias"])
    assert {count for bars in counts.marks for count in bars.heights} == {3}


def test_average():
    torch.manual_seed(0)
    lab = labs.classifier(average=lk.Average(1), updater=lk.SGD(0.5))
    x, y = lab.data.validation.x, lab.data.validation.y
    states = [copy.deepcopy(lab.model.state_dict())]
    for _ in range(4):
        lab.step()
        states.append(copy.deepcopy(lab.model.state_dict()))

    def loss(some):
        mean = {key: sum(state[key] for state in some) / len(some) for key in some[0]}
        return F.cross_entropy(torch.func.functional_call(lab.model, mean, x), y).item()

    chart = PANELS["average"](lab)[0]
    close(marks_of(chart, Line, "raw")[0].y, [loss([state]) for state in states[1:]])
    close(marks_of(chart, Line, "averaged")[0].y, [loss(states[: n + 1]) for n in range(1, 5)])


def test_the_batch_and_its_feature_maps():
    lab = trained(labs.pictures, steps=1)
    lab.data.classes = ["cat", "dog", "$x$"]
    step = lab.advance("forward")
    pictures, targets = PANELS["batch"](lab)
    close([image.values for image in marks_of(pictures, Image)], step.inputs[:, 0])
    labels = step.targets["output"]
    assert marks_of(pictures, Text)[0].texts == [lab.data.classes[label] for label in labels]
    close(targets.marks[0].heights, labels.bincount(minlength=3))
    sheet = chart_of(lab, "feature_maps", "0 Conv2d").marks[0].values
    close(sheet[:16:4, 17:33:4], lab.model[0](step.inputs)[0, 1])  # cells are 4 wide, gaps 1


def test_rows_carry_the_names_of_their_features_and_show_an_edit():
    lab = labs.classifier()
    lab.data.features = list("abcd")
    step = lab.advance("feed")
    step.inputs[0] = 7
    rows = PANELS["batch"](lab)[0]
    assert list(rows.x_ticks.values()) == list("abcd")
    close(rows.marks[0].values, step.inputs)


def test_tokens_are_written_exactly_and_targets_by_name():
    data = lk.Data(torch.tensor([[20_001, 7]]), torch.tensor([[1, 0]]), mask=torch.tensor([[1, 0]]))
    data.classes = ["noun", "verb"]
    inputs, targets, _ = PANELS["batch"](lk.Lab(nn.Embedding(20_002, 2), data, loss="crossentropy"))
    assert marks_of(inputs, Text)[0].texts == ["20001", "7"]
    assert marks_of(targets, Text)[0].texts == ["verb"]


def test_sample_losses_before_and_after_weighting():
    lab = trained(labs.two_heads, steps=2)
    step = lab.peek()
    outputs, y = lab.model(**step.inputs), step.targets
    raw = F.cross_entropy(outputs["kind"], y["kind"], reduction="none")
    order, weights = raw.argsort(descending=True), torch.where(y["kind"] == 0, 3.0, 1.0)
    kind, *_, parts = PANELS["sample_losses"](lab)
    close(marks_of(kind, Bars)[0].heights, raw[order])
    close(marks_of(kind, Points)[0].y, (raw * weights)[order])
    size = F.mse_loss(outputs["size"][:, 0], y["size"]).item()
    assert list(parts.y_ticks.values()) == ["kind", "size", "calm", "penalty"]
    close([shown(parts, "alone")[1], shown(parts, "with its weight")[1]], [size, size / 4])
    close(shown(parts, "with its weight").sum(), step.loss)


def test_positions_and_a_confusion_matrix_leave_out_what_is_masked():
    lab = trained(labs.sequences, steps=2)
    step = lab.peek()
    mask = step.masks["output"].bool()
    losses = F.cross_entropy(lab.model(step.inputs).mT, step.targets["output"], reduction="none")
    heat, mean = PANELS["positions"](lab)
    assert np.array_equal(np.isnan(heat.marks[0].values), mask) and not mask.all()
    close(heat.marks[1].values, losses.where(mask, torch.nan))
    close(mean.marks[0].y, (losses * mask).sum(0) / mask.sum(0))
    held = lab.data.validation
    expected = torch.zeros(5, 5)
    for true, predicted in zip(held.y[held.mask], lab.model(held.x).argmax(-1)[held.mask]):
        expected[true, predicted] += 1
    close(np.nan_to_num(PANELS["confusion"](lab)[0].marks[0].values), expected)


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        ("crossentropy", 2),
        ("binary_crossentropy", 1),
        ("hinge", 1),
        (lambda scores, y: F.cross_entropy(scores, y, reduction="none"), 2),
    ],
)
def test_confusion_and_boundary_see_what_a_stage_does_to_the_inputs(loss, outputs):
    torch.manual_seed(0)
    x, model = torch.randn(60, 2), nn.Linear(2, outputs)
    lab = lk.Lab(model, lk.Data(x, (x[:, 0] > 0).long(), validation=0.5), loss=loss)
    lab.stages.insert_after("feed", lambda step: step.inputs.mul_(-3) is None or None)

    def chance(points):
        scores = model(-3 * points)
        return scores.softmax(1)[:, 1] if outputs == 2 else scores.sigmoid()[:, 0]

    held = lab.data.validation
    cells = 2 * held.y + (chance(held.x) > 0.5)
    matrix = np.nan_to_num(PANELS["confusion"](lab)[0].marks[0].values)
    close(matrix.ravel(), cells.bincount(minlength=4))
    [chart] = PANELS["boundary"](lab)
    heat = chart.marks[0]
    across, up = (np.linspace(*ends, 2 * 96 + 1)[1::2] for ends in (heat.x, heat.y))
    point = torch.tensor([[across[70], up[9]]], dtype=torch.float32)
    close(heat.values[9, 70], 1 - 2 * chance(point)[0], atol=1e-5)
    close(np.sort(marks_of(chart, Points, "1")[0].x), lab.data.x[lab.data.y == 1, 0].sort().values)


def test_many_classes_are_pooled_without_counting_their_mix_ups_as_right():
    y = torch.arange(40).repeat(2)
    model = lk.Model(lambda x, scale: x * scale, scale=torch.ones(()))
    scores = F.one_hot(torch.where(y < 35, y, 74 - y), 40).float()  # 35 and 39, 36 and 38 swap
    matrix, recall = PANELS["confusion"](lk.Lab(model, lk.Data(scores, y), loss="crossentropy"))
    assert matrix.marks[0].values.shape == (30, 30) and matrix.note.startswith("90.0% right")
    close(recall.marks[0].heights, [100] * 29 + [100 * 7 / 11])


def test_predictions_and_the_worst_samples():
    lab = trained(labs.regression, steps=2)
    x, y = lab.data.x, lab.data.y
    predicted = lab.model(x)[:, 0].detach()
    dots = marks_of(PANELS["predictions"](lab)[0], Points)[0]
    close(dots.y[dots.x.argsort()], predicted[y.argsort()])
    worst = (predicted - y).square().topk(12)
    [bars] = PANELS["worst_samples"](lab)[0].marks
    close(bars.heights, worst.values)
    assert [name.split(":")[0] for name in bars.names] == [f"row {row}" for row in worst.indices]


def test_a_tables_predictions_are_in_its_own_units():
    import pandas as pd

    table = pd.DataFrame({"size": np.linspace(0, 1, 30), "price": np.linspace(500, 900, 30)})
    data = lk.Data.from_table(table, "price")
    lab = lk.Lab(nn.Linear(1, 1), data, loss="mse")
    chart = PANELS["predictions"](lab)[0]
    [dots], held = marks_of(chart, Points), data.validation.table.sort_values("price")
    assert chart.x == "true price"
    close(np.sort(dots.x), held["price"].tolist())
    close(dots.y[dots.x.argsort()], np.array(lab.predict(held)))
