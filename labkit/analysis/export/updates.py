"""From the gradient to the new parameters, as lines of plain torch."""

from __future__ import annotations

import inspect

from torch import nn

from labkit.analysis.export.code import Script, literal
from labkit.engine.formula import Part, is_built_in
from labkit.engine.patterns import Patterns
from labkit.engine.regularizers import penalty_sign
from labkit.engine.schedules import value_at
from labkit.engine.updater import Elementwise, Updater
from labkit.runtime.parts import Parts

RULE_OPTIMIZER = '''\
class RuleOptimizer(torch.optim.Optimizer):
    """Subtracts `rule(gradient, state, **options)` from each parameter."""

    def __init__(self, parameters, rule, names, maximize=False, **options):
        super().__init__(parameters, options)
        self.rule, self.names, self.options, self.maximize = rule, names, list(options), maximize

    @torch.no_grad()
    def step(self):
        options = {key: self.param_groups[0][key] for key in self.options}
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                if p not in self.state:
                    zeros = {name: torch.zeros_like(p) for name in ("out", *self.names)}
                    self.state[p] = SimpleNamespace(t=0, **zeros)
                self.state[p].t += 1
                p -= self.rule(-p.grad if self.maximize else p.grad, self.state[p], **options)
'''.splitlines()


class Updates:
    """The update as code: `setup` goes before the loop, and `lines()` after `backward`."""

    def __init__(self, script: Script, parts: Parts) -> None:
        self.script, self.parts = script, parts
        self.trained = {name: parts.parameters[name] for name in parts.layout.names}
        self.setup: list[str] = []
        self._optimizers: dict[str, tuple[Updater, set[str]]] = {}
        self._schedules: list[str] = []

        patterns = parts.settings.train_only
        if callable(patterns):
            patterns = None
        chosen = script.condition(self.trained, parts.parameters, patterns)
        every = "model.named_parameters()"
        pairs = f"{{name: p for name, p in {every}{chosen}}}" if chosen else f"dict({every})"
        self.setup.append(f"trained = {pairs}")
        groups: dict[Updater, set[str]] = {updater: set() for updater in parts.updaters.values()}
        for name, block in parts.layout.block_of.items():
            groups[block.updater].add(name)
        groups = {updater: names for updater, names in groups.items() if names}
        for number, (updater, names) in enumerate(groups.items(), start=1):
            self._add_optimizer(f"optimizer{f'_{number}' * (len(groups) > 1)}", updater, names)

    def lines(self) -> list[str]:
        before, after = self._decay()
        steps = [f"{variable}.step()" for variable in self._optimizers]
        changes = [*self._clip(), *self._regularize(), *self._schedules, *before]
        return [*changes, *steps, *after, *self._average()]

    def _select(self, names: set[str], patterns: Patterns | None) -> str:
        chosen = self.script.condition(names, self.trained, patterns)
        if not chosen:
            return "trained.values()"
        source = "p in trained.values()" if "ndim" in chosen[:10] else "name, p in trained.items()"
        return f"[p for {source}{chosen}]"

    def _variable(self, stem: str, names: set[str], patterns: Patterns | None) -> str:
        taken = sum(line.startswith(stem) for line in self.setup)
        variable = f"{stem}_{taken + 1}" if taken else stem
        self.setup.append(f"{variable} = {self._select(names, patterns)}")
        return variable

    def _add_optimizer(self, variable: str, updater: Updater, names: set[str]) -> None:
        cls = updater._torch_class()
        if not is_built_in(updater) or cls is None and not isinstance(updater, Elementwise):
            self.script.refuse(f"the updater {updater.name!r}")
            return
        signature = inspect.signature(cls or type(updater))
        defaults = {key: p.default for key, p in signature.parameters.items()}
        options = [] if cls else self._rule(updater)
        for key, value in updater.options.items():
            what = f"{key} of {updater.name}"
            start = value_at(value, 0, 0)
            if not key.isidentifier() or key not in defaults:
                self.script.refuse(f"the option {key!r} of {updater.name}")
            elif cls and key == "momentum" and callable(value) and not start:
                self.script.refuse(f"a schedule for {what} that starts at 0")
            if callable(value) or isinstance(value, tuple) and any(map(callable, value)):
                scheduled = self.script.value(value, what)
                self._schedules.append(f"{variable}.param_groups[0][{literal(key)}] = {scheduled}")
            if key == "lr" or not cls or start != defaults.get(key):
                options.append(f"{key}={self.script.value(start, what)}")
        given = list(self.parts.updaters)
        position = list(self.parts.updaters.values()).index(updater)
        patterns = [str(given[position]), *(f"!{earlier}" for earlier in given[:position])]
        plain = all(isinstance(pattern, str) for pattern in given)
        arguments = ", ".join([self._select(names, patterns if plain else None), *options])
        made_by = f"torch.optim.{cls.__name__}" if cls else "RuleOptimizer"
        self.setup.append(f"{variable} = {made_by}({arguments})")
        self._optimizers[variable] = updater, names

    def _rule(self, updater: Updater) -> list[str]:
        """Write out a rule that torch lacks, and return the arguments that name it."""
        self.script.imports.add("from types import SimpleNamespace")
        if RULE_OPTIMIZER not in self.script.functions:
            self.script.functions.append(RULE_OPTIMIZER)
        return [self.script.define(updater.rule), literal(list(updater.state))]

    def _check(self, part: Part, what: str) -> None:
        if not is_built_in(part):
            self.script.refuse(f"the {what} {type(part).__name__!r}")

    def _clip(self) -> list[str]:
        lines = []
        if any(getattr(module, "sparse", None) is True for module in self.parts.model.modules()):
            lines += _each("trained.values()", "p.grad = p.grad.to_dense()")
        rule = self.parts.settings.clip
        if rule is None:
            return lines
        self._check(rule, "clip")
        return [*lines, *rule._code(self.script)]

    def _regularize(self) -> list[str]:
        lines, blocks = [], self.parts.layout.block_of
        for part, chosen in self.parts.regularization.penalties:
            self._check(part, "regularizer")
            kind = type(part).__name__
            k = self.script.factor(part.coefficient, f"the coefficient of {kind}")
            for sign, operator in ((1, "+"), (-1, "-")):
                names = {n for n, block in blocks.items() if penalty_sign(block.updater) == sign}
                if names & chosen:
                    variable = self._variable(f"under_{kind.lower()}", names & chosen, part.on)
                    lines += _each(variable, f"p.grad = p.grad {operator} {k} * {part._slope_code}")
        return lines

    def _decay(self) -> tuple[list[str], list[str]]:
        """The lines before the optimizers' steps, and after."""
        shrinks = []
        for part, chosen in self.parts.regularization.decays:
            self._check(part, "regularizer")
            k = self.script.factor(part.coefficient, "the coefficient of WeightDecay")
            for optimizer, (updater, names) in self._optimizers.items():
                if names & chosen:
                    lr = None if updater.lr is None else f'{optimizer}.param_groups[0]["lr"]'
                    variable = self._variable("decayed", names & chosen, part.on)
                    shrinks.append((variable, part._code(k, lr)))
        own = all(isinstance(updater, Elementwise) for updater, _ in self._optimizers.values())
        if len(self.parts.regularization.decays) == 1 and own or not shrinks:
            return [line for group, k in shrinks for line in _each(group, f"p *= 1 - {k}")], []
        # An optimizer may read the parameters, and each decay is of their value before the step.
        before = [
            f"decays {'+=' if index else '='} [(p, {k} * p) for p in {group} if p.grad is not None]"
            for index, (group, k) in enumerate(shrinks)
        ]
        return before, ["for p, decay in decays:", "    p -= decay"]

    def _average(self) -> list[str]:
        rule = self.parts.settings.average
        if rule is None:
            return []
        self.setup.append("averages = {name: p.detach().clone() for name, p in trained.items()}")
        return [
            f"d = {rule._code(self.script)}",
            "for name, average in averages.items():",
            "    average.lerp_(trained[name], 1 - d)",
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
