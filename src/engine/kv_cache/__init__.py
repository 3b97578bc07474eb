"""The KV cache: its kinds, its blocks and their hashes, and the tensors that hold them."""
