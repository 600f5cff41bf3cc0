"""Number cases of the grouped matmuls, against loops over experts in NumPy."""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from gpu.numbers_cases import BF16, F16, LATE_S, case
from gpu.numbers_rig import relative_errors
from jax_overlap import all_gather_ragged_dot, collective_matmul, ragged_dot_reduce_scatter
from op_support import put

RANKS = (2, 4, 8)


@dataclasses.dataclass(frozen=True)
class Experts:
    """Every array has one entry for each rank."""

    tokens: int
    rows: int
    experts: int
    k: int
    n: int
    routing: str = "uneven"
    dtype: type = BF16

    def route(self, rig):
        """Padding names tokens that do not exist."""
        rng, ranks = rig.rng, rig.ranks
        used = rng.integers(self.rows // 2, self.rows, ranks, endpoint=True)
        used[1] *= self.routing != "empty_rank"
        odds = rng.dirichlet(np.full(self.experts, 0.4))
        odds = np.eye(self.experts)[-1] if self.routing == "one_expert" else odds
        rows = np.stack([np.resize(rng.permutation(ranks * self.tokens), self.rows) for _ in used])
        rows = np.where(np.arange(self.rows) < used[:, None], rng.permuted(rows, axis=1), -7)
        return rows.astype(np.int32), rng.multinomial(used, odds).astype(np.int32)

    def arrays(self, rig, draw, combines):
        """The op's floating operands, and its dy."""
        inputs, results = (self.rows, self.tokens) if combines else (self.tokens, self.rows)
        shapes = (inputs, self.k), (self.experts, self.k, self.n), (results, self.n)
        x, w, dy = (draw((rig.ranks, *shape)) for shape in shapes)
        gates = rig.rng.choice(np.float32([-1, 1, 2]), (rig.ranks, self.rows))
        return (x, w, gates)[: 2 + combines], dy

    def function(self, rig, combines, engine):
        def local(routing, x, w, *gates):
            options = {"axis_name": "tp", "engine": engine}
            arrays = x[0], w[0], routing[0][0], routing[1][0]
            if not combines:
                return all_gather_ragged_dot(*arrays, **options)[None]
            options |= {"tokens": self.tokens, "gates": gates[0][0]}
            return ragged_dot_reduce_scatter(*arrays, **options)[None]

        return jax.shard_map(local, mesh=rig.mesh, in_specs=P("tp"), out_specs=P("tp"))

    def place(self, rig, arrays):
        def one(value):
            return put(
                rig.mesh, value, P("tp"), value.dtype if value.dtype == np.int32 else self.dtype
            )

        return jax.tree.map(one, arrays)


def groups(routing):
    """Each one's rank, expert, rows and tokens."""
    for rank, (rows, sizes) in enumerate(zip(*routing, strict=True)):
        for expert, end in enumerate(np.cumsum(sizes)):
            own = slice(end - sizes[expert], end)
            yield rank, expert, own, rows[own]


def flat(by_rank):
    return by_rank.reshape(-1, by_rank.shape[-1])


def reference(routing, operands, dy):
    """The result, and the gradient of each operand."""
    x, w, *gates = operands
    y, dx, dw, *dgates = found = [np.zeros_like(value) for value in (dy, *operands)]
    for rank, expert, own, tokens in groups(routing):
        weight = w[rank, expert]
        if gates:
            gate, product, incoming = (
                gates[0][rank, own, None],
                x[rank, own] @ weight,
                flat(dy)[tokens],
            )
            np.add.at(flat(y), tokens, gate * product)
            dx[rank, own] = gate * incoming @ weight.T
            dw[rank, expert] = (gate * x[rank, own]).T @ incoming
            dgates[0][rank, own] = (product * incoming).sum(1)
        else:
            y[rank, own] = flat(x)[tokens] @ weight
            np.add.at(flat(dx), tokens, dy[rank, own] @ weight.T)
            dw[rank, expert] = flat(x)[tokens].T @ dy[rank, own]
    return found


def with_gradients(rig, layer, routing, operands, dy, engine):
    """In two programs: on the CUDA double, independent calls of one start in any order."""
    fn = layer.function(rig, len(operands) == 3, engine)
    routing, operands, dy = layer.place(rig, (routing, operands, dy))
    ours = engine != "xla"

    def forward(routing, operands):
        return jax.vjp(functools.partial(fn, routing), *operands)

    y, pullback = rig.compile(forward, routing, operands, calls=1 * ours)(routing, operands)
    backward = rig.compile(lambda pullback, dy: pullback(dy), pullback, dy, calls=2 * ours)
    return [y, *backward(pullback, dy)]


@case(*RANKS, pipelined=())
def experts_exact(rig):
    """Results and all gradients. Whatever is padding holds NaN."""
    layers = [
        Experts(40, 300, 5, 136, 328),
        Experts(33, 140, 1, 72, 8, "empty_rank", F16),
        Experts(64, 264, 3, 8, 72, "one_expert"),
        Experts(16, 60, 256, 8, 8),
    ]
    layers += [Experts(300, 2400, 7, 1096, 1288)] * (not rig.on_cpu)
    for layer in layers:
        draw = functools.partial(
            rig.sparse, density=min(1, 8 / np.sqrt(max(layer.k, layer.n))) ** 2
        )
        for combines in False, True:
            routing, (operands, dy) = layer.route(rig), layer.arrays(rig, draw, combines)
            expected = reference(routing, operands, dy)
            for by_row in (operands[0], operands[2]) if combines else (dy,):
                by_row[routing[0] < 0] = np.nan
            found = with_gradients(rig, layer, routing, operands, dy, rig.engine)
            rig.expect_exact(f"{layer} combines={combines}", found, expected, may_be_zero=True)


@case(*RANKS, pipelined=())
def experts_accuracy(rig):
    """On random data, as close as the `lax` expression, and the same bits every time."""
    layer, ratios = Experts(64, 400, 4, 264, 136), []
    for combines in False, True:
        data = layer.route(rig), *layer.arrays(rig, rig.normal, combines)
        ours, again, theirs = (
            with_gradients(rig, layer, *data, e) for e in (rig.engine, rig.engine, "xla")
        )
        errors, allowed = (relative_errors(each, reference(*data)) for each in (ours, theirs))
        ratios += [round(errors[path] / allowed[path], 2) for path in errors]
        same = (
            np.array_equal(*(v.addressable_data(0) for v in pair))
            for pair in zip(ours, again, strict=True)
        )
        rig.expect(all(same), "two runs differ")
    rig.figures["error_over_xla"] = ratios
    rig.expect(all(ratio <= 1.5 for ratio in ratios), f"errors over xla's: {ratios}")


@case(*RANKS, pipelined=(), first_sequence=2**32 - 20)
def experts_skewed(rig):
    """One program in a CUDA graph, with new routing each time and each rank late in turn.

    A scan takes each layer's weights in place, and a dense call comes between the two ops.
    """
    depth, layer = 2, Experts(24, 150, 6, 72, 72)
    dispatch, combine = (layer.function(rig, combines, rig.engine) for combines in (False, True))

    @jax.shard_map(mesh=rig.mesh, in_specs=P("tp"), out_specs=P("tp"))
    def add_ranks(h):
        eye = jnp.eye(layer.n, dtype=h.dtype)
        return collective_matmul(h, eye, axis_name="tp", collective="all_reduce", engine=rig.engine)

    def program(routing, x, ws, gates):
        def step(x, w):
            h = jnp.sign(add_ranks(dispatch(routing, x, w)))
            return jnp.sign(combine(routing, h, w, gates)), None

        return lax.scan(step, x, ws.swapaxes(0, 1))[0]

    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    compiled, draw = None, functools.partial(rig.sparse, density=0.2)
    for run in range(4 if rig.on_cpu else 24):
        routing, ((x, _), _) = layer.route(rig), layer.arrays(rig, draw, False)
        (_, _, gates), _ = layer.arrays(rig, draw, True)
        ws = draw((rig.ranks, depth, layer.experts, layer.k, layer.n))
        placed = layer.place(rig, (routing, x, ws, gates))
        compiled = compiled or rig.compile(program, *placed, calls=3, options=options)
        for w in ws.swapaxes(0, 1):
            h = reference(routing, (x, w), np.zeros((rig.ranks, layer.rows, layer.n), np.float32))[
                0
            ]
            h = np.broadcast_to(np.sign(h.sum(0)), h.shape)
            x = np.sign(reference(routing, (h, w, gates), x)[0])
        time.sleep(LATE_S * (run % rig.ranks == rig.rank))
        rig.expect_exact(f"run {run}", compiled(*placed), x)


def bad_routing(rig, spoil, argument):
    layer = Experts(8, 40, 3, 8, 8)
    routing, (operands, _) = layer.route(rig), layer.arrays(rig, rig.integers, True)
    spoil(routing[0][1], routing[1][1])
    placed = layer.place(rig, (routing, *operands))
    compiled = rig.compile(layer.function(rig, True, rig.engine), *placed, calls=1)
    rig.meet("compiled")
    rig.expect(np.isnan(compiled(*placed).addressable_data(0)).all(), "numbers came out")
    rig.expected_fault = f", {argument} on rank 1"


@case(*RANKS, pipelined=())
def experts_bad_row(rig):
    bad_routing(rig, lambda rows, sizes: rows.put(0, 8 * rig.ranks), "rows")


@case(2, pipelined=())
def experts_bad_sizes(rig):
    bad_routing(
        rig, lambda rows, sizes: sizes.put([0, 1, 2], [2**31 - 1, 2**31 - 1, 4]), "group_sizes"
    )
