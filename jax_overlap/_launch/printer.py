"""Writes the ranks' output and the launcher's messages to the launcher's own streams."""

from __future__ import annotations

import os
import select
import sys

_LAUNCHER = -1
_STREAMS = {1: "standard output", 2: "standard error"}


class Printer:
    """Never lets two ranks share a line, and never raises: the ranks would stall."""

    def __init__(self, label: bool) -> None:
        self._label = label
        self._mid_line: dict[int, int | None] = {}
        # The number of a stream that was closed at the start may be another file's by now.
        self._open = {1: sys.__stdout__ is not None, 2: sys.__stderr__ is not None}
        self.failed: set[int] = set()
        """The streams that lost output which a reader wanted."""

    def __call__(self, rank: int, stream: int, data: bytes) -> None:
        label = b"[%d] " % rank if self._label and rank != _LAUNCHER else b""
        text = label.join(data.splitlines(keepends=True))
        writer = self._mid_line.get(stream)
        if writer != rank:
            text = (b"" if writer is None else b"\n") + label + text
        self._mid_line[stream] = None if data.endswith((b"\n", b"\r")) else rank
        self._write(stream, text)

    def say(self, message: str) -> None:
        self(_LAUNCHER, 2, os.fsencode(f"jax-overlap launch: {message}\n"))

    def can_say(self) -> bool:
        """Whether a message would go out without waiting for the reader."""
        return self._open[2] and bool(select.select([], [2], [], 0)[1])

    def _write(self, stream: int, text: bytes) -> None:
        while text and self._open[stream]:
            try:
                text = text[os.write(stream, text) :]
            except BlockingIOError:
                select.select([], [stream], [])
            except BrokenPipeError:  # The reader has had enough, as `head` does.
                self._open[stream] = False
            except OSError as error:
                if stream not in self.failed:
                    self.failed.add(stream)
                    self.say(
                        f"cannot write to {_STREAMS[stream]} ({error.strerror}), so output is "
                        "lost; the run goes on. Make room, or send the output elsewhere."
                    )
                return
