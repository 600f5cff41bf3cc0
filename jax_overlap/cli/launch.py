"""Run a script in several local processes.

Each process gets its own GPU where there are enough. Otherwise they share one, and without a GPU
they run on CPU devices. They join each other when the script first uses a JAX device. When one
process fails, all of them are ended. A signal is passed on, and a second one kills them.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math

from jax_overlap._launch import ending, placement, supervisor
from jax_overlap._launch.printer import Printer
from jax_overlap.cli import _enabling

_USAGE_ERROR = 2
_OUTPUT_LOST = 74  # EX_IOERR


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
        metavar="SECONDS",
        help="time between asking the processes to end and killing them (default: no limit after "
        f"a signal; {ending.GRACE_S:g} after a failure or --timeout, or "
        f"{ending.HANDLER_GRACE_S:g} if the script handles SIGTERM)",
    )
    parser.add_argument(
        "--hosts",
        type=_count,
        default=1,
        metavar="N",
        help="let the processes count as so many hosts, to try an axis that spans them",
    )
    _enabling.add_arguments(parser, required=False)


def run(args: argparse.Namespace) -> int:
    printer = Printer(args.label)
    try:
        command = _enabling.command_for(args)
        if args.processes % args.hosts:
            raise ValueError(f"--hosts {args.hosts} must divide the {args.processes} processes")
    except (ValueError, TypeError) as error:
        printer.say(str(error))
        return _USAGE_ERROR
    try:
        chosen = placement.choose(args.processes, args.devices_per_process, cpu=args.cpu)
    except placement.PlacementError as error:
        printer.say(str(error))
        return _USAGE_ERROR
    printer.say(chosen.description)
    outcome = supervisor.run(
        command,
        dataclasses.replace(chosen, hosts=args.hosts),
        printer,
        timeout_s=args.timeout,
        grace_s=args.grace,
        say=lambda message: printer.say(message) if printer.can_say() else None,
    )
    if outcome.failure and (outcome.drained or printer.can_say()):
        if outcome.killed:
            printer.say(outcome.killed)
        unread = "" if outcome.drained else ", and their unread output is lost"
        printer.say(f"{outcome.failure}; all processes have been ended{unread}")
    return outcome.status or (_OUTPUT_LOST if printer.failed else 0)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of at least 1, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"needs a number of seconds, 0 or more, not {text!r}")
