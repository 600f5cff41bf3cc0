"""Writes pins.txt, and reads it for an installation. `make pins` and `make raise-pins` run it."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PINS = ROOT / "pins.txt"
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
BUILD_REQUIREMENTS = [*PYPROJECT["build-system"]["requires"], "cmake", "ninja"]

_HEADER = "# What the make targets install. Written by `make pins`; see docs/testing.md.\n"
_NEWEST = "# JAX=newest: jax"
# These must have JAX's own version, so they follow its pin and have none.
_PARTS_OF_JAX = (
    "jaxlib",
    *(f"jax-cuda{major}-{part}" for major in (12, 13) for part in ("plugin", "pjrt")),
)
# The pinned release of these may not fit a JAX that was chosen by hand.
_BUILT_ON_JAX = ("flax", "optax", "orbax-checkpoint", "qwix")


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement, maxsplit=1)[0].lower().replace("_", "-")


def without(names: Sequence[str], requirements: Iterable[str]) -> list[str]:
    return [line for line in requirements if name_of(line) not in names]


def constraints(jax: str) -> list[str]:
    """The pins for `jax`: "pinned", "newest", a requirement, or "" to leave JAX out."""
    lines = PINS.read_text().splitlines()
    others = without(["jax"], filter(name_of, lines))
    if jax == "pinned":
        versions = [line.removeprefix("jax") for line in lines if name_of(line) == "jax"]
    elif jax == "newest":
        versions = [line.removeprefix(_NEWEST) for line in lines if line.startswith(_NEWEST)]
    else:
        return without(_BUILT_ON_JAX, others)
    return others + [name + version for name in ("jax", *_PARTS_OF_JAX) for version in versions]


def resolve(uv: Path, requirements: Iterable[str], python: str, keep: Iterable[str]) -> list[str]:
    """Versions for every system, from `python` on. Those in `keep` stay wherever they fit."""
    result = uv.with_name("resolved.txt")
    result.write_text("\n".join(keep))
    options = ["--quiet", "--universal", "--no-header", "--no-annotate", "--python", sys.executable]
    subprocess.run(
        [uv, "pip", "compile", *options, "--python-version", python, "-o", result, "-"],
        input="\n".join(requirements),
        text=True,
        check=True,
    )
    return without(_PARTS_OF_JAX, result.read_text().splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", help="the project's extras to pin, with commas between them")
    parser.add_argument("--raise", dest="newer", action="store_true", help="keep no version")
    args = parser.parse_args()

    project = PYPROJECT["project"]
    needs = project["dependencies"]
    (oldest,) = re.findall(r"^jax>=([\d.]+)", "\n".join(needs), re.MULTILINE)
    everything = [
        *needs,
        f"jax=={oldest}; python_version < '3.12'",
        *without(_PARTS_OF_JAX, BUILD_REQUIREMENTS),
        *(n for extra in args.extras.split(",") for n in project["optional-dependencies"][extra]),
    ]
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, "uv"]
        subprocess.run(pip, check=True)
        uv = Path(folder, "bin", "uv")
        pinned = resolve(uv, everything, "3.11", [] if args.newer else constraints("pinned"))
        latest = resolve(uv, needs, "3.12", [] if args.newer else constraints("newest"))
    newest = [_NEWEST + line.removeprefix("jax") for line in latest if name_of(line) == "jax"]
    PINS.write_text(_HEADER + "\n".join([*newest, *pinned, ""]))


if __name__ == "__main__":
    main()
