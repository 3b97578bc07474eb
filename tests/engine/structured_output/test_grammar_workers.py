"""When a grammar's process ends."""

import time

import psutil
import pytest

from despina import Engine, InvalidRequest
from despina.engine.structured_output import grammar
from tests.support.harness import SMALL
from tests.support.server import is_gone, running, wait_for


def fork_servers_besides(others):
    return running("despina.engine.system.fork_server", set(psutil.Process().children()) - others)


@pytest.fixture(scope="module")
def served(tiny):
    """An engine, and the fork server of its grammars."""
    others = set(psutil.Process().children())
    with Engine(tiny("llama"), **SMALL) as engine:
        with pytest.raises(InvalidRequest):  # this starts the fork server, and keeps no worker
            engine.generate("the", structured_outputs={"regex": "("})
        (fork_server,) = fork_servers_besides(others)
        yield engine, fork_server


def test_on_a_cpu_no_process_holds_the_token_trie_until_a_grammar_comes(tiny):
    others = set(psutil.Process().children())
    with Engine(tiny("llama"), device="cpu", **SMALL) as engine:
        engine.generate("the")
        assert not fork_servers_besides(others)
        engine.generate("the", structured_outputs={"regex": "first"})
        (fork_server,) = fork_servers_besides(others)
        wait_for(lambda: len(fork_server.children()) == 2, 30)  # the grammar's worker, and the spare


def test_a_bloated_grammar_ends_with_its_last_request(served, monkeypatch):
    engine, fork_server = served
    monkeypatch.setattr(grammar, "_BLOATED_BYTES", -1)
    for word in ("one", "two", "three"):
        assert engine.generate("the", structured_outputs={"regex": word}).text == word
    wait_for(lambda: len(fork_server.children()) <= 1, 30)  # the spare


def test_a_stuck_mask_stops_when_its_request_is_cancelled(served, monkeypatch):
    engine, fork_server = served
    has_stuck = []
    request_bitmasks = grammar.Grammar.request_bitmasks

    def freeze_and_request(self, outputs):
        for worker in fork_server.children():
            worker.suspend()
        request_bitmasks(self, outputs)
        has_stuck.append(self)

    monkeypatch.setattr(grammar.Grammar, "request_bitmasks", freeze_and_request)
    stream = engine.stream("the", structured_outputs={"regex": "[a-z]{200}"})
    wait_for(lambda: has_stuck, 60)
    workers = fork_server.children()
    time.sleep(2 * grammar._STUCK_SECONDS)
    assert not any(map(is_gone, workers))
    stream.cancel()
    wait_for(lambda: any(map(is_gone, workers)), 30)
    assert not has_stuck[0].is_alive
