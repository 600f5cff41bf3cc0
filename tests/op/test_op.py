"""The results and gradients of `collective_matmul`, on both of its paths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_overlap import collective_matmul, explain
from op_support import (
    COLLECTIVES,
    Layer,
    assert_trees_equal,
    check_exact,
    make_mesh,
    put,
    small_integers,
    stand_in_group,
    with_gradients,
)

ENGINES = ("xla", "fused")


@pytest.fixture
def mesh():
    mesh = make_mesh(dp=2, tp=4)
    with stand_in_group(mesh), jax.set_mesh(mesh):
        yield mesh


@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("collective", [*COLLECTIVES, None])
def test_results_and_gradients(mesh, collective, engine, check_vma):
    check_exact(Layer(collective, data_axes=("dp",)), mesh, engine=engine, check_vma=check_vma)


@pytest.mark.parametrize("save_gathered", [True, False])
@pytest.mark.parametrize("engine", ENGINES)
def test_weights_share_a_gather(mesh, engine, save_gathered):
    layer = Layer("all_gather", features=((16,), (8,), (2, 4)), data_axes=("dp",))
    check_exact(layer, mesh, engine=engine, save_gathered=save_gathered)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_axis_names_keep_their_order(collective, engine):
    mesh = make_mesh(AxisType.Auto, a=2, dp=2, b=2)
    with stand_in_group(mesh, ("b", "a")):
        check_exact(Layer(collective, axes=("b", "a"), data_axes=("dp",)), mesh, engine=engine)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_an_axis_of_size_one_needs_no_group(collective):
    check_exact(Layer(collective, data_axes=("dp",)), make_mesh(dp=2, tp=1), engine="fused")


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_without_jit(mesh, collective):
    layer, rng = Layer(collective), np.random.default_rng(0)
    arrays = layer.arrays(mesh, lambda shape: small_integers(rng, shape))
    inputs, _ = layer.place(mesh, arrays)
    assert_trees_equal(layer.function(mesh, engine="fused")(*inputs), layer.reference(*arrays)[0])


def per_device(mesh, fn, *shapes, check_vma=True, dtype=jnp.bfloat16):
    """The results and gradients of `fn`, on operands that differ between all devices."""
    everywhere = P(("dp", "tp"))
    rng = np.random.default_rng(0)
    inputs = [put(mesh, small_integers(rng, (8, *s)), everywhere, dtype) for s in shapes]
    mapped = jax.shard_map(
        lambda *args: fn(*(a[0] for a in args))[None],
        in_specs=everywhere,
        out_specs=everywhere,
        check_vma=check_vma,
    )
    y = jax.eval_shape(mapped, *inputs)
    dy = put(mesh, small_integers(rng, y.shape), everywhere, y.dtype)
    return jax.jit(with_gradients(mapped))(inputs, dy)


def lax_expression(collective, x, w, **options):
    if collective == "all_gather":
        x = lax.all_gather(x, "tp", axis=x.ndim - 2, tiled=True)
    y = jnp.tensordot(x, w, 1, **options)
    if collective == "reduce_scatter":
        return lax.psum_scatter(y, "tp", scatter_dimension=x.ndim - 2, tiled=True)
    return lax.psum(y, "tp") if collective == "all_reduce" else y


@pytest.mark.parametrize(
    ("bias_shape", "check_vma"), [((16,), True), ((16,), False), ((), True), ((2, 1, 16), True)]
)
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_any_bias_that_broadcasts(mesh, collective, bias_shape, check_vma):
    def ours(x, w, b):
        return collective_matmul(
            x, w, bias=b, axis_name="tp", collective=collective, engine="fused"
        )

    def theirs(x, w, b):
        return lax_expression(collective, x, w) + b

    shapes = (2, 4, 8), (8, 16), bias_shape
    assert_trees_equal(*(per_device(mesh, f, *shapes, check_vma=check_vma) for f in (ours, theirs)))


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "options"),
    [
        (jnp.bfloat16, jnp.float32, {}),
        (jnp.int8, jnp.bfloat16, {}),
        (jnp.bfloat16, jnp.bfloat16, {"preferred_element_type": jnp.float32}),
        (jnp.float32, jnp.float32, {"precision": "highest"}),
    ],
)
def test_promotion_is_that_of_lax(mesh, x_dtype, w_dtype, options):
    def ours(x, w):
        x, w = x.astype(x_dtype), w.astype(w_dtype)
        return collective_matmul(x, w, axis_name="tp", collective="reduce_scatter", **options)

    def theirs(x, w):
        return lax_expression("reduce_scatter", x.astype(x_dtype), w.astype(w_dtype), **options)

    found, expected = (per_device(mesh, f, (4, 8), (8, 16)) for f in (ours, theirs))
    assert found[0].dtype == expected[0].dtype
    assert_trees_equal(found, expected)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_cast_operands_sum_their_gradients_in_their_own_dtype(mesh, collective, engine):
    """One half of the batch contributes 256 and the other 1; bfloat16 cannot hold 257."""
    layer = Layer(collective, leading=(1, 1), data_axes=("dp",))
    (x, ws, biases), (dy,) = layer.arrays(mesh, np.zeros)
    x[...], dy[0, 0], dy[1, 0] = 1, 256, 1
    inputs, _ = layer.place(mesh, ((x, ws, biases), (dy,)), jnp.float32)
    _, dys = layer.place(mesh, ((x, ws, biases), (dy,)))
    fn = layer.function(mesh, dtype=jnp.bfloat16, engine=engine)
    (y,), (_, (dw,), (dbias,)) = jax.jit(with_gradients(fn))(inputs, dys)
    assert (y.dtype, dw.dtype, dbias.dtype) == (jnp.bfloat16, jnp.float32, jnp.float32)
    assert {*np.unique(np.asarray(dw)), *np.unique(np.asarray(dbias))} == {257}


@pytest.mark.parametrize(("rows", "k", "n"), [(0, 8, 16), (4, 0, 16), (4, 8, 0)])
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_empty_arrays(mesh, collective, rows, k, n):
    """They stay inside the shard_map, since XLA crashes on empty arrays that cross its edge."""
    shape = {"all_gather": 4 * rows, "reduce_scatter": rows // 4, "all_reduce": rows}[collective], n

    def ours(x, w, b):
        options = {"axis_name": "tp", "collective": collective, "engine": "fused"}
        y = collective_matmul(x[:rows, :k], w[:k, :n], bias=b[:n], **options)
        assert y.shape == shape
        return y

    def theirs(x, w, b):
        return jnp.broadcast_to(b[:n], shape)

    def flattened(fn):
        def local(*operands):
            y, pullback = jax.vjp(fn, *operands)
            return jnp.concatenate([v.ravel() for v in (y, *pullback(y))])

        return lambda *operands: local(*map(lax.stop_gradient, operands))

    shapes = (4, 8), (8, 16), (16,)
    assert_trees_equal(*(per_device(mesh, flattened(f), *shapes) for f in (ours, theirs)))


def test_some_weights_have_no_bias(mesh):
    def ours(x, w, b):
        ys = collective_matmul(
            x, (w, 2 * w), bias=(None, b), axis_name="tp", collective="all_gather", engine="fused"
        )
        return jnp.stack(ys)

    def theirs(x, w, b):
        y = lax_expression("all_gather", x, w)
        return jnp.stack([y, 2 * y + b])

    assert_trees_equal(*(per_device(mesh, f, (2, 8), (8, 16), (16,)) for f in (ours, theirs)))


def test_all_reduce_of_a_vector(mesh):
    def ours(x, w):
        return collective_matmul(x, w, axis_name="tp", collective="all_reduce", engine="fused")

    def theirs(x, w):
        return lax.psum(x @ w, "tp")

    assert_trees_equal(*(per_device(mesh, f, (8,), (8, 16)) for f in (ours, theirs)))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_reduced_weight_gets_an_unreduced_gradient(mesh, engine):
    rng = np.random.default_rng(0)
    x, w = small_integers(rng, (2, 8, 8)), small_integers(rng, (8, 32))
    w_spec = P(None, "tp", reduced={"dp"})

    @jax.shard_map(in_specs=(w_spec, P("dp", "tp")), out_specs=P("dp", None, "tp"))
    def layer(w, x):
        return collective_matmul(
            x, w, axis_name="tp", collective="all_gather", dtype=jnp.bfloat16, engine=engine
        )

    @jax.jit
    def gradient(w, x):
        dw = jax.grad(lambda w: layer(w, x).sum())(jax.reshard(w, w_spec))
        assert jax.typeof(dw).sharding.spec.unreduced == {"dp"}
        return jax.reshard(dw, P())

    found = gradient(put(mesh, w, P(None, "tp"), jnp.float32), put(mesh, x, P("dp", "tp")))
    assert_trees_equal(found, np.tile(x.sum((0, 1))[:, None], (1, 32)))


def test_weights_that_vary_differently_keep_their_own_types(mesh):
    rng = np.random.default_rng(0)
    x, w = small_integers(rng, (8, 8)), small_integers(rng, (8, 64))
    specs = P(None, "tp"), P(None, ("dp", "tp"))

    @jax.jit
    @jax.shard_map(in_specs=(P("tp"), specs), out_specs=specs)
    def layer(x, ws):
        return collective_matmul(x, ws, axis_name="tp", collective="all_gather", dtype=jnp.bfloat16)

    args = put(mesh, x, P("tp")), tuple(put(mesh, w, spec) for spec in specs)
    assert_trees_equal(layer(*args), (x @ w, x @ w))


def test_an_axis_of_vmap_takes_xla():
    rng = np.random.default_rng(0)
    x, w = small_integers(rng, (4, 3, 8)), small_integers(rng, (4, 8, 16))
    fn = jax.vmap(
        lambda x, w: collective_matmul(
            x, w, axis_name="i", collective="all_reduce", dtype=jnp.bfloat16
        ),
        axis_name="i",
        out_axes=None,
    )
    assert_trees_equal(fn(x, w), np.einsum("irk,ikn->rn", x, w))
    assert "vmap" in explain(fn, x, w)[0].reason
