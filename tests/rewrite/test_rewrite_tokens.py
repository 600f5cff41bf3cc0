"""The pass makes a reduce-scatter and a gather of an all-reduce, and splits the work between."""

import functools
import os
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._hlo.module import Module
from jax_overlap._rewrite import hook, rules
from preview_support import abstract, preview_mesh
from rewrite_support import QUICK, Rewritten, compiled_whole, needs_rewrite, rewritten

pytestmark = [*needs_rewrite, pytest.mark.filterwarnings("error::jax_overlap.FallbackWarning")]

F32 = jnp.float32
MESHES = [{"dp": 1, "tp": 4}, {"dp": 2, "tp": 4}, {"tp": 2, "dp": 2}]


def rms_norm(x, scale):
    wide = x.astype(F32)
    normed = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)
    return (normed * (1 + scale.astype(F32))).astype(x.dtype)


def layer_norm(x, scale):
    return jax.nn.standardize(x.astype(F32)).astype(x.dtype) * scale


def over_tokens(x, scale):
    return (x - x.mean(-2, keepdims=True)) * scale


def with_the_last_token(x, scale):
    return (x + jnp.roll(x, 1, -2)) * scale


def with_its_transpose(x, scale):
    """It needs as many tokens as features."""
    return (x + x.max(-1)) * scale


def blocks(mesh, norm, x, weights):
    def place(y, last=None):
        spec = P("dp", *[None] * (y.ndim - 2), last)
        return lax.with_sharding_constraint(y, NamedSharding(mesh, spec))

    for scale, up, down in weights:
        x += place(jnp.tanh(place(place(norm(x, scale)) @ up, "tp")) @ down)
    return x


def arguments(mesh, leading, hidden=32, features=64, count=3):
    up = abstract(mesh, (hidden, features), None, "tp")
    block = abstract(mesh, (hidden,)), up, abstract(mesh, (features, hidden), "tp")
    return abstract(mesh, (*leading, hidden), "dp"), [block] * count


@pytest.fixture
def split(monkeypatch):
    """Splits a program that is too small to gain, and checks its results."""
    monkeypatch.setattr("jax_overlap._rewrite.tokens._LEAST_LINK_NS", 0)

    def check(mesh, fn, *types):
        with jax_overlap.initialize(mesh, "tp", rewrite=True):
            module = Module(before := rewritten(jax.jit(fn, keep_unused=True).lower(*types)).before)
            rules.split_tokens(module, hook.groups_in(module))
            with monkeypatch.context() as patch:
                patch.setattr("jax_overlap._rewrite.calls.must_gain", lambda group: False)
                found = Rewritten(before, hook.run(module.serialize()))
            specs = [each.sharding.spec for each in jax.tree.leaves(types)]
            found.assert_same_results(mesh, 0.02, specs)
            return found.report

    return check


def kinds(report):
    return [call.collective for call in report], [left.collective for left in report.left]


@pytest.mark.parametrize(
    ("sizes", "leading", "norm"),
    [
        (MESHES[0], (64,), rms_norm),
        (MESHES[0], (2, 24), layer_norm),
        (MESHES[1], (2, 32), rms_norm),
        (MESHES[1], (64, 1), layer_norm),
        (MESHES[2], (6, 16), rms_norm),
    ],
)
def test_the_work_between_blocks_is_split(split, sizes, leading, norm):
    mesh = preview_mesh(**sizes)
    report = split(mesh, functools.partial(blocks, mesh, norm), *arguments(mesh, leading))
    calls = ["reduce_scatter", "all_gather"] * 2 + ["reduce_scatter"]
    assert kinds(report) == (calls, ["all_gather"])


@pytest.mark.parametrize("norm", [rms_norm, layer_norm])
def test_gradients_are_split_too(split, norm):
    mesh = preview_mesh(**MESHES[1])

    def gradients(x, weights):
        y, backward = jax.vjp(functools.partial(blocks, mesh, norm), x, weights)
        return y, backward(y)

    calls, _ = kinds(split(mesh, gradients, *arguments(mesh, (2, 32), count=2)))
    assert "all_reduce" not in calls and calls.count("reduce_scatter") == 4


