"""`jax-overlap run` on a script that knows nothing of us, on 4 processes."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from launching import launch

SCRIPT = Path(__file__).parents[1] / "examples" / "two_meshes.py"
RUN = ["-m", "jax_overlap", "run", "--axis", "tensor", "--timeout-s", 60]


def test_a_flax_script_with_two_meshes_gets_our_calls_and_keeps_its_losses(show):
    def start(command):
        return launch(command[0], 4, *command[1:], gpu=True)

    with ThreadPoolExecutor() as pool:
        stock, ours = pool.map(start, ([SCRIPT], [*RUN, SCRIPT]))
    lines = re.findall(r"jax_overlap: jit_step makes [1-9].* on fused.*", ours.output)
    assert len(lines) == 2 and "jax_overlap:" not in stock.output, ours.output
    before, after = (np.array(json.loads(run.stdout[0].splitlines()[-1])) for run in (stock, ours))
    show(f"{lines}, at most {abs(after / before - 1).max():.3%} apart")
    np.testing.assert_allclose(after, before, 0.01)
    assert (after[:, -1] < 0.6 * after[:, 0]).all()
