"""Wherever a layer sits, it gives stock Flax's values and gradients, or says what to change.

`JAX_OVERLAP_TEST_PLACEMENTS=1000` raises the number of random placements.
"""

import os
import re
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jax_overlap
from layer_placements import Placement, draw
from layer_support import as_function, integers, make_mesh
from op_support import assert_trees_equal

pytestmark = pytest.mark.filterwarnings("ignore::jax_overlap.FallbackWarning")

COUNT = int(os.environ.get("JAX_OVERLAP_TEST_PLACEMENTS", 25))
TP, FSDP, BOTH = ("tp",), ("fsdp",), ("tp", "fsdp")
TOKENS = (FSDP, TP)


def is_our_refusal(error):
    last = traceback.extract_tb(error.__traceback__)[-1]
    # JAX takes its own frames out of a traceback, so the last one may be ours and only call JAX.
    ours = Path(last.filename).is_relative_to(Path(jax_overlap.__file__).parent)
    remedy = re.search(r"; .*\b(kernel_spec|activation_spec|axis_name)\b", str(error))
    return ours and last.line.startswith("raise ") and remedy


@pytest.mark.timeout(300 + 5 * COUNT)
@pytest.mark.slow
def test_random_placements():
    computed = 0
    for seed in range(COUNT):
        try:
            draw(seed).check()
            computed += 1
        except Exception as error:
            if not is_our_refusal(error):
                error.add_note(f"draw({seed}) is {draw(seed)}")
                raise
    print(f"{computed} placements equal stock Flax, and {COUNT - computed} were refused")
    assert computed >= 0.75 * COUNT


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("collective", "kernel"), [("reduce_scatter", (BOTH, ())), ("all_gather", ((), BOTH))]
)
def test_an_outer_axis_that_follows_the_tensor_axis_in_kernel_spec(collective, kernel, kind):
    Placement(dict(fsdp=2, tp=4), collective, kernel, TOKENS, FSDP, kind).check()


def test_an_outer_axis_that_follows_an_inner_one_in_kernel_spec():
    kernel = (("inner", "fsdp"), TP)
    Placement(dict(inner=2, fsdp=2, tp=2), "all_gather", kernel, TOKENS, FSDP).check()


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_fsdp_under_a_shard_map_without_check_vma(kind):
    sizes = dict(fsdp=2, idle=2, tp=2)
    Placement(sizes, "all_gather", (FSDP, TP), TOKENS, FSDP, kind, check_vma=False).check()


@pytest.mark.parametrize("manual", [FSDP, BOTH])
def test_a_stored_kernel_leaves_a_repeated_input_repeated(manual):
    Placement(dict(fsdp=2, tp=2), "all_gather", (FSDP, TP), ((), TP), manual).check()


@pytest.mark.parametrize(("flavour", "check_vma"), [("nnx", False), ("nnx_hook", True)])
def test_a_shard_map_over_an_axis_of_size_one(flavour, check_vma):
    arguments = dict(manual=("stage",), check_vma=check_vma, flavour=flavour)
    Placement(dict(stage=1, tp=2), "all_gather", ((), TP), (("stage",), TP), **arguments).check()


def test_bfloat16_sums_under_a_shard_map_over_the_tensor_axis_alone():
    sizes = dict(fsdp=2, tp=2)
    Placement(sizes, "reduce_scatter", (TP, ()), TOKENS, TP, dtype="bfloat16").check()


def test_an_explicit_axis_that_shards_both_operands_of_a_local_layer():
    Placement(dict(fsdp=2, tp=2), "reduce_scatter", (TP, FSDP), TOKENS, TP, "explicit").check()


def test_a_mixed_mesh_whose_explicit_axis_shards_nothing():
    tokens = ((), ("fsdp", "tp"))
    Placement(dict(tp=2, idle=2, fsdp=2), "all_gather", ((), TP), tokens, FSDP, "mixed").check()


@pytest.fixture
def operands():
    with jax.set_mesh(make_mesh("auto", fsdp=2, idle=2, tp=2)):
        yield [jnp.float32(integers(0, *shape)) for shape in [(2, 4, 8), (8, 8), (8,)]]


def mapped_layer(axis_names, check_vma=True):
    specs = dict(kernel_spec=P("fsdp", "tp"), activation_spec=P("fsdp", "tp"))
    layer = as_function("nnx", 8, 8, collective="all_gather", **specs)
    tp = "tp" if "tp" in axis_names else None
    return jax.shard_map(
        layer,
        in_specs=(P("fsdp", tp), P("fsdp", tp), P(tp)),
        out_specs=P("fsdp", None, tp),
        axis_names=set(axis_names),
        check_vma=check_vma,
    )


def stock(x, kernel, bias):
    return x @ kernel + bias


@pytest.mark.parametrize("check_vma", [True, False])
def test_second_derivatives_under_a_shard_map(operands, check_vma):
    def second(f):
        first = jax.grad(lambda operands: (f(*operands) ** 2).sum())
        return jax.jit(jax.grad(lambda operands: sum(map(jnp.sum, first(operands)))))(operands)

    assert_trees_equal(second(mapped_layer(FSDP, check_vma)), second(stock))


def test_forward_mode_needs_the_tensor_axis_mapped(operands):
    def forward(f):
        return jax.jit(lambda operands: jax.jvp(f, operands, operands))(operands)

    with pytest.raises(TypeError, match="add axis_name to that shard_map's axis_names"):
        forward(mapped_layer(FSDP))
    assert_trees_equal(forward(mapped_layer(BOTH)), forward(stock))
