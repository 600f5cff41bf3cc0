"""Who may close a group, and whose failure the launcher names when one is closed by an error."""

import subprocess
import sys
from pathlib import Path

import pytest

import cuda_double
from jax_overlap import initialize
from jax_overlap._base import extension
from launching import launch, worker_environment
from op_support import make_mesh

WORKER = Path(__file__).with_name("leaving_worker.py")

pytestmark = pytest.mark.timeout(900)
on_double = pytest.mark.skipif(bool(extension.missing()), reason="this is a build without CUDA")


def test_only_the_outermost_block_closes_the_group():
    mesh = make_mesh(tp=2)
    with initialize(mesh, "tp") as group:
        with initialize(mesh, "tp"), group:
            pass
        assert not group.closed
        with pytest.raises(KeyError), initialize(mesh, "tp"):
            raise KeyError
        assert not group.closed
    assert group.closed


def test_close_ends_a_group_inside_any_block():
    with initialize(make_mesh(tp=2), "tp") as group, group:
        group.close()
        assert group.closed


@on_double
def test_a_forked_child_leaves_the_group_to_its_parent():
    run = launch(WORKER, 1, "fork", devices_per_process=2, env={"CUDA_DOUBLE": cuda_double.build()})
    assert run.results("child") == [[0]] and run.results("exact") == [[True]]


@on_double
@pytest.mark.parametrize("reaction", ["check", "own_error"])
def test_the_rank_that_raised_in_the_block_is_named_and_not_its_peer(reaction):
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "jax_overlap",
            "launch",
            "-n",
            "2",
            "--grace",
            "0",
            WORKER,
            reaction,
        ],
        env=worker_environment({"CUDA_DOUBLE": cuda_double.build(), "JAX_PLATFORMS": "cpu"}),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "rank 1 failed with status 1" in done.stderr, done.stderr
    assert "ValueError: no such batch" in done.stderr and "closed the group" in done.stderr
