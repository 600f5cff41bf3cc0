"""A test double of CUDA and cuBLASLt, under the real `ffi/` and set-up, and XLA's CPU devices.

A test calls `build()` and passes the path to its workers in `CUDA_DOUBLE`. A worker calls
`install()`, after which its CPU devices pass for Hopper cards and calls take our engines.
"""

import concurrent.futures
import fcntl
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import jax
from jax.interpreters import mlir

from jax_overlap._base import compat, extension
from jax_overlap._engines import graphs
from jax_overlap._op import primitive
from jax_overlap._peers import machine

_ROOT = Path(__file__).parents[3]
_ARITHMETIC = ("cublas.cc", "kernels.cc", "steps.cc")


def load():
    """Puts the double in the place of the native extension, and returns it."""
    spec = importlib.util.spec_from_file_location("_native", os.environ["CUDA_DOUBLE"])
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    extension.load = lambda: native
    return native


def install(cards, first_ordinal=0):
    """This process sees the host's `cards`, and its devices are those from `first_ordinal` on."""
    native = load()
    native.settings.cards = list(cards)
    compat.traces_for_gpu = lambda: True
    machine.platform = lambda device: "cuda"
    machine.ordinal = lambda device: first_ordinal + jax.local_devices().index(device)
    for name, handler in native.cpu_handlers(first_ordinal).items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    graphs.register = functools.partial(graphs.register, "cpu")
    as_on_cuda = mlir.lower_fun(functools.partial(primitive._lower, cuda=True))
    mlir.register_lowering(primitive.collective_matmul_p, as_on_cuda, platform="cpu")
    return native


@functools.cache
def build():
    """Compiles what has changed, under `build/`, and returns the module's path."""
    import nanobind

    nanobind_root = Path(nanobind.include_dir()).parent
    system = [nanobind_root / "include", nanobind_root / "ext/robin_map/include"]
    system += [sysconfig.get_path("include"), jax.ffi.include_dir(), *_cuda_headers()]
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-fPIC", "-fvisibility=hidden", "-w"]
    command += [f"-I{_ROOT}", *(f"-isystem{folder}" for folder in system)]

    folder = _ROOT / f"build/cuda_double/{sys.implementation.cache_tag}-{jax.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    sources = [*_ROOT.glob("ffi/**/*.cc"), *_ROOT.glob("kernels/*/*.cc")]
    sources = [source for source in sources if source.parent.name not in ("rig", "launch")]
    sources += Path(__file__).parent.glob("*.cc")
    sources += [nanobind_root / "src/nb_combined.cpp"]
    with open(folder / "lock", "w") as lock, concurrent.futures.ThreadPoolExecutor(4) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        objects = sorted(pool.map(functools.partial(_compile, command, folder), sources))
        module = folder / f"{_digest(str(objects).encode())}.so"
        if not module.exists():
            linking = ["-shared", "-pthread", "-Wl,-Bsymbolic,--wrap=dlopen,--wrap=dlsym"]
            _run([*command, *linking, *objects, "-o", module])
    return module


def _cuda_headers():
    wheels = importlib.util.find_spec("nvidia")
    folders = [
        Path(f, "cu13/include") for f in (wheels.submodule_search_locations if wheels else ())
    ]
    if nvcc := shutil.which("nvcc"):
        folders.append(Path(nvcc).resolve().parents[1] / "include")
    folders.append(Path("/usr/local/cuda/include"))
    for folder in folders:
        if (folder / "crt/host_config.h").exists():
            return [folder, folder / "cccl"]
    raise AssertionError("the double needs CUDA's headers: pip install '.[test]'")


def _compile(command, folder, source):
    """The object is named for the preprocessed source, so any change makes a new one."""
    target = folder / f"{source.stem}-{_digest(_run([*command, '-E', source]))}.o"
    if not target.exists():
        level = "-O2" if source.name in _ARITHMETIC else "-O0"
        _run([*command, level, "-fno-strict-aliasing", "-c", source, "-o", target])
    return target


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def _run(command):
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout
