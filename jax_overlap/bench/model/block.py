"""A Llama block with tensor and sequence parallelism, on Flax's layers or on ours.

The mesh's one axis is Auto, because XLA's own overlap is a choice of its partitioner. Training
takes `[1, tokens, hidden]`, so that a rank's tokens are contiguous, as NCCL wants them. Decoding
takes `[batch, 1, hidden]` on every rank.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_overlap._base.compat import flax_import_error
from jax_overlap.bench.model.sizes import Model, Workload

try:
    from flax import linen as nn

    from jax_overlap import linen as ours
except ImportError as error:
    raise flax_import_error("--model", error) from error

AXIS = "tensor"
DTYPE = jnp.bfloat16

_ROPE_THETA = 500_000.0
_BY_TOKEN = P(None, AXIS, None)
_BY_FEATURE = P(None, None, AXIS)

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    engine: str | None = None
    """None takes Flax's own layers."""
    shares_gathers: bool = False
    """Left alone, XLA gathers for each matmul anew. It overlaps only gathers of its own making."""


class Block(nn.Module):
    model: Model
    mesh: Mesh
    variant: Variant

    @nn.compact
    def __call__(self, x: jax.Array, attend: Attend) -> jax.Array:
        model = self.model
        kv = model.kv_heads * model.head_size
        normed = nn.RMSNorm(dtype=DTYPE, name="attention_norm")(x)
        q, k, v = self._up(normed, q=model.heads * model.head_size, k=kv, v=kv)
        x += self._down(self._place(attend(q, k, v), _BY_FEATURE), "o")
        normed = nn.RMSNorm(dtype=DTYPE, name="mlp_norm")(x)
        gate, up = self._up(normed, gate=model.mlp, up=model.mlp)
        return x + self._down(nn.silu(gate) * up, "down")

    def _up(self, x: jax.Array, **features: int) -> list[jax.Array]:
        x = self._whole(self._place_tokens(x))
        layers = [self._dense(name, size, "all_gather") for name, size in features.items()]
        ys = ours.apply_shared(layers, x) if self.variant.engine else [layer(x) for layer in layers]
        return [self._place(y, _BY_FEATURE) for y in ys]

    def _down(self, x: jax.Array, name: str) -> jax.Array:
        y = self._dense(name, self.model.hidden, "reduce_scatter")(x)
        return self._place_tokens(self._whole(y))

    def _whole(self, x: jax.Array) -> jax.Array:
        """Every token on every rank, for the value and for its gradient."""
        return self._place(x, P()) if self.variant.shares_gathers else x

    def _dense(self, name: str, features: int, collective: str) -> Any:
        stock: dict[str, Any] = {"name": name, "use_bias": False, "dtype": DTYPE}
        if not self.variant.engine:
            return nn.Dense(features, **stock)
        return ours.Dense(
            features,
            axis_name=AXIS,
            collective=collective,
            axis=1,
            mesh=self.mesh,
            engine=self.variant.engine,
            **stock,
        )

    def _place_tokens(self, x: jax.Array) -> jax.Array:
        return self._place(x, P() if x.shape[1] == 1 else _BY_TOKEN)

    def _place(self, x: jax.Array, spec: P) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))


