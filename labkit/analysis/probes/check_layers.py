"""Faults inside the layers. There from the start, each is a cause; later, it is a symptom."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from labkit.analysis.probes.case import DOING_WELL, Case, Reading
from labkit.analysis.probes.findings import Finding, number
from labkit.analysis.probes.layers import layer_of, norm
from labkit.analysis.probes.units import FLAT_BEYOND, OFF_BELOW, Units
from labkit.charts import Bars, Chart, Image, Line, Points, Rule
from labkit.data.trees import leaves
from labkit.engine.clipping import Clip

VANISHED, EXPLODED = 1e-3, 300  # for `Reading.gains`, which in a healthy network lie near 1
MIN_SAMPLES = 16  # on fewer, a healthy unit may be off by chance

LayerCheck = Callable[[Case, Reading, bool], Finding | None]  # the flag asks for a severe case only


def at_start_and_now(find: LayerCheck) -> Callable[[Case], Iterator[Finding]]:
    """Apply a check to the start and the present. What a run has overcome is no finding."""

    def check(case: Case) -> Iterator[Finding]:
        start, now = case.start, case.now
        untrained = start is not None and not start.skill() > DOING_WELL
        early = find(case, start, False) if start and untrained else None
        late = None
        if math.isfinite(now.loss) and not (now is start and untrained):
            late = find(case, now, case.doing_well and not early)
        if late and not early:
            late._rank = f"later {late.code}"
        elif early and not late and now is not start:
            early.message = f"At the start: {early.message}"
        if finding := late or (None if case.doing_well else early):
            if finding.code not in ("dead-units", "saturated-units"):  # those count over the rows
                at_present = late is not None or now is start
                finding._certain = at_present and not (now.skill() > 0.1 or case.doing_well)
            yield finding

    check.__name__ = find.__name__
    return check


@at_start_and_now
def identical_units(case: Case, reading: Reading, severe: bool) -> Finding | None:
    """Find units with equal weights. Zeros get a trial, as training may tell them apart."""
    modules, last = dict(case.box.model.named_modules()), list(reading.gains)[-1:]
    for name, weight in reading.weights.items():
        module = modules.get(name.rpartition(".")[0])
        if weight.ndim < 2 or name in last or isinstance(module, nn.Embedding | nn.LayerNorm):
            continue
        case.box.check()
        either = not type(module).__module__.startswith("torch.nn")  # a bare x @ W has columns
        if (copies := _copies(weight, either)) <= 0.5:
            continue
        if not weight.any():
            if case.doing_well or not case.may_try():
                continue
            later = case.trial(reading).from_zero.get(name)
            if later is None or _copies(later, either) <= 0.5:
                continue
        message = (
            f"{copies:.0%} of the units in {name!r} have the same weights as another. Units that "
            "compute the same get the same gradient, so the layer acts like a much narrower one."
        )
        advice = "Start the weights at random, as torch's layers do by default."
        image = Image(weight.flatten(1).real, scale="diverging", label="weight")
        chart = Chart(f"Weights of {name}", image, x="input", y="unit")
        evidence = {"parameter": name, "share": copies}
        return Finding("identical-units", _layer(name), message, advice, evidence, chart)
    return None


def _copies(weight: Tensor, either: bool) -> float:
    """The share of the rows, or else of the columns, that are all but equal to another."""
    rows = weight.flatten(1)[:512, :512].real.cpu().double()
    if len(rows) < 2 or (rows.shape[1] < 2 and either):
        return 0
    close = torch.cdist(rows, rows) <= (1e-3 if rows.shape[1] > 2 else 1e-6) * rows.norm(dim=1)
    share = (close.sum(1) > 1).double().mean().item()
    return max(share, _copies(rows.T, False)) if either and weight.ndim == 2 else share


@at_start_and_now
def dead_units(case: Case, reading: Reading, severe: bool) -> Finding | None:
    """Find units that are always off, beyond the half of a layer that may be so by chance."""
    layers = [u for u in reading.listener.units.values() if u.kind in OFF_BELOW]
    layers = [u for u in layers if u.count >= MIN_SAMPLES * len(u.peaks)]
    severe = severe and not (killed_by_rate(case) and reading is case.now)

    def is_dead(units: Units) -> bool:
        limit = min(0.5 + 1.25 / math.sqrt(len(units.peaks)), 0.99)
        return units.dead > max(limit, 0.9 if severe else 0.6)

    if (units := next(filter(is_dead, layers), None)) is None:
        return None
    message = (
        f"{units.dead:.0%} of the {len(units.peaks)} units in {units.where} are off for every "
        "sample. No gradient passes them, so they stay off."
    )
    advice = "Start biases at zero, lower the rate, or use nn.LeakyReLU or a normalization layer."
    peaks = units.peaks.sort(descending=True).values
    marks = Points(range(len(peaks)), peaks), Rule(y=OFF_BELOW[units.kind], label="off below")
    chart = Chart("Largest input of each unit", *marks, x="unit, sorted", y="input")
    evidence = {"layer": units.layer, "share": units.dead}
    return Finding("dead-units", units.where, message, advice, evidence, chart)


def killed_by_rate(case: Case) -> bool:
    """Whether most of a layer has died, which a tenth of the rate spares at no cost in loss."""
    before, now = case.origin.listener.dead, case.now.listener.dead
    died = [key for key, share in now.items() if share > max(0.5, before.get(key, 1) + 0.3)]
    if not (died and case.lr and case.may_try()):
        return False
    own, lower = case.trial(case.origin), case.trial(case.origin, 0.1)
    spared = any(lower.dead.get(key, 1) < own.dead.get(key, 0) - 0.25 for key in died)
    return spared and lower.final < own.final


@at_start_and_now
def saturated_units(case: Case, reading: Reading, severe: bool) -> Finding | None:
    """Find units in their flat ends. Training drives a tanh there, so later more is allowed."""
    layers = [u for u in reading.listener.units.values() if u.kind in FLAT_BEYOND and u.hidden]
    limit = 0.95 if severe else 0.7 if reading.skill() > 0.1 and reading is not case.start else 0.5
    if (units := next((each for each in layers if each.saturated > limit), None)) is None:
        return None
    message = (
        f"{units.saturated:.0%} of the values in {units.where} lie in its flat ends, where almost "
        "no gradient passes."
    )
    advice = "Make the weights or the inputs before it smaller, or normalize there."
    names = [each.layer or str(place) for place, each in enumerate(layers)]
    marks = (
        Bars(names, [each.saturated for each in layers], width=0.5),
        Rule(y=limit, label="limit"),
    )
    chart = Chart("Saturated values", *marks, x="layer", y="share", y_range=(0, 1))
    evidence = {"layer": units.layer, "share": units.saturated}
    return Finding("saturated-units", units.where, message, advice, evidence, chart)


@at_start_and_now
def vanishing_gradients(case: Case, reading: Reading, severe: bool) -> Finding | None:
    gains = reading.gains
    if severe or len(gains) < 2:
        return None
    start = case.start or reading
    if any(not weight.any() for weight in start.weights.values() if weight.ndim > 1):
        return None  # a layer that starts at zero holds the gradient back only for a while
    first = next(iter(gains))
    gain = max(size for name, size in gains.items() if _layer(name) == _layer(first))
    if not 0 < gain < VANISHED * min(1, _target_size(reading)):
        return None
    message = (
        f"A gradient of size 1 at the outputs has shrunk to {gain:.0e} when it reaches {first!r}, "
        "so the first layers hardly learn."
    )
    advice = "Use ReLU with He's initialization, normalization layers, or residual connections."
    evidence = {"gains": gains}
    return Finding("vanishing-gradients", _layer(first), message, advice, evidence, _gains(gains))


@at_start_and_now
def exploding_gradients(case: Case, reading: Reading, severe: bool) -> Finding | None:
    """Find gradients that grow with depth. A large last layer shows as the initial loss."""
    gains = {name: math.inf if math.isnan(g) else g for name, g in reading.gains.items()}
    if (
        severe
        or len(gains) < 2
        or not all(x.isfinite().all() for x in leaves(reading.steps[0].inputs))
    ):
        return None
    *inner, last = gains
    weight = reading.weights[last]
    own = max(1, norm(weight) / math.sqrt(min(weight.shape[0], weight[0].numel())))
    growth = max(gains[last], *(gains[name] / own for name in inner))
    if not growth > EXPLODED * max(1, _target_size(reading)):
        return None
    fed = (x.nan_to_num(0, 0, 0) for x in reading.listener.inputs.values() if x is not None)
    if growth == math.inf and max(map(norm, (x * 1.0 for x in fed)), default=0) < 1e12:
        return None  # no overflow, but something like the root of a negative number
    worst = max(gains, key=gains.__getitem__)
    message = (
        f"A gradient of size 1 at the outputs has grown to {number(gains[worst])} when it reaches "
        f"{worst!r}, so any step that moves the rest throws this layer far off."
    )
    advice = (
        "Make the initial weights smaller, or add normalization layers. Clipping limits the harm."
    )
    where, evidence, chart = _layer(worst), {"gains": reading.gains}, _gains(gains)
    fix = {} if case.settings["clip"] else {"clip": Clip(norm=1.0)}
    rank = "" if growth > 30 * EXPLODED else "steep gradients"
    return Finding(
        "exploding-gradients", where, message, advice, evidence, chart, fix=fix, _rank=rank
    )


def forgetting(case: Case) -> Iterator[Finding]:
    """Find gradients that vanish through time, in a stuck run: healthy runs have them too."""
    box = case.box
    nudges: dict[nn.Module, Tensor] = {}  # zeros added to the inputs, to take the gradient
    box.restore(box.present)

    def nudge(module: nn.Module, inputs: tuple) -> tuple | None:
        if isinstance(module, nn.RNNBase) and inputs and isinstance(inputs[0], Tensor):
            zeros = nudges.setdefault(module, torch.zeros_like(inputs[0], requires_grad=True))
            return (inputs[0] + zeros, *inputs[1:]) if zeros.shape == inputs[0].shape else None
        return None

    with nn.modules.module.register_module_forward_pre_hook(nudge):  # type: ignore[arg-type]
        loss = box.forward(case.sample[0]).loss
    for name, module in box.model.named_modules():
        if module in nudges and nudges[module].ndim == 3 and loss.requires_grad:
            (gradient,) = torch.autograd.grad(
                loss, nudges[module], retain_graph=True, materialize_grads=True
            )
            sizes = [norm(part) for part in gradient.unbind(1 if module.batch_first else 0)]
            if len(sizes) >= 25 and sizes[0] < VANISHED**2 * sizes[-1]:
                message = (
                    f"Over {len(sizes)} positions the gradient shrinks to under a millionth, so "
                    "nothing can be learned from the start of a sequence."
                )
                advice = "Use an LSTM with a larger forget bias, attention, or shorter sequences."
                chart = Chart("Gradient by position", Line(sizes), x="position", log_y=True)
                yield Finding(
                    "vanishing-gradients",
                    f"layer {name!r}",
                    *(message, advice, {"by_position": sizes}, chart),
                    _rank="later vanishing-gradients",
                )


def _target_size(reading: Reading) -> float:
    """The root mean square of the targets, which the gains must match."""
    targets = [t for t in leaves(reading.steps[0].targets) if t.is_floating_point() and t.numel()]
    return (
        max((norm(t.nan_to_num(0, 0, 0)) / math.sqrt(t.numel()) for t in targets), default=1) or 1
    )


def _layer(parameter: str) -> str:
    return f"layer {layer_of(parameter)!r}"


def _gains(gains: dict[str, float]) -> Chart:
    marks = Line(list(gains.values()), dots=True), Rule(y=1, label="at the outputs")
    return Chart("Gradient by depth", *marks, x="weight matrix", y="size", log_y=True)
