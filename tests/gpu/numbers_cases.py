"""The cases of the number tests. Each runs on every rank, with a fresh group filled with NaN.

Ranks draw the same global arrays, so each holds different data and can check its own part.
Cases are in running order: those that need XLA's own collectives come last.
"""

import dataclasses
import functools
import hashlib
import itertools
import time
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_overlap
from fp8_support import ScaledLayer
from gpu.numbers_rig import relative_errors
from jax_overlap import collective_matmul
from jax_overlap._base import state
from jax_overlap._engines import peer, registry
from jax_overlap._engines.epilogue import Bias
from jax_overlap._engines.kinds import KINDS
from jax_overlap._engines.problem import Problem
from jax_overlap._op import primitive
from jax_overlap._op.precision import allows_tf32
from op_support import COLLECTIVES, Layer, put, with_gradients, xla_collectives

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
PRECISIONS = (lax.Precision.DEFAULT, lax.Precision.HIGHEST)
# The pipelined engine takes two hops for a larger all-reduce, whatever the ranks and the link.
ONE_HOP_BYTES = 512 << 10
SKEWED_CALLS = 120
# Longer than a turn of each of 8 processes on one GPU.
LATE_S = 0.03


@dataclasses.dataclass(frozen=True)
class Case:
    run: Callable
    ranks: dict[str, tuple[int, ...]]
    """By engine."""
    workspace_bytes: int
    first_sequence: int
    lines: bool
    """The serving kernel may take its calls. Most are so small that it would take them all."""
    hosts: int
    """How many the processes count as."""


CASES = {}


def case(
    *fused,
    pipelined=(2, 4, 8),
    host=(),
    workspace_bytes=32 << 20,
    first_sequence=1,
    lines=False,
    hosts=1,
):
    """The arguments are the rank counts at which each engine runs the case."""

    def register(run):
        ranks = {"fused": fused, "pipelined": pipelined, "host": host}
        CASES[run.__name__] = Case(run, ranks, workspace_bytes, first_sequence, lines, hosts)
        return run

    return register


def cases_for(ranks):
    """Each as "engine-case", for every engine on peer memory, and for "host"."""
    pairs = itertools.product(CASES, (*registry.ON_PEERS, "host"))
    return [f"{engine}-{name}" for name, engine in pairs if ranks in CASES[name].ranks[engine]]


def matrix(collective, rows, k, *ns, bias=False):
    """A layer on 2-D arrays. `rows` is per rank, except in an all-reduce."""
    return Layer(collective, (rows,), 0, (k,), tuple((n,) for n in ns), bias)


def four_kinds(bias):
    """Both sizes of all-reduce beside the other two collectives. No size fills a tile."""
    return [
        matrix("all_gather", 72, 136, 200, bias=bias),
        matrix("reduce_scatter", 72, 136, 200, bias=bias),
        matrix("all_reduce", 19, 136, 200, bias=bias),
        matrix("all_reduce", 523, 72, 520, bias=bias),
    ]


