"""`collective_matmul`, from its arguments to the primitive that an engine lowers."""
