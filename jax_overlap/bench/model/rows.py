"""The figures of `bench --model`. docs/reference/bench.md defines the fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

TRAIN, FORWARD, SERVE = "training", "forward", "serving"
ALONE, MATMULS, ESTIMATE = "alone", "its matmuls, dense", "stock XLA, estimated"
STOCK, OVERLAP = "stock XLA", "XLA with overlap flags"
TWO_STREAMS = "XLA overlap on two streams"
REWRITE = "stock with rewrite=True"


@dataclasses.dataclass(frozen=True)
class StepRow:
    """One step in one variant. A failed row has no times."""

    model: str
    step: str
    variant: str
    batch: int
    sequence: int
    blocks: int
    card: str
    ranks: int
    processes: int
    jax: str
    release: str
    caveat: str | None = None
    error: str | None = None
    engines: list[str] = dataclasses.field(default_factory=list)
    collectives: dict[str, int] = dataclasses.field(default_factory=dict)
    difference: float | None = None
    scratch_bytes: int | None = None
    block_us: float | None = None
    speedup: float | None = None
    spread: float | None = None
    calls_per_sample: int | None = None
    samples_us: list[float] = dataclasses.field(default_factory=list)
    host_late: bool = False
    link_gb_s: float | None = None
    over_floor: float | None = None
    estimated_us: float | None = None
    gain_us: float | None = None
    kernels: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def fails_the_run(self) -> bool:
        """Two failures are XLA's own, and are only shown.

        JAX 0.11.2 gives a wrong gradient on two streams, and XLA's experts may not fit the GPU.
        """
        too_large = self.variant == ALONE and "RESOURCE_EXHAUSTED" in (self.error or "")
        return bool(self.error) and self.variant != TWO_STREAMS and not too_large

    @property
    def title(self) -> str:
        where = f"in {self.processes} process{'es' * (self.processes != 1)}"
        where = "rehearsed" if self.link_gb_s else where
        return f"One block of {self.model} on {self.ranks} ranks ({self.card}) {where}"

    @property
    def work(self) -> str:
        if self.step == TRAIN:
            return f"{self.step}: forward and backward, {self.batch} x {self.sequence} tokens"
        if self.step in (FORWARD, SERVE):
            return f"{self.step}: {self.batch * self.sequence} tokens"
        return f"{self.step}: {self.batch} new tokens, each after {self.sequence}"


def caveats(rows: Sequence[StepRow]) -> list[str]:
    reasons = dict.fromkeys(row.caveat for row in rows if row.caveat)
    rates = dict.fromkeys(row.link_gb_s for row in rows if row.link_gb_s)
    return [f"These times mean nothing: {reason}." for reason in reasons] + [
        f"This is a rehearsal on one GPU, with a simulated link of {rate:g} GB/s: its results are "
        "not real, and the time of XLA's collectives is an estimate."
        for rate in rates
    ]
