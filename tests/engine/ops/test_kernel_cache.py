import subprocess
import sys

import pytest

from despina.engine.ops.cpu import compiler

# In a process of its own, since a damaged library kills the one that loads it.
PROGRAM = f"""
import pathlib, runpy, sys
print(runpy.run_path({compiler.__file__!r})["load_library"]([pathlib.Path(sys.argv[1])]).answer())
"""
DAMAGES = {
    "cut off": lambda data: data[: len(data) // 3],
    "empty": lambda data: b"",
    "garbage": lambda data: data[::-1],
    "unwritten pages": lambda data: data[:4096] + bytes(4096) + data[8192:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_library_is_built_again_and_a_whole_one_is_not(tmp_path, monkeypatch, damage):
    def answer():
        return int(subprocess.check_output([sys.executable, "-S", "-c", PROGRAM, source]))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (source := tmp_path / "answer.c").write_text("int answer(void) { return 42; }")
    assert answer() == 42
    (library,) = (tmp_path / "despina").iterdir()
    whole = library.read_bytes()
    library.write_bytes(DAMAGES[damage](whole))
    assert answer() == 42 and library.read_bytes() == whole
    built = library.stat().st_ino
    assert answer() == 42 and library.stat().st_ino == built
