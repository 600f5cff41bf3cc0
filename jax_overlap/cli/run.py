"""Run a script unchanged, with our calls in its programs.

It is `python`, with `jax_overlap.enable` called first. It starts one process, so under Slurm or
mpirun each task runs it, and the script starts jax.distributed as it always does.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from jax_overlap import _launch
from jax_overlap.cli import _enabling

_USAGE_ERROR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _enabling.add_arguments(parser, required=True)


def run(args: argparse.Namespace) -> int:
    try:
        command = _enabling.command_for(args)
    except (ValueError, TypeError) as error:
        print(f"jax-overlap run: {error}", file=sys.stderr)
        return _USAGE_ERROR
    # A fresh interpreter, since this one has imported JAX. A rank of the launcher stays one.
    rank = sys.orig_argv[1:3]
    if rank[:1] == [str(Path(_launch.__file__).with_name("rank.py"))]:
        os.set_inheritable(int(rank[1]), True)
        command = [*rank, *command]
    os.execv(sys.executable, [sys.executable, *command])
