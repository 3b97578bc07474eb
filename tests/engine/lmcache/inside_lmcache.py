"""Whole engines with the real LMCache. One with a large pool is the oracle. test_lmcache.py runs this."""

import os
import random
import shutil
import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from despina import Engine, LoadError
from despina.engine.request import Prompt, Request, Sampling
from despina.engine.runner import gpu_copier
from tests.support.harness import SMALL
from tests.support.ranks import engine_on_ranks
from tests.support.speculation import assert_same, load_core, run
from tests.support.transfers import only_loopback, wait_for  # noqa: F401

NO_SPECULATION = {"num_speculative_tokens": 0}
GREEDY = Sampling(num_logprobs=3)


def requests_of(count, length=100):
    rng = random.Random(0)
    prompts = [Prompt(rng.choices(range(10, 200), k=length)) for _ in range(count)]
    return [Request(index, prompt, 6, GREEDY) for index, prompt in enumerate(prompts)]


def lmcache(kv_role="kv_both", **options):
    options = {"max_local_cpu_size": 0.02, "lookup_timeout_ms": 60_000, "blocking_timeout_secs": 60} | options
    extra = {f"lmcache.{key}": value for key, value in options.items()}
    config = {"kv_connector": "LMCacheConnectorV1", "kv_role": kv_role, "kv_connector_extra_config": extra}
    return {"kv_transfer_config": config}


def in_folder(folder, **options):
    return lmcache(remote_url=f"fs://localhost:0{folder}", **options)


def answers(core, requests):
    """Like `run`, but with no limit on the steps, of which many only wait for LMCache."""
    tokens = {request.id: [] for request in requests}
    for request in requests:
        core.scheduler.add(request)
    while core.scheduler.has_work:
        for token in core.step().tokens:
            tokens[token.request_id].append(token)
    assert core.scheduler.pool.usage == 0
    return tokens


def check(core, oracle, requests):
    """Compare the answers, and return how many tokens came from a connector."""
    before = core.scheduler.counts.num_external_hits
    expected = run(oracle, requests)
    for request_id, answer in answers(core, requests).items():
        assert_same(answer, expected[request_id])
    return core.scheduler.counts.num_external_hits - before


@pytest.fixture(autouse=True)
def small_bays(monkeypatch):
    """So a load has more parts than there are bays."""
    monkeypatch.setattr(gpu_copier, "_BUFFER_BYTES", 1)


@pytest.fixture
def load():
    with ExitStack() as stack:

        def load(folder, **settings):
            core = load_core(folder, NO_SPECULATION, enforce_eager=True, **settings)
            stack.callback(core.runner.copy_jobs.close)
            return core

        yield load


def test_evicted_blocks_come_back_from_lmcaches_memory_and_nothing_is_tracked(tiny, load, monkeypatch):
    oracle = load(tiny("llama"))
    core = load(
        tiny("llama"), kv_offloading_backend="lmcache", kv_offloading_size=0.02, num_gpu_blocks_override=16
    )
    requests = requests_of(6)
    assert [check(core, oracle, [request]) for request in requests * 2] == [0] * 6 + [96] * 6
    core.overlaps = True
    assert check(core, oracle, requests) > 0

    from lmcache.usage_telemetry import is_usage_tracking_enabled

    monkeypatch.delenv("DO_NOT_TRACK")
    assert os.environ["LMCACHE_TRACK_USAGE"] == "false"
    assert not is_usage_tracking_enabled()


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "deepseek_v3", "qwen3_next"])
def test_every_kind_of_cache_outlives_its_engine(name, tiny, load, tmp_path):
    oracle = load(tiny(name))
    requests = requests_of(3)
    first = load(tiny(name), **in_folder(tmp_path))
    assert check(first, oracle, requests) == 0
    first.runner.copy_jobs.close()
    second = load(tiny(name), **in_folder(tmp_path))
    assert check(second, oracle, requests) == oracle.scheduler.counts.num_cached_tokens > 0


def test_a_chats_next_turn_is_found_by_another_engine_as_lmcaches_file_says(
    tiny, load, tmp_path, monkeypatch
):
    path = tmp_path / "lmcache.yaml"
    path.write_text(f"chunk_size: 256\nlocal_cpu: false\nremote_url: fs://localhost:0{tmp_path}/kv\n")
    monkeypatch.setenv("LMCACHE_CONFIG_FILE", str(path))
    producer = load(tiny("llama"), **lmcache("kv_producer"))
    consumer = load(tiny("llama"), **lmcache("kv_consumer"))
    oracle = load(tiny("llama"))
    (request,) = requests_of(1, length=44)
    answer = [token.token_id for token in answers(producer, [request])[0]]
    next_turn = replace(request, prompt=Prompt([*request.prompt.token_ids, *answer, *range(10, 50)]))
    assert check(consumer, oracle, [next_turn]) == 48
    assert len(list(tmp_path.glob("kv/*"))) == 3
    assert check(consumer, oracle, [replace(next_turn, cache_salt=b"another's")]) == 0


