"""The grouped matmuls, against loops over rows in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap import all_gather_ragged_dot, ragged_dot_reduce_scatter
from op_support import make_mesh, small_integers, stand_in_group

pytestmark = pytest.mark.every_jax

TOKENS, ROWS, K, N = 3, 12, 8, 4


def mapped(mesh, fn, check_vma=True):
    """Each argument and result has one entry for each rank."""

    def local(*arguments):
        return jax.tree.map(lambda y: y[None], fn(*(argument[0] for argument in arguments)))

    specs = dict(in_specs=P("tp"), out_specs=P("tp"))
    return jax.jit(jax.shard_map(local, mesh=mesh, check_vma=check_vma, **specs))


def dispatch(x, w, rows, sizes, **options):
    return all_gather_ragged_dot(x, w, rows, sizes, axis_name="tp", **options)


def combine(h, w, gates, rows, sizes, tokens=TOKENS):
    return ragged_dot_reduce_scatter(h, w, rows, sizes, tokens=tokens, gates=gates, axis_name="tp")


def draw_routing(rng, ranks, experts, kind):
    """Padding holds tokens that do not exist."""
    used = rng.integers(1, ROWS, ranks) if kind != "one_expert" else np.full(ranks, ROWS)
    used[1] *= kind != "empty_rank"
    odds = np.eye(experts)[-1] if kind == "one_expert" else rng.dirichlet(np.full(experts, 0.5))
    rows = rng.integers(0, ranks * TOKENS, (ranks, ROWS), np.int32)
    padding = np.arange(ROWS) >= used[:, None]
    rows[padding] = rng.choice([-7, 2**31 - 1, 0], padding.sum())
    return rows, rng.multinomial(used, odds).astype(np.int32), padding


def used_rows(rows, sizes):
    """Each one's rank, place, expert and token."""
    for rank, counts in enumerate(sizes):
        for row, expert in enumerate(np.repeat(np.arange(len(counts)), counts)):
            yield rank, row, expert, divmod(rows[rank, row], TOKENS)


def pulled_back(fn, operands, routing, dy, dtype):
    y, pullback = jax.vjp(lambda *v: fn(*v, *routing), *(jnp.asarray(v, dtype) for v in operands))
    assert y.dtype == dtype
    return [np.asarray(v, np.float32) for v in (y, *pullback(jnp.asarray(dy, dtype)))]


CASES = pytest.mark.parametrize(
    ("ranks", "experts", "kind", "dtype", "check_vma"),
    [
        (2, 1, "uneven", jnp.float32, True),
        (4, 5, "uneven", jnp.bfloat16, False),
        (4, 3, "one_expert", jnp.float16, True),
        (8, 4, "empty_rank", jnp.bfloat16, True),
        (2, 256, "uneven", jnp.bfloat16, True),
    ],
)


@CASES
@pytest.mark.usefixtures("strict_promotion")
def test_dispatch_and_its_gradients_are_exact(ranks, experts, kind, dtype, check_vma):
    rng = np.random.default_rng(ranks)
    rows, sizes, padding = draw_routing(rng, ranks, experts, kind)
    shapes = (TOKENS, K), (experts, K, N), (ROWS, N)
    x, w, dy = (small_integers(rng, (ranks, *shape)) for shape in shapes)
    y, dx, dw = map(np.zeros_like, (dy, x, w))
    for rank, row, expert, token in used_rows(rows, sizes):
        y[rank, row] = x[token] @ w[rank, expert]
        dx[token] += w[rank, expert] @ dy[rank, row]
        dw[rank, expert] += np.outer(x[token], dy[rank, row])
    dy[padding] = np.nan
    fn = mapped(make_mesh(AxisType.Auto, tp=ranks), dispatch, check_vma)
    found = pulled_back(fn, (x, w), (rows, sizes), dy, dtype)
    jax.tree.map(np.testing.assert_array_equal, found, [y, dx, dw])
    assert y.any() and dx.any() and dw.any()


@CASES
@pytest.mark.usefixtures("strict_promotion")
def test_combine_and_its_gradients_are_exact(ranks, experts, kind, dtype, check_vma):
    rng = np.random.default_rng(ranks)
    rows, sizes, padding = draw_routing(rng, ranks, experts, kind)
    shapes = (ROWS, K), (experts, K, N), (TOKENS, N)
    h, w, dy = (small_integers(rng, (ranks, *shape)) for shape in shapes)
    gates = rng.choice(np.float32([-1, 0.5, 2]), (ranks, ROWS))
    y, dh, dw, dgates = map(np.zeros_like, (dy, h, w, gates))
    for rank, row, expert, token in used_rows(rows, sizes):
        gate, product = gates[rank, row], h[rank, row] @ w[rank, expert]
        y[token] += gate * product
        dh[rank, row] = gate * w[rank, expert] @ dy[token]
        dw[rank, expert] += gate * np.outer(h[rank, row], dy[token])
        dgates[rank, row] = product @ dy[token]
    h[padding] = gates[padding] = np.nan
    fn = mapped(make_mesh(AxisType.Auto, tp=ranks), combine, check_vma)
    found = pulled_back(fn, (h, w, gates), (rows, sizes), dy, dtype)
    jax.tree.map(np.testing.assert_array_equal, found, [y, dh, dw, dgates])
    assert y.any() and dgates.any()


