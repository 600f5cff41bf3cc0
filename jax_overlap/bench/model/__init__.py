"""`jax-overlap bench --model`: a transformer block under stock XLA, XLA's own overlap, and ours.

`sizes` says what to time, `block` defines it, and `programs` lowers it. `run` checks and times the
programs, which gives `rows` for `report` and `plot`. Only `block`, `programs` and `run` need Flax.
"""
