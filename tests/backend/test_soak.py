import mmap
import re

import psutil

from benchmarks import soak


def test_a_short_soak(tmp_path, capsys):
    soak.run(tmp_path, num_requests=240, num_clients=16, kills_at=(0.15,))
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("240 requests", *map(repr, soak.KINDS)))
    assert int(re.search(r"(\d+) were hit by a kill", printed)[1]) > 0


def test_the_soak_sees_a_leak_but_not_a_mapped_file(tmp_path):
    size, process = 64 << 20, psutil.Process()
    (file := tmp_path / "library").write_bytes(bytes(size))
    before = soak.own_memory(process)
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), size, prot=mmap.PROT_READ) as mapped:
        assert mapped.find(b"x") == -1  # which reads every page
        assert soak.own_memory(process) - before < size / 2
    for kind in (mmap.MAP_PRIVATE, mmap.MAP_SHARED):
        with mmap.mmap(-1, size, flags=kind) as leak:
            leak[:: mmap.PAGESIZE] = b"x" * (size // mmap.PAGESIZE)
            assert soak.own_memory(process) - before > size / 2
