"""Times a decode step of MLP layers on the mirror rig, with our calls in and out of CUDA graphs.

The time is the host's clock over many steps, since what graphs save or cost is the host's work.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_overlap._base.state import CallShape
from jax_overlap._engines import registry
from jax_overlap._engines.interface import Launch
from jax_overlap._engines.problem import Problem
from jax_overlap._measure import native
from jax_overlap._measure.mirror import Mirror
from jax_overlap.bench import report

_RANKS, _TOKENS, _WIDTH, _HIDDEN = 8, 16, 4096, 14336 // 8
_PROBLEM = Problem.from_shape(
    CallShape("all_reduce", "bfloat16", False, _RANKS, _TOKENS, _WIDTH, _HIDDEN)
)
_STEPS, _ROUNDS = 20, 7
# By name: whether our calls may enter graphs, and the compiler's options.
_SETTINGS: dict[str, tuple[bool, dict[str, Any]]] = {
    "as compiled": (True, {}),
    "outside graphs": (False, {}),
    "no graphs at all": (False, {"xla_gpu_enable_command_buffer": ""}),
}


def step(mirror: Mirror, in_graphs: bool, position: jax.Array, x: jax.Array, ws: Any) -> jax.Array:
    def layer(x: jax.Array, weights: Any) -> jax.Array:
        up, down = weights
        h = jax.nn.silu(x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True)) @ up)
        info = mirror.info(_RANKS)
        call = Launch(
            info, _PROBLEM, {"x": [h], "w": [down]}, position=position, one_stream=in_graphs
        )
        return x + registry.ON_PEERS["fused"].launch(call)[0]

    if isinstance(ws, list):
        return functools.reduce(layer, ws, x)
    return lax.scan(lambda x, weights: (layer(x, weights), None), x, ws)[0]


def measure(mirror: Mirror, ws: Any) -> list[str]:
    x = jnp.ones((1, _TOKENS, _WIDTH), jnp.bfloat16)
    programs = [
        jax.jit(functools.partial(step, mirror, in_graphs), compiler_options=options)
        for in_graphs, options in _SETTINGS.values()
    ]
    seconds: list[list[float]] = [[] for _ in programs]
    captures = 0
    for warm in range(_ROUNDS + 1):
        before = mirror.captures()
        for program, samples in zip(programs, seconds, strict=True):
            started = time.perf_counter()
            for _ in range(_STEPS):
                program(mirror.position, x, ws).block_until_ready()
            samples += [time.perf_counter() - started] * bool(warm)
        captures += (mirror.captures() - before) * bool(warm)
    if fault := mirror.fault():
        raise RuntimeError(fault)
    times = [f"{1e6 * statistics.median(samples) / _STEPS:.0f}" for samples in seconds]
    return [*times, f"{captures / _ROUNDS / _STEPS:g}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("depths", nargs="*", type=int, default=[8, 32], help="numbers of layers")
    args = parser.parse_args()
    native.require_gpu()
    mirror = Mirror(_RANKS, workspace_bytes=1 << 20, timeout_s=2.0)
    mirror.open(_RANKS)
    lines = []
    for depth in args.depths:
        shapes = (depth, _WIDTH, _HIDDEN), (depth, _HIDDEN, _WIDTH)
        stacked = tuple(jax.random.normal(jax.random.key(0), s, jnp.bfloat16) / 64 for s in shapes)
        lines.append([f"{depth} layers, scanned", *measure(mirror, stacked)])
        lines.append(
            [f"{depth} layers, unrolled", *measure(mirror, list(zip(*stacked, strict=True)))]
        )
    mirror.close()
    print(report.rig_title("mirror", mirror.card))
    report.print_table(["us a step", *_SETTINGS, "captures a step"], lines)


if __name__ == "__main__":
    main()
