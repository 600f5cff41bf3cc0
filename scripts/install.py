"""Installs the project as editable, at pinned versions, for the interpreter that runs this.

Environments of one Python version share a build, which is kept under build/editable.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pins

_BUILD = """
import sys, scikit_build_core.build as backend
backend.build_editable(sys.argv[1], {"cmake.define.JAX_OVERLAP_STREAMS_RIG": "ON"})
"""


def pip_install(python: str | Path, constraints: list[str], *arguments: str | Path) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        print(*constraints, sep="\n", file=file, flush=True)
        subprocess.run([python, "-m", "pip", "install", "-c", file.name, *arguments], check=True)


def editable_wheel(sources: list[Path]) -> Path:
    """Builds in an environment of our own, since pip's isolation would not keep to the pins."""
    constraints = pins.constraints("")
    settings = [
        os.getenv(name) for name in ("JAX_OVERLAP_NO_CUDA", "JAX_OVERLAP_CUDA_HOME", "CUDACXX")
    ]
    inputs: list[object] = [pins.ROOT, settings, constraints]
    inputs += [(path, path.read_bytes()) for path in sources]
    builds = pins.ROOT / "build" / "editable" / sys.implementation.cache_tag
    folder = builds / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    if not folder.exists():
        shutil.rmtree(builds, ignore_errors=True)
        tools, pending = builds / "tools", builds / "pending"
        venv.create(tools, with_pip=True, symlinks=True)
        python = tools / "bin" / "python"
        pip_install(python, constraints, "--quiet", "--no-compile", *pins.BUILD_REQUIREMENTS)
        path = os.pathsep.join([str(python.parent), os.environ["PATH"]])
        build = [python, "-c", _BUILD, pending]
        subprocess.run(build, cwd=pins.ROOT, env=os.environ | {"PATH": path}, check=True)
        pending.rename(folder)
        shutil.rmtree(tools)
    (wheel,) = folder.glob("*.whl")
    return wheel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", help="the project's extras, with commas between them")
    parser.add_argument("jax", help="pinned, newest, or a requirement such as jax==0.11.2")
    parser.add_argument("sources", nargs="+", type=Path, help="the files that the build reads")
    args = parser.parse_args()
    try:
        wheel = editable_wheel(args.sources)
        # pip would pass over a new build, which has the version of the old one.
        pip_install(sys.executable, [], "--quiet", "--force-reinstall", "--no-deps", wheel)
        jax = "jax" if args.jax in ("pinned", "newest") else args.jax
        pip_install(sys.executable, pins.constraints(args.jax), f"{wheel}[{args.extras}]", jax)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)  # The command has said why.


if __name__ == "__main__":
    main()
