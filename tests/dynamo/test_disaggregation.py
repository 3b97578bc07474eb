"""Prefill and decode workers behind the real Dynamo. The oracle is one engine that does both."""

import base64
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from despina import Engine, LoadError
from despina.dynamo.disaggregation import PrefillRole, settings_for_mode
from despina.engine.executor.messages import Stats
from tests.support.adapters import adapted_oracle
from tests.support.conversations import passage
from tests.support.fleet import TIMEOUT, Fleet, download
from tests.support.media import picture
from tests.support.metrics import Page
from tests.support.real_models import SMOLLM2

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
READ_TOKENS = "vllm:external_prefix_cache_hits_total"
ENDED = "vllm:request_success_total"
FAILURES = "despina:kv_load_failures_total"
WITH_IDS = {"extra_fields": ["completion_token_ids", "worker_id"]}
SETTINGS = {"dtype": "float32", "num_gpu_blocks_override": 128}
# A machine under load must not make a transfer fail.
PATIENT = (
    '{"kv_connector": "NixlConnector", "kv_role": "kv_both", '
    '"kv_connector_extra_config": {"kv_lease_duration": 600, "kv_read_timeout": 600}}'
)


class Pair:
    """A prefill worker and a decode worker of one model, in a Dynamo namespace of their own."""

    def __init__(self, fleet, name, model, *flags):
        self.fleet = fleet
        self.name = name
        self.model = model
        self.flags = flags
        self.prefill = self.start("prefill")
        self.decode = self.start("decode")

    def start(self, mode):
        port = 9100 + len(self.fleet.members)
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in SETTINGS.items()]
        flags += [f"--served-model-name={self.name}", f"--disaggregation-mode={mode}"]
        flags += [f"--kv-transfer-config={PATIENT}", *self.flags]
        worker = self.fleet.start_worker(
            self.model, *flags, DYN_NAMESPACE=self.name, DYN_SYSTEM_PORT=str(port)
        )
        worker.system = self.fleet.client(port)
        return worker

    def wait_until_disaggregated(self):
        """The front end lists the model a little before it sends prompts to the prefill worker."""
        self.fleet.wait_until_ready(self.prefill, self.decode)
        body = {"model": self.name, "prompt": "a", "max_tokens": 1}

        def is_prefilled():
            self.fleet.front_end.http.post("/v1/completions", json=body)
            return count(self.prefill, "vllm:prompt_tokens_total")

        self.fleet.wait_for(is_prefilled)

    def complete(self, token_ids, **fields):
        body = {"model": self.name, "prompt": token_ids, "max_tokens": 12, "temperature": 0} | fields
        body.setdefault("nvext", WITH_IDS)
        return self.fleet.front_end.post("/v1/completions", **body)


def count(worker, name):
    return Page(worker.system.get("/metrics").text).total(name)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("adapters")
    adapted_oracle(tiny("qwen2_vl"), folder / "tuned", seed=0)
    return folder


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, tiny, adapters):
    download(SMOLLM2)
    no_chats = "--endpoint-types=completions"
    models = {
        "dense": [SMOLLM2],
        "window": [tiny("gemma3_text"), no_chats],
        "recurrent": [tiny("qwen3_next"), no_chats],
        "vision": [tiny("qwen2_vl"), "--enable-lora", f"--lora-modules=tuned={adapters}/tuned"],
    }
    with Fleet(tmp_path_factory.mktemp("fleet"), DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS="0") as fleet:
        pairs = {name: Pair(fleet, name, *words) for name, words in models.items()}
        for pair in pairs.values():
            pair.wait_until_disaggregated()
        yield pairs


@pytest.fixture(scope="module")
def smollm2():
    with Engine(SMOLLM2, **SETTINGS) as engine:
        yield engine


def ids_of(answer):
    return answer["nvext"]["completion_token_ids"]


def text_of(answer):
    return answer["choices"][0]["text"]


def prompt_ids(seed, length):
    return random.Random(seed).choices(range(40, 120), k=length)


def check_pair(pair, engine, prompts):
    """The decode worker must read all that one engine would reuse of the same prompt."""
    read_before = count(pair.decode, READ_TOKENS)
    num_reusable = 0
    sampling = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    for token_ids in prompts:
        answer = pair.complete(token_ids, logprobs=1, **sampling)
        expected = engine.generate(prompt_token_ids=token_ids, logprobs=1, **sampling)
        chosen = [
            ranked[token_id].logprob
            for token_id, ranked in zip(expected.token_ids, expected.logprobs, strict=True)
        ]
        # Dynamo passes them on as float32, which they are.
        assert np.float32(answer["choices"][0]["logprobs"]["token_logprobs"]).tolist() == chosen
        assert ids_of(answer) == expected.token_ids
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        num_reusable += engine.generate(prompt_token_ids=token_ids, max_tokens=1).num_cached_tokens
    assert num_reusable > sum(map(len, prompts)) / 2
    pair.fleet.wait_for(lambda: count(pair.decode, READ_TOKENS) >= read_before + num_reusable)
    assert count(pair.decode, READ_TOKENS) == read_before + num_reusable
    assert count(pair.decode, FAILURES) == 0
    pair.fleet.wait_for(lambda: count(pair.prefill, "vllm:kv_cache_usage_perc") == 0)


