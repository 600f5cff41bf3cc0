"""The hidden-dimension forms, float32 results, and gathers whose gathered x nothing reads."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_overlap import checkpoint_policy, explain
from jax_overlap._engines import registry
from op_support import (
    COLLECTIVES,
    Layer,
    assert_trees_equal,
    check_exact,
    cuda_text,
    described_calls,
    make_mesh,
    small_integers,
    stand_in_group,
    trace_call,
    with_gradients,
    xla_collectives,
)

GATHER = Layer("all_gather", (1, 2), 2, features=((8,), (2, 4)), data_axes=("dp",))
SCATTER = Layer("reduce_scatter", (1, 2), 2, (2, 4), ((2, 4),), data_axes=("dp",))
HIDDEN = {"hidden_gather": GATHER, "hidden_scatter": SCATTER}
WIDE = {f"wide_{c}": Layer(c, (1, 2), data_axes=("dp",), widens=True) for c in COLLECTIVES}
WIDE |= {f"wide_{name}": dataclasses.replace(each, widens=True) for name, each in HIDDEN.items()}
FORMS = HIDDEN | WIDE


@pytest.fixture
def mesh(monkeypatch):
    """A dropped gathered x is NaN here, as it may be on a GPU."""
    launch = registry.FALLBACK.launch

    def spoiling(call):
        *ys, last = launch(call)
        return [*ys, last * jnp.nan if call.problem.drops_gathered else last]

    monkeypatch.setattr(registry.FALLBACK, "launch", spoiling)
    mesh = make_mesh(dp=2, tp=2)
    with stand_in_group(mesh), jax.set_mesh(mesh):
        yield mesh


def operands(layer, mesh, seed=0, dtype=jnp.float16):
    rng = np.random.default_rng(seed)
    return layer.place(mesh, layer.arrays(mesh, lambda s: small_integers(rng, s)), dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"engine": "xla"},
        {"engine": "fused"},
        {"engine": "fused", "check_vma": False, "save_gathered": False},
        {"engine": "fused", "wrap": jax.checkpoint},
        {"engine": "fused", "wrap": functools.partial(jax.checkpoint, policy=checkpoint_policy)},
    ],
    ids=["xla", "fused", "unchecked", "remat", "remat_with_our_policy"],
)
@pytest.mark.parametrize("form", FORMS)
def test_results_and_gradients(mesh, form, options):
    check_exact(FORMS[form], mesh, **options)


def forward_mode(fn, p, v):
    return jax.jvp(fn, p, v)


def second_derivative(fn, p, v):
    gradient = jax.grad(lambda p: sum((y * y).sum() for y in fn(*p)) / 2)
    return jax.vjp(gradient, p)[1](v)


def batched_gradient(fn, p, v):
    ys, pullback = jax.vjp(jax.vmap(fn, (1, None, None)), jnp.stack([p[0], v[0]], 1), *p[1:])
    return ys, pullback(ys)


@pytest.mark.parametrize("transform", [forward_mode, second_derivative, batched_gradient])
@pytest.mark.parametrize("form", [*HIDDEN, "wide_all_gather", "wide_hidden_scatter"])
def test_a_transformation_gives_what_it_gives_of_the_lax_expression(mesh, form, transform):
    layer = FORMS[form]
    args = operands(layer, mesh)[0], operands(layer, mesh, 1)[0]
    found, expected = (
        jax.jit(functools.partial(transform, layer.function(mesh, engine=engine)))(*args)
        for engine in ("fused", "xla")
    )
    assert all(np.asarray(leaf).any() for leaf in jax.tree.leaves(expected))
    assert_trees_equal(found, expected)


@pytest.mark.parametrize("form", WIDE)
def test_a_float32_result_is_never_rounded_to_the_operands_dtype(mesh, form):
    layer, rng = WIDE[form], np.random.default_rng(0)
    inputs = layer.inputs(mesh, lambda shape: 129 * small_integers(rng, shape))
    found = jax.jit(layer.function(mesh, engine="fused"))(*layer.place_inputs(mesh, inputs))
    assert_trees_equal(found, layer.results(inputs))


@pytest.mark.parametrize("form", [*HIDDEN, "wide_hidden_gather", "wide_hidden_scatter"])
def test_each_hidden_form_is_the_others_dx_in_the_operands_dtype(mesh, form):
    layer = dataclasses.replace(FORMS[form], data_axes=())
    dtype = "bfloat16" if layer.widens else "float16"  # float16 lacks the range of a float32 dy.
    text = cuda_text(with_gradients(layer.function(mesh)), *operands(layer, mesh, dtype=dtype))
    forward, backward = (problem for _, problem, _ in described_calls(text))
    assert {forward["kind"], backward["kind"]} == set(COLLECTIVES[:2])
    assert forward["hidden"] and backward["hidden"] and forward["epilogue_biased"] != layer.widens
    assert forward["out_dtype"] == ("float32" if layer.widens else "float16")
    assert (backward["out_dtype"], backward["w_layout"]) == (dtype, "column_major")
    assert not xla_collectives(text)


def in_a_loop(fn, *p):
    return lax.while_loop(lambda ys: ys[0].sum() < 0, lambda _: fn(*p), fn(*p))


def gradient(argnums):
    return lambda fn, *p: jax.grad(lambda *p: (fn(*p)[0] ** 2).sum(), argnums)(*p)


@pytest.mark.parametrize(
    ("collective", "use", "options", "dropped"),
    [
        ("all_gather", in_a_loop, {}, {True}),
        ("all_gather", gradient(0), {}, {True}),
        ("all_gather", gradient(1), {}, {False}),
        ("all_gather", gradient(1), {"save_gathered": False}, {True}),
        ("reduce_scatter", gradient(0), {}, {True}),
        ("reduce_scatter", gradient((0, 1)), {}, {False}),
    ],
)
def test_a_gather_is_told_when_nothing_reads_its_gathered_x(
    mesh, collective, use, options, dropped
):
    layer = Layer(collective, bias=False)
    fn = functools.partial(use, layer.function(mesh, **options))
    calls = described_calls(cuda_text(fn, *operands(layer, mesh)[0]))
    assert {p["drops_gathered"] for _, p, _ in calls if p["kind"] == "all_gather"} == dropped


@pytest.mark.parametrize("engine", ["fused", "xla"])
def test_explain_names_the_form_and_gives_the_whole_matmul(mesh, engine):
    wide = {"axis": -1, "engine": engine, "preferred_element_type": jnp.float32}
    (gather,) = trace_call(mesh, x=(8,), w=(16, 24), **wide)
    (scatter,) = trace_call(mesh, collective="reduce_scatter", **wide)
    assert f"hidden dimension, bfloat16 to float32 m=1 n=24 k=16: {engine}" in str(gather)
    assert (scatter.m, scatter.n, scatter.k, scatter.bytes) == (8, (16,), 8, 8 * 8 * 4)


def test_a_share_that_the_engines_refuse_still_gives_the_right_numbers(mesh):
    layer = Layer("reduce_scatter", (1, 2), 2, features=((4,),))
    (call,) = explain(layer.function(mesh), *operands(layer, mesh)[0])
    assert call.engine == "xla" and "split hidden dimension" in call.reason
    check_exact(layer, mesh)
