"""Every form that a `Problem` describes, given straight to an engine with its knobs set."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jax_overlap._engines import registry
from jax_overlap._engines.epilogue import Bias
from jax_overlap._engines.interface import Launch
from jax_overlap._engines.kinds import KINDS
from jax_overlap._engines.problem import Problem
from op_support import put
from peers.rig import Program

_WORKSPACE_BYTES = 2 << 20
_ROWS, _HIDDEN, _WHOLE = P(None, "tp"), P(None, None, "tp"), P()


def assert_exact(rig, group, collective, rows, knobs, outer=1, transposed=False, **form):
    """Two weights, on global arrays of `rows` rows. Only a float32 result has no bias."""
    mesh = rig.mesh()
    ranks, gathers = mesh.size, collective == "all_gather"
    split = _HIDDEN if form.get("hidden") else _WHOLE if collective == "all_reduce" else _ROWS
    sizes = [(16, 24), (16, 8)] if gathers else [(8, 24), (16, 24)]
    # Sums of these are beyond bfloat16's integers.
    scale = 129 if form.get("result") else 1
    ws = [scale * rig.integers((k * ranks, n * ranks)) for k, n in sizes]
    xs = [rig.integers((outer, rows, len(w))) for w in ws[: 1 if gathers else 2]]
    ys = [xs[0] @ w for w in ws] if gathers else [xs[0] @ ws[0] + xs[1] @ ws[1]]
    biases = [] if form.get("result") else [rig.integers(y.shape[2:]) for y in ys]
    ys = [y + bias for y, bias in zip(ys, biases, strict=True)] if biases else ys
    kept = xs if gathers and not form.get("drops_gathered") else []

    def local(xs, ws, biases):
        operands = {"x": xs, "w": ws, "bias": biases}
        own = {"transposed": transposed, "epilogue": (Bias(),)}
        problem = Problem.of(KINDS[collective], ranks, operands, **own, **form)
        call = Launch(group._info, problem, operands, knobs)
        return registry.ON_PEERS[rig.engine].launch(call)[: len(ys) + len(kept)]

    x, y = (split, _HIDDEN) if gathers else (_HIDDEN, split)
    specs = x, P(None, "tp") if gathers != transposed else P("tp"), P("tp") if y == _HIDDEN else P()
    arrays = xs, [w.T if transposed else w for w in ws], biases
    placed = [[put(mesh, a, spec) for a in each] for each, spec in zip(arrays, specs, strict=True)]
    results = [y] * len(ys) + [_WHOLE] * len(kept)
    step = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=results, check_vma=False)
    try:
        Program(jax.jit(step), placed, [np.asarray(a) for a in (*ys, *kept)]).assert_exact()
    except AssertionError as error:
        error.add_note(f"{collective} {rows=} {knobs} {outer=} {transposed=} {form}")
        raise
    assert all(endpoint.guards_intact() for endpoint in group._endpoints)


def hidden_dimension_and_float32_results(rig):
    cuts = [{"by_shard": -1}, {"by_shard": 1, "shard_pieces": 2}]
    with rig.group(rig.mesh(), workspace_bytes=_WORKSPACE_BYTES) as group:
        for knobs in cuts if rig.engine == "pipelined" else [{}]:
            rows = 700 if knobs.get("by_shard") == 1 else 12
            for collective in ("all_gather", "reduce_scatter"):
                assert_exact(rig, group, collective, rows, knobs, hidden=True)
                wide = {"result": jnp.float32, "drops_gathered": True}
                assert_exact(rig, group, collective, rows, knobs, 1, True, hidden=True, **wide)
                assert_exact(rig, group, collective, rows, knobs, 2, **wide)
            assert_exact(rig, group, "all_reduce", rows, knobs, result=jnp.float32)


def relay_is_exact_in_every_form(rig):
    ranks = jax.device_count()
    cuts = [{"by_shard": -1}, {"by_shard": 1}, {"by_shard": 1, "shard_pieces": 4}]
    with rig.group(rig.mesh(), workspace_bytes=_WORKSPACE_BYTES) as group:
        for cut, transposed in zip(cuts, itertools.cycle([False, True])):
            knobs = {"relay": 1, "hop_bytes": -1, **cut}
            for collective in ("all_gather", "reduce_scatter"):
                assert_exact(rig, group, collective, 257 * ranks, knobs, 2, transposed)
                assert_exact(rig, group, collective, 400, knobs, 1, transposed, hidden=True)
            # The last owner has no rows for the last piece.
            assert_exact(rig, group, "all_reduce", 257 * ranks - 1, knobs, 1, transposed)
        assert_exact(rig, group, "all_reduce", 3, {"relay": 1})
