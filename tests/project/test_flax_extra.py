"""Flax is optional. Where it is missing or does not fit JAX, the layers name the remedy."""

import importlib
import sys
import tomllib
from pathlib import Path

import jax
import pytest

layers = pytest.mark.parametrize("module", ["jax_overlap.nnx", "jax_overlap.linen"])


@pytest.fixture
def failure(monkeypatch, tmp_path):
    """Imports a module afresh beside a Flax that consists of `source`, and returns the error."""

    def attempt(module, source):
        (tmp_path / "flax.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        for name in (module, "flax", "flax.linen", "flax.nnx"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        with pytest.raises(ImportError, match=rf"^{module} needs Flax.*\[flax\]") as caught:
            importlib.import_module(module)
        return caught.value

    return attempt


@layers
def test_a_missing_module_is_named(failure, module):
    error = failure(module, "import absent_dependency")
    assert isinstance(error, ModuleNotFoundError) and error.name == "absent_dependency"
    assert "No module named 'absent_dependency'" in str(error) and "not fit" not in str(error)


@layers
@pytest.mark.parametrize("source", ["from jax._src.tree_util import gone", "import jax._src.gone"])
def test_a_flax_that_does_not_fit_jax_is_told_from_a_missing_one(failure, module, source):
    error = failure(module, source)
    assert f"does not fit JAX {jax.__version__}: {error.__cause__};" in str(error)


def test_each_extra_with_flax_has_its_limit_on_jax():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    with_flax = [name for name, needs in extras.items() if any(n.startswith("flax") for n in needs)]
    assert "examples" in with_flax
    assert [name for name in with_flax if not set(extras["flax"]) <= set(extras[name])] == []
