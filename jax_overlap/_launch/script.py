"""Runs a script or a module as the interpreter would. It imports neither JAX nor the package."""

import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import sys
import types

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_STARTERS = {runpy.__file__, __file__, f"{_PACKAGE}/_launch/rank.py", f"{_PACKAGE}/cli/_enabled.py"}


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


def show(error: BaseException) -> None:
    """Prints an uncaught error, without the frames before the script's own."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__file__") in _STARTERS:
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
