"""Compiles MaxText's training step for 8 H100s, stock and with `rewrite=True`. It needs no GPU.

`make maxtext` installs MaxText as PyPI has it, and runs this.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.abc
import importlib.machinery
import os
import sys
import time
import types
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.sharding import Mesh

import jax_overlap
from jax_overlap._measure.traffic import traffic
from jax_overlap.bench import report

_LAYOUTS = ("ici_tensor_sequence_parallelism", "ici_tensor_parallelism")
_SETTINGS = """
    model_name=llama3-8b ici_fsdp_parallelism=2 per_device_batch_size=0.5 max_target_length=4096
    attention=dot_product hardware=gpu dataset_type=synthetic skip_jax_distributed_system=true
    enable_checkpointing=false enable_goodput_recording=false monitor_goodput=false
    enable_tensorboard=false log_config=false run_name=preview jax_cache_dir=
"""
# MaxText imports these for the cloud, for data and for TPUs. Compiling needs none of them.
_UNUSED = """
    google.cloud pathwaysutils grain tiktoken sentencepiece drjax tokamax sympy
"""


class _Blank(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives blank modules in the place of `_UNUSED`, so that nothing is installed or contacted."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if any(f"{name}.".startswith(f"{unused}.") for unused in _UNUSED.split()):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        def attribute(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {}) if name[0].isupper() else mock.MagicMock()

        module.__getattr__ = attribute  # type: ignore[method-assign]


def compile_step(layout: str, settings: list[str], rewrite: bool) -> tuple[Any, Any, float]:
    """The step, its traffic over the tensor axis, and the seconds that it took to compile."""
    import maxtext
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train import train_compile
    from maxtext.utils import maxtext_utils

    base = Path(maxtext.__file__).parent / "configs" / "base.yml"
    topology = ["compile_topology=a3", "compile_topology_num_slices=1", f"{layout}=4"]
    arguments = ["", str(base), *_SETTINGS.split(), *topology, *settings]
    config = pyconfig.initialize(arguments)
    devices = jax_overlap.preview_devices(8)
    mesh = Mesh(maxtext_utils.create_device_mesh(config, devices), config.mesh_axes)
    axis = layout.removeprefix("ici_").removesuffix("_parallelism")

    compile_, steps = jax.stages.Lowered.compile, []

    def timed(lowered: Any, **options: Any) -> Any:
        started = time.process_time()
        steps.append((compile_(lowered, **options), time.process_time() - started))
        return steps[-1][0]

    with (
        jax_overlap.initialize(mesh, axis, workspace_bytes=1 << 30, rewrite=rewrite) as group,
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
    parser.add_argument("--layout", choices=_LAYOUTS, action="append")
    args = parser.parse_args()
    if jax.__version_info__ < (0, 11):
        parser.error("rewrite=True needs JAX 0.11; run `make clean`, and pass PYTHON=python3.12")
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["DECOUPLE_GCLOUD"] = "TRUE"
    sys.meta_path.insert(0, _Blank())
    lines = []
    for layout in args.layout or _LAYOUTS:
        (stock, before, stock_s), (ours, after, ours_s) = (
            compile_step(layout, args.settings, rewrite) for rewrite in (False, True)
        )
        print(f"\n{layout}=4\n{jax_overlap.explain(ours)}")
        memory = [step.memory_analysis().temp_size_in_bytes for step in (stock, ours)]
        ratios = after.total / before.total, memory[1] / memory[0], ours_s / stock_s
        share, stock_gib = f"{after.ours / after.total:.1%}", f"{before.total / 2**30:.1f}"
        lines.append([f"{layout}=4", stock_gib, share, *(f"{ratio:.2f}x" for ratio in ratios)])
    header = ["", "stock GiB", "in our calls", "bytes", "temporary memory", "compile time"]
    report.print_table(header, lines)


if __name__ == "__main__":
    main()
