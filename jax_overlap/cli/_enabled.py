"""Runs the user's script with `jax_overlap.enable`.

    python _enabled.py ARGUMENTS_AS_JSON (SCRIPT | -m MODULE) [ARGUMENT ...]

The package is imported only when JAX starts its backends, so a script can still set JAX's
environment variables. That is soon enough, since no mesh exists without a device.
"""

import atexit
import json
import os
import runpy
import sys


def main() -> None:
    (axes, options), command, pid = json.loads(sys.argv[1]), sys.argv[2:], os.getpid()
    waiting = [True]

    def enable() -> None:
        if waiting and waiting.pop():
            import jax_overlap

            jax_overlap.enable(*map(tuple, axes), **options)

    @atexit.register
    def say_if_unused() -> None:
        if waiting and os.getpid() == pid:
            print("jax_overlap: the script used no device of JAX's", file=sys.stderr)

    first_device, script = (
        runpy.run_path(
            os.path.join(os.path.dirname(os.path.dirname(__file__)), "_launch", f"{name}.py")
        )
        for name in ("first_device", "script")
    )
    first_device["before_backends_start"](enable)
    try:
        script["execute"](command)
    except Exception as error:
        script["show"](error)
        sys.exit(1)


if __name__ == "__main__":
    main()
