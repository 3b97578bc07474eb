"""The scheduler, which decides what runs in each step and in which KV blocks. It uses no tensors."""
