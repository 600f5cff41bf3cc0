"""Number cases of the grouped matmuls that involve no peer."""

import functools

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from gpu.numbers_cases import F16, case
from gpu.numbers_experts import Experts, groups
from jax_overlap._engines.epilogue import Activation
from jax_overlap._engines.kinds import RAGGED, ROWS_BY_ROWS
from jax_overlap._op.grouped import Form


def all_forms(rig, layer):
    """The product, the same with a gate, dx and dw."""

    @jax.shard_map(mesh=rig.mesh, in_specs=P("tp"), out_specs=P("tp"))
    def run(*arrays):
        *rows, x, w, dy = (array[0] for array in arrays)
        form = Form(("tp",), rig.ranks, rig.engine, layer.tokens)
        found = [
            form.run(RAGGED, x, w, rows),
            form.run(RAGGED, x, w, rows, steps=(Activation("relu", gated=True),)),
            form.flipped.run(RAGGED, dy, w, rows),
            form.run(ROWS_BY_ROWS, x, dy, rows),
        ]
        return [y[None] for (y,) in found]

    return run


def reference(routing, x, w, dy):
    y, dx, dw = (np.zeros_like(like) for like in (dy, x, w))
    for rank, expert, own, _ in groups(routing):
        y[rank, own] = x[rank, own] @ w[rank, expert]
        dx[rank, own] = dy[rank, own] @ w[rank, expert].T
        dw[rank, expert] = x[rank, own].T @ dy[rank, own]
    gate, up = np.split(y, 2, -1)
    return [y, np.maximum(gate, 0) * up, dx, dw]


def arrays(rig, layer, draw):
    shapes = (layer.rows, layer.k), (layer.experts, layer.k, layer.n), (layer.rows, layer.n)
    return [draw((rig.ranks, *shape)) for shape in shapes]


@case(2, pipelined=())
def ragged_exact(rig):
    """Whatever is padding holds NaN."""
    layers = [
        Experts(40, 300, 5, 136, 336),
        Experts(33, 141, 1, 72, 16, "empty_rank", F16),
        Experts(64, 520, 3, 264, 80, "one_expert"),
        Experts(16, 60, 256, 8, 16),
    ]
    layers += [Experts(300, 2400, 7, 1096, 1296)] * (not rig.on_cpu)
    for layer in layers:
        draw = functools.partial(rig.sparse, density=min(1, 4 / np.sqrt(layer.k)))
        routing, (x, w, dy) = layer.route(rig), arrays(rig, layer, draw)
        expected = reference(routing, x, w, dy)
        x[routing[0] < 0] = dy[routing[0] < 0] = np.nan
        placed = layer.place(rig, (*routing, x, w, dy))
        found = rig.compile(all_forms(rig, layer), *placed, calls=4)(*placed)
        rig.expect_exact(str(layer), found, expected, may_be_zero=True)
