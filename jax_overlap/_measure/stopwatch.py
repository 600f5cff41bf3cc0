"""Device time without host gaps.

A burst is enqueued between two marker programs. The first holds XLA's stream, empties L2 and
records an event. The second records another event and only then lets the stream go, so the whole
burst is queued before any of it runs.
"""

from __future__ import annotations

import dataclasses
import math
import random
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_overlap._measure import native
from jax_overlap._measure.results import Timing
from jax_overlap._measure.shapes import ELEMENT_BYTES, Shape
from jax_overlap._peers import machine

Key = TypeVar("Key", bound=Hashable)

# These only size a burst; no figure depends on them.
_BURST_SECONDS = 3e-3
_MOST_CALLS = 48
_FLOPS_PER_SECOND = 800e12
_BYTES_PER_SECOND = 3e12


def calls_per_burst(shape: Shape) -> int:
    weights = len(shape.routing.sizes) if shape.experts else 1
    elements = shape.gemm_rows * (shape.k + shape.n) + weights * shape.k * shape.n
    seconds = max(shape.flops / _FLOPS_PER_SECOND, elements * ELEMENT_BYTES / _BYTES_PER_SECOND)
    seconds /= 2 if shape.fp8 else 1
    return min(max(round(_BURST_SECONDS / seconds), 1), _MOST_CALLS)


@dataclasses.dataclass(frozen=True)
class Burst:
    """`enqueue` starts `calls` calls and returns their results. `prepare` is not timed."""

    calls: int
    enqueue: Callable[[], object]
    prepare: Callable[[], object] = lambda: None
    multiplies: bool = True
    """Without a matmul, sustained load does not change its time."""


class Stopwatch:
    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._rig = native.load()
        self._ordinals = [
            machine.ordinal(d) for d in devices if d.process_index == jax.process_index()
        ]

        def mark(name: str, token: jax.Array) -> jax.Array:
            result = jax.ShapeDtypeStruct(token.shape, token.dtype)
            return jax.ffi.ffi_call(f"jax_overlap_rig_{name}", result)(token)

        def start(token: jax.Array) -> jax.Array:
            token = mark("hold", token)
            if len(devices) > 1:
                token = jax.lax.psum(token, "ranks")  # All devices start together.
            return mark("start", token)

        def stop(token: jax.Array) -> jax.Array:
            return mark("stop", token)

        token = np.zeros(1, np.int32)
        if len(devices) == 1:
            self._token = jax.device_put(token, devices[0])
            self._start, self._stop = jax.jit(start), jax.jit(stop)
        else:
            mesh = Mesh(np.array(devices), ("ranks",))
            self._token = jax.device_put(token, NamedSharding(mesh, P()))
            self._start, self._stop = (
                jax.jit(jax.shard_map(f, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False))
                for f in (start, stop)
            )
        for ordinal in self._ordinals:
            self._rig.prepare_stopwatch(ordinal)
        self.time(Burst(1, lambda: None))

    def time(self, burst: Burst) -> tuple[float, bool]:
        """Microseconds per call on the slowest device, and whether the host stayed ahead."""
        burst.prepare()
        started = self._start(self._token)
        try:
            results = burst.enqueue()
        finally:
            stopped = self._stop(self._token)
        jax.block_until_ready((started, results, stopped))
        readings = [self._rig.read_stopwatch(ordinal) for ordinal in self._ordinals]
        return max(us for us, _ in readings) / burst.calls, all(ahead for _, ahead in readings)

    def interleave(
        self, bursts: Mapping[Key, Burst], rounds: int, pause_s: float, load_s: float = 0.0
    ) -> dict[Key, Timing]:
        """Times each burst once a round, in a new order, each after a pause.

        With `load_s`, the bursts are timed one after another, each under its own load.
        """
        for burst in bursts.values():
            # XLA runs a program once or twice before it replays it as a graph.
            burst.prepare()
            for _ in range(2):
                jax.block_until_ready(burst.enqueue())
        if load_s:
            return {key: self._under_load(burst, rounds, load_s) for key, burst in bursts.items()}
        readings: dict[Key, list[tuple[float, bool]]] = {key: [] for key in bursts}
        order = list(bursts)
        shuffler = random.Random(0)  # Every process must draw the same order.
        for _ in range(rounds):
            shuffler.shuffle(order)
            for key in order:
                time.sleep(pause_s)
                readings[key].append(self.time(bursts[key]))
        return {key: Timing.of(values) for key, values in readings.items()}

    def _under_load(self, burst: Burst, rounds: int, load_s: float) -> Timing:
        """The clock settles in the first half. In the second, samples queue behind the load."""
        us, _ = self.time(burst)
        wanted = math.ceil(load_s * 1e6 / (2 * rounds * us * burst.calls)) * burst.multiplies
        between = int(multihost_utils.broadcast_one_to_all(np.int32(wanted)))
        prepared = Burst(burst.calls, burst.enqueue)
        readings = []
        for ahead in [between * (rounds + 1)] + [between] * (rounds - 1):
            running = None
            for _ in range(ahead):  # One runs while the next is queued.
                running, last = burst.enqueue(), running
                jax.block_until_ready(last)
            readings.append(self.time(prepared))
        return Timing.of(readings)
