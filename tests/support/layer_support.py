"""What the tests of the layers share: one way to build every flavour, and a reader of HLO."""

import math
import re

import flax.linen as nn
import jax
import numpy as np
from flax import nnx
from jax.sharding import AxisType

import jax_overlap
import op_support

FLAVOURS = ("nnx", "linen", "nnx_hook", "linen_hook")
_OURS = ("axis_name", "collective", "activation_spec", "kernel_spec", "mesh", "engine", "quantize")


def make_mesh(kind, **sizes):
    """A "mixed" mesh has its first axis Auto and the others Explicit."""
    mesh = op_support.make_mesh(AxisType.Auto if kind == "auto" else AxisType.Explicit, **sizes)
    if kind == "mixed":
        return mesh.update(axis_types=(AxisType.Auto, *mesh.axis_types[1:]))
    return mesh


def integers(seed, *shape):
    """Every sum of these in the tests is exact, also in bfloat16."""
    return op_support.small_integers(np.random.default_rng(seed), shape)


def as_function(flavour, inputs, outputs, **arguments):
    """A layer as `f(x, kernel, bias)`. Tuples of features select the general layers."""
    general = isinstance(inputs, tuple)
    arguments = {"axis_name": "tp", **arguments}
    if general:
        arguments.setdefault("axis", tuple(range(-len(inputs), 0)))
    if flavour.endswith("hook"):
        ours = {name: arguments.pop(name) for name in _OURS if name in arguments}
        arguments["dot_general"] = jax_overlap.dot_general(**ours)
    if flavour.startswith("linen"):
        module = nn if flavour.endswith("hook") else jax_overlap.linen
        layer = (module.DenseGeneral if general else module.Dense)(outputs, **arguments)
        return lambda x, kernel, bias: layer.apply({"params": {"kernel": kernel, "bias": bias}}, x)
    module = nnx if flavour.endswith("hook") else jax_overlap.nnx
    layer = (module.LinearGeneral if general else module.Linear)(
        inputs, outputs, rngs=nnx.Rngs(0), **arguments
    )
    structure = jax.tree.structure(layer)
    return lambda x, kernel, bias: jax.tree.unflatten(structure, [bias, kernel])(x)


def with_gradients(f):
    def both(dy, *operands):
        y, pullback = jax.vjp(f, *operands)
        return y, *pullback(dy.astype(y.dtype))

    return both


def reference(dy, x, kernel, bias):
    """The result of `x @ kernel + bias`, and its three gradients."""
    contract = kernel.ndim - bias.ndim
    rows = tuple(range(x.ndim - contract))
    features = range(len(rows), dy.ndim), range(contract, kernel.ndim)
    return (
        np.tensordot(x, kernel, contract) + bias,
        np.tensordot(dy, kernel, features),
        np.tensordot(x, dy, (rows, rows)),
        dy.sum(rows),
    )


def collectives(compiled):
    """`(kind, elements)` for each result of each collective, after XLA's partitioner has run."""
    kinds = (
        "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute|collective-broadcast"
    )
    found = []
    for results, kind in re.findall(rf" = (.*?) ({kinds})(?:-start)?\(", compiled.as_text()):
        for dims in re.findall(r"\w+\[([\d,]*)\]", results):
            found.append((kind, math.prod(int(n) for n in dims.split(",") if n)))
    return sorted(found)
