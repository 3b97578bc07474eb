"""samples/dynamo.sh, as it is written."""

import os
import re
import signal
import subprocess
import tempfile
import time

import psutil
import pytest

from tests.support.fleet import TIMEOUT
from tests.support.media import ROOT

SAMPLE = ROOT / "samples/dynamo.sh"


def processes_using(folder):
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if (process.info["environ"] or {}).get("TMPDIR", "").startswith(folder)
    ]


def has_started_an_engine(folder):
    commands = [process.info["cmdline"] or [] for process in processes_using(folder)]
    return any("despina.engine.worker" in command for command in commands)


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


@pytest.fixture
def folder(monkeypatch):
    """The sample's TMPDIR, of which no process and no file may be left. A socket's path must be short."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.delenv("DESPINA_OPS", raising=False)
        yield folder
        # A child ends just after its parent.
        _, left_running = psutil.wait_procs(processes_using(folder), timeout=2)
        assert not [process for process in left_running if process in processes_using(folder)]
        assert not os.listdir(folder)


def test_the_sample_asks_two_workers_and_leaves_nothing_behind(folder):
    # `timeout` sends SIGTERM, on which the script stops its programs.
    finished = subprocess.run(["timeout", "--foreground", "900", SAMPLE], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.count("Madrid") == 2
    assert len(set(re.findall(r"\(worker (\w+),", finished.stdout))) == 2


def test_ctrl_c_leaves_nothing_behind(folder):
    # A test run in the background would hand down an ignored SIGINT.
    sample = subprocess.Popen(["env", "--default-signal=INT", SAMPLE], process_group=0)
    wait_for(lambda: has_started_an_engine(folder) or sample.poll() is not None)
    os.killpg(sample.pid, signal.SIGINT)
    assert sample.wait(TIMEOUT) == -signal.SIGINT
