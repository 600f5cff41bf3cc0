"""The error that a peer's absence, disagreement or silence becomes."""

from __future__ import annotations

from typing import Protocol


class _Group(Protocol):
    """The interface of `PeerGroup`, whose module imports this one."""

    @property
    def closed(self) -> bool: ...

    @property
    def engines(self) -> tuple[str, ...]: ...

    def check(self) -> None: ...

    def close(self) -> None: ...


class PeerError(RuntimeError):
    """A rank was absent, silent, or disagreed with the others.

    Attributes:
        group: The `PeerGroup` that failed, or None if `initialize` itself did.
        rank: The rank that noticed. In set-up, this process's first rank, if it has one.
        peer: The rank at fault. In set-up, the first rank of the process at fault, if it has one.
        call: The number of the call that failed, counted from 1, or None in set-up.
    """

    def __init__(
        self,
        message: str,
        group: _Group | None = None,
        rank: int | None = None,
        peer: int | None = None,
        call: int | None = None,
    ) -> None:
        super().__init__(message)
        self.group, self.rank, self.peer, self.call = group, rank, peer, call

    def __reduce__(self) -> tuple[type[PeerError], tuple[object, ...]]:
        """A group means nothing in another process, so a pickle leaves it out."""
        return type(self), (str(self), None, self.rank, self.peer, self.call)
