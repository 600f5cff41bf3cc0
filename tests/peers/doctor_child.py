"""A trial of the doctor on the CUDA double, in a machine of two cards with `FAULT` and `LINK`."""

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
    from jax_overlap._launch import joining

    if trial == "engines" and os.environ[joining._PROCESSES] == "1":
        jax.config.update("jax_num_cpu_devices", 2)
    jax_overlap.distributed_init()
    settings = cuda_double.install([0, 1], jax.process_index()).settings
    settings.fault, settings.link = fault, os.environ.get("LINK", "nvlink")
    trials.main()


main()
