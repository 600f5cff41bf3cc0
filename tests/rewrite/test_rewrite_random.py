"""The pass changes no result of random programs. `JAX_OVERLAP_TEST_PROGRAMS` draws more of them."""

import collections
import os

import jax_overlap
from jax_overlap._base import hlo
from jax_overlap._engines import cost
from jax_overlap._rewrite import hook
from preview_support import abstract, preview_mesh
from rewrite_programs import program
from rewrite_support import needs_rewrite, rewritten

pytestmark = needs_rewrite


def test_random_programs_and_near_misses_keep_their_results(monkeypatch):
    monkeypatch.setattr(cost, "repays_copying", lambda *_: True)  # So that more is rewritten.
    calls, reasons, misses = (collections.Counter() for _ in range(3))
    for seed in range(int(os.environ.get("JAX_OVERLAP_TEST_PROGRAMS", 25))):
        mesh = preview_mesh(**[{"dp": 2, "tp": 4}, {"tp": 2, "dp": 2}][seed % 2])
        fn, arguments, missed = program(seed, mesh)
        arguments = [abstract(mesh, s, mesh.axis_names, dtype=dtype) for s, dtype in arguments]
        with jax_overlap.initialize(mesh, "tp", rewrite=True):
            found = rewritten(fn.lower(*arguments))
            print(f"seed {seed}")
            assert (hook.run(found.before) or found.before) == found.after, "ranks could differ"
            found.assert_same_results(mesh)
        calls.update((call.collective, call.hidden, call.widens) for call in found.report)
        exchanges = [
            len(hlo.Module(m).with_opcode("all-to-all")) for m in (found.before, found.after)
        ]
        calls["trade"] += exchanges[0] - exchanges[1]
        reasons.update(left.reason[:60] for left in found.report.left)
        misses += missed
    print(calls, reasons, misses, sep="\n")
    assert len(+calls) == 11 and len(misses) == 12
