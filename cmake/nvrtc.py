"""Compiles one file of device code for one architecture with NVRTC, which needs no GPU."""

from __future__ import annotations

import argparse
import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path

# NVRTC has none of the host's headers. These stand in for those that device code shares with it.
_HOST_HEADERS = """
    array compare cstddef cstdint initializer_list string string_view cuda_runtime_api.h
""".split()  # noqa: SIM905
_STAND_IN = '#include "kernels/common/nvrtc_std.h"'


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="libnvrtc")
    parser.add_argument("source", type=Path)
    parser.add_argument("architecture", help="sm_NN for machine code, compute_NN for PTX")
    parser.add_argument("output", type=Path)
    parser.add_argument("options", nargs=argparse.REMAINDER, help="for NVRTC")
    args = parser.parse_args()
    for builtins in args.library.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))  # NVRTC opens it by name.
    nvrtc, program = ctypes.CDLL(str(args.library)), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    count = len(_HOST_HEADERS)
    headers = count, _strings([_STAND_IN] * count), _strings(_HOST_HEADERS)
    options = [
        f"--gpu-architecture={args.architecture}",
        "--std=c++20",
        "-default-device",
        *args.options,
    ]
    failed = nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), args.source.read_bytes(), bytes(args.source), *headers
    ) or nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
    print(fetch("ProgramLog").rstrip(b"\0").decode(), end="", file=sys.stderr)
    if failed:
        sys.exit(f"NVRTC could not compile {args.source} for {args.architecture}")
    args.output.write_bytes(fetch("CUBIN" if args.architecture.startswith("sm_") else "PTX"))


if __name__ == "__main__":
    main()
