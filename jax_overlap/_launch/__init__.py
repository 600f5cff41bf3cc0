"""Runs a script in several local processes.

`placement` chooses the devices, `supervisor` starts and ends the processes, `rank` runs the script
in each of them and `joining` connects them. `relay` reads their output and `printer` writes it.
Nothing here starts a JAX backend in the launcher.
"""
