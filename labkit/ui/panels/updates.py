"""From the regularize stage to the apply stage: what becomes of the gradient."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

from torch import Tensor

from labkit.analysis.probes.layers import matrices, update_ratios
from labkit.charts import Bars, Chart, Rule, Zone
from labkit.engine.step import Step
from labkit.journal.view import RunView
from labkit.ui.panels import by_layer
from labkit.ui.panels.backward import joined, layer_norms, total_norm
from labkit.ui.panels.forward import moments
from labkit.ui.panels.names import brief, labelled
from labkit.ui.panels.panel import NothingToShow
from labkit.ui.panels.steps import sample, when

HEALTHY_RATIOS = (1e-4, 1e-2)
MAX_STATES = 3
PART_COLORS = {"gradient": "blue", "penalty": "pink", "update": "orange", "decay": "green"}


def sizes(lab: RunView) -> list[Chart]:
    """A penalty competes with the gradient, and decay with the update. Neither should win."""
    sampled = sample(lab, _part_norms, "decayed")
    colors = [PART_COLORS[part] for part in sampled.now]
    totals = sampled.pick(lambda one: {part: math.hypot(*one[part].values()) for part in one})
    note = when(lab, sampled.step)
    seen = dict.fromkeys(part for one in [sampled.now, *sampled.values] for part in one)
    return [
        by_layer.per_layer("By layer", sampled.now, x="norm", log_x=True, colors=colors, note=note),
        by_layer.over_time(
            lab, "The whole model", totals, y="norm", log=True, colors=map(PART_COLORS.get, seen)
        ),
    ]


def _part_norms(step: Step) -> dict[str, dict[str, float]]:
    def added(after: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: value - before.get(name, 0) for name, value in after.items()}

    parts = {
        "gradient": layer_norms(step, step.clipped),
        "penalty": layer_norms(step, added(step.regularized, step.clipped)),
        "update": layer_norms(step, step.updates),
        "decay": layer_norms(step, added(step.decayed, step.updates)),
    }
    always = ("gradient", "update")
    return {part: norms for part, norms in parts.items() if part in always or any(norms.values())}


def updater_state(lab: RunView) -> list[Chart]:
    """What the updater remembers. It should follow the gradient's size, a little behind it."""
    sampled = sample(lab, _state_sizes, "updater_state")
    states = _states(sampled.step)
    if not states:
        raise NothingToShow("This updater remembers nothing: it uses each gradient as it comes.")
    charts = [
        by_layer.distributions(
            f"State: {name}", joined(sampled.step, states[name]), sizes=True, color=color
        )
        for name, color in zip(list(states)[:MAX_STATES], ("blue", "orange", "green"))
    ]
    return [*charts, by_layer.over_time(lab, "Over time", sampled, y="root mean square", log=True)]


def _states(step: Step) -> dict[str, dict[str, Tensor]]:
    """By the name of the state, and then by parameter. Counters are left out."""
    states: dict[str, dict[str, Tensor]] = {}
    for parameter, state in step.updater_state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and name not in ("t", "step"):
                states.setdefault(name, {})[parameter] = value
    return states


def _state_sizes(step: Step) -> dict[str, float]:
    return {
        name: total_norm(tensors) / math.sqrt(sum(one.numel() for one in tensors.values()) or 1)
        for name, tensors in (_states(step) | {"gradient": step.regularized}).items()
    }


def blocks(lab: RunView) -> list[Chart]:
    """Parameters that share an updater form a block. Check that each is where you meant it."""
    found = lab.blocks
    if not found:
        raise NothingToShow("No parameter is being trained.")
    names: list[str] = []
    places, counts = [], []
    for color, block in enumerate(found):
        own = [member.name for member in block.members]
        rows = range(len(names), len(names) + len(own))
        names += own
        bars = partial(Bars, rows, horizontal=True, color=color, names=own)
        starts = [member.start for member in block.members]
        lengths = [len(member.range) for member in block.members]
        label = f"{color}: {brief(block.updater)}" if len(found) > 1 else brief(block.updater)
        # The pale bar is the whole block. A bias alone would be too thin to see.
        places.append(bars(len(block.range), base=starts[0], width=1, opacity=0.15))
        places.append(bars(lengths, base=starts, label=label))
        counts.append(bars([block.counts[name] for name in own]))
    trained = sum(member.parameter.numel() for block in found for member in block.members)
    frozen = sum(parameter.numel() for parameter in lab.model.parameters()) - trained
    note = f"{trained:,} values train" + f", and {frozen:,} are frozen" * (frozen > 0)

    return [
        Chart(
            "Blocks",
            places,
            x="place in the flat buffer",
            note=note,
            **by_layer.rows_for(names, width=1.8),
        ),
        Chart(
            "Updates so far",
            counts,
            x="updates",
            x_range=(0, max(1, lab.history.length)),
            note="A parameter without a gradient sits out",
            **by_layer.rows_for(names, width=1.2),
        ),
    ]


def weights(lab: RunView) -> list[Chart]:
    """Weights should move away from their start and then level off. Decay holds them back."""
    sampled = sample(lab, _weight_stds, "changes")
    now = _weights(sampled.step, dict(lab.model.named_parameters()))
    return [
        by_layer.distributions("Weights", now),
        by_layer.over_time(lab, "Standard deviation over time", sampled, y="standard deviation"),
    ]


def _weights(step: Step, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights by layer, without the biases, unless the model has nothing else."""
    real = {name: one for name, one in parameters.items() if one.numel()}
    return labelled(step, {name: real[name] for name in matrices(real)})


def _weight_stds(step: Step) -> dict[str, float]:
    """The standard deviation of each layer's weights, before the step."""
    before = {name: value - step.changes.get(name, 0) for name, value in step.parameters.items()}
    return {name: moments(values)[1] for name, values in _weights(step, before).items()}


def update_ratio(lab: RunView) -> list[Chart]:
    """A step should change a layer by about a thousandth. Far more or less: change the rate."""
    sampled = sample(lab, _ratios, "changes")
    ratios = sampled.now
    outside = sum(not HEALTHY_RATIOS[0] <= value <= HEALTHY_RATIOS[1] for value in ratios.values())
    unit = "change / weight"
    return [
        by_layer.per_layer(
            "Update ratio",
            {"": ratios},
            Zone(x=HEALTHY_RATIOS, label="healthy"),
            Rule(x=1e-3),
            x=unit,
            log_x=True,
            x_range=by_layer.log_range(list(ratios.values()), HEALTHY_RATIOS),
            note=f"{when(lab, sampled.step)}: {outside} of {len(ratios)} outside the band",
        ),
        by_layer.over_time(
            lab, "Update ratio over time", sampled, Zone(y=HEALTHY_RATIOS), y=unit, log=True
        ),
    ]


def _ratios(step: Step) -> dict[str, float]:
    return labelled(step, update_ratios(step))
