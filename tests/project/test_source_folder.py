"""After `pip install .`, a program started in the clone imports the clone's folder."""

import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

import jax_overlap
from jax_overlap._base import extension

pytestmark = pytest.mark.skipif(bool(extension.missing()), reason="this is a build without CUDA")


@pytest.fixture
def folders(tmp_path):
    """A clone's package, and the package as pip installs it from there."""
    source, installed = (tmp_path / name / "jax_overlap" for name in ("clone", "site"))
    for folder in (source, installed):
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(Path(jax_overlap.__file__).parent, folder, ignore=ignored)
    shutil.copy(extension.load().__file__, installed)
    return source, installed


def kernels_in_the_clone(source, installed):
    """What the doctor says of the kernels. -S keeps an editable install out of the way."""
    path = [str(installed.parent), *site.getsitepackages(), *sys.path]
    program = (
        f"import sys; sys.path += {path}; import jax_overlap.cli; jax_overlap.cli.main(['doctor'])"
    )
    done = subprocess.run(
        [sys.executable, "-E", "-S", "-c", program],
        cwd=source.parent,
        capture_output=True,
        text=True,
        timeout=120,
    )
    return "".join((done.stdout + done.stderr).split())


def test_the_clone_takes_the_kernels_that_were_installed_from_it(folders):
    assert "nativeextensionloads" in kernels_in_the_clone(*folders)


def test_a_clone_that_has_changed_since_is_named_as_the_cause(folders):
    source, installed = folders
    with open(source / "nnx.py", "a") as file:
        file.write("# A later commit.\n")
    said = kernels_in_the_clone(source, installed)
    assert f"{source}hides" in said and str(installed) in said and "anotherfolder" in said
