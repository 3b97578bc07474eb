"""Whole engines whose evicted blocks go to host memory. An engine with a large pool is the oracle."""

import json
import math
import random
from dataclasses import replace

import pytest

from despina import Engine, LoadError
from despina.engine.config.settings import parse_settings, read_model_json
from despina.engine.request import Prompt, Request, Sampling
from despina.engine.runner import host_memory
from despina.engine.startup import host_tier
from tests.support.adapters import adapted_oracle
from tests.support.cases import CASES
from tests.support.harness import SMALL, Harness
from tests.support.mtp import with_mtp
from tests.support.ranks import engine_on_ranks
from tests.support.real_models import SMOLLM2
from tests.support.speculation import assert_same, load_core, run
from tests.support.text_encoders import TinyEncoder

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
NO_SPECULATION = {"num_speculative_tokens": 0}
GREEDY = Sampling(num_logprobs=3)
OFFLOADING = {"num_gpu_blocks_override": 16, "kv_offloading_size": 0.05, "enforce_eager": True}
HOST = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": 1e9}}
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


def text_requests(count=8, length=100):
    rng = random.Random(0)
    prompts = [Prompt(rng.choices(range(10, 200), k=length)) for _ in range(count)]
    return [Request(index, prompt, 6, GREEDY) for index, prompt in enumerate(prompts)]


def check_second_round(folder, requests, speculation=NO_SPECULATION, adapters=None, **settings):
    """Each request runs twice, and reuses as much as with a large pool. Return the scheduler's counts."""
    roomy = load_core(folder, NO_SPECULATION, adapters, enforce_eager=True, **settings)
    core = load_core(folder, speculation, adapters, **OFFLOADING | settings)
    for _ in range(2):
        for request in requests:
            core.overlaps = request.id % 2 == 1
            assert_same(run(core, [request])[request.id], run(roomy, [request])[request.id])
    counts = core.scheduler.counts
    assert counts.num_cached_tokens == roomy.scheduler.counts.num_cached_tokens
    assert counts.num_external_hits > counts.num_cached_tokens / 2

    expected = run(roomy, requests)
    for request_id, answer in run(core, requests).items():  # all at once, with loads beside decodes
        assert_same(answer, expected[request_id])
    return counts


@pytest.fixture(autouse=True)
def a_block_a_step(monkeypatch):
    monkeypatch.setattr(host_memory, "_CPU_BYTES_PER_STEP", 1)


@pytest.mark.device
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "deepseek_v3", "qwen3_next"])
def test_every_kind_of_cache_comes_back(name, tiny):
    check_second_round(tiny(name), text_requests(12))


@pytest.mark.device
def test_an_fp8_cache_comes_back(tiny):
    check_second_round(tiny("llama"), text_requests(), kv_cache_dtype="fp8")


@pytest.mark.device
@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_speculation_goes_on_after_a_load(method, tiny, tmp_path):
    folder = with_mtp(tiny("glm4_moe"), tmp_path, copies_tokens=True)
    config = {"method": method, "model": str(folder)}
    assert check_second_round(folder, text_requests(), config).num_accepted_tokens > 0


def test_adapters_keep_their_blocks_apart(tiny, tmp_path):
    adapters = {}
    for seed, name in enumerate("ab"):
        adapted_oracle(tiny("llama"), tmp_path / name, seed)
        adapters[name] = str(tmp_path / name)
    requests = [replace(request, adapter=number) for request in text_requests(3) for number in range(3)]
    requests = [replace(request, id=index) for index, request in enumerate(requests)]
    check_second_round(tiny("llama"), requests, adapters=adapters, enable_lora=True)


