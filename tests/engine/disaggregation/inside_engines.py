"""One engine computes a prompt, and another answers it. test_transfers.py runs these.

An engine with no connector is the oracle.
"""

import json
import random
import shutil
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from despina import Engine, InvalidRequest, LoadError
from despina.engine.engine import Stream
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import parse_sampling_params
from despina.engine.kv_offer import parse_offer
from despina.engine.request import Prompt, Request, Sampling
from tests.support.adapters import adapted_oracle
from tests.support.harness import SMALL
from tests.support.media import picture
from tests.support.speculation import assert_same, load_core, run
from tests.support.transfers import only_loopback, wait_for  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
NO_SPECULATION = {"num_speculative_tokens": 0}


def nixl(role="kv_both", **options):
    extra = {"kv_lease_duration": 600, "kv_read_timeout": 600} | options
    return {"kv_connector": "NixlConnector", "kv_role": role, "kv_connector_extra_config": extra}


def text_request(number, length=100):
    prompt = Prompt(random.Random(number).choices(range(10, 200), k=length))
    return Request(number, prompt, 6, Sampling(num_logprobs=3))


@pytest.fixture
def core_of():
    with ExitStack() as stack:

        def load(folder, config=None, adapters=None, **settings):
            core = load_core(folder, NO_SPECULATION, adapters, kv_transfer_config=config, **settings)
            stack.callback(core.runner.copy_jobs.close)
            return core

        yield load


def with_offer(producer, request):
    """Have `producer` compute the prompt, and return `request` with the offer, which has been JSON."""
    producer.scheduler.add(replace(request, max_tokens=1, offers_kv=True))
    (result,) = wait_for(lambda: producer.step().prompts)
    if result.kv_offer is None:
        return request
    return replace(request, remote_kv=parse_offer(json.loads(json.dumps(result.kv_offer.to_json_data()))))


def finish(core, requests=()):
    """Step until `core` has no work, and so holds no block. Return each request's tokens."""
    answers = defaultdict(list)
    for request in requests:
        core.scheduler.add(request)

    def step():
        for token in core.step().tokens:
            answers[token.request_id].append(token)
        return not core.scheduler.has_work

    wait_for(step)
    assert core.scheduler.pool.num_free == core.scheduler.pool.num_blocks
    return answers


def bits_of(tokens):
    return [(token.token_id, token.logprobs) for token in tokens]


def check_answers(consumer, oracle, requests):
    expected = run(oracle, [replace(request, remote_kv=None) for request in requests])
    answers = finish(consumer, requests)
    for request in requests:
        assert_same(answers[request.id], expected[request.id])
        if consumer.runner.model.is_batch_invariant:
            assert bits_of(answers[request.id]) == bits_of(expected[request.id])


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text", "deepseek_v3", "qwen3_next"])
def test_every_kind_of_cache_is_read(name, tiny, core_of):
    producer = core_of(tiny(name), nixl("kv_producer"), max_num_batched_tokens=48)
    consumer = core_of(tiny(name), nixl("kv_consumer"), num_gpu_blocks_override=200)
    oracle = core_of(tiny(name))
    is_on_cpu = consumer.runner.model.device.type == "cpu"
    assert consumer.runner.model.is_batch_invariant == (is_on_cpu and name != "deepseek_v3")
    for overlaps in (False, True):
        producer.overlaps = consumer.overlaps = overlaps
        requests = [text_request(2 * length + overlaps, length) for length in (1, 16, 17, 97, 193, 230)]
        check_answers(consumer, oracle, [with_offer(producer, request) for request in requests])
        run(oracle, requests)  # so that it finds all that can be reused of these prompts
        finish(producer)
    assert consumer.scheduler.counts.num_external_hits == oracle.scheduler.counts.num_cached_tokens > 600
    assert consumer.scheduler.counts.num_failed_loads == 0


def test_the_answer_comes_from_the_producers_bytes(tiny, core_of):
    producer = core_of(tiny("llama"), nixl())
    request = with_offer(producer, text_request(0))
    producer.runner.pool.block_bytes.zero_()
    with pytest.raises(AssertionError):
        check_answers(core_of(tiny("llama"), nixl()), core_of(tiny("llama")), [request])


