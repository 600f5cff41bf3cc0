"""Runs a script in several local processes.

`placement` chooses the devices. `supervisor` starts and watches each `process`, and `ending` stops
them. `rank` runs the script in each, and `joining` connects them, at the latest when `first_device`
sees JAX start. `relay` reads their output and `printer` writes it. The launcher starts no backend.
`script` runs one as `python` would, also for `jax-overlap run`.
"""
