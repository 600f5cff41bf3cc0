"""`jax-overlap tune`: `contest` says what competes and who wins, and `rigs` measures."""
