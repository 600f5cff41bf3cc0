"""Measure the engines and their settings on given shapes, and keep the winners for `auto`.

With several GPUs it times real ranks, and `initialize` then finds the winners in the cache. With
one GPU, or with --link, it times the mirror rig, whose winners no real group uses.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax

from jax_overlap._engines import cache
from jax_overlap._measure import arguments, session
from jax_overlap._measure.results import Timing
from jax_overlap._measure.shapes import select
from jax_overlap._measure.text import UsageError, printable, say
from jax_overlap._peers import machine
from jax_overlap._tuning import contest, rigs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_common(parser)
    add = parser.add_argument
    add("--backward", action="store_true", help="also tune the call that gives each shape's dx")
    add(
        "--tuning-cache",
        type=Path,
        metavar="FILE",
        help=f"where the winners go (default: ${cache.VARIABLE}, or jax_overlap/tuning.json "
        "under $XDG_CACHE_HOME or ~/.cache)",
    )


def run(args: argparse.Namespace) -> int:
    """Returns 1 when a measurement failed, and 2 when the request cannot be served."""
    try:
        options, rig = _prepare(args)
        with rig as contests:
            try:
                session.run(contests, options)
            finally:
                if jax.process_index() == 0:
                    entries = [entry for each in contests for entry in _judge(each)]
                    _save(args.tuning_cache or cache.location(), entries)
    except UsageError as error:
        _complain(str(error))
        return 2
    return int(any(each.error or any(row.error for row in each.measured) for each in contests))


def _prepare(
    args: argparse.Namespace,
) -> tuple[session.Options, contextlib.AbstractContextManager[list[rigs.Contest]]]:
    jobs = contest.jobs_for(select(arguments.shapes(args), args.only), args.backward)
    if args.rounds and args.rounds < contest.LEAST_ROUNDS:
        raise UsageError(
            f"--rounds {args.rounds} is too few to tell a gain from noise; pass "
            f"{contest.LEAST_ROUNDS} or more"
        )
    if args.traces:
        raise UsageError("tune records no traces; pass --traces to jax-overlap bench")
    arguments.require_writable(args.json, keep=[args.tuning_cache, cache.location()])
    _warn_early(args.tuning_cache or cache.location())
    links, options = arguments.links(args), arguments.options(args)
    real_ranks, options = arguments.choose_rig(args, options)
    if real_ranks:
        return options, rigs.on_ranks(jobs, options)
    return options, rigs.on_mirror(jobs, links, options)


def _warn_early(path: Path) -> None:
    try:
        cache.require_readable(path)
    except cache.Unusable as why:
        _complain(
            f"warning: the tuning cache {path} {why}; move it away or pass --tuning-cache FILE, "
            "or the winners go to a temporary file"
        )


def _judge(done: rigs.Contest) -> list[cache.Entry]:
    """Prints the outcome on each link. Nothing wins where the untuned choice has no time."""
    name, entries = done.shape.name, []
    by_label = {str(candidate): candidate for candidate in done.candidates}
    for row_link, link in done.links.items():
        timings = {}
        for row in (row for row in done.measured if row.link == row_link):
            if row.error:
                _complain(f"{printable(name)} over {link}: {row.variant} failed: {row.error}")
            else:
                samples, late = row.samples_us["measured"], "measured" in row.host_late
                timings[by_label[row.variant]] = Timing(tuple(samples), late)
        if not timings or (untuned := done.candidates[0]) not in timings:
            continue
        if timings[untuned].host_late:
            done.error = f"over {link}, the GPU waited for the host; try again on an idle machine"
            continue
        winner = contest.pick(untuned, timings)
        times = {str(candidate): round(timing.us, 1) for candidate, timing in timings.items()}
        before = "as untuned" if winner == untuned else f"against {times[str(untuned)]} untuned"
        say(f"{printable(name)} over {link}: {winner}, {times[str(winner)]} us, {before}")
        measured = {"name": name, "release": machine.version(), "microseconds": times}
        entries.append(cache.Entry(done.card, link, done.job.problem.shape, winner, measured))
    if done.error:
        _complain(f"{printable(name)} was not tuned: {done.error}")
    return entries


def _save(path: Path, entries: Sequence[cache.Entry]) -> None:
    """A cache that cannot take the winners stays as it is, and they go to a new file."""
    if not entries:
        return
    try:
        cache.store(path, entries)
    except cache.Unusable as why:
        trouble = f"warning: the tuning cache {path} {why}, and was left as it is"
        try:
            path = Path(tempfile.mkdtemp(prefix="jax_overlap-"), "tuning.json")
            cache.store(path, entries)
        except (cache.Unusable, OSError):
            _complain(f"{trouble}; no other file could be written, so pass --tuning-cache FILE")
            return
        _complain(f"{trouble}; copy {path} somewhere lasting, and set {cache.VARIABLE} to that")
    print(f"Stored {len(entries)} winner{'s' * (len(entries) > 1)} in {path}.")
    if entries[0].link.startswith(rigs.MIRROR):
        print(
            "They are the mirror rig's, so no real group uses them. Tune on several GPUs for that."
        )


def _complain(message: str) -> None:
    say(f"jax-overlap tune: {message}", sys.stderr)
