"""Tensor parallelism: the ranks beyond the first, and how the first leads them."""
