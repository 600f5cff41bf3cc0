"""The programs of a run: each step in each variant, and those that draw and compare arrays."""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._base import compat
from jax_overlap.bench.model import block
from jax_overlap.bench.model.block import Steps, Variant
from jax_overlap.bench.model.rows import DECODE, OVERLAP, REWRITE, STOCK, TRAIN, TWO_STREAMS

XLA_OVERLAP_FLAGS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_threshold_for_windowed_einsum_mib": 0,
}
# The launcher turns autotuning off there. XLA then may find no kernel for a matmul that it has
# fused for Triton.
SHARED_CARD_FLAGS = {"xla_gpu_enable_triton_gemm": False}

REWRITTEN = Variant(REWRITE, shares_gathers=True)

_COLLECTIVE = re.compile(r" (all-gather|all-reduce|reduce-scatter|collective-permute)(?:-start)?\(")


def variants(engines: Sequence[str]) -> list[Variant]:
    """Stock XLA comes first, as the reference of the others."""
    ours = [Variant("jax_overlap" if e == "auto" else f"jax_overlap {e}", e) for e in engines]
    theirs = [Variant(STOCK, shares_gathers=True), Variant(OVERLAP)]
    if jax.default_backend() == "gpu" and compat.calls_hlo_passes():
        theirs.append(Variant(TWO_STREAMS))
        ours += [REWRITTEN] * ("auto" in engines)
    return theirs + ours


@dataclasses.dataclass(frozen=True)
class Step:
    """Training or decoding. Its first argument holds the blocks, and the others the tokens."""

    name: str
    function: Callable[..., Any]
    block_type: Any
    token_types: tuple[jax.ShapeDtypeStruct, ...]
    result_types: dict[str, Any]
    blocks: int

    def lower(self, variant: Variant, shared: bool = False) -> jax.stages.Lowered:
        flags: dict[str, Any] = dict(SHARED_CARD_FLAGS) if shared else {}
        if variant.name in (OVERLAP, TWO_STREAMS):
            flags |= XLA_OVERLAP_FLAGS
            flags["xla_gpu_multi_streamed_windowed_einsum"] = variant.name == TWO_STREAMS
        return jax.jit(
            functools.partial(self.function, variant),
            out_shardings=_shardings(self.result_types),
            compiler_options=flags,
        ).lower(*self._argument_types())

    def engines(self, variant: Variant) -> list[str]:
        """Those that run the calls which exchange something."""
        function = functools.partial(self.function, variant)
        report = jax_overlap.explain(function, *self._argument_types())
        return sorted({call.engine for call in report if call.collective})

    def lower_drawing(self) -> jax.stages.Lowered:
        """From a seed to one block and the tokens."""
        types = self.block_type, self.token_types
        draw = jax.jit(functools.partial(block.draw, types), out_shardings=_shardings(types))
        return draw.lower(jax.ShapeDtypeStruct((), jnp.int32))

    def lower_comparison(self) -> jax.stages.Lowered:
        """From two results to the `worst_row` of each pair of arrays, on every device."""
        everywhere = NamedSharding(_shardings(self.token_types)[0].mesh, P())
        compare = jax.jit(functools.partial(jax.tree.map, worst_row), out_shardings=everywhere)
        return compare.lower(self.result_types, self.result_types)

    def _argument_types(self) -> tuple[Any, ...]:
        return [self.block_type] * self.blocks, *self.token_types


def steps_of(steps: Steps) -> list[Step]:
    weights, tokens, new = steps.weights_type(), steps.tokens_type(), steps.new_tokens_type()
    gradients = {"y": tokens, "dx": tokens, "dw": weights}
    cached = weights, steps.cache_type()
    return [
        Step(TRAIN, steps.train, weights, (tokens, tokens), gradients, 1),
        Step(DECODE, steps.decode, cached, (new,), {"y": new}, steps.work.decode_blocks),
    ]


def rewritten_engines(compiled: jax.stages.Compiled) -> list[str]:
    return sorted({call.engine for call in jax_overlap.explain(compiled)})


def count_collectives(compiled: jax.stages.Compiled) -> dict[str, int]:
    return dict(collections.Counter(_COLLECTIVE.findall(compiled.as_text() or "")))


def worst_row(got: jax.Array, expected: jax.Array) -> jax.Array:
    """The largest relative error of a row. That of the whole array would hide one wrong tile."""
    got, expected = got.astype(jnp.float32), expected.astype(jnp.float32)
    errors, sizes = jnp.square(got - expected).sum(-1), jnp.square(expected).sum(-1)
    # A small row still inherits the rounding of terms of the usual size.
    ratios = errors / jnp.maximum(sizes, sizes.mean())
    # NCCL's maximum may drop a NaN.
    return jnp.sqrt(jnp.where(jnp.isnan(ratios), jnp.inf, ratios).max())


def _shardings(types: Any) -> Any:
    return jax.tree.map(lambda each: each.sharding, types)
