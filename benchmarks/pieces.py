"""Rehearses reductions that are larger than the default workspace, in pieces and as one call."""

from __future__ import annotations

import argparse
import collections
import functools
import json
import statistics
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._measure.noise import noise
from jax_overlap._measure.stopwatch import Stopwatch
from jax_overlap._peers.options import DEFAULT_WORKSPACE_BYTES
from jax_overlap.bench import report

_AXIS, _PAUSE_S = "tp", 4e-3
_TURNS = 2
"""A rehearsal has one group at a time, so the two forms take turns."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, default=65536, help="default: %(default)s")
    add("--n", type=int, default=8192, help="default: %(default)s")
    add("--k", type=int, default=3584, help="on each of the 8 ranks (default: %(default)s)")
    add("--rounds", type=int, default=9, help="in each turn (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="write the results")
    args = parser.parse_args()
    mesh = Mesh(np.array(jax_overlap.rehearsal_devices(8)), (_AXIS,))
    workspaces = {"pieces": DEFAULT_WORKSPACE_BYTES, "whole": 2 * args.rows * args.n}
    clock, card, rows = Stopwatch(jax.devices()[:1]), mesh.devices.flat[0].device_kind, []
    for collective in ("reduce_scatter", "all_reduce"):
        steps, times = {}, collections.defaultdict(list)
        for name in [*workspaces] * _TURNS:
            with jax_overlap.initialize(mesh, _AXIS, workspace_bytes=workspaces[name], timeout_s=5):
                if name not in steps:
                    steps[name] = _step(mesh, collective, args)
                timings = clock.interleave(
                    {name: clock.repeating(steps[name])}, args.rounds, _PAUSE_S
                )
                times[name] += timings[name].samples_us
        calls = len(jax_overlap.explain(steps["pieces"].func))
        medians = {f"{name}_us": statistics.median(us) for name, us in times.items()}
        rows.append({"collective": collective, "card": card, "calls": calls, **medians})
    lines = [
        [
            r["collective"],
            str(r["calls"]),
            f"{r['whole_us']:,.0f}",
            f"{r['pieces_us'] / r['whole_us']:.3f}x",
        ]
        for r in rows
    ]
    report.print_table(["", "pieces", "whole, us", "in pieces"], lines)
    print(f"Rehearsed on one {card}.")
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


def _step(mesh: Mesh, collective: str, args: argparse.Namespace) -> functools.partial[Any]:
    specs, depth = (P(None, _AXIS), P(_AXIS)), args.k * mesh.size
    arrays = [
        noise(jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec)), i, 1)
        for i, (shape, spec) in enumerate(
            zip([(args.rows, depth), (depth, args.n)], specs, strict=True)
        )
    ]
    call = functools.partial(
        jax_overlap.collective_matmul, axis_name=_AXIS, collective=collective, engine="fused"
    )
    result = P() if collective == "all_reduce" else P(_AXIS)
    step = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=specs, out_specs=result))
    return functools.partial(step.lower(*arrays).compile(), *arrays)


if __name__ == "__main__":
    main()
