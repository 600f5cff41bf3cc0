"""`jax-overlap tune`: `contest` says what competes and who wins, `rigs` measures, `cache` keeps it.

Set-up imports only `cache`.
"""
