"""Number cases of the activation in a gather's or a dispatch's epilogue, against NumPy."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jax_overlap
from gpu.numbers_cases import BF16, F16, case
from gpu.numbers_experts import Experts, reference
from gpu.numbers_rig import local_parts
from jax_overlap._base import state
from jax_overlap._engines import registry
from jax_overlap._engines.epilogue import Activation, Bias
from jax_overlap._engines.interface import Launch
from jax_overlap._engines.kinds import ALL_GATHER, DISPATCH
from jax_overlap._engines.problem import Problem
from jax_overlap._op.grouped import Form
from op_support import cuda_text, described_calls, put

_erfc = np.vectorize(math.erfc)
EXACT = {
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "gelu": lambda x: x * np.exp(-np.logaddexp(0, -((8 / np.pi) ** 0.5) * (x + 0.044715 * x**3))),
    "gelu_exact": lambda x: x / 2 * _erfc(-x / 2**0.5),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}
COLUMNS, ROWS = P(None, "tp"), P("tp")


def hidden(activation, *products):
    return math.prod([EXACT[activation](products[0]), *products[1:]])


def run(rig, local, arrays, specs, out_specs, steps, dtype=BF16, calls=None):
    """On the fused engine, the program's calls must have exactly these (activation, gated)."""
    placed = jax.tree.map(lambda spec, a: put(rig.mesh, a, spec, dtype), specs, arrays)
    fn = jax.shard_map(local, mesh=rig.mesh, in_specs=specs, out_specs=out_specs)
    return compiled(rig, fn, placed, steps, calls)(*placed)


def compiled(rig, fn, placed, steps, calls=None):
    program = rig.compile(fn, *placed, calls=calls or len(steps))
    described = [call for _, call, _ in described_calls(cuda_text(fn, *placed))]
    found = [(call["epilogue_activation"], call["epilogue_gated"]) for call in described]
    expected = steps if rig.engine == "fused" else [("none", False)] * len(steps)
    rig.expect(found == expected, f"the calls' epilogues are {found}")
    return program


@case(2, 3, 4, 8, pipelined=(2,))
def mlp_exact(rig):
    """Gated or not, with biases, in both dtypes, by tokens and by features."""
    forms = [(44, 72, 136, True, True, BF16, 0), (130, 24, 200, False, True, F16, 0)]
    forms += [(20, 16, 72, True, False, F16, 1)]
    forms += [(1000, 1032, 2056, True, True, BF16, 0)] * (not rig.on_cpu and rig.ranks < 8)
    for rows, k, f, gated, biased, dtype, axis in forms:
        rows, k, f = (size * rig.ranks for size in (rows, k, f))
        x = rig.sparse((rows, k), 6 / k)
        ups = [rig.integers((k, f)) for _ in range(1 + gated)]
        biases = [rig.integers((f,)) for _ in ups] * biased
        down = rig.sparse((f, k), 6 / f)

        def local(x, ups, down, biases, axis=axis, gated=gated):
            w_up, bias_up = ((v if gated else v[0]) if v else None for v in (ups, biases))
            options = {"axis_name": "tp", "axis": axis, "bias_up": bias_up, "engine": rig.engine}
            return jax_overlap.collective_mlp(x, w_up, down, activation="relu", **options)

        split = COLUMNS if axis else ROWS
        specs = split, [COLUMNS] * len(ups), ROWS, [ROWS] * len(biases)
        steps = [("relu", gated), ("none", False)]
        found = run(rig, local, (x, ups, down, biases), specs, split, steps, dtype)
        products = [x @ w + b for w, b in itertools.zip_longest(ups, biases, fillvalue=0)]
        rig.expect_exact(f"mlp {rows} {k} {f}", found, hidden("relu", *products) @ down)


def activated(rig, step, knobs, x, ws, biases=()):
    operands = {"x": [x[None]], "w": ws, "bias": biases}
    problem = Problem.of(ALL_GATHER, rig.ranks, operands, epilogue=(Bias(), step))
    group = state.find(rig.mesh.shape_tuple, ("tp",))
    engine = registry.FALLBACK if rig.dry else registry.ON_PEERS[rig.engine]
    return engine.launch(Launch(group, problem, operands, knobs, ("tp",)))[0][0]


