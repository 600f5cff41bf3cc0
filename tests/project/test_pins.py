"""pins.txt keeps up with pyproject.toml, and spans the supported JAX versions."""

import re
import runpy
import types
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jax_overlap._doctor import checks

ROOT = Path(__file__).parents[2]
pins = types.SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/pins.py")))
PROJECT = pins.PYPROJECT["project"]


def applying(lines, python):
    system = {"python_version": python, "python_full_version": f"{python}.0"}
    needs = map(Requirement, lines)
    return [need for need in needs if not need.marker or need.marker.evaluate(system)]


def versions(jax, python):
    needs = applying(pins.constraints(jax), python)
    return {need.name: str(need.specifier).removeprefix("==") for need in needs}


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_all_that_make_installs_has_a_pin_that_fits(python):
    (extras,) = re.findall(r"^ALL_EXTRAS := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    lines = PROJECT["dependencies"] + pins.without(["jaxlib"], pins.BUILD_REQUIREMENTS)
    lines += [n for extra in extras.split(",") for n in PROJECT["optional-dependencies"][extra]]
    pinned = versions("pinned", python)
    for need in applying(lines, python):
        version = pinned.get(pins.name_of(need.name))
        assert version and version in need.specifier, f"{need} has the pin {version}: make pins"


def test_ci_runs_the_oldest_and_the_newest_supported_jax():
    assert f"jax>={checks.OLDEST_JAX},<{checks.FIRST_UNTESTED_JAX}" in PROJECT["dependencies"]
    major, minor = map(int, checks.FIRST_UNTESTED_JAX.split("."))
    oldest, newest = versions("pinned", "3.11"), versions("newest", "3.12")
    assert oldest["jax"] == oldest["jaxlib"] == checks.OLDEST_JAX
    assert newest["jax"] == newest["jaxlib"] and newest["jax"].startswith(f"{major}.{minor - 1}.")
    script = (ROOT / ".ci/run").read_text()
    assert "find_python 3.11" in script and "JAX=newest" in script


def test_a_jax_chosen_by_hand_frees_only_what_depends_on_it():
    pinned = versions("jax==0.11.2", "3.12")
    assert not {"jax", "jaxlib", "flax"} & set(pinned) and {"numpy", "pytest"} <= set(pinned)
