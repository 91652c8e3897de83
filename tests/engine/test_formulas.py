"""Each displayed formula, read as arithmetic, gives what torch gives and what the lab computes."""

import itertools
import re

import pytest
import torch
from torch import nn

import labkit as lk

FUNCTIONS = {
    "sqrt": torch.sqrt,
    "sign": torch.sign,
    "abs": torch.abs,
    "sum": torch.sum,
    "clamp": torch.clamp,
    "max": torch.maximum,
    "min": min,
}
TOKEN = re.compile(r"\d+\.?\d*(?:e[-+]?\d+)?|\w+|\S")


def value_of(text, names):
    """A space between two values multiplies them, and `a if x = 1, else b` chooses."""
    if choice := re.fullmatch(r"(.+?) if (\w+) = (\d+), else (.+)", text):
        return value_of(choice[1] if names[choice[2]] == int(choice[3]) else choice[4], names)
    code, after_value = "", False
    for token in TOKEN.findall(text):
        if after_value and (token[0].isalnum() or token == "("):
            code += "*"
        code += "**" if token == "^" else token
        after_value = token == ")" or (token[0].isalnum() and token not in FUNCTIONS)
    return eval(code, dict(FUNCTIONS), names)


def evaluate(part, names):
    assert "; ".join(part.formula.splitlines()) in repr(part)
    for line in part.formula.splitlines():
        name, text = line.removesuffix(" after update k").split(" = ", 1)
        names[name] = value_of(re.sub(r"norm of g over the (\w+)", r"norm_\1", text), names)
    return names


