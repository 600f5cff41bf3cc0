"""One process of test_leaving_a_group.py, on the CUDA double."""

import atexit
import os
import sys
import time

import jax

# A child of a fork ends between our exit handler and JAX's, which needs the parent's threads.
_PARENT = os.getpid()
atexit.register(lambda: os.getpid() == _PARENT or os._exit(0))

import jax_overlap  # noqa: E402
from launching import report  # noqa: E402
from peers.rig import Rig  # noqa: E402
from peers.worker import install_double  # noqa: E402


def fork(group, program):
    with group:
        if not (child := os.fork()):
            sys.exit()
        report("child", os.waitpid(child, 0)[1])
        program.assert_exact()
        report("exact", True)


def fail(group, program, reaction):
    try:
        with group:
            if jax.process_index() == 1:
                raise ValueError("no such batch")
            jax.block_until_ready(program())
            if reaction == "own_error":
                raise FloatingPointError("the loss is NaN")
    finally:
        time.sleep(jax.process_index())  # As if it saved a checkpoint.


def main():
    jax_overlap.distributed_init()
    rig = Rig(install_double())
    rig.begin("leaving", "fused")
    group = rig.group(rig.mesh())
    program = rig.program(rig.mesh())
    program.assert_exact()
    rig.meet()
    if sys.argv[1] == "fork":
        fork(group, program)
    else:
        fail(group, program, sys.argv[1])


if __name__ == "__main__":
    main()
