"""Only as many packed matrices stay in the last-level cache as it holds."""

import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from despina.engine.ops.cpu import cache_room


def test_matrices_hold_their_room_until_they_are_freed(monkeypatch):
    monkeypatch.setattr(cache_room, "_staying", weakref.WeakValueDictionary())
    monkeypatch.setattr(cache_room, "_BYTES_PER_THREAD", 100)
    sizes = [101, 60, 60, 40]
    matrices = [torch.empty(size * torch.get_num_threads(), dtype=torch.uint8) for size in sizes]
    assert list(map(cache_room.claim_room, matrices)) == [False, True, False, True]
    del matrices[1]
    assert cache_room.claim_room(matrices[1])


class SlowToWeigh:
    @property
    def nbytes(self):
        time.sleep(0.001)  # another thread runs meanwhile
        return 1


def test_engines_may_load_on_several_threads(monkeypatch):
    monkeypatch.setattr(cache_room, "_staying", weakref.WeakValueDictionary())
    monkeypatch.setattr(cache_room, "_BYTES_PER_THREAD", 5)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    matrices = [SlowToWeigh() for _ in range(12)]
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(cache_room.claim_room, matrices)) == 5
