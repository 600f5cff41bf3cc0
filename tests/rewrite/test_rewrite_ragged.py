"""The pass gives `lax.ragged_dot` and its gradients to the grouped kernel."""

import collections
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._hlo.module import Module
from jax_overlap._rewrite import calls, report
from preview_support import preview_mesh
from rewrite_support import QUICK, compiled_whole, needs_rewrite, rewritten

pytestmark = [
    *needs_rewrite,
    pytest.mark.every_jax,
    pytest.mark.filterwarnings("error::jax_overlap.FallbackWarning"),
]
TP, WHOLE = P("tp"), P()
ALL_THREE = {("ragged", "row_major"), ("ragged", "column_major"), ("rows_by_rows", "row_major")}


@pytest.fixture
def mesh():
    mesh = preview_mesh(tp=4)
    with jax_overlap.initialize(mesh, "tp", rewrite=True):
        yield mesh


@pytest.fixture
def at_any_size():
    with mock.patch.object(calls, "must_gain", return_value=False):
        yield


def arguments(mesh, specs, rows=160, experts=12, k=32, n=64, dtype="bfloat16"):
    shapes = (rows, k), (experts, k, n), (experts,), (rows, n)
    return [
        jax.ShapeDtypeStruct(shape, "int32" if len(shape) == 1 else dtype, sharding=place)
        for shape, place in zip(shapes, (NamedSharding(mesh, s) for s in specs), strict=True)
    ]


def with_gradients(dot=lax.ragged_dot):
    """The drawn sizes are 0 or 1. Those that are used leave padding, or run past the last row."""

    def step(x, w, sizes, dy):
        y, pullback = jax.vjp(lambda x, w: dot(x, w, 17 * sizes), x, w)
        return y, *pullback(dy.astype(y.dtype))

    return step


def mapped(mesh, fn):
    return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=TP, out_specs=TP))


def kinds_in(found):
    texts = (call.config.decode() for call in Module(found.after).with_opcode("custom-call"))
    stated = [report.attributes_in(text) for text in texts if "experts = " in text]
    return collections.Counter((c["kind"], c["w_layout"]) for c in stated if c["experts"])


def rounded(x, w, sizes):
    return lax.ragged_dot(x, w, sizes, preferred_element_type=jnp.float32).astype(x.dtype)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_all_three_forms_inside_shard_map_read_their_weight_in_place(mesh, dtype):
    found = rewritten(mapped(mesh, with_gradients()).lower(*arguments(mesh, [TP] * 4, dtype=dtype)))
    assert kinds_in(found) == dict.fromkeys(ALL_THREE, 1)
    module = Module(found.after)
    assert not module.with_opcode("dot") and not module.with_opcode("transpose")
    found.assert_same_results(mesh)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    "specs",
    [
        (TP, WHOLE, WHOLE, TP),
        (WHOLE, P(None, None, "tp"), WHOLE, P(None, "tp")),
        (P(None, "tp"), P(None, "tp"), WHOLE, WHOLE),
        (TP, TP, WHOLE, TP),
    ],
    ids=["rows", "columns", "depth", "rows_and_experts"],
)
def test_outside_shard_map(mesh, specs):
    found = rewritten(jax.jit(with_gradients()).lower(*arguments(mesh, specs)))
    assert kinds_in(found).total() == 3
    found.assert_same_results(mesh, specs=specs)


@pytest.mark.usefixtures("at_any_size")
def test_a_sum_as_the_loss_and_a_result_that_is_rounded_at_once(mesh):
    def step(x, w, sizes, dy):
        dx, dw = jax.grad(lambda x, w: lax.ragged_dot(x, w, 9 * sizes).sum(), (0, 1))(x, w)
        return rounded(x, w, 9 * sizes), dx, dw

    found = rewritten(mapped(mesh, step).lower(*arguments(mesh, [TP] * 4)))
    assert kinds_in(found)["ragged", "row_major"] == 1
    found.assert_same_results(mesh)


def by_hand(starts=lambda ends: jnp.concatenate([jnp.zeros(1, int), ends[:-1]]), rest=0, lt=lax.lt):
    def dot(x, w, sizes, _):
        shape, ends = (len(w), *x.shape), 5 * sizes + jnp.int32([4, 15, 30])
        row = lax.broadcasted_iota(jnp.int32, shape, 1)
        low, high = (lax.broadcast_in_dim(each, shape, (0,)) for each in (starts(ends), ends))
        copies = jnp.where(lax.le(low, row) & lt(row, high), lax.broadcast(x, shape[:1]), rest)
        return lax.dot_general(copies, w, (((0, 2), (0, 1)), ((), ())))

    return dot


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("fn", "count"),
    [
        (by_hand(), 1),
        (by_hand(rest=1), 0),
        (by_hand(lt=lax.le), 0),
        (by_hand(lambda ends: jnp.concatenate([jnp.ones(1, int), ends[:-1]])), 0),
        (by_hand(lambda ends: jnp.concatenate([jnp.zeros(1, int), ends[1:]])), 0),
        (by_hand(lambda ends: jnp.concatenate([jnp.zeros(1, int), ends[:-1] - 2])), 0),
        (lambda x, w, s, _: lax.ragged_dot(x, w, 9 * s, preferred_element_type=jnp.float32), 0),
    ],
    ids=["same", "ones", "inclusive", "from_one", "shifted", "overlapping", "float32_result"],
)
def test_near_misses_stay_with_xla(mesh, fn, count):
    found = rewritten(mapped(mesh, fn).lower(*arguments(mesh, [TP] * 4)))
    assert kinds_in(found).total() == count
    found.assert_same_results(mesh)


def test_a_small_one_stays_with_xla(mesh):
    assert not kinds_in(rewritten(mapped(mesh, with_gradients()).lower(*arguments(mesh, [TP] * 4))))


def test_a_scanned_layer_at_full_size_keeps_no_copy_for_each_expert(mesh):
    def layers(x, w, sizes, dy):
        def one(x, scale):
            return lax.ragged_dot(x, w, sizes) * scale, None

        scales = jnp.ones(3, x.dtype)
        return jax.vjp(lambda x: lax.scan(one, x, scales)[0], x)[1](dy)[0]

    shapes = arguments(mesh, [TP] * 4, rows=4 * 8192, experts=4 * 32, k=2048, n=2048)
    found = compiled_whole(mapped(mesh, layers).lower(*shapes), QUICK)
    (call,) = jax_overlap.explain(found.compiled)
    assert (call.engine, call.experts, call.repeats) == ("fused", 32, 3) and call.gain_us > 0
    assert found.compiled.memory_analysis().temp_size_in_bytes < 4 * 8192 * 2048 * 2
