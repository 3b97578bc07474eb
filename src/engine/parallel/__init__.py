"""Tensor parallelism: the process group, and how rank 0 drives the other ranks."""
