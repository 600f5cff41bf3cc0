"""Every test in this folder has the marker `gpu`, and fails where there is no GPU.

The tests start workers with `launching.launch(..., gpu=True)`. pytest's own process stays on CPU
devices, so that it holds no GPU memory and takes no turns on a shared card.

`make test-gpu` runs those marked `alone` in a round of their own. In the other round, groups of
tests run side by side. A test's group is its file, unless it has the marker `xdist_group`.
"""

import os
from pathlib import Path

import jax
import pytest

from jax_overlap._launch import placement
from launching import worker_environment

jax.config.update("jax_platforms", "cpu")

_FOLDER = Path(__file__).parent
_ROUND = os.environ.get("JAX_OVERLAP_TEST_ROUND")
# The longest groups start first, so that the round does not end with one of them on its own.
_FIRST = ["2-ranks-fused", "2-ranks-pipelined", "test_examples", "4-ranks", "test_peers"]
_FIRST += ["test_faults", "test_rehearsal", "test_streams", "3-ranks", "2-ranks-divided"]
_FIRST += ["test_rewrite", "8-ranks", "test_run", "4-ranks-divided"]

if _ROUND == "shared":
    # Otherwise a process with a card of its own takes three quarters of the memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_configure(config):
    if _ROUND:
        config.option.loadscopereorder = False  # pytest-xdist would go by the number of tests.


def _place(item):
    (group,) = item.get_closest_marker("xdist_group").args
    return _FIRST.index(group) if group in _FIRST else len(_FIRST)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if item.path.is_relative_to(_FOLDER)]
    for item in ours:
        item.add_marker(pytest.mark.gpu)
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    if _ROUND:
        now = [i for i in ours if bool(i.get_closest_marker("alone")) == (_ROUND == "alone")]
        config.hook.pytest_deselected(items=[item for item in items if item not in now])
        items[:] = sorted(now, key=_place)


@pytest.fixture
def show(request):
    """Keeps a text for the end of the run. What a worker of pytest-xdist prints is lost."""
    return lambda text: request.node.user_properties.append(("shown", text))


def pytest_terminal_summary(terminalreporter):
    for reports in list(terminalreporter.stats.values()):
        for report in reports:
            if getattr(report, "when", None) == "teardown":
                for name, text in report.user_properties:
                    if name == "shown" and text:
                        terminalreporter.write_line(f"{report.head_line}: {text.rstrip()}")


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
