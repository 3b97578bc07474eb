"""Chooses the packed matrices that may stay in the last-level cache from one token to the next.

A model that is larger than the cache would push all of itself out in each step, and the interpreter's
code and the KV too. So only the first matrices stay, and the others are read past that cache.
"""

import threading
import weakref

import torch

_BYTES_PER_THREAD = 4 << 20  # eight of AMD's cores share 32 MiB

_staying: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
_lock = threading.Lock()  # engines may load on several threads


def claim_room(weights: torch.Tensor) -> bool:
    """Say whether `weights` may stay in the cache. If so, they hold their room until they are freed."""
    with _lock:
        num_taken = sum(held.nbytes for held in _staying.values())
        if num_taken + weights.nbytes > _BYTES_PER_THREAD * torch.get_num_threads():
            return False
        _staying[id(weights)] = weights
        return True
