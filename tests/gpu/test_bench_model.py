"""`jax-overlap bench --model`, as a user launches it."""

import json
import subprocess
import sys

import pytest

from launching import worker_environment


@pytest.mark.long
@pytest.mark.parametrize("processes", [2, 4])
def test_llama3_8b_is_checked_and_timed_in_each_variant(processes, gpu_count, tmp_path, show):
    command = [sys.executable, "-m", "jax_overlap", "launch", "-n", str(processes)]
    command += ["--timeout", "240", "-m", "jax_overlap", "bench", "--model", "llama3-8b"]
    done = subprocess.run(
        command, cwd=tmp_path, env=worker_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr + done.stdout
    show(f"\n{done.stderr}{done.stdout}")

    rows = json.loads((tmp_path / "bench-llama3-8b.json").read_text())
    assert [row["engines"] for row in rows] == [[], [], [], ["fused"], ["fused"]] * 2
    rows = [row for row in rows if "two streams" not in row["variant"]]  # XLA's own may be wrong.
    assert all(row["block_us"] > 0 and row["ranks"] == processes for row in rows)
    assert ("These times mean nothing: the ranks share" in done.stdout) == (gpu_count < processes)
    assert (tmp_path / "bench-llama3-8b.png").exists() or "jax-overlap[plot]" in done.stdout
