"""Run a script in several local processes.

Each process gets its own GPU where there are enough. Otherwise they share one, and without a GPU
they run on CPU devices. The script joins the others by calling jax_overlap.distributed_init()
before it uses JAX. When one process fails, or on Ctrl-C, all of them are ended.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import sys

from jax_overlap._launch import placement, supervisor

_USAGE_ERROR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n", "--processes", type=_count, required=True, metavar="N", help="number of processes"
    )
    parser.add_argument(
        "-d",
        "--devices-per-process",
        type=_count,
        default=1,
        metavar="N",
        help="devices in each process (default: 1)",
    )
    parser.add_argument("--cpu", action="store_true", help="use CPU devices even if there is a GPU")
    parser.add_argument("--label", action="store_true", help="start each line with its rank")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help="after this long, print each rank's Python stack and end the run",
    )
    parser.add_argument(
        "--grace",
        type=_seconds,
        default=supervisor.GRACE_S,
        metavar="SECONDS",
        help="time between asking the processes to end and killing them (default: %(default)g)",
    )
    parser.add_argument(
        "-m", dest="module", action="store_true", help="run a module, as `python -m` does"
    )
    parser.add_argument(
        "command", nargs=argparse.PARSER, metavar="SCRIPT", help="the script and its arguments"
    )


def run(args: argparse.Namespace) -> int:
    if not args.module and not os.path.exists(args.command[0]):
        _say(f"there is no script {args.command[0]!r}; give a Python file, or -m and a module")
        return _USAGE_ERROR
    try:
        chosen = placement.choose(args.processes, args.devices_per_process, cpu=args.cpu)
    except placement.PlacementError as error:
        _say(str(error))
        return _USAGE_ERROR
    _say(chosen.description)
    outcome = supervisor.run(
        ["-m", *args.command] if args.module else args.command,
        chosen,
        _Printer(args.label),
        timeout_s=args.timeout,
        grace_s=args.grace,
    )
    if outcome.failure:
        _say(f"{outcome.failure}; all processes have been ended")
    return outcome.status


class _Printer:
    """Writes the ranks' output to our own, and never lets two ranks share a line."""

    def __init__(self, label: bool) -> None:
        self._label = label
        self._mid_line: dict[int, int | None] = {}

    def __call__(self, rank: int, stream: int, data: bytes) -> None:
        label = b"[%d] " % rank if self._label else b""
        text = label.join(data.splitlines(keepends=True))
        writer = self._mid_line.get(stream)
        if writer != rank:
            text = (b"" if writer is None else b"\n") + label + text
        self._mid_line[stream] = None if data.endswith((b"\n", b"\r")) else rank
        # A reader that has left, such as `head`, must not stall the ranks.
        with contextlib.suppress(OSError):
            while text:
                text = text[os.write(stream, text) :]


def _say(message: str) -> None:
    print(f"jax-overlap launch: {message}", file=sys.stderr, flush=True)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of at least 1, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"needs a number of seconds, 0 or more, not {text!r}")
