"""`make test` fetches Spin by itself. Without it the model's tests skip, or fail in CI."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def write_program(path, says):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\necho {says}\n")
    path.chmod(0o755)


@pytest.fixture
def clone(tmp_path):
    """Enough of a fresh clone, and a PATH on which `spin` is another program."""
    for folder in ("scripts", "tests/protocol/model"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "Makefile", tmp_path)
    write_program(tmp_path / "path/spin", "A developer tool")

    def run(*command, **env):
        env = {"PATH": f"{tmp_path}/path:{os.environ['PATH']}", **env}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.mark.skipif(not shutil.which("apt-get"), reason="this system has no apt")
@pytest.mark.parametrize("offered", [True, False])
def test_make_test_unpacks_spin_if_it_can_and_goes_on_to_the_tests(clone, tmp_path, offered):
    control = "Package: spin\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: test\n"
    write_program(tmp_path / "package/usr/bin/spin", "Spin Version 1")
    (tmp_path / "package/DEBIAN").mkdir(0o755)
    (tmp_path / "package/DEBIAN/control").write_text(control)
    clone("dpkg-deb", "--build", "package", "spin.deb").check_returncode()
    size, digest = (tmp_path / "spin.deb").stat().st_size, clone("sha256sum", "spin.deb").stdout
    entry = f"{control}Filename: ./spin.deb\nSize: {size}\nSHA256: {digest.split()[0]}\n"
    (tmp_path / "Packages").write_text(entry * offered)
    (tmp_path / "sources.list").write_text(f"deb [trusted=yes] copy:{tmp_path} ./\n")
    (tmp_path / "apt.conf").write_text(f'Dir::Etc "{tmp_path}";\n')
    write_program(tmp_path / "venv/bin/pytest", "the tests ran")

    done = clone(
        "make",
        "test",
        "VENV=venv",
        "INSTALLED=Makefile",
        "-o",
        "Makefile",
        APT_CONFIG=str(tmp_path / "apt.conf"),
    )
    assert done.returncode == 0 and "the tests ran" in done.stdout, done.stderr
    assert (tmp_path / "build/bin/spin").exists() == offered, done.stderr
    assert ("Spin could not be fetched" in done.stderr) != offered


@pytest.mark.parametrize(("ci", "outcome"), [("", "1 skipped"), ("true", "1 failed")])
def test_without_spin_the_model_skips_and_says_so_but_fails_in_ci(clone, ci, outcome):
    test = "tests/protocol/model/test_model.py::test_the_check_fails_without[abort]"
    done = clone(sys.executable, "-m", "pytest", "-rs", test, CI=ci)
    assert outcome in done.stdout and "needs Spin" in done.stdout, done.stdout
