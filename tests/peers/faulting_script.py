"""A user's script in which something goes wrong. It keeps the default of `on_fault`.

    faulting_script.py ENGINE MISHAP [with]

Without `with` it has the README's form, which never checks the group. With `CUDA_DOUBLE` set it
runs on the double. Where the processes count as several hosts, the axis spans them.
"""

import contextlib
import os
import sys
import time

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._base import extension
from launching import report
from op_support import count_calls, put
from peers.worker import install_double

TIMEOUT_S = 3
ENGINE, MISHAP, *BLOCK = sys.argv[1:]


def reduce(x, w):
    y = jax_overlap.collective_matmul(x, w, axis_name="tp", collective="all_reduce", engine=ENGINE)
    return y if MISHAP == "stranded" else jax.lax.pmean(y, "dp")


def train(x, w):
    return reduce(x, w)


def evaluate(x, w):
    return reduce(3 * x, w)


def value(result):
    return float(np.asarray(result.addressable_data(0))[0, 0])


def compile_and_warm_up(mesh):
    """Under a longer deadline, and often enough for XLA to replay the programs from graphs."""
    specs, shapes = (P(None, "tp"), P("tp")), ((8, 512), (512, 64))
    inputs = [put(mesh, np.ones(s), spec) for s, spec in zip(shapes, specs, strict=True)]
    steps = []
    with jax_overlap.initialize(mesh, "tp", workspace_bytes=1 << 20, timeout_s=60):
        for local, expected in ((train, 512), (evaluate, 1536)):
            mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P())
            step = jax.jit(mapped).lower(*inputs).compile()
            assert count_calls(step.as_text()) == 1
            assert [value(step(*inputs)) for _ in range(4)] == [expected] * 4
            report("in_graphs", '"jax_overlap_fused"' in step.as_text())
            steps.append(lambda step=step: step(*inputs))
    return steps


def strand_a_device(group, step):
    """One process has all devices. The second pair fails, and the first device waits for it."""
    extension.load().keep_busy(0, 60)
    group._endpoints[-1].interrupt()
    with contextlib.suppress(Exception):
        step()
    time.sleep(60)


def run(steps):
    last = jax.process_index() == int(os.environ.get("CULPRIT", jax.process_count() - 1))
    report("healthy", [value(step()) for step in steps])
    if MISHAP == "late":
        # On a busy card, the others may get no turn for a while after their deadline.
        time.sleep(2 * TIMEOUT_S * last)
    elif MISHAP == "swapped" and last:
        steps.reverse()
    elif MISHAP == "unfinished":
        report("pending", last or steps[0]() is not None)
        return
    result = steps[0]()
    with contextlib.suppress(Exception):
        report("result", bool(jax.block_until_ready(result).size))
    report("result", value(result))


def main():
    jax_overlap.distributed_init()
    if "CUDA_DOUBLE" in os.environ:
        install_double()
    ranks = jax.device_count() if "JAX_OVERLAP_HOST" in os.environ else 2
    mesh = Mesh(np.array(jax.devices()).reshape(-1, ranks), ("dp", "tp"))
    steps = compile_and_warm_up(mesh)
    group = jax_overlap.initialize(mesh, "tp", workspace_bytes=1 << 20, timeout_s=TIMEOUT_S)
    with group if BLOCK else contextlib.nullcontext():
        strand_a_device(group, steps[0]) if MISHAP == "stranded" else run(steps)


main()
