"""One process of the set-up and fault tests. It runs every case named, failed or not.

A case's calls take the fused engine, or the pipelined one if `pipelined_` comes before its name.
With `host_` there, they take that one through host memory.
With `CUDA_DOUBLE` set it runs on the double, where `SEES=own` hides the other processes' cards.
"""

import itertools
import os
import sys
import time
import traceback

# Before JAX loads. Autotuning costs seconds per shape, and ranks here compile different programs.
os.environ["XLA_FLAGS"] = (
    "--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false "
    "--xla_gpu_graph_min_graph_size=1 " + os.environ.get("XLA_FLAGS", "")
)

import jax

import cuda_double
import jax_overlap
from jax_overlap._peers import group, setup
from launching import report
from peers import (
    cases,
    double_cases,
    form_cases,
    identity_cases,
    pipelined_cases,
    program_cases,
    thread_cases,
    transport_cases,
    tuning_cases,
)
from peers.rig import Rig

_CASES = vars(cases) | vars(double_cases) | vars(pipelined_cases) | vars(tuning_cases)
_CASES |= vars(program_cases) | vars(thread_cases) | vars(form_cases) | vars(transport_cases)
_CASES |= vars(identity_cases)


def install_double():
    own = jax.local_device_count()
    first = jax.process_index() * own
    if os.environ.get("SEES") == "own":
        return cuda_double.install(range(first, first + own))
    return cuda_double.install(range(jax.device_count()), first)


def main():
    jax_overlap.distributed_init()
    rig = Rig(install_double() if "CUDA_DOUBLE" in os.environ else None)
    for index, name in enumerate(sys.argv[1:]):
        # Whatever the case before did on each process, they start this one in step.
        setup._attempts[None] = itertools.count(1000 * index)
        started, failure = time.monotonic(), None
        case = name.removeprefix("pipelined_").removeprefix("host_")
        transport = "host" if name.startswith("host_") else "auto"
        rig.begin(name, "fused" if case == name else "pipelined", transport)
        try:
            rig.meet()
            _CASES[case](rig)
            if rig.double:
                violations = rig.double.records()["violations"]
                assert len(violations) == rig.expected_violations, violations
        except BaseException:
            failure = traceback.format_exc()
        if not rig.leave_open:
            group._close_all()
        seconds = round(time.monotonic() - started, 2)
        report(name, {"failure": failure, "seconds": seconds, "ended": time.time(), **rig.figures})
    if rig.survivors:
        # JAX's own exit would wait for the dead process until its heartbeat is missed.
        rig.meet(rig.survivors)
        time.sleep(0.3 * (rig.process == 0))  # It hosts the coordinator.
        os._exit(0)


if __name__ == "__main__":
    main()
