"""About how long a call takes. It is the same on every rank."""

from __future__ import annotations

from typing import NamedTuple

from jax_overlap._base.state import GroupInfo
from jax_overlap._engines.problem import Problem


class _Rates(NamedTuple):
    """What a large matmul sustains, per nanosecond."""

    flops: float
    """On operands of 16 bits."""
    memory_bytes: float
    nvlink_bytes: float


# By architecture. The H100's flops were measured, its NVLink rate is ParallelKittens' figure, and
# its memory rate is an estimate. The others are about 70% of the makers' figures.
_RATES = {
    80: _Rates(220e3, 1400, 210),
    86: _Rates(105e3, 490, 40),
    89: _Rates(250e3, 600, 40),
    90: _Rates(690e3, 2800, 340),
    100: _Rates(1570e3, 5600, 630),
    120: _Rates(350e3, 1200, 40),
}
_PCIE_BYTES = 24
_START_NS = 8000
# NCCL's all-gather of 2 MiB on 8 H100s takes 11 us at best.
_COLLECTIVE_START_NS = 11000
# How many times slower than 16 bits, by whether float32 may be multiplied as TF32.
_FLOAT32_SLOWDOWN = {True: 2, False: 15}


def nanoseconds(problem: Problem, group: GroupInfo) -> int:
    """The longer of the matmul and the transfer, since they overlap."""
    return _START_NS + round(max(_matmul_ns(problem, group), _transfer_ns(problem, group)))


def grouped_nanoseconds(matmul: Problem, exchange: Problem | None, group: GroupInfo) -> int:
    """A grouped matmul multiplies as one dense call does, and exchanges at most as another."""
    transfer = _transfer_ns(exchange, group) if exchange else 0
    return _START_NS + round(max(_matmul_ns(matmul, group), transfer))


def in_turn_nanoseconds(problem: Problem, group: GroupInfo) -> int:
    """XLA's own path: a matmul that uses the whole card, and a collective."""
    return _COLLECTIVE_START_NS + round(_matmul_ns(problem, group) + _transfer_ns(problem, group))


def repays_copying(problem: Problem, group: GroupInfo, copied_bytes: int) -> bool:
    """Whether hiding the transfer saves more than reading and writing these bytes costs."""
    return 2 * copied_bytes / _rates(group).memory_bytes < _transfer_ns(problem, group)


def _rates(group: GroupInfo) -> _Rates:
    return _RATES[max((a for a in _RATES if a <= group.architecture), default=min(_RATES))]


def _matmul_ns(problem: Problem, group: GroupInfo) -> float:
    rates = _rates(group)
    m, n, k = problem.m, sum(problem.n), sum(problem.k)
    slowdown = _FLOAT32_SLOWDOWN[problem.tf32] if problem.x.bytes == 4 else problem.x.bytes / 2
    touched = m * k * problem.x.bytes + k * n * problem.w.bytes + m * n * problem.out.bytes
    return max(2 * m * n * k * slowdown / rates.flops, touched / rates.memory_bytes)


def _transfer_ns(problem: Problem, group: GroupInfo) -> float:
    received = problem.kind.link_bytes(problem.exchanged_bytes, problem.ranks)
    return received / (
        _PCIE_BYTES if group.link in ("pcie", "host") else _rates(group).nvlink_bytes
    )
