"""Ranks that truly run at once, on the streams rig. tests/gpu/native has the scenarios."""

import re
import shutil
import subprocess

import pytest


def long(value):
    return pytest.param(value, marks=pytest.mark.long)


@pytest.fixture
def calls_passed(streams_rig, show):
    """Runs a scenario, and returns how many calls it made and checked."""

    def run(engines, scenario, under=()):
        command = [*under, streams_rig, engines, scenario]
        done = subprocess.run(command, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stdout + done.stderr
        show(" ".join(done.stdout.splitlines()[-2:]))
        return int(re.search(r"passed: (\d+) calls", done.stdout)[1])

    return run


@pytest.mark.parametrize("engines", ["fused", "pipelined"])
def test_ragged_sizes_stay_inside_their_buffers(calls_passed, engines):
    assert calls_passed(engines, "edges") == 4 * 6 * 4 * 3 * 3


@pytest.mark.parametrize("engines", ["fused", "pipelined"])
def test_operands_and_results_may_start_at_any_element(calls_passed, engines):
    assert calls_passed(engines, "misaligned") == 3 * 105


@pytest.mark.parametrize("engines", ["fused", "alternating"])
def test_random_calls_and_tunings_on_2_to_8_ranks(calls_passed, engines):
    assert calls_passed(engines, "mixed") >= 1000


@pytest.mark.alone  # It watches the whole card's free memory.
@pytest.mark.parametrize("engines", ["fused", long("pipelined"), long("alternating")])
@pytest.mark.parametrize("ranks", [long(2), 4, long(8)])
def test_tiny_calls_under_skew_across_sequence_number_2_to_the_32(calls_passed, engines, ranks):
    assert calls_passed(engines, f"long-{ranks}") == 100_000


@pytest.mark.parametrize("engines", ["fused", "pipelined", long("alternating")])
def test_each_rank_tile_and_transfer_is_delayed_in_turn(calls_passed, engines):
    assert calls_passed(engines, "delays") >= 400


def test_two_axes_in_turn_with_one_slow_device(calls_passed):
    assert calls_passed("alternating", "two-axes") == 800


def test_another_kernel_holds_most_sms_until_ours_end(calls_passed):
    assert calls_passed("fused", "crowded") == 60


@pytest.mark.alone  # Its deadline is 50 ms.
@pytest.mark.parametrize("engines", ["fused", "pipelined"])
def test_an_absent_or_mismatched_rank_leaves_only_nan(calls_passed, engines):
    assert calls_passed(engines, "faults") == 24


@pytest.mark.alone  # Likewise.
def test_such_a_rank_leaves_only_nan_in_the_serving_kernel(calls_passed):
    assert calls_passed("fused", "serving-faults") == 12


def test_norms_and_sequels_between_pulled_calls_are_right_and_repeat_under_skew(calls_passed):
    assert calls_passed("fused", "serving") == 4 * 40 * 55


def test_experts_are_exact_and_pull_each_needed_token_once(calls_passed):
    assert calls_passed("fused", "experts") == 320


@pytest.mark.alone
@pytest.mark.long
def test_a_soak_of_a_million_calls_keeps_memory_flat(calls_passed):
    assert calls_passed("fused", "soak") == 1_000_000


@pytest.mark.long
def test_a_million_calls_with_norms_and_sequels_repeat_bit_for_bit(calls_passed):
    assert calls_passed("fused", "serving-soak") == 1_000_000


@pytest.mark.parametrize("tool", ["memcheck", long("synccheck")])
@pytest.mark.parametrize(
    ("scenario", "calls"), [("mirror", 18), ("experts-mirror", 18), ("serving-mirror", 16)]
)
def test_compute_sanitizer_finds_nothing_on_the_mirror(calls_passed, tool, scenario, calls):
    sanitizer = shutil.which("compute-sanitizer")
    assert sanitizer, "compute-sanitizer is not on the PATH; it comes with the CUDA toolkit"
    under = [sanitizer, "--tool", tool, "--error-exitcode", "1"]
    assert calls_passed("fused", scenario, under) == calls