@pytest.mark.parametrize(
    ("row", "sizes"),
    [
        (-1, [2, 2, 2]),
        (2 * TOKENS, [2, 2, 2]),
        (0, [4, -1, 2]),
        (0, [ROWS, 0, 1]),
        (0, [2**31 - 1, 2**31 - 1, 4]),
    ],
)
def test_bad_routing_on_one_rank_gives_nan(row, sizes):
    mesh, rows = make_mesh(AxisType.Auto, tp=2), np.zeros((2, ROWS), np.int32)
    rows[1, 0] = row
    routing, w = (rows, np.int32([[2, 2, 2], sizes])), np.ones((2, 3, K, K))
    x, h, gates = np.ones((2, TOKENS, K)), np.ones((2, ROWS, K)), np.ones((2, ROWS))
    y, dx, dw = pulled_back(mapped(mesh, dispatch), (x, w), routing, h, jnp.float32)
    assert np.isfinite(y[0]).all() and all(np.isnan(v).all() for v in (y[1], dx, dw[1]))
    y, *gradients = pulled_back(mapped(mesh, combine), (h, w, gates), routing, x, jnp.float32)
    assert np.isnan(y).all() and all(np.isnan(gradient[1]).all() for gradient in gradients)


def test_a_weight_that_a_data_axis_repeats_gets_the_sum_of_its_gradients():
    @jax.shard_map(
        mesh=make_mesh(AxisType.Auto, dp=2, tp=4), in_specs=(P(("dp", "tp")), P()), out_specs=P()
    )
    def loss(x, w):
        h = dispatch(x, w, jnp.arange(8), jnp.array([3, 5]))
        y = combine(h, w, None, jnp.arange(8), jnp.array([3, 5]), tokens=2)
        return jax.lax.psum(y.sum(), ("dp", "tp"))

    dw = jax.jit(jax.grad(loss, 1))(jnp.ones((16, K)), jnp.ones((2, K, K)))
    np.testing.assert_array_equal(dw[:, 0, 0], [8 * 2 * K * rows for rows in (3, 5)])


def trace(fn, *shapes):
    """Integer arguments come last, and a pair of a shape and a dtype overrides that."""
    dtypes = [jnp.bfloat16] * (len(shapes) - 2) + [jnp.int32] * 2
    pairs = (s if isinstance(s[0], tuple) else (s, d) for s, d in zip(shapes, dtypes, strict=True))
    arguments = [jax.ShapeDtypeStruct((4, *shape), dtype) for shape, dtype in pairs]
    return jax_overlap.explain(mapped(make_mesh(AxisType.Auto, tp=4), fn), *arguments)


def test_explain_lists_each_call_and_its_derivative():
    def gradient(x, *rest):
        return jax.grad(lambda x: dispatch(x, *rest).sum())(x)

    with stand_in_group(make_mesh(tp=4)):
        forward, backward = trace(gradient, (TOKENS, K), (5, K, N), (ROWS + 8,), (5,))
    assert str(forward) == (
        "all_gather over 'tp' (size 4), bfloat16, 5 experts on 12 tokens, m=20 n=4 k=8: xla "
        "(the fused kernel needs the output size N to be a multiple of 8 on each rank, "
        "and it is 4; pad it to 8)"
    )
    assert (backward.collective, backward.n, backward.k) == ("reduce_scatter", (K,), N)
    assert backward.reason.startswith("a derivative")
    assert forward.bytes == backward.bytes == 3 * TOKENS * K * 2


X, H, W, BY_ROW, SIZES = (TOKENS, K), (ROWS, K), (5, K, N), (ROWS,), (5,)


@pytest.mark.parametrize(
    ("fn", "shapes", "message"),
    [
        (dispatch, [(2, *X), W, BY_ROW, SIZES], r"pass x as \[rows, K\]"),
        (dispatch, [X, (5, N, N), BY_ROW, SIZES], "shard their K alike"),
        (dispatch, [X, W, (BY_ROW, jnp.float32), SIZES], "rows is float32.*vector of int32"),
        (dispatch, [X, W, BY_ROW, (20,)], "group_sizes has 20 entries.*5 experts"),
        (dispatch, [(X, jnp.int8), (W, jnp.int8), BY_ROW, SIZES], "floating-point"),
        (
            functools.partial(dispatch, engine="fused"),
            [X, W, BY_ROW, SIZES],
            "no peer group is open",
        ),
        (functools.partial(dispatch, engine="pipelined"), [X, W, BY_ROW, SIZES], "only the fused"),
        (functools.partial(dispatch, engine="fast"), [X, W, BY_ROW, SIZES], "is unknown"),
        (lambda x, *rest: dispatch(jnp.ones(X), *rest), [X, W, BY_ROW, SIZES], "x to vary over"),
        (combine, [X, W, BY_ROW, BY_ROW, SIZES], "give h one entry for each row"),
        (combine, [H, W, (ROWS, 1), BY_ROW, SIZES], "give gates one entry for each row"),
        (functools.partial(combine, tokens=-1), [H, W, BY_ROW, BY_ROW, SIZES], "is negative"),
        (functools.partial(combine, tokens=1.5), [H, W, BY_ROW, BY_ROW, SIZES], "not an integer"),
    ],
)
def test_bad_arguments_are_named(fn, shapes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trace(fn, *shapes)


def test_a_call_outside_shard_map_names_the_op():
    with pytest.raises(ValueError, match=r"all_gather_ragged_dot over .* outside jax\.shard_map"):
        dispatch(jnp.ones(X), jnp.ones(W), jnp.arange(ROWS), jnp.arange(5))
