"""The pass places calls over several hosts, in pieces, and on cards with only `pipelined`."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from preview_support import abstract
from rewrite_support import QUICK, compiled_whole, needs_rewrite, rewritten

pytestmark = [*needs_rewrite, pytest.mark.filterwarnings("error::jax_overlap.FallbackWarning")]

LAYOUTS = {"tokens": P("dp", "tp"), "hidden": P("dp", None, "tp"), "whole": P("dp")}


def mesh_of(ranks, replicas=1, **options):
    devices = jax_overlap.preview_devices(ranks * replicas, **options)
    return Mesh(np.reshape(devices, (replicas, ranks)), ("dp", "tp"))


def mlp_step(mesh, layout, batch, tokens, hidden, features, trains=True):
    def place(x, spec):
        return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    def mlp(x, gate, up, down):
        x = place(place(x, LAYOUTS[layout]), P("dp"))
        h = place(jax.nn.relu(x @ gate) * (x @ up), P("dp", None, "tp"))
        return place(h @ down, LAYOUTS[layout])

    def step(dy, *arrays):
        y, pullback = jax.vjp(mlp, *arrays)
        return (y, pullback(dy)) if trains else y

    x = abstract(mesh, (batch * mesh.shape["dp"], tokens, hidden), *LAYOUTS[layout])
    up, down = (
        abstract(mesh, (hidden, features), None, "tp"),
        abstract(mesh, (features, hidden), "tp"),
    )
    return jax.jit(step, keep_unused=True).lower(x, x, up, up, down)


@pytest.mark.usefixtures("at_any_cost")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("ranks", "replicas", "per_host"), [(8, 1, 2), (4, 2, 2), (6, 1, 3)])
def test_calls_over_hosts_keep_the_results(layout, ranks, replicas, per_host):
    mesh = mesh_of(ranks, replicas, per_host=per_host)
    with jax_overlap.initialize(mesh, "tp", rewrite=True) as group:
        assert f"of {ranks} on {ranks // per_host} hosts" in repr(group)
        tokens = 5 * (ranks if layout == "tokens" else 1)
        found = rewritten(mlp_step(mesh, layout, 2, tokens, 8 * ranks, 16 * ranks))
        found.assert_same_results(mesh)
        assert {call.ranks for call in found.report} == {per_host}
        assert len(found.report) == (2 if layout == "whole" else 4 * ranks // per_host)
        assert all("between hosts" in left.reason for left in found.report.left), found.report


@pytest.mark.usefixtures("at_any_cost")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("per_host", [2, 4])
def test_calls_in_pieces_keep_the_results(layout, per_host):
    mesh = mesh_of(4, per_host=per_host)
    with jax_overlap.initialize(mesh, "tp", rewrite=True, workspace_bytes=8 << 10):
        found = rewritten(mlp_step(mesh, layout, 3, 120, 64, 64))
        found.assert_same_results(mesh, 0.01)
        assert len(found.report) > 8 or re.search(rb"portion_rows = [1-9]", found.after)
        assert all("between hosts" in left.reason for left in found.report.left), found.report


@pytest.mark.parametrize(("ranks", "per_host"), [(16, 8), (32, 8), (8, 4)])
def test_each_byte_crosses_to_a_host_once_and_while_a_call_runs(ranks, per_host):
    mesh, hosts, tokens, hidden = mesh_of(ranks, per_host=per_host), ranks // per_host, 8192, 16384
    with jax_overlap.initialize(mesh, "tp", rewrite=True):
        lowered = mlp_step(mesh, "tokens", 1, tokens, hidden, 53248, trains=False)
        compiled = compiled_whole(lowered, QUICK).compiled
        report = jax_overlap.explain(compiled)
    assert collections.Counter(call.collective for call in report) == {
        "all_gather": hosts,
        "reduce_scatter": hosts,
    }
    # For each of the two collectives, a host needs the other hosts' part of the array.
    least = 2 * (hosts - 1) * (2 * tokens * hidden) // hosts
    assert per_host * sum(left.bytes for left in report.left) == least
    # The first call needs no transfer, and none waits for the last.
    events = re.findall(
        r"collective-permute-(?:start|done)\(|jax_overlap_fused\"",
        compiled.as_text().partition("ENTRY")[2],
    )
    assert [event[-5:-1] for event in events[:2] + events[-2:]] == ["tart", "used", "used", "done"]
    assert report.totals.gain_us > 0


def test_a_call_of_four_workspaces_is_rewritten_by_default():
    mesh = mesh_of(8)
    with jax_overlap.initialize(mesh, "tp", rewrite=True):
        lowered = mlp_step(mesh, "tokens", 1, 65536, 8192, 28672, trains=False)
        report = jax_overlap.explain(compiled_whole(lowered, QUICK).compiled)
    assert [call.collective for call in report] == ["all_gather", "reduce_scatter"]
    assert report[1].m == 65536 and not report.left


@pytest.mark.parametrize("card", ["A100", "B200"])
def test_other_cards_get_the_pipelined_engine_where_it_gains(card):
    mesh = mesh_of(8, card=card)
    with jax_overlap.initialize(mesh, "tp", rewrite=True) as group:
        assert group.engines == ("pipelined", "xla") and card in mesh.devices.flat[0].device_kind
        large, small = (
            jax_overlap.explain(
                mlp_step(mesh, "tokens", 1, tokens, 8192, 14336, False).compile(QUICK)
            )
            for tokens in (16384, 64)
        )
    assert [call.engine for call in large] == ["pipelined"] * 2 and large.totals.gain_us > 0
    assert not small and len(small.left) == 2


@pytest.mark.parametrize(
    "order", [[0, 1, 2, 4], [0, 4, 1, 5], [0, 4], [*range(12), *range(15, 11, -1)][1:]]
)
def test_uneven_hosts_go_to_xla_with_a_warning(order):
    mesh = Mesh(np.array(jax_overlap.preview_devices(16, per_host=4))[order], ("tp",))
    jax_overlap._engines.choice._warn_once.cache_clear()

    @jax.shard_map(mesh=mesh, in_specs=P(None, "tp"), out_specs=P())
    def reduce(x):
        return jax_overlap.collective_matmul(x, x.T, axis_name="tp", collective="all_reduce")

    x = abstract(mesh, (64, 8 * len(order)), None, "tp", dtype=jnp.bfloat16)
    with (
        pytest.warns(jax_overlap.FallbackWarning, match="spans hosts unevenly") as caught,
        jax_overlap.initialize(mesh, "tp", rewrite=True),
    ):
        (call,) = jax_overlap.explain(reduce, x)
    assert call.engine == "xla" and len(caught) == 2


@pytest.mark.parametrize(("rows", "engine"), [(8192, "fused"), (32, "xla")])
def test_auto_leaves_to_xla_a_call_that_would_lose_over_hosts(rows, engine):
    mesh = mesh_of(32)

    @jax.shard_map(mesh=mesh, in_specs=(P("tp"), P(None, "tp")), out_specs=P(None, "tp"))
    def up(x, w):
        return jax_overlap.collective_matmul(x, w, axis_name="tp", collective="all_gather")

    with jax_overlap.initialize(mesh, "tp"):
        x, w = abstract(mesh, (rows, 8192), "tp"), abstract(mesh, (8192, 32 * 7168), None, "tp")
        (call,) = jax_overlap.explain(up, x, w)
    assert call.engine == engine and ("over these hosts" in call.reason) == (engine == "xla")
