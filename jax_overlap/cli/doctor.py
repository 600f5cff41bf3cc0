"""Check versions, GPUs, peer links and NCCL, and say which engines can serve.

Links are proven by real stores and loads, and each engine by a call whose answer is known. Every
trial runs in child processes under a deadline. The exit status is 1 if there is a fault; having no
GPU is not one.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
from typing import Any

from jax_overlap._doctor import checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=90.0,
        metavar="SECONDS",
        help="the deadline of each trial (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> int:
    report = checks.examine(args.timeout)
    if args.json:
        print(json.dumps({"healthy": report.healthy, **dataclasses.asdict(report)}, indent=2))
    else:
        print(_render(report))
    return 0 if report.healthy else 1


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return float(text)


def _render(report: checks.Report) -> str:
    lines = [f"{f.status:<6}{f.check:<10}{f.detail}" for f in report.findings]
    if report.cards:
        lines.append("")
    for index, card in enumerate(report.cards):
        free, total = (f"{card[key] / 2**30:.1f}" for key in ("free_bytes", "total_bytes"))
        lines.append(
            f"GPU {index}: {card['name']} ({card['architecture']}), {free} of {total} GiB free, "
            f"{card['uuid']}"
        )
    if report.links:
        gpus = range(len(report.cards))
        cells = {(link["reader"], link["owner"]): _cell(link) for link in report.links}
        lines += ["", "GB/s that each row's GPU loads from each column's:"]
        lines.append("   " + "".join(f"{owner:>12}" for owner in gpus))
        for reader in gpus:
            row = "".join(f"{cells.get((reader, owner), 'untried'):>12}" for owner in gpus)
            lines.append(f"{reader:>3}{row}")
    return "\n".join(lines)


def _cell(link: dict[str, Any]) -> str:
    if "proven" not in link:
        return "no access"
    return f"{link['kind']} {link['bytes_per_s'] / 1e9:.0f}" if link["proven"] else "FAILED"
