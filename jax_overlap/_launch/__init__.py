"""Runs a script in several local processes.

`placement` chooses the devices, `supervisor` starts and ends the processes, `rank` runs the script
in each of them and `joining` connects them. Nothing here starts a JAX backend in the launcher.
"""