def test_other_weights_or_another_layout_find_nothing(tiny, load, tmp_path):
    requests = requests_of(1)
    settings = in_folder(tmp_path / "kv")
    answers(load(tiny("llama"), **settings), requests)
    copy = shutil.copytree(tiny("llama"), tmp_path / "copy")
    assert check(load(copy, **settings), load(copy), requests) == 96
    fp8 = {"kv_cache_dtype": "fp8"}
    assert check(load(copy, **settings, **fp8), load(copy, **fp8), requests) == 0

    (copy / "preprocessor_config.json").write_text('{"do_normalize": false}')
    assert check(load(copy, **settings), load(copy), requests) == 0

    tuned = shutil.copytree(tiny("llama"), tmp_path / "tuned")
    weights = load_file(copy / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] *= 2
    save_file(weights, tuned / "model.safetensors")
    assert check(load(tuned, **settings), load(tuned), requests) == 0


def _cut(path):
    os.truncate(path, path.stat().st_size // 2)


def _flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("tier", "damage"), [("disk", _cut), ("disk", os.remove), ("remote", _cut), ("remote", _flip_a_bit)]
)
def test_a_damaged_block_is_computed_and_stored_again(tier, damage, tiny, load, tmp_path):
    settings = in_folder(tmp_path, local_cpu=False)
    if tier == "disk":
        settings = lmcache(local_cpu=False, local_disk=f"file://{tmp_path}", max_local_disk_size=1)
    core = load(tiny("llama"), num_gpu_blocks_override=16, **settings)
    oracle = load(tiny("llama"))
    request, *others = requests_of(4)
    check(core, oracle, [request])
    damage(min(tmp_path.iterdir()))
    for expected_hits in (0, 96):
        check(core, oracle, others)  # these evict it
        assert check(core, oracle, [request]) == expected_hits
    assert core.scheduler.counts.num_failed_loads == 1


@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_a_tier_that_cannot_be_written_to_harms_no_other_and_is_used_again_later(
    tier, tiny, load, tmp_path, monkeypatch, caplog
):
    monkeypatch.undo()  # so that one write has several blocks
    folder = tmp_path / "kv"
    oracle = load(tiny("llama"))
    entry_bytes = oracle.runner.pool.layout.bytes_per_block + 4096
    size = {"max_local_cpu_size": 16 * entry_bytes / 2**30}
    settings = in_folder(folder, **size)
    if tier == "disk":
        settings = lmcache(local_disk=str(folder), max_local_disk_size=1, **size)
    core = load(tiny("llama"), num_gpu_blocks_override=8, **settings)
    folder.rmdir()
    *requests, later = requests_of(6)
    for request in requests:
        check(core, oracle, [request])
    cached_before = core.scheduler.counts.num_cached_tokens
    assert check(core, oracle, [requests[-2]]) > 0
    assert core.scheduler.counts.num_cached_tokens - cached_before == 96
    assert "FileNotFoundError" in caplog.text
    folder.mkdir()
    check(core, oracle, [later])
    assert len(list(folder.iterdir())) == 6


@pytest.mark.parametrize("call", ["contains", "get_blocking", "submit_put_task"])
def test_a_store_that_hangs_holds_up_no_step_and_is_used_again_later(call, tiny, load, tmp_path, monkeypatch):
    oracle = load(tiny("llama"))
    stored, decoding, later, fresh = requests_of(4)
    answers(load(tiny("llama"), **in_folder(tmp_path)), [stored, later])
    core = load(tiny("llama"), **in_folder(tmp_path))
    (transfers,) = core.runner.copy_jobs.connectors
    callers = [transfers._finder, transfers._reader, transfers._writer]
    core.scheduler.add(Request(decoding.id, decoding.prompt, 40, GREEDY))
    wait_for(lambda: core.step().tokens)

    from lmcache.inprocess.v1.storage_backend.remote_backend import RemoteBackend

    has_hung = threading.Event()
    may_return = threading.Event()
    real = getattr(RemoteBackend, call)

    def hang(*arguments):
        has_hung.set()
        may_return.wait()
        return real(*arguments)

    monkeypatch.setattr(RemoteBackend, call, hang)
    for caller in callers:
        caller.max_seconds = 1e9
    core.scheduler.add(stored)
    tokens = []

    def has_decoded_beside_the_hang():
        tokens.extend(core.step().tokens)
        return has_hung.is_set() and not core.scheduler.num_running

    wait_for(has_decoded_beside_the_hang)
    assert sum(token.request_id == decoding.id for token in tokens) == 39
    for caller in callers:
        caller.max_seconds = 0.01
    while core.scheduler.has_work:
        tokens.extend(core.step().tokens)
    assert_same(
        [token for token in tokens if token.request_id == stored.id], run(oracle, [stored])[stored.id]
    )
    check(core, oracle, [fresh])

    may_return.set()
    for caller in callers:
        caller.max_seconds = 60
    assert check(core, oracle, [later]) == 96


