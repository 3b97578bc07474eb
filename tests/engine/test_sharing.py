"""Priorities and private caches in whole engines: the setting, speculation and grammars."""

import random
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue

import pytest

from despina import Engine, InvalidRequest
from despina.engine.config.settings import parse_settings
from despina.engine.request import CacheScope, LogitsProcessors, Prompt, Request, Sampling
from despina.engine.scheduler.sequence import Sequence
from despina.engine.structured_output.compiler import GrammarCompiler
from tests.support.harness import SMALL
from tests.support.mtp import with_mtp
from tests.support.speculation import assert_same, load_core, run
from tests.support.tokenizers import byte_level

TEXT = "the rain in the hills is thin at this time of the year"


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny("llama"), block_size=4, **SMALL) as engine:
        yield engine


@pytest.fixture(scope="module")
def core(tiny, tmp_path_factory):
    folder = with_mtp(tiny("glm4_moe"), tmp_path_factory.mktemp("mtp"), copies_tokens=True)
    return load_core(folder, {"method": "mtp", "num_speculative_tokens": 3}, max_num_seqs=2)


def test_by_default_a_priority_is_refused(engine):
    with pytest.raises(InvalidRequest, match=r"`priority` is -1.*`scheduling_policy`"):
        engine.generate(TEXT, priority=-1)
    assert engine.generate(TEXT, priority=0, max_tokens=1).finish_reason


def test_a_request_that_skips_the_prefix_cache_still_fills_it(engine):
    def num_cached(skips):
        output = engine.generate(TEXT, max_tokens=1, cache_salt="skips", skip_reading_prefix_cache=skips)
        return output.num_cached_tokens

    assert [num_cached(True), num_cached(True)] == [0, 0]
    assert num_cached(False) > 0


def test_an_urgent_request_interrupts_a_seeded_grammar_and_changes_none_of_its_tokens(tiny):
    sampling = {"seed": 1, "max_tokens": 30, "structured_outputs": {"regex": "[a-z ]{2000}"}}
    with Engine(tiny("llama"), scheduling_policy="priority", **SMALL | {"max_num_seqs": 1}) as engine:
        expected = engine.generate(TEXT, **sampling).token_ids
        server = engine._frontend.supervisor._client._server
        core = server.core
        stream = None
        step = core.step

        def step_and_interrupt():
            """The urgent request arrives while the other runs, however fast that is."""
            nonlocal stream
            outputs = step()
            if stream is None and outputs.rows:
                stream = engine.stream("Urgent", priority=-1, max_tokens=2)
                server.inbox.put(server.inbox.get(timeout=60))  # wait until the core has it
            return outputs

        core.step = step_and_interrupt
        assert engine.generate(TEXT, **sampling).token_ids == expected
        assert stream.result().finish_reason
        assert core.scheduler.counts.num_preemptions == 1


@pytest.mark.parametrize("overlaps", [False, True])
def test_displacing_requests_with_proposals_changes_no_token(core, overlaps):
    rng = random.Random(overlaps)
    requests = [
        Request(at, Prompt(rng.choices(range(250), k=20)), 24, Sampling(at % 2, seed=at, num_logprobs=1))
        for at in range(5)
    ]
    core.overlaps = overlaps
    expected = run(core, requests)
    before = replace(core.scheduler.counts)
    ever_more_urgent = [replace(request, priority=-request.id) for request in requests]
    answers = run(core, ever_more_urgent, arrivals=[0, 0, 3, 6, 8])
    for request in requests:
        assert_same(answers[request.id], expected[request.id])
    assert core.scheduler.counts.num_preemptions >= before.num_preemptions + 3
    assert core.scheduler.counts.num_accepted_tokens > before.num_accepted_tokens


def test_a_drafters_cache_shares_what_the_targets_does(core):
    prompt = Prompt(list(range(100, 180)), num_shared_tokens=40)
    run(core, [Request(0, prompt, 8, scope=CacheScope(user=b"alice"))])

    def num_cached(**scope):
        sequence = Sequence(Request(1, prompt, 8, scope=CacheScope(**scope)), 16)
        return core.speculator.drafter._mirror(sequence, 1, b"").num_cached

    assert num_cached(user=b"alice") == 64
    assert num_cached(user=b"bob") == num_cached() == 32
    assert num_cached(user=b"alice", tenant=b"another") == 0


def test_a_grammar_is_compiled_once_for_each_tenant():
    tokenizer = byte_level([])
    grammar = b'{"choice": ["yes", "no"]}'
    request = Request(0, Prompt([1]), 1, logits_processors=LogitsProcessors(grammar=grammar))
    compiled = SimpleQueue()
    vocabulary = tokenizer.backend_tokenizer.to_str(), [tokenizer.eos_token_id]
    with closing(GrammarCompiler(parse_settings({"model": "any"}), *vocabulary, compiled.put)) as compiler:
        assert compiler.add(request, grammar) is None
        compiler.finish(compiled.get(timeout=60))
        assert compiler.add(replace(request, id=1, scope=CacheScope(user=b"alice")), grammar)
        assert compiler.add(replace(request, id=2, scope=CacheScope(tenant=b"another")), grammar) is None
