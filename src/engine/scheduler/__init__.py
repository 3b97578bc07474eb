"""What runs in each step, and in which KV blocks. No tensors."""
