"""Compiles a layer of experts with its gradient for 8 H100s, and prints its temporary memory.

It needs no GPU, and runs nothing.
"""

from __future__ import annotations

import argparse
import dataclasses

import numpy as np
from jax.sharding import Mesh

import jax_overlap
from jax_overlap.bench.model import experts, programs, rows, sizes


def main() -> None:
    known = {name: m for name, m in sizes.MODELS.items() if isinstance(m, sizes.Experts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=known)
    parser.add_argument("--tokens", type=int, default=32768, help="default: %(default)s")
    args = parser.parse_args()
    mesh = Mesh(np.array(jax_overlap.preview_devices(8)), (programs.AXIS,))
    work = dataclasses.replace(sizes.Workload(batch=1), sequence=args.tokens)
    with jax_overlap.initialize(mesh, programs.AXIS):
        for name in args.models:
            (step,) = (s for s in experts.steps_of(known[name], work, mesh) if s.name == rows.TRAIN)
            compiled = step.lower(programs.Variant("ours", "fused")).compile()
            memory = compiled.memory_analysis()
            assert memory is not None
            print(f"{name}: {memory.temp_size_in_bytes / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
