"""How the launcher tells each process to find the others, and how the process does so."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator, Sequence

import jax

LOOPBACK = "127.0.0.1"
_COORDINATOR = "JAX_OVERLAP_COORDINATOR"
_PROCESSES = "JAX_OVERLAP_PROCESSES"
_RANK = "JAX_OVERLAP_RANK"
_GPUS = "JAX_OVERLAP_GPUS"


def distributed_init() -> None:
    """Joins the processes that `jax-overlap launch` started.

    Call it before anything that uses a JAX device. It does nothing in a process that the launcher
    did not start, or that has joined already.
    """
    coordinator = os.environ.get(_COORDINATOR)
    if coordinator is None or jax.distributed.is_initialized():
        return
    jax.distributed.initialize(
        coordinator,
        num_processes=int(os.environ[_PROCESSES]),
        process_id=int(os.environ[_RANK]),
        local_device_ids=[int(gpu) for gpu in os.environ[_GPUS].split()] or None,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )


def variables(coordinator: str, processes: int, rank: int, gpus: Sequence[int]) -> dict[str, str]:
    """The environment variables that `distributed_init` reads."""
    return {
        _COORDINATOR: coordinator,
        _PROCESSES: str(processes),
        _RANK: str(rank),
        _GPUS: " ".join(map(str, gpus)),
    }


@contextlib.contextmanager
def coordinator_address() -> Iterator[str]:
    """A free loopback address, which no other launch gets while rank 0 is starting."""
    with _bind(0) as reservation:
        port = reservation.getsockname()[1]
        try:
            # Linux lets a server listen on a port that is only bound. Other systems do not.
            with _bind(port) as trial:
                trial.listen()
        except OSError:
            reservation.close()
        yield f"{LOOPBACK}:{port}"


def _bind(port: int) -> socket.socket:
    bound = socket.socket()
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((LOOPBACK, port))
    except OSError:
        bound.close()
        raise
    return bound
