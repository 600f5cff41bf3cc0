"""The pass behind `rewrite=True`: our calls replace collectives and their matmuls in the HLO."""
