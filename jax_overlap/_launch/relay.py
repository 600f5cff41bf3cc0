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
_LAST_CHANCE_S = 1.0
# No pipe holds more, so one read empties it.
_READ_BYTES = 1 << 20


class Relay:
    """Reads on a thread of its own, so that a slow sink does not delay the supervisor."""

    def __init__(self, pipes: Mapping[int, tuple[int, int]], sink: Sink) -> None:
        """`pipes` maps each file descriptor to its rank and stream."""
        self._pipes = pipes
        self._sink = sink
        self._partial = dict.fromkeys(pipes, b"")
        self._partial_since = dict.fromkeys(pipes, 0.0)
        self._in_sink_s = 0.0
        self._writers_gone = threading.Event()
        self._thread = threading.Thread(target=self._forward, daemon=True)
        self._thread.start()

    def drain(self, give_up: Callable[[], bool]) -> bool:
        """Forwards what is left after the processes have ended, and says whether all of it went."""
        self._writers_gone.set()
        while self._thread.is_alive():
            last_chance = give_up()
            self._thread.join(_LAST_CHANCE_S if last_chance else _TICK_S)
            if last_chance:
                break
        return not self._thread.is_alive()

    def _forward(self) -> None:
        with selectors.DefaultSelector() as selector:
            for pipe in self._pipes:
                selector.register(pipe, selectors.EVENT_READ)
            last_round = False
            # A daemon that a rank started can hold a pipe open, and write to it, for ever.
            while selector.get_map() and not last_round:
                last_round = self._writers_gone.is_set()
                for key, _ in selector.select(_TICK_S):
                    if data := os.read(key.fd, _READ_BYTES):
                        self._take(key.fd, data)
                    else:
                        selector.unregister(key.fd)
                self._flush(older_than_s=_PARTIAL_LINE_S)
        self._flush(older_than_s=0.0)

    def _take(self, pipe: int, data: bytes) -> None:
        lines, newline, rest = (self._partial[pipe] + data).rpartition(b"\n")
        if newline:
            self._pass_on(pipe, lines + newline)
        if newline or not self._partial[pipe]:
            self._partial_since[pipe] = self._now()
        self._partial[pipe] = rest

    def _flush(self, older_than_s: float) -> None:
        """Lets unfinished lines through, such as a progress bar's."""
        for pipe, partial in self._partial.items():
            if partial and self._now() - self._partial_since[pipe] >= older_than_s:
                self._pass_on(pipe, partial)
                self._partial[pipe] = b""

    def _pass_on(self, pipe: int, data: bytes) -> None:
        start = time.monotonic()
        self._sink(*self._pipes[pipe], data)
        self._in_sink_s += time.monotonic() - start

    def _now(self) -> float:
        """Stands still while the sink is busy: the rest of a line may be waiting in its pipe."""
        return time.monotonic() - self._in_sink_s