@dataclasses.dataclass(frozen=True)
class Steps:
    """The two functions to time, and the types of their arguments."""

    model: Model
    work: Workload
    mesh: Mesh

    def train(self, variant: Variant, blocks: Sequence[Any], x: Any, dy: jax.Array) -> Any:
        """The forward and backward passes of one block."""
        (weights,) = blocks

        def forward(weights: Any, x: jax.Array) -> Any:
            block = Block(self.model, self.mesh, variant)
            return block.apply({"params": weights}, x, self._attend_causally)

        y, backward = jax.vjp(forward, weights, x)
        dw, dx = backward(dy)
        return {"y": y, "dx": dx, "dw": dw}

    def decode(self, variant: Variant, blocks: Sequence[Any], x: Any) -> Any:
        """One new token of each sequence, through blocks with weights and a cache of their own."""
        for weights, cache in blocks:
            attend = functools.partial(self._attend_to_cache, *cache)
            x = Block(self.model, self.mesh, variant).apply({"params": weights}, x, attend)
        return {"y": x}

    def weights_type(self) -> dict[str, Any]:
        model = self.model
        q, kv = model.heads * model.head_size, model.kv_heads * model.head_size
        ups = {"q": q, "k": kv, "v": kv, "gate": model.mlp, "up": model.mlp}
        kernels = {n: self._type((model.hidden, size), P(None, AXIS)) for n, size in ups.items()}
        for name, size in ("o", q), ("down", model.mlp):
            kernels[name] = self._type((size, model.hidden), P(AXIS))
        scale = {"scale": self._type((model.hidden,), P())}
        weights = {name: {"kernel": kernel} for name, kernel in kernels.items()}
        return weights | {"attention_norm": scale, "mlp_norm": scale}

    def tokens_type(self) -> jax.ShapeDtypeStruct:
        return self._type((1, self.work.batch * self.work.sequence, self.model.hidden), _BY_TOKEN)

    def new_tokens_type(self) -> jax.ShapeDtypeStruct:
        return self._type((self.work.decode_batch, 1, self.model.hidden), P())

    def cache_type(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        model, work = self.model, self.work
        shape = work.decode_batch, model.kv_heads, work.sequence, model.head_size
        return (self._type(shape, P(None, AXIS)),) * 2

    def _type(self, shape: tuple[int, ...], spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, DTYPE, sharding=NamedSharding(self.mesh, spec))

    def _attend_causally(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        leading = self.work.batch, self.work.sequence
        queries, keys, values = (y.reshape(*leading, -1, self.model.head_size) for y in (q, k, v))
        positions = jnp.arange(self.work.sequence)[None, :, None, None]
        queries, keys = _rotate(queries, positions), _rotate(keys, positions)
        return jax.nn.dot_product_attention(queries, keys, values, is_causal=True).reshape(q.shape)

    def _attend_to_cache(
        self, keys: jax.Array, values: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array
    ) -> jax.Array:
        """Attends to the cache and to the new token. The cache stays as it is for the next call."""
        size = self.model.head_size
        query, key, value = (y.reshape(len(y), self.model.kv_heads, -1, size) for y in (q, k, v))
        position = jnp.full((1, 1, 1, 1), self.work.sequence)
        query, key = _rotate(query, position), _rotate(key, position)
        scores = [
            jnp.einsum("bgqd,bgtd->bgqt", query, each, preferred_element_type=jnp.float32)
            for each in (keys, key)
        ]
        shares = jax.nn.softmax(jnp.concatenate(scores, axis=-1) / size**0.5).astype(DTYPE)
        past = jnp.einsum("bgqt,bgtd->bgqd", shares[..., :-1], values)
        return (past + shares[..., -1:] * value).reshape(q.shape)


def draw(types: Any, seed: jax.Array) -> Any:
    """Random arrays of these types. A matrix is a kernel, scaled to keep its input's variance."""
    leaves, tree = jax.tree.flatten(types)
    arrays = []
    for key, leaf in zip(jax.random.split(jax.random.key(seed), len(leaves)), leaves, strict=True):
        noise = jax.random.uniform(key, leaf.shape, jnp.float32, -(3**0.5), 3**0.5)
        arrays.append((noise * (leaf.shape[0] ** -0.5 if leaf.ndim == 2 else 1)).astype(DTYPE))
    return jax.tree.unflatten(tree, arrays)


def _rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """The rotary embedding of an array of four dimensions."""
    size = x.shape[-1]
    frequencies = (_ROPE_THETA ** -(np.arange(0, size, 2) / size)).astype(np.float32)
    angles = positions * frequencies[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
