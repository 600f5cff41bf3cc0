"""What reads JAX's insides is tried before it is relied on, and says so when JAX has changed."""

import inspect
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import pytest
from jax._src import compiler, shard_map
from jax._src.interpreters import mlir, pxla
from jax._src.lax import parallel
from jax._src.numpy import einsum

import jax_overlap
from jax_overlap._base.compat import jax_collectives, jax_lowering, jax_tracing
from jax_overlap._layers import nesting
from op_support import make_mesh
from preview_support import needs_preview, preview_mesh

pytestmark = pytest.mark.every_jax
_CHANGED = rf"jax_overlap cannot .* in JAX {jax.__version__}.*; upgrade jax_overlap"
_TRIALS = (
    jax_lowering.prove_lowering_is_wrapped,
    jax_tracing._prove_einsum_is_read,
    jax_tracing._prove_stacks_are_seen,
    nesting._prove_nesting_is_noted,
)


@pytest.fixture(autouse=True)
def untried():
    for trial in _TRIALS:
        trial.cache_clear()


def rename_local(monkeypatch, module, name, local):
    """As a release of JAX might."""
    function = inspect.unwrap(getattr(module, name))
    names = function.__code__.co_varnames, function.__code__.co_cellvars
    assert any(local in each for each in names), textwrap.shorten(str(names), 500)
    varnames, cellvars = (tuple("renamed" if n == local else n for n in each) for each in names)
    code = function.__code__.replace(co_varnames=varnames, co_cellvars=cellvars)
    monkeypatch.setattr(function, "__code__", code)


@pytest.mark.parametrize("trial", _TRIALS)
def test_this_jax_passes_each_trial_whatever_the_user_has_set(trial):
    with jax.set_mesh(make_mesh(tp=2)), jax.disable_jit(), jax.numpy_rank_promotion("raise"):
        assert trial() is None


@needs_preview
@pytest.mark.parametrize("change", ["its local is renamed", "it is not called"])
def test_initialize_refuses_a_jax_whose_lowering_hides_the_devices(monkeypatch, change):
    jax_lowering.patch()
    if change == "it is not called":
        monkeypatch.setattr(
            pxla, "_cached_lowering_to_hlo", pxla._cached_lowering_to_hlo.__wrapped__
        )
    else:
        rename_local(monkeypatch, pxla, "lower_sharding_computation", "device_assignment")
    with pytest.raises(RuntimeError, match=_CHANGED):
        jax_overlap.initialize(preview_mesh(tp=8), "tp").close()


def test_a_compiler_whose_arguments_have_changed_is_refused(monkeypatch):
    rename_local(monkeypatch, compiler, "compile_or_get_cached", "executable_devices")
    with pytest.raises(RuntimeError, match=_CHANGED):
        jax_lowering.after_compiling(print)


def test_importing_the_package_leaves_lowering_as_it_is():
    script = (
        "from jax._src.interpreters import pxla; own = pxla._cached_lowering_to_hlo; "
        "import jax_overlap; assert pxla._cached_lowering_to_hlo is own"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_einsum_whose_operands_cannot_be_told_apart_is_refused(monkeypatch):
    rename_local(monkeypatch, einsum, "_einsum", "lhs")
    with pytest.raises(RuntimeError, match=_CHANGED):
        jax_tracing.is_second_einsum_operand(jnp.ones(2))


def test_a_scan_that_cannot_be_recognized_is_refused(monkeypatch):
    monkeypatch.setattr(jax_tracing, "DynamicJaxprTrace", type("Renamed", (), {}))
    with pytest.raises(RuntimeError, match=_CHANGED):
        jax_tracing.results_are_stacked()


def test_a_collective_whose_lowering_has_moved_is_refused(monkeypatch):
    monkeypatch.setattr(parallel, "psum_p", jax.extend.core.Primitive("psum"))
    assert parallel.psum_p not in mlir._lowerings
    with pytest.raises(RuntimeError, match=_CHANGED):
        jax_collectives.mend_partly_manual_collectives.__wrapped__()


def test_shard_maps_that_cannot_be_seen_are_refused(monkeypatch):
    monkeypatch.delattr(shard_map.shard_map_p, "bind")
    with pytest.raises(RuntimeError, match=_CHANGED):
        nesting._prove_nesting_is_noted()
