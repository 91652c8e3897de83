"""Every public name has a docstring with an example that the test suite runs."""

import doctest
import functools
import inspect
import sys

import pytest

import labkit as lk

NEED_A_DOWNLOAD = {"lk.datasets.mnist", "lk.datasets.fashion_mnist", "lk.datasets.names"}


def public_names():
    for name in lk.__all__:
        value = getattr(lk, name)
        if inspect.ismodule(value):
            yield from ((f"lk.{name}.{inner}", getattr(value, inner)) for inner in value.__all__)
        else:
            yield f"lk.{name}", value
    for name, member in inspect.getmembers(lk.Lab):
        if not name.startswith("_"):
            yield f"lk.Lab.{name}", member.fget if isinstance(member, property) else member


@functools.cache
def collected(module_name):
    """The examples that doctest finds in a module, by the name of their owner."""
    found = doctest.DocTestFinder().find(sys.modules[module_name])
    return {test.name.removeprefix(f"{module_name}."): test.examples for test in found}


PUBLIC = dict(public_names())


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_explained_with_an_example_that_runs(name):
    value = PUBLIC[name]
    assert (value.__doc__ or "").partition(">>>")[0].strip(), "It has no description of its own."
    examples = collected(value.__module__).get(value.__qualname__, [])
    assert examples, "It has no example that doctest finds."
    runs = any(not example.options.get(doctest.SKIP) for example in examples)
    assert runs or name in NEED_A_DOWNLOAD, "All its examples are skipped."
