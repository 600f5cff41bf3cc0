"""Runs the test process on 8 CPU devices. Tests that need a GPU start their own processes."""

import os
from pathlib import Path

import jax
import pytest

# Set through the config, not the environment, which child processes would inherit.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
# The programs are tiny, so compiling them takes far longer than running them.
jax.config.update("jax_disable_most_optimizations", True)
# Here and in child processes: a path that cannot exist, in place of the user's own tuning cache.
os.environ["JAX_OVERLAP_TUNING_CACHE"] = str(Path(__file__) / "tuning.json")


@pytest.fixture
def strict_promotion():
    """Implicit dtype or rank promotion is an error."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def at_any_cost(monkeypatch):
    """The pass replaces all that it can. Programs that are small enough to test gain nothing."""
    monkeypatch.setattr("jax_overlap._rewrite.calls.must_gain", lambda group: False)
    monkeypatch.setattr("jax_overlap._engines.peer.PeerEngine._loss", lambda *_: "")
