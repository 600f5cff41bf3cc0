"""A fault fails its own execution on a GPU. Each trap ends its processes, so each has a launch."""

import concurrent.futures
import functools

import pytest

from peers import faulting
from peers.batch import Batch
from peers.identity_cases import CASES

_ENGINES = ("fused", "pipelined")
_run = functools.partial(faulting.run, gpu=True, timeout_s=100)
_LAUNCHES = {
    **{
        (engine, mishap): functools.partial(_run, engine, mishap)
        for engine in _ENGINES
        for mishap in faulting.CAUSES
    },
    "with": functools.partial(_run, "fused", "swapped", "with"),
    "data axis": functools.partial(_run, "fused", "late", processes=4, keep_going=False),
    **{
        ("hosts", late): functools.partial(
            _run, "fused", "late", processes=4, hosts=2, keep_going=False, env={"CULPRIT": late}
        )
        for late in (1, 2)
    },
    "unfinished": functools.partial(_run, "fused", "unfinished"),
    "identities": functools.partial(Batch, 2, CASES, 100, gpu=True),
}


@pytest.fixture(scope="module")
def launches():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        return {name: pool.submit(start) for name, start in reversed(_LAUNCHES.items())}


@pytest.mark.parametrize("mishap", faulting.CAUSES)
@pytest.mark.parametrize("engine", _ENGINES)
def test_a_script_that_never_checks_gets_no_result(launches, engine, mishap):
    run = launches[engine, mishap].result()
    print(run.output)
    assert run.results("in_graphs") == [[engine == "fused"] * 2] * 2, run.output
    faulting.assert_every_rank_raised(run, mishap)


def test_leaving_the_block_turns_the_cuda_error_into_a_peer_error(launches):
    faulting.assert_block_raised_peer_error(launches["with"].result())


def test_nothing_of_a_failed_step_crosses_the_data_axis(launches):
    run = launches["data axis"].result()
    faulting.assert_no_result(run)
    assert run.codes[2] == 1 and "of process 3) did not enter call 3" in run.stderr[2], run.output


@pytest.mark.parametrize("late", [1, 2])
def test_a_late_rank_on_either_of_two_hosts_ends_the_run_in_an_error(launches, late):
    run = launches["hosts", late].result()
    faulting.assert_no_result(run)
    assert run.failure and f"of process {late}) did not enter call 3" in run.stderr[late ^ 1], (
        run.output
    )


def test_a_script_that_ends_with_a_call_pending_exits_and_says_why(launches):
    run = launches["unfinished"].result()
    assert run.results("pending") == [[True]] * 2 and run.codes == (0, 0), run.output
    assert "exited without making it" in run.stderr[0], run.output


@pytest.mark.parametrize("case", CASES)
def test_identities(launches, case):
    launches["identities"].result().passed(case)
