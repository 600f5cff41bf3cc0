"""Runs a worker script in several processes, as `jax-overlap launch` does, under a deadline.

    from launching import launch

    run = launch(WORKER, 4, "--rows", 128, gpu=True)      # fails the test if a rank fails
    assert run.results("error") == [[0.0]] * 4

The worker calls `jax_overlap.distributed_init()` first. It can import the modules beside it and
those in tests/support/, and hands values back with `launching.report("error", 0.0)`.
"""

import dataclasses
import json
import os
import re
from pathlib import Path

import jax_overlap
from jax_overlap._launch import placement, supervisor

_REPORT = "@report "

# These choose the devices of pytest's own process, not those of its workers.
_DEVICE_VARIABLES = ("JAX_PLATFORMS", "JAX_PLATFORM_NAME", "JAX_NUM_CPU_DEVICES")


@dataclasses.dataclass(frozen=True)
class Run:
    placement: placement.Placement
    failure: str | None
    codes: tuple[int | None, ...]
    """Per rank: its exit status, minus its signal, or None if the launcher ended it."""
    stdout: tuple[str, ...]
    stderr: tuple[str, ...]

    @property
    def output(self):
        """Everything that the ranks printed, rank by rank."""
        return "".join(
            f"----- rank {rank} (status {code}) -----\n{out}{err}"
            for rank, (code, out, err) in enumerate(
                zip(self.codes, self.stdout, self.stderr, strict=True)
            )
        )

    def results(self, name):
        """Per rank, the list of values that it reported under `name`."""
        reports = [map(json.loads, re.findall(f"{_REPORT}(.*)\n", text)) for text in self.stdout]
        return [[value for key, value in rank if key == name] for rank in reports]


def report(name, value):
    """In a worker: hands a JSON value to the test."""
    print(f"{_REPORT}{json.dumps([name, value])}\n", end="")


def worker_environment(env=None):
    """The environment for a process that a test starts. In `env`, None removes a variable."""
    base = {name: value for name, value in os.environ.items() if name not in _DEVICE_VARIABLES}
    flags = re.sub(r"--xla_force_host_platform_device_count=\d+", "", base.pop("XLA_FLAGS", ""))
    if flags.strip():
        base["XLA_FLAGS"] = flags.strip()
    # Workers import the same copy of the package as the test does.
    folders = [Path(jax_overlap.__file__).parents[1], *Path(__file__).parents[:2]]
    folders.append(base.get("PYTHONPATH"))
    base["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
    return {name: str(value) for name, value in (base | (env or {})).items() if value is not None}


def launch(
    script,
    processes,
    *arguments,
    gpu=False,
    devices_per_process=1,
    hosts=1,
    env=None,
    timeout_s=120.0,
    keep_going=False,
    check=True,
):
    """Runs `script` with `arguments` in each of `processes` processes, and returns their `Run`.

    gpu: use GPUs, shared if there are too few, and fail without any. The default is CPU devices.
    keep_going: a rank's failure or death does not end the others, and does not fail the test: look
        at `codes`. Rank 0 hosts JAX's coordinator, so kill another one.
    check: whether a rank's failure fails the test. Passing the deadline always does, and shows
        where each rank was.
    """
    __tracebackhide__ = True
    environment = worker_environment(env)
    chosen = placement.choose(processes, devices_per_process, cpu=not gpu, environment=environment)
    assert not gpu or chosen.kind != "cpu", f"this test needs a GPU: {chosen.reason}"
    outcome, stdout, stderr = supervisor.capture(
        [str(script), *map(str, arguments)],
        dataclasses.replace(chosen, hosts=hosts),
        environment=environment,
        timeout_s=timeout_s,
        keep_going=keep_going,
    )
    run = Run(chosen, outcome.failure, outcome.codes, stdout, stderr)
    timed_out = outcome.status == supervisor.TIMED_OUT
    if timed_out or (outcome.failure and check and not keep_going):
        raise AssertionError(f"{Path(script).name}: {outcome.failure}\n{run.output}")
    return run
