"""The flags that `jax-overlap bench`, `jax-overlap tune` and the scripts in benchmarks/ share."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import jax

from jax_overlap._engines.scaling import FP8, SCALINGS
from jax_overlap._launch.joining import distributed_init
from jax_overlap._measure import compile_cache, native
from jax_overlap._measure.files import require_writable as require_writable
from jax_overlap._measure.mirror import HOST, LINKS
from jax_overlap._measure.session import STEP_ROUNDS, Options
from jax_overlap._measure.shapes import DTYPES, Shape
from jax_overlap._measure.shapes_file import BUILT_IN, read_shapes
from jax_overlap._measure.text import UsageError

# Real ranks wait for each other's hosts too.
_RANKS_TIMEOUT_S = 60.0


def add_common(parser: argparse.ArgumentParser) -> None:
    default = Options()
    add = parser.add_argument
    add(
        "--shapes",
        type=Path,
        default=BUILT_IN,
        metavar="FILE",
        help="CSV with the columns name,collective,ranks,m,n,k (default: the built-in list)",
    )
    add(
        "--only",
        type=split,
        action="extend",
        default=[],
        metavar="NAMES",
        help="shapes by name, wildcard or class, such as 'gpt3-*,latency'",
    )
    add("--dtype", choices=DTYPES, help=f"of the operands (default: {DTYPES[0]})")
    add(
        "--scales", choices=SCALINGS[1:], help="what FP8 operands have scales for (default: tensor)"
    )
    add(
        "--link",
        type=split,
        action="extend",
        default=[],
        metavar="LINKS",
        help=f"the mirror rig's links, of {', '.join(LINKS)}, or all but host (default: card)",
    )
    add(
        "--paced-gb-s",
        type=at_least(float, 1),
        metavar="RATE",
        help=f"the rate of the paced link, or of a rehearsal's (default: {default.paced_gb_s:g})",
    )
    add(
        "--load-s",
        type=at_least(float, 0),
        metavar="S",
        help="run each program for this long without a pause, and time it in the second half",
    )
    add(
        "--rounds",
        type=at_least(int, 1),
        metavar="N",
        help=f"samples of each time (default: {default.rounds}, or {STEP_ROUNDS} of a step)",
    )
    add(
        "--pause-ms",
        type=at_least(float, 0),
        default=default.pause_ms,
        metavar="MS",
        help="idle time before each sample (default: %(default)s)",
    )
    add(
        "--timeout-s",
        type=at_least(float, 0.001),
        metavar="S",
        help=f"the deadline of the kernel's waits (default: {default.timeout_s} on the mirror rig)",
    )
    add(
        "--jobs",
        type=at_least(int, 1),
        default=default.jobs,
        metavar="N",
        help="programs compiled at a time (default: %(default)s)",
    )
    add("--cache", type=Path, metavar="DIR", help="keep compiled programs here for the next run")
    add("--json", type=Path, metavar="FILE", help="write the rows")
    add("--traces", type=Path, metavar="FILE", help="trace one call per row, and write an .npz")


def shapes(args: argparse.Namespace) -> list[Shape]:
    """All of the file's, in the dtype that was asked for."""
    dtype = args.dtype or DTYPES[0]
    if args.scales and dtype not in FP8:
        raise UsageError(f"--scales is for FP8 operands, not {dtype}; add --dtype {FP8[0]}")
    scales = args.scales or ("tensor" if dtype in FP8 else "none")
    return [dataclasses.replace(s, dtype=dtype, scales=scales) for s in read_shapes(args.shapes)]


def links(args: argparse.Namespace) -> list[str]:
    if unknown := [link for link in args.link if link not in (*LINKS, "all")]:
        raise UsageError(f"--link is {unknown[0]!r}; choose from {', '.join(LINKS)} and all")
    if HOST in args.link and set(args.link) != {HOST}:
        raise UsageError(f"--link {HOST} takes a run of its own; leave the other links out")
    every = [link for link in LINKS if link != HOST]
    return every if "all" in args.link else list(dict.fromkeys(args.link or ["card"]))


def options(args: argparse.Namespace, rounds: int = Options.rounds) -> Options:
    """Also turns the compilation cache on, if asked."""
    require_writable(args.json, args.traces, keep=[args.shapes])
    if args.cache:
        compile_cache.keep_in(args.cache)
    return Options(
        rounds=args.rounds or rounds,
        pause_ms=args.pause_ms,
        timeout_s=args.timeout_s or Options.timeout_s,
        jobs=args.jobs,
        trace=args.traces is not None,
        json=args.json,
        traces=args.traces,
        paced_gb_s=args.paced_gb_s or Options.paced_gb_s,
        load_s=args.load_s or Options.load_s,
    )


def choose_rig(args: argparse.Namespace, options: Options) -> tuple[bool, Options]:
    """Joins the processes. Returns whether real ranks run, and the options for that rig."""
    distributed_init()
    native.require_gpu()
    if jax.device_count() > 1 and not args.link:
        return True, for_real_ranks(args, options)
    if jax.process_count() > 1:
        raise UsageError("the mirror rig is one process; run it without the launcher")
    return False, options


def for_real_ranks(args: argparse.Namespace, options: Options) -> Options:
    return dataclasses.replace(options, timeout_s=args.timeout_s or _RANKS_TIMEOUT_S)


def split(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def at_least(kind: Callable[[str], float], least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return value

    return number
