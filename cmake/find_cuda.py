"""Chooses the CUDA that compiles the kernels, and prints it as three lines for CMake.

They are NVRTC, the static runtime, and the folders of headers. Arguments are paths of nvcc whose
toolkits come first. CUDA 12's wheels come before the machine's toolkit, since their code runs on
every driver from 525 on.
"""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

OLDEST = 12080
_WHEELS = ("cuda_nvrtc", "cuda_runtime", "cuda_cccl", "cuda_nvcc")


def candidates() -> Iterator[list[Path]]:
    """Each is a list of folders that together may hold a toolkit."""

    def named(*variables: str) -> Iterator[list[Path]]:
        return ([Path(folder)] for folder in map(os.getenv, variables) if folder)

    def around(*compilers: str | None) -> Iterator[list[Path]]:
        return ([Path(shutil.which(c) or c).resolve().parents[1]] for c in compilers if c)

    spec = importlib.util.find_spec("nvidia")
    wheels = [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
    yield from named("JAX_OVERLAP_CUDA_HOME")
    yield from around(*sys.argv[1:], os.getenv("CUDACXX"))
    yield [folder / name for folder in wheels for name in _WHEELS]
    yield from named("CUDA_HOME", "CUDA_PATH")
    yield from around(shutil.which("nvcc"))
    yield [folder / "cu13" for folder in wheels]


def _first(roots: Iterable[Path], *patterns: str) -> Path | None:
    places = (place for root in roots for place in (root, *root.glob("targets/*")))
    return next((path for place in places for p in patterns for path in place.glob(p)), None)


def describe(roots: Sequence[Path]) -> list[str] | None:
    """None unless all is there, and new enough."""
    nvrtc = _first(roots, "lib*/libnvrtc.so.1[0-9]")
    runtime = _first(roots, "lib*/libcudart_static.a")
    api = _first(roots, "include/cuda_runtime_api.h")
    crt, cccl = _first(roots, "include/crt"), _first(roots, "include/cccl/cuda", "include/cuda")
    if not (nvrtc and runtime and api and crt and cccl):
        return None
    if int(re.findall(r"define CUDART_VERSION +(\d+)", api.read_text())[0]) < OLDEST:
        return None
    return [
        str(nvrtc),
        str(runtime),
        ";".join(dict.fromkeys(str(h.parent) for h in (api, crt, cccl))),
    ]


def main() -> None:
    for roots in candidates():
        if found := describe(roots):
            print(*found, sep="\n")
            return
        if len(roots) == 1:
            print(
                f"Passing over {roots[0]}: it is no CUDA 12.8 or newer with NVRTC", file=sys.stderr
            )
    sys.exit(
        "jax_overlap needs NVRTC and the runtime of CUDA 12.8 or newer, and found none in "
        f"CUDA_HOME, beside nvcc or in the environment of {sys.executable}. Build with pip's "
        "isolation, which fetches them, or run: pip install "
        "'cuda-toolkit[nvrtc,cudart,cccl,nvcc]==12.9.*'. To install the xla engine alone, set "
        "JAX_OVERLAP_NO_CUDA=1."
    )


if __name__ == "__main__":
    main()
