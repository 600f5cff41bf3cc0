"""Qwix's LoRA and quantization never pass over one of our layers in silence."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
import qwix
from flax import nnx

import jax_overlap
from layer_support import FLAVOURS, integers, make_mesh

GATHER = dict(axis_name="tp", collective="all_gather")
X = integers(0, 2, 4, 8)
LORA = dict(rank=2, alpha=1.0)
PROVIDERS = {
    "lora": lambda path: qwix.LoraProvider(module_path=path, **LORA),
    "ptq": lambda path: qwix.PtqProvider(
        [qwix.QuantizationRule(module_path=path, weight_qtype="int8")]
    ),
    "qt": lambda path: qwix.QtProvider([qwix.QtRule(module_path=path, weight_qtype="int8")]),
}


class NnxModel(nnx.Module):
    def __init__(self, flavour):
        rngs, self.shared = nnx.Rngs(0), flavour == "nnx_shared"
        if flavour == "nnx_hook":
            self.ours = nnx.Linear(8, 8, dot_general=jax_overlap.dot_general(**GATHER), rngs=rngs)
        else:
            self.ours = jax_overlap.nnx.Linear(8, 8, rngs=rngs, **GATHER)
        self.stock = nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x):
        (h,) = jax_overlap.nnx.apply_shared([self.ours], x) if self.shared else [self.ours(x)]
        return self.stock(h)


class LinenModel(nn.Module):
    flavour: str

    @nn.compact
    def __call__(self, x):
        if self.flavour == "linen_hook":
            ours = nn.Dense(8, dot_general=jax_overlap.dot_general(**GATHER), name="ours")
        else:
            ours = jax_overlap.linen.Dense(8, name="ours", **GATHER)
        return nn.Dense(8, name="stock")(ours(x))


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(make_mesh("auto", tp=2)):
        yield


def rewrite(flavour, provider):
    """The parameters of the rewritten model, and its result."""
    if flavour.startswith("nnx"):
        model = qwix.quantize_model(NnxModel(flavour), provider, X, rngs=nnx.Rngs(1))
        return nnx.to_pure_dict(nnx.state(model)), model(X)
    model = qwix.quantize_model(LinenModel(flavour), provider)
    variables = model.init(jax.random.key(0), X)
    return variables["params"], model.apply(variables, X)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("flavour", [*FLAVOURS, "nnx_shared"])
def test_a_rule_that_matches_our_layer_raises(flavour, provider):
    with pytest.raises(ValueError, match=r"Qwix cannot rewrite; use .* or change module_path"):
        rewrite(flavour, PROVIDERS[provider]("ours"))


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_lora_applies_to_the_stock_layers_beside_ours(flavour):
    rules = [qwix.QuantizationRule(module_path="ours"), qwix.LoraRule(module_path=".*", **LORA)]
    parameters, y = rewrite(flavour, qwix.LoraProvider(rules))
    ours, stock = parameters["ours"], parameters["stock"]
    assert set(ours) == {"kernel", "bias"} and set(stock) > {"kernel_lora_a", "kernel_lora_b"}
    assert jnp.allclose(y, X @ ours["kernel"] @ stock["kernel"], atol=1e-5)
