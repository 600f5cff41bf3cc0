"""`jax-overlap tune` from end to end, on the mirror rig."""

import json
import subprocess
import sys

import pytest

from jax_overlap._engines import cache
from launching import worker_environment
from op_support import XLA_FLAGS

pytestmark = pytest.mark.alone


def test_tune_times_both_engines_and_stores_the_winner(tmp_path):
    shapes, path = tmp_path / "shapes.csv", tmp_path / "new" / "tuning.json"
    shapes.write_text("name,collective,ranks,m,n,k\nup,all_gather,4,1024,16384,16384\n")
    command = [sys.executable, "-m", "jax_overlap", "tune", "--shapes", shapes, "--link", "card"]
    command += ["--rounds", "5", "--timeout-s", "5", "--tuning-cache", path]
    environment = worker_environment({"XLA_FLAGS": XLA_FLAGS})
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    print(done.stdout, done.stderr)
    assert done.returncode == 0

    (entry,) = cache.read(path)
    assert (entry.link, entry.shape.m, entry.shape.ranks) == ("mirror:card", 1024, 4)
    times = json.loads(path.read_text())["entries"][0]["measured"]["microseconds"]
    print(times)
    assert {"fused", "fused tile_strips=2", "pipelined", "pipelined by_shard=-1"} <= set(times)
    assert 0 < times[str(entry.winner)] <= times["fused"]


@pytest.mark.long
def test_tune_takes_a_tuple_of_weights_in_float16_and_its_dx(tmp_path):
    shapes, path = tmp_path / "shapes.csv", tmp_path / "tuning.json"
    shapes.write_text("name,collective,ranks,m,n,k\nqkv,all_gather,4,1024,12288+2048+2048,16384\n")
    command = [sys.executable, "-m", "jax_overlap", "tune", "--shapes", shapes, "--link", "card"]
    command += ["--dtype", "float16", "--backward", "--rounds", "5", "--timeout-s", "5"]
    environment = worker_environment({"XLA_FLAGS": XLA_FLAGS, cache.VARIABLE: path})
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90)
    print(done.stdout, done.stderr)
    assert done.returncode == 0

    parts = 12288, 2048, 2048
    assert [(e.shape.dtype, e.shape.n, e.shape.k) for e in cache.read(path)] == [
        ("float16", parts, 16384),
        ("float16", 16384, parts),
    ]
