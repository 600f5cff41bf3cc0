"""Every test in this folder has the marker `gpu`, and fails where there is no GPU.

The tests start workers with `launching.launch(..., gpu=True)`. pytest's own process stays on CPU
devices, so that it holds no GPU memory and takes no turns on a shared card.
"""

import os
from pathlib import Path

import jax
import pytest

from jax_overlap._launch import placement
from launching import worker_environment

jax.config.update("jax_platforms", "cpu")

_FOLDER = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(_FOLDER):
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session", autouse=True)
def gpu_count():
    gpus = placement.find_gpus(worker_environment())
    if not gpus.count:
        pytest.fail(f"the GPU tests need a GPU: {gpus.why_none}", pytrace=False)
    return gpus.count


@pytest.fixture(scope="session")
def streams_rig():
    """The path of the native test executable."""
    path = os.environ.get("JAX_OVERLAP_STREAMS_RIG", "")
    if not os.access(path, os.X_OK):
        pytest.fail(
            f"JAX_OVERLAP_STREAMS_RIG is {path!r}, not an executable; run `make test-gpu`",
            pytrace=False,
        )
    return path
