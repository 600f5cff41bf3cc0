"""What the nnx and linen layers and the `dot_general` hook share."""
