"""A benchmarked server finds its model from any folder, and cannot hold the race up."""

import itertools
import os

import pytest

from benchmarks import peers_process
from benchmarks.peers_install import checkpoint
from despina.errors import DespinaError


def test_a_server_that_never_rests_fails(monkeypatch):
    cpu_seconds = itertools.count()
    monkeypatch.setattr(peers_process, "_cpu_seconds", lambda _: next(cpu_seconds))
    monkeypatch.setattr(peers_process, "_BUSY_SECONDS", 0.05)
    with pytest.raises(DespinaError, match="still busy"):
        peers_process.Server(os.getpid(), start_seconds=0).wait_until_idle()


def test_a_local_checkpoint_gets_an_absolute_path(monkeypatch, tmp_path):
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path)
    assert checkpoint("model") == str(tmp_path / "model")
