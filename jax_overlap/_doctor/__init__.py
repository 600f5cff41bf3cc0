"""What `jax-overlap doctor` does. Whatever touches a GPU runs in a child, under a deadline."""
