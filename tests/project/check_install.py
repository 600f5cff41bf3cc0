"""Installs the project in each way that a user can, and runs the quickstart. `make test-install`.

Each way gets a new environment outside the checkout, and installs what is committed. All but the
last compile the kernels, so this takes several minutes and is no part of `make test`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
WAYS = ("wheel", "sdist", "git", "xla-only")
STEP_TIMEOUT_S = 1800

INSPECT = """
import pathlib, sys, jax_overlap, jax_overlap._base.extension as extension
package = pathlib.Path(jax_overlap.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
print(extension.missing() or "kernels are present")
"""

IMPORT_LAYERS = "import jax_overlap.linen, jax_overlap.nnx"


def run(*command, cwd, env):
    """Returns the command's output, and shows it only on failure."""
    done = subprocess.run(
        command,
        cwd=cwd,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=STEP_TIMEOUT_S,
    )
    if done.returncode:
        sys.exit(f"{done.stdout}\nstatus {done.returncode} from {' '.join(map(str, command))}")
    return done.stdout


def without_nvcc(env, folder):
    """Replaces each folder of the PATH that has nvcc by links to its other programs."""
    path = []
    for index, entry in enumerate(env["PATH"].split(os.pathsep)):
        if Path(entry, "nvcc").exists():
            links = folder / f"path-{index}"
            links.mkdir()
            for program in Path(entry).iterdir():
                if program.name != "nvcc":
                    (links / program.name).symlink_to(program)
            entry = str(links)
        path.append(entry)
    kept = {
        k: v
        for k, v in env.items()
        if k not in ("CUDACXX", "JAX_OVERLAP_CUDA_HOME", "CUDA_HOME", "CUDA_PATH")
    }
    return kept | {"PATH": os.pathsep.join(path)}


def check(way, folder):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    clone, dist, programs = folder / "clone", folder / "dist", folder / "venv" / "bin"
    run("git", "clone", "--quiet", CHECKOUT, clone, cwd=folder, env=env)
    run(sys.executable, "-m", "venv", programs.parent, cwd=folder, env=env)
    shutil.copy(clone / "examples" / "quickstart.py", folder)

    if way in ("wheel", "sdist"):
        run(programs / "pip", "install", "build", cwd=folder, env=env)
        run(programs / "python", "-m", "build", f"--{way}", "-o", dist, cwd=clone, env=env)
        (source,) = dist.iterdir()
        shutil.rmtree(clone)
    else:
        source = f"git+{clone.as_uri()}"
    if way == "sdist":
        env = without_nvcc(env, folder)
    if way == "xla-only":
        env["JAX_OVERLAP_NO_CUDA"] = "1"

    log = run(programs / "pip", "install", "-v", "--no-cache-dir", source, cwd=folder, env=env)
    if way == "sdist" and "cuda_nvrtc/lib/libnvrtc.so.12" not in log:
        sys.exit(f"{log}\nthe build did not take NVRTC from NVIDIA's wheel")

    kernels = run(programs / "python", "-c", INSPECT, cwd=folder, env=env).strip()
    if ("no CUDA kernels" if way == "xla-only" else "kernels are present") not in kernels:
        sys.exit(f"{way}: {kernels}")
    launch = (programs / "jax-overlap", "launch", "-n", "2", "--timeout", "300", "quickstart.py")
    print(f"== {way}: {kernels}\n{run(*launch, cwd=folder, env=env)}", flush=True)

    if way == "wheel":
        run(programs / "pip", "install", f"{source}[flax]", cwd=folder, env=env)
        run(programs / "python", "-c", IMPORT_LAYERS, cwd=folder, env=env)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WAYS, action="append")
    ways = parser.parse_args().only or WAYS
    for way in ways:
        with tempfile.TemporaryDirectory(prefix="jax-overlap-install-") as folder:
            check(way, Path(folder).resolve())
    print(f"{len(ways)} passed, 0 failed")


if __name__ == "__main__":
    main()
