"""From the gradient to the new parameters, as lines of plain torch."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from labkit.analysis.export.code import Script, indented, literal
from labkit.engine import updaters
from labkit.engine.clipping import Clip, Normalize
from labkit.engine.regularizers import L1, L2, WeightDecay
from labkit.engine.schedules import value_at
from labkit.engine.updater import Updater
from labkit.runtime.parts import Engine
from labkit.runtime.torch_optimizer import TorchOptimizer

BUILT_IN = (updaters.SGD, updaters.Adam, updaters.Adagrad, updaters.Adadelta, updaters.RMSprop)


class Updates:
    """`setup` has the lines before the loop, and `lines()` gives those after `backward`."""

    def __init__(self, script: Script, engine: Engine) -> None:
        self.script, self.engine = script, engine
        self.trained = {name: engine.parameters[name] for name in engine.layout.names}
        self.setup: list[str] = []
        self._optimizers: dict[str, tuple[Updater, set[str]]] = {}
        self._schedules: list[str] = []

        patterns = engine.settings.train_only
        if callable(patterns):
            patterns = None
        chosen = script.condition(self.trained, engine.parameters, patterns)
        every = "model.named_parameters()"
        pairs = f"{{name: p for name, p in {every}{chosen}}}" if chosen else f"dict({every})"
        self.setup.append(f"trained = {pairs}")
        groups: dict[Updater, set[str]] = {updater: set() for updater in engine.updaters.values()}
        for name, block in engine.layout.block_of.items():
            groups[block.updater].add(name)
        groups = {updater: names for updater, names in groups.items() if names}
        for number, (updater, names) in enumerate(groups.items(), start=1):
            self._add_optimizer(f"optimizer{f'_{number}' * (len(groups) > 1)}", updater, names)

    def lines(self) -> list[str]:
        before, after = self._decay()
        steps = [f"{variable}.step()" for variable in self._optimizers]
        changes = [*self._clip(), *self._regularize(), *self._schedules, *before]
        return [*changes, *steps, *after, *self._average()]

    def _select(self, names: set[str], patterns: Any) -> str:
        chosen = self.script.condition(names, self.trained, patterns)
        if not chosen:
            return "trained.values()"
        source = "p in trained.values()" if "ndim" in chosen[:10] else "name, p in trained.items()"
        return f"[p for {source}{chosen}]"

    def _variable(self, stem: str, names: set[str], patterns: Any) -> str:
        taken = sum(line.startswith(stem) for line in self.setup)
        variable = f"{stem}_{taken + 1}" if taken else stem
        self.setup.append(f"{variable} = {self._select(names, patterns)}")
        return variable

    def _add_optimizer(self, variable: str, updater: Updater, names: set[str]) -> None:
        cls = getattr(torch.optim, updater.name, None)
        from_torch = type(updater) is TorchOptimizer and updater.rule is cls
        if cls is None or not (from_torch or type(updater) in BUILT_IN):
            self.script.refuse(f"the updater {updater.name!r}")
            return
        defaults = {key: p.default for key, p in inspect.signature(cls).parameters.items()}
        options = []
        for key, value in updater.options.items():
            what = f"{key} of {updater.name}"
            start = value_at(value, 0, 0)
            if not key.isidentifier() or key not in defaults:
                self.script.refuse(f"the option {key!r} of {updater.name}")
            elif key == "momentum" and callable(value) and not start:
                self.script.refuse(f"a schedule for {what} that starts at 0")
            if callable(value) or isinstance(value, tuple) and any(map(callable, value)):
                scheduled = self.script.value(value, what)
                self._schedules.append(f"{variable}.param_groups[0][{literal(key)}] = {scheduled}")
            if key == "lr" or start != defaults.get(key):
                options.append(f"{key}={self.script.value(start, what)}")
        given = list(self.engine.updaters)
        position = list(self.engine.updaters.values()).index(updater)
        patterns = [given[position], *(f"!{earlier}" for earlier in given[:position])]
        plain = all(isinstance(pattern, str) for pattern in given)
        arguments = ", ".join([self._select(names, patterns if plain else None), *options])
        self.setup.append(f"{variable} = torch.optim.{updater.name}({arguments})")
        self._optimizers[variable] = updater, names

    def _clip(self) -> list[str]:
        lines = []
        if any(getattr(module, "sparse", None) is True for module in self.engine.model.modules()):
            lines += _each("trained.values()", "p.grad = p.grad.to_dense()")
        rule = self.engine.settings.clip
        if rule is None:
            return lines
        if type(rule) not in (Clip, Normalize):
            return [self.script.refuse(f"the clip {type(rule).__name__!r}")]
        if isinstance(rule, Clip) and rule.norm is None:
            return [
                *lines,
                f"torch.nn.utils.clip_grad_value_(trained.values(), {literal(rule.value)})",
            ]
        group = "trained.values()" if rule.per == "model" else "group"
        norm = literal(rule.norm) if isinstance(rule, Clip) else "1"
        scale = [
            f"gradients = [p.grad for p in {group} if p.grad is not None]",
            "norm = torch.nn.utils.get_total_norm(gradients)",
            f"if norm > {norm if isinstance(rule, Clip) else 0}:",
            "    for gradient in gradients:",
            f"        gradient *= {norm} / norm",
        ]
        if rule.per == "model":
            return [*lines, *scale]
        if rule.per == "parameter":
            self.setup.append("groups = [[p] for p in trained.values()]")
            return [*lines, "for group in groups:", *indented(scale)]
        self.setup += [
            "layers = {}",
            "for name, p in trained.items():",
            '    layers.setdefault(name.rpartition(".")[0], []).append(p)',
        ]
        return [*lines, "for group in layers.values():", *indented(scale)]

    def _regularize(self) -> list[str]:
        lines = []
        for part, names in self.engine.regularization.penalties:
            kind = type(part)
            if kind not in (L1, L2):
                self.script.refuse(f"the regularizer {kind.__name__!r}")
                continue
            variable = self._variable(f"under_{kind.__name__.lower()}", names, part.on)
            k = self.script.factor(part.coefficient, f"the coefficient of {kind.__name__}")
            lines += _each(variable, f"p.grad = p.grad + {k} * p{'.sgn()' * (kind is L1)}")
        return lines

    def _decay(self) -> tuple[list[str], list[str]]:
        """The lines before the optimizers' steps, and after."""
        shrinks = []
        for part, chosen in self.engine.regularization.decays:
            if type(part) is not WeightDecay:
                self.script.refuse(f"the regularizer {type(part).__name__!r}")
            k = self.script.factor(part.coefficient, "the coefficient of WeightDecay")
            for optimizer, (updater, names) in self._optimizers.items():
                if names & chosen:
                    rated = part.apply_lr and updater.lr is not None
                    rate = f' * {optimizer}.param_groups[0]["lr"]' * rated
                    shrinks.append((self._variable("decayed", names & chosen, part.on), k + rate))
        from_torch = any(type(u) is TorchOptimizer for u, _ in self._optimizers.values())
        if len(self.engine.regularization.decays) == 1 and not from_torch or not shrinks:
            return [line for group, k in shrinks for line in _each(group, f"p *= 1 - {k}")], []
        # An optimizer may read the parameters, and each decay is of their value before the step.
        before = [
            f"decays {'+=' if index else '='} [(p, {k} * p) for p in {group} if p.grad is not None]"
            for index, (group, k) in enumerate(shrinks)
        ]
        return before, ["for p, decay in decays:", "    p -= decay"]

    def _average(self) -> list[str]:
        rule = self.engine.settings.average
        if rule is None:
            return []
        self.script.counts.add("iteration")
        self.setup.append("averages = {name: p.detach().clone() for name, p in trained.items()}")
        kept = f"min({literal(rule.decay)}, (iteration + 2) / (iteration + 11))"
        return [
            f"kept = {'(iteration + 1) / (iteration + 2)' if rule.decay == 1 else kept}",
            "for name, average in averages.items():",
            "    average.lerp_(trained[name], 1 - kept)",
        ]


def _each(group: str, line: str) -> list[str]:
    return [f"for p in {group}:", "    if p.grad is not None:", f"        {line}"]


def mode_lines(model: nn.Module) -> list[str]:
    """A model that is wholly in eval mode trains in train mode; otherwise its modes are kept."""
    lines = ["model.train()"]
    if any(module.training for module in model.modules()):
        covered: set[nn.Module] = set()
        for name, module in model.named_modules():
            if not module.training and module not in covered:
                whole = not any(part.training for part in module.modules())
                covered.update(module.modules() if whole else ())
                change = ".eval()" if whole else ".training = False"
                lines.append(f"model.get_submodule({literal(name)}){change}")
    return lines
