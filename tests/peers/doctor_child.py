"""A trial of the doctor on the CUDA double, in a machine of two cards with the fault `FAULT`."""

import os
import sys
import time

os.environ["JAX_PLATFORMS"] = "cpu"
fault, trial = os.environ.get("FAULT", ""), sys.argv[1]
if trial == "nccl" and fault == "lost_stores" and "NCCL_P2P_DISABLE" not in os.environ:
    time.sleep(3600)


def main():
    import jax

    import cuda_double
    import jax_overlap
    from jax_overlap._doctor import trials

    jax_overlap.distributed_init()
    cuda_double.install([0, 1], jax.process_index()).settings.fault = fault
    trials.main()


main()
