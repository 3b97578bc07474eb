"""The library, on tiny models."""

import gc
import threading
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest

from despina import DespinaError, Engine, EngineError, InvalidRequest, LoadError
from despina.engine.models.native import idefics3
from despina.engine.runner.model_runner import ModelRunner
from tests.support.cases import CASES, SQUARE, WIDE
from tests.support.checkpoints import edited_copy
from tests.support.harness import SMALL, embed
from tests.support.oracle import assert_output_matches

LONG = {"max_tokens": 60, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny("llama"), **SMALL) as engine:
        yield engine


@pytest.fixture(scope="module")
def answer(engine):
    return engine.generate("the", **LONG)


def test_the_text_is_the_tokenizers(engine, answer, oracle):
    assert answer.text == oracle("llama").tokenizer.decode(answer.token_ids, skip_special_tokens=True)
    assert (answer.finish_reason, len(answer.token_ids), answer.logprobs) == ("length", 60, None)
    assert "".join(delta.text for delta in engine.stream("the", **LONG)) == answer.text


def test_a_stop_string_ends_the_answer(engine, answer):
    at = next(
        at
        for at in range(5, 50)
        if answer.text[at : at + 2].isascii() and answer.text.index(answer.text[at : at + 2]) == at
    )
    stop = answer.text[at : at + 2]
    stopped = engine.generate("the", stop=["never", stop], **LONG)
    assert (stopped.text, stopped.finish_reason) == (answer.text[:at], "stop")
    assert len(stopped.token_ids) < 60
    assert (
        engine.generate("the", stop=stop, include_stop_str_in_output=True, **LONG).text
        == answer.text[: at + 2]
    )
    assert engine.generate("the", stop=answer.text[-1] + "never", **LONG).text == answer.text


def test_a_stop_token_ends_the_answer_and_is_not_shown(engine, answer, oracle):
    count = answer.token_ids.index(token_id := answer.token_ids[9]) + 1
    decode = oracle("llama").tokenizer.decode
    stopped = engine.generate("the", stop_token_ids=[token_id], **LONG)
    assert (stopped.token_ids, stopped.finish_reason) == (answer.token_ids[:count], "stop")
    assert stopped.text == decode(answer.token_ids[: count - 1], skip_special_tokens=True)
    with pytest.raises(InvalidRequest, match="outside the vocabulary"):
        engine.generate("the", stop_token_ids=[99999])


def test_each_end_token_stops_unless_ignored(tiny, tmp_path, answer):
    folder = edited_copy(
        tiny("llama"), tmp_path, "generation_config.json", eos_token_id=[0, answer.token_ids[0]]
    )
    with Engine(folder, **SMALL) as engine:
        assert engine.generate("the").token_ids == answer.token_ids[:1]
        assert engine.generate("the", **LONG).token_ids == answer.token_ids


def test_suppressed_tokens_are_not_generated(tiny, oracle, tmp_path):
    case, llama = CASES["llama"][0], oracle("llama")
    bans = {"suppress_tokens": [-1, *llama.answer(case, 8).token_ids[::2]]}
    bans["begin_suppress_tokens"] = llama.generate(case, 1, **bans).token_ids
    expected = llama.generate(case, 8, eos_token_id=None, **bans)
    folder = edited_copy(tiny("llama"), tmp_path, "generation_config.json", **bans)
    with Engine(folder, generation_config="vllm", **SMALL) as engine:
        output = engine.generate(case.text, max_tokens=8, temperature=0, ignore_eos=True)
        assert output.token_ids == expected.token_ids
        assert embed(engine, [5, 80]).norm() == pytest.approx(1)


def test_a_seed_repeats_its_sample_in_any_company(engine, tiny):
    def sample_all(engine, seeds):
        streams = [engine.stream("the", seed=seed, temperature=1.5, top_k=50, **LONG) for seed in seeds]
        return [tuple(stream.result().token_ids) for stream in streams]

    alone = [sample_all(engine, [seed])[0] for seed in range(4)]
    assert len(set(alone)) == 4
    with Engine(tiny("llama"), **SMALL | {"num_gpu_blocks_override": 5}) as preempting:
        assert sample_all(preempting, range(4)) == alone
    assert len(set(sample_all(engine, [None] * 4))) == 4


def test_max_tokens_defaults_to_16_as_sent_and_to_the_room_for_a_question(tiny):
    with Engine(tiny("idefics3"), max_model_len=120, **SMALL) as engine:
        assert len(engine.generate("<image>Why?", images=[SQUARE], ignore_eos=True).token_ids) == 16
        for limit in ({}, {"max_tokens": 5000}):
            output = engine.generate("Why?", images=[SQUARE], ignore_eos=True, **limit)
            assert (output.num_input_tokens + len(output.token_ids), output.finish_reason) == (120, "length")


