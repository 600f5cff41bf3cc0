"""Cases of `jax-overlap tune` and its cache among two processes, on the CUDA double."""

import contextlib
import io
import tempfile
from pathlib import Path

import pytest

import jax_overlap
from jax_overlap import cli
from jax_overlap._base.state import Winner
from jax_overlap._engines import cache
from jax_overlap._measure import native
from jax_overlap._measure.results import Timing
from jax_overlap._tuning import rigs
from op_support import with_gradients
from peers.double_cases import changed
from peers.pipelined_cases import matmuls_of

_VERSION_1 = (Path(__file__).parents[1] / "support/tuning_cache_v1.json").read_text()


@contextlib.contextmanager
def own_cache(text=""):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        path = Path(folder, "tuning.json")
        path.write_text(text)
        patch.setenv(cache.VARIABLE, str(path))
        yield path, patch


def engines_of(rig, mesh, collective="all_gather"):
    """What `auto` takes for a call and for its backward pass."""
    layer = rig.layer(mesh, collective)
    arrays = layer.place(mesh, layer.arrays(mesh, rig.integers))
    return [c.engine for c in jax_overlap.explain(with_gradients(layer.function(mesh)), *arrays)]


def ranks_with_different_caches_agree(rig):
    mesh = rig.mesh()
    with own_cache(_VERSION_1.replace("pipelined", "xla") if rig.is_last else _VERSION_1):
        with rig.group(mesh) as group:
            assert "tuned shapes: 1" in repr(group)
            assert engines_of(rig, mesh) == ["pipelined", "fused"]
            assert matmuls_of(rig, rig.program(mesh, engine="auto")) == 2  # By shard.
        with changed(rig, link="pcie"), rig.group(mesh):
            assert engines_of(rig, mesh, "all_reduce") == ["xla"]
            assert engines_of(rig, mesh) == ["fused", "fused"]  # Not the mirror's choice for pcie.
    with own_cache(_VERSION_1 if rig.is_last else _VERSION_1[:200]):
        warns = contextlib.nullcontext() if rig.is_last else pytest.warns(match="cut short")
        with warns, rig.group(mesh):
            assert engines_of(rig, mesh) == ["fused", "fused"]


class _Stopwatch:
    """Makes up times, by which another rival wins each contest."""

    def __init__(self, devices):
        self.favourites = [Winner.of("pipelined", by_shard=1), Winner("xla")]

    def interleave(self, bursts, rounds, *_):
        favourite = self.favourites.pop(0)
        assert favourite in bursts
        return {key: Timing((50.0 if key == favourite else 100.0,) * rounds) for key in bursts}


def _tune(path, patch, *more_shapes):
    patch.setattr(jax_overlap, "distributed_init", lambda: None)
    patch.setattr(native, "require_gpu", lambda: None)
    patch.setattr("jax_overlap._measure.ranks_case.Stopwatch", _Stopwatch)
    # XLA:CPU runs independent calls in any order.
    patch.setattr("jax_overlap._measure.stopwatch._MOST_CALLS", 1)
    shapes = path.with_name("shapes.csv")
    shapes.write_text(
        "\n".join(["name,collective,ranks,m,n,k", "up,all_gather,2,16,64,64", *more_shapes])
    )
    return cli.main(["tune", "--shapes", str(shapes), "--backward"])


def tune_on_real_ranks_guides_auto(rig):
    with own_cache() as (path, patch):
        assert _tune(path, patch, "three,all_reduce,3,8,8,8") == 1
        stored = [(e.card, e.link, str(e.winner)) for e in cache.read(path)]
        winners = ("pipelined by_shard=1", "xla") * (rig.process == 0)
        assert stored == [("Test double", "nvlink", winner) for winner in winners], stored
        with rig.group(rig.mesh()):
            assert engines_of(rig, rig.mesh()) == ["pipelined", "xla"]


def tune_goes_on_when_one_process_fails(rig):
    """The first shape does not compile on the last process, and the second faults there."""
    call = rigs._Rivals._call

    def fail_to_compile(case, *arguments):
        assert case.job.transposed, "no room"
        return call(case, *arguments)

    def fault(group):
        raise jax_overlap.PeerError("too late", group, rank=1)

    with own_cache() as (path, patch), contextlib.redirect_stderr(io.StringIO()) as printed:
        patch.setattr(rigs, "candidates", lambda *_: [Winner("fused"), Winner("xla")])
        if rig.is_last:
            patch.setattr(rigs._Rivals, "_call", fail_to_compile)
            patch.setattr(jax_overlap.PeerGroup, "check", fault)
        assert _tune(path, patch) == 1
    if not rig.is_last:
        assert "up was not tuned: on process 1: no room" in printed.getvalue()
        assert "up (dx) was not tuned: on process 1: too late" in printed.getvalue()
