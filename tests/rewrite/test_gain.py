"""The pass replaces a collective only where the step gains, and `explain` says how much."""

import functools
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._hlo.module import Module
from jax_overlap._rewrite import cover, deferred, footprint
from preview_support import abstract, preview_mesh
from rewrite_support import QUICK, needs_rewrite, rewritten

pytestmark = [pytest.mark.every_jax, *needs_rewrite]
HIDDEN, MLP = 8192, 28672


@pytest.fixture
def mesh():
    with jax_overlap.initialize(mesh := preview_mesh(tp=8), "tp", rewrite=True):
        yield mesh


def place(mesh, y, *spec):
    return lax.with_sharding_constraint(y, NamedSharding(mesh, P(*spec)))


def mlp(mesh, x, up, down):
    with jax.named_scope("up"):
        h = place(mesh, place(mesh, x) @ up, None, "tp")
    with jax.named_scope("down"):
        return place(mesh, jax.nn.silu(h) @ down, "tp")


def mlp_arguments(mesh, tokens=8192):
    shapes = ((tokens, HIDDEN), "tp"), ((HIDDEN, MLP), None, "tp"), ((MLP, HIDDEN), "tp")
    return [abstract(mesh, *each) for each in shapes]


@pytest.mark.parametrize("dtype", ["int8", "int4", "float8_e4m3fn", "bfloat16"])
def test_decoding_never_writes_a_wide_copy_of_a_narrow_weight(mesh, dtype):
    def down(h, w):
        return place(mesh, h @ w.astype(h.dtype))

    arguments = (
        abstract(mesh, (16, MLP), None, "tp"),
        abstract(mesh, (MLP, HIDDEN), "tp", dtype=dtype),
    )
    report = rewritten(jax.jit(down).lower(*arguments)).report
    assert len(report) == (dtype == "bfloat16")
    assert all("reads its weight as it is stored" in left.reason for left in report.left)