@pytest.mark.parametrize(
    ("budget", "chunked", "num_seqs", "num_blocks"),
    [  # any three of the settings meet in all of their combinations
        (1, False, 1, 4),
        (1, False, 300, 64),
        (1, True, 1, 64),
        (1, True, 300, 4),
        (99999, False, 1, 64),
        (99999, False, 300, 4),
        (99999, True, 1, 4),
        (99999, True, 300, 64),
    ],
)
def test_no_combination_of_settings_breaks_a_request_that_fits(
    tiny, oracle, budget, chunked, num_seqs, num_blocks
):
    settings = {"max_num_batched_tokens": budget, "enable_chunked_prefill": chunked, "max_num_seqs": num_seqs}
    case = CASES["idefics3"][0]
    with Engine(
        tiny("idefics3"), **SMALL | settings | {"num_gpu_blocks_override": num_blocks, "block_size": 17}
    ) as engine:
        streams = [engine.stream(case.text, images=case.images, max_tokens=3, logprobs=1) for _ in range(2)]
        for stream in streams:
            assert_output_matches(stream.result(), oracle("idefics3").answer(case, 3))


@pytest.mark.parametrize("length", [None, 33])
def test_what_could_never_fit_the_pool_is_refused(tiny, length):
    with Engine(tiny("llama"), max_model_len=length, **SMALL | {"num_gpu_blocks_override": 2}) as engine:
        assert len(engine.generate("z" * 31, **LONG).token_ids) == 1
        with pytest.raises(InvalidRequest, match=r"has 33 tokens.*KV pool.*holds 33"):
            engine.generate("z" * 32)


def test_an_encoder_fault_fails_its_request_alone_and_poisons_no_cache(tiny, oracle, monkeypatch):
    forward = idefics3.SiglipEncoder.forward

    def fails_on_wide_images(self, attention, pixel_values):
        if len(pixel_values) % 5 == 3:  # its three tiles, alone or with the five of a square
            raise RuntimeError("bad pixels")
        return forward(self, attention, pixel_values)

    good, bad = CASES["idefics3"][0], replace(CASES["idefics3"][0], images=(WIDE,))
    with Engine(tiny("idefics3"), block_size=4, **SMALL) as engine:

        def start(case):
            return engine.stream(case.text, images=case.images, max_tokens=8, logprobs=1, ignore_eos=True)

        with monkeypatch.context() as patch:
            patch.setattr(idefics3.SiglipEncoder, "forward", fails_on_wide_images)
            streams = [start(good), start(bad)]
            with pytest.raises(EngineError, match="bad pixels"):
                streams[1].result()
            assert_output_matches(streams[0].result(), oracle("idefics3").answer(good, 8))
        assert_output_matches(start(bad).result(), oracle("idefics3").answer(bad, 8))


@pytest.fixture
def steps(monkeypatch):
    """Counts the steps, and paces them. A tiny model could else finish before this thread gets its turn."""
    counted, launch = [], ModelRunner.launch

    def paced_launch(self, scheduled):
        counted.append(1)
        time.sleep(0.002)
        return launch(self, scheduled)

    monkeypatch.setattr(ModelRunner, "launch", paced_launch)
    return counted


def test_cancelling_stops_the_work(tiny, steps):
    with Engine(tiny("llama"), **SMALL | {"max_num_seqs": 1}) as engine:
        start = partial(engine.stream, "the", max_tokens=1000, ignore_eos=True)
        next(running := start())
        streams = [running, start(), start()]
        start()  # abandoned
        for stream in streams:
            stream.cancel()
        assert len(engine.generate("the", max_tokens=2).token_ids) == 2
        assert len(steps) < 1000
        with pytest.raises(DespinaError, match="cancelled"):
            streams[2].result()


@pytest.mark.usefixtures("steps")
@pytest.mark.parametrize("own_process", [False, True])
def test_closing_fails_open_requests_and_leaves_nothing_running(tiny, own_process):
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    engine = Engine(tiny("llama"), own_process=own_process, **SMALL)
    stream = engine.stream("the", max_tokens=1000, ignore_eos=True)
    next(stream)
    engine.close()
    for use in (stream.result, lambda: engine.generate("the")):
        with pytest.raises(EngineError, match="was closed"):
            use()
    assert not {thread for thread in set(threading.enumerate()) - threads if "despina" in thread.name}
    assert set(psutil.Process().children()) == children


def test_an_engine_that_nothing_refers_to_closes_itself(tiny):
    threads = set(threading.enumerate())
    assert len(Engine(tiny("llama"), **SMALL).stream("the", **LONG).result().token_ids) == 60
    gc.collect()
    assert not {thread for thread in set(threading.enumerate()) - threads if "despina" in thread.name}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 5000}, "is 5000, but the model has 1024 positions"),
        (
            {"max_model_len": 34, "num_gpu_blocks_override": 2},
            "`max_model_len` is 34, but .* at most 33 tokens.* raise `num_gpu_blocks_override`",
        ),
        (
            {"max_model_len": 1024, "kv_cache_memory_bytes": 50_000},
            "`max_model_len` is 1024, but the KV pool .* raise `kv_cache_memory_bytes`",
        ),
        ({"device": "cuda:99"}, "GPU 99 was asked for"),
        ({"device": "tpu"}, "is not one of"),
        ({"kv_cache_memory_bytes": 10}, "raise `kv_cache_memory_bytes`"),
        ({"tokenizer": "./no/such/folder"}, "is no folder"),
    ],
)
def test_a_load_that_cannot_work_says_why(tiny, settings, message):
    with pytest.raises(LoadError, match=message):
        Engine(tiny("llama"), **settings)
