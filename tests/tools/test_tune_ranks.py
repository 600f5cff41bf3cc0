"""The real-ranks rig of `jax-overlap tune`, for several weights, FP8 and experts."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._base.state import GroupInfo, Winner
from jax_overlap._engines import cache
from jax_overlap._measure.results import Timing
from jax_overlap._measure.session import Options, compile_all
from jax_overlap._measure.shapes import Shape
from jax_overlap._tuning import contest, rigs
from preview_support import abstract, collectives, needs_preview, our_calls, preview_mesh

QKV = Shape("qkv", "all_gather", 8, 64, 48, 32, parts=(24, 8, 16), dtype="float16")
FP8 = Shape("fp8", "all_gather", 8, 64, 48, 32, "", (32, 16), "float8_e4m3fn", "row")
JOBS = contest.jobs_for([QKV, FP8], backward=True)
EXPERTS = Shape("up", "all_gather_ragged_dot", 8, 64, 48, 32, experts=16, top_k=2, split="experts")
RIVALS = [Winner.of("fused", tile_strips=1), Winner("xla")]
each_job = pytest.mark.parametrize(
    "job",
    [*JOBS, *contest.jobs_for([EXPERTS], backward=True)],
    ids=["forward", "dx", "fp8", "fp8-dx", "experts", "experts-dx"],
)


@pytest.fixture(autouse=True)
def short_bursts(monkeypatch):
    monkeypatch.setattr("jax_overlap._measure.stopwatch._MOST_CALLS", 2)


@each_job
def test_each_rival_is_checked_and_timed(job):
    mesh = Mesh(np.array(jax.devices())[None], ("replica", "bench"))
    info = GroupInfo(mesh.shape_tuple, ("bench",), 8, 1 << 20, (), "nvlink")
    group = types.SimpleNamespace(_info=info, check=lambda: None)
    clock = types.SimpleNamespace(interleave=lambda bursts, *_: dict.fromkeys(bursts, Timing((7,))))
    case = rigs._Rivals(job.shape, "xla", mesh, group, clock, job=job, rivals=RIVALS)
    rows = case.measure(*compile_all([case.lowerings()], 1, print), Options())
    assert [(row.error, row.measured_us, row.parts, row.dtype) for row in rows] == [
        (None, 7, "+".join(map(str, job.shape.parts)), job.shape.dtype)
    ] * 2


@needs_preview
@each_job
def test_each_rival_exchanges_once_per_call(job):
    mesh = preview_mesh(replica=1, bench=8)
    with jax_overlap.initialize(mesh, "bench") as group:
        case = rigs._Rivals(job.shape, "xla", mesh, group, None, job=job, rivals=RIVALS)
        ours, baseline = (case.lowerings()[rival]().compile() for rival in RIVALS)
    assert our_calls(ours).total() == 2 and not collectives(ours)
    assert collectives(baseline) == {job.problem.kind.collective.replace("_", "-"): 2}


@needs_preview
def test_the_winners_guide_a_call_and_its_gradient(monkeypatch, tmp_path):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "tuning.json"))
    mesh = preview_mesh(tp=8)
    card = mesh.devices[0].device_kind
    entries = [cache.Entry(card, "nvlink", job.problem.shape, Winner("pipelined")) for job in JOBS]
    cache.store(cache.location(), entries)

    @jax.shard_map(mesh=mesh, in_specs=(P("tp"), P(None, "tp")), out_specs=P(None, "tp"))
    def project(x, ws):
        return jax_overlap.collective_matmul(x, ws, axis_name="tp", collective="all_gather")

    def engines(parts, dtype):
        x = abstract(mesh, (QKV.m, QKV.k), "tp", dtype=dtype)
        ws = tuple(abstract(mesh, (QKV.k, 8 * n), None, "tp", dtype=dtype) for n in parts)
        gradient = jax.grad(lambda *arrays: sum(y.sum() for y in project(*arrays)))
        return [call.engine for call in jax_overlap.explain(gradient, x, ws)]

    with jax_overlap.initialize(mesh, "tp"):
        assert engines(QKV.parts, jnp.float16) == ["pipelined"] * 2
        assert engines(QKV.parts, jnp.bfloat16) == ["fused"] * 2
        assert engines(QKV.parts[::-1], jnp.float16) == ["fused"] * 2
        assert engines([QKV.n], jnp.float16) == ["fused"] * 2
