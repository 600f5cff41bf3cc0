"""Random programs compile whole under the pass, which changes none of their results.

`JAX_OVERLAP_TEST_PROGRAMS` draws more of them.
"""

import collections
import os
import random
import re

import jax
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._hlo.module import Module
from jax_overlap._rewrite import hook
from preview_support import preview_mesh
from rewrite_programs import program
from rewrite_support import QUICK, compiled_whole, needs_rewrite

pytestmark = [*needs_rewrite, pytest.mark.filterwarnings("error::jax_overlap.FallbackWarning")]
pytestmark += [pytest.mark.usefixtures("at_any_cost")]
_THIN = 4
_SEEDS = (0, 1, 2, 3, 4, 8, 11, 12, 24)
"""Between them, these have every kind of call and of near miss."""


def with_layouts_and_donation(seed, mesh, fn, arguments):
    """Some arrays get a random layout, and the first argument is donated to a result."""
    dice, sharding = random.Random(seed), NamedSharding(mesh, P(mesh.axis_names))

    def step(*arrays):
        return [-arrays[0], *fn(*arrays)]

    def draw(array):
        order = dice.sample(range(array.ndim), array.ndim)
        return Format(Layout(tuple(order if dice.randrange(3) == 0 else sorted(order))), sharding)

    arguments = [jax.ShapeDtypeStruct(*each) for each in arguments]
    inputs = [*map(draw, arguments)]
    outputs = [inputs[0], *map(draw, jax.eval_shape(fn, *arguments))]
    jitted = jax.jit(
        step, in_shardings=inputs, out_shardings=outputs, donate_argnums=0, keep_unused=True
    )
    return jitted.lower(*arguments), [each.layout.major_to_minor for each in (*inputs, *outputs)]


def check(seed):
    """Returns what the pass made of the program, and the program's near misses."""
    print(f"seed {seed}")
    mesh = preview_mesh(**[{"dp": 2, "tp": 4}, {"tp": 2, "dp": 2}][seed % 2])
    fn, arguments, missed = program(seed, mesh)
    with jax_overlap.initialize(mesh, "tp", rewrite=True):
        lowered, layouts = with_layouts_and_donation(seed, mesh, fn, arguments)
        found = compiled_whole(lowered, QUICK)
        assert (hook.run(found.before) or found.before) == found.after, "ranks could differ"
        found.assert_same_results(mesh)
    formats = jax.tree.leaves((found.compiled.input_formats, found.compiled.output_formats))
    assert [each.layout.major_to_minor for each in formats] == layouts
    assert re.search(r"input_output_alias=\{ \{0\}: \(0,", found.compiled.as_text())
    assert len(jax_overlap.explain(found.compiled)) >= len(found.report)
    return found, missed


@pytest.mark.every_jax
@pytest.mark.parametrize("seed", range(100, 100 + _THIN))
def test_a_random_program_compiles_and_keeps_its_results(seed):
    assert check(seed)[0].report


@pytest.mark.timeout(0)
@pytest.mark.slow
def test_random_programs_and_near_misses_keep_their_results():
    calls, steps, reasons, misses = (collections.Counter() for _ in range(4))
    for seed in sorted({*_SEEDS, *range(int(os.environ.get("JAX_OVERLAP_TEST_PROGRAMS", 0)))}):
        found, missed = check(seed)
        calls.update((call.collective, call.hidden, call.widens) for call in found.report)
        exchanges = [len(Module(m).with_opcode("all-to-all")) for m in (found.before, found.after)]
        calls["trade"] += exchanges[0] - exchanges[1]
        reasons.update(left.reason[:60] for left in found.report.left)
        steps.update(step.split()[0] for call in found.report for step in call.epilogue)
        misses += missed
    print(calls, steps, reasons, misses, sep="\n")
    assert len(+calls) == 11 and len(misses) == 16
    assert {"bias", "gated", "the"} < steps.keys()