@pytest.mark.parametrize("mixing", [over_tokens, with_the_last_token, with_its_transpose])
def test_work_that_mixes_tokens_keeps_its_numbers(split, mixing):
    mesh = preview_mesh(**MESHES[0])
    _, left = kinds(split(mesh, functools.partial(blocks, mesh, mixing), *arguments(mesh, (32,))))
    assert len(left) > 1, "the mixing reads other ranks' tokens"


STEPS = [
    *(rms_norm, layer_norm, over_tokens, with_the_last_token),
    lambda x, scale: jnp.where(x > scale, x, jnp.clip(x, -0.1, 0.1) * 2),
    lambda x, scale: jax.nn.softmax(x.reshape(*x.shape[:-1], 4, -1) * 8).reshape(x.shape) + scale,
    lambda x, scale: x + (x.reshape(-1, x.shape[-1]).astype(F32).sum(0) / 8).astype(x.dtype),
    lambda x, scale: x * (1 + x.max()),
    lambda x, scale: x + jnp.sin(lax.broadcasted_iota(x.dtype, x.shape, x.ndim - 2)) / 8,
    lambda x, scale: x + jnp.tanh(x.reshape(x.shape[-1], -1).max(0)).reshape(*x.shape[:-1], 1),
    lambda x, scale: x + x.reshape(-1, x.shape[-1]).T.reshape(x.shape),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAX_OVERLAP_TEST_PROGRAMS", 3))))
def test_random_work_between_blocks_keeps_its_numbers(split, seed):
    dice = random.Random(seed)
    mesh, steps = preview_mesh(**dice.choice(MESHES)), dice.sample(STEPS, 3)
    leading = dice.choice([(32,), (64,), (2, 16), (4, 8), (2, 1, 32), (32, 2)])

    def between(x, scale):
        return functools.reduce(lambda x, step: step(x, scale), steps, x)

    report = split(mesh, functools.partial(blocks, mesh, between), *arguments(mesh, leading))
    assert len(report) >= 3


@pytest.mark.parametrize("differs", ["an argument", "the rank's index", "nothing"])
def test_what_differs_between_ranks_is_not_split(split, differs):
    mesh = preview_mesh(**MESHES[1])
    specs = P("dp", "tp"), P("tp"), P(None, "tp"), P("tp" if differs == "an argument" else None)

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P("dp", "tp"), check_vma=False)
    def model(h, down, up, shift):
        shift += lax.axis_index("tp").astype(h.dtype) if differs == "the rank's index" else 0
        return (lax.psum(h @ down, "tp") + shift) @ up

    shapes = (64, 64), (64, 32), (32, 64), (128 if differs == "an argument" else 32,)
    types = [abstract(mesh, shape, *spec) for shape, spec in zip(shapes, specs, strict=True)]
    calls, _ = kinds(split(mesh, model, *types))
    assert calls == (["reduce_scatter", "all_gather"] if differs == "nothing" else ["all_reduce"])


@pytest.mark.every_jax
@pytest.mark.parametrize(("tokens", "splits"), [(16, False), (4096, True)])
def test_only_a_step_that_gains_is_split(tokens, splits):
    mesh = preview_mesh(dp=1, tp=8)
    types = arguments(mesh, (tokens,), hidden=8192, features=16384)
    step = jax.jit(functools.partial(blocks, mesh, rms_norm))
    with jax_overlap.initialize(mesh, "tp", rewrite=True):
        report = jax_overlap.explain(compiled_whole(step.lower(*types), QUICK).compiled)
    assert ("all_gather" in kinds(report)[0]) == splits


@pytest.mark.parametrize(
    ("waits_ns", "calls_ns", "beats"),
    [(90, 1100, True), (96, 1100, False), (99, 1000, True), (101, 500, False)],
)
def test_a_split_is_doubted_for_the_calls_that_it_adds(waits_ns, calls_ns, beats):
    assert rules.Estimate(waits_ns, calls_ns).beats(rules.Estimate(100, 1000)) == beats
