"""The KV cache: its kinds, its blocks and their hashes, and the tensors that hold them.

Only `spec`, `pool` and `inputs` import torch. The scheduler uses none of them.
"""
