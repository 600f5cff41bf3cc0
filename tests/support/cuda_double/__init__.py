"""A test double of CUDA and cuBLASLt, under the real `ffi/` and set-up, and XLA's CPU devices.

A test calls `build()` and passes the path to its workers in `CUDA_DOUBLE`. A worker calls
`install()`, after which its CPU devices pass for Hopper cards and calls take our engines.
"""

import dataclasses
import functools
import importlib.util
import os
import sysconfig
import threading
from pathlib import Path

import jax
from jax.interpreters import mlir

import native_build
from jax_overlap._base import extension
from jax_overlap._base.compat import jax_tracing
from jax_overlap._engines import passes
from jax_overlap._engines.peer import PeerEngine
from jax_overlap._op import primitive, quantize
from jax_overlap._peers import machine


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
    jax_tracing.traces_for_gpu = lambda: True
    machine.platform = lambda device: "cuda"
    machine.ordinal = lambda device: first_ordinal + jax.local_devices().index(device)
    for name, handler in native.cpu_handlers(first_ordinal).items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    passes.register = functools.partial(passes.register, "cpu")
    as_on_cuda = mlir.lower_fun(functools.partial(primitive._lower, cuda=True))
    mlir.register_lowering(primitive.collective_matmul_p, as_on_cuda, platform="cpu")
    mlir.register_lowering(quantize.quantize_p, mlir.lower_fun(quantize.on_cuda), platform="cpu")
    keep_divided_calls_in_order()
    return native


@functools.cache
def keep_divided_calls_in_order():
    """A GPU follows the schedule. XLA:CPU starts a call as soon as its operands are there."""
    run, make, earlier = PeerEngine.run, PeerEngine._call, threading.local()

    def run_afresh(engine, call):
        earlier.result = None
        return run(engine, call)

    def make_after_the_last(engine, call):
        if earlier.result is not None:
            large = (1 << 20) + (earlier.result.ravel()[0] > 0)
            call = dataclasses.replace(
                call, position=jax.numpy.minimum(call.mesh_position(), large)
            )
        results = make(engine, call)
        earlier.result = results[0]
        return results

    PeerEngine.run, PeerEngine._call = run_afresh, make_after_the_last


@functools.cache
def build():
    """Compiles what has changed, and returns the module's path."""
    import nanobind

    nanobind_root = Path(nanobind.include_dir()).parent
    system = [nanobind_root / "include", nanobind_root / "ext/robin_map/include"]
    system += [sysconfig.get_path("include"), jax.ffi.include_dir()]
    sources = [path for path in native_build.ROOT.glob("ffi/**/*.cc") if path.parent.name != "rig"]
    sources += [*native_build.emulated_kernels(), *Path(__file__).parent.glob("*.cc")]
    sources.append(native_build.ROOT / "kernels/quantize/limits.cc")
    # kernels.cc includes it under another name.
    sources.remove(native_build.ROOT / "kernels/fused/sm90/launch.cc")
    return native_build.build(
        "double.so",
        [*sources, nanobind_root / "src/nb_combined.cpp"],
        compiling=[f"-isystem{folder}" for folder in system],
        linking=["-shared", "-Wl,-Bsymbolic,--wrap=dlopen,--wrap=dlsym"],
    )
