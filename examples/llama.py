"""A Llama-style decoder with tensor and sequence parallelism, for training and for decoding.

It runs on a mesh with the Explicit axes ("data", "tensor"). Between blocks the tokens are split
over both axes. Inside a block each rank has every token, and its share of the heads and features.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

import jax_overlap
import jax_overlap.nnx

Cache = tuple[jax.Array, jax.Array]
"""Keys and values: [batch, position, key-value head, feature], stacked over the layers."""


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int = 256
    hidden: int = 128
    layers: int = 2
    heads: int = 8
    kv_heads: int = 4
    head_size: int = 16
    mlp: int = 384
    norm_epsilon: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: tuple[float, float, float, int] | None = None
    """Llama 3's factor, low- and high-frequency factors, and original context length."""
    tied_embedding: bool = False
    dtype: Any = jnp.bfloat16
    param_dtype: Any = jnp.float32
    engine: str = "auto"
    remat: bool = False
    stock: bool = False
    """Use Flax's own layers, for comparison."""
    quantize: str | None = None
    """How our layers scale their operands to multiply in FP8."""


def token_spec(shape: Sequence[int]) -> P:
    """The sharding of [batch, sequence, ...]. What a mesh axis does not divide is replicated."""
    sizes = jax.sharding.get_abstract_mesh().shape
    axes = zip(("data", "tensor"), shape, strict=False)
    return P(*(axis if length % sizes[axis] == 0 else None for axis, length in axes))


def linear(
    config: Config, inputs: int, outputs: int, collective: str, rngs: nnx.Rngs
) -> nnx.Linear:
    """This function and the next are all that differs between the stock model and ours."""
    spec = P(None, "tensor") if collective == "all_gather" else P("tensor", None)
    arguments = dict(use_bias=False, dtype=config.dtype, param_dtype=config.param_dtype, rngs=rngs)
    if config.stock:
        return nnx.Linear(inputs, outputs, kernel_metadata={"out_sharding": spec}, **arguments)
    return jax_overlap.nnx.Linear(
        inputs,
        outputs,
        axis_name="tensor",
        collective=collective,
        kernel_spec=spec,
        engine=config.engine,
        quantize=config.quantize,
        **arguments,
    )


def project_up(config: Config, layers: Sequence[Any], x: jax.Array) -> tuple[jax.Array, ...]:
    if config.stock:
        x = jax.reshard(x.astype(config.dtype), P(token_spec(x.shape)[0]))
        return tuple(layer(x) for layer in layers)
    return jax_overlap.nnx.apply_shared(layers, x)


def rotate(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    """The rotary embedding of [batch, sequence, head, feature]."""
    frequencies = config.rope_theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
    if config.rope_scaling:
        factor, low, high, context = config.rope_scaling
        kept = np.clip((context * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / factor)
    angles = positions[None, :, None, None] * frequencies.astype(np.float32)[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
    """Causal grouped-query attention. Each rank has whole groups, so nothing is exchanged."""
    batch, length, _, size = q.shape
    q = q.reshape(batch, length, k.shape[2], -1, size)
    scores = jnp.einsum("bsgqd,btgd->bgqst", q, k, preferred_element_type=jnp.float32)
    visible = jnp.arange(k.shape[1])[None, :] <= positions[:, None]
    weights = jax.nn.softmax(jnp.where(visible[None, None, None], scores / size**0.5, -jnp.inf))
    return jnp.einsum("bgqst,btgd->bsgqd", weights.astype(v.dtype), v).reshape(batch, length, -1)


def norm(config: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(
        config.hidden,
        epsilon=config.norm_epsilon,
        dtype=config.dtype,
        param_dtype=config.param_dtype,
        rngs=rngs,
    )


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        up = functools.partial(linear, config, config.hidden, collective="all_gather", rngs=rngs)
        self.attention_norm = norm(config, rngs)
        self.q = up(config.heads * config.head_size)
        self.k = up(config.kv_heads * config.head_size)
        self.v = up(config.kv_heads * config.head_size)
        self.o = linear(config, self.q.out_features, config.hidden, "reduce_scatter", rngs)
        self.mlp_norm = norm(config, rngs)
        self.gate = up(config.mlp)
        self.up = up(config.mlp)
        self.down = linear(config, config.mlp, config.hidden, "reduce_scatter", rngs)

    def __call__(
        self, x: jax.Array, positions: jax.Array, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache | None]:
        config = self.config
        tokens = token_spec(x.shape)  # The stock layers need it; ours can infer it.
        q, k, v = (
            y.reshape(*y.shape[:2], -1, config.head_size)
            for y in project_up(config, (self.q, self.k, self.v), self.attention_norm(x))
        )
        q, k = rotate(config, q, positions), rotate(config, k, positions)
        if cache is not None:
            k = jax.lax.dynamic_update_slice_in_dim(cache[0], k, positions[0], axis=1)
            v = jax.lax.dynamic_update_slice_in_dim(cache[1], v, positions[0], axis=1)
            cache = k, v
        x += self.o(attend(q, k, v, positions), out_sharding=tokens)
        gate, up = project_up(config, (self.gate, self.up), self.mlp_norm(x))
        return x + self.down(jax.nn.silu(gate) * up, out_sharding=tokens), cache


class Llama(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        ranks = jax.sharding.get_abstract_mesh().shape["tensor"]
        if config.kv_heads % ranks or config.mlp % ranks:
            raise ValueError(
                f"{ranks} tensor-parallel ranks cannot share {config.kv_heads} key-value heads "
                f"and {config.mlp} MLP features; choose a rank count that divides both"
            )
        self.config = config

        def table() -> nnx.Param[jax.Array]:
            shape = (config.vocabulary, config.hidden)
            return nnx.Param(0.02 * jax.random.normal(rngs.params(), shape, config.param_dtype))

        @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
        def stack(key: jax.Array) -> Block:
            return Block(config, nnx.Rngs(key))

        self.embedding = table()
        self.blocks = stack(jax.random.split(rngs.params(), config.layers))
        self.norm = norm(config, rngs)
        self.head = nnx.data(None if config.tied_embedding else table())

    def __call__(
        self, tokens: jax.Array, start: jax.Array | int = 0, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache | None]:
        """The logits for `tokens` [batch, sequence], whose first is at position `start`."""
        config = self.config
        positions = start + jnp.arange(tokens.shape[1])

        def layer(x: jax.Array, layer: tuple[Block, Cache | None]) -> tuple[jax.Array, Any]:
            block, cache = layer
            return block(x, positions, cache)

        if config.remat:
            layer = jax.checkpoint(layer, policy=jax_overlap.checkpoint_policy)
        x = self.embedding[...].at[tokens].get(out_sharding=token_spec(tokens.shape))
        x, cache = jax.lax.scan(layer, x.astype(config.dtype), (self.blocks, cache))
        head = (self.embedding if self.head is None else self.head)[...].astype(config.dtype)
        logits = jnp.einsum("bsh,vh->bsv", self.norm(x), head, preferred_element_type=jnp.float32)
        return logits, cache

    def empty_cache(self, batch: int, length: int) -> Cache:
        config = self.config
        shape = (config.layers, batch, length, config.kv_heads, config.head_size)
        spec = P(None, token_spec((batch,))[0], None, "tensor")
        keys, values = (jnp.zeros(shape, config.dtype, out_sharding=spec) for _ in range(2))
        return keys, values
