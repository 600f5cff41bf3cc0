"""Runs the user's script in one process, and tells the launcher how the script ended.

    python rank.py REPORT_FD (SCRIPT | -m MODULE) [ARGUMENT ...]

The exit status would come too late: at exit JAX waits for the other processes, and those may be
waiting for this one in a collective. This file imports neither JAX nor the package, so a script
can still set their environment variables.
"""

import faulthandler
import os
import runpy
import signal
import sys


def run(command: list[str]) -> int:
    """Runs `command` as the interpreter would, and returns the exit status."""
    is_module = command[0] == "-m"
    sys.argv = command[1:] if is_module else command
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))
    try:
        if is_module:
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return (leaving.code or 0) & 0xFF
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def main() -> None:
    report, pid = int(sys.argv[1]), os.getpid()
    os.set_inheritable(report, False)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    status = run(sys.argv[2:])
    if os.getpid() == pid:  # A fork of the script does not speak for the rank.
        os.write(report, bytes([status]))
    sys.exit(status)


if __name__ == "__main__":
    main()
