"""The ops for CPUs: C kernels where there is a compiler, and PyTorch where there is none."""