@pytest.mark.parametrize("name", ["smolvlm", "mllama"])
def test_prompts_with_images_come_back(name, tiny):
    harness = Harness(tiny(name))
    cases = [case for case in CASES[name] if case.images][:2]
    cases = [replace(case, text=f"{case.text} {'and so on ' * 5}") for case in cases]
    requests = [Request(20 + index, harness.prompt(case), 6, GREEDY) for index, case in enumerate(cases)]
    roomy = load_core(tiny(name), NO_SPECULATION, enforce_eager=True)
    core = load_core(tiny(name), NO_SPECULATION, **OFFLOADING | {"num_gpu_blocks_override": 32})
    for request in requests:
        run(core, [request])
    run(core, text_requests(12))
    for request in requests:
        before = core.scheduler.counts.num_external_hits
        assert_same(run(core, [request])[request.id], run(roomy, [request])[request.id])
        assert core.scheduler.counts.num_external_hits > before


def hold_conversations(num_turns=3, **settings):
    """Have eight conversations with SmolLM2 take turns, and return the outputs."""
    rules = "Answer in one short sentence, for a child who has never seen one, and use only simple words."
    histories = []
    for animals in ("Cats", "Dogs", "Whales", "Bees", "Owls", "Frogs", "Horses", "Ants"):
        histories.append([{"role": "system", "content": f"{animals} are the topic of this talk. {rules}"}])
    outputs = []
    with Engine(SMOLLM2, **SMALL | settings) as engine:
        for turn in range(num_turns):
            for messages in histories:
                messages.append({"role": "user", "content": f"Name fact {turn + 1}."})
                output = engine.generate(messages=messages, max_tokens=6, temperature=0, ignore_eos=True)
                messages.append({"role": "assistant", "content": output.text})
                outputs.append(output)
    return outputs


def test_real_conversations_that_outnumber_the_pool_come_back_from_the_host(monkeypatch):
    monkeypatch.undo()
    expected = hold_conversations()
    longest = max(output.num_input_tokens + len(output.token_ids) for output in expected)
    for_two = {"num_gpu_blocks_override": 2 * math.ceil(longest / 16)}
    assert not any(output.num_cached_tokens for output in hold_conversations(num_turns=2, **for_two))
    outputs = hold_conversations(kv_offloading_size=0.1, **for_two)
    for output, oracle in zip(outputs, expected, strict=True):
        assert (output.token_ids, output.num_cached_tokens) == (oracle.token_ids, oracle.num_cached_tokens)
    assert min(output.num_cached_tokens for output in outputs[8:]) >= 48


def test_each_rank_keeps_its_part_of_the_blocks(tiny):
    prompts = [request.prompt.token_ids for request in text_requests()] * 2
    sampling = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    with Engine(tiny("llama"), device="cpu", **SMALL) as roomy:
        expected = [roomy.generate(prompt_token_ids=ids, **sampling) for ids in prompts]
    with engine_on_ranks(tiny("llama"), **OFFLOADING) as engine:
        outputs = [engine.generate(prompt_token_ids=ids, **sampling) for ids in prompts]
    assert [output.num_cached_tokens for output in outputs] == [0] * 8 + [96] * 8
    for output, oracle in zip(outputs, expected, strict=True):
        assert output.token_ids == oracle.token_ids
        assert output.cumulative_logprob == pytest.approx(oracle.cumulative_logprob, abs=1e-3)


def test_a_load_is_spread_over_steps_in_which_another_decodes(tiny):
    core = load_core(tiny("llama"), NO_SPECULATION, **OFFLOADING)
    requests = text_requests()
    run(core, requests)
    core.scheduler.add(Request(10, Prompt([5]), max_tokens=30))
    core.scheduler.add(requests[0])
    steps = []
    while not steps or 0 not in steps[-1]:
        steps.append({token.request_id for token in core.step().tokens})
    assert len(steps) > 6 and all(10 in step for step in steps)
    assert core.stats().num_external_hits == 96


