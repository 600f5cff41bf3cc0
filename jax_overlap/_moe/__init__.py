"""Grouped matmuls for a mixture of experts, with their dispatch and combine."""
