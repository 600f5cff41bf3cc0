"""`jax-overlap run` on a script that knows nothing of us, on 4 processes."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from launching import launch

SCRIPT = Path(__file__).parents[1] / "examples" / "two_meshes.py"
RUN = ["jax_overlap", "run", "--axis", "tensor", "--timeout-s", 60]
DIVIDED = ["--workspace-bytes", 16 << 10]


def losses(run):
    return np.array(json.loads(run.stdout[0].splitlines()[-1]))


@pytest.fixture(scope="module")
def launches():
    with ThreadPoolExecutor() as pool:
        return {
            "stock": pool.submit(launch, SCRIPT, 4, gpu=True),
            "whole": pool.submit(launch, "-m", 4, *RUN, SCRIPT, gpu=True),
            "divided": pool.submit(launch, "-m", 4, *RUN, *DIVIDED, SCRIPT, gpu=True, hosts=2),
        }


@pytest.mark.parametrize(("name", "fewest"), [("whole", 3), ("divided", 4)])
def test_a_flax_script_with_two_meshes_gets_our_calls_and_keeps_its_losses(
    launches, name, fewest, show
):
    stock, ours = launches["stock"].result(), launches[name].result()
    calls = [*map(int, re.findall(r"jax_overlap: jit_step makes (\d+) .* on fused", ours.output))]
    assert len(calls) == 2 and min(calls) >= fewest, ours.output
    assert "jax_overlap:" not in stock.output
    before, after = losses(stock), losses(ours)
    show(f"{calls} calls, at most {abs(after / before - 1).max():.3%} apart")
    np.testing.assert_allclose(after, before, 0.01)
    assert (after[:, -1] < 0.5 * after[:, 0]).all()
