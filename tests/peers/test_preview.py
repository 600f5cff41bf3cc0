"""`preview_devices`: programs compiled by XLA's GPU compiler for cards that are not there."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._peers import preview
from preview_support import abstract, collectives, needs_preview, our_calls, preview_mesh

pytestmark = pytest.mark.every_jax


def mlp(mesh):
    matmul = functools.partial(jax_overlap.collective_matmul, axis_name="tp")

    def per_device(x, up, down):
        hidden = matmul(x, up, collective="all_gather")
        return matmul(hidden, down, collective="reduce_scatter")

    specs = P("tp"), P(None, "tp"), P("tp")
    step = jax.jit(jax.shard_map(per_device, mesh=mesh, in_specs=specs, out_specs=P("tp")))
    shapes = (4096, 1024), (1024, 4096), (4096, 1024)
    return step, [abstract(mesh, shape, *spec) for shape, spec in zip(shapes, specs, strict=True)]


def run_python(code):
    unset = ("JAX_PLATFORMS", "XLA_FLAGS", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


@needs_preview
def test_a_previewed_program_gets_our_calls_in_place_of_collectives():
    mesh = preview_mesh(tp=8)
    step, operands = mlp(mesh)
    with jax_overlap.initialize(mesh, "tp") as group:
        assert group.engines == ("fused", "pipelined", "xla")
        assert "preview" in repr(group)
        assert "fused" in str(jax_overlap.explain(step, *operands))
        compiled = step.lower(*operands).compile()
    assert our_calls(compiled).total() == 2
    assert not collectives(compiled)
    assert compiled.memory_analysis().temp_size_in_bytes >= 4096 * 512 * 2


@needs_preview
def test_cpu_devices_run_beside_a_preview_of_the_same_shape():
    previewed, real = preview_mesh(tp=8), Mesh(np.array(jax.devices()), ("tp",))
    assert all(map(preview.facts_of, previewed.devices.flat))
    assert not any(map(preview.facts_of, real.devices.flat))
    with jax_overlap.initialize(real, "tp"), jax_overlap.initialize(previewed, "tp"):
        step, operands = mlp(previewed)
        assert "jax_overlap_fused" in step.lower(*operands).as_text()
        operands = [jnp.ones(shape, jnp.bfloat16) for shape in ((64, 8), (8, 64), (64, 8))]
        np.testing.assert_array_equal(mlp(real)[0](*operands), 8 * 64)


@needs_preview
def test_an_axis_across_hosts_is_refused_as_it_would_be_there():
    mesh = preview_mesh(dp=2, tp=8)
    with jax_overlap.initialize(mesh, "tp") as within, jax_overlap.initialize(mesh, "dp") as across:
        assert within.engines[0] == "fused"
        assert across.engines == ("xla",)
        assert "spans hosts" in repr(across)


@needs_preview
@pytest.mark.parametrize("jax_starts_first", [False, True])
def test_it_needs_no_environment_variable(jax_starts_first):
    done = run_python(
        "import jax; jax.devices()\n" * jax_starts_first + "import jax, jax_overlap\n"
        "print(jax.numpy.ones(3).sum(), jax_overlap.preview_devices(2)[1].device_kind)"
    )
    assert done.stdout == "3.0 NVIDIA H100 80GB HBM3\n", done.stderr
    assert jax_starts_first or not done.stderr


def test_without_the_plugin_the_error_names_the_extra():
    done = run_python(
        "import sys; sys.modules['jax_plugins.xla_cuda13'] = None\n"
        "import jax_overlap; jax_overlap.preview_devices(8)"
    )
    assert "pip install 'jax-overlap[preview]'" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("count", [0, -1, 12, 2.0, True, "8"])
def test_a_bad_count_is_refused(count):
    with pytest.raises(ValueError, match="from 1 to 8, or a multiple of 8"):
        jax_overlap.preview_devices(count)


def test_an_unknown_card_is_refused():
    with pytest.raises(ValueError, match=r"card='V100' is unknown.*H100"):
        jax_overlap.preview_devices(8, card="V100")


@needs_preview
@pytest.mark.parametrize(("reserved", "clusters"), [(0, 66), (15, 58), (16, 58), (130, 1)])
def test_reserved_sms_are_taken_from_the_fused_kernel(reserved, clusters):
    with jax_overlap.initialize(preview_mesh(tp=8), "tp", reserved_sms=reserved) as group:
        assert group._info.clusters == clusters
        with pytest.raises(ValueError, match="pass the same, or close it first"):
            jax_overlap.initialize(preview_mesh(tp=8), "tp", reserved_sms=reserved + 1)


@needs_preview
@pytest.mark.parametrize(
    ("reserved", "remedy"), [(131, "at most 130"), (-1, "from 0 up"), (1.5, "an integer")]
)
def test_reserved_sms_out_of_range_are_refused(reserved, remedy):
    with pytest.raises(ValueError, match=f"reserved_sms={reserved} .*{remedy}"):
        jax_overlap.initialize(preview_mesh(tp=8), "tp", reserved_sms=reserved)


@needs_preview
@pytest.mark.parametrize("options", [{"card": "A100"}, {"per_host": 4}])
def test_previews_whose_devices_share_ids_are_not_open_at_once(options):
    other = jax.sharding.Mesh(np.array(jax_overlap.preview_devices(8, **options)), ("tp",))
    with (
        jax_overlap.initialize(preview_mesh(tp=8), "tp"),
        pytest.raises(ValueError, match="close it"),
    ):
        jax_overlap.initialize(other, "tp")
