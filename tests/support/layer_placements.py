"""Random ways for a layer to sit on a mesh and inside a `shard_map`, and the check of one."""

import contextlib
import dataclasses
import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

import jax_overlap
from layer_support import FLAVOURS, as_function, integers, make_mesh, with_gradients
from op_support import assert_trees_equal, put, stand_in_group

_WITHIN = {
    "remat": lambda f: jax.checkpoint(f, policy=jax_overlap.checkpoint_policy),
    "scan": lambda f: lambda x, *rest: jax.lax.map(lambda v: f(v, *rest), jnp.stack([x, x]))[1],
    "vmap": lambda f: lambda x, *rest: jax.vmap(lambda v: f(v, *rest))(jnp.stack([x, x]))[1],
}


@dataclasses.dataclass(frozen=True)
class Placement:
    """`kernel` and `tokens` give, for each dimension, its mesh axes from major to minor."""

    sizes: dict
    collective: str | None
    kernel: tuple
    tokens: tuple
    manual: tuple = ()
    """The axes of the enclosing `shard_map`. Along "pp", each stage has operands of its own."""
    kind: str = "auto"
    check_vma: bool = True
    flavour: str = "nnx"
    tensor: tuple = ("tp",)
    contract: int = 1
    given: tuple = ("kernel_spec", "activation_spec")
    group: bool = False
    within: str | None = None
    """What lies between the `shard_map` and the layer: a key of `_WITHIN`."""
    dtype: str = "float32"
    grad_inside: bool = False

    def _entries(self):
        """Those of y, x, the kernel and the bias."""

        def tensor_part(entries):
            return tuple(tuple(a for a in axes if a in self.tensor) for axes in entries)

        inputs = tensor_part(self.kernel[: self.contract])
        outputs = tensor_part(self.kernel[self.contract :])
        whole = tuple(tuple(a for a in axes if a not in self.tensor) for axes in self.tokens)
        x, y = (whole, self.tokens) if any(inputs) else (self.tokens, whole)
        return y + outputs, x + inputs, self.kernel, outputs

    def layer(self):
        specs = {"kernel_spec": _spec(self.kernel), "activation_spec": _spec(self.tokens)}
        features = (8,) * self.contract, (8,) * (len(self.kernel) - self.contract)
        layer = as_function(
            self.flavour,
            *(features if len(self.kernel) > 2 else (8, 8)),
            axis_name=self.tensor,
            collective=self.collective,
            dtype=jnp.dtype(self.dtype),
            **{name: specs[name] for name in self.given},
        )
        return _WITHIN[self.within](layer) if self.within else layer

    def _step(self, mesh, y_spec, *in_specs):
        """The function of dy, x, the kernel and the bias that gives y and the gradients."""
        layer = self.layer()

        def mapped(f, in_specs, out_specs):
            manual = dict(axis_names=set(self.manual), check_vma=self.check_vma)
            return jax.shard_map(f, in_specs=in_specs, out_specs=out_specs, **manual)

        def stage(*operands):
            return layer(*(operand[0] for operand in operands))[None]

        def step(f, dy, *operands):
            def typed_like_dy(*operands):
                y = f(*operands)
                return jax.reshard(y, jax.typeof(dy).sharding) if mesh.explicit_axes else y

            return with_gradients(typed_like_dy)(dy, *operands)

        if not self.manual:
            return functools.partial(step, stage)
        if self.grad_inside:
            return mapped(functools.partial(step, stage), *[(y_spec, *in_specs)] * 2)
        return functools.partial(step, mapped(stage, in_specs, y_spec))

    def check(self):
        """The result and the three gradients must equal those of the stock layer."""
        mesh = make_mesh(self.kind, **self.sizes)
        stages = ("pp",) if "pp" in self.manual else ()
        count = math.prod(self.sizes[axis] for axis in stages)
        values, arrays, specs = [], [], []
        for seed, entries in enumerate(self._entries()):
            values.append(integers(seed, count, *(8,) * len(entries)))
            # A shard_map takes its own axes as the major ones.
            stored = [sorted(axes, key=lambda a: a not in self.manual) for axes in entries]
            arrays.append(put(mesh, values[-1], _spec([stages, *stored]), np.float32))
            specs.append(_spec([a for a in axes if a in self.manual] for axes in (stages, *stored)))
        group = stand_in_group(mesh, self.tensor) if self.group else contextlib.nullcontext()
        with jax.set_mesh(mesh), group:
            found = jax.jit(self._step(mesh, *specs))(*arrays)
        assert_trees_equal(found, _stock(self.contract, len(self.kernel))(*values))


