"""The `jax-overlap` command.

Each public module of this package is a subcommand. It has a docstring, whose first line is the
summary, `add_arguments(parser)` and `run(args) -> int`. Importing one starts no JAX backend.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import pkgutil
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="jax-overlap", description="Launch, check and measure collective matmuls."
    )
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith("_"):
            continue
        command = importlib.import_module(f"{__name__}.{found.name}")
        description = inspect.getdoc(command) or ""
        subparser = subparsers.add_parser(
            found.name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
        subparser.set_defaults(_run=command.run)
    args = parser.parse_args(argv)
    return args._run(args)
