"""The operations that join several calls into one, as a trace has them and as the pass does."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_overlap._base.compat import jax_tracing
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines.epilogue import Derivative
from jax_overlap._engines.problem import Problem

T = TypeVar("T")
Dims = tuple[int, ...]
Operands = Mapping[str, Sequence[T]]
MakeCall = Callable[[Problem, Operands[T]], list[T]]
Window = Mapping[int, tuple[Any, int]]
"""A start and a size for some dimensions. A start is an integer, or a scalar array."""

OUTER, SHARDS, ROWS, COLUMNS = 1, 2, 3, 4
"""The dimensions of a `Grid`."""


class Grid(NamedTuple):
    """An array with an entry for each of a call's rows. Only a scale of x has planes."""

    planes: int
    outer: int
    shards: int
    rows: int
    columns: int

    @classmethod
    def of(cls, problem: Problem, dims: Dims, is_scale: bool = False) -> Grid:
        planes, columns = (dims[0], 1) if is_scale else (1, dims[-1])
        shards = math.prod(dims) // (planes * problem.outer * problem.rows * columns)
        return cls(planes, problem.outer, shards, problem.rows, columns)

    @classmethod
    def of_results(cls, problem: Problem) -> list[Grid]:
        after_x = len(problem.widths) + 1
        return [cls.of(problem, y.shape, i == after_x) for i, y in enumerate(problem.results())]


class Arrays(abc.ABC, Generic[T]):
    """On one rank of `group`. Its counterparts have its place on the group's other hosts."""

    def __init__(self, group: GroupInfo) -> None:
        self.group = group

    @abc.abstractmethod
    def dims(self, x: T) -> Dims: ...

    @abc.abstractmethod
    def dtype(self, x: T) -> str: ...

    @abc.abstractmethod
    def reshape(self, x: T, dims: Dims) -> T: ...

    @abc.abstractmethod
    def empty(self, dims: Dims, dtype: str) -> T: ...

    @abc.abstractmethod
    def slice(self, x: T, starts: Sequence[Any], sizes: Dims) -> T: ...

    @abc.abstractmethod
    def update(self, x: T, part: T, starts: Sequence[Any]) -> T: ...

    @abc.abstractmethod
    def total(self, terms: Sequence[T], dtype: str) -> T:
        """Adds in float32."""

    @abc.abstractmethod
    def together(self, xs: Sequence[T]) -> list[T]:
        """The same arrays, of which none is there before all are."""

    @abc.abstractmethod
    def by_host(self, values: Sequence[int]) -> T:
        """The entry for this rank's host."""

    @abc.abstractmethod
    def shift(self, x: T, hosts: int) -> T:
        """What the counterpart so many hosts before this one holds, round a ring."""

    @abc.abstractmethod
    def sum_over_hosts(self, x: T) -> T: ...

    @abc.abstractmethod
    def gather_on_host(self, x: T) -> T:
        """Along the first dimension."""

    def cut(self, x: T, window: Window, view: Dims | None = None) -> T:
        """`window` is in the dimensions of `view`, which the result has too."""
        view = tuple(view or self.dims(x))
        starts, sizes = zip(*(window.get(i, (0, n)) for i, n in enumerate(view)), strict=True)
        return self.slice(self.reshape(x, view), starts, sizes)

    def paste(self, whole: T, part: T, window: Window) -> T:
        spans = (window.get(i, (0, n)) for i, n in enumerate(self.dims(whole)))
        starts, sizes = zip(*spans, strict=True)
        return self.update(whole, self.reshape(part, sizes), starts)

    def rows_of(
        self, problem: Problem, operands: Operands[T], window: Window, names: Sequence[str] = ()
    ) -> dict[str, Sequence[T]]:
        """Cuts those operands that follow the rows, or only the ones in `names`."""
        found = dict(operands)
        for name in names or by_rows(problem):
            found[name] = [self._rows(problem, v, window, name) for v in operands.get(name, ())]
        return found

    def _rows(self, problem: Problem, x: T, window: Window, name: str) -> T:
        part = self.cut(x, window, Grid.of(problem, self.dims(x), name == "x_scale"))
        planes, outer, shards, rows, columns = self.dims(part)
        if name == "x_scale":
            return self.reshape(part, (planes, outer * shards * rows))
        return self.reshape(part, (outer, shards * rows, columns))

    def empty_results(self, problem: Problem) -> list[T]:
        pairs = zip(Grid.of_results(problem), problem.results(), strict=True)
        return [self.empty(tuple(grid), y.dtype.name) for grid, y in pairs]

    def as_results(self, problem: Problem, ys: Sequence[T]) -> list[T]:
        return [self.reshape(y, r.shape) for y, r in zip(ys, problem.results(), strict=True)]


def by_rows(problem: Problem) -> list[str]:
    """The names of the operands that have an entry for each row."""
    return ["x", Derivative.operand] + ["x_scale"] * (problem.x_scaling in ("row", "block"))


class Traced(Arrays[jax.Array]):
    """Inside `shard_map`."""

    def __init__(self, group: GroupInfo, one_stream: bool) -> None:
        super().__init__(group)
        self._one_stream = one_stream

    def dims(self, x: jax.Array) -> Dims:
        return x.shape

    def dtype(self, x: jax.Array) -> str:
        return x.dtype.name

    def reshape(self, x: jax.Array, dims: Dims) -> jax.Array:
        return x.reshape(dims)

    def empty(self, dims: Dims, dtype: str) -> jax.Array:
        return lax.empty(dims, dtype)

    def slice(self, x: jax.Array, starts: Sequence[Any], sizes: Dims) -> jax.Array:
        return lax.dynamic_slice(x, _indices(starts), sizes, allow_negative_indices=False)

    def update(self, x: jax.Array, part: jax.Array, starts: Sequence[Any]) -> jax.Array:
        return lax.dynamic_update_slice(x, part, _indices(starts), allow_negative_indices=False)

    def total(self, terms: Sequence[jax.Array], dtype: str) -> jax.Array:
        first, *others = (term.astype(jnp.float32) for term in terms)
        return sum(others, first).astype(dtype)

    def together(self, xs: Sequence[jax.Array]) -> list[jax.Array]:
        if not self._one_stream:  # XLA cannot compile a barrier on another stream.
            return list(xs)
        with jax_tracing.unchecked_vma():
            return lax.optimization_barrier(list(xs))

    def by_host(self, values: Sequence[int]) -> jax.Array:
        host = lax.axis_index(self.group.axes) // self.group.host_ranks
        return lax.dynamic_index_in_dim(jnp.array(values, jnp.int32), host, keepdims=False)

    def shift(self, x: jax.Array, hosts: int) -> jax.Array:
        return lax.ppermute(x, self.group.axes, self.group.shifted(hosts))

    def sum_over_hosts(self, x: jax.Array) -> jax.Array:
        with jax_tracing.unchecked_vma():  # Its types cannot say "the same on counterparts".
            return lax.psum(x, self.group.axes, axis_index_groups=self.group.counterparts)

    def gather_on_host(self, x: jax.Array) -> jax.Array:
        return lax.all_gather(x, self.group.axes, axis_index_groups=self.group.by_host, tiled=True)


def _indices(starts: Sequence[Any]) -> list[jax.Array]:
    return [jnp.asarray(start, jnp.int32) for start in starts]
