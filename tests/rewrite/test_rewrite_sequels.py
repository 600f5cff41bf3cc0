"""The pass gives a small reduction the residual, the norms and the next matmul."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._hlo.module import Module
from preview_support import abstract, preview_mesh
from rewrite_support import QUICK, compiled_whole, needs_rewrite, rewritten

pytestmark = [*needs_rewrite, pytest.mark.filterwarnings("error::jax_overlap.FallbackWarning")]

F32, HIDDEN = jnp.float32, 48
EPSILON = 0.02  # As large as the mean of the squares, so that a wrong one shows.


def factor(x):
    return lax.rsqrt(jnp.square(x.astype(F32)).mean(-1, keepdims=True) + EPSILON)


def llama(x, scale):
    return (x * factor(x)).astype(x.dtype) * scale.astype(x.dtype)


def gemma(x, scale):
    return (x * factor(x) * (1 + scale.astype(F32))).astype(x.dtype)


def spelled_out_offset(x, scale):
    normed = x * factor(x)
    return (normed + normed * scale).astype(x.dtype)


def flax(x, scale):
    nn = pytest.importorskip("flax.linen")
    return nn.RMSNorm(EPSILON, dtype=x.dtype).apply({"params": {"scale": scale}}, x)


def divided(x, scale):
    wide = x.astype(F32)
    return (scale * wide / jnp.sqrt((wide**2).sum(-1)[..., None] / HIDDEN + EPSILON)).astype(
        x.dtype
    )


def epsilon_outside(x, scale):
    size = jnp.sqrt(jnp.square(x.astype(F32)).mean(-1, keepdims=True))
    return (x / (size + EPSILON) * scale).astype(x.dtype)


def of_the_sum(x, scale):
    return (x * lax.rsqrt(jnp.square(x.astype(F32)).sum(-1, keepdims=True) + 1) * scale).astype(
        x.dtype
    )


def centred(x, scale):
    return llama(x - x.mean(-1, keepdims=True), scale)


def over_tokens(x, scale):
    """It needs as many tokens as features, as the next two do."""
    return (x * factor(x.T).T * scale).astype(x.dtype)


def factors_across(x, scale):
    return (x * factor(x).T * scale).astype(x.dtype)


def scale_down(x, scale):
    return (x * factor(x) * scale[:, None]).astype(x.dtype)


def by_heads(x, scale):
    heads = x.reshape(-1, 2, HIDDEN // 2)
    return ((heads * factor(heads)).reshape(x.shape) * scale).astype(x.dtype)


def swiglu(x, gate, up):
    return [jax.nn.silu(x @ gate) * (x @ up)]


def joined_geglu(x, both, _):
    gate, up = jnp.split((x @ both).reshape(*x.shape[:-1], 4, -1), 2, -1)
    return [(jax.nn.gelu(gate) * up).reshape(*x.shape[:-1], -1)]


def two_projections(x, q, k):
    return [x @ q, x @ k]


def block(mesh, h, down, x, scale, *ws, norm=llama, after=two_projections, early=False):
    def place(y, last=None):
        spec = P(*[None] * (y.ndim - 1), last)
        return lax.with_sharding_constraint(y, NamedSharding(mesh, spec))

    y = place(h @ down)
    x = x + (norm(y, scale[::-1]) if early else y)
    hidden = [place(each, "tp") for each in after(place(norm(x, scale)), *ws)]
    return x, [
        each @ down[: each.shape[-1]] if after is not two_projections else each for each in hidden
    ]


def arguments(mesh, leading=(8,), scale="bfloat16", hidden=HIDDEN, features=128):
    up = abstract(mesh, (hidden, features), None, "tp")
    h = abstract(mesh, (*leading, features), *[None] * len(leading), "tp")
    small = abstract(mesh, (*leading, hidden)), abstract(mesh, (hidden,)).update(dtype=scale)
    return h, abstract(mesh, (features, hidden), "tp"), *small, up, up


@pytest.fixture
def steps_of(monkeypatch):
    """Of the first call, in a program that is too small to gain. It checks the results."""
    monkeypatch.setattr("jax_overlap._rewrite.calls.must_gain", lambda group: False)
    mesh = preview_mesh(tp=4)

    def check(fn=block, types=(), **form):
        lowered = jax.jit(functools.partial(fn, mesh, **form), keep_unused=True)
        with jax_overlap.initialize(mesh, "tp", rewrite=True):
            found = rewritten(lowered.lower(*arguments(mesh, **dict(types))))
            found.assert_same_results(mesh, 0.02)
            return next(iter(found.report)).epilogue

    return check


WHOLE = ("residual", "norm", "the next matmul (n=32+32)")


@pytest.mark.every_jax
@pytest.mark.parametrize("norm", [llama, gemma, spelled_out_offset, flax, divided])
@pytest.mark.parametrize("scale", ["bfloat16", "float32"])
def test_a_norm_is_found_however_it_is_spelled(steps_of, norm, scale):
    assert steps_of(types={"leading": (2, 3), "scale": scale}, norm=norm) == WHOLE


def test_one_token_is_enough(steps_of):
    assert steps_of(types={"leading": (1, 1)}) == WHOLE


def test_one_tokens_matmul_that_no_call_takes_stays_as_xla_spelled_it(monkeypatch):
    monkeypatch.setattr("jax_overlap._rewrite.calls.must_gain", lambda group: False)
    mesh = preview_mesh(tp=4)
    with jax_overlap.initialize(mesh, "tp", rewrite=True):
        fn = jax.jit(functools.partial(block, mesh, norm=centred), keep_unused=True)
        found = rewritten(fn.lower(*arguments(mesh, (1, 1))))
        found.assert_same_results(mesh, 0.02)
        assert len(found.report) == 1 and not list(Module(found.after).find("dot"))


def test_a_norm_before_the_residual_goes_into_the_call_too(steps_of):
    assert steps_of(norm=gemma, early=True) == ("norm", *WHOLE)


@pytest.mark.parametrize(
    "norm",
    [epsilon_outside, of_the_sum, centred, over_tokens, factors_across, scale_down, by_heads],
)
def test_a_near_miss_keeps_its_numbers(steps_of, norm):
    assert "norm" not in steps_of(types={"leading": (HIDDEN,)}, norm=norm)


@pytest.mark.parametrize(
    ("after", "sequel"),
    [(swiglu, "(n=32+32) with gated silu"), (joined_geglu, "(n=32) with gated gelu")],
)
def test_the_next_matmul_brings_its_activation(steps_of, after, sequel):
    assert steps_of(after=after)[-1] == f"the next matmul {sequel}"


def test_a_normed_result_that_something_else_reads_is_written(steps_of):
    def also_returned(mesh, h, down, x, scale, q, k):
        normed = llama(x + h @ down, scale)
        return normed, normed @ q, normed @ k

    assert steps_of(also_returned) == WHOLE


def test_operands_that_depend_on_the_sum_stay_outside(steps_of):
    def late(mesh, h, down, x, scale, q, k, what):
        y = x + h @ down
        peak = y.max(0)
        return llama(y, scale + peak * (what == "scale")) @ (q + peak[:, None] * (what == "weight"))

    assert steps_of(late, what="scale") == ("residual",)
    assert not any("matmul" in step for step in steps_of(late, what="weight"))


def test_gradients_keep_their_values(steps_of):
    def gradient(mesh, *arrays):
        def loss(*arrays):
            x, (y,) = block(mesh, *arrays, after=swiglu)
            return jnp.square((x + y).astype(F32)).sum()

        return jax.grad(loss, range(6))(*arrays)

    assert steps_of(gradient)[:2] == WHOLE[:2]


@pytest.mark.parametrize("tokens", [1, 32])
def test_a_scanned_model_at_full_size_gains_and_reads_its_weights_in_place(tokens):
    mesh, layers = preview_mesh(tp=8), 4
    h, down, x, scale, up, _ = arguments(mesh, (tokens,), hidden=8192, features=28672)

    def stacked(kind):
        return abstract(mesh, (layers, *kind.shape), None, *kind.sharding.spec)

    def model(h, x, weights):
        def layer(x, own):
            first, scale, gate, up, down = own
            x = x + (h * x[:, :1]) @ first
            return x + swiglu(llama(x, scale), gate, up)[0] @ down, None

        return lax.scan(layer, x, weights)[0]

    weights = [stacked(kind) for kind in (down, scale, up, up, down)]
    with jax_overlap.initialize(mesh, "tp", rewrite=True):
        found = compiled_whole(jax.jit(model).lower(h, x, weights), QUICK)
        first, second = jax_overlap.explain(found.compiled)
    assert first.epilogue[-1].startswith("the next matmul") and first.gain_us > second.gain_us > 0
    assert found.compiled.memory_analysis().temp_size_in_bytes < 8 << 20