@case(2, 3, pipelined=())
def activation_forms(rig):
    """Every width and pairing of tiles, a gate in one weight, and a gated dispatch."""
    if rig.dry:
        return
    tunings = [{"tile_strips": s, "pairing": p} for s in (1, 2, 3, 4) for p in (1, -1)]
    tunings.append({"tile_strips": 4, "tail_strips": 1, "tail_columns": 1})
    x, half = rig.sparse((75 * rig.ranks, 72), 0.1), 328
    w, bias = rig.integers((72, rig.ranks, 2, half)), rig.integers((rig.ranks, 2, half))
    gate, up = (np.tensordot(x, w, 1) + bias).transpose(2, 0, 1, 3).reshape(2, len(x), -1)
    forms = [(Activation("relu", True), t) for t in tunings[2:4] + tunings[6:]]
    forms += [(Activation("relu2"), t) for t in tunings[::2] + tunings[-1:]]

    def local(x, w, bias):
        ys = []
        for step, knobs in forms:
            own = w[:, 0, : 1 + step.gated].reshape(72, -1), bias[0, : 1 + step.gated].ravel()
            # On the CUDA double, independent calls start in any order.
            y = activated(rig, step, knobs, x, own[:1], own[1:])
            x += 0 * y[:1, :1]
            ys.append(y)
        return ys

    steps = [(step.activation, step.gated) for step, _ in forms]
    found = run(rig, local, (x, w, bias), (ROWS, COLUMNS, ROWS), COLUMNS, steps)
    for (step, knobs), y in zip(forms, found, strict=True):
        expected = hidden(step.activation, *(gate, up)[: 1 + step.gated])
        rig.expect_exact(f"{step} {knobs}", y, expected)

    def dispatch(routing, x, w):
        form, rows = Form(("tp",), rig.ranks, rig.engine, x.shape[1]), [each[0] for each in routing]
        return form.run(DISPATCH, x[0], w[0], rows, steps=(Activation("relu", True),))[0][None]

    fn = jax.shard_map(dispatch, mesh=rig.mesh, in_specs=ROWS, out_specs=ROWS)
    for layer in Experts(40, 300, 5, 136, 656), Experts(33, 140, 2, 72, 16, dtype=F16):
        draw = functools.partial(rig.sparse, density=0.2)
        routing, (operands, dy) = layer.route(rig), layer.arrays(rig, draw, False)
        placed = layer.place(rig, (routing, *operands))
        expected = hidden("relu", *np.split(reference(routing, operands, dy)[0], 2, -1))
        rig.expect_exact(str(layer), compiled(rig, fn, placed, [("relu", True)])(*placed), expected)


@case(2, pipelined=())
def activation_accuracy(rig):
    """Each function on all of bfloat16 up to 2^20, and beside XLA's expression on random data."""
    if rig.dry:
        return
    values = np.arange(0x0080, 0x4980, dtype=np.uint16).view(BF16).astype(np.float32)
    every = np.concatenate([values, -values]).reshape(-1, 64)
    x, ws = rig.normal((128, 64)), [rig.normal((64, 128)) / 4 for _ in range(2)]
    steps = [Activation(name, gated) for name in EXACT for gated in (False, True)]

    def local(every, identity, x, ws):
        ys = []
        for step in steps:
            operands = (x, ws) if step.gated else (every, [identity])
            ys.append(activated(rig, step, {}, *operands))
            every, x = (v + 0 * jnp.sign(ys[-1][:1, :1]) for v in (every, x))
        return ys

    arrays = every, np.tile(np.eye(64, dtype=np.float32), 2), x, ws
    specs, forms = (ROWS, COLUMNS, ROWS, [COLUMNS] * 2), [(s.activation, s.gated) for s in steps]
    for step, y in zip(steps, run(rig, local, arrays, specs, COLUMNS, forms), strict=True):
        if step.gated:
            exact = hidden(step.activation, *(x.astype(float) @ w for w in ws))
            plain = jax.jit(lambda x, ws, step=step: step.apply([x @ w for w in ws], ())[0])
            theirs = np.asarray(plain(*jax.tree.map(BF16, (x, ws))), float)
            ((_, ours, exact),), ((*_, theirs),) = local_parts(y, exact), local_parts(y, theirs)
            ratio = np.linalg.norm(ours - exact) / np.linalg.norm(theirs - exact)
            rig.figures[f"{step.activation}_over_xla"] = round(float(ratio), 3)
            rig.expect(ratio <= 1, f"{step}: the error is {ratio} times XLA's")
        else:
            exact = np.tile(hidden(step.activation, every.astype(float)), 2)
            ((_, ours, exact),) = local_parts(y, exact)
            # Half a unit in the last place, and the error of the normal distribution's series.
            allowed = 1.01 * 2.0**-8 * np.abs(exact) + 5e-7 * (step.activation == "gelu_exact")
            wrong = ~(np.abs(ours - exact) <= allowed + 1e-35)
            rig.expect(not wrong.any(), f"{step} is wrong at {every[wrong][:4]}")