def kinds(rig, bias):
    """For the pipelined engine, also each collective with enough rows to go shard by shard."""
    if rig.engine == "fused":
        return four_kinds(bias)
    rows = 259 * rig.ranks - 1
    return [
        *four_kinds(bias)[:3],
        matrix("all_reduce", 251, 72, 1048, bias=bias),
        matrix("all_gather", 259, 72, 40, bias=bias),
        matrix("reduce_scatter", 259, 40, 72, bias=bias),
        matrix("all_reduce", rows, 40, ONE_HOP_BYTES // (2 * rows) // 8 * 8 + 8, bias=bias),
    ]


def fp8_kinds(rig):
    return [
        ScaledLayer.matrix("all_gather", 72, 144, 208, scaling="tensor"),
        ScaledLayer.matrix("all_gather", 264, 640, 128, scaling="block"),
        ScaledLayer.matrix("reduce_scatter", 72, 144, 208, scaling="row"),
        ScaledLayer.matrix("all_reduce", 8 * rig.ranks, 128, 128, scaling="block"),
    ]


def describe(layer):
    shapes = f"{layer.leading} axis {layer.axis} k {layer.contracted} n {layer.features}"
    shapes += f" scales {layer.scalings}" if isinstance(layer, ScaledLayer) else ""
    return f"{layer.collective} {shapes}{' bias' * layer.bias}{' to float32' * layer.widens}"


@dataclasses.dataclass(frozen=True)
class Check:
    """One forward computation: `fn(x, ws, biases)` must equal `expected(inputs)`."""

    layer: Layer
    fn: Callable
    expected: Callable
    dtype: type = BF16
    remark: str = ""
    calls: int = 1

    @property
    def label(self):
        return f"{describe(self.layer)} {self.dtype.__name__} {self.remark}"


def forward(rig, layer, dtype=BF16, precision=None, engine=None):
    engine = engine or rig.engine
    fn = layer.function(rig.mesh, engine=engine, precision=precision)
    remark = f"{engine} {precision or ''}"
    return Check(layer, fn, layer.results, dtype, remark, calls=int(engine == rig.engine))


class Batch:
    """Several checks in one program, since compiling costs more than running."""

    def __init__(self, rig, checks, options=None, calls=None):
        self.rig, self.checks = rig, checks
        self.compiled = rig.compile(
            lambda inputs: [c.fn(*i) for c, i in zip(checks, inputs, strict=True)],
            self.draw()[1],
            calls=calls or sum(c.calls for c in checks),
            options=options,
        )

    def draw(self):
        """Fresh inputs, on the host and on the device."""
        mesh = self.rig.mesh
        host = [c.layer.inputs(mesh, self.rig.integers) for c in self.checks]
        pairs = zip(self.checks, host, strict=True)
        return host, [c.layer.place_inputs(mesh, inputs, c.dtype) for c, inputs in pairs]

    def verify(self, host, results, when=""):
        for check, inputs, found in zip(self.checks, host, results, strict=True):
            self.rig.expect_exact(when + check.label, found, check.expected(inputs))

    def run(self, when=""):
        host, placed = self.draw()
        self.verify(host, self.compiled(placed), when)


def transposed(rig, layer, dtype, precision=None):
    """The kernel reads each weight as [N, K], which the public op does only in a backward pass."""
    group = state.find(rig.mesh.shape_tuple, ("tp",))
    form = {"hidden": layer.hidden, "result": jnp.float32 if layer.widens else None}
    form |= {"tf32": allows_tf32(precision), "epilogue": (Bias(),), "transposed": True}

    def local(x, ws, biases):
        operands = {"x": [x[None]], "w": [w.T for w in ws], "bias": biases or ()}
        problem = Problem.of(KINDS[layer.collective], group.ranks, operands, **form)
        spec = primitive.Spec(problem, ("tp",), group, rig.engine, precision=precision)
        ys = primitive.bind(spec, operands)
        return tuple(y[0] for y in ys[: len(ws)])

    in_specs, out_specs = layer.specs()
    fn = jax.shard_map(local, mesh=rig.mesh, in_specs=in_specs, out_specs=out_specs)
    return Check(layer, fn, layer.results, dtype, f"transposed {precision or ''}")


@case(2, 4, host=(2,))
def options(rig):
    """Every collective, dtype, bias and weight layout."""
    types = [(BF16, None), (F16, None)]
    if rig.engine == "pipelined":
        types += [(F32, precision) for precision in PRECISIONS]
    options = itertools.product(types, (False, True), (forward, transposed))
    checks = [
        make(rig, layer, *arithmetic)
        for arithmetic, bias, make in options
        for layer in kinds(rig, bias)
    ]
    Batch(rig, checks).run()
    rig.expect_forms(*(f"{c}/{form}" for c in COLLECTIVES for form in ("whole", "by_shard")))
    rig.expect_forms("all_reduce/one_hop")


@case(2, 3, 4, host=(2, 3, 4))
def ragged_sizes(rig):
    """Row counts around the tile's size, with N and K off it."""
    checks = []
    for rows in (1, 8, 127, 129, 256, 512):
        wide = ONE_HOP_BYTES // (2 * rows) // 64 * 64 + 72
        layers = [matrix(collective, rows, 72, 200, bias=True) for collective in COLLECTIVES]
        layers.append(
            matrix("all_reduce", rows, 8 if rows == 1 or rig.ranks == 8 else 72, wide, bias=True)
        )
        checks += [forward(rig, layer) for layer in layers]
    Batch(rig, checks).run()
    rig.expect_forms("whole", "by_shard")


@case(2, 4)
def every_axis(rig):
    """A global x of [4, 256, 512], gathered and scattered along each leading dimension."""
    sizes = max(4, rig.ranks), 256
    layers = [Layer("all_reduce", (4, 256), 1, (512 // rig.ranks,), ((n,),)) for n in (40, 264)]
    for axis in (0, 1):
        leading = tuple(size // rig.ranks if i == axis else size for i, size in enumerate(sizes))
        layers.append(Layer("all_gather", leading, axis, (512,), ((136,),)))
        layers.append(Layer("reduce_scatter", leading, axis, (512 // rig.ranks,), ((136,),)))
    # Many short runs of rows, none of them aligned with a tile.
    layers += [Layer(c, (37, 3, 5), 1, (2, 20), ((3, 24),)) for c in COLLECTIVES]
    # Runs that are long enough for the pipelined engine to multiply and copy in batches.
    layers += [Layer(c, (3, 130), 1, (40,), ((72,),)) for c in COLLECTIVES[:2]]
    Batch(rig, [forward(rig, layer) for layer in layers]).run()
    rig.expect_forms("whole", "by_shard")


@case()
def shard_pieces(rig):
    """Shards of 385 rows go in up to four pieces. An all-reduce's last owner lacks the fourth."""
    layers = [matrix(collective, 385, 72, 40, bias=True) for collective in COLLECTIVES[:2]]
    layers += [Layer(collective, (2, 385), 1, (40,), ((72,),)) for collective in COLLECTIVES[:2]]
    layers.append(matrix("all_reduce", 385 * rig.ranks - 1, 40, 72, bias=True))
    knobs = {"hop_bytes": -1, "shard_pieces": 4}
    with mock.patch.object(peer, "completed", return_value=knobs):
        Batch(rig, [forward(rig, layer) for layer in layers]).run()
    rig.expect_forms(*(f"{collective}/in_pieces" for collective in COLLECTIVES))


def tangent(rig, layer):
    """The tangent of a reduction is one call on two (x, w) pairs. Along the inputs it is 2 y."""
    fn = layer.function(rig.mesh, engine=rig.engine)
    return Check(
        layer,
        lambda *inputs: jax.jvp(fn, inputs, inputs)[1],
        lambda inputs: tuple(2 * y for y in layer.results(inputs)),
        remark="two pairs",
    )


def bias_by_rank(rig, layer):
    """Each rank adds its own bias to the rows that it receives."""

    def local(x, ws, biases):
        bias = biases[0] + lax.axis_index("tp").astype(BF16)
        options = {"axis_name": "tp", "collective": "reduce_scatter", "engine": rig.engine}
        return (collective_matmul(x, ws[0], bias=bias, **options),)

    def expected(inputs):
        return (layer.results(inputs)[0] + np.arange(rig.ranks).repeat(layer.leading[0])[:, None],)

    in_specs, out_specs = layer.specs()
    fn = jax.shard_map(local, mesh=rig.mesh, in_specs=in_specs, out_specs=out_specs)
    return Check(layer, fn, expected, remark="bias by rank")


@case(2, 4, pipelined=(2,))
def several_parts(rig):
    shared = matrix(
        "all_gather", 130 if rig.engine == "fused" else 259, 136, 264, 8, 72, 128, bias=True
    )
    checks = [forward(rig, shared), transposed(rig, shared, BF16)]
    checks += [tangent(rig, layer) for layer in kinds(rig, False) if not layer.splits_features]
    checks.append(bias_by_rank(rig, four_kinds(bias=True)[1]))
    Batch(rig, checks).run()


def run_steps(rig, steps):
    """Each step is a batch, a rank or None, and seconds for that rank to idle. No other waits."""
    inputs = [batch.draw() for batch, _, _ in steps]
    jax.block_until_ready([placed for _, placed in inputs])
    results = []
    for (batch, late, seconds), (_, placed) in zip(steps, inputs, strict=True):
        if rig.rank == late:
            jax.block_until_ready(results[-1:])
            time.sleep(seconds)
        results.append(batch.compiled(placed))
    for i, ((batch, late, _), (host, _)) in enumerate(zip(steps, inputs, strict=True)):
        batch.verify(host, results[i], f"step {i} (late rank: {late}): ")
        rig.count("calls_made", sum(check.calls for check in batch.checks))


@case(2, 4)
def changing_shapes(rig):
    """200 calls that change rows and collective each time, with no wait on the host between."""
    row_counts = (4096, 64, 1024)

    @functools.cache
    def program(collective, rows):
        rows //= 1 if collective == "all_reduce" else rig.ranks
        n = 24 if collective == "all_gather" else 72
        return Batch(rig, [forward(rig, matrix(collective, rows, 16, n))])

    programs = [program(COLLECTIVES[(i + i // 3) % 3], row_counts[i % 3]) for i in range(200)]
    run_steps(rig, [(batch, None, 0) for batch in programs])
    rig.expect_forms("whole", "by_shard")


def taking_turns(rig, rows, engines):
    """Four calls, each on the result of the one before, for which `engines` take turns."""
    layer = matrix("all_gather", rows, 16, 16)
    collectives = ("all_gather", "reduce_scatter", "all_gather", "all_reduce")

    def local(x, ws, _):
        for collective, engine in zip(collectives, engines * 2, strict=True):
            w = ws[0] if collective == "all_gather" else ws[0].T
            options = {"axis_name": "tp", "collective": collective, "engine": engine}
            x = collective_matmul(jnp.sign(x), w, **options)
        return x

    def expected(inputs):
        x, (w,), _ = inputs
        return functools.reduce(lambda x, w: np.sign(x) @ w, [w, w.T] * 2, x)

    fn = jax.shard_map(local, mesh=rig.mesh, in_specs=layer.specs()[0], out_specs=P())
    return Check(layer, fn, expected, remark=" then ".join(engines), calls=len(collectives))


def alternations(rig):
    """The engines in each order, on few rows and on enough to go shard by shard."""
    orders = list(itertools.permutations(registry.ON_PEERS))
    return [taking_turns(rig, rows, order) for rows in (24, 259) for order in orders]


@case(pipelined=(3,))
def alternating(rig):
    """Both engines in one program. `skew_alternating` does so with the other rank counts."""
    batch = Batch(rig, alternations(rig))
    for i in range(3):
        batch.run(f"run {i}: ")
    rig.expect_forms("whole", "by_shard")


def run_under_skew(rig, checks):
    """Makes `SKEWED_CALLS` calls in random order, with a random rank late at each step."""
    batches = [Batch(rig, [check]) for check in checks]
    draws = rig.rng.integers((len(batches), rig.ranks), size=(SKEWED_CALLS // checks[0].calls, 2))
    steps = [(batches[index], late, rig.rng.random() * LATE_S) for index, late in draws]
    run_steps(rig, steps)


@case(2, host=(2, 3, 4), first_sequence=2**32 - SKEWED_CALLS // 2)
def skew(rig):
    """The sequence number passes 2^32 on the way. The streams rig has the long form."""
    run_under_skew(rig, [forward(rig, layer) for layer in kinds(rig, False) + fp8_kinds(rig)])
    rig.expect_forms("whole", "by_shard", "one_hop")


@case(first_sequence=2**32 - SKEWED_CALLS // 2)
def skew_alternating(rig):
    run_under_skew(rig, alternations(rig))
    rig.expect_forms("whole", "by_shard")


@case(2, host=(2, 3, 4))
def late_ranks(rig):
    """Each rank is late for each kind of call, and for the engines taking turns."""
    checks = [forward(rig, layer) for layer in kinds(rig, False) + fp8_kinds(rig)]
    if (rig.engine, rig.transport) == ("pipelined", "peer"):
        checks.append(taking_turns(rig, 259, ("pipelined", "fused")))
    batches = [Batch(rig, [check]) for check in checks]
    run_steps(rig, list(itertools.product(batches, range(rig.ranks), [LATE_S])))
    rig.expect_forms("whole", "by_shard", "one_hop")


@case(2, 4)
def command_buffers(rig):
    """With CUDA graphs and without. Ten runs reuse their addresses, then ten hold on to them.

    Pipelined calls stay out of the graphs, so they take turns with fused ones, which do not.
    """
    if rig.engine == "fused":
        layers = [matrix(collective, 24, 16, 72) for collective in COLLECTIVES]
        layers += [matrix("all_reduce", 2056, 8, 72), *fp8_kinds(rig)[::3]]
        checks = [forward(rig, layer) for layer in layers]
    else:
        engines = ("pipelined", "fused")
        checks = [taking_turns(rig, 24, engines), taking_turns(rig, 256, engines[::-1])]
    rig.figures["graphs_allowed"] = state.find(rig.mesh.shape_tuple, ("tp",)).graphs
    rig.expect(rig.figures["graphs_allowed"], "this group keeps its calls out of CUDA graphs")
    modes = {"on": "FUSION,CUSTOM_CALL", "off": ""}
    for mode, commands in modes.items():
        options = {"xla_gpu_enable_command_buffer": commands, "xla_gpu_graph_min_graph_size": 1}
        batch, held = Batch(rig, checks, options), []
        for i in range(100):
            host, placed = batch.draw()
            results = batch.compiled(placed)
            batch.verify(host, results, f"graphs {mode}, run {i}: ")
            if i // 10 % 2:
                held.append((placed, results))
            del placed, results


@case(2, 4, pipelined=(2,))
def loops(rig):
    """Every kind of call replays in a `scan`, and in a `while_loop` of unknown length."""
    steps, layers = 5, kinds(rig, bias=True)
    fns = [layer.function(rig.mesh, engine=rig.engine) for layer in layers]
    drawn = [[layer.inputs(rig.mesh, rig.integers) for layer in layers] for _ in range(steps)]
    stacked = jax.tree.map(
        lambda spec, *each: put(rig.mesh, np.stack(each), P(None, *spec)),
        [layer.specs()[0] for layer in layers],
        *drawn,
    )

    def step(inputs):
        return [fn(*operands) for fn, operands in zip(fns, inputs, strict=True)]

    def both(stacked, count):
        scanned = lax.map(step, stacked)

        def add(i, total):
            return jax.tree.map(jnp.add, total, step(jax.tree.map(lambda a: a[i], stacked)))

        return scanned, lax.fori_loop(0, count, add, jax.tree.map(lambda y: y[0], scanned))

    count = put(rig.mesh, np.array(2), P(), jnp.int32)
    scanned, total = rig.compile(both, stacked, count, calls=2 * len(layers))(stacked, count)
    each = [[layer.results(i) for layer, i in zip(layers, d, strict=True)] for d in drawn]
    rig.expect_exact("scan", scanned, jax.tree.map(lambda *ys: np.stack(ys), *each))
    rig.expect_exact("while_loop", total, jax.tree.map(lambda a, b: 2 * a + b, *each[:2]))


def pattern(seed, shape, corner, one_in):
    """A block of a global matrix whose entries, each -1, 0 or 1, are hashes of their position."""
    row, column = (
        lax.broadcasted_iota(jnp.uint32, shape, i) + jnp.uint32(corner[i]) for i in (0, 1)
    )
    bits = row * np.uint32(0x9E3779B1) + column * np.uint32(0x7FEB352D) + seed
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return jnp.where((bits >> 16) % one_in == 0, jnp.where(bits >> 31, 1, -1), 0).astype(BF16)


def full_size_errors(rig, collective, m, n, k, seed):
    """Checks every value on the device, against XLA's product of the unsharded matrices."""
    ranks, rank = rig.ranks, lax.axis_index("tp")
    depth = k if collective == "all_gather" else ranks * k
    # The sums have a variance of at most 768, which keeps them below 256.
    x_block = functools.partial(pattern, seed, one_in=-(-depth // 768))
    w_block = functools.partial(pattern, ~seed, one_in=1)
    owned = m // ranks
    if collective == "all_gather":
        x, w = x_block((owned, k), (rank * owned, 0)), w_block((k, n), (0, rank * n))
        expected = x_block((m, k), (0, 0)) @ w
    else:
        x, w = x_block((m, k), (0, rank * k)), w_block((k, n), (rank * k, 0))
        rows, first = (owned, rank * owned) if collective == "reduce_scatter" else (m, 0)
        expected = x_block((rows, depth), (first, 0)) @ w_block((depth, n), (0, 0))
    y = collective_matmul(x, w, axis_name="tp", collective=collective, engine=rig.engine)
    marks = jnp.stack([y != expected, jnp.isnan(y), expected != 0, abs(expected) > 256])
    return marks.sum(2, dtype=jnp.int32)[None]


@case(2, 4, 8, workspace_bytes=128 << 20)
def full_size(rig):
    """4096 cubed, and GPT-3's two MLP matmuls; m, n and k are those of one rank's matmul."""
    shrink = 32 if rig.on_cpu else 1
    inner = 49152 // rig.ranks
    shapes = [(collective, 4096, 4096, 4096) for collective in COLLECTIVES]
    shapes += [("all_gather", 4096, inner, 12288)]
    shapes += [(collective, 4096, 12288, inner) for collective in COLLECTIVES[1:]]
    shapes = [(collective, *(size // shrink for size in sizes)) for collective, *sizes in shapes]

    @jax.shard_map(mesh=rig.mesh, in_specs=P(), out_specs=P("tp"))
    def everything(seed):
        counts = []
        for shape in shapes:
            # One shape at a time, so that ranks that share a card fit in its memory.
            seed, counts = lax.optimization_barrier((seed + 1, counts))
            counts.append(full_size_errors(rig, *shape, seed))
        return counts

    seed = put(rig.mesh, np.array(1), P(), jnp.uint32)
    results = rig.compile(everything, seed, calls=len(shapes))(seed)
    for shape, counts in zip(shapes, results, strict=True):
        wrong, nan, nonzero, inexact = np.asarray(counts.addressable_data(0))[0]
        assert nonzero.min() > shape[2] // 2 and not inexact.any(), f"{shape}: unfit data"
        rig.count("values_checked", len(wrong) * shape[2])
        rows = np.flatnonzero(wrong)
        rig.expect(
            not len(rows),
            f"{shape}: {wrong.sum()} wrong ({nan.sum()} NaN) in {len(rows)} rows, "
            f"{rows[:4].tolist()} to {rows[-4:].tolist()}",
        )


@case(2, pipelined=())
def mlp_program(rig):
    """An MLP's forward and backward passes hold four of our calls and no collective of XLA's."""
    specs = P(None, "tp"), P(None, "tp"), P("tp")
    x, dy = (rig.sparse((2, 64 * rig.ranks, 128), 1 / 8) for _ in range(2))
    up, down = (rig.sparse(shape, 1 / 8) for shape in [(128, 256), (256, 128)])
    matmul = functools.partial(collective_matmul, axis_name="tp", engine=rig.engine)

    def mlp(x, up, down):
        h = jax.nn.relu(matmul(x, up, collective="all_gather"))
        return matmul(h, down, collective="reduce_scatter")

    h = np.maximum(x @ up, 0)
    dh = (dy @ down.T) * (h > 0)
    rows = ((0, 1), (0, 1))
    expected = h @ down, (dh @ up.T, np.tensordot(x, dh, rows), np.tensordot(h, dy, rows))
    inputs = tuple(put(rig.mesh, a, spec) for a, spec in zip((x, up, down), specs, strict=True))
    args = inputs, put(rig.mesh, dy, specs[0])
    remat = jax.checkpoint(mlp, policy=jax_overlap.checkpoint_policy)
    for label, fn in {"plain": mlp, "remat": remat}.items():
        step = with_gradients(jax.shard_map(fn, mesh=rig.mesh, in_specs=specs, out_specs=specs[0]))
        compiled = rig.compile(step, *args, calls=4)
        others = xla_collectives(rig.text(compiled, step, *args))
        rig.expect(not others, f"{label}: the program holds {others}")
        rig.expect_exact(label, compiled(*args), expected)


@case(2, 3, 4, 8, pipelined=(2, 3, 4, 8), host=(2, 3, 4))
def accuracy(rig):
    """Results and gradients: exact on small integers, and on random data as close as `xla`'s."""
    layers = kinds(rig, bias=True)
    layers.append(matrix("all_gather", 40, 136, 72, 8, 128))

    def program(engine):
        steps = [with_gradients(layer.function(rig.mesh, engine=engine)) for layer in layers]
        return lambda arrays: [step(*a) for step, a in zip(steps, arrays, strict=True)]

    def draw(values):
        host = [layer.arrays(rig.mesh, values) for layer in layers]
        placed = [layer.place(rig.mesh, a) for layer, a in zip(layers, host, strict=True)]
        return placed, [layer.reference(*a) for layer, a in zip(layers, host, strict=True)]

    placed, expected = draw(rig.integers)
    # An all-reduce's backward pass is local, and that of each other layer adds a call.
    calls = sum(1 if layer.collective == "all_reduce" else 2 for layer in layers)
    compiled = rig.compile(program(rig.engine), placed, calls=calls)
    for layer, found, reference in zip(layers, compiled(placed), expected, strict=True):
        rig.expect_exact(describe(layer), found, reference)

    placed, expected = draw(rig.normal)
    ours, again = compiled(placed), compiled(placed)
    theirs = rig.compile(program("xla"), placed, calls=0)(placed)
    ratios, digests = {}, []
    for i, layer in enumerate(layers):
        errors, allowed = (relative_errors(found[i], expected[i]) for found in (ours, theirs))
        for path, error in errors.items():
            rig.expect(
                error <= 1.5 * allowed[path],
                f"{describe(layer)}{path}: error {error:.3g}, against xla's {allowed[path]:.3g}",
            )
        ratios[describe(layer)] = [
            round(e / allowed[p], 2) for p, e in errors.items() if allowed[p]
        ]
        repeated = digest(ours[i][0]) == digest(again[i][0])
        rig.expect(repeated, f"{describe(layer)}: a second run gave other bits")
        if layer.collective == "all_reduce":
            digests.append(digest(ours[i][0]))
    rig.figures |= {"error_over_xla": ratios, "all_reduce_digests": digests}


@case(pipelined=(2, 4))
def float32_accuracy(rig):
    """At each precision, random data comes within 1.5 times `xla`'s error."""
    pairs = list(itertools.product(PRECISIONS, kinds(rig, bias=True)))
    draw = functools.partial(rig.rng.standard_normal, dtype=np.float32)
    host = [layer.inputs(rig.mesh, draw) for _, layer in pairs]
    placed = [
        layer.place_inputs(rig.mesh, i, F32) for (_, layer), i in zip(pairs, host, strict=True)
    ]

    def errors(engine, calls):
        fns = [layer.function(rig.mesh, engine=engine, precision=p) for p, layer in pairs]

        def program(placed):
            return [fn(*inputs) for fn, inputs in zip(fns, placed, strict=True)]

        results = rig.compile(program, placed, calls=calls)(placed)
        for (_, layer), inputs, found in zip(pairs, host, results, strict=True):
            yield from relative_errors(found, layer.results(inputs)).values()

    both = zip(pairs, list(errors(rig.engine, len(pairs))), errors("xla", 0), strict=True)
    for (precision, layer), ours, theirs in both:
        rig.figures.setdefault(f"{precision} errors", []).append(f"{ours:.1e}/{theirs:.1e}")
        rig.expect(
            ours <= 1.5 * theirs,
            f"{describe(layer)} {precision}: error {ours:.3g}, against xla's {theirs:.3g}",
        )


def digest(arrays):
    parts = b"".join(np.asarray(a.addressable_data(0)).tobytes() for a in arrays)
    return hashlib.sha256(parts).hexdigest()[:16]


@case(2, pipelined=())
def options_on_xla(rig):
    """An open group does not disturb the other engine."""
    combinations = itertools.product((BF16, F16), (False, True))
    checks = [
        forward(rig, layer, dtype, engine="xla")
        for dtype, bias in combinations
        for layer in four_kinds(bias)[:3]
    ]
    Batch(rig, checks).run()


def stack_reference(x, layers, dy):
    """The result and gradients of a stack of ReLU MLPs, whose parameters are stacked."""
    saved, gradients = [], []
    for up, up_bias, down, down_bias in zip(*layers, strict=True):
        h = np.maximum(x @ up + up_bias, 0)
        saved.append((x, h, up, down))
        x = h @ down + down_bias
    for layer_x, h, up, down in reversed(saved):
        dh = (dy @ down.T) * (h > 0)
        gradients.insert(0, (layer_x.T @ dh, dh.sum(0), h.T @ dy, dy.sum(0)))
        dy = dh @ up.T
    return x, (dy, tuple(np.stack(each) for each in zip(*gradients, strict=True)))


@case(2, 4)
def shared_buffers(rig):
    """Three layers of one shape under `scan` and `remat`, all on one workspace."""
    depth, hidden = 3, 72
    rows, inner = (192, 160) if rig.engine == "fused" else (256 * rig.ranks, 192)
    layer_specs = P(None, None, "tp"), P(None, "tp"), P(None, "tp"), P()
    matmul = functools.partial(collective_matmul, axis_name="tp", engine=rig.engine)

    def stack(first, second, x_spec):
        @jax.checkpoint
        def block(x, parameters):
            up, up_bias, down, down_bias = parameters
            h = jax.nn.relu(matmul(x, up, bias=up_bias, collective=first))
            return matmul(h, down, bias=down_bias, collective=second), None

        return jax.shard_map(
            lambda x, layers: lax.scan(block, x, layers)[0],
            mesh=rig.mesh,
            in_specs=(x_spec, layer_specs),
            out_specs=x_spec,
        )

    pairs = [("all_gather", "reduce_scatter", P("tp")), (None, "all_reduce", P())]
    x, dy = rig.integers((rows, hidden)), rig.sparse((rows, hidden), 12 / rows)
    layers = (
        rig.sparse((depth, hidden, inner), 2 / hidden),
        rig.integers((depth, inner)),
        rig.sparse((depth, inner, hidden), 2 / inner),
        rig.integers((depth, hidden)),
    )
    placed = tuple(put(rig.mesh, a, spec) for a, spec in zip(layers, layer_specs, strict=True))
    args = [((put(rig.mesh, x, s), placed), put(rig.mesh, dy, s)) for _, _, s in pairs]

    def both(args):
        return [with_gradients(stack(*pair))(*a) for pair, a in zip(pairs, args, strict=True)]

    # The first pair makes two calls forward, one to recompute and two backward; the second, one.
    results = rig.compile(both, args, calls=6)(args)
    for pair, found in zip(pairs, results, strict=True):
        rig.expect_exact(pair[1], found, stack_reference(x, layers, dy))


@case(2, 4, workspace_bytes=1 << 20)
def token_counts(rig):
    """One group serves any number of rows."""

    def layers(rows):
        return [
            matrix("all_gather", rows // rig.ranks, 256, 8),
            matrix("reduce_scatter", rows // rig.ranks, 8, 136),
            matrix("all_reduce", rows, 8, 136),
        ]

    fitting = {n: Batch(rig, [forward(rig, layer) for layer in layers(n)]) for n in (2048, 256)}
    for rows in (2048, 256, 2048):
        fitting[rows].run()

    too_large = [forward(rig, layer) for layer in layers(2304 * rig.ranks)]
    Batch(rig, too_large, calls=range(2 * len(too_large), 100)).run()
    fitting[256].run("after the pieces: ")