@pytest.mark.parametrize(
    ("settings", "host_bytes", "has_nixl"),
    [
        ({"kv_offloading_size": "1.5"}, 3 << 29, False),
        ({"kv_transfer_config": json.dumps(HOST)}, 10**9, False),
        ({"kv_transfer_config": HOST, "kv_offloading_size": 2}, 2 << 30, False),
        ({"kv_transfer_config": NIXL, "kv_offloading_size": 2}, 2 << 30, True),
        (
            {
                "kv_transfer_config": {
                    "kv_connector": "MultiConnector",
                    "kv_connector_extra_config": {"connectors": [NIXL, HOST]},
                }
            },
            10**9,
            True,
        ),
        ({"kv_transfer_config": "[]", "kv_events_config": "null", "kv_offloading_size": 0}, 0, False),
    ],
)
def test_vllms_ways_to_ask_for_connectors(settings, host_bytes, has_nixl):
    connectors = parse_settings({"model": "m", **settings}).connectors
    assert (connectors.host_bytes, connectors.nixl is not None) == (host_bytes, has_nixl)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"kv_connector": "LMCacheConnectorV1"}, "docs/lmcache.md has the command"),
        ({"kv_connector": "LMCacheMPConnector"}, "LMCacheMPConnector is not supported"),
        ({"kv_connector": "DynamoConnector", "kv_connector_module_path": "kvbm"}, "DynamoConnector is not"),
        ({"kv_role": "kv_both"}, "`kv_connector` is missing"),
        ({"kv_connector": "OffloadingConnector"}, "needs `cpu_bytes_to_use`"),
        ({"kv_connector": "MultiConnector"}, "list the `connectors`"),
        ({"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [HOST] * 2}}, "one"),
        (HOST | {"kv_role": "kv_producer"}, "must be kv_both"),
        (HOST | {"kv_connector_module_path": "mine"}, "no outside code"),
        (HOST | {"kv_load_failure_policy": "fail"}, "always computed again"),
        (HOST | {"kv_connector_extra_config": {"eviction_policy": "arc"}}, "`eviction_policy` cannot be"),
        (HOST | {"kv_connector_extra_config": {"store_threshold": 2}}, "unknown key `store_threshold`"),
    ],
)
def test_a_connector_that_cannot_be_had_is_refused(config, cause):
    with pytest.raises(LoadError, match=cause):
        parse_settings({"model": "m", "kv_transfer_config": config})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_offloading_size": 4, "enable_prefix_caching": False}, "needs `enable_prefix_caching`"),
        ({"kv_offloading_size": 4, "kv_offloading_backend": "lmcache"}, "is not installed"),
        ({"kv_offloading_size": -1}, "`kv_offloading_size` cannot be"),
    ],
)
def test_what_is_refused_as_a_flag_still_opens_in_a_model_json(settings, cause, tmp_path, caplog):
    with pytest.raises(LoadError, match=cause):
        parse_settings({"model": "m", **settings})
    path = tmp_path / "model.json"
    path.write_text(json.dumps({"model": "m", **settings}))
    assert not any(parse_settings(read_model_json(path)).connectors)
    assert cause in caplog.text


def test_the_host_tier_is_cut_to_the_memory_that_is_free(tiny, monkeypatch, caplog):
    monkeypatch.setattr(host_tier, "free_host_bytes", lambda: 10 << 20)
    core = load_core(tiny("llama"), NO_SPECULATION, **OFFLOADING | {"kv_offloading_size": 4000})
    (tier,) = core.scheduler.loads.connectors
    assert 4 << 20 < tier.slots.num_blocks * core.runner.pool.layout.bytes_per_block <= 8 << 20
    assert "not 4000.00 GiB; lower `kv_offloading_size`" in caplog.text


def test_a_size_below_one_block_offloads_nothing(tiny, caplog):
    core = load_core(tiny("llama"), NO_SPECULATION, **OFFLOADING | {"kv_offloading_size": 1e-8})
    assert not core.scheduler.loads.connectors
    assert "The KV cache is not offloaded: one block takes" in caplog.text


def test_a_model_with_no_cache_opens_and_offloads_nothing(tmp_path, caplog):
    with Engine(TinyEncoder("bert", tmp_path).folder, kv_offloading_size=1) as engine:
        assert len(engine.embed(["Hello"])) == 1
    assert "keeps none" in caplog.text
