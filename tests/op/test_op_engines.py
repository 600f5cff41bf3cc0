"""Which engine serves a call, what `explain` says of it, and when falling back warns."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_overlap import FallbackWarning, explain, initialize
from jax_overlap._base import extension
from jax_overlap._base.state import Refusal
from jax_overlap._engines import choice, registry
from op_support import (
    COLLECTIVES,
    Layer,
    count_calls,
    cuda_text,
    make_mesh,
    stand_in_group,
    trace_call,
    with_gradients,
)
from preview_support import needs_preview, preview_mesh


@pytest.fixture
def mesh():
    return make_mesh(dp=2, tp=4)


def refusing(refusal):
    return {"refusals": tuple((name, refusal) for name in registry.ON_PEERS)}


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_auto_takes_the_fused_engine(mesh, on_a_gpu, dtype, collective):
    with stand_in_group(mesh):
        (call,) = trace_call(mesh, collective=collective, dtype=dtype, precision="default")
    assert (call.engine, call.dtype, on_a_gpu) == ("fused", dtype.__name__, [])


@needs_preview
def test_auto_leaves_few_tiles_with_a_long_k_to_xla(on_a_gpu):
    mesh = preview_mesh(tp=8)

    wide = {"preferred_element_type": jnp.float32}

    def call(k, rows=256, **options):
        return trace_call(mesh, (rows, k), (k, 128), collective="reduce_scatter", **options)[0]

    with initialize(mesh, "tp"):
        assert call(1024, **wide).engine == call(65536, engine="fused", **wide).engine == "fused"
        left = call(65536, **wide)
        assert left.engine == "xla" and "would leave SMs idle" in left.reason
        # The serving kernel splits K, as far as that goes.
        assert call(65536).engine == "fused" and call(1 << 20, rows=8).engine == "xla"
    assert on_a_gpu == []


# The call's arguments, the group's (None for no group), the reason, and whether it warns.
OBSTACLES = {
    "no_group": ({}, None, r"call jax_overlap.initialize\(mesh, 'tp'\)", True),
    "group_on_another_axis": ({}, {"axes": ("dp",)}, "no peer group is open along 'tp'", True),
    "small_workspace": ({}, {"workspace_bytes": 32}, r"pass workspace_bytes=\d+", True),
    "no_peer_access": ({}, refusing(Refusal("no access", mendable=True)), "no access", True),
    "spans_hosts": ({}, refusing(Refusal("it spans hosts")), "it spans hosts", False),
    "int8": (dict(dtype=jnp.int8), {}, "float(16|32), not int8; pass dtype=", False),
    "int8_and_no_group": (dict(dtype=jnp.int8), None, "not int8", False),
    "precision": (dict(precision=lax.Precision.HIGHEST), {}, "cannot honour precision", False),
    "other_result": (dict(preferred_element_type=jnp.float16), {}, "preferred_element", False),
    "odd_share": (dict(x=(2, 4, 4), w=(16, 16), axis=-1), {}, "split hidden.*pad it to 8", False),
    "odd_k": (dict(x=(2, 4, 12), w=(12, 16)), {}, "K to be a multiple of 8.*pad it to 16", False),
    "odd_n": (dict(w=(8, 20)), {}, "N to be a multiple of 8.*pad it to 24", False),
    "five_weights": (dict(w=[(8, 16)] * 5), {}, "at most 4 weights", False),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_auto_falls_back_where_a_named_engine_refuses(mesh, on_a_gpu, name):
    arguments, group, reason, warns = OBSTACLES[name]
    with stand_in_group(make_mesh(other=2, tp=4) if group is None else mesh, **group or {}):
        for engine in registry.ON_PEERS:
            with pytest.raises(ValueError, match=f"engine='{engine}' cannot serve.*{reason}"):
                trace_call(mesh, engine=engine, **arguments)
        assert trace_call(mesh, engine="xla", **arguments)[0].engine == "xla"
        assert not on_a_gpu
        (call,), _ = (trace_call(mesh, **arguments) for _ in range(2))
    assert call.engine == "xla" and re.search(reason, call.reason)
    assert [w.category for w in on_a_gpu] == [FallbackWarning] * warns
    assert all(call.reason in str(w.message) for w in on_a_gpu)


LARGE = dict(x=(2, 512, 8))
FLOAT32 = dict(dtype=jnp.float32)
NOT_HOPPER = ("fused", Refusal("it is not Hopper"))
AMPERE = {"refusals": (NOT_HOPPER,)}
NO_CUBLAS = ("pipelined", Refusal("no cuBLAS", mendable=True))

# The call's arguments, the group's, the engine, its reason, and whether it warns.
CHOICES = {
    "hopper": (LARGE, {}, "fused", "fastest", False),
    "ampere": (LARGE, AMPERE, "pipelined", "large enough to overlap, and it is not Hopper", False),
    "ampere_small": ({}, AMPERE, "xla", "too few rows", False),
    "ampere_odd_n": (LARGE | dict(w=(8, 20)), AMPERE, "xla", "pad it to 24", False),
    "float32": (LARGE | FLOAT32, {}, "pipelined", "not float32", False),
    "float32_small": (FLOAT32, {}, "xla", "too few rows", False),
    "float32_no_group": (FLOAT32, {"axes": ("dp",)}, "xla", "call jax_overlap.initialize", True),
    "float32_workspace": (LARGE | FLOAT32, {"workspace_bytes": 64}, "xla", "=32768 to init", True),
    "float32_small_workspace": (FLOAT32, {"workspace_bytes": 64}, "xla", "too few rows", False),
    "algorithm": (LARGE | FLOAT32 | dict(precision="F32_F32_F32"), {}, "xla", "honour", False),
    "no_cublas": (LARGE, {"refusals": (NOT_HOPPER, NO_CUBLAS)}, "xla", "no cuBLAS", True),
    "no_cublas_hopper": (LARGE, {"refusals": (NO_CUBLAS,)}, "fused", "fastest", False),
    "no_cublas_odd_n": (dict(w=(8, 20)), {"refusals": (NO_CUBLAS,)}, "xla", "pad it", False),
}


@pytest.mark.parametrize("name", CHOICES)
def test_auto_chooses_from_the_shape_and_the_cards(mesh, on_a_gpu, name):
    arguments, group, engine, reason, warns = CHOICES[name]
    with stand_in_group(mesh, **group):
        (call,) = trace_call(mesh, **arguments)
    assert call.engine == engine and reason in call.reason, call
    assert [w.category for w in on_a_gpu] == [FallbackWarning] * warns


def test_the_pipelined_engine_takes_a_small_call_when_it_is_named(mesh):
    with stand_in_group(mesh, **AMPERE):
        assert trace_call(mesh, engine="pipelined")[0].engine == "pipelined"


def test_a_default_precision_that_names_an_algorithm_is_refused(mesh):
    with stand_in_group(mesh), jax.default_matmul_precision("F32_F32_F32"):
        with pytest.raises(ValueError, match="honour jax_default_matmul_precision=F32_F32_F32"):
            trace_call(mesh, engine="pipelined", **FLOAT32)
        assert trace_call(mesh, precision="high", **LARGE, **FLOAT32)[0].engine == "pipelined"


def test_more_ranks_than_the_kernel_takes():
    mesh = jax.sharding.AbstractMesh((16,), ("tp",))
    with stand_in_group(mesh):
        (call,) = trace_call(mesh)
    assert call.engine == "xla" and "takes 2 to 8 ranks" in call.reason


def test_an_installation_without_kernels(mesh, on_a_gpu, monkeypatch):
    def load():
        raise ImportError("no module")

    monkeypatch.setattr(extension, "load", load)
    with stand_in_group(mesh):
        assert trace_call(mesh)[0].engine == "xla"
    assert "no CUDA kernels" in str(on_a_gpu[0].message)


@pytest.mark.filterwarnings("error")
def test_falling_back_on_a_cpu_is_silent(mesh):
    choice._warn_once.cache_clear()
    assert "initialize" in trace_call(mesh)[0].reason


def test_the_workspace_that_the_warning_names_is_enough(mesh):
    with stand_in_group(mesh, workspace_bytes=32):
        needed = int(re.search(r"workspace_bytes=(\d+)", trace_call(mesh)[0].reason)[1])
    for size in needed, needed - 1:  # With less, it runs in pieces.
        with stand_in_group(mesh, workspace_bytes=size):
            assert trace_call(mesh)[0].engine == "fused"


def test_a_backward_call_that_outgrows_the_workspace(mesh, on_a_gpu):
    """A gather stages one shard of x, and its transpose every rank's rows."""
    layer = Layer("all_gather", bias=False)
    arrays = layer.place(mesh, layer.arrays(mesh, np.ones))
    with stand_in_group(mesh, workspace_bytes=1024), jax.set_mesh(mesh):
        step = with_gradients(layer.function(mesh))
        assert [call.engine for call in explain(step, *arrays)] == ["fused", "xla"]
        assert count_calls(cuda_text(step, *arrays)) == 1
        with pytest.raises(ValueError, match="workspace_bytes="):
            cuda_text(with_gradients(layer.function(mesh, engine="fused")), *arrays)
    assert [w.category for w in on_a_gpu] == [FallbackWarning]


