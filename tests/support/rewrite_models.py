"""Small language models that know nothing of jax_overlap, for meshes with an axis "tp".

Each returns a function and its arguments, as arrays' shapes and specs.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

BATCH, TOKENS, WIDTH, HEADS, HEAD, HIDDEN, LAYERS = 4, 128, 128, 8, 16, 256, 2
VOCABULARY = 512


class Array(NamedTuple):
    shape: tuple[int, ...]
    spec: P


def _place(mesh, x, *spec):
    sharding = NamedSharding(jax.sharding.get_abstract_mesh(), P(*spec))
    if AxisType.Explicit in mesh.axis_types:
        return jax.reshard(x, sharding)
    return lax.with_sharding_constraint(x, sharding)


def _batch(mesh):
    return "dp" if "dp" in mesh.shape else None


def _weights(mesh, kv_heads=HEADS):
    fsdp, kv = _batch(mesh), "tp" if kv_heads % mesh.shape["tp"] == 0 else None
    columns = {"q": (HEADS * HEAD, "tp"), "k": (kv_heads * HEAD, kv), "v": (kv_heads * HEAD, kv)}
    columns |= {"gate": (HIDDEN, "tp"), "up": (HIDDEN, "tp")}
    rows = {"out": HEADS * HEAD, "down": HIDDEN}
    return {name: Array((WIDTH, n), P(fsdp, axis)) for name, (n, axis) in columns.items()} | {
        name: Array((k, WIDTH), P("tp", fsdp)) for name, k in rows.items()
    }


def _rotated(y):
    """By angles that grow with the position."""
    angles = jnp.arange(y.shape[1])[:, None, None] / 2 ** jnp.arange(HEAD // 2)
    cos, sin = (fn(angles).astype(y.dtype) for fn in (jnp.cos, jnp.sin))
    a, b = jnp.split(y, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _block(mesh, x, dense, narrow, rotary=False):
    """`dense(name, x, spec)` multiplies by a weight. `narrow` shards x between the matmuls."""
    batch, context = _batch(mesh), "cp" if "cp" in mesh.shape else None
    wide = batch, context, "tp"

    def normed(x):
        y = x * lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + 1)
        y = _place(mesh, y.astype(x.dtype), *narrow)
        return y, _place(mesh, y, batch, context, None)

    def rotated_heads(name, own):
        """As in MaxText, each rank projects and rotates its own tokens."""
        y = _rotated(dense(name, own, narrow).reshape(*x.shape[:2], -1, HEAD))
        return _place(mesh, _place(mesh, y, *narrow), batch, None, "tp", None)

    def heads(name, h, positions):
        y = dense(name, h, wide if name == "q" else None)
        y = y.reshape(*y.shape[:2], -1, HEAD)
        if y.shape[2] < mesh.shape["tp"]:
            y = jnp.repeat(_place(mesh, y, batch, positions), HEADS // y.shape[2], 2)
        return _place(mesh, y, batch, positions, "tp", None)

    own, h = normed(x)
    q, k, v = heads("q", h, context), heads("k", h, None), heads("v", h, None)
    if rotary:
        q, k = rotated_heads("q", own), rotated_heads("k", own)
    attended = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)
    x = x + dense("out", _place(mesh, attended.reshape(*x.shape[:2], -1), *wide), narrow)
    _, h = normed(x)
    h = _place(mesh, jax.nn.silu(dense("gate", h, wide)) * dense("up", h, wide), *wide)
    return x + dense("down", h, narrow)


def _einsum(mesh, weights, name, x, spec):
    w, explicit = weights[name].astype(x.dtype), AxisType.Explicit in mesh.axis_types
    if explicit:
        w = _place(
            mesh,
            w,
            *(axis if axis == "tp" else None for axis in jax.typeof(w).sharding.spec),
        )
    y = jnp.einsum("btd,dn->btn", x, w, out_sharding=P(*spec) if explicit and spec else None)
    return _place(mesh, y, *spec) if spec else y


def _linen(mesh, weights, name, x, spec):
    layer = linen.Dense(weights[name].shape[1], use_bias=False, dtype=x.dtype)
    y = layer.apply({"params": {"kernel": weights[name]}}, x)
    return _place(mesh, y, *spec) if spec else y


def _nnx(mesh, weights, name, x, spec, wrap=lambda layer, x: layer):
    layer = nnx.Linear(*weights[name].shape, use_bias=False, dtype=x.dtype, rngs=nnx.Rngs(0))
    layer.kernel = nnx.Param(weights[name])
    y = wrap(layer, x)(x)
    return _place(mesh, y, *spec) if spec else y


def _lora(mesh, weights, name, x, spec):
    import qwix

    def adapted(layer, x):
        provider = qwix.LoraProvider(module_path=".*", rank=8, alpha=8.0)
        layer = qwix.apply_lora_to_model(layer, provider, x, rngs=nnx.Rngs(0))
        for part in "ab":
            setattr(layer, f"kernel_lora_{part}", nnx.LoRAParam(weights[f"{name}_{part}"]))
        return layer

    return _nnx(mesh, weights, name, x, spec, adapted)


def _gradient(apply, mesh, weights, dtype, narrow, tokens=TOKENS):
    def loss(weights, x):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jnp.square(apply(weights, x.astype(dtype)).astype(jnp.float32)).mean()

    x = Array((BATCH, tokens, WIDTH), P(*narrow))
    return jax.value_and_grad(loss), (weights, x)


def _stacked(weights, *leading):
    return {
        name: Array(
            (*(size for size, _ in leading), *a.shape), P(*(s for _, s in leading), *a.spec)
        )
        for name, a in weights.items()
    }


def training(mesh, dtype, dense=_einsum, kv_heads=HEADS, scanned=False, hidden=False, rotary=False):
    tokens = ("cp", "tp") if "cp" in mesh.shape else "tp"
    narrow = (_batch(mesh), None, "tp") if hidden else (_batch(mesh), tokens, None)

    def layer(x, weights):
        return _block(mesh, x, functools.partial(dense, mesh, weights), narrow, rotary)

    weights = _weights(mesh, kv_heads)
    if dense is _lora:
        for name, ((k, n), spec) in list(weights.items()):
            weights[f"{name}_a"] = Array((k, 8), P(spec[0]))
            weights[f"{name}_b"] = Array((8, n), P(None, spec[1]))
    if not scanned:
        return _gradient(
            lambda ws, x: functools.reduce(layer, ws, x), mesh, [weights] * LAYERS, dtype, narrow
        )

    def apply(weights, x):
        return lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w), None), x, weights)[0]

    return _gradient(apply, mesh, _stacked(weights, (LAYERS, None)), dtype, narrow)


def float32_head(mesh, dtype):
    """The logits are float32, and so are the operands of their matmul's gradients."""
    narrow = "dp", "tp", None

    def apply(weights, x):
        x = _block(mesh, x, functools.partial(_einsum, mesh, weights), narrow)
        x = _place(mesh, _place(mesh, x, *narrow), "dp", None, None)
        logits = jnp.dot(x, weights["head"].astype(x.dtype), preferred_element_type=jnp.float32)
        return jax.nn.log_softmax(_place(mesh, logits, "dp", None, "tp"))

    weights = _weights(mesh) | {"head": Array((WIDTH, VOCABULARY), P("dp", "tp"))}
    # The pipelined engine, which alone takes float32 operands, wants each rank's rows in long runs.
    return _gradient(apply, mesh, weights, dtype, narrow, tokens=4 * TOKENS)