def test_weights_that_xla_has_joined_are_read_in_place(mesh):
    def projections(x, *ws):
        return [place(mesh, place(mesh, x) @ w, None, "tp") for w in ws]

    ws = [abstract(mesh, (HIDDEN, n), None, "tp") for n in (MLP, MLP // 2, 1024)]
    found = rewritten(jax.jit(projections).lower(abstract(mesh, (512, HIDDEN), "tp"), *ws))
    (call,) = found.report
    assert sorted(call.n) == [128, MLP // 16, MLP // 8]
    assert Module(found.before).with_opcode("concatenate")
    assert not Module(found.after).with_opcode("concatenate")


def test_weight_gathers_that_xla_hides_stay_with_it(mesh):
    def layers(x, ws):
        return functools.reduce(lambda x, w: place(mesh, jnp.tanh(x @ w), "tp"), ws, x)

    x, w = abstract(mesh, (65536, 4096), "tp"), abstract(mesh, (4096, 4096), "tp")
    report = rewritten(jax.jit(layers).lower(x, [w] * 4)).report
    assert not report and len(report.left) == 4
    assert all("gathers only weights" in left.reason for left in report.left)


def two_gathers(mesh, columns):
    """The first one's matmul gives the second's weight, so XLA runs it under the second."""

    def step(x, other, up):
        h = place(mesh, place(mesh, x) @ up, None, "tp")
        w = place(mesh, h.reshape(HIDDEN, 8, -1)[:, :, :1024].reshape(HIDDEN, -1), None, "tp")
        return place(mesh, place(mesh, other) @ w, None, "tp")

    x, up = (
        abstract(mesh, (HIDDEN, HIDDEN), "tp"),
        abstract(mesh, (HIDDEN, 8 * columns), None, "tp"),
    )
    return jax_overlap.explain(jax.jit(step).lower(x, x, up).compile(QUICK))


@pytest.mark.parametrize(("columns", "calls"), [(2048, 2), (8192, 1)])
def test_a_call_hides_another_gather_only_while_it_leaves_the_link_free(mesh, columns, calls):
    report = two_gathers(mesh, columns)
    assert (len(report), len(report.left)) == (calls, 2 - calls)


def test_a_gather_of_xlas_waits_while_a_call_uses_the_link(mesh, monkeypatch):
    monkeypatch.setattr(cover.Cover, "deal_again", lambda _: None)
    totals = two_gathers(mesh, 2048).totals
    assert totals.exposed_us > 0.5 * totals.left_bytes / 340e3 > 0


def test_a_call_holds_up_a_small_collective_once_however_many_results_it_has():
    mesh = preview_mesh(tp=8)

    @jax.shard_map(mesh=mesh, in_specs=(P("tp"), P(None, "tp")), out_specs=(P(None, "tp"), P()))
    def step(x, w):
        ys = jax_overlap.collective_matmul(x, [w, w, w], axis_name="tp", collective="all_gather")
        return ys, lax.psum(x[0], "tp")

    with jax_overlap.initialize(mesh, "tp"):
        x, w = abstract(mesh, (8192, HIDDEN), "tp"), abstract(mesh, (HIDDEN, 1024), None, "tp")
        totals = jax_overlap.explain(jax.jit(step).lower(x, w).compile(QUICK)).totals
    assert 0 < totals.exposed_us < 50


def test_an_epilogue_that_cublas_would_run_counts_against_the_call(mesh, monkeypatch):
    monkeypatch.setattr(footprint, "_MOST_GROWTH", float("inf"))

    def report(activation, mlp_size):
        def up(x, w, b):
            return place(mesh, activation(place(mesh, x) @ w + b), None, "tp")

        shapes = ((8192, 1024), "tp"), ((1024, mlp_size), None, "tp"), ((mlp_size,), "tp")
        return rewritten(jax.jit(up).lower(*(abstract(mesh, *each) for each in shapes))).report

    assert len(report(jax.nn.silu, 65536)) == 1
    (left,) = report(jax.nn.relu, 65536).left
    assert "the work that XLA fuses into it" in left.reason


@pytest.mark.parametrize(("ranks", "dtype", "kept"), [(4, "bfloat16", 3), (8, "float32", 0)])
def test_a_call_that_would_add_a_tenth_to_the_memory_stays_with_xla(ranks, dtype, kept):
    """On 4 ranks a gather holds on to a large shard. Weights in float32 would need a copy."""
    mesh = preview_mesh(tp=ranks)

    def layers(x, ws):
        for up, down in ws:
            x += mlp(mesh, place(mesh, jnp.tanh(x), "tp"), up.astype(x.dtype), down.astype(x.dtype))
        return x

    shapes = ((3072, 8192), None, "tp"), ((8192, 3072), "tp")
    ws = [[abstract(mesh, *each, dtype=dtype) for each in shapes]] * 2
    arguments = abstract(mesh, (4096, 3072), "tp"), ws
    stock = jax.jit(layers).lower(*arguments).compile()
    with jax_overlap.initialize(mesh, "tp", rewrite=True):
        ours = jax.jit(layers).lower(*arguments).compile()
    report = jax_overlap.explain(ours)
    assert len(report) == kept and any("over a tenth" in left.reason for left in report.left)
    before, after = (program.memory_analysis().temp_size_in_bytes for program in (stock, ours))
    assert after <= 1.1 * before


@pytest.mark.parametrize("donated", [(), (1,)])
def test_weights_gradients_are_not_put_off_unless_results_take_an_arguments_place(
    mesh, donated, at_any_cost
):
    def loss(x, ws):
        for gate, up, down in ws:
            x = x + place(mesh, (jax.nn.silu(x @ gate) * (x @ up)) @ down)
        return jnp.square(x).sum()

    _, up, down = mlp_arguments(mesh)
    step = jax.jit(jax.grad(loss, (0, 1)), donate_argnums=donated)
    lowered = step.lower(abstract(mesh, (2048, HIDDEN)), [(up, up, down)] * 4)
    with mock.patch.object(deferred, "bring_forward", lambda module: False):
        put_off = lowered.compile({"xla_dump_max_hlo_modules": 1})  # JAX caches by the options.
    ours, theirs = (p.memory_analysis().temp_size_in_bytes for p in (lowered.compile(), put_off))
    assert ours == theirs if donated else ours < 0.9 * theirs, (ours, theirs)


def test_explain_compiles_a_function_and_gives_sources_and_totals(mesh):
    report = jax_overlap.explain(functools.partial(mlp, mesh), *mlp_arguments(mesh))
    assert [call.source.split("/")[-2] for call in report] == ["up", "down"]
    moved = 7 * 1024 * HIDDEN * 2
    assert (report.totals.bytes, report.totals.left_bytes) == (2 * moved, 0)
    assert 0.5 < report.totals.gain_us / (2 * moved / 340e3) < 1.1
    assert f"{moved:,} bytes in" in repr(report) and repr(report).endswith(str(report.totals))


def test_a_stock_program_waits_for_its_collectives_in_each_turn_of_a_loop():
    mesh = preview_mesh(tp=8)

    def layers(x, up, down):
        return lax.fori_loop(0, 5, lambda _, x: mlp(mesh, x, up, down), x)

    totals = jax_overlap.explain(jax.jit(layers).lower(*mlp_arguments(mesh)).compile(QUICK)).totals
    assert (totals.bytes, totals.gain_us) == (0, 0)
    assert totals.left_bytes == 10 * 7 * 1024 * HIDDEN * 2
    assert totals.exposed_us == pytest.approx(totals.left_bytes / 340e3, rel=0.05)


def test_explain_counts_every_kind_of_collective(mesh):
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P("tp"), out_specs=P("tp"))
    def exchanges(x, sizes):
        ragged = lax.ragged_all_to_all(x, jnp.zeros_like(x), *[sizes] * 4, axis_name="tp")
        return ragged, lax.ppermute(x, "tp", [(i, (i + 1) % 8) for i in range(8)])

    arguments = abstract(mesh, (512, 128), "tp"), abstract(mesh, (64,), "tp", dtype="int32")
    report = rewritten(jax.jit(exchanges).lower(*arguments)).report
    assert {left.collective: left.bytes for left in report.left} == {
        "ragged_all_to_all": 56 * 128 * 2,
        "collective_permute": 64 * 128 * 2,
    }


@pytest.mark.parametrize(("size", "remedy"), [(1, "name the axis that splits"), (2, "unevenly")])
def test_an_axis_that_no_engine_serves_gives_one_warning(size, remedy):
    mesh = preview_mesh(tp=size, dp=16 // size)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with jax_overlap.initialize(mesh, "tp", rewrite=True):
            jax.jit(functools.partial(mlp, mesh)).lower(*mlp_arguments(mesh, 64)).compile(QUICK)
    (warning,) = (str(w.message) for w in caught if w.category is jax_overlap.FallbackWarning)
    assert "rewrite=True does nothing" in warning and remedy in warning


def test_a_program_for_another_order_of_the_devices_gives_a_warning(mesh):
    other = Mesh(np.flip(mesh.devices), ("tp",))
    with pytest.warns(jax_overlap.FallbackWarning, match="pass initialize the mesh"):
        jax.jit(functools.partial(mlp, other)).lower(*mlp_arguments(other))


@pytest.mark.parametrize(
    ("dtype", "tokens", "calls"), [("float32", 8192, 4), ("bfloat16", 8192, 4), ("bfloat16", 16, 0)]
)
def test_a_scan_over_an_inner_dimension_copies_no_stack(dtype, tokens, calls):
    """MaxText's layers lie so. With few tokens, even a copy of each slice would lose."""
    mesh, trains = preview_mesh(tp=8), tokens > 16

    def place(x, *spec):
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))

    @jax.checkpoint
    def layer(x, weights):
        up, down = (w.astype(x.dtype) for w in weights)
        return x + place(place(jax.nn.gelu(place(x) @ up), None, "tp") @ down, "tp"), None

    def model(stacks, x):
        return jax.lax.scan(layer, x, [w.swapaxes(0, 1) for w in stacks])[0].sum(dtype="float32")

    up = abstract(mesh, (8192, 8, 28672), None, None, "tp", dtype=dtype)
    down = abstract(mesh, (28672, 8, 8192), "tp", dtype=dtype)
    step = jax.jit(jax.grad(model) if trains else model)
    arguments = [up, down], abstract(mesh, (tokens, 8192), "tp")
    stock = step.lower(*arguments).compile(QUICK)
    with jax_overlap.initialize(mesh, "tp", rewrite=True):
        ours = step.lower(*arguments).compile(QUICK)
    assert len(jax_overlap.explain(ours)) == calls
    before, after = (each.memory_analysis().temp_size_in_bytes for each in (stock, ours))
    assert after <= 1.1 * before
