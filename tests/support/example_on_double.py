"""One rank of an example on the CUDA double. It reports what ran, and what it compiled.

Arguments: EXAMPLE [ARGUMENT ...]
"""

import importlib
import re
import sys
import tempfile
from pathlib import Path

import jax

import cuda_double
import jax_overlap
from example_support import run_main
from launching import report


def main():
    name, *arguments = sys.argv[1:]
    jax_overlap.distributed_init()
    double = cuda_double.install(range(jax.process_count()), jax.process_index())
    with tempfile.TemporaryDirectory() as folder:
        jax.config.update("jax_dump_ir_to", folder)
        # Undoes the launcher's setting, since the examples may run without the launcher.
        jax.config.update("jax_traceback_in_locations_limit", -1)
        print(run_main(importlib.import_module(name), *arguments))
        modules = [path.read_text() for path in sorted(Path(folder).glob("*.mlir"))]
    report("records", double.records())
    report("programs", [text for text in modules if not re.search(r"num_partitions = 1\b", text)])


if __name__ == "__main__":
    main()
