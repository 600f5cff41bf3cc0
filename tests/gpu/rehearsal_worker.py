"""Rehearses small programs on one GPU, and prints what it found as JSON."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._measure import kernels, operands
from jax_overlap._measure.noise import noise
from jax_overlap._measure.stopwatch import Stopwatch
from jax_overlap._rewrite import echoes, footprint

devices = jax_overlap.rehearsal_devices(8)
found = {}


def mesh_of(count):
    return Mesh(np.array(devices[:count]), ("tp",))


def drawn(mesh, shape, *spec, deviation=1.0):
    kind = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, P(*spec)))
    return noise(kind, len(spec), deviation)


def model(mesh, x, ups, downs):
    def place(y, *spec):
        return jax.lax.with_sharding_constraint(y, NamedSharding(mesh, P(*spec)))

    def layer(x, weights):
        with jax.named_scope("up"):
            h = place(place(x) @ weights[0], None, "tp")
        return x + place(jax.nn.silu(h) @ weights[1], "tp"), None

    return jax.lax.scan(layer, x, (ups, downs))[0]


def arguments(mesh):
    ups = drawn(mesh, (2, 2048, 8192), None, None, "tp", deviation=0.02)
    downs = drawn(mesh, (2, 8192, 2048), None, "tp", deviation=0.01)
    return drawn(mesh, (8192, 2048), "tp"), ups, downs


def compiled(mesh, arrays):
    options = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_enable_command_buffer": ""}
    return jax.jit(functools.partial(model, mesh)).lower(*arrays).compile(options)


def collectives(indices):
    own = indices + 3
    return (
        jax.lax.all_gather(own, "tp", tiled=True),
        jax.lax.psum(own * 2, "tp"),
        jax.lax.psum_scatter(own, "tp", tiled=True),
        jax.lax.all_to_all(own, "tp", 0, 0, tiled=True),
        jax.lax.ppermute(own, "tp", [(i, (i + 1) % 8) for i in range(8)]),
    )


mesh = mesh_of(8)
indices = jax.make_array_from_callback(
    (64,), NamedSharding(mesh, P("tp")), np.arange(64).__getitem__
)
mapped = jax.jit(jax.shard_map(collectives, mesh=mesh, in_specs=P("tp"), out_specs=P("tp")))
found["collectives"] = [np.asarray(y.addressable_data(0)).tolist() for y in mapped(indices)]

arrays = arguments(mesh)
with echoes.sampling(True):
    found["stock"] = operands.flaws(functools.partial(compiled(mesh, arrays), *arrays))
    zeros = drawn(mesh, arrays[0].shape, "tp", deviation=0), *arrays[1:]
    found["zeros"] = operands.flaws(functools.partial(compiled(mesh, arrays), *zeros))
with jax_overlap.initialize(mesh, "tp", rewrite=True, timeout_s=5) as group:
    found["group"] = repr(group)
    with echoes.sampling(True):
        found["ours"] = operands.flaws(functools.partial(compiled(mesh, arrays), *arrays))
    found["report"] = repr(jax_overlap.explain(program := compiled(mesh, arrays)))
    found["kernels"] = kernels.microseconds_by_kernel(functools.partial(program, *arrays))

footprint._MOST_GROWTH = float("inf")  # Between two ranks, the gather would take too much memory.
mesh = mesh_of(2)
arrays = arguments(mesh)
jax_overlap.rehearsal_devices(2, link_gb_s=10)
with jax_overlap.initialize(mesh, "tp", rewrite=True, timeout_s=5):
    program, clock = compiled(mesh, arrays), Stopwatch(devices[:1])
    found["slow_us"], _ = clock.time(clock.repeating(functools.partial(program, *arrays)))
    found["slow_bytes"] = jax_overlap.explain(program).totals.bytes
print(json.dumps(found))
