import os

import torch

from despina.engine import cores


def test_busy_engines_divide_the_cores_and_get_them_back(monkeypatch):
    threads = [12]
    monkeypatch.setattr(cores, "_RECOUNT_SECONDS", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(1000, 1012)))  # nobody else's
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    engines = [cores.CoreShare() for _ in range(3)]

    def share_of(index):
        monkeypatch.setattr(os, "getpid", lambda: [50, 7, 51][index])
        engines[index].work()
        return threads[-1]

    assert [share_of(index) for index in (0, 1, 2, 0)] == [12, 6, 4, 4]
    engines[1].rest()
    assert share_of(0) == 6
    engines[2]._file.close()  # as when its process dies
    assert share_of(0) == 12
    engines[0].rest()
