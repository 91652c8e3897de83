"""The ranges, the pins and Binder agree."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINS = dict(re.findall(r"(?m)^([\w.-]+)==(\S+)$", (ROOT / "binder/requirements.txt").read_text()))


@pytest.mark.parametrize("text", PROJECT["dependencies"] + PROJECT["optional-dependencies"]["test"])
def test_a_dependency_is_pinned_within_its_range(text):
    requirement = Requirement(text)
    assert PINS[canonicalize_name(requirement.name)] in requirement.specifier


def test_binder_takes_the_cpu_build_of_the_pinned_torch():
    assert f"- pytorch-cpu={PINS['torch']}\n" in (ROOT / "binder/environment.yml").read_text()