def pipeline(mesh, dtype):
    """Each stage is manual over "pp", and hands its result to the next."""
    stages, narrow = mesh.shape["pp"], (None, "tp", None)

    @jax.shard_map(in_specs=(P("pp"), P()), out_specs=P(), axis_names={"pp"})
    def apply(weights, x):
        dense = functools.partial(_einsum, mesh, {name: w[0] for name, w in weights.items()})

        def turn(x, _):
            y = _block(mesh, x, dense, narrow)
            return lax.ppermute(y, "pp", [(i, (i + 1) % stages) for i in range(stages)]), None

        y = lax.scan(turn, lax.pcast(x, "pp", to="varying"), length=stages)[0]
        return lax.psum(y.astype(jnp.float32) * (lax.axis_index("pp") == 0), "pp")

    return _gradient(apply, mesh, _stacked(_weights(mesh), (stages, "pp")), dtype, narrow)


def decoding(mesh, dtype):
    def generate(weights, x):
        def step(_, x):
            dense = functools.partial(_einsum, mesh, weights)
            return _block(mesh, x, dense, (_batch(mesh), None, None)) / 2

        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return lax.fori_loop(0, 3, step, x.astype(dtype))

    return generate, (_weights(mesh), Array((BATCH, 8, WIDTH), P(_batch(mesh))))


# By name: the model, the mesh's other axis, and the kind of its axes.
MODELS = {
    "einsum": (functools.partial(training, scanned=True), "dp", AxisType.Auto),
    "explicit": (training, "dp", AxisType.Explicit),
    "linen": (functools.partial(training, dense=_linen), "dp", AxisType.Auto),
    "nnx": (functools.partial(training, dense=_nnx), "dp", AxisType.Auto),
    "few_kv_heads": (functools.partial(training, kv_heads=1), "dp", AxisType.Auto),
    "hidden": (functools.partial(training, scanned=True, hidden=True), "dp", AxisType.Auto),
    "rotary": (functools.partial(training, scanned=True, rotary=True), "dp", AxisType.Auto),
    "float32_head": (float32_head, "dp", AxisType.Auto),
    "context": (training, "cp", AxisType.Auto),
    "pipeline": (pipeline, "pp", AxisType.Auto),
    "lora": (functools.partial(training, dense=_lora), "dp", AxisType.Auto),
    "decoding": (decoding, "dp", AxisType.Auto),
}


def build(name, devices, dtype=jnp.bfloat16):
    """The mesh, the jitted function, and a tree of `ShapeDtypeStruct`s with shardings."""
    model, other, kind = MODELS[name]
    mesh = jax.make_mesh((2, len(devices) // 2), (other, "tp"), (kind,) * 2, devices=devices)
    fn, arrays = model(mesh, dtype)

    def abstract(array):
        return jax.ShapeDtypeStruct(
            array.shape, jnp.bfloat16, sharding=NamedSharding(mesh, array.spec)
        )

    return mesh, jax.jit(fn), jax.tree.map(abstract, arrays, is_leaf=lambda a: type(a) is Array)
