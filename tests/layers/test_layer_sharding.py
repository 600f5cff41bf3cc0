"""The layers give exact numbers, with no collective but the expected ones, on every layout."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from layer_support import (
    FLAVOURS,
    as_function,
    collectives,
    integers,
    make_mesh,
    reference,
    with_gradients,
)
from op_support import (
    assert_trees_equal,
    count_calls,
    cuda_text,
    put,
    stand_in_group,
    xla_collectives,
)

pytestmark = pytest.mark.filterwarnings("ignore::jax_overlap.FallbackWarning")

COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", None)
B, S, K, N = 4, 12, 32, 96

# The mesh, the axes of the batch and of the sequence, and the axis that only stores the kernel.
LAYOUTS = {
    "data": (dict(data=2, tp=4), "data", (), None),
    "fsdp_cp": (dict(fsdp=2, cp=2, tp=2), "fsdp", ("cp",), "fsdp"),
}


class Case:
    def __init__(self, kind, layout, collective, batch=B, sequence=S, hidden=False):
        sizes, rows, context, self.store = LAYOUTS[layout]
        self.mesh, self.collective = make_mesh(kind, **sizes), collective
        self.column = collective in ("all_gather", None)
        whole = P(rows, context or None)
        split = P(rows, (*context, "tp"))
        self.activation = split if collective in ("all_gather", "reduce_scatter") else whole
        self.kernel = P(self.store, "tp") if self.column else P("tp", self.store)
        outside, inside = P(*self.activation, None), P(*whole, "tp")
        if hidden:
            self.activation = outside = inside
        if batch == sequence == 1:
            outside, inside = P(None, None, None), P(None, None, "tp")
        x, y = (outside, inside) if self.column else (inside, outside)
        self.specs = y, x, self.kernel, P("tp") if self.column else P(None)
        shapes = (batch, sequence, N), (batch, sequence, K), (K, N), (N,)
        self.values = [integers(seed, *shape) for seed, shape in enumerate(shapes)]
        self.shardings = tuple(NamedSharding(self.mesh, spec) for spec in self.specs)
        self.arrays = jax.device_put(self.values, list(self.shardings))
        self.given = dict(activation_spec=self.activation, kernel_spec=self.kernel)

    def layer(self, flavour, **arguments):
        return as_function(flavour, K, N, collective=self.collective, **arguments)

    def check(self, f):
        """Checks the numbers, and returns the collectives of the forward and backward pass."""
        step = (
            jax.jit(with_gradients(f), out_shardings=self.shardings).lower(*self.arrays).compile()
        )
        assert_trees_equal(step(*self.arrays), reference(*self.values))
        return collectives(step)

    def expected(self):
        """What tensor, data and FSDP parallelism have to exchange, with each result's size."""
        ranks = self.mesh.shape["tp"]
        tokens = B * S * ranks // self.mesh.size
        kernel, bias = K * N // ranks, N // ranks if self.column else N
        tensor = {
            "all_gather": [("all-gather", tokens * K), ("reduce-scatter", tokens * K // ranks)],
            "reduce_scatter": [("reduce-scatter", tokens * N // ranks), ("all-gather", tokens * N)],
            "all_reduce": [("all-reduce", tokens * N)],
            None: [("all-reduce", tokens * K)],
        }[self.collective]
        gradients = [("all-reduce", kernel), ("all-reduce", bias)]
        stored = [("all-gather", kernel), ("reduce-scatter", kernel // 2)] if self.store else []
        return sorted(tensor + gradients + stored)


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.parametrize("flavour", ["nnx", "linen"])
def test_global_arrays(flavour, kind, layout, collective):
    case = Case(kind, layout, collective)
    with jax.set_mesh(case.mesh):
        layer = case.layer(flavour, dtype=jnp.bfloat16, **(case.given if kind == "auto" else {}))
        assert case.check(layer) == case.expected()


@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter"])
@pytest.mark.parametrize("kind", ["explicit", "auto", "mixed"])
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_general_layers_and_hooks(flavour, kind, collective):
    case = Case(kind, "data", collective)
    inputs, outputs = ((K,), (4, N // 4)) if case.column else ((4, K // 4), (N,))
    with jax.set_mesh(case.mesh):
        general = as_function(
            flavour, inputs, outputs, collective=collective, activation_spec=case.activation
        )

        def layer(x, kernel, bias):
            x, kernel = x.reshape(B, S, *inputs), kernel.reshape(inputs + outputs)
            return general(x, kernel, bias.reshape(outputs)).reshape(B, S, N)

        found = case.check(layer)
    # A stock layer adds the bias itself, and XLA may sum its gradient one mesh axis at a time.
    if flavour.endswith("hook") and found.count(("all-reduce", N)) == 2:
        found.remove(("all-reduce", N))
    assert found == case.expected()


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize(("flavour", "check_vma"), [("nnx", True), ("linen", True), ("nnx", False)])
def test_local_shards_inside_shard_map(flavour, check_vma, collective):
    case = Case("explicit", "fsdp_cp", collective)
    with jax.set_mesh(case.mesh):
        layer = case.layer(flavour, dtype=jnp.bfloat16, **case.given)
        found = case.check(
            jax.shard_map(
                layer, in_specs=case.specs[1:], out_specs=case.specs[0], check_vma=check_vma
            )
        )
    assert not check_vma or found == case.expected()


@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter"])
@pytest.mark.parametrize(("kind", "remat"), [("explicit", False), ("auto", False), ("auto", True)])
def test_inside_a_shard_map_over_other_axes(kind, remat, collective):
    case = Case(kind, "data", collective)
    with jax.set_mesh(case.mesh), stand_in_group(case.mesh):
        layer = case.layer("nnx", dtype=jnp.bfloat16, **case.given)
        if remat:
            layer = jax.checkpoint(layer, policy=jax_overlap.checkpoint_policy)
        mapped = jax.shard_map(
            layer, in_specs=(P("data"), P(), P()), out_specs=P("data"), axis_names={"data"}
        )
        found = set(case.check(mapped))
        if kind == "explicit" and jax.__version_info__ < (0, 11):
            # JAX itself gathers whatever crosses the edge of such a shard_map.
            found = {c for c in found if c[0] != "all-gather" or c in case.expected()}
        assert found == set(case.expected())
        assert count_calls(cuda_text(with_gradients(mapped), *case.arrays)) == 2


@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter", "all_reduce"])
@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_on_the_fused_engine_only_other_axes_are_left_to_xla(kind, collective):
    case = Case(kind, "fsdp_cp", collective)
    with jax.set_mesh(case.mesh), stand_in_group(case.mesh):
        layer = case.layer("nnx", dtype=jnp.bfloat16, engine="fused", **case.given)
        assert case.check(layer) == case.expected()
        text = cuda_text(layer, *case.arrays[1:])
        assert (count_calls(text), xla_collectives(text)) == (1, ["all_gather"])


@pytest.mark.parametrize("collective", COLLECTIVES[:2])
@pytest.mark.parametrize(
    ("flavour", "kind"),
    [("nnx", "explicit"), ("linen", "auto"), ("nnx_hook", "auto"), ("linen", "local")],
)
def test_the_hidden_dimension_is_split_with_the_same_parameters(flavour, kind, collective):
    case = Case(kind, "fsdp_cp", collective, hidden=True)
    given = case.given
    if kind == "explicit":
        given = {} if case.column else {"axis": -1}
    with jax.set_mesh(case.mesh), stand_in_group(case.mesh):
        layer = case.layer(flavour, dtype=jnp.bfloat16, engine="fused", **given)
        if kind == "local":
            layer = jax.shard_map(layer, in_specs=case.specs[1:], out_specs=case.specs[0])
        found = case.check(layer)
        (call,) = jax_overlap.explain(layer, *case.arrays[1:])
    assert (call.collective, call.hidden) == (collective, True)
    assert flavour.endswith("hook") or found == case.expected()


def test_the_hidden_dimension_inside_a_shard_map_over_other_axes():
    case = Case("auto", "data", "reduce_scatter", hidden=True)
    with jax.set_mesh(case.mesh), stand_in_group(case.mesh):
        layer = case.layer("nnx", dtype=jnp.bfloat16, **case.given)
        specs = dict(in_specs=(P("data"), P(), P()), out_specs=P("data"))
        case.check(jax.shard_map(layer, axis_names={"data"}, **specs))


def test_out_sharding_chooses_the_hidden_dimension_unless_it_does_not_divide():
    with jax.set_mesh(make_mesh("explicit", data=2, tp=4)):
        x = jnp.ones((2, 1, K), out_sharding=P("data", None, "tp"))
        options = dict(axis_name="tp", collective="reduce_scatter", rngs=nnx.Rngs(0))
        even = jax_overlap.nnx.Linear(K, N, **options)
        (call,) = jax_overlap.explain(lambda x: even(x, out_sharding=P("data", None, "tp")), x)
        (odd,) = jax_overlap.explain(jax_overlap.nnx.Linear(K, 6, axis=-1, **options), x)
    assert (call.collective, call.hidden) == ("reduce_scatter", True)
    assert odd.collective == "all_reduce" and "hidden dimension (size 6)" in odd.reason


@pytest.mark.parametrize("flavour", ["nnx", "linen"])
def test_a_float32_head_takes_our_engines(flavour):
    case = Case("explicit", "data", "all_gather")
    with jax.set_mesh(case.mesh), stand_in_group(case.mesh):
        head = case.layer(flavour, dtype=jnp.bfloat16, preferred_element_type=jnp.float32)
        assert jax.eval_shape(head, *case.arrays[1:]).dtype == jnp.float32
        assert case.check(head) == case.expected()
        assert count_calls(cuda_text(with_gradients(head), *case.arrays)) == 2


@pytest.mark.parametrize("formula", ["btd,dn->btn", "btd,nd->bnt", "btd,dhq->bhtq", "td,dhq->thq"])
def test_an_einsum_gathers_the_hidden_dimension(formula):
    mesh, sizes = make_mesh("auto", tp=4), dict(b=B, t=S, d=K, h=8, q=2, n=N)
    operands = formula.split("->")[0].split(",")
    values = [integers(0, *map(sizes.get, names)) for names in operands]
    spec = P(*("tp" if name == "d" else None for name in operands[0]))
    hook = jax_overlap.dot_general(axis_name="tp", collective="all_gather", activation_spec=spec)
    f = functools.partial(jnp.einsum, formula, _dot_general=hook)
    with jax.set_mesh(mesh):
        (call,) = jax_overlap.explain(f, *values)
        assert (call.hidden, call.m) == (True, values[0].size // K)
        assert_trees_equal(jax.jit(f)(*values), np.einsum(formula, *values))


def test_fsdp_gathers_the_cast_kernel_and_sums_its_gradient_in_float32():
    case = Case("explicit", "fsdp_cp", None)
    with jax.set_mesh(case.mesh):
        layer = case.layer("nnx", dtype=jnp.bfloat16)
        text = str(jax.make_jaxpr(with_gradients(layer))(*case.arrays))
    types = {
        name: {
            line.split(":")[1].split("[")[0] for line in text.splitlines() if f"= {name}[" in line
        }
        for name in ("all_gather", "reduce_scatter", "psum_invariant")
    }
    assert types == {"all_gather": {"bf16"}, "reduce_scatter": {"f32"}, "psum_invariant": {"f32"}}


@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("collective", "substitute", "reason"),
    [
        ("all_gather", None, "a local matmul replaces all_gather"),
        (
            "reduce_scatter",
            "all_reduce",
            "all_reduce replaces reduce_scatter: axis 1 of x (size 1)",
        ),
    ],
)
def test_one_token_takes_the_substitute_and_explain_says_so(
    collective, substitute, reason, layout, kind
):
    case = Case(kind, layout, collective, batch=1, sequence=1)
    with jax.set_mesh(case.mesh):
        layer = case.layer("nnx", **(case.given if kind == "auto" else {}))
        case.check(layer)
        (call,) = jax_overlap.explain(layer, *case.arrays[1:])
        forward = collectives(jax.jit(layer).lower(*case.arrays[1:]).compile())
    assert call.collective == substitute
    assert reason in call.reason
    stored = [("all-gather", K * N // 2)] if case.store else []
    assert forward == stored + ([("all-reduce", N)] if substitute else [])


def test_an_axis_that_still_divides_keeps_its_share():
    case = Case("explicit", "fsdp_cp", "reduce_scatter")
    x = integers(0, B, 6, K)
    with jax.set_mesh(case.mesh):
        y = case.layer("nnx")(put(case.mesh, x, case.specs[1], jnp.float32), *case.arrays[2:])
    assert y.sharding.spec == P("fsdp", "cp", None)
    assert_trees_equal(y, x @ case.values[2] + case.values[3])


def test_nothing_is_substituted_inside_shard_map():
    case = Case("explicit", "data", "reduce_scatter", batch=1, sequence=1)
    with jax.set_mesh(case.mesh), pytest.raises(ValueError, match="pad it or use all_reduce"):
        mapped = jax.shard_map(case.layer("nnx"), in_specs=case.specs[1:], out_specs=P())
        jax.jit(mapped)(*case.arrays[1:])


@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.parametrize("source", ["argument", "arrays"])
def test_the_mesh_can_come_from_the_layer_or_from_the_arrays(kind, source):
    case = Case(kind, "data", "all_gather")
    mesh = case.mesh if source == "argument" else None
    layer = case.layer("linen", mesh=mesh, **case.given)
    assert case.check(layer) == case.expected()
    assert_trees_equal(layer(*case.arrays[1:]), reference(*case.values)[0])


def test_a_tuple_of_tensor_axes_among_many_of_size_one():
    mesh = make_mesh("auto", stage=1, data=2, a=2, b=2, expert=1)
    values = integers(0, B, S, N), integers(1, B, S, K), integers(2, K, N), integers(3, N)
    with jax.set_mesh(mesh):
        layer = as_function(
            "linen",
            K,
            N,
            axis_name=("b", "a"),
            collective="all_gather",
            activation_spec=P(("data", "stage"), ("b", "a", "expert")),
            kernel_spec=P("data", ("stage", "b", "a")),
        )
        assert_trees_equal(jax.jit(with_gradients(layer))(*values), reference(*values))


@pytest.mark.parametrize("batch", [B, 1])
def test_a_kernel_stored_over_two_axes_beside_the_tensor_axis(batch):
    mesh = make_mesh("auto", a=2, b=2, tp=2)
    values = integers(0, batch, S, N), integers(1, batch, S, K), integers(2, K, N), integers(3, N)
    with jax.set_mesh(mesh):
        specs = dict(activation_spec=P("a", "tp"), kernel_spec=P(None, ("tp", "b", "a")))
        layer = as_function("nnx", K, N, collective="all_gather", **specs)
        assert_trees_equal(jax.jit(with_gradients(layer))(*values), reference(*values))


@pytest.mark.parametrize("how", ["axis", "activation_spec", "out_sharding"])
def test_sequence_first(how):
    mesh = make_mesh("explicit", tp=4)
    x = integers(0, S, B, K)
    arguments = {"axis": dict(axis=-3), "activation_spec": dict(activation_spec=P("tp"))}
    with jax.set_mesh(mesh):
        layer = jax_overlap.nnx.Linear(
            K,
            N,
            axis_name="tp",
            collective="reduce_scatter",
            kernel_spec=P("tp"),
            kernel_init=lambda key, shape, dtype: jnp.asarray(integers(1, *shape)),
            rngs=nnx.Rngs(0),
            **arguments.get(how, {}),
        )
        f = jax.jit(lambda m, x: m(x, out_sharding=P("tp") if how == "out_sharding" else None))
        step = f.lower(layer, sharded := put(mesh, x, P(None, None, "tp"), jnp.float32)).compile()
        y = step(layer, sharded)
    assert y.sharding.spec == P("tp", None, None)
    assert collectives(step) == [("reduce-scatter", math.prod(y.shape) // 4)]
    assert_trees_equal(y, x @ integers(1, K, N))


def test_contracted_dimensions_need_not_be_last():
    mesh = make_mesh("explicit", tp=4)
    x, kernel, bias = integers(0, B, 4, S, 2), integers(1, 4, 2, N), integers(2, N)
    with jax.set_mesh(mesh):
        layer = as_function(
            "linen", (4, 2), (N,), axis=(1, -1), collective="reduce_scatter", sequence_axis=2
        )
        y = layer(put(mesh, x, P(None, "tp"), jnp.float32), kernel, bias)
        hook = jax_overlap.dot_general(
            axis_name="tp", collective="reduce_scatter", kernel_spec=P(None, None, "tp")
        )
        z = hook(x, kernel.T, (((1, 3), (2, 1)), ((), ())))
    assert y.sharding.spec == z.sharding.spec == P(None, "tp", None)
    assert_trees_equal((y, z + bias), (jnp.einsum("bhsd,hdn->bsn", x, kernel) + bias,) * 2)


def test_a_reduced_kernel_leaves_its_gradient_unreduced():
    case = Case("explicit", "data", "all_gather")
    dy, x, kernel, bias = case.arrays
    with jax.set_mesh(case.mesh):
        kernel = jax.reshard(kernel, P(None, "tp", reduced={"data"}))
        gradient = jax.jit(with_gradients(case.layer("nnx")))(dy, x, kernel, bias)[2]
        assert gradient.sharding.spec.unreduced == {"data"}
        assert_trees_equal(jax.reshard(gradient, P(None, "tp")), reference(*case.values)[2])


def test_vmap_and_forward_mode():
    case = Case("explicit", "fsdp_cp", "all_gather")
    _, x, kernel, bias = case.values
    with jax.set_mesh(case.mesh):
        layer = case.layer("nnx")
        twice = jax.jit(lambda x, *rest: jax.vmap(lambda v: layer(v, *rest))(jnp.stack([x, 2 * x])))
        tangent = jax.jit(lambda x, w, b: jax.jvp(lambda w: layer(x, w, b), (w,), (w,))[1])
        found = twice(*case.arrays[1:])[1], tangent(*case.arrays[1:])
    assert_trees_equal(found, (2 * x @ kernel + bias, x @ kernel))


def test_vmap_over_a_sharded_batch():
    case = Case("explicit", "data", "all_gather")
    with jax.set_mesh(case.mesh):
        y = jax.jit(jax.vmap(case.layer("nnx"), (0, None, None)))(*case.arrays[1:])
    assert_trees_equal(y, reference(*case.values)[0])


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, with_gradients])
def test_vmap_over_a_hidden_batch_warns_until_it_names_the_axis(inner):
    case = Case("auto", "data", "all_gather")
    with jax.set_mesh(case.mesh):
        layer = inner(case.layer("nnx", activation_spec=P("tp")))
        first = 0 if inner is with_gradients else 1
        arrays, in_axes = case.arrays[first:], (0, 0, None, None)[first:]
        with pytest.warns(UserWarning, match="pass spmd_axis_name='data' to vmap"):
            jax.jit(jax.vmap(layer, in_axes)).lower(*arrays)
        with warnings.catch_warnings(action="error"):
            jax.jit(layer).lower(*(a[0] for a in arrays[:-2]), *arrays[-2:])
            named = jax.jit(jax.vmap(layer, in_axes, spmd_axis_name="data"))
            step = named.lower(*arrays).compile()
        y = jax.tree.leaves(step(*arrays))[0]
    assert [n for kind, n in collectives(step) if kind == "all-gather"] == [B // 2 * S * K]
    assert_trees_equal(y, reference(*case.values)[0])


# The collective, the operands, the plain result and another, then the specs of x and the kernel.
EINSUMS = [
    ("all_gather", "btd,dhq", "bthq", "bhtq", P("data", "tp"), P(None, "tp")),
    ("all_gather", "btd,hdq", "bthq", "hqbt", P("data", "tp"), P("tp")),
    ("all_gather", "btd,nd", "btn", "bnt", P("data", "tp"), P("tp")),
    ("all_gather", "btd,hqd", "bthq", "bhtq", P("data", "tp"), P("tp")),
    ("reduce_scatter", "bthq,hqd", "btd", "tbd", P("data", None, "tp"), P("tp")),
    ("reduce_scatter", "bhtq,dhq", "btd", "bdt", P("data", "tp"), P(None, "tp")),
]


@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.parametrize("einsum", EINSUMS, ids=lambda einsum: einsum[1])
def test_the_order_of_an_einsums_result_does_not_change_the_plan(einsum, kind):
    collective, operands, plain, permuted, *specs = einsum
    mesh, sizes = make_mesh(kind, data=2, tp=4), dict(b=B, t=S, d=K, h=8, q=2, n=N)
    values = [integers(0, *map(sizes.get, names)) for names in operands.split(",")]
    arrays = [put(mesh, v, spec, jnp.float32) for v, spec in zip(values, specs, strict=True)]
    given = dict(activation_spec=P("data", "tp"), kernel_spec=specs[1]) if kind == "auto" else {}
    hook = jax_overlap.dot_general(axis_name="tp", collective=collective, **given)

    def plan(result):
        f = functools.partial(jnp.einsum, f"{operands}->{result}", _dot_general=hook)
        step = jax.jit(f).lower(*arrays).compile()
        assert_trees_equal(step(*arrays), np.einsum(f"{operands}->{result}", *values))
        return str(jax_overlap.explain(f, *arrays)), collectives(step)

    with jax.set_mesh(mesh):
        assert plan(permuted) == plan(plain)


def test_an_einsum_with_the_kernel_written_first_or_with_out_sharding():
    case = Case("explicit", "data", "all_gather")
    hook = jax_overlap.dot_general(axis_name="tp", collective="all_gather")
    (_, x, kernel, _), out = case.arrays, P("data", "tp", None)
    with jax.set_mesh(case.mesh):
        y = jnp.einsum("dn,btd->btn", kernel, x, _dot_general=hook)
        z = jnp.einsum("btd,dn->bnt", x, kernel, _dot_general=hook, out_sharding=out)
    expected = case.values[1] @ case.values[2]
    assert (y.sharding.spec, z.sharding.spec) == (P("data", None, "tp"), out)
    assert_trees_equal((y, z), (expected, expected.swapaxes(1, 2)))
