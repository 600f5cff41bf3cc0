"""The grouped matmuls on the fused engine: what is traced and compiled, and `lax` on a CPU."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap import all_gather_ragged_dot, ragged_dot_reduce_scatter
from jax_overlap._base import extension
from jax_overlap._base.compat import jax_version
from jax_overlap._base.state import CallShape, Winner
from op_support import (
    assert_trees_equal,
    count_calls,
    cuda_text,
    described_calls,
    make_mesh,
    stand_in_group,
)
from preview_support import abstract, collectives, needs_preview, our_calls, preview_mesh

pytestmark = pytest.mark.skipif(bool(extension.missing()), reason="this is a build without CUDA")

RANKS, TOKENS, EXPERTS, FEATURES, HIDDEN = 4, 3, 3, 8, 16
ROWS, SIZES = np.int32([5, 0, 11, 5, 2, 7, -3]), np.int32([2, 0, 4])


def experts(x, up, down, gates, engine, tokens=TOKENS):
    options = {"axis_name": "tp", "engine": engine}
    h = all_gather_ragged_dot(x, up, ROWS, SIZES, **options)
    return ragged_dot_reduce_scatter(h, down, ROWS, SIZES, tokens=tokens, gates=gates, **options)


def mapped(mesh, fn=experts, engine="fused", **options):
    local = functools.partial(fn, engine=engine)
    return jax.shard_map(local, mesh=mesh, in_specs=P("tp"), out_specs=P("tp"), **options)


def shapes(features=FEATURES):
    each = (TOKENS, features), (EXPERTS, features, HIDDEN), (EXPERTS, HIDDEN, features), ROWS.shape
    return [(RANKS * first, *rest) for first, *rest in each]


def arrays(dtype=jnp.bfloat16, **sizes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.choice([-1, 0, 0, 0, 1], shape), dtype) for shape in shapes(**sizes)]


def gradients(fn):
    return jax.value_and_grad(lambda *v: fn(*v).astype(jnp.float32).sum(), range(4))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit])
def mesh(request):
    mesh = make_mesh(request.param, tp=RANKS)
    with jax.set_mesh(mesh), stand_in_group(mesh):
        yield mesh


def placed(values):
    return jax.device_put(values, P("tp"))


def test_a_training_step_is_six_calls_with_no_collective_and_no_transposed_weight(mesh):
    text = cuda_text(gradients(mapped(mesh)), *placed(arrays()))
    kinds = [
        (call["kind"], call["w_layout"] == "column_major") for _, call, _ in described_calls(text)
    ]
    assert sorted(kinds) == [
        ("combine", False),
        ("combine", True),
        ("dispatch", False),
        ("dispatch", True),
        ("rows_by_tokens", False),
        ("tokens_by_rows", False),
    ]
    assert not [
        op for op in ("all_gather", "reduce_scatter", "transpose") if f"stablehlo.{op}" in text
    ]


def batched(x, *rest, engine):
    """`lax.ragged_dot` cannot batch one operand alone, so the xla engine loops."""
    xs, fn = jnp.stack([x, -2 * x]), lambda x: experts(x, *rest, engine)
    return (lax.map(fn, xs) if engine == "xla" else jax.vmap(fn)(xs)).sum(0)


def rematerialized(*operands, engine):
    fn = functools.partial(experts, engine=engine)
    return jax.checkpoint(fn, policy=jax_overlap.checkpoint_policy)(*operands)


def differentiated(x, *rest, engine):
    """JAX has no second derivative of a `ragged_dot` in its weight."""
    return jax.grad(lambda x: (experts(x, *rest, engine) ** 2).sum())(x)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("fn", [experts, batched, rematerialized, differentiated])
def test_transformations_give_what_they_give_on_the_xla_engine(mesh, fn, check_vma):
    fused, xla = (
        jax.jit(gradients(mapped(mesh, fn, engine, check_vma=check_vma)))(*placed(arrays()))
        for engine in ("fused", "xla")
    )
    assert_trees_equal(fused, xla)
    assert np.any(xla[1][0])


def test_auto_takes_the_kernel_and_explain_lists_the_weight_gradients_too(mesh):
    calls = jax_overlap.explain(gradients(mapped(mesh, engine="auto")), *placed(arrays()))
    assert {call.engine for call in calls} == {"fused"}
    kinds = collections.Counter(call.collective for call in calls)
    assert kinds == {"all_gather": 2, "reduce_scatter": 2, None: 2}


@pytest.mark.parametrize(
    ("options", "workspace_bytes", "message", "warns"),
    [
        ({"dtype": jnp.float32}, 100, "takes bfloat16 and float16, not float32", False),
        ({"features": 12}, 100, "multiple of 8 on each rank, and it is 12; pad it to 16", False),
        ({}, 50, "pass workspace_bytes=208", True),
    ],
)
def test_what_the_kernel_cannot_take_is_refused_with_the_remedy(
    on_a_gpu, options, workspace_bytes, message, warns
):
    mesh = make_mesh(AxisType.Auto, tp=RANKS)
    with stand_in_group(mesh, workspace_bytes=workspace_bytes):
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(mapped(mesh), *arrays(**options))
        combine = jax_overlap.explain(mapped(mesh, engine="auto"), *arrays(**options))[-1]
    assert combine.engine == "xla" and message in combine.reason
    assert [message in str(warning.message) for warning in on_a_gpu] == [True] * warns


def test_a_shared_uplink_leaves_the_exchanges_to_xla_unless_tuning_says_otherwise():
    mesh = make_mesh(AxisType.Auto, tp=RANKS)
    dispatch = CallShape(
        "dispatch", "bfloat16", False, RANKS, 12, HIDDEN, FEATURES, experts=EXPERTS
    )
    tuned = [(dispatch, Winner.of("fused", movers=7))]
    step = gradients(mapped(mesh, engine="auto"))
    with stand_in_group(mesh, tuned=tuned, congested=True):
        calls, text = jax_overlap.explain(step, *arrays()), cuda_text(step, *arrays())
    left = [call for call in calls if call.engine == "xla"]
    assert len(left) == 3 and all("share an uplink" in call.reason for call in left)
    assert sorted((call["kind"], knobs) for _, call, knobs in described_calls(text)) == [
        ("dispatch", {"movers": 7}),
        ("rows_by_tokens", {}),
        ("tokens_by_rows", {}),
    ]


def test_a_call_with_more_tokens_than_flags_runs_in_pieces():
    mesh = make_mesh(AxisType.Auto, tp=RANKS)
    fn = mapped(mesh, functools.partial(experts, tokens=1 << 23))
    with stand_in_group(mesh, workspace_bytes=1 << 40):
        assert count_calls(cuda_text(fn, *arrays())) > 2


@needs_preview
def test_the_gpu_compiler_keeps_the_calls_and_explain_reads_them_back():
    mesh = preview_mesh(tp=RANKS)
    with jax.set_mesh(mesh), jax_overlap.initialize(mesh, "tp"):
        operands = [abstract(mesh, shape, "tp") for shape in shapes()]
        compiled = jax.jit(gradients(mapped(mesh))).lower(*operands).compile()
        calls = jax_overlap.explain(compiled)
    # Without HLO passes, a process with several GPUs stays out of graphs.
    target = "jax_overlap_fused" if jax_version.calls_hlo_passes() else "jax_overlap_fused_no_graph"
    assert our_calls(compiled) == {target: 6}
    assert collectives(compiled) == {"all-reduce": 1}  # Of the loss.
    assert {(c.engine, c.m, c.experts, c.tokens) for c in calls} == {("fused", 7, EXPERTS, 12)}
    assert len(calls) == 6
