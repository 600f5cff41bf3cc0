"""Compiles MaxText's training step for preview devices, stock and with `rewrite=True`.

`make maxtext` installs MaxText as PyPI has it, and runs this.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
import time
from typing import Any
from unittest import mock

import jax
import maxtext_offline
from jax.sharding import Mesh

import jax_overlap
from jax_overlap._measure.traffic import traffic
from jax_overlap.bench import report

_EXPANDED = re.compile(r'(?: dot\(|"__cublas).*op_name="[^"]*ragged_dot_general"')
_SETTINGS = """
    per_device_batch_size=0.5 max_target_length=4096 compile_topology=a3
    compile_topology_num_slices=1
"""


def compile_step(layout: str, args: argparse.Namespace, rewrite: bool) -> tuple[Any, Any, float]:
    """The step, its traffic over the tensor axis, and the seconds that it took to compile."""
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train import train_compile
    from maxtext.utils import maxtext_utils

    sizes = f"{layout}={args.ranks}", f"ici_fsdp_parallelism={args.devices // args.ranks}"
    arguments = maxtext_offline.arguments(*_SETTINGS.split(), *sizes, *args.settings)
    config = pyconfig.initialize(arguments)
    devices = jax_overlap.preview_devices(args.devices, args.card, args.per_host)
    mesh = Mesh(maxtext_utils.create_device_mesh(config, devices), config.mesh_axes)
    axis = maxtext_offline.axis_of(layout)

    compile_, steps = jax.stages.Lowered.compile, []

    def timed(lowered: Any, **options: Any) -> Any:
        started = time.process_time()
        steps.append((compile_(lowered, **options), time.process_time() - started))
        return steps[-1][0]

    with (
        jax_overlap.initialize(mesh, axis, rewrite=rewrite) as group,
        mock.patch.object(train_compile, "get_topology_mesh", return_value=mesh),
        mock.patch.object(jax.stages.Lowered, "compile", timed),
        contextlib.redirect_stdout(sys.stderr),
    ):
        train_compile.main(arguments)
    compiled, seconds = steps[-1]
    return compiled, traffic(compiled, group._info), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="for MaxText")
    layouts = *maxtext_offline.LAYOUTS, maxtext_offline.EXPERT_LAYOUT
    parser.add_argument("--layout", choices=layouts, action="append")
    parser.add_argument("--devices", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--ranks", type=int, default=4, help="on the tensor axis (default: 4)")
    parser.add_argument("--per-host", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--card", default="H100", help="default: %(default)s")
    args = parser.parse_args()
    maxtext_offline.prepare(parser)
    lines = []
    for layout in args.layout or maxtext_offline.LAYOUTS:
        (stock, before, stock_s), (ours, after, ours_s) = (
            compile_step(layout, args, rewrite) for rewrite in (False, True)
        )
        print(f"\n{layout}={args.ranks}\n{jax_overlap.explain(ours)}")
        expanded = [len(_EXPANDED.findall(step.as_text())) for step in (stock, ours)]
        if any(expanded):
            print("Expanded ragged dots, stock and rewritten: {} and {}".format(*expanded))
        memory = [step.memory_analysis().temp_size_in_bytes for step in (stock, ours)]
        ratios = after.total / before.total, memory[1] / memory[0], ours_s / stock_s
        share, stock_gib = f"{after.ours / after.total:.1%}", f"{before.total / 2**30:.1f}"
        lines.append(
            [f"{layout}={args.ranks}", stock_gib, share, *(f"{ratio:.2f}x" for ratio in ratios)]
        )
    header = ["", "stock GiB", "in our calls", "bytes", "temporary memory", "compile time"]
    report.print_table(header, lines)


if __name__ == "__main__":
    main()