def _spec(entries):
    return P(*(tuple(axes) or None for axes in entries))


@functools.cache
def _stock(contract, ndim):
    axis, outputs = tuple(range(-contract, 0)), (8,) * (ndim - contract)
    layer = nnx.LinearGeneral((8,) * contract, outputs, axis=axis, rngs=nnx.Rngs(0))
    structure = jax.tree.structure(layer)

    def stock(x, kernel, bias):
        return jax.tree.unflatten(structure, [bias, kernel])(x)

    return jax.jit(jax.vmap(with_gradients(stock)))


def draw(seed):
    """Most placements follow the layers' rules, and a few break one."""
    rng = random.Random(seed)

    def chance(p):
        return rng.random() < p

    def shuffled(items):
        return rng.sample(list(items), len(items))

    tensor = tuple(shuffled(["tp", "tq"])) if chance(0.2) else ("tp",)
    others = rng.sample(["a", "b", "pp"], rng.choice([1, 2, 2, 3]))
    sizes = {}
    for axis in (*tensor, *others):
        sizes[axis] = min(rng.choice([1, 2, 2, 2, 2, 4]), 8 // math.prod(sizes.values()))
    sizes = {axis: sizes[axis] for axis in shuffled(sizes)}
    manual = [axis for axis in others if chance(0.6)]
    if chance(0.3):
        manual += tensor if chance(0.9) else tensor[:1]

    collective = rng.choice(["all_gather", "reduce_scatter"] * 2 + ["all_reduce", None])
    contract, ndim = rng.choice([(1, 2)] * 4 + [(1, 3), (2, 3)])
    kernel, tokens = [()] * ndim, [(), ()]
    splittable = range(contract, ndim) if collective in ("all_gather", None) else range(contract)
    kernel[rng.choice(splittable)] = tensor
    if collective in ("all_gather", "reduce_scatter"):
        tokens[int(chance(0.8))] = tensor
    for axis in others:
        if axis != "pp" and chance(0.7):
            dim = rng.randrange(ndim)
            kernel[dim] = (*kernel[dim], axis) if chance(0.93) else (axis, *kernel[dim])
        if axis != "pp" and chance(0.7):
            dim = rng.randrange(2)
            tokens[dim] = (axis, *tokens[dim]) if chance(0.95) else (*tokens[dim], axis)

    flavour = rng.choice(FLAVOURS)
    split = set(sum(kernel, ())) & set(manual)
    if split and flavour.endswith("hook"):
        # Of the stock layers, only nnx.Linear takes a shard of its parameters.
        flavour = "nnx_hook" if ndim == 2 else flavour.removesuffix("_hook")
    # A shard does not show how it was cut, so there the specs must be given.
    given = ["kernel_spec"] if split or chance(0.7) else []
    given += ["activation_spec"] if set(tensor) & set(manual) or chance(0.8) else []
    check_vma = chance(0.6)
    return Placement(
        sizes,
        collective,
        tuple(kernel),
        tuple(tokens),
        tuple(manual),
        kind=rng.choice(["auto", "auto", "explicit", "explicit", "mixed"]),
        check_vma=check_vma,
        flavour=flavour,
        tensor=tensor,
        contract=contract,
        given=tuple(given),
        group=chance(0.5),
        within=rng.choice(list(_WITHIN)) if chance(0.4) else None,
        dtype=rng.choice(["float32", "bfloat16"]),
        # Without check_vma, JAX leaves the sums of such gradients to the caller.
        grad_inside=check_vma and chance(0.3),
    )
