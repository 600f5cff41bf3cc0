"""Launches tests/gpu/numbers_worker.py and reads what its ranks printed."""

import dataclasses
import json
import re
import time
from pathlib import Path

from launching import launch

WORKER = Path(__file__).parents[1] / "gpu" / "numbers_worker.py"


@dataclasses.dataclass(frozen=True)
class Report:
    ranks: int
    seconds: float
    output: str

    def outcomes(self, case=None):
        printed = map(json.loads, re.findall(r"@case (\{.*\})\n", self.output))
        return [outcome for outcome in printed if case in (None, outcome["case"])]

    def check(self, case):
        __tracebackhide__ = True
        outcomes = self.outcomes(case)
        failures = [f"rank {o['rank']}: {text}" for o in outcomes for text in o["failures"]]
        assert not failures, "\n".join(failures)
        rest = re.sub(r"@case .*\n", "", self.output)
        assert len(outcomes) == self.ranks, f"{len(outcomes)} ranks finished {case}:\n{rest}"
        digests = [outcome["figures"].get("all_reduce_digests") for outcome in outcomes]
        assert all(d == digests[0] for d in digests), f"ranks hold different bits: {digests}"

    def summary(self):
        lines = [f"{self.ranks} ranks, {self.seconds:.1f} s"]
        for first in (outcome for outcome in self.outcomes() if outcome["rank"] == 0):
            passed = sum(outcome["passed"] for outcome in self.outcomes(first["case"]))
            lines.append(
                f"  {first['case']:<26} passed on {passed}/{self.ranks} "
                f"{first['seconds']:5.1f} s  {first['figures']}"
            )
        return "\n".join(lines)


def run_worker(ranks, cases, **options):
    """A launch that passes its deadline still reports the cases that it finished."""
    started = time.monotonic()
    try:
        output = launch(WORKER, ranks, *cases, check=False, **options).output
    except AssertionError as error:
        output = str(error)
    return Report(ranks, time.monotonic() - started, output)
