"""Random operands for the mirror rig, and what a call must make of them.

The mirror is rank 0. Its peers' workspaces hold noise, which is read here by the layout of
kernels/fused/workspace.h or of ffi/engines/pipelined/layout.h. Every product and every peer's value
is of unit variance.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_overlap._engines.kinds import COLLECTIVES
from jax_overlap._engines.scaling import E4M3
from jax_overlap._measure import fp8
from jax_overlap._measure.shapes import Shape

DTYPE = jnp.bfloat16

_STRIP_COLUMNS = 64
_VECTOR_ELEMENTS = 8
# Two units in bfloat16's last place: one for the product's order of summation, one for the sum.
_TOLERANCE = 2.0**-6


class Operands(NamedTuple):
    x: jax.Array
    """As the kernel takes it."""
    whole_x: jax.Array
    """[m, k], as `jnp.dot` takes it."""
    weights: dict[bool, jax.Array]
    """By whether it is transposed."""
    peers: jax.Array
    """[ranks - 1, elements]: the workspaces of ranks 1 and up."""
    scales: Sequence[jax.Array] = ()
    """As the kernel takes them."""
    whole_scales: Sequence[jax.Array] = ()
    """With that of `whole_x` in the place of x's."""


class Form(NamedTuple):
    """How an engine treats a call."""

    fused: bool
    one_hop: bool
    """An all-reduce in which every rank sums every row."""
    pushes: bool
    """An all-reduce that sends packets to the peers' inboxes, which on the mirror are its own."""
    hidden: bool = False
    lines: bool = False
    """Any collective that sends lines there."""

    def bytes_moved(self, shape: Shape) -> int:
        """Half of a packet is its mark, and a line has a word beside its 32."""
        data = (shape.ranks - 1) * shape.payload_bytes if self.one_hop else shape.link_bytes
        return data * 33 // 32 if self.lines else data * (2 if self.pushes else 1)


class Mismatch(NamedTuple):
    """The wrong elements of a matrix, counted along each side."""

    by_row: jax.Array
    by_column: jax.Array
    nans: jax.Array


