"""The protocol's own headers on host threads, under ThreadSanitizer.

protocol_check.cc has the scenarios.
"""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

WAITS = [
    "steward_signature",
    "stager_signature",
    "staged",
    "arrival",
    "partial",
    "shares",
    "summed",
    "realignment",
]


def find_libcudacxx():
    toolkits = [Path(sysconfig.get_path("platlib"), "nvidia", "cu13")]
    if nvcc := shutil.which("nvcc"):
        toolkits.append(Path(nvcc).resolve().parents[1])
    toolkits.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    for toolkit in toolkits:
        for folder in (toolkit / "include" / "cccl", toolkit / "include"):
            if (folder / "cuda" / "atomic").exists():
                return folder
    pytest.fail("this test needs <cuda/atomic>; run: pip install 'nvidia-cuda-cccl==13.0.*'")


@pytest.fixture(scope="module")
def run(compile_host_test):
    program = compile_host_test(
        "protocol_check", "-g1", "-fsanitize=thread", "-pthread", "-isystem", find_libcudacxx()
    )
    # Before GCC 14, the sanitizer cannot start where addresses are randomised over 32 bits.
    fixed_addresses = ["setarch", "--addr-no-randomize"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode != 0:
        fixed_addresses = []

    def run(*arguments):
        return subprocess.run(
            [*fixed_addresses, program, *map(str, arguments)],
            env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"},
            capture_output=True,
            text=True,
            timeout=200,
        )

    return run


@pytest.mark.parametrize(("ranks", "calls"), [(2, 200), (3, 150), (5, 60), (8, 40)])
def test_mixed_calls_under_skew_are_right_and_free_of_races(run, ranks, calls):
    done = run("mixed", ranks, calls)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("fault", ["absent", "silent", "mismatch", "misplaced", "closed"])
def test_a_fault_gives_nan_on_every_rank_and_names_the_culprit(run, fault):
    done = run("fault", fault)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("wait", WAITS)
def test_the_sanitizer_reports_a_removed_wait(run, wait):
    assert "ThreadSanitizer: data race" in run("mixed", 3, 200, "without", wait).stderr


def test_no_old_packet_passes_for_a_new_one_when_its_mark_recurs(run):
    done = run("marks")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("step", "scenario", "failure"),
    [
        ("inbox", ["marks"], "wrong_calls"),
        ("second_hop", ["marks"], "wrong_calls"),
        ("clearing", ["marks"], "wrong_calls"),
        ("abort", ["fault", "absent"], "is_nan"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_packets_need_each_of_their_steps(run, step, scenario, failure):
    """They are atomic, so the sanitizer sees nothing, and the results have to tell."""
    assert failure in run(*scenario, "without", step).stderr
