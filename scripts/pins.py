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

_HEADER = (
    "# What the make targets install. Written by `make pins`; see docs/internals/testing.md.\n"
)
# Versions of JAX. All but the first have a line at the top of the file.
CHOICES = ("pinned", "previous", "newest")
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


def requirements(extras: str) -> list[str]:
    """Those of the project with these extras, which have commas between them."""
    project = PYPROJECT["project"]
    optional = project["optional-dependencies"]
    return [*project["dependencies"], *(n for extra in extras.split(",") for n in optional[extra])]


def constraints(jax: str) -> list[str]:
    """The pins for `jax`: one of `CHOICES`, a requirement, or "" to leave JAX out."""
    lines = PINS.read_text().splitlines()
    others = without(["jax"], filter(name_of, lines))
    if jax == "pinned":
        versions = [line.removeprefix("jax") for line in lines if name_of(line) == "jax"]
    elif jax in CHOICES:
        label = f"# JAX={jax}: jax"
        versions = [line.removeprefix(label) for line in lines if line.startswith(label)]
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

    needs = PYPROJECT["project"]["dependencies"]
    (oldest,) = re.findall(r"^jax>=([\d.]+)", "\n".join(needs), re.MULTILINE)
    everything = [
        *requirements(args.extras),
        f"jax=={oldest}; python_version < '3.12'",
        *without(_PARTS_OF_JAX, BUILD_REQUIREMENTS),
        "pip",
        "uv",
    ]
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, "uv"]
        subprocess.run(pip, check=True)
        uv = Path(folder, "bin", "uv")

        def keep(jax: str) -> list[str]:
            return [] if args.newer else constraints(jax)

        def jax_for(choice: str, requirements: list[str]) -> str:
            found = resolve(uv, requirements, "3.12", keep(choice))
            return next(line for line in found if name_of(line) == "jax")

        pinned = resolve(uv, everything, "3.11", keep("pinned"))
        newest = jax_for("newest", needs)
        # It runs beside the pinned Flax, so it has to fit that.
        beside = [line for line in pinned if name_of(line) in _BUILT_ON_JAX]
        release = newest.removeprefix("jax==").rpartition(".")[0]
        previous = jax_for("previous", [*needs, *beside, f"jax<{release}"])
    labels = [f"# JAX=previous: {previous}", f"# JAX=newest: {newest}"]
    PINS.write_text(_HEADER + "\n".join([*labels, *pinned, ""]))


if __name__ == "__main__":
    main()
