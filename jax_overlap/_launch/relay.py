"""Forwards the output of several processes promptly, without mixing their lines."""

from __future__ import annotations

import os
import selectors
import threading
import time
from collections.abc import Callable, Mapping

Sink = Callable[[int, int, bytes], None]
"""Takes a rank, a stream (1 for output, 2 for errors) and what the rank wrote to it."""

_TICK_S = 0.05
_PARTIAL_LINE_S = 0.25
_DRAIN_S = 30.0


class Relay:
    """Reads on a thread of its own, so that a slow sink does not delay the supervisor."""

    def __init__(self, pipes: Mapping[int, tuple[int, int]], sink: Sink) -> None:
        """`pipes` maps each file descriptor to its rank and stream."""
        self._pipes = pipes
        self._sink = sink
        self._partial = dict.fromkeys(pipes, b"")
        self._partial_since = dict.fromkeys(pipes, 0.0)
        self._writers_gone = threading.Event()
        self._thread = threading.Thread(target=self._forward, daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """Forwards what is left after the processes have ended."""
        self._writers_gone.set()
        self._thread.join(_DRAIN_S)

    def _forward(self) -> None:
        with selectors.DefaultSelector() as selector:
            for pipe in self._pipes:
                selector.register(pipe, selectors.EVENT_READ)
            while selector.get_map():
                last_round = self._writers_gone.is_set()
                ready = selector.select(_TICK_S)
                # A daemon that a rank started can hold a pipe open for ever.
                if last_round and not ready:
                    break
                for key, _ in ready:
                    if data := os.read(key.fd, 1 << 16):
                        self._take(key.fd, data)
                    else:
                        selector.unregister(key.fd)
                self._flush(older_than_s=_PARTIAL_LINE_S)
        self._flush(older_than_s=0.0)

    def _take(self, pipe: int, data: bytes) -> None:
        lines, newline, rest = (self._partial[pipe] + data).rpartition(b"\n")
        if newline:
            self._sink(*self._pipes[pipe], lines + newline)
        if newline or not self._partial[pipe]:
            self._partial_since[pipe] = time.monotonic()
        self._partial[pipe] = rest

    def _flush(self, older_than_s: float) -> None:
        """Lets unfinished lines through, such as a progress bar's."""
        for pipe, partial in self._partial.items():
            if partial and time.monotonic() - self._partial_since[pipe] >= older_than_s:
                self._sink(*self._pipes[pipe], partial)
                self._partial[pipe] = b""
