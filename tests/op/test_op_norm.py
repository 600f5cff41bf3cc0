"""`residual=` and `norm_scale=` of `collective_matmul`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_overlap import collective_matmul
from op_support import cuda_text, described_calls, make_mesh, stand_in_group

BF16, F32 = jnp.bfloat16, jnp.float32
SPLITS = {"all_reduce": P(), "reduce_scatter": P(None, "tp")}


@pytest.fixture
def mesh():
    mesh = make_mesh(AxisType.Auto, tp=4)
    with stand_in_group(mesh):
        yield mesh


def plain(collective, x, w, bias, residual, scale):
    scatter = functools.partial(lax.psum_scatter, scatter_dimension=1, tiled=True)
    y = (lax.psum if collective == "all_reduce" else scatter)(x @ w, "tp") + bias + residual
    return y, y * lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + 0.5) * scale


def ours(collective, x, w, bias, residual, scale, **options):
    given = {"bias": bias, "residual": residual, "norm_scale": scale, "norm_eps": 0.5}
    return collective_matmul(x, w, axis_name="tp", collective=collective, **given, **options)


def mapped(mesh, fn, collective, split=None):
    split = split or SPLITS[collective]
    specs = P(None, None, "tp"), P("tp"), P(), split, P()
    return jax.shard_map(
        functools.partial(fn, collective), mesh=mesh, in_specs=specs, out_specs=split
    )


def arrays(dtype=BF16, rows=8, residual_rows=None, scale=None):
    shapes = (2, rows, 32), (32, 24), (24,), (2, residual_rows or rows, 24), (24,)
    rng, dtypes = np.random.default_rng(0), [dtype] * 4 + [scale or dtype]
    return [
        jnp.asarray(rng.normal(0, 0.5, s), BF16).astype(d)
        for s, d in zip(shapes, dtypes, strict=True)
    ]


def assert_close(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.shape == theirs.shape
        assert np.linalg.norm(np.float32(ours) - theirs) < 0.02 * np.linalg.norm(theirs)


def steps_in(fn, *args):
    ((_, call, _),) = described_calls(cuda_text(fn, *args))
    return call["epilogue_adds_residual"], call["epilogue_norm_scale"]


def with_gradients(fn):
    def step(*args):
        results, backward = jax.vjp(fn, *args)
        return results, backward(jax.tree.map(jnp.cos, results))

    return step


def batched(fn):
    def step(x, w, bias, residual, scale):
        return jax.vmap(fn, (None, None, None, 0, None))(
            x, w, bias, jnp.stack([residual, -residual]), scale
        )

    return step


@pytest.mark.parametrize("collective", SPLITS)
@pytest.mark.parametrize("transform", [lambda fn: fn, with_gradients, batched])
def test_it_equals_its_plain_expression(mesh, collective, transform):
    found = jax.jit(transform(mapped(mesh, ours, collective)))(*arrays())
    assert_close(found, jax.jit(transform(mapped(mesh, plain, collective)))(*arrays(F32)))


@pytest.mark.parametrize("collective", SPLITS)
def test_a_small_call_has_both_inside(mesh, collective):
    fn = mapped(mesh, ours, collective)
    assert steps_in(fn, *arrays()) == (True, "narrow")
    assert steps_in(fn, *arrays(scale=F32)) == (True, "wide")
    assert steps_in(fn, *arrays(rows=1024)) == (False, "none")


def test_a_residual_that_differs_between_ranks_gives_each_its_own_result(mesh):
    def run(fn, dtype):
        return jax.jit(mapped(mesh, fn, "all_reduce", P(None, "tp")))(
            *arrays(dtype, residual_rows=32)
        )

    assert_close(run(ours, BF16), run(plain, F32))


def test_either_may_come_alone_and_in_fp8(mesh):
    def local(collective, x, w, bias, residual, scale):
        call = functools.partial(collective_matmul, x, w, axis_name="tp", collective=collective)
        _, normed = call(norm_scale=scale, quantize="tensor")
        return call(residual=residual) - call(), normed / scale

    added, normed = jax.jit(mapped(mesh, local, "all_reduce"))(*(given := arrays()))
    assert_close(added, np.float32(given[3]))
    np.testing.assert_allclose(np.square(np.float32(normed)).mean(-1), 1, rtol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"collective": None, "residual": np.zeros((8, 24))}, "follow a reduction"),
        ({"residual": np.zeros(24)}, r"residual has shape \(24,\).*\(8, 24\)"),
        ({"norm_scale": np.zeros(8)}, r"norm_scale has shape \(8,\).*\(24,\)"),
        ({"norm_scale": np.zeros(24), "norm_eps": -1}, "norm_eps=-1"),
        ({"collective": "reduce_scatter", "axis": 1, "norm_scale": np.zeros(6)}, "whole rows"),
    ],
)
def test_bad_arguments_are_named(mesh, options, message):
    def local():
        given = {"axis_name": "tp", "collective": "all_reduce"} | options
        return collective_matmul(jnp.zeros((8, 16), BF16), jnp.zeros((16, 24), BF16), **given)

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jax.shard_map(local, mesh=mesh, in_specs=(), out_specs=P("tp")))
