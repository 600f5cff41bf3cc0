"""What every other folder builds on: JAX's private interfaces, the extension, live groups."""
