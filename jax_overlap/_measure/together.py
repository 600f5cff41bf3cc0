"""Shares failures among the processes of a run.

A process that skipped a program by itself would leave the others waiting in XLA's collectives,
which have no deadline.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from jax_overlap._base import mock
from jax_overlap._peers.errors import PeerError
from jax_overlap._peers.group import PeerGroup

_TEXT = np.dtype("S512")


def shared(errors: Sequence[BaseException | None]) -> list[BaseException | None]:
    """Each of `errors`, or where it is None, what the first process with an error there said."""
    if jax.process_count() == 1 or mock.link_gb_s() or not errors:
        return list(errors)
    own = [f"on process {jax.process_index()}: {e}".encode() if e else b"" for e in errors]
    texts = multihost_utils.process_allgather(np.array(own, _TEXT).view(np.uint8))
    firsts = [next(filter(None, column), b"") for column in texts.view(_TEXT).T]
    return [
        error or (ValueError(text.decode(errors="replace")) if text else None)
        for error, text in zip(errors, firsts, strict=True)
    ]


def check(group: PeerGroup) -> None:
    """Raises on every process if a call has failed on any."""
    fault = None
    try:
        group.check()
    except PeerError as error:
        fault = error
    if found := shared([fault])[0]:
        raise found
