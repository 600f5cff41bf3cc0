"""The shapes, rigs and stopwatch that `bench` and `tune` share. docs/reference/bench.md has the method."""
