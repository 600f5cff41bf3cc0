"""Runs the user's script in one process, and tells the launcher how the script ended.

    python rank.py REPORT_FD (SCRIPT | -m MODULE) [ARGUMENT ...]

The exit status would come too late: at exit JAX waits for the other processes, and those may be
waiting for this one in a collective. This file imports neither JAX nor the package, so a script
can still set their environment variables.

The report has a line for each event: `handles` when the script sets a handler for SIGTERM,
`joining` and `joined` around its first use of a device, and `ended STATUS AFTER_A_FAULT`.
"""

import contextlib
import faulthandler
import functools
import os
import re
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

# A call that traps gives the second.
_FAILED_GROUP = re.compile("jax_overlap: the peer group .* has failed|CUDA_ERROR_LAUNCH_FAILED")


def run(command: list[str]) -> tuple[int, bool]:
    """The exit status of `command`, and whether it failed after a peer group had."""
    script = sibling("script")
    try:
        script["execute"](command)
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return (leaving.code or 0) & 0xFF, follows_a_fault(leaving)
        print(leaving.code, file=sys.stderr)
        return 1, follows_a_fault(leaving)
    except BaseException as error:
        script["show"](error)
        return 1, follows_a_fault(error)
    return 0, False


def follows_a_fault(error: BaseException) -> bool:
    """The fault may be a `PeerError`, an error of JAX's, a note, or the cause of `error`."""
    return any(map(_FAILED_GROUP.search, traceback.format_exception(error)))


def sibling(name: str) -> dict[str, Any]:
    """The names in a file of this folder, without the package around it."""
    return runpy.run_path(f"{os.path.dirname(__file__)}/{name}.py")


def note_sigterm_handlers(tell: Callable[[str], None]) -> None:
    """A script that has one gets longer to end when another rank fails."""
    original = signal.signal

    @functools.wraps(original)
    def set_handler(signalnum: int, handler: Any) -> Any:
        previous = original(signalnum, handler)
        if signalnum == signal.SIGTERM and callable(handler):
            tell("handles")
        return previous

    signal.signal = set_handler  # type: ignore[assignment]


def join_before_first_device(tell: Callable[[str], None]) -> None:
    joining, at_start, pid = sibling("joining"), dict(os.environ), os.getpid()
    lock, joined = threading.RLock(), threading.Event()

    def join() -> None:
        if joined.is_set() or os.getpid() != pid:
            return
        with lock:
            tell("joining")
            joining["join_unasked"](at_start)
            tell("joined")
            joined.set()

    sibling("first_device")["before_backends_start"](join)


def main() -> None:
    report, pid = int(sys.argv[1]), os.getpid()

    @functools.cache  # Each line goes once, so the pipe never fills.
    def tell(line: str) -> None:
        if os.getpid() == pid:  # A fork of the script does not speak for the rank.
            with contextlib.suppress(OSError):
                os.write(report, f"{line}\n".encode())

    os.set_inheritable(report, False)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    note_sigterm_handlers(tell)
    join_before_first_device(tell)
    status, after_a_fault = run(sys.argv[2:])
    tell(f"ended {status} {after_a_fault:d}")
    sys.exit(status)


if __name__ == "__main__":
    main()