def workspace_elements(shape: Shape, hidden: bool = False) -> int:
    if shape.collective == "all_gather":
        return shape.m // shape.ranks * shape.k
    owners = shape.ranks if hidden else 1
    return shape.m * owners * -(-shape.n // (owners * _STRIP_COLUMNS)) * _STRIP_COLUMNS


def noise(
    key: jax.Array, shape: tuple[int, ...], scale: float = 1.0, dtype: Any = DTYPE
) -> jax.Array:
    return (jax.random.normal(key, shape, jnp.float32) * scale).astype(dtype)


def weight(shape: Shape, key: jax.Array) -> jax.Array:
    """In FP8, its scale keeps the products small."""
    size, dtype = (1.0, E4M3) if shape.fp8 else (shape.k**-0.5, shape.dtype)
    return noise(key, (shape.k, shape.n), size, dtype)


def cut(
    shape: Shape, x: jax.Array, w: jax.Array, transposed: bool = False
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The xs and the weights of the call whose parts together are x and w."""
    if not shape.parts:
        return [x], [w]
    k_axis, n_axis = (1, 0) if transposed else (0, 1)
    if COLLECTIVES[shape.collective].gathers:
        return [x], list(lax.split(w, shape.parts, n_axis))
    return list(lax.split(x, shape.parts, x.ndim - 1)), list(lax.split(w, shape.parts, k_axis))


def draw(shape: Shape, layouts: Sequence[bool], seed: jax.Array, hidden: bool = False) -> Operands:
    x_key, w_key, peers_key, own_key, others_key = jax.random.split(jax.random.key(seed), 5)
    gathers, w = shape.collective == "all_gather", weight(shape, w_key)
    exchanged = shape.dtype if gathers else shape.result_dtype
    peers = noise(peers_key, (shape.ranks - 1, workspace_elements(shape, hidden)), dtype=exchanged)
    if gathers:
        sizes = [shape.m, shape.k]
        sizes[hidden] //= shape.ranks
        x = noise(x_key, tuple(sizes), dtype=shape.dtype)
        shards = jnp.concatenate([x[None], peers.reshape(-1, *sizes)])
        whole_x = jnp.moveaxis(shards, 0, int(hidden)).reshape(shape.m, shape.k)
    else:
        x = whole_x = noise(x_key, (shape.m, shape.k), dtype=shape.dtype)
    if not shape.fp8:
        return Operands(x[None], whole_x, {t: w.T if t else w for t in {False, *layouts}}, peers)
    x_scale, *w_scales = scales = fp8.draw_scales(shape, own_key, len(x))
    if gathers:
        x_scale, peers = fp8.gather(shape, others_key, x_scale, peers)
    return Operands(x[None], whole_x, {True: w.T}, peers, scales, [x_scale, *w_scales])


def compare(got: jax.Array, expected: jax.Array, scale: jax.Array | float | None) -> Mismatch:
    """`scale` is the size of the terms whose rounding `expected` inherits. None is equality."""
    got, expected = got.astype(jnp.float32), expected.astype(jnp.float32)
    bound = 0.0 if scale is None else _TOLERANCE * (scale + jnp.abs(expected))
    wrong = ~(jnp.abs(got - expected) <= bound)
    return Mismatch(wrong.sum(1), wrong.sum(0), jnp.isnan(got).sum())


def check(
    shape: Shape,
    form: Form,
    results: Sequence[jax.Array],
    workspace: jax.Array,
    product: jax.Array,
    whole_x: jax.Array,
    peers: jax.Array,
) -> dict[str, Mismatch]:
    """Compares a call's results, and what it left for its peers, with `jnp.dot`'s `product`."""
    outputs = len(shape.problem().n)
    y = jnp.concatenate(results[:outputs], axis=-1)[0]
    axis = int(form.hidden)

    def split(matrix: jax.Array) -> list[jax.Array]:
        """This rank's rows or columns, and the others'."""
        return jnp.split(matrix, [-(-matrix.shape[axis] // shape.ranks)], axis)

    if shape.collective == "all_gather" and form.lines:
        # This rank's rows come back as every peer's.
        product, whole_x = (jnp.tile(split(v)[0], (shape.ranks, 1)) for v in (product, whole_x))
    if shape.collective == "all_gather":
        found = {"result": compare(y, product, 1.0)}
        if not form.lines:
            shard, _ = split(whole_x)
            found["staged shard"] = compare(workspace.reshape(shard.shape), shard, None)
        if len(results) > outputs:
            found["gathered x"] = compare(results[outputs][0], whole_x, None)
        return found

    product = product.astype(jnp.float32)
    if form.pushes and form.one_hop:
        return {"result": compare(y, shape.ranks * product, shape.ranks)}
    if form.pushes:
        # Every owner's rows come back to this rank, and so does their sum.
        padded = jnp.pad(product, ((0, -shape.m % shape.ranks), (0, 0)))
        total = jnp.tile(padded.reshape(shape.ranks, -1, shape.n).sum(0), (shape.ranks, 1))
        return {"result": compare(y, total[: len(y)], shape.ranks)}

    owners = shape.ranks if form.hidden else 1
    read = functools.partial(_unstrip if form.fused else _dense, shape, owners)
    partials = jax.vmap(read)(peers)
    scale = 1 + jnp.abs(product)
    summed = product + partials.sum(0, dtype=jnp.float32)
    if form.one_hop:
        return {"result": compare(y, summed, scale)}
    (total, _), (own, others), left = split(summed), split(product), read(workspace)
    if shape.collective == "reduce_scatter":
        # No peer reads this rank's own share, so it need not reach the workspace.
        offered = jnp.concatenate([own, split(left)[1]], axis)
        return {
            "result": compare(y, total, split(scale)[0]),
            "partial product": compare(offered, product, 1.0),
        }
    rows = np.arange(len(total), shape.m)
    sums = partials[rows // len(total) - 1, rows]
    return {
        "result": compare(y, jnp.concatenate([total, sums]), scale),
        "workspace": compare(left, jnp.concatenate([total, others]), scale),
    }


def describe(found: Mapping[str, Mismatch]) -> str:
    """Where the comparisons failed, or nothing."""
    complaints = []
    for what, mismatch in jax.device_get(dict(found)).items():
        rows, columns = np.flatnonzero(mismatch.by_row), np.flatnonzero(mismatch.by_column)
        if len(rows):
            complaints.append(
                f"wrong {what}: {mismatch.by_row.sum()} elements ({mismatch.nans} NaN) in "
                f"{len(rows)} rows of {rows[0]}..{rows[-1]}, "
                f"{len(columns)} columns of {columns[0]}..{columns[-1]}"
            )
    return "; ".join(complaints)


def _dense(shape: Shape, owners: int, workspace: jax.Array) -> jax.Array:
    """The [m, n] matrix that a workspace holds as [owner, m, n / owners]."""
    shares = workspace[: shape.m * shape.n].reshape(owners, shape.m, -1)
    return shares.swapaxes(0, 1).reshape(shape.m, shape.n)


def _unstrip(shape: Shape, owners: int, workspace: jax.Array) -> jax.Array:
    """The [m, n] matrix that a workspace holds in swizzled strips, of each owner in turn."""
    row, column = jnp.indices((shape.m, shape.n), sparse=True)
    owner, column = lax.div(column, shape.n // owners), lax.rem(column, shape.n // owners)
    strip, within = lax.div(column, _STRIP_COLUMNS), lax.rem(column, _STRIP_COLUMNS)
    swizzled = within ^ (row & 7) * _VECTOR_ELEMENTS
    return workspace.reshape(-1, shape.m, _STRIP_COLUMNS)[strip * owners + owner, row, swizzled]
