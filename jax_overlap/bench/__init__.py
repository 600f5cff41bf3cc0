"""The benchmark behind `jax-overlap bench`. docs/bench.md has the method."""
