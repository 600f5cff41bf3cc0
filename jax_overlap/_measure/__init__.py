"""The shapes, rigs and stopwatch that `bench` and `tune` share. docs/bench.md has the method."""
