"""The real set-up, handlers and endpoints in several processes, over the CUDA double."""

import fcntl
import os
import pickle

import jax
import pytest

import cuda_double
from jax_overlap._base import extension
from peers.batch import Batch, named_tests, on_both_engines
from peers.identity_cases import CASES as IDENTITY_CASES

pytestmark = [
    pytest.mark.skipif(bool(extension.missing()), reason="this is a build without CUDA"),
    pytest.mark.timeout(900),
]

_EIGHT = ["every_collective", "meshes_of_eight_devices", "pipelined_ampere_whole_and_by_shard"]
_NO_PEERS = ["cards_without_peer_access_get_the_host", "a_silent_link_gets_the_host"]
_FOUR = [
    "cublas_does_not_fit",
    "driver_is_too_old",
    "cold_start_and_new_shape",
    "meshes_of_four_devices",
    "one_host_with_many_names",
    "process_is_late",
    "process_is_slow_but_in_time",
    "process_stalls_midway",
    "process_brings_other_arguments",
    "handle_does_not_open",
    "probe_does_not_arrive",
    "link_is_silent",
    "axis_spans_hosts",
    "other_architectures_avoid_the_hopper_kernel",
    "two_axes_in_turn",
    "call_beside_a_psum",
    "rank_skips_a_call",
    "rank_closes_early",
    "shapes_differ",
    "mesh_is_permuted",
    "too_little_memory",
    "link_classes",
    "lost_bursts_keep_packets_off",
    *_NO_PEERS,
    "host_shared_memory_is_private_and_has_no_name",
    "host_rank_closes_early",
    "host_shapes_differ",
    "engines_take_turns",
    "shards_in_pieces",
    *on_both_engines("hidden_dimension_and_float32_results"),
    "pipelined_relay_is_exact_in_every_form",
    "pipelined_two_axes_in_turn",
    "pipelined_rank_closes_early",
    "pipelined_shapes_differ",
    *on_both_engines("mesh_of_one_shape_without_a_group"),
]
_TWO = [
    "memory_stays_flat",
    "program_outlives_its_group",
    "independent_calls",
    *IDENTITY_CASES,
    "calls_from_two_threads",
    "exact_under_the_allocator",
    "float32_follows_the_precision",
    "ranks_with_different_caches_agree",
    "tune_on_real_ranks_guides_auto",
    "tune_goes_on_when_one_process_fails",
    "pipelined_program_outlives_its_group",
    "pipelined_rank_skips_a_call",
    "host_rank_skips_a_call",
    *_NO_PEERS,
    *on_both_engines("slices_of_a_flat_buffer"),
]
_LONE = [
    "no_launch_before_every_thread_has_come",
    "pipelined_no_launch_before_every_thread_has_come",
    "mesh_is_permuted",
    "pipelined_mesh_is_permuted",
    "link_classes",
    *on_both_engines("mesh_of_one_shape_without_a_group", "threads_meet_around_each_launch"),
    *on_both_engines("fault_on_some_devices_stops_all", "thread_is_too_late"),
    *on_both_engines("no_kernel_waits_for_a_thread_in_a_loop"),
    "thread_is_late",
    *_NO_PEERS,
]
_HIDDEN = ["link_classes", _NO_PEERS[0]]

# By name: processes, devices in each, and cases.
_LAUNCHES = {
    "1x8": (
        1,
        8,
        [*_EIGHT, *_LONE, "meshes_of_one_shape", "nothing_is_left", "the_double_is_strict"],
    ),
    "2x4": (
        2,
        4,
        [*_EIGHT, "meshes_of_one_shape", "threads_meet_around_each_launch", "nothing_is_left"],
    ),
    "8x1": (8, 1, [*_EIGHT, *_HIDDEN, "requests_to_the_store", "nothing_is_left"]),
    "4x1": (4, 1, [*_FOUR, "nothing_is_left", "rank_is_killed"]),
    "2x1": (2, 1, [*_TWO, "exit_with_work_pending"]),
}


@pytest.fixture(scope="session")
def batch(tmp_path_factory):
    """Runs each launch once, also when pytest-xdist spreads its tests over several workers."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder

    def run(name):
        processes, devices, cases = _LAUNCHES[name]
        saved = folder / f"peers-{name}.pickle"
        with open(folder / "peers.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not saved.exists():
                env = {"CUDA_DOUBLE": cuda_double.build(), "SEES": "own" if name == "8x1" else None}
                done = Batch(processes, cases, devices_per_process=devices, env=env)
                saved.write_bytes(pickle.dumps(done))
        return pickle.loads(saved.read_bytes())

    return run


globals().update(named_tests("4x1", _FOUR))
globals().update(named_tests("8x1", _HIDDEN))
globals().update(named_tests("2x1", _TWO))
globals().update(named_tests("1x8", [*_LONE, "meshes_of_one_shape", "the_double_is_strict"]))
globals().update(named_tests("2x4", ["meshes_of_one_shape", "threads_meet_around_each_launch"]))


@pytest.mark.parametrize("name", ["1x8", "2x4", "8x1"])
def test_eight_gpus_however_the_processes_hold_them(batch, name):
    _, devices, _ = _LAUNCHES[name]
    batch(name).passed("meshes_of_eight_devices")
    graphs = devices == 1 or jax.__version_info__ >= (0, 11)
    assert {f["graphs"] for f in batch(name).passed("every_collective")} == {graphs}
    for process, found in enumerate(batch(name).passed("nothing_is_left")):
        first = 0 if name == "8x1" else process * devices
        assert found["contexts"] == list(range(first, first + devices))
        assert found["launching_threads"] >= devices and found["launches"] > 0


@pytest.mark.parametrize("name", ["1x8", "2x4", "8x1"])
def test_the_pipelined_engine_is_exact_on_eight_ampere_cards(batch, name):
    batch(name).passed("pipelined_ampere_whole_and_by_shard")


@pytest.mark.parametrize("name", ["1x8", "2x4", "8x1", "4x1"])
def test_closed_and_failed_groups_leave_no_workspace_or_mapping(batch, name):
    for found in batch(name).passed("nothing_is_left"):
        assert (
            found["mappings"] == found["blas_objects"] == 0 and found["allocated_bytes"] < 1 << 20
        )


def test_requests_grow_with_the_group(batch):
    votes, most_per_vote = 6, 6
    for found in batch("8x1").passed("requests_to_the_store"):
        for ranks in (2, 8):
            assert found[str(ranks)] <= votes * most_per_vote + ranks


def test_a_killed_rank_is_named(batch):
    batch("4x1").assert_killed_rank_was_named()


def test_exit_with_work_pending_is_clean(batch):
    batch("2x1").assert_clean_exit_with_work_pending()
