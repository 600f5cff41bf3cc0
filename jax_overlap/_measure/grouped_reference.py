"""Random operands for a grouped matmul on the mirror rig, and what a call must make of them.

`lax.ragged_dot` takes minutes at these sizes, so the reference loops over blocks of rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_overlap._engines.problem import Problem
from jax_overlap._measure.reference import Mismatch, compare, noise
from jax_overlap._measure.shapes import RAGGED_GATHER, Shape

_BLOCK_ROWS = 128
# As in kernels/fused/grouped/plan.h.
_SLICE_COLUMNS, _CHUNK = 512, 32


class Operands(NamedTuple):
    """Every product and every peer's value is of unit variance."""

    tokens: jax.Array
    """`[m, width]`: what a dispatch gathers, or a combine's dy."""
    by_row: jax.Array
    """`[rows, width]`: a combine's input, or a dispatch's dy."""
    w: jax.Array
    gates: jax.Array
    peers: jax.Array
    """`[ranks - 1, elements]` of 16 bits: the workspaces of ranks 1 and up."""

    def named(self, shape: Shape, problem: Problem) -> dict[str, list[jax.Array]]:
        """Rank 0's, for one of the shape's calls."""
        w = self.w.mT if problem.transposed else self.w
        x, w = {
            "dispatch": (self.tokens[: problem.tokens], w),
            "combine": (self.by_row, w),
            "tokens_by_rows": (self.tokens, self.by_row),
            "rows_by_tokens": (self.by_row, self.tokens),
        }[problem.kind.name]
        rows, sizes = map(jnp.asarray, shape.routing[:2])
        return {"x": [x], "w": [w], "rows": [rows], "sizes": [sizes], "gates": [self.gates]}


def draw(shape: Shape, seed: jax.Array) -> Operands:
    keys = iter(jax.random.split(jax.random.key(seed), 5))
    gathers, rows = shape.collective == RAGGED_GATHER, shape.gemm_rows
    widths = (shape.k, shape.n) if gathers else (shape.n, shape.k)
    tokens = noise(next(keys), (shape.m, widths[0]), dtype=shape.dtype)
    by_row = noise(next(keys), (rows, widths[1]), dtype=shape.dtype)
    w = noise(next(keys), (len(shape.routing.sizes), shape.k, shape.n), shape.k**-0.5, shape.dtype)
    if gathers:
        peers = _bits(tokens).reshape(shape.ranks, -1)[1:]
    else:
        sums = noise(next(keys), (shape.ranks - 1, shape.m * shape.n), dtype=shape.dtype)
        peers = jnp.concatenate([_bits(sums), _masks(shape)[1:]], 1)
    return Operands(tokens, by_row, w, jax.random.uniform(next(keys), (rows,)), peers)


def _bits(values: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(values, jnp.uint16)


def _masks(shape: Shape) -> np.ndarray:
    """For each rank, the words that follow its sums, in halves."""
    by_owner = shape.routing.named.reshape(shape.ranks, shape.ranks, -1)
    padded = np.pad(by_owner, [(0, 0), (0, 0), (0, -by_owner.shape[2] % _CHUNK)])
    words = np.packbits(padded.reshape(shape.ranks, -1), 1, bitorder="little").view(np.uint16)
    return np.tile(words, -(-shape.n // _SLICE_COLUMNS))


def _blocks(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Each block's expert, and its rows. A short block is filled up with the row after the last."""
    sizes = shape.routing.sizes
    ends = np.cumsum(sizes)
    experts = np.repeat(np.arange(len(sizes)), -(-sizes // _BLOCK_ROWS))
    firsts = [
        np.arange(end - size, end, _BLOCK_ROWS) for size, end in zip(sizes, ends, strict=True)
    ]
    rows = np.concatenate(firsts)[:, None] + np.arange(_BLOCK_ROWS)
    return experts, np.where(rows < ends[experts, None], rows, ends[-1])


def _take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array.at[rows].get(mode="fill", fill_value=0)


def _product(shape: Shape, x: jax.Array, w: jax.Array) -> jax.Array:
    experts, rows = _blocks(shape)
    blocks = lax.map(lambda block: _take(x, block[1]) @ w[block[0]], (experts, rows))
    return blocks.reshape(-1, shape.n)[np.flatnonzero(rows < len(x))]


def check_gradient(shape: Shape, drawn: Operands, dw: jax.Array) -> dict[str, Mismatch]:
    sides = drawn.tokens[shape.routing.rows], drawn.by_row
    left, right = sides if shape.collective == RAGGED_GATHER else sides[::-1]

    def add(total: jax.Array, block: Any) -> tuple[jax.Array, None]:
        expert, rows = block
        outer = jnp.dot(_take(left, rows).T, _take(right, rows), preferred_element_type=total.dtype)
        return total.at[expert].add(outer), None

    expected, _ = lax.scan(add, jnp.zeros(dw.shape, jnp.float32), _blocks(shape))
    return {"dw": compare(dw.reshape(-1, shape.n), expected.reshape(-1, shape.n), 1.0)}


def check(shape: Shape, drawn: Operands, y: jax.Array, workspace: jax.Array) -> dict[str, Mismatch]:
    """`workspace` is the start of rank 0's, in the operands' dtype."""
    routing, own = shape.routing, shape.m // shape.ranks
    if shape.collective == RAGGED_GATHER:
        return {
            "y": compare(y, _product(shape, drawn.tokens[routing.rows], drawn.w), 1.0),
            "the staged tokens": compare(workspace.reshape(own, -1), drawn.tokens[:own], None),
        }
    terms = drawn.gates[:, None] * _product(shape, drawn.by_row, drawn.w).astype(jnp.float32)
    sums, size = (jax.ops.segment_sum(v, routing.rows, shape.m) for v in (terms, jnp.abs(terms)))
    staged = jnp.where(routing.named[0, :, None], workspace.reshape(shape.m, -1), 0)
    peers = lax.bitcast_convert_type(drawn.peers[:, : own * shape.n], y.dtype)
    pulled = jnp.where(routing.named[1:, :own, None], peers.reshape(-1, own, shape.n), 0)
    total = staged[:own].astype(jnp.float32) + pulled.sum(0, jnp.float32)
    return {"the staged sums": compare(staged, sums, 1 + size), "y": compare(y, total, 1.0)}