def build(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    x = torch.randn(32, 3, dtype=torch.float64)
    return lk.Lab(model, lk.Data(x, 3 * x.sum(1), batch_size=4), loss="mse", **settings)


def walk(lab, steps=8):
    """For each step: the parameters before it, and plain torch's gradients for its batch."""
    for _ in range(steps):
        batch, own = lab.peek(), dict(lab.model.named_parameters())
        outputs = lab.model(batch.inputs).flatten()
        loss = nn.functional.mse_loss(outputs, batch.targets["output"].flatten())
        gradients = dict(zip(own, torch.autograd.grad(loss, list(own.values()))))
        before = {name: parameter.detach().clone() for name, parameter in own.items()}
        yield before, gradients, lab.step()


def pausing(iteration, epoch):
    return 0.0 if iteration in (2, 3) else 0.8


def late(iteration, epoch):
    return 0.0 if iteration in (0, 1, 4) else 0.8


OPTIONS = {
    "SGD": {"momentum": [0, 0.8, pausing, late], "dampening": [0, 0.3], "nesterov": [False, True]},
    "Adam": {"betas": [(0.5, 0.3)], "eps": [0.01], "amsgrad": [False, True]},
    "Adagrad": {"lr_decay": [0, 0.2], "initial_accumulator_value": [0, 2.0], "eps": [0.01]},
    "Adadelta": {"rho": [0.7], "eps": [0.01]},
    "RMSprop": {
        "alpha": [0.7],
        "eps": [0.01],
        "momentum": [0, 0.8, pausing],
        "centered": [False, True],
    },
}
UPDATERS = [
    (name, options)
    for name, grid in OPTIONS.items()
    for values in itertools.product([0.02], [False, True], *grid.values())
    for options in [dict(zip(["lr", "maximize", *grid], values))]
    if not options.get("nesterov")
    or (options["momentum"] not in (0, late) and not options["dampening"])
]


@pytest.mark.parametrize("name, options", UPDATERS)
def test_an_updaters_formula(name, options):
    def options_at(iteration):
        return {key: v(iteration, 0) if callable(v) else v for key, v in options.items()}

    updater = getattr(lk, name)(**options)
    assert set(options) == set(updater.options)
    lab = build(updater=updater)
    weight = lab.model[0].weight.detach().clone()
    optimizer = getattr(torch.optim, name)([weight], **options_at(0))
    names = {key: torch.zeros_like(weight) for key in updater.state}
    names |= dict(zip(["beta1", "beta2"], options.get("betas", ())))
    for iteration, (before, gradients, _) in enumerate(walk(lab)):
        weight.grad = gradients["0.weight"]
        names |= options_at(iteration) | {"g": weight.grad.clone(), "t": iteration + 1}
        optimizer.param_groups[0].update(options_at(iteration))
        optimizer.step()
        shown = before["0.weight"] - evaluate(updater, names)["u"]
        torch.testing.assert_close(shown, weight)
        torch.testing.assert_close(shown, lab.model[0].weight.detach())
    assigned = {line.split()[0] for line in updater.formula.splitlines()}
    assert assigned - {"g", "d", "u"} == set(updater.state)


@pytest.mark.parametrize(
    "part, penalty",
    [(lk.L1(0.3), lambda p: p.abs().sum()), (lk.L2(0.3), lambda p: p.norm() ** 2 / 2)],
)
def test_a_penaltys_formula(part, penalty):
    lab = build(updater=lk.SGD(0.02), regularization=type(part)(0.3, on="0.weight"))
    for before, gradients, step in walk(lab):
        p, g = before["0.weight"], gradients["0.weight"]
        shown = evaluate(part, {"p": p, "g": g, "k": 0.3})
        torch.testing.assert_close(shown["g"], g + 0.3 * torch.func.grad(penalty)(p))
        torch.testing.assert_close(p - 0.02 * shown["g"], lab.model[0].weight.detach())
        assert float(shown["penalty"]) == pytest.approx(float(0.3 * penalty(p)))
        assert float(shown["penalty"]) == pytest.approx(float(step.penalty))


@pytest.mark.parametrize("apply_lr", [True, False])
def test_the_formula_of_weight_decay(apply_lr):
    part = lk.WeightDecay(0.3, apply_lr=apply_lr)
    lab = build(updater=lk.SGD(0.02), regularization=part)
    for before, gradients, _ in walk(lab):
        p, g = before["0.weight"], gradients["0.weight"]
        shown = p - evaluate(part, {"p": p, "u": 0.02 * g, "k": 0.3, "lr": 0.02})["u"]
        torch.testing.assert_close(shown, lab.model[0].weight.detach())
        p.grad = g
        torch.optim.SGD([p], 0.02, weight_decay=0.3 if apply_lr else 0.3 / 0.02).step()
        torch.testing.assert_close(shown, p)


SCOPES = {"model": "", "layer": "0.", "parameter": "0.weight"}
CLIPS = [lk.Clip(norm=norm, per=per) for norm in (0.123456789, 1e3) for per in SCOPES]
CLIPS += [lk.Clip(value=0.123456789), *(lk.Normalize(per) for per in SCOPES)]


@pytest.mark.parametrize("part", CLIPS, ids=repr)
def test_the_formula_of_clipping(part):
    lab = build(updater=lk.SGD(0.02), clip=part)
    for before, gradients, _ in walk(lab):
        names = {"g": gradients["0.weight"]}
        for per, start in SCOPES.items():
            chosen = [g.flatten() for name, g in gradients.items() if name.startswith(start)]
            names[f"norm_{per}"] = torch.cat(chosen).norm()
        moved = (before["0.weight"] - lab.model[0].weight.detach()) / 0.02
        torch.testing.assert_close(evaluate(part, names)["g"], moved, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("decay", [0, 0.3123456789, 0.9999999, 1])
def test_the_formula_of_averaging(decay):
    part = lk.Average(decay)
    lab = build(updater=lk.SGD(0.02), average=part)
    states = {n: {"average": p.detach().clone()} for n, p in lab.model.named_parameters()}
    x = torch.eye(3, dtype=torch.float64)
    for k in range(1, 9):
        lab.step()
        for name, parameter in lab.model.named_parameters():
            states[name] = evaluate(part, states[name] | {"p": parameter.detach(), "k": k})
        averages = {name: state["average"] for name, state in states.items()}
        shown = torch.func.functional_call(lab.model, averages, x)
        torch.testing.assert_close(lab.predict(x), shown, rtol=1e-10, atol=1e-12)
