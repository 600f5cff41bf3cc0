"""Number cases of calls that run as several: in pieces, or over two hosts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from fp8_support import ScaledLayer
from gpu.numbers_cases import BF16, case, describe, matrix, pattern
from gpu.numbers_experts import Experts, reference
from gpu.numbers_training import mlp_reference, mlp_step, place
from jax_overlap import collective_matmul
from op_support import COLLECTIVES, Layer, put

SMALL, PROMISED = 16 << 10, 16 << 20


SEVERAL = range(2, 1000)


def with_gradients(rig, fn, inputs, dy, calls):
    """In two programs: on the CUDA double, independent calls of one start in any order."""

    def forward(inputs):
        return jax.vjp(fn, *inputs)

    y, pullback = rig.compile(forward, inputs, calls=calls[0])(inputs)
    backward = rig.compile(lambda pullback, dy: pullback(dy), pullback, dy, calls=calls[1])
    return y, backward(pullback, dy)


def check_dense(rig, layers):
    for layer in layers:
        arrays = layer.arrays(rig.mesh, functools.partial(rig.sparse, density=0.5))
        fn, placed = layer.function(rig.mesh, engine=rig.engine), layer.place(rig.mesh, arrays)
        # An all-reduce's backward pass is local. A gather needs less workspace than a reduction.
        calls = (
            (SEVERAL, range(1, 1000))
            if layer.collective != "all_reduce"
            else (rig.hosts > 1 or SEVERAL, 0)
        )
        found = with_gradients(rig, fn, *placed, calls)
        rig.expect_exact(describe(layer), found, layer.reference(*arrays))


def check_scaled(rig, layers):
    for layer in layers:
        inputs = layer.inputs(rig.mesh, rig.integers)
        fn, placed = (
            layer.function(rig.mesh, engine=rig.engine),
            layer.place_inputs(rig.mesh, inputs),
        )
        found = rig.compile(fn, *placed, calls=range(1, 100))(*placed)
        rig.expect_exact(describe(layer), found, layer.results(inputs))


def check_mlp(rig, rows, k, f):
    """Its activation and the derivative stay in the gathers."""
    rows, f = rows * rig.ranks, f * rig.ranks
    x, dy = (rig.sparse((rows, k), 3 / k) for _ in range(2))
    ups = [rig.sparse((k, f), 0.3) for _ in range(2)]
    arrays = x, ups, rig.sparse((f, k), 6 / f), [rig.integers((f,)) for _ in ups], dy
    step, specs = mlp_step(rig, "relu", True, True)
    placed = place(rig, specs, arrays)
    found = rig.compile(step, *placed, calls=range(8, 1000))(*placed)
    rig.expect_exact("mlp", found, mlp_reference("relu", *arrays))


def check_experts(rig, layer, calls):
    for combines in False, True:
        draw = functools.partial(rig.sparse, density=0.4)
        routing, (operands, dy) = layer.route(rig), layer.arrays(rig, draw, combines)
        expected = reference(routing, operands, dy)
        for by_row in (operands[0], operands[2]) if combines else (dy,):
            by_row[routing[0] < 0] = np.nan
        routing, operands, dy = layer.place(rig, (routing, operands, dy))
        fn = layer.function(rig, combines, rig.engine)
        y, (_, *gradients) = with_gradients(rig, fn, (routing, *operands), dy, calls)
        rig.expect_exact(
            f"experts, combines={combines}", [y, *gradients], expected, may_be_zero=True
        )


@case(2, pipelined=(2,), workspace_bytes=SMALL)
def pieces_forms(rig):
    """By rows, by runs of rows and by columns, with a short last piece."""
    layers = [
        matrix("all_gather", 150, 136, 24, 16, bias=True),
        Layer("all_gather", (5, 40), 1, (72,), ((24,),)),
        Layer("all_gather", (300,), 1, (40,), ((24,),)),
        matrix("reduce_scatter", 150, 8, 40, bias=True),
        matrix("reduce_scatter", 8, 136, 600, bias=True),
        Layer("reduce_scatter", (150,), 1, (24,), ((40,),)),
        matrix("all_reduce", 299, 24, 40, bias=True),
    ]
    check_dense(rig, layers)
    scaled = ScaledLayer.matrix
    check_scaled(
        rig,
        [
            scaled("all_gather", 152, 256, 128, scaling="block"),
            scaled("all_gather", 150, 144, 16, scaling="tensor"),
            scaled("reduce_scatter", 150, 48, 48, scaling="row"),
        ],
    )
    check_mlp(rig, 130, 72, 24)
    if rig.engine == "fused":
        check_experts(rig, Experts(130, 300, 3, 72, 72), (SEVERAL, range(3, 1000)))


@case(2, 3, pipelined=(), workspace_bytes=6 * SMALL)
def pieces_forms_in_place(rig):
    """Portions by rows, by runs of rows and by both, of which the last overlaps the one before."""
    layers = [
        Layer("reduce_scatter", (600,), 1, (24,), ((40,),), bias=True),
        Layer("reduce_scatter", (7, 100), 1, (8,), ((40,),)),
        Layer("reduce_scatter", (2, 600), 1, (8,), ((16,),)),
        matrix("all_reduce", 1601, 8, 40),
    ]
    for layer in layers:
        before = rig.figures.get("further_portions", 0)
        check_dense(rig, [layer])
        rig.expect(rig.figures["further_portions"] > before, f"{describe(layer)} has no portions")


@case(4, 8, pipelined=(4,), hosts=2, lines=True)
def hosts_forms(rig):
    layers = [
        Layer("all_gather", (3, 20), 1, (40,), ((24,), (8,))),
        Layer("all_gather", (19,), 1, (8,), ((24,),)),
        matrix("all_reduce", 19, 8, 40, bias=True),
    ]
    layers += [
        Layer("reduce_scatter", (2, 9), 1, (8,), ((40,),)),
        Layer("reduce_scatter", (19,), 1, (8,), ((16,),)),
    ]
    check_dense(rig, layers)
    if rig.ranks == 4:
        scaled = ScaledLayer.matrix
        check_scaled(
            rig,
            [
                scaled("all_gather", 24, 48, 16, scaling="tensor"),
                scaled("reduce_scatter", 24, 128, 128, scaling="block"),
                scaled("reduce_scatter", 24, 48, 16, scaling="row", axis=1),
                scaled("all_reduce", 19, 48, 16, scaling="row"),
            ],
        )
        check_mlp(rig, 20, 72, 24)
    if rig.engine == "fused":
        check_experts(rig, Experts(12, 90, 3, 24, 40), (1, 2))


@case(4, pipelined=(), hosts=2, workspace_bytes=SMALL)
def hosts_in_pieces(rig):
    check_dense(rig, [matrix("all_gather", 150, 72, 8, bias=True)])


def large_errors(rig, collective, m, n, k, seed):
    """Of the result and both gradients, on the device, against XLA's unsharded products."""
    ranks, rank = rig.ranks, lax.axis_index("tp")
    shapes = (m, k), (k, n), (m, n)
    x, w, dy = (pattern(seed + i, shape, (0, 0), 8) for i, shape in enumerate(shapes))
    split = {"all_gather": (0, 1, 1), "reduce_scatter": (1, 0, 0), "all_reduce": (1, 0, None)}

    def own(array, axis):
        if axis is None:
            return array
        size = array.shape[axis] // ranks
        return lax.dynamic_slice_in_dim(array, rank * size, size, axis)

    x_axis, w_axis, y_axis = split[collective]
    call = functools.partial(
        collective_matmul, axis_name="tp", collective=collective, engine=rig.engine
    )
    y, pullback = jax.vjp(call, own(x, x_axis), own(w, w_axis))
    expected = own(x @ w, y_axis), own(dy @ w.T, x_axis), own(x.T @ dy, w_axis)
    marks = (
        [(ours != theirs).sum(), (theirs != 0).sum(), (abs(theirs) > 256).sum(), theirs.size]
        for ours, theirs in zip((y, *pullback(own(dy, y_axis))), expected, strict=True)
    )
    return jnp.array(list(marks), jnp.int32)[None]


@case(2, pipelined=(2,), workspace_bytes=PROMISED)
def ten_workspaces(rig):
    """A gather's shard, and a reduction's partial result, are ten times the workspace."""
    rows, wide, narrow = 10 * PROMISED // 8192 // BF16.dtype.itemsize, 8192, 256 * rig.ranks
    shapes = {collective: (rows, wide, narrow) for collective in COLLECTIVES}
    shapes["all_gather"] = rows * rig.ranks, narrow, wide
    seed = put(rig.mesh, np.array(1), P(), jnp.uint32)
    for collective, sizes in shapes.items():
        errors = functools.partial(large_errors, rig, collective, *sizes)
        step = jax.shard_map(errors, mesh=rig.mesh, in_specs=P(), out_specs=P("tp"))
        counts = rig.compile(step, seed, calls=range(10, 100))(seed)
        wrong, nonzero, inexact, sizes = np.asarray(counts.addressable_data(0))[0].T
        assert (nonzero > sizes // 2).all() and not inexact.any(), f"{collective}: unfit data"
        rig.count("values_checked", int(sizes.sum()))
        rig.expect(not wrong.any(), f"{collective}: {wrong} values of y, dx and dw are wrong")