def test_a_dense_model_answers_as_on_one_worker(pairs, smollm2):
    texts = [passage(random.Random(num_words), num_words) for num_words in (3, 40, 120)]
    prompts = [
        smollm2.generate(text, max_tokens=1, return_token_ids=True, cache_salt="ids").prompt_token_ids
        for text in texts
    ]
    check_pair(pairs["dense"], smollm2, prompts)


@pytest.mark.parametrize("name", ["window", "recurrent"])
def test_other_kinds_of_cache_answer_as_on_one_worker(name, pairs):
    with Engine(pairs[name].model, **SETTINGS) as engine:
        check_pair(pairs[name], engine, [prompt_ids(length, length) for length in (5, 97, 230)])


def test_the_decode_worker_samples_every_token(pairs, smollm2):
    pair = pairs["dense"]
    token_ids = prompt_ids(0, 40)
    sampling = {"temperature": 1, "seed": 7, "max_tokens": 6}
    choices = pair.complete(token_ids, n=2, nvext={}, **sampling)["choices"]
    first, second = (choice["text"] for choice in sorted(choices, key=lambda choice: choice["index"]))
    assert first == smollm2.generate(prompt_token_ids=token_ids, **sampling).text != second
    assert text_of(pair.complete(token_ids, guided_choice=["red sky", "blue sea"])) in ("red sky", "blue sea")

    # An answer whose first token ends it.
    first_id = smollm2.generate(prompt_token_ids=token_ids, temperature=0, max_tokens=1).token_ids[0]
    stopped = pair.complete(token_ids, stop_token_ids=[first_id])
    assert stopped["choices"][0]["finish_reason"] == "stop"
    assert (
        pair.complete(token_ids, stop_token_ids=[first_id], min_tokens=3)["usage"]["completion_tokens"] >= 3
    )


def test_an_answer_outlives_its_decode_worker(pairs):
    pair = pairs["window"]
    body = {"prompt": prompt_ids(1, 100), "max_tokens": 1200, "temperature": 1, "seed": 1, "ignore_eos": True}
    expected = ids_of(pair.complete([], **body))
    old = pair.decode
    new = pair.start("decode")
    pair.fleet.wait_until_ready(new)
    workers = {old.id: old, new.id: new}
    ended_before = {}

    def kill_if_unfinished(worker):
        """Its engine is paused first, since this client may lag behind by the whole answer."""
        (core,) = psutil.Process(worker.process.pid).children()
        core.suspend()
        if count(worker, ENDED) == ended_before[worker]:
            workers.pop(worker.id).kill()
        else:
            core.resume()

    def loses_its_worker():
        ended_before.update({worker: count(worker, ENDED) for worker in (old, new)})
        token_ids = []
        for chunk in pair.fleet.front_end.stream("/v1/completions", model=pair.name, nvext=WITH_IDS, **body):
            extensions = chunk.get("nvext", {})
            if not token_ids and len(workers) == 2:
                kill_if_unfinished(workers[extensions["worker_id"]["decode_worker_id"]])
            token_ids += extensions.get("completion_token_ids", [])
        assert token_ids == expected
        return len(workers) == 1

    pair.fleet.wait_for(loses_its_worker)
    (pair.decode,) = workers.values()
    pair.fleet.wait_for(lambda: count(pair.decode, ENDED) > ended_before[pair.decode])
    assert count(pair.decode, FAILURES) == 0


