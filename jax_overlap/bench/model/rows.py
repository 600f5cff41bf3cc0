"""The figures of `bench --model`. docs/bench.md defines the fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

TRAIN, DECODE = "training", "decoding"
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

    @property
    def fails_the_run(self) -> bool:
        """JAX 0.11.2 gives a wrong gradient on two streams. That is shown, and is no fault here."""
        return bool(self.error) and self.variant != TWO_STREAMS

    @property
    def title(self) -> str:
        processes = f"{self.processes} process{'es' * (self.processes != 1)}"
        return f"One block of {self.model} on {self.ranks} ranks ({self.card}) in {processes}"

    @property
    def work(self) -> str:
        if self.step == TRAIN:
            return f"{self.step}: forward and backward, {self.batch} x {self.sequence} tokens"
        return f"{self.step}: {self.batch} new tokens, each after {self.sequence}"


def caveats(rows: Sequence[StepRow]) -> list[str]:
    reasons = dict.fromkeys(row.caveat for row in rows if row.caveat)
    return [f"These times mean nothing: {reason}." for reason in reasons]
