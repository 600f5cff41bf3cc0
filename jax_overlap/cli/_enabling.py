"""The options of `enable` on a command line, and the command that runs a script with them."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from jax_overlap import _enabling
from jax_overlap._peers.options import TRANSPORTS

_OPTIONS = ("workspace_bytes", "timeout_s", "reserved_sms", "transport")


def add_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument_group("rewriting, with the options of initialize").add_argument
    add(
        "--axis",
        action="append",
        required=required,
        metavar="NAME",
        help="rewrite the programs of every mesh with this axis; it may be repeated, and a,b "
        "counts two axes as one",
    )
    add("--workspace-bytes", type=int, metavar="N", help="memory for our calls on each GPU")
    add("--timeout-s", type=float, metavar="SECONDS", help="how long a rank waits for another")
    add("--reserved-sms", type=int, metavar="N", help="SMs that our kernels leave to NCCL's")
    add("--transport", choices=TRANSPORTS)
    parser.add_argument(
        "-m", dest="module", action="store_true", help="run a module, as `python -m` does"
    )
    parser.add_argument(
        "command", nargs=argparse.PARSER, metavar="SCRIPT", help="the script and its arguments"
    )


def command_for(args: argparse.Namespace) -> list[str]:
    """The arguments of `python`. Raises `ValueError` or `TypeError`."""
    # Whether argparse leaves the "--" that ends our options depends on Python's version.
    command = args.command[1:] if args.command[0] == "--" else args.command
    if not args.module and not os.path.exists(command[0]):
        raise ValueError(
            f"there is no script {command[0]!r}; give a Python file, or -m and a module"
        )
    command = ["-m", *command] if args.module else command
    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    if not args.axis:
        if options:
            raise ValueError(f"--{min(options).replace('_', '-')} is for rewriting; add --axis")
        return command
    axes = [
        _enabling.checked_axes([name.strip() for name in each.split(",")]) for each in args.axis
    ]
    _enabling.checked_options(options)
    starter = Path(__file__).with_name("_enabled.py")
    return [str(starter), json.dumps([axes, options]), *command]