def test_no_request_fails_when_a_prefill_engine_aborts(pairs):
    """UCX over TCP may do that to an engine whose reader has died. Here it still has an offer open."""
    pair = pairs["window"]
    fleet = pair.fleet
    workers = [pair.prefill, pair.start("prefill")]
    fleet.wait_until_ready(*workers)
    decode_worker = psutil.Process(pair.decode.process.pid)
    read_before = count(pair.decode, READ_TOKENS)
    prompts = []
    with ThreadPoolExecutor(1) as client, Engine(pair.model, **SETTINGS) as engine:

        def ask():
            """Return the id of the worker that has computed the prompt."""
            token_ids = prompt_ids(1000 + len(prompts), 100)
            prompts.append(token_ids)
            expected = engine.generate(prompt_token_ids=token_ids, max_tokens=12, temperature=0)
            answer = pair.complete(token_ids)
            assert ids_of(answer) == expected.token_ids
            return answer["nvext"]["worker_id"]["prefill_worker_id"]

        fleet.wait_for(lambda: ask() == workers[1].id)
        before = {worker: count(worker, ENDED) for worker in workers}

        def workers_with_an_offer():
            return [worker for worker in workers if count(worker, ENDED) > before[worker]]

        decode_worker.suspend()
        try:
            unread = client.submit(ask)
            (victim,) = fleet.wait_for(workers_with_an_offer)
            (core,) = psutil.Process(victim.process.pid).children()
            core.rlimit(psutil.RLIMIT_CORE, (0, 0))
            core.send_signal(signal.SIGABRT)
            fleet.wait_for(lambda: "The engine has stopped" in victim.log)
        finally:
            decode_worker.resume()
        unread.result()

        # Requests go on while it restarts, and then it gets some again.
        fleet.wait_for(lambda: ask() and "The engine has restarted" in victim.log)
        fleet.wait_for(lambda: ask() == victim.id)
        num_reusable = engine.generate(prompt_token_ids=prompts[-1], max_tokens=1).num_cached_tokens
    num_read = (len(prompts) - 1) * num_reusable
    fleet.wait_for(lambda: count(pair.decode, READ_TOKENS) >= read_before + num_read)
    assert count(pair.decode, FAILURES) == 1


@pytest.mark.parametrize("adapter", [None, "tuned"])
def test_a_chat_with_an_image_answers_as_on_one_worker(adapter, pairs, adapters):
    pair = pairs["vision"]
    front_end = pair.fleet.front_end
    url = "data:image/png;base64," + base64.b64encode(picture(90, 60)).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "and so on " * 9}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 12, "temperature": 0}
    with Engine(pair.model, **SETTINGS, runtime_lora_dir=str(adapters)) as engine:
        engine.load_lora_adapter("tuned", "tuned")
        expected = engine.generate(**body, lora_name=adapter)
        num_reusable = engine.generate(**body, lora_name=adapter).num_cached_tokens
    pair.fleet.wait_for(lambda: "tuned" in front_end.models())
    read_before = count(pair.decode, READ_TOKENS)
    answer = front_end.post("/v1/chat/completions", model=adapter or pair.name, nvext=WITH_IDS, **body)
    assert ids_of(answer) == expected.token_ids
    pair.fleet.wait_for(lambda: count(pair.decode, READ_TOKENS) > read_before)
    assert count(pair.decode, READ_TOKENS) == read_before + num_reusable


def test_a_prefill_worker_drains_only_once_its_kv_is_read(pairs):
    pair = pairs["recurrent"]
    fleet = pair.fleet
    read_before = count(pair.decode, READ_TOKENS)
    ended_before = count(pair.prefill, ENDED)
    decode_worker = psutil.Process(pair.decode.process.pid)
    with ThreadPoolExecutor(1) as client:
        decode_worker.suspend()
        try:
            answer = client.submit(pair.complete, prompt_ids(2, 200))
            fleet.wait_for(lambda: count(pair.prefill, ENDED) > ended_before)
            pair.prefill.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                pair.prefill.process.wait(2)
        finally:
            decode_worker.resume()
        assert answer.result()["usage"]["completion_tokens"]
    assert pair.prefill.process.wait(TIMEOUT) == 0
    fleet.wait_for(lambda: count(pair.decode, READ_TOKENS) > read_before)
    assert count(pair.decode, FAILURES) == 0


@pytest.mark.parametrize("loss", [{"end_cause": "it has died"}, {"is_restarting": True}])
def test_a_drain_does_not_wait_for_the_offers_of_a_lost_engine(loss):
    supervisor = SimpleNamespace(stats=Stats(), end_cause=None, is_restarting=False)
    role = PrefillRole(supervisor)
    role.complete({}, SimpleNamespace(kv_offer={"lease": 0}), {})
    assert not role.is_quiescent()
    vars(supervisor).update(loss)
    assert role.is_quiescent()


def test_a_mode_implies_its_connector():
    for mode, role in [("prefill", "kv_producer"), ("decode", "kv_consumer")]:
        connectors = settings_for_mode({"model": "any", "kv_offloading_size": 1}, mode).connectors
        assert (connectors.nixl.kv_role, connectors.host_bytes) == (role, 2**30)
    assert settings_for_mode({"model": "any"}, "agg").connectors.nixl is None
    consumer = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
    with pytest.raises(LoadError, match="kv_producer or kv_both"):
        settings_for_mode({"model": "any", "kv_transfer_config": consumer}, "prefill")
