"""Models that use no layer of ours, compiled for 8 H100s with and without `rewrite`."""

import pytest

import jax_overlap
from jax_overlap._measure.traffic import traffic
from rewrite_models import MODELS, build
from rewrite_support import QUICK, compiled_whole, needs_rewrite

pytestmark = [*needs_rewrite, pytest.mark.usefixtures("at_any_cost")]
_THIN = ("einsum", "hidden", "rotary", "decoding")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.every_jax if name in _THIN else pytest.mark.slow)
        for name in MODELS
    ],
)
def test_our_calls_carry_the_tensor_axis_and_change_no_result(name):
    mesh, fn, arguments = build(name, jax_overlap.preview_devices(8))
    stock = fn.lower(*arguments).compile(QUICK)
    with jax_overlap.initialize(mesh, "tp", rewrite=True) as group:
        found = compiled_whole(fn.lower(*arguments), QUICK)
        found.assert_same_results(mesh, tolerance=0.03)
        ours = found.compiled
    before, after = (traffic(each, group._info) for each in (stock, ours))
    memory = [each.memory_analysis().temp_size_in_bytes for each in (stock, ours)]
    print(
        f"{name}: {after.ours / after.total:.1%} in our calls, {after.total / before.total:.2f}x "
        f"the bytes, {memory[1] / memory[0]:.2f}x the memory",
        *jax_overlap.explain(ours).left,
        sep="\n",
    )
    assert before.ours == 0 and after.ours >= 0.9 * after.total
    assert after.total <= before.total and memory[1] <= 1.15 * memory[0]
