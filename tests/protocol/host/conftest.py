"""Compiles the host tests against the kernel's own headers and planner."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="session")
def compile_host_test(tmp_path_factory):
    def build(name, *flags):
        program = tmp_path_factory.mktemp("host") / name
        sources = [f"tests/protocol/host/{name}.cc", *ROOT.glob("kernels/common/*.cc")]
        sources += [*ROOT.glob("kernels/fused/*.cc"), "kernels/fused/grouped/plan.cc"]
        sources += ROOT.glob("kernels/fused/serving/*.cc")
        command = ["g++", "-std=c++20", "-O1", "-Wall", "-I.", *flags, *sources, "-o", program]
        subprocess.run(command, cwd=ROOT, check=True)
        return program

    return build
