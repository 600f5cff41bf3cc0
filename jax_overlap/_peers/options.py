"""The options of `initialize`."""

from __future__ import annotations

import dataclasses
import math
import numbers
from typing import Any

from jax_overlap._base.limits import LARGEST_WORKSPACE_BYTES
from jax_overlap._base.names import check_one_of

DEFAULT_WORKSPACE_BYTES = 16384 * 8192 * 2
DEFAULT_TIMEOUT_S = 600.0
TRANSPORTS = {"auto": ("peer", "host"), "peer": ("peer",), "host": ("host",)}
"""What set-up tries, in order."""
ON_FAULT = ("raise", "nan")


@dataclasses.dataclass(frozen=True)
class Options:
    workspace_bytes: int
    timeout_s: float
    reserved_sms: int = 0
    rewrite: bool = False
    transport: str = "auto"
    on_fault: str = "raise"
    enabled: bool = dataclasses.field(default=False, compare=False)
    """They came from `enable`, so the group opens in the middle of a call of JAX's."""

    @classmethod
    def checked(
        cls,
        workspace_bytes: Any = DEFAULT_WORKSPACE_BYTES,
        timeout_s: Any = DEFAULT_TIMEOUT_S,
        reserved_sms: Any = 0,
        rewrite: Any = False,
        transport: Any = "auto",
        on_fault: Any = "raise",
    ) -> Options:
        if not is_count(workspace_bytes) or workspace_bytes > LARGEST_WORKSPACE_BYTES:
            raise ValueError(
                f"workspace_bytes={workspace_bytes!r} must be an integer from 0 to 2**48, "
                "such as 256 << 20"
            )
        if not isinstance(timeout_s, numbers.Real) or not 0 < float(timeout_s) < math.inf:
            raise ValueError(
                f"timeout_s={timeout_s!r} must be a positive, finite number of seconds"
            )
        if not is_count(reserved_sms):
            raise ValueError(
                f"reserved_sms={reserved_sms!r} must be an integer from 0 up, such as 16"
            )
        if not isinstance(rewrite, bool):
            raise ValueError(f"rewrite={rewrite!r} must be True or False")
        check_one_of("transport", transport, TRANSPORTS)
        check_one_of("on_fault", on_fault, ON_FAULT)
        sizes = int(workspace_bytes), float(timeout_s), int(reserved_sms)
        return cls(*sizes, rewrite, transport, on_fault)

    def __str__(self) -> str:
        others = f", reserved_sms={self.reserved_sms}" * bool(self.reserved_sms)
        others += ", rewrite=True" * self.rewrite
        others += f", transport={self.transport!r}" * (self.transport != "auto")
        others += f", on_fault={self.on_fault!r}" * (self.on_fault != "raise")
        return f"workspace_bytes={self.workspace_bytes}{others} and timeout_s={self.timeout_s:g}"


def is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0
