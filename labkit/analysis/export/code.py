"""Values, schedules and choices of parameters as Python source."""

from __future__ import annotations

import ast
import inspect
import io
import math
import tokenize
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from labkit.engine.formula import is_built_in
from labkit.engine.patterns import Patterns, name_of
from labkit.engine.schedules import Schedule

WIDTH = 100


@dataclass
class Script:
    """What the lines of `train` need around them, and what could not be written."""

    imports: set[str] = field(default_factory=set)
    functions: list[list[str]] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    counts: set[str] = field(default_factory=set)  # of "iteration" and "epoch", those in use

    def refuse(self, what: str) -> str:
        self.refused.append(what)
        return "None"

    def value(self, value: object, what: str = "") -> str:
        """An expression for a setting, which for a schedule reads `iteration` or `epoch`."""
        if isinstance(value, tuple):
            parts = [self.value(part, what) for part in value]
            return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
        if isinstance(value, Schedule) and is_built_in(value):
            return value._code(self, what)
        if callable(value):
            return self.refuse(f"the function {name_of(value)!r} that schedules {what}")
        if value is None or isinstance(value, str | Real):
            return literal(value)
        return self.refuse(f"{what}, a {type(value).__name__}")

    def factor(self, value: object, what: str = "") -> str:
        """Like `value`, but safe inside a product."""
        return f"({self.value(value, what)})" if callable(value) else self.value(value, what)

    def counter(self, by: str) -> str:
        """The variable that counts by "iteration" or by "epoch", from 0."""
        self.counts.add(by)
        return by

    def define(self, function: Callable[..., object]) -> str:
        """Copy a function's source, less its annotations, and what it uses. Return its name."""
        tree = _Unannotated().visit(ast.parse(inspect.getsource(function)))
        lines = ast.unparse(tree).splitlines()
        if lines not in self.functions:
            self.functions.append(lines)
            names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
            for name in sorted(names & function.__globals__.keys() - {"torch"}):
                if inspect.ismodule(used := function.__globals__[name]):
                    self.imports.add(
                        f"import {used.__name__}" + f" as {name}" * (name != used.__name__)
                    )
                elif inspect.isfunction(used):
                    self.define(used)
                else:
                    self.functions.append([f"{name} = {self.value(used, name)}"])
        return function.__name__

    def condition(
        self, chosen: Collection[str], among: Mapping[str, Tensor], patterns: Patterns | None
    ) -> str:
        """The ` if ...` of a comprehension over `name, p` that leaves just the chosen parameters.

        It is the user's patterns where those are seen to give the same, and else a list of names.
        """
        wanted = [name for name in among if name in chosen]
        others = [name for name in among if name not in chosen]
        if not others:
            return ""
        if patterns is None and wanted == [name for name, p in among.items() if p.ndim > 1]:
            return " if p.ndim > 1"
        if patterns is not None:
            text, matches = _glob_test([patterns] if isinstance(patterns, str) else patterns)
            if wanted == list(filter(matches, among)):
                self.imports.add("from fnmatch import fnmatchcase")
                return f" if {text}"
        if len(others) < len(wanted):
            return f" if name not in {literal(others)}"
        return f" if name in {literal(wanted)}"


class _Unannotated(ast.NodeTransformer):
    """Removes annotations, whose names a script has not imported."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and ast.Assign([node.target], node.value, lineno=node.lineno)


def _glob_test(patterns: Iterable[str]) -> tuple[str, Callable[[str], bool]]:
    included = sorted(pattern for pattern in patterns if not pattern.startswith("!"))
    excluded = sorted(pattern[1:] for pattern in patterns if pattern.startswith("!"))
    included = [] if "*" in included else included
    tests = [f"not fnmatchcase(name, {literal(glob)})" for glob in excluded]
    if either := " or ".join(f"fnmatchcase(name, {literal(glob)})" for glob in included):
        tests.insert(0, f"({either})" if excluded and len(included) > 1 else either)

    def matches(name: str) -> bool:
        taken = any(fnmatchcase(name, glob) for glob in included or ["*"])
        return taken and not any(fnmatchcase(name, glob) for glob in excluded)

    return " and ".join(tests), matches


def literal(value: Any) -> str:
    """The one way by which a user's names and numbers get into a script: never as code."""
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, str):
        text = str.__repr__(value)
        return text if '"' in text or "\\" in text else f'"{text[1:-1]}"'
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, Integral):
        return repr(int(value))
    return repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def wrapped(line: str, bracketed: bool = False) -> str:
    """Break a long line as formatters do: at its widest bracket, then at commas or keywords."""
    code = line.lstrip()
    margin = line.removesuffix(code)
    if len(line) <= WIDTH or code.startswith(("#", '"""')):
        return line
    brackets, commas, keywords = _outer_marks(code)
    if bracketed and (cuts := commas or keywords):
        pieces = [code[start:end].strip() for start, end in zip([0, *cuts], [*cuts, len(code)])]
        if len(pieces) > 6:  # a long list fills its lines
            pieces = _filled(pieces, WIDTH - len(margin))
        return "\n".join(wrapped(margin + piece, bool(commas)) for piece in pieces)
    if keywords and not bracketed and "] = " in code:  # a schedule
        start = code.index("] = ") + 4
        head, body, tail = code[:start] + "(", code[start:], ")"
    elif brackets:
        start, end = max(brackets, key=lambda bracket: bracket[1] - bracket[0])
        head, body, tail = code[:start], code[start:end], code[end:]
    else:
        return line
    return "\n".join([margin + head, wrapped(f"{margin}    {body}", True), margin + tail])


def _outer_marks(code: str) -> tuple[list[tuple[int, int]], list[int], list[int]]:
    """The spans of the outermost brackets, and the commas and keywords that are outside them."""
    keywords: list[int] = []
    brackets, commas, depth, opened = [], [], 0, 0
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        text, column = token.string, token.start[1]
        if text in ("(", "[", "{"):
            opened, depth = opened if depth else column + 1, depth + 1
        elif text in (")", "]", "}") and not (depth := depth - 1):
            brackets.append((opened, column))
        elif not depth and text == "," and not keywords and column + 1 < len(code):
            commas.append(column + 1)
        elif not depth and text in ("for", "if", "else", "and", "or") and column:
            keywords.append(column)
    return brackets, commas, keywords


def _filled(pieces: list[str], width: int) -> list[str]:
    lines = pieces[:1]
    for piece in pieces[1:]:
        fits = len(lines[-1]) + 1 + len(piece) <= width
        lines[-1:] = [f"{lines[-1]} {piece}"] if fits else [lines[-1], piece]
    return lines
