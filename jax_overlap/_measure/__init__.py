"""The shapes, rigs and stopwatch that `bench` and `tune` share. See docs/reference/bench.md."""
