"""Seeded, uneven routing for the grouped matmuls on the mirror rig, which is rank 0."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

SPLITS = ("features", "experts")
# The deviation of the logarithm of an expert's odds.
_SKEW = 0.5


class Routing(NamedTuple):
    rows: np.ndarray
    sizes: np.ndarray
    named: np.ndarray
    """`[ranks, all tokens]`: whether a rank has a row for a token."""

    def remote_tokens(self, gathers: bool) -> int:
        """The distinct tokens, or the sums of tokens, that rank 0 must pull."""
        own = self.named.shape[1] // len(self.named)
        return int((self.named[0, own:] if gathers else self.named[1:, :own]).sum())


@functools.lru_cache(maxsize=16)
def draw(ranks: int, tokens: int, experts: int, top_k: int, split: str) -> Routing:
    """Every rank's experts have the same odds, since the mirror's peers keep rank 0's pace."""
    rng, owners = np.random.default_rng(0), ranks if split == "experts" else 1
    here = experts // owners
    logits = np.tile(rng.normal(0, _SKEW, here), owners) + rng.gumbel(size=(tokens, experts))
    chosen = np.argpartition(-logits, top_k - 1, axis=1)[:, :top_k]
    sizes = np.bincount(chosen.ravel(), minlength=experts)[:here]
    rows = np.argsort(chosen.ravel(), kind="stable")[: sizes.sum()] // top_k
    named = [(chosen // here == rank % owners).any(1) for rank in range(ranks)]
    return Routing(rows.astype(np.int32), sizes.astype(np.int32), np.stack(named))
