"""One rank of the number tests. It runs every case, failed or not, and prints a line for each.

    python -m jax_overlap launch -n 4 tests/gpu/numbers_worker.py [ENGINE-CASE ...]

On CPU devices it is a dry run: the same cases on the primitive's `lax` lowering, with the
full-size ones shrunk. With `CUDA_DOUBLE` set, they run on the double.
"""

import json
import os
import sys
import time
import traceback
from pathlib import Path

# Before NumPy loads: all ranks share the host's cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "2")
sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import cuda_double
import jax_overlap
from gpu import numbers_modules  # noqa: F401 (more cases)
from gpu.numbers_cases import CASES, cases_for
from gpu.numbers_rig import Rig
from op_support import XLA_FLAGS


def main():
    os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    jax_overlap.distributed_init()
    rig = Rig()
    if "CUDA_DOUBLE" in os.environ:
        cuda_double.install(range(rig.ranks), rig.rank)
    passed = True
    for name in sys.argv[1:] or cases_for(rig.ranks):
        started = time.monotonic()
        engine, case = name.split("-")
        rig.begin(name, engine)
        try:
            own = CASES[case]
            with (
                rig.group(own.workspace_bytes, own.first_sequence, own.hosts),
                rig.sending(own.lines),
            ):
                own.run(rig)
        except Exception:
            rig.failures.append(traceback.format_exc(limit=-4)[-2000:])
        passed &= not rig.failures
        outcome = {
            "case": name,
            "rank": rig.rank,
            "passed": not rig.failures,
            "seconds": round(time.monotonic() - started, 2),
            "figures": rig.figures,
            "failures": rig.failures,
        }
        print(f"@case {json.dumps(outcome)}\n", end="", flush=True)
    rig.meet("end")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
