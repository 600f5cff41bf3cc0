"""Rehearses programs that a call of ours could slow down, stock and with `rewrite=True`."""

from __future__ import annotations

import argparse
import functools
import os

import harm_cases
import numpy as np
import rehearsing
from harm_cases import AXIS, NAMED
from jax.sharding import Mesh

from jax_overlap._measure import session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMED)}")
    parser.add_argument("--seed", type=int, help="also draw blocks at random, from this seed")
    parser.add_argument("--count", type=int, default=20, help="how many (default: 20)")
    rehearsing.add_arguments(parser)
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMED):
        parser.error(f"no case is named {unknown.pop()!r}; choose from {', '.join(NAMED)}")
    cases = {name: NAMED[name] for name in args.names or (NAMED if args.seed is None else ())}
    if args.seed is not None:
        cases |= {str(case): case for case in harm_cases.drawn(args.seed, args.count)}

    devices, say = rehearsing.devices(args), session.progress()
    meshes = {name: Mesh(np.array(devices[: c.ranks]), (AXIS,)) for name, c in cases.items()}
    lowerings = []
    for name, case in cases.items():
        lowered = {}
        for form in [(r, s) for r in (False, True) for s in {False, args.operands}]:
            with rehearsing.lowering(meshes[name], AXIS, *form):
                lowered[form] = case.lower(meshes[name])
        lowerings.append({form: functools.partial(lowered.__getitem__, form) for form in lowered})
    compiled = session.compile_all(lowerings, os.cpu_count() or 1, say, first=(False, False))

    results = []
    for (name, case), programs in zip(cases.items(), compiled, strict=True):
        say(name)
        stock, ours = programs[False, False], programs[True, False]
        results.append(result := rehearsing.Result.of(name, stock, ours, devices[0].device_kind))
        if not args.preview:
            arguments = case.draw(meshes[name])
            with rehearsing.running(meshes[name], AXIS):
                steps = (functools.partial(p, *arguments) for p in (stock, ours))
                result.time(*steps, args.repeats, args.rounds)
                for rewritten in (False, True) if args.operands else ():
                    result.check(functools.partial(programs[rewritten, True], *arguments))
        rehearsing.save(results, args.json)
    rehearsing.show(results)


if __name__ == "__main__":
    main()
