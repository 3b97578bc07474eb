"""Routing, faults and scaling, with real SmolLM2 workers behind the real Dynamo."""

import dataclasses
import itertools
import math
import random
import signal
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.conversations import (
    CHAT_ROUTING,
    MODEL,
    WORKER_FLAGS,
    Conversations,
    ask,
    passage,
    wait_until_routed,
)
from tests.support.fleet import TIMEOUT, Fleet, download
from tests.support.metrics import Page
from tests.support.real_models import SMOLLM2

NUM_TOKENS = 64
SYSTEM_PORT = 9090
SHORT_CHATS = Conversations(passage_words=36, question_words=12, answer_tokens=4, num_clients=2)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    download(SMOLLM2)
    # With no grace, only the worker's own drain lets its streams finish.
    with Fleet(
        tmp_path_factory.mktemp("fleet"), CHAT_ROUTING, DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS="0"
    ) as fleet:
        yield fleet


@pytest.fixture
def workers(fleet):
    """Two workers, with a new one for each that an earlier test has ended."""
    workers = fleet.live_workers()
    while len(workers) < 2:
        workers.append(fleet.start_worker(SMOLLM2, *WORKER_FLAGS))
    fleet.wait_until_ready(*workers)
    for worker in workers:
        wait_until_routed(fleet, worker)
    return workers


def questions(count, seed):
    rng = random.Random(seed)
    return [[{"role": "user", "content": f"Explain this: {passage(rng, 20)}"}] for _ in range(count)]


def reused_tokens(turns):
    return sum(answer.cached_tokens for answers in turns for answer in answers)


def requests_by_worker(turns):
    return Counter(answer.worker_id for answers in turns for answer in answers)


def migrated_streams(fleet):
    """How many streams the front end has moved to another worker in their middle."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(fleet.front_end.http.get("/metrics").text)
        for sample in family.samples
        if sample.name == "dynamo_frontend_model_migration_total"
        and sample.labels["migration_type"] == "ongoing_request"
    )


def test_two_workers_reuse_what_one_would(fleet, workers):
    round_robin = fleet.add_front_end("--router-mode=round-robin")
    alone = SHORT_CHATS.hold(fleet.front_end, "A", workers[0])
    routed = SHORT_CHATS.hold(fleet.front_end, "B")
    fleet.wait_for(lambda: MODEL in round_robin.models())
    in_rotation = SHORT_CHATS.hold(round_robin, "C")
    round_robin.kill()

    assert requests_by_worker(alone) == {workers[0].id: 96}
    assert reused_tokens(alone) > 0.6 * sum(answer.prompt_tokens for answers in alone for answer in answers)
    assert reused_tokens(routed) >= 0.9 * reused_tokens(alone)
    assert all(requests_by_worker(routed)[worker.id] >= 6 for worker in workers)
    assert reused_tokens(in_rotation) < 0.9 * reused_tokens(alone)


def test_eight_conversations_on_a_pool_for_two_come_back_from_host_memory(fleet, workers, tmp_path):
    chats = dataclasses.replace(SHORT_CHATS, passage_words=100, num_clients=1, count=8, num_turns=3)
    expected = chats.hold(fleet.front_end, "D", workers[0])
    longest = max(answer.prompt_tokens + answer.completion_tokens for answer in expected[-1])
    pool_for_two = f"--num-gpu-blocks-override={2 * math.ceil(longest / 16)}"
    # Its context is shorter, so Dynamo would not take it beside the others.
    with Fleet(tmp_path, CHAT_ROUTING) as own_fleet:
        flags = [*WORKER_FLAGS, pool_for_two, "--kv-offloading-size=0.1"]
        small = own_fleet.add_worker(SMOLLM2, *flags, DYN_SYSTEM_PORT=str(SYSTEM_PORT))
        system = own_fleet.client(SYSTEM_PORT)
        wait_until_routed(own_fleet, small)
        turns = chats.hold(own_fleet.front_end, "D")
        for answers, expected_answers in zip(turns, expected, strict=True):
            assert [answer.text for answer in answers] == [answer.text for answer in expected_answers]
        assert reused_tokens(turns) == reused_tokens(expected) > 0

        def tokens_from_host():
            return Page(system.get("/metrics").text).total("vllm:external_prefix_cache_hits_total")

        # The last two or three conversations of a turn may still be in the pool.
        own_fleet.wait_for(lambda: tokens_from_host() >= 5 / 8 * reused_tokens(expected))


def test_a_worker_is_added_and_drained_under_load(fleet, workers):
    prompts = questions(3, seed=1)
    undisturbed = [ask(fleet.front_end, messages, 8).text for messages in prompts]
    long_text = ask(fleet.front_end, prompts[0], NUM_TOKENS).text
    num_migrated = migrated_streams(fleet)
    answers = []
    is_over = threading.Event()

    def keep_asking(messages, expected):
        while not is_over.is_set():
            # Each is a new user's, so no worker has it cached.
            answer = ask(fleet.front_end, messages, 8, salt=uuid.uuid4().hex)
            assert answer.text == expected
            answers.append(answer)

    def wait_for_answers(condition):
        fleet.wait_for(lambda: condition() or any(client.done() for client in clients))

    def drain_once(answer):
        if added.is_meant_to_run:
            added.terminate()

    with ThreadPoolExecutor(len(prompts)) as pool:
        clients = [pool.submit(keep_asking, *pair) for pair in zip(prompts, undisturbed, strict=True)]
        try:
            added = fleet.add_worker(SMOLLM2, *WORKER_FLAGS)
            wait_for_answers(lambda: any(answer.worker_id == added.id for answer in answers))
            last_answer = ask(fleet.front_end, prompts[0], NUM_TOKENS, added, on_text=drain_once)
            assert added.process.wait(TIMEOUT) == 0
            num_before = len(answers)
            wait_for_answers(lambda: len(answers) >= num_before + 2 * len(clients))
        finally:
            is_over.set()
            for client in clients:
                client.result()
    assert (last_answer.text, last_answer.worker_id) == (long_text, added.id)
    assert migrated_streams(fleet) == num_migrated


def test_greedy_answers_outlive_their_worker(fleet, workers):
    prompts = questions(4, seed=2)
    victim = workers[0]
    num_migrated = migrated_streams(fleet)

    def kill_in_mid_stream(answer):
        if answer.worker_id == victim.id and len(answer.text) > 10:
            victim.kill()

    # With two of the prompts cached on each worker, the router shares them out in the same way.
    undisturbed = [
        ask(fleet.front_end, messages, NUM_TOKENS, worker).text
        for messages, worker in zip(prompts, itertools.cycle(workers))
    ]
    ask_and_kill = partial(ask, fleet.front_end, num_tokens=NUM_TOKENS, on_text=kill_in_mid_stream)
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(ask_and_kill, prompts))
    assert victim.process.poll() == -signal.SIGKILL
    assert migrated_streams(fleet) > num_migrated
    assert [answer.text for answer in answers] == undisturbed
