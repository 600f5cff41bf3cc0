"""On any mesh, shape, axis and dtype, results and gradients equal NumPy's."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import event, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh

from jax_overlap import explain
from op_support import COLLECTIVES, Layer, check_exact, count_calls, cuda_text, stand_in_group

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=40)
MESH_SHAPES = [(2,), (3,), (8,), (2, 2), (2, 3), (4, 2), (1, 4), (2, 2, 2), (2, 1, 3)]
DTYPES = st.sampled_from([jnp.bfloat16, jnp.float16, jnp.float32])


@st.composite
def meshes(draw):
    shape = draw(st.sampled_from(MESH_SHAPES))
    devices = draw(st.permutations(jax.devices()))[: math.prod(shape)]
    kind = draw(st.sampled_from([AxisType.Explicit, AxisType.Auto]))
    return Mesh(np.reshape(devices, shape), tuple("abc"[: len(shape)]), (kind,) * len(shape))


@st.composite
def calls(draw, widths):
    mesh = draw(meshes())
    names = tuple(draw(st.permutations(mesh.axis_names)))
    tensor = draw(st.integers(1, len(names)))
    collective = draw(st.sampled_from([*COLLECTIVES, None]))
    leading = tuple(draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)))
    dimensions = st.tuples(widths) | st.tuples(st.integers(1, 2), widths)
    most_weights = 3 if collective in ("all_gather", None) else 1
    return mesh, Layer(
        collective,
        leading,
        axis=draw(st.integers(0, len(leading))),
        contracted=draw(dimensions),
        features=tuple(draw(st.lists(dimensions, min_size=1, max_size=most_weights))),
        bias=draw(st.booleans()),
        axes=names[:tensor],
        data_axes=names[tensor : draw(st.integers(tensor, len(names)))],
        widens=draw(st.sampled_from([False, False, True])),
    )


@SEEDED
@given(calls(st.sampled_from([8, 16])), DTYPES, st.booleans(), st.booleans())
def test_results_and_gradients_with_a_group(call, dtype, check_vma, save_gathered):
    mesh, layer = call
    with stand_in_group(mesh, layer.axes):
        check_exact(layer, mesh, dtype, check_vma=check_vma, save_gathered=save_gathered)


@settings(SEEDED, max_examples=20)
@given(calls(st.integers(1, 9)), DTYPES, st.booleans())
def test_results_and_gradients_of_any_width(call, dtype, check_vma):
    mesh, layer = call
    check_exact(layer, mesh, dtype, check_vma=check_vma)


@SEEDED
@given(calls(st.sampled_from([8, 16, 12])), st.sampled_from([jnp.bfloat16, jnp.float16]))
def test_the_kernel_serves_every_aligned_call_and_explain_agrees(call, dtype):
    mesh, layer = call
    aligned = all(math.prod(size) % 8 == 0 for size in (layer.contracted, *layer.features))
    inputs = layer.place_inputs(mesh, layer.inputs(mesh, np.ones), dtype)
    with stand_in_group(mesh, layer.axes) as group, jax.set_mesh(mesh):
        served = aligned and layer.collective is not None and group.ranks > 1
        event("served", served)
        (explained,) = explain(layer.function(mesh), *inputs)
        assert explained.engine == ("fused" if served else "xla")
        assert count_calls(cuda_text(layer.function(mesh), *inputs)) == served
