"""`mixture_of_experts` against a layer that runs every expert on every token."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._base import extension
from jax_overlap._engines.epilogue import ACTIVATIONS
from jax_overlap._op import rounds
from jax_overlap._op.grouped import Form
from mixture_support import ROUTINGS, Mixture, with_gradients, with_unread_nan
from op_support import assert_trees_equal, cuda_text, described_calls, make_mesh, stand_in_group
from preview_support import needs_preview, preview_mesh

LAYER = Mixture(tokens=48, experts=8, top_k=3, k=8, hidden=32)
needs_kernels = pytest.mark.skipif(bool(extension.missing()), reason="a build without CUDA")


@pytest.fixture
def in_rounds(monkeypatch):
    """Layers as small as these would have room for any routing."""
    monkeypatch.setattr(rounds, "CHEAP_PADDING_BYTES", 0)


def data(layer, routing, normal=False):
    rng = np.random.default_rng(0)
    draw = rng.standard_normal if normal else functools.partial(rng.integers, -2, 3)
    dy, *operands = (draw(s).astype(np.float32) for s in (layer.shapes()[0], *layer.shapes()))
    return layer.route(rng, routing), dy, *operands


def placed(mesh, layer, arrays, outer=()):
    specs = layer.specs(*outer)
    specs = specs[:1] * (len(arrays) - len(specs)) + specs
    return jax.device_put(list(arrays), [NamedSharding(mesh, spec) for spec in specs])


def assert_as_plain(mesh, layer, routings=ROUTINGS, outer=(), **options):
    fn = layer.mapped(mesh, outer=outer, **options)
    both, plain = jax.jit(with_gradients(fn)), jax.jit(with_gradients(layer.plain))
    for routing in routings:
        chosen, dy, *operands = data(layer, routing)
        expected = plain(chosen, dy, *operands)
        assert all(map(np.any, expected))
        arrays = placed(mesh, layer, [chosen, dy, *with_unread_nan(chosen, *operands)], outer)
        with jax.set_mesh(mesh):
            assert_trees_equal(both(*arrays), expected)
            assert_trees_equal(jax.jit(fn)(arrays[0], *arrays[2:]), expected[0])


@pytest.mark.parametrize("split", ["experts", "features"])
@pytest.mark.parametrize(("tokens", "shared"), [(48, False), (9, True), (13, True)])
def test_values_and_gradients_are_exact_under_any_routing(split, tokens, shared):
    """From 11 shared tokens on, every expert has a row for each."""
    layer = dataclasses.replace(LAYER, split=split, tokens=tokens, shared=shared)
    assert_as_plain(make_mesh(AxisType.Auto, tp=4), layer)


def test_a_shared_tokens_nan_stays_out_of_the_gradients_of_experts_that_it_did_not_choose():
    mesh = make_mesh(AxisType.Auto, tp=4)
    layer = dataclasses.replace(LAYER, tokens=13, shared=True)
    chosen, dy, x, *others = data(layer, "even")
    chosen[0], x[0] = 0, np.nan
    arrays = placed(mesh, layer, [chosen, dy, x, *others])
    with jax.set_mesh(mesh):
        dgate_up = jax.tree.leaves(jax.jit(with_gradients(layer.mapped(mesh)))(*arrays))[-2]
    assert np.isnan(dgate_up).any((1, 2, 3)).tolist() == [True] + [False] * (layer.experts - 1)


@pytest.mark.parametrize("split", ["experts", "features"])
def test_its_gradients_trace_with_a_symbolic_width(split):
    mesh, (hidden,) = make_mesh(AxisType.Auto, tp=4), jax.export.symbolic_shape("f")
    layer = dataclasses.replace(LAYER, hidden=4 * hidden, split=split)
    found = jax.eval_shape(with_gradients(layer.mapped(mesh)), *abstract_arguments(mesh, layer))
    assert jax.tree.leaves(found)[-1].shape == layer.shapes()[-1]


@pytest.mark.usefixtures("in_rounds", "strict_promotion")
@pytest.mark.parametrize(("tokens", "shared"), [(48, False), (9, True), (13, True)])
def test_it_needs_no_implicit_promotion(tokens, shared):
    mesh, layer = (
        make_mesh(AxisType.Auto, tp=4),
        dataclasses.replace(LAYER, tokens=tokens, shared=shared),
    )
    arguments = abstract_arguments(mesh, layer)
    y, *_ = jax.eval_shape(with_gradients(layer.mapped(mesh)), *arguments)
    assert y.shape == layer.shapes()[0]


@pytest.mark.every_jax
@pytest.mark.usefixtures("in_rounds")
@pytest.mark.parametrize(
    ("kind", "check_vma", "shared"),
    [(AxisType.Explicit, True, False), (AxisType.Auto, False, True)],
)
def test_lopsided_routing_takes_rounds_beside_a_data_axis(kind, check_vma, shared):
    layer = dataclasses.replace(LAYER, shared=shared, tokens=258 if shared else 48)
    assert_as_plain(make_mesh(kind, dp=2, tp=4), layer, outer=["dp"], check_vma=check_vma)


@pytest.mark.usefixtures("in_rounds")
@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_other_numbers_of_ranks(ranks):
    assert_as_plain(make_mesh(AxisType.Auto, tp=ranks), LAYER, ["one_expert", "gaps"])


@pytest.mark.usefixtures("in_rounds")
def test_replicas_may_differ_in_their_rounds():
    mesh, (_, *arrays) = make_mesh(AxisType.Auto, dp=2, tp=4), data(LAYER, "even")
    chosen = np.concatenate([data(LAYER, each)[0][:24] for each in ("even", "one_expert")])
    found = jax.jit(with_gradients(LAYER.mapped(mesh, outer=["dp"])))(chosen, *arrays)
    assert_trees_equal(found, jax.jit(with_gradients(LAYER.plain))(chosen, *arrays))


@pytest.mark.usefixtures("in_rounds")
@pytest.mark.parametrize(("routing", "expected"), [("even", 1), ("one_expert", 3)])
def test_every_rank_counts_the_same_rounds(routing, expected):
    plan = rounds.Rounds(Form(("tp",), 4, "xla", 12), 4, 3, 2, True, 1)

    @jax.shard_map(mesh=make_mesh(AxisType.Auto, tp=4), in_specs=P(), out_specs=P("tp"))
    def count(chosen):
        (chosen,) = plan.form.alike(chosen)
        first = plan.first(chosen)
        return plan.later(first, chosen, lambda _, n: n + 1, 0 * first.end + 1, ())[0][None]

    assert plan.room == 54
    assert jax.jit(count)(data(LAYER, routing)[0]).tolist() == [expected] * 4


def test_only_the_weights_gradients_round_differently_in_rounds(monkeypatch):
    layer, mesh = dataclasses.replace(LAYER, activation="silu"), make_mesh(AxisType.Auto, tp=8)
    chosen, *wide = data(layer, "one_expert", normal=True)
    arrays = [jnp.asarray(array, jnp.bfloat16) for array in wide]

    def run(fn, arrays):
        options = {"xla_allow_excess_precision": False}
        found = jax.jit(with_gradients(fn), compiler_options=options)(chosen, *arrays)
        return [np.asarray(each, np.float32) for each in found]

    at_once = run(layer.mapped(mesh), arrays)
    monkeypatch.setattr(rounds, "CHEAP_PADDING_BYTES", 0)
    several = run(layer.mapped(mesh), arrays)
    assert_trees_equal(several[:3], at_once[:3])
    exact = run(layer.plain, [array.astype(jnp.float32) for array in arrays])
    for ours, theirs, right in zip(several, run(layer.plain, arrays), exact, strict=True):
        assert np.linalg.norm(ours - right) <= 1.5 * np.linalg.norm(theirs - right)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation):
    layer = dataclasses.replace(LAYER, activation=activation)
    arrays, fn = data(layer, "even", normal=True), layer.mapped(make_mesh(AxisType.Auto, tp=2))
    found, expected = (jax.jit(with_gradients(f))(*arrays) for f in (fn, layer.plain))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def batched(fn):
    def both(chosen, x, *rest):
        each = jax.vmap(lambda chosen, x: fn(chosen, x, *rest))
        return each(jnp.stack([chosen, 0 * chosen]), jnp.stack([x, -x])).sum(0)

    return both


def scanned(fn):
    def twice(chosen, x, *rest):
        policy = jax_overlap.checkpoint_policy
        body = jax.checkpoint(lambda y, s: (y + fn(chosen, s * x, *rest), None), policy=policy)
        return jax.lax.scan(body, 0 * x, jnp.float32([1, -2]))[0]

    return twice


@needs_kernels
@pytest.mark.usefixtures("in_rounds")
@pytest.mark.parametrize("transform", [batched, scanned, jax.checkpoint])
def test_transformations(transform):
    mesh, arrays = make_mesh(AxisType.Auto, tp=4), data(LAYER, "one_rank")
    found = jax.jit(with_gradients(transform(LAYER.mapped(mesh))))(*arrays)
    assert_trees_equal(found, jax.jit(with_gradients(transform(LAYER.plain)))(*arrays))


@pytest.mark.usefixtures("in_rounds")
@pytest.mark.parametrize(
    ("expert", "shared"), [(-2, False), (2**32 + 1, False), (8, False), (8, True)]
)
def test_an_expert_that_does_not_exist_gives_nan_on_xla(expert, shared):
    layer = dataclasses.replace(LAYER, shared=shared)
    chosen, _, *operands = data(LAYER, "even")
    with jax.enable_x64():
        chosen = chosen.astype(np.int64)
        chosen[-1, -1] = expert
        y = jax.jit(layer.mapped(make_mesh(AxisType.Auto, tp=4)))(chosen, *operands)
        assert np.isnan(y).all()


@pytest.mark.parametrize("empty", [{"tokens": 0}, {"top_k": 0}])
def test_nothing_to_route_gives_zeros(empty):
    layer = dataclasses.replace(LAYER, **empty)
    arrays = data(layer, "even")
    found = jax.jit(with_gradients(layer.mapped(make_mesh(AxisType.Auto, tp=4))))(*arrays)
    assert_trees_equal(found, [np.zeros_like(array) for array in arrays[1:]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"split": "tokens"}, "split='tokens' is unknown"),
        ({"activation": "tanh"}, "activation='tanh' is unknown"),
        ({"chosen": lambda v: v.astype(jnp.float32)}, "chosen is float32; pass"),
        ({"chosen": lambda v: v[:, 0]}, r"as \[tokens, top_k\]"),
        ({"gates": lambda v: v[:, 1:]}, r"gates is \(12, 2\)"),
        ({"gate_up": lambda v: v[:, :, 0]}, r"\[experts, K, 2, F\]"),
        ({"down": lambda v: v[:, 1:]}, "shard both weights alike"),
        ({"x": lambda v: jnp.ones(v.shape)}, "or pass shared_tokens=True"),
        ({"shared_tokens": True}, "needs the same x on every rank"),
        ({"engine": "pipelined"}, "only the fused engine"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    def local(*arrays):
        named = dict(zip(("chosen", "x", "gates", "gate_up", "down"), arrays, strict=True))
        changed = {k: v(named[k]) if callable(v) else v for k, v in changes.items()}
        return jax_overlap.mixture_of_experts(**named | changed, axis_name="tp")

    chosen, _, *operands = data(LAYER, "even")
    fn = jax.shard_map(local, mesh=make_mesh(AxisType.Auto, tp=4), in_specs=P("tp"), out_specs=P())
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(fn, chosen, *operands)


def abstract_arguments(mesh, layer):
    shapes, specs = layer.shapes(), layer.specs()
    kinds = zip(
        (shapes[1], shapes[0], *shapes),
        ("int32", "bfloat16", "bfloat16", "float32", "bfloat16", "bfloat16"),
        (*specs[:2], *specs),
        strict=True,
    )
    return [jax.ShapeDtypeStruct(s, d, sharding=NamedSharding(mesh, p)) for s, d, p in kinds]


@needs_kernels
def test_a_small_layer_has_no_loop_and_shared_tokens_gather_nothing():
    mesh, layer = make_mesh(AxisType.Auto, tp=4), dataclasses.replace(LAYER, shared=True, tokens=8)
    chosen, dy, *operands = abstract_arguments(mesh, layer)
    with stand_in_group(mesh):
        text = cuda_text(layer.mapped(mesh), chosen, *operands)
        training = cuda_text(with_gradients(layer.mapped(mesh)), chosen, dy, *operands)
    steps = [(call["kind"], call["epilogue_activation"]) for _, call, _ in described_calls(text)]
    assert steps == [("ragged", "relu"), ("ragged", "none")]
    counts = [text.count(f"stablehlo.{op}") for op in ("while", "all_gather", "all_reduce")]
    assert counts == [0, 0, 1]
    assert len(list(described_calls(training))) == 6


@needs_kernels
def test_tokens_that_choose_nearly_every_expert_end_in_our_all_reduce():
    mesh, layer = make_mesh(AxisType.Auto, tp=4), dataclasses.replace(LAYER, shared=True)
    chosen, _, *operands = abstract_arguments(mesh, layer)
    with stand_in_group(mesh):
        text = cuda_text(layer.mapped(mesh), chosen, *operands)
    assert [call["kind"] for _, call, _ in described_calls(text)] == ["ragged", "all_reduce"]
    assert "stablehlo.all_reduce" not in text and "stablehlo.sort" not in text


@needs_kernels
def test_in_training_the_dispatches_apply_the_activation_its_derivative_and_the_gates():
    mesh = make_mesh(AxisType.Auto, tp=4)
    with stand_in_group(mesh):
        text = cuda_text(with_gradients(LAYER.mapped(mesh)), *abstract_arguments(mesh, LAYER))
    dispatches = [call for _, call, _ in described_calls(text) if call["kind"] == "dispatch"]
    steps = [(call["epilogue_keeps"], call["epilogue_weighs"]) for call in dispatches]
    assert steps == [(True, False), (False, True)]


@needs_preview
def test_explain_counts_the_first_round_alone():
    mesh, layer = preview_mesh(tp=8), Mixture(8192, 128, 8, 4096, 1536, activation="silu")
    with jax_overlap.initialize(mesh, "tp"):
        step = jax.jit(with_gradients(layer.mapped(mesh)))
        calls = jax_overlap.explain(step.lower(*abstract_arguments(mesh, layer)).compile())
    assert {(call.engine, call.m) for call in calls} == {("fused", 12288)}
    assert collections.Counter(call.repeats for call in calls) == {1: 6, 0: 7}
    assert calls.totals.bytes == 4 * 7 * 1024 * 4096 * 2