def test_offers_that_are_not_needed_are_released(tiny, core_of):
    producer, consumer = (core_of(tiny("llama"), nixl()) for _ in range(2))
    oracle = core_of(tiny("llama"))
    finish(consumer, [text_request(0)])
    cached, aborted, aborted_in_read = (with_offer(producer, text_request(number)) for number in range(3))
    scored = with_offer(producer, replace(text_request(3), num_prompt_logprobs=1))
    twin = replace(with_offer(producer, text_request(2)), id=4)
    assert producer.scheduler.pool.usage > 0

    for request in (aborted, aborted_in_read):
        consumer.scheduler.add(request)
    consumer.scheduler.remove(aborted.id)
    consumer.step()
    consumer.scheduler.remove(aborted_in_read.id)
    check_answers(consumer, oracle, [twin, cached, scored])
    finish(producer)
    assert producer.scheduler.counts.num_ended_offers == 5
    assert consumer.scheduler.counts.num_failed_loads == 0


def test_a_small_pool_preempts_and_offloads_beside_reads(tiny, core_of):
    producer = core_of(tiny("llama"), nixl())
    consumer = core_of(tiny("llama"), nixl(), num_gpu_blocks_override=16, kv_offloading_size=0.01)
    requests = [replace(text_request(number), max_tokens=40) for number in range(6)]
    oracle = core_of(tiny("llama"))
    for _ in range(2):
        check_answers(consumer, oracle, [with_offer(producer, request) for request in requests])
    finish(producer)
    counts = consumer.scheduler.counts
    assert counts.num_preemptions and counts.num_reloaded_bytes and not counts.num_failed_loads


def test_an_expired_offer_is_computed_again(tiny, core_of, caplog):
    producer = core_of(tiny("llama"), nixl(kv_lease_duration=1e-9), num_gpu_blocks_override=8)
    request = with_offer(producer, text_request(0))
    finish(producer, [text_request(1)])  # which overwrites the blocks
    consumer = core_of(tiny("llama"), nixl())
    check_answers(consumer, core_of(tiny("llama")), [request])
    assert producer.scheduler.counts.num_expired_offers == consumer.scheduler.counts.num_failed_loads == 1
    assert "its lease had ended" in caplog.text


def test_a_restarted_producers_old_offer_is_computed_again(tiny, core_of):
    consumer = core_of(tiny("llama"), nixl())
    oracle = core_of(tiny("llama"))
    old = load_core(tiny("llama"), NO_SPECULATION, kv_transfer_config=nixl())
    with closing(old.runner.copy_jobs):
        check_answers(consumer, oracle, [with_offer(old, text_request(0))])
        stale = with_offer(old, text_request(1))
    check_answers(consumer, oracle, [stale])
    check_answers(consumer, oracle, [with_offer(core_of(tiny("llama"), nixl()), text_request(2))])
    counts = consumer.scheduler.counts
    assert (counts.num_failed_loads, counts.num_external_hits) == (1, 2 * 96)


def test_only_the_same_model_is_read(tiny, core_of, tmp_path, caplog):
    copy = shutil.copytree(tiny("llama"), tmp_path / "copy")
    tuned = shutil.copytree(tiny("llama"), tmp_path / "tuned")
    weights = load_file(copy / "model.safetensors")
    weights["model.layers.1.input_layernorm.weight"][0] += 1
    save_file(weights, tuned / "model.safetensors", {"format": "pt"})
    others = [
        core_of(tuned, nixl()),
        core_of(copy, nixl(), dtype="bfloat16"),
        core_of(copy, nixl(), model_impl="transformers"),
        core_of(copy, nixl(), quantization="int8"),
        core_of(copy, nixl(), kv_cache_dtype="fp8"),
        core_of(copy, nixl(), hf_overrides={"rms_norm_eps": 0.1}),
        core_of(copy, nixl(), block_size=32),
    ]
    producers = [*others, core_of(copy, nixl())]
    consumer = core_of(tiny("llama"), nixl())
    requests = [with_offer(producer, text_request(number)) for number, producer in enumerate(producers)]
    check_answers(consumer, core_of(tiny("llama")), requests)
    for producer in producers:
        finish(producer)
    counts = consumer.scheduler.counts
    assert (counts.num_failed_loads, counts.num_external_hits) == (len(others), 96)
    assert caplog.text.count("does not fit") == len(others)


