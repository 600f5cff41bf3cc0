"""Times the fused kernel on the mirror rig while another kernel holds some SMs, as NCCL's would."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from jax_overlap._base import extension
from jax_overlap._base.limits import SMS_PER_CLUSTER
from jax_overlap._engines import registry
from jax_overlap._engines.interface import Launch
from jax_overlap._measure import native, reference
from jax_overlap._measure.mirror import Mirror
from jax_overlap._measure.shapes import Shape, select
from jax_overlap._measure.shapes_file import read_shapes
from jax_overlap._measure.stopwatch import Burst, Stopwatch, calls_per_burst
from jax_overlap._peers import machine
from jax_overlap.bench import report

_FUSED = registry.ON_PEERS["fused"]


def measure(mirror: Mirror, shape: Shape, sms: int, rounds: int) -> dict[Hashable, float]:
    """Microseconds of ours and of `jnp.dot`, by whether the other kernel runs."""
    mirror.open(shape.ranks)
    crowd = extension.rig().Crowd(machine.ordinal(mirror.device))
    draws = [reference.draw(shape, [False], np.int32(i)) for i in range(calls_per_burst(shape))]
    x, whole_x = draws[0].x, draws[0].whole_x
    ws = [drawn.weights[False] for drawn in draws]
    mirror.fill(draws[0].peers)

    def ours(position: jax.Array, x: jax.Array, ws: list[jax.Array]) -> list[jax.Array]:
        info, problem = mirror.info(shape.ranks), shape.problem()
        return [
            _FUSED.launch(Launch(info, problem, {"x": [x], "w": [w]}, position=position))[0]
            for w in ws
        ]

    def prepare(held: bool) -> None:
        crowd.release()
        if held:
            crowd.hold(sms)
            if not crowd.arrives(5.0):
                raise RuntimeError("the other kernel did not start")

    programs = {
        "ours": functools.partial(jax.jit(ours), mirror.position, x, ws),
        "dot": functools.partial(jax.jit(lambda x, ws: [jnp.dot(x, w) for w in ws]), whole_x, ws),
    }
    # Compiling and loading wait for the whole card, so they come before the other kernel.
    jax.block_until_ready([run() for run in programs.values() for _ in range(3)])
    alone = jax.device_get(programs["ours"]())
    bursts = {
        (name, held): Burst(len(ws), run, functools.partial(prepare, held))
        for name, run in programs.items()
        for held in (False, True)
    }
    timings = Stopwatch([mirror.device]).interleave(bursts, rounds, pause_s=0.004)
    prepare(held=True)
    crowded = jax.block_until_ready(programs["ours"]())
    if not crowd.release() or mirror.fault() or not all(map(np.array_equal, alone, crowded)):
        raise RuntimeError(f"{shape.name} failed beside the other kernel. {mirror.fault()}")
    return {key: timing.us for key, timing in timings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=["gpt3-*-tp8"], help="built-in shapes")
    parser.add_argument("--sms", type=int, default=16, help="SMs that the other kernel holds")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    native.require_gpu()
    shapes = select(read_shapes(), args.only)
    workspace_bytes = max(_FUSED.needs(shape.problem()).workspace_bytes for shape in shapes)
    mirror = Mirror(max(shape.ranks for shape in shapes), workspace_bytes, timeout_s=2.0)
    clusters, lines = mirror.clusters, []
    for shape in shapes:
        alone = None
        for reserved in (0, args.sms):
            mirror.clusters = clusters - reserved // SMS_PER_CLUSTER
            us = measure(mirror, shape, args.sms, args.rounds)
            alone = alone or us["ours", False]
            times = [f"{us[key]:.1f}" for key in (("ours", False), ("ours", True))]
            ratios = [us["ours", True] / alone, us["dot", True] / us["dot", False]]
            lines.append([shape.name, str(reserved), *times, *(f"{r:.3f}x" for r in ratios)])
    mirror.close()
    print(report.rig_title("mirror", mirror.card))
    header = ["", "reserved_sms", "alone, us", f"beside {args.sms} SMs", "slowdown", "of jnp.dot"]
    report.print_table(header, lines)


if __name__ == "__main__":
    main()