@pytest.mark.parametrize("engine", ["fused", "xla"])
def test_explain_gives_each_ranks_whole_matmul(mesh, engine):
    with stand_in_group(mesh):
        shared = trace_call(mesh, w=[(8, 16), (8, 3, 8)], engine=engine)
        (scatter,) = trace_call(mesh, collective="reduce_scatter", engine=engine)
    assert (scatter.m, scatter.n, scatter.k) == (8, (16,), 8)
    assert str(shared) == (
        "all_gather over 'tp' (size 4), bfloat16 m=32 n=16+24 k=8: "
        f"{engine} (engine='{engine}' was requested)"
    )


@pytest.mark.parametrize("engine", ["fused", "xla"])
def test_explain_sees_into_loops_and_cached_traces(mesh, engine):
    layer = Layer("all_reduce")
    inputs = layer.place_inputs(mesh, layer.inputs(mesh, np.ones))
    with stand_in_group(mesh), jax.set_mesh(mesh):
        fn = jax.jit(jax.checkpoint(layer.function(mesh, engine=engine)))
        reports = [
            explain(lambda *a: lax.map(lambda _: fn(*a), jnp.arange(3)), *inputs) for _ in range(2)
        ]
    assert [[call.engine for call in report] for report in reports] == [[engine]] * 2


def test_explain_of_a_function_without_our_calls():
    report = explain(jnp.dot, np.ones(3), np.ones(3))
    assert (len(report), str(report)) == (0, "no collective matmuls")