def test_adapters_go_by_their_files_and_not_their_numbers(tiny, core_of, tmp_path):
    for seed, name in enumerate("abc"):
        adapted_oracle(tiny("llama"), tmp_path / name, seed)
    ours = {"a": str(tmp_path / "a"), "b": str(tmp_path / "b")}
    theirs = {"b": str(tmp_path / "b"), "a": str(tmp_path / "c")}
    producer = core_of(tiny("llama"), nixl(), theirs, enable_lora=True)
    consumer = core_of(tiny("llama"), nixl(), ours, enable_lora=True)
    same = replace(with_offer(producer, replace(text_request(0), adapter=1)), adapter=2)
    other_files = replace(with_offer(producer, replace(text_request(1), adapter=2)), adapter=1)
    same_number = with_offer(producer, replace(text_request(2), adapter=1))
    oracle = core_of(tiny("llama"), None, ours, enable_lora=True)
    check_answers(consumer, oracle, [same, other_files, same_number])
    assert consumer.scheduler.counts.num_external_hits == 96


def ask(engine, raw, **sampling):
    params = parse_sampling_params({"temperature": 0, "max_tokens": 8, "ignore_eos": True} | sampling)
    return Stream(engine, raw, params).result()


@pytest.mark.parametrize("name", ["smolvlm", "mllama"])
def test_prompts_with_images_are_read(name, tiny):
    with ExitStack() as stack:
        producer, consumer, oracle = (
            stack.enter_context(Engine(tiny(name), **SMALL, kv_transfer_config=config))
            for config in (nixl("kv_producer"), nixl("kv_consumer"), None)
        )
        marker = "<image>" if name == "smolvlm" else "<|image|>"

        def prompt(seed, **fields):
            return RawInput(marker + " and so on" * 30, images=[picture(40, 30, seed)], **fields)

        for seed in (0, 1):  # the second offer is for another image
            offer = ask(producer, prompt(0, offers_kv=True), max_tokens=1).kv_offer
            answer = ask(consumer, prompt(seed, remote_kv=offer))
            assert answer.token_ids == ask(oracle, prompt(seed)).token_ids
            assert (answer.num_cached_tokens > 30) == (seed == 0)

        with pytest.raises(InvalidRequest, match="kv_both or kv_producer"):
            ask(consumer, prompt(0, offers_kv=True))
        for engine in (producer, oracle):
            with pytest.raises(InvalidRequest, match="kv_both or kv_consumer"):
                ask(engine, prompt(0, remote_kv=offer))
        with pytest.raises(InvalidRequest, match="outside its pool"):
            ask(consumer, prompt(0, remote_kv=offer | {"num_pool_blocks": 1}))


def test_each_rank_reads_its_own_part(tiny):
    token_ids = text_request(0).prompt.token_ids
    settings = SMALL | {"kv_transfer_config": nixl()}
    with ExitStack() as stack:
        producer, consumer, whole = (
            stack.enter_context(Engine(tiny("llama"), **settings, tensor_parallel_size=size))
            for size in (2, 2, 1)
        )
        answers = []
        for engine in (consumer, whole):
            offer = ask(producer, RawInput("", token_ids=token_ids, offers_kv=True), max_tokens=1).kv_offer
            assert len(offer["peers"]) == 2
            answers.append(ask(engine, RawInput("", token_ids=token_ids, remote_kv=offer)))
        assert [answer.num_cached_tokens for answer in answers] == [96, 0]
        assert answers[0].token_ids == answers[1].token_ids
        wait_for(lambda: producer._frontend.supervisor.stats.num_ended_offers == 2)


def test_a_buffer_on_another_device_is_refused(tiny, core_of):
    core = core_of(tiny("llama"))
    other_device = "cuda" if core.runner.model.device.type == "cpu" else "cpu"
    with pytest.raises(LoadError, match="kv_buffer_device"):
        core_of(tiny("llama"), nixl() | {"kv_buffer_device": other_device})
