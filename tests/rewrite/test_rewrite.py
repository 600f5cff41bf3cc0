"""Which programs `rewrite=True` changes, and what it makes of each pattern."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._base import state
from jax_overlap._base.compat import jax_version
from jax_overlap._base.state import CallShape, Winner
from jax_overlap._hlo.module import Module
from jax_overlap._rewrite import collectives, hook
from op_support import count_calls, make_mesh, on_stream, put
from preview_support import abstract, needs_preview, preview_mesh
from rewrite_support import QUICK, needs_rewrite, rewritten

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("at_any_cost")]
gather = functools.partial(lax.all_gather, axis_name="tp", tiled=True)
scatter = functools.partial(lax.psum_scatter, axis_name="tp", tiled=True)
psum = functools.partial(lax.psum, axis_name="tp")


def exchange(y, split, joined):
    return lax.all_to_all(y, "tp", split, joined, tiled=True)


def with_pass(test):
    return functools.reduce(lambda test, mark: mark(test), needs_rewrite, test)


@jax.jit
def mlp(x, up, down):
    return jax.lax.with_sharding_constraint(jax.nn.relu(x @ up) @ down, P("tp"))


def lowered_mlp(mesh):
    shapes = [((256, 64), "tp"), ((64, 512), None, "tp"), ((512, 64), "tp")]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return mlp.lower(*(abstract(mesh, *each) for each in shapes))


def calls_in_mlp(mesh):
    return count_calls(lowered_mlp(mesh).compile(QUICK).as_text())


@with_pass
@pytest.mark.filterwarnings("ignore:rewrite=True leaves a program")
def test_only_the_open_mesh_is_rewritten_and_only_while_it_is_open():
    devices = np.array(jax_overlap.preview_devices(8))
    mesh, *others = (Mesh(d, ("tp",)) for d in (devices[:4], devices[4:], devices[3::-1]))
    assert calls_in_mlp(mesh) == 0
    with jax_overlap.initialize(mesh, "tp", rewrite=True):
        assert [calls_in_mlp(each) for each in (mesh, *others, mesh)] == [2, 0, 0, 2]
    with jax_overlap.initialize(mesh, "tp"):
        assert calls_in_mlp(mesh) == 0
    assert calls_in_mlp(mesh) == 0


@with_pass
def test_the_persistent_cache_sees_all_that_decides_the_result():
    """Its key holds the lowered module."""
    mesh = preview_mesh(tp=4)
    texts = [lowered_mlp(mesh).as_text()]
    for options in ({}, {"workspace_bytes": 1 << 20}, {"reserved_sms": 2}, {}):
        with jax_overlap.initialize(mesh, "tp", rewrite=True, **options):
            texts.append(lowered_mlp(mesh).as_text())
    assert len(set(texts)) == 4 and texts[1] == texts[-1]
    assert lowered_mlp(mesh).as_text() == texts[0] and hook.MARK not in texts[0]


@with_pass
def test_explain_lists_the_calls_and_what_is_left():
    def step(x, up, down):
        y = mlp(x, up, down)
        return y, y.max()

    mesh = preview_mesh(tp=4)
    shapes = [((256, 64), "tp"), ((64, 512), None, "tp"), ((512, 64), "tp")]
    with (
        jax_overlap.initialize(mesh, "tp", rewrite=True),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        compiled = jax.jit(step).lower(*(abstract(mesh, *s) for s in shapes)).compile(QUICK)
    report = jax_overlap.explain(compiled)
    assert [(c.collective, c.axes, c.m, c.n, c.k, c.engine, c.bytes) for c in report] == [
        ("all_gather", ("tp",), 256, (128,), 64, "fused", 192 * 64 * 2),
        ("reduce_scatter", ("tp",), 256, (64,), 128, "fused", 192 * 64 * 2),
    ]
    (left,) = report.left
    assert (left.collective, left.reason) == (
        "all_reduce",
        "it reduces by something else than a sum",
    )
    assert "reduce_max" in left.source and str(left) in repr(report)


def local_program(mesh, fn, *shapes, dtype=jnp.bfloat16):
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return jax.jit(mapped).lower(*(abstract(mesh, shape, dtype=dtype) for shape in shapes))


def wide(x, w):
    return jnp.dot(x, w, preferred_element_type=jnp.float32)


def accumulated(x, w):
    return lax.fori_loop(0, 3, lambda i, total: total + psum(x * i.astype(x.dtype) @ w), x)


def own_rows(y):
    return lax.dynamic_slice_in_dim(y, lax.axis_index("tp") * 8, 8)


def regathered(x, w, depth):
    y = gather(x) @ w
    for _ in range(depth):
        y = jnp.sign(y) @ w
    return gather(x.T, axis=1) @ jnp.sign(y)


def twice_gathered(x, w):
    return gather(x), lax.all_gather(x, "tp", tiled=True, axis_index_groups=[[0, 1, 2, 3]]) * 2


def contracted_twice(x, w):
    x = gather(x.reshape(32, 4, 8), axis=2)
    return jnp.tensordot(x, jnp.tile(w, (4, 1)).reshape(4, 32, 32))


def traded(x, w):
    return gather(x) @ w, exchange(x @ gather(w, axis=1) * x[:, :1], 1, 0)


# By name: a function of x and w, both 32 x 32; the calls that it gets; the reasons for the rest.
PATTERNS = {
    "cast_after_the_gather": (
        lambda x, w: gather(x.astype("f") * 1.0001).astype(w.dtype) @ w,
        ["all_gather"],
        [],
    ),
    "rounded_product": (lambda x, w: scatter(wide(x, w).astype(x.dtype)), ["reduce_scatter"], []),
    "gathered_right_operand": (lambda x, w: w @ gather(x).T, ["all_gather"], []),
    "too_few_columns_for_each_rank": (
        lambda x, w: scatter(x @ w[:16].T, scatter_dimension=1),
        ["reduce_scatter"],
        [],
    ),
    "sum_then_own_slice": (
        lambda x, w: own_rows(psum(x @ w) + psum(w @ x) + x),
        ["reduce_scatter"],
        [],
    ),
    "gathered_again_soon": (functools.partial(regathered, depth=3), ["all_gather"], []),
    "gathered_again_late": (functools.partial(regathered, depth=20), ["all_gather"] * 2, []),
    "gathered_for_no_matmul": (
        lambda x, w: gather(x) * gather(x.T, axis=1).T,
        [],
        ["no matmul"] * 2,
    ),
    "gathered_twice_alike": (twice_gathered, [], ["no matmul"]),
    "gathered_inside_k": (contracted_twice, [], ["an inner one"]),
    "traded": (traded, ["all_gather"], ["no matmul"]),
    "traded_the_other_way_round": (
        lambda x, w: (gather(x) @ w, exchange(-(gather(w) @ x.T), 0, 1)),
        ["all_gather"],
        [],
    ),
    "traded_with_no_gather_of_x": (lambda x, w: traded(x, w)[1], ["all_gather"], ["exchange"]),
    "traded_and_read": (
        lambda x, w: (gather(x) @ w, y := x @ gather(w, axis=1), exchange(y, 1, 0)),
        ["all_gather"] * 2,
        ["exchange"],
    ),
    "added_to_another_sum": (lambda x, w: psum(x @ w) + psum(x), [], ["not only matmuls"] * 2),
    "accumulated": (accumulated, [], ["a loop adds it up"]),
    "odd_size": (lambda x, w: psum(x[:, :12] @ w[:12]), [], ["multiple of 8"]),
    "own_streams": (lambda x, w: on_stream(jnp.dot, 1)(psum(x @ w), w), [], ["streams"]),
}


@with_pass
@pytest.mark.parametrize("name", PATTERNS)
def test_pattern(name):
    fn, calls, reasons = PATTERNS[name]
    mesh = preview_mesh(tp=4)
    with jax_overlap.initialize(mesh, "tp", rewrite=True):
        found = rewritten(local_program(mesh, fn, (32, 32), (32, 32)))
        assert [call.collective for call in found.report] == calls, found.report
        for left, reason in zip(found.report.left, reasons, strict=True):
            assert reason in left.reason
        if calls:
            found.assert_same_results(mesh)


def tall(w):
    return jnp.tile(w, (4, 1))


# By name: such a function; its one call's form, and the bytes that a rank receives.
FORMS = {
    "tokens": (lambda x, w: gather(x) @ w, {"drops_gathered"}, 6144),
    "tokens_read_again": (lambda x, w: (y := gather(x), y @ w), set(), 6144),
    "gathered_hidden": (
        lambda x, w: gather(x, axis=1) @ tall(w),
        {"hidden", "drops_gathered"},
        6144,
    ),
    "hidden_read_again": (lambda x, w: (y := gather(x, axis=1), y @ tall(w)), {"hidden"}, 6144),
    "hidden_with_its_weight_gradient": (
        lambda x, w: ((y := gather(x, axis=1)).T @ w, y @ tall(w)),
        {"hidden"},
        6144,
    ),
    "scattered_hidden": (lambda x, w: scatter(x @ w.T, scatter_dimension=1), {"hidden"}, 1536),
    "float32_result": (lambda x, w: wide(gather(x), w), {"widens", "drops_gathered"}, 6144),
    "float32_sum": (lambda x, w: psum(wide(x, w)), {"widens"}, 6144),
    "float32_hidden_sum": (
        lambda x, w: scatter(wide(x, w), scatter_dimension=1),
        {"hidden", "widens"},
        3072,
    ),
}


@with_pass
@pytest.mark.parametrize("name", FORMS)
def test_a_call_takes_the_form_that_needs_no_copy(name):
    fn, form, received = FORMS[name]
    mesh = preview_mesh(tp=4)
    with jax_overlap.initialize(mesh, "tp", rewrite=True):
        found = rewritten(local_program(mesh, fn, (32, 32), (32, 32)))
        found.assert_same_results(mesh)
    (call,) = found.report
    assert {flag for flag in ("hidden", "widens") if getattr(call, flag)} == form - {
        "drops_gathered"
    }
    assert (b"drops_gathered = true" in found.after) == ("drops_gathered" in form)
    assert call.bytes == received and not found.report.left
    before, after = (Module(m).with_opcode("transpose") for m in (found.before, found.after))
    assert len(after) <= len(before)


@with_pass
def test_engines_are_chosen_as_auto_chooses_them():
    def engines(rows, dtype):
        program = local_program(mesh, lambda x, w: gather(x) @ w, (rows, 32), (32, 32), dtype=dtype)
        report = rewritten(program).report
        return [call.engine for call in report] or report.left[0].reason

    mesh = preview_mesh(tp=4)
    with jax_overlap.initialize(mesh, "tp", rewrite=True, workspace_bytes=1 << 16) as group:
        assert engines(256, jnp.float32) == ["pipelined"] and "too few rows" in engines(8, "f")
        assert engines(2048, jnp.bfloat16) == ["fused"] * 2
        with pytest.warns(jax_overlap.FallbackWarning, match="needs a workspace of 33554432"):
            assert "workspace" in engines(1 << 19, jnp.bfloat16)
        tuned = {CallShape("all_gather", "bfloat16", False, 4, 64, 32, 32): Winner("xla")}
        state.withdraw(group._info)
        state.publish(dataclasses.replace(group._info, tuned=frozenset(tuned.items())))
        assert "tune chose xla" in engines(16, jnp.bfloat16) and engines(8, jnp.bfloat16) == [
            "fused"
        ]


@with_pass
def test_a_fault_in_the_pass_leaves_the_program_as_it_was(monkeypatch):
    monkeypatch.setattr(collectives, "rewrite", lambda *_: 1 / 0)
    mesh = preview_mesh(tp=2)
    with (
        jax_overlap.initialize(mesh, "tp", rewrite=True),
        pytest.warns(jax_overlap.FallbackWarning, match="could not rewrite.*ZeroDivisionError"),
    ):
        assert calls_in_mlp(mesh) == 0


@needs_preview
def test_a_jax_without_the_hook_warns_once(monkeypatch):
    monkeypatch.setattr(jax_version, "calls_hlo_passes", lambda: False)
    mesh = preview_mesh(tp=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with jax_overlap.initialize(mesh, "tp", rewrite=True):
            assert calls_in_mlp(mesh) == 0
    (warning,) = (w for w in caught if w.category is jax_overlap.FallbackWarning)
    assert "install JAX 0.11" in str(warning.message)


def test_on_a_cpu_it_does_nothing():
    mesh = make_mesh(jax.sharding.AxisType.Auto, tp=4)
    shapes = [((256, 64), P("tp")), ((64, 512), P(None, "tp")), ((512, 64), P("tp"))]
    arrays = [put(mesh, np.ones(shape), spec) for shape, spec in shapes]
    with warnings.catch_warnings(), jax.set_mesh(mesh):
        warnings.simplefilter("error")
        stock = mlp.lower(*arrays).as_text()
        with jax_overlap.initialize(mesh, "tp", rewrite=True):
            assert mlp.lower(*arrays).as_text() == stock
            assert (
                repr(jax_overlap.explain(mlp.lower(*arrays).compile())) == "no collective matmuls"
            )
