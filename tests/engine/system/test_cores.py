import os
import threading

import torch

from despina.engine.system import cores


def test_busy_engines_divide_the_cores_and_get_them_back(monkeypatch):
    threads = [12]
    monkeypatch.setattr(cores, "_RECOUNT_SECONDS", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(1000, 1012)))  # nobody else's
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(cores, "_keep_apart", lambda *_: None)
    engines = [cores.CoreShare() for _ in range(3)]

    def share_of(index):
        monkeypatch.setattr(os, "getpid", lambda: [50, 7, 51][index])
        engines[index].work()
        return engines[index]._share

    assert [share_of(index) for index in (0, 1, 2, 0)] == [12, 6, 4, 4]
    engines[1].rest()
    assert share_of(0) == 6
    engines[2]._file.close()  # as when its process dies
    assert share_of(0) == threads[-1] == 12
    engines[0].rest()


def test_the_threads_of_a_team_get_cores_of_their_own(monkeypatch):
    bound = {}
    monkeypatch.setattr(
        os, "sched_setaffinity", lambda _, own: bound.update({threading.get_native_id(): own})
    )
    cores._keep_apart([0, 1, 2, 3, 8, 9], 3)
    assert sorted(bound.values()) == [[0, 3], [1, 8], [2, 9]] and bound[threading.get_native_id()] == [0, 3]
