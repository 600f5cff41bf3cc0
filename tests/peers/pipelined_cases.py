"""Cases of the pipelined engine on the CUDA double: its numbers, and the machines that get it."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jax_overlap._engines import peer
from op_support import COLLECTIVES, Layer, with_gradients
from peers.cases import assert_falls_back
from peers.double_cases import changed
from peers.rig import Program

_WORKSPACE_BYTES = 8 << 20


def matmuls_of(rig, program):
    """Checks `program`, and returns the matmuls that each rank of this process made."""
    before = rig.double.records()["matmuls"]
    program.assert_exact()
    return (rig.double.records()["matmuls"] - before) / jax.local_device_count()


def with_backward_pass(rig, mesh, layer, dtype, **options):
    """The cotangents depend on the results, since XLA:CPU runs independent calls in any order."""
    inputs, fn = layer.inputs(mesh, rig.integers), layer.function(mesh, **options)

    def step(*inputs):
        ys, pullback = jax.vjp(fn, *inputs)
        return ys, pullback(tuple(jnp.sign(y) * (y % 4 == 1) for y in ys))[0]

    dys = tuple(np.sign(y) * (y % 4 == 1) for y in layer.results(inputs))
    ys, (dx, _, _) = layer.reference(inputs, dys)
    return Program(jax.jit(step), layer.place_inputs(mesh, inputs, dtype), (ys, dx))


def ampere_whole_and_by_shard(rig):
    """Each collective in both forms. Its backward pass reads the weights transposed."""
    mesh = rig.mesh()
    ranks, dtypes = mesh.size, itertools.cycle([jnp.bfloat16, jnp.float16, jnp.float32])
    one, two = ((24,),), ((24,), (8,))
    # Each with the matmuls of one rank, forward and backward.
    layers = {
        Layer("all_gather", (2, 3), 1, (16,), two): 4,
        Layer("all_gather", (2, 130), 1, (16,), two): 4 * ranks,
        Layer("all_gather", (257,), 0, (16,), one, bias=False): 2 * ranks,
        Layer("reduce_scatter", (2, 3), 1, (8,), one): 2,
        Layer("reduce_scatter", (2, 130), 1, (8,), one): 2 * ranks,
        Layer("reduce_scatter", (257,), 0, (8,), one, bias=False): 2 * ranks,
        Layer("all_reduce", (5,), 0, (8,), one): 1,
        Layer("all_reduce", (ranks + 1,), 0, (8,), ((1 << 15,),), bias=False): 1,
        Layer("all_reduce", (257 * ranks - 3,), 0, (8,), ((1040 // ranks // 8 * 8 + 8,),)): ranks,
    }
    with (
        changed(rig, True, architecture=80),
        rig.group(mesh, workspace_bytes=_WORKSPACE_BYTES) as g,
    ):
        assert g.engines == ("pipelined", "xla"), g
        for layer, matmuls in layers.items():
            if layer.collective == "all_reduce":
                program = rig.program_of(mesh, layer, dtype=next(dtypes))
            else:
                program = with_backward_pass(rig, mesh, layer, next(dtypes), engine="pipelined")
            assert matmuls_of(rig, program) == matmuls, layer
        assert all(endpoint.guards_intact() for endpoint in g._endpoints)


def shards_in_pieces(rig):
    """On four ranks, shards of 385 rows go in 4, 2, 1 and 1 pieces."""
    mesh, one = rig.mesh(), ((24,),)
    knobs = {"hop_bytes": -1, "shard_pieces": 4}
    with (
        mock.patch.object(peer, "completed", return_value=knobs),
        rig.group(mesh, workspace_bytes=_WORKSPACE_BYTES) as g,
    ):
        for collective, leading in itertools.product(COLLECTIVES[:2], [(385,), (2, 385)]):
            layer = Layer(collective, leading, len(leading) - 1, (8,), one)
            program = with_backward_pass(rig, mesh, layer, jnp.bfloat16, engine="pipelined")
            assert matmuls_of(rig, program) == 2 * 8, layer
        # The last owner has 384 rows, so the rank that starts with it skips the fourth piece.
        layer = Layer("all_reduce", (4 * 385 - 1,), 0, (8,), one)
        program = rig.program_of(mesh, layer, engine="pipelined")
        assert matmuls_of(rig, program) == (7 if rig.process == 2 else 8)
        assert all(endpoint.guards_intact() for endpoint in g._endpoints)


def float32_follows_the_precision(rig):
    """TF32 rounds 4097 to 4096, in the forward pass through x and in the backward through dy."""
    mesh = rig.mesh()
    layer = rig.layer(mesh)
    (x, ws, _), (dy,) = layer.arrays(mesh, rig.integers)
    placed = layer.place(mesh, ((4097 * x, ws, None), (4097 * dy,)), jnp.float32)

    def check(factor, default=None, **options):
        (y,), (dx, _, _) = layer.reference((factor * x, ws, None), (factor * dy,))
        step = with_gradients(layer.function(mesh, engine="pipelined", **options))
        with jax.default_matmul_precision(default):
            Program(jax.jit(lambda *a: step(*a)[0][0]), placed, y).assert_exact()
            Program(jax.jit(lambda *a: step(*a)[1][0]), placed, dx).assert_exact()

    with rig.group(mesh):
        check(4096)
        check(4097, "highest")
        check(4097, precision="highest")
        check(4096, "highest", precision="high")


def engines_take_turns(rig):
    mesh = rig.mesh()
    with rig.group(mesh, workspace_bytes=_WORKSPACE_BYTES):
        programs = [
            rig.program(mesh, collective, rows=rows, engine=engine)
            for collective, rows in zip(COLLECTIVES, (256, 256, 8), strict=True)
            for engine in ("fused", "pipelined")
        ]
        for program in programs * 2:
            program.assert_exact()


def other_architectures_avoid_the_hopper_kernel(rig):
    """No such group gets the Hopper kernel. `auto` overlaps with the other engine instead."""
    mesh, launches = rig.mesh(), rig.double.records()["launches"]
    rig.engine = "pipelined"
    for architecture, everywhere in ((80, True), (100, True), (100, False)):
        with changed(rig, everywhere, architecture=architecture), rig.group(mesh) as group:
            assert group.engines == ("pipelined", "xla"), group
            assert "only on Hopper" in repr(group) and f"sm_{architecture}" in repr(group)
            assert matmuls_of(rig, rig.program(mesh, rows=256, engine="auto")) == mesh.size
    assert rig.double.records()["launches"] == launches
    with changed(rig, architecture=75):
        assert_falls_back(rig, mesh, "(sm_80) or newer", "sm_75")
    with changed(rig, True, architecture=89, link="none"):
        assert_falls_back(rig, mesh, "offers no peer access", transport="peer")


def cublas_does_not_fit(rig):
    """The first case of its launch, since a process keeps a cuBLASLt once it has found one."""
    mesh, last = rig.mesh(), f"process {rig.processes - 1} cannot use cuBLASLt"
    with changed(rig, blas_version=0), rig.group(mesh) as group:
        assert group.engines == ("fused", "xla") and last in repr(group), group
        assert "neither loaded nor on the library path; install the jax[cuda" in repr(group)
        rig.program(mesh).assert_exact()
    with changed(rig, architecture=80, blas_version=0):
        assert_falls_back(rig, mesh, last, "install the jax[cuda", engine="pipelined", rows=256)


def driver_is_too_old(rig):
    with changed(rig, driver_version=11080):
        culprit = f"process {rig.processes - 1} cannot use its GPUs"
        assert_falls_back(rig, rig.mesh(), culprit, "supports CUDA 11.8", "update the driver")
