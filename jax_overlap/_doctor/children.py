"""Runs a trial in child processes, and ends them at the deadline."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from typing import Any

from jax_overlap._launch import supervisor
from jax_overlap._launch.placement import Placement

COMMAND = ["-m", "jax_overlap._doctor.trials"]
MARK = "@doctor "


@dataclasses.dataclass(frozen=True)
class Result:
    failure: str | None
    facts: list[tuple[str, Any]]
    """Of every process, in process order."""

    def all(self, name: str) -> list[Any]:
        return [value for key, value in self.facts if key == name]


def run(trial: str, placement: Placement, timeout_s: float, **variables: str) -> Result:
    outcome, stdout, stderr = supervisor.capture(
        [*COMMAND, trial],
        placement,
        # The GPUs may be in use: take no more of them than a trial needs.
        environment={**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **variables},
        timeout_s=timeout_s,
    )
    printed, errors = "\n".join(stdout), "\n".join(stderr)
    failure = outcome.failure
    if outcome.status == supervisor.TIMED_OUT:
        failure = f"it did not finish in {timeout_s:g} s"
    elif failure and (last := re.findall(r"^[\w.]*(?:Error|Exception): .*", errors, re.MULTILINE)):
        failure = f"{failure}: {last[-1]}"
    return Result(failure, [json.loads(line) for line in re.findall(f"{MARK}(.*)\n", printed)])
