"""What export, cost analysis and `explain` show of our calls. See docs/reference/api.md."""

import jax
import numpy as np
import pytest

import jax_overlap
from op_support import COLLECTIVES, Layer, count_calls, make_mesh, stand_in_group, with_gradients

pytestmark = pytest.mark.every_jax


@pytest.mark.parametrize("engine", ["fused", "xla"])
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_explain_gives_the_flops_that_xla_counts_in_the_plain_matmul(collective, engine):
    mesh, layer = make_mesh(tp=4), Layer(collective, (2, 8), contracted=(64,), bias=False)
    inputs = layer.place_inputs(mesh, layer.inputs(mesh, np.ones))
    with stand_in_group(mesh):
        (call,) = jax_overlap.explain(layer.function(mesh, engine=engine), *inputs)
    x, (w,), _ = inputs
    plain = jax.jit(jax.numpy.dot).lower(np.ones(x.shape, "f"), np.ones(w.shape, "f"))
    assert call.engine == engine and 4 * call.flops == plain.cost_analysis()["flops"]


@pytest.mark.parametrize("abstract", [False, True])
def test_export_takes_the_documented_safety_checks(abstract):
    mesh, layer = make_mesh(tp=4), Layer("all_gather")
    arrays = layer.place(mesh, layer.arrays(mesh, np.ones))
    if abstract:
        arrays = jax.eval_shape(lambda *same: same, *arrays)
    step = jax.jit(with_gradients(layer.function(mesh.abstract_mesh if abstract else mesh)))
    checks = [jax.export.DisabledSafetyCheck.custom_call(name) for name in jax_overlap.FFI_TARGETS]
    with stand_in_group(mesh), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        with pytest.raises(ValueError, match="jax_overlap_fused"):
            jax.export.export(step, platforms=["cuda"])(*arrays)
        exported = jax.export.export(step, platforms=["cuda"], disabled_checks=checks)(*arrays)
    assert count_calls(exported.mlir_module()) == 2
