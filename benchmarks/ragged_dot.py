"""Rehearses `lax.ragged_dot` and its gradients, stock and rewritten, beside a dense matmul.

The rows are those of rank 0 under the benchmark's routing, and the dense matmul has their FLOPs.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._measure.noise import noise
from jax_overlap._measure.shapes import Shape
from jax_overlap._measure.shapes_file import read_shapes
from jax_overlap._measure.stopwatch import Stopwatch
from jax_overlap.bench import report

_AXIS, _PAUSE_S = "tp", 4e-3
_FORMS = "forward", "dx", "dw"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", type=Path, default=Path(__file__).with_name("experts.csv"), metavar="FILE")
    add("--room", type=float, default=1, help="rows, over the useful ones (default: %(default)s)")
    add("--stock", action="store_true", help="also time XLA's own, which may take much memory")
    add("--rounds", type=int, default=9, help="default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="write the results")
    args = parser.parse_args()
    mesh = Mesh(np.array(jax_overlap.rehearsal_devices(8)), (_AXIS,))
    rows = [
        {"name": shape.name, "form": form, "card": mesh.devices.flat[0].device_kind}
        | _microseconds(mesh, shape, form, args)
        for shape in read_shapes(args.shapes)
        for form in _FORMS
    ]
    names = ["ours", *["stock"] * args.stock]
    lines = [
        [f"{r['name']} {r['form']}", report.microseconds(r["dense"])]
        + [report.ratio(r[name] / r["dense"]) for name in names]
        for r in rows
    ]
    report.print_table(["", "dense, us", *names], lines)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


def _microseconds(mesh: Mesh, shape: Shape, form: str, args: argparse.Namespace) -> dict[str, Any]:
    place, useful = NamedSharding(mesh, P()), shape.gemm_rows
    counts = shape.routing.sizes
    sizes = jax.make_array_from_callback(counts.shape, place, lambda _: counts)

    def step(dot: Callable[..., jax.Array], rows: int, *experts: int) -> functools.partial[Any]:
        def run(x: jax.Array, w: jax.Array, dy: jax.Array, sizes: jax.Array) -> jax.Array:
            y, pullback = jax.vjp(lambda x, w: dot(x, w, sizes), x, w)
            return (y, *pullback(dy))[_FORMS.index(form)]

        shapes = (rows, shape.k), (*experts, shape.k, shape.n), (rows, shape.n)
        kinds = (jax.ShapeDtypeStruct(each, jnp.bfloat16, sharding=place) for each in shapes)
        arrays = *(noise(kind, seed) for seed, kind in enumerate(kinds)), sizes
        return functools.partial(jax.jit(run).lower(*arrays).compile(), *arrays)

    ragged = lax.ragged_dot, round(useful * args.room), len(counts)
    steps = {"dense": step(lambda x, w, _: x @ w, useful)}
    steps |= {"stock": step(*ragged)} if args.stock else {}
    with jax_overlap.initialize(mesh, _AXIS, rewrite=True, timeout_s=5):
        steps["ours"] = step(*ragged)
        if [call.engine for call in jax_overlap.explain(steps["ours"].func)] != ["fused"]:
            raise SystemExit(f"the pass left the {form} of {shape.name} to XLA")
        clock = Stopwatch(jax.devices()[:1])
        bursts = {name: clock.repeating(each) for name, each in steps.items()}
        timings = clock.interleave(bursts, args.rounds, _PAUSE_S)
    return {name: statistics.median(each.samples_us) for name, each in timings.items()}


if __name__ == "__main__":
    main()