def test_requests_keep_their_order_and_may_leave_during_a_lookup(tiny, load):
    core = load(tiny("llama"), **lmcache())
    scheduler = core.scheduler
    for request in requests_of(4, length=20):
        scheduler.add(request)
    assert not scheduler.schedule().admissions
    jobs = scheduler.loads.take_jobs()
    scheduler.remove(1)
    for ended in (jobs[:1], jobs[1:]):
        scheduler.end_jobs({job.number: True for job in ended})
    assert [admission.request.id for admission in scheduler.schedule().admissions] == [0, 2, 3]


def test_it_works_behind_the_host_tier(tiny, load, tmp_path):
    oracle = load(tiny("llama"))
    requests = requests_of(6)
    answers(load(tiny("llama"), **in_folder(tmp_path)), requests)
    core = load(tiny("llama"), num_gpu_blocks_override=16, kv_offloading_size=0.02, **in_folder(tmp_path))
    assert check(core, oracle, requests) == 6 * 96
    shutil.rmtree(tmp_path)
    check(core, oracle, requests)
    assert core.scheduler.counts.num_cached_tokens == 2 * 6 * 96


def test_a_full_memory_drops_what_was_used_longest_ago_and_the_disk_keeps_it(tiny, load, tmp_path, caplog):
    oracle = load(tiny("llama"))
    entry_bytes = oracle.runner.pool.layout.bytes_per_block + 4096  # LMCache allocates whole pages
    size = {"max_local_cpu_size": 27 * entry_bytes / 2**30}  # for four and a half prompts
    disk = {"local_disk": str(tmp_path), "max_local_disk_size": 1}
    requests = requests_of(7)
    turns = [requests[index] for index in (0, 1, 2, 3, 0, 4, 5, 6, 0, 1)]
    for options, last_hits in [(size, 0), (size | disk, 96)]:
        core = load(tiny("llama"), num_gpu_blocks_override=8, **lmcache(**options))
        hits = [check(core, oracle, [request]) for request in turns]
        assert hits == [0, 0, 0, 0, 96, 0, 0, 0, 96, last_hits]
    assert "Failed to allocate" not in caplog.text


def test_each_rank_gets_its_own_part_back(tiny, tmp_path):
    (request,) = requests_of(1)
    prompt = {"prompt_token_ids": request.prompt.token_ids, "max_tokens": 8, "temperature": 0}
    with Engine(tiny("llama"), **SMALL) as engine:
        expected = engine.generate(**prompt).token_ids
    for num_cached in (0, 96):
        with engine_on_ranks(tiny("llama"), **in_folder(tmp_path)) as engine:
            output = engine.generate(**prompt)
            wait_for(lambda: len(list(tmp_path.glob("*.data"))) == 2 * 6)
        assert (output.token_ids, output.num_cached_tokens) == (expected, num_cached)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_blending": True}, "`enable_blending` is not supported"),
        ({"remote_serde": "cachegen"}, "`remote_serde` is not supported"),
        ({"chunk_size": 512}, "`chunk_size` is not supported"),
        ({"local_dsk": "/x"}, "did you mean `local_disk`"),
        ({"local_cpu": "perhaps"}, "`local_cpu` cannot be"),
        ({"local_cpu": False}, "nowhere to store"),
        ({"local_disk": "/x"}, "needs `max_local_disk_size`"),
        ({"save_decode_cache": False}, "`save_decode_cache` cannot be false"),
        ({"remote_url": "external://localhost:0/mine"}, "`remote_url` must start with"),
        ({"remote_url": "fs:///no/host"}, "cannot open `remote_url`"),
        ({"max_local_cpu_size": 1e6}, "the host has room for"),
    ],
)
def test_lmcaches_settings_are_honoured_or_refused(options, cause, tiny, load):
    with pytest.raises(LoadError, match=cause):
        load(tiny("llama"), **lmcache(**options))


def test_as_an_offloading_backend_it_only_warns_of_them(tiny, load, monkeypatch, caplog):
    monkeypatch.setenv("LMCACHE_ENABLE_P2P", "True")
    core = load(tiny("llama"), kv_offloading_backend="lmcache", kv_offloading_size=0.02)
    assert not core.scheduler.loads.connectors
    assert "`enable_p2p` is not supported" in caplog.text
