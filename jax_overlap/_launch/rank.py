"""Runs the user's script in one process, and tells the launcher how the script ended.

    python rank.py REPORT_FD (SCRIPT | -m MODULE) [ARGUMENT ...]

The exit status would come too late: at exit JAX waits for the other processes, and those may be
waiting for this one in a collective. This file imports neither JAX nor the package, so a script
can still set their environment variables.

The report is two bytes: the status, and whether a failed peer group came before it.
"""

import builtins
import faulthandler
import importlib.machinery
import io
import os
import pkgutil
import re
import runpy
import signal
import sys
import traceback
import types

_FAILED_GROUP = re.compile("jax_overlap: the peer group .* has failed")


def execute(command: list[str]) -> None:
    """Runs `command` as the interpreter would, in a `__main__` that outlasts its last line.

    runpy's public functions put the old `__main__` back, while threads and exit handlers still
    need the script's. `_run_module_as_main` is what the interpreter calls.
    """
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    if not sys.flags.safe_path:
        del sys.path[0]

    if command[0] == "-m":
        sys.argv = ["-m", *command[2:]]
        sys.path[:0] = [] if sys.flags.safe_path else [os.getcwd()]
        run_module(command[1])
        return
    sys.argv, path = command, os.path.join(os.getcwd(), command[0])
    if pkgutil.get_importer(path):  # A folder or a zip file.
        sys.path.insert(0, os.path.normpath(path))
        run_module("__main__", alter_argv=False)
        return
    sys.path[:0] = [] if sys.flags.safe_path else [os.path.dirname(os.path.realpath(path))]
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    data = loader.get_data(path)
    exec(pkgutil.read_code(io.BytesIO(data)) or compile(data, path, "exec"), vars(main))


def run(command: list[str]) -> tuple[int, bool]:
    """The exit status of `command`, and whether it failed after a peer group had."""
    try:
        execute(command)
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return (leaving.code or 0) & 0xFF, follows_a_fault(leaving)
        print(leaving.code, file=sys.stderr)
        return 1, follows_a_fault(leaving)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1, follows_a_fault(error)
    return 0, False


def follows_a_fault(error: BaseException) -> bool:
    """The fault may be a `PeerError`, an error of JAX's, a note, or the cause of `error`."""
    return any(map(_FAILED_GROUP.search, traceback.format_exception(error)))


def main() -> None:
    report, pid = int(sys.argv[1]), os.getpid()
    os.set_inheritable(report, False)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    status, after_a_fault = run(sys.argv[2:])
    if os.getpid() == pid:  # A fork of the script does not speak for the rank.
        os.write(report, bytes([status, after_a_fault]))
    sys.exit(status)


if __name__ == "__main__":
    main()
