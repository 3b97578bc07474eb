"""Publishing in vLLM's form, to real ZMQ sockets."""

import hashlib
import os
import random
import subprocess
import sys
from contextlib import closing

import pytest
import zmq

from despina import LoadError
from despina.engine.config.kv_events import KVEventsConfig
from despina.engine.config.settings import parse_settings
from despina.engine.kv_events.backlog import Backlog
from despina.engine.kv_events.channel import endpoint_of_rank
from despina.engine.kv_events.publisher import ZmqPublisher
from despina.engine.kv_events.wire import block_number
from despina.engine.request import AllBlocksCleared, BlockEvicted, BlockStored, GroupSummary, MediaPlace
from tests.support.kv_events import Mirror, Subscriber, subscribed, zmq_socket
from tests.support.server import free_ports

FULL = GroupSummary(0, "full_attention", 2)
WINDOW = GroupSummary(1, "sliding_window", 2, window=3)
CLEARED = {"type": "AllBlocksCleared"}


@pytest.fixture
def endpoint(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('zmq')}/events"


def publishing(endpoint, rank_prefix=None, num_ranks=1, **fields):
    config = KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint, **fields)
    return closing(ZmqPublisher(config, rank_prefix=rank_prefix, num_ranks=num_ranks))


def block(number, parent=None, **fields):
    parent_key = None if parent is None else b"%d" % parent
    return BlockStored(b"%d" % number, parent_key, FULL, token_ids=[number, number])._replace(**fields)


def test_events_have_vllms_form(endpoint):
    owner = {"lora_name": "pet", "cache_salt": "a secret"}
    events = [
        block(1, media=(MediaPlace(b"cat", 1),), **owner),
        block(2, parent=1, **owner),
        block(3, parent=9, group=WINDOW, medium="host"),
        BlockEvicted(b"2", FULL),
        BlockEvicted(b"1", FULL),
        BlockEvicted(b"3", WINDOW, medium="host"),
        AllBlocksCleared(),
    ]
    with publishing(endpoint, topic="kv@pod@model") as publisher, subscribed(endpoint, "kv@") as subscriber:
        publisher.publish(events)
        received = subscriber.read()
    one, two, three = [block_number(key) for key in (b"1", b"2", b"3")]
    cat, salt = [hashlib.sha256(data).hexdigest() for data in (b"cat", b"a secret")]
    assert received == [
        {
            "type": "BlockStored",
            "block_hashes": [one, two],
            "parent_block_hash": None,
            "token_ids": [1, 1, 2, 2],
            "block_size": 2,
            "lora_id": None,
            "medium": "GPU",
            "lora_name": "pet",
            "extra_keys": [[[cat, 1], f"dynamo-cache-salt:{salt}"], None],
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        },
        {
            "type": "BlockStored",
            "block_hashes": [three],
            "parent_block_hash": block_number(b"9"),
            "token_ids": [3, 3],
            "block_size": 2,
            "lora_id": None,
            "medium": "CPU",
            "lora_name": None,
            "extra_keys": [None],
            "group_idx": 1,
            "kv_cache_spec_kind": "sliding_window",
            "kv_cache_spec_sliding_window": 3,
        },
        {"type": "BlockRemoved", "block_hashes": [two, one], "medium": "GPU", "group_idx": 0},
        {"type": "BlockRemoved", "block_hashes": [three], "medium": "CPU", "group_idx": 1},
        CLEARED,
    ]
    (topic, first, _), (_, second, _) = subscriber.messages
    assert topic == b"kv@pod@model" and len(first) == 8
    assert int.from_bytes(second) == int.from_bytes(first) + 1


def test_private_blocks_and_a_states_further_parts_are_not_published(endpoint):
    with publishing(endpoint) as publisher, subscribed(endpoint) as subscriber:
        publisher.publish([block(1, is_private=True), block(2, part=1)])
        publisher.publish([BlockEvicted(b"1", FULL, is_private=True), BlockEvicted(b"2", FULL, part=1)])
        publisher.publish([block(3)])
        (event,) = subscriber.read()
    assert event["token_ids"] == [3, 3]


def test_a_late_subscriber_gets_what_is_cached_with_parents_first(endpoint):
    with publishing(endpoint) as publisher, subscribed(endpoint) as early:
        publisher.publish([block(3, parent=2), block(2, parent=1), block(4), block(1)])
        publisher.publish([BlockEvicted(b"4", FULL)])
        early.read_until(lambda: len(early.messages) == 3)
        with subscribed(endpoint) as late:
            cleared, stored = late.events
    assert cleared == CLEARED and stored["token_ids"] == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("max_batches", [0, 1, 3])
def test_a_snapshot_stands_in_for_more_than_max_queue_size(max_batches):
    rng, backlog, truth, follower = random.Random(0), Backlog(max_batches), Mirror(), Mirror()
    for _ in range(60):
        num_added = rng.randrange(6)
        for _ in range(num_added):
            numbers = rng.sample(range(1000), 50)
            cached = truth.blocks["device"]
            events = [BlockEvicted(b"%d" % at, FULL) if b"%d" % at in cached else block(at) for at in numbers]
            truth(events)
            backlog.add(events)
        batches = backlog.take()
        is_snapshot = bool(batches) and batches[0][0] == AllBlocksCleared()
        assert is_snapshot == (0 < max_batches < num_added)
        for events in batches:
            follower(events)
        assert follower.blocks == truth.blocks


def test_a_replay_has_the_latest_buffer_steps_and_survives_bad_requests(endpoint):
    """They are more than ZMQ's default high-water mark."""
    replay_endpoint = f"{endpoint}-replay"
    with (
        publishing(endpoint, replay_endpoint=replay_endpoint, buffer_steps=1500, topic="kv") as publisher,
        subscribed(endpoint) as subscriber,
        zmq_socket(zmq.DEALER) as asker,
    ):
        for number in range(1600):
            publisher.publish([block(number)])
        subscriber.read_until(lambda: len(subscriber.blocks) == 1600)
        asker.connect(replay_endpoint)
        asker.send(b"no empty frame")
        asker.send_multipart([b"", b"short"])

        def replay(first):
            asker.send_multipart([b"", first])
            frames = iter(asker.recv_multipart, [b"", b"", b"\xff" * 8, b""])
            return [message[1:] for message in frames]

        assert replay(bytes(8)) == subscriber.messages[-1500:]
        assert replay(subscriber.messages[-2][1]) == subscriber.messages[-2:]


def test_a_subscriber_past_hwm_misses_messages_and_holds_up_no_one(endpoint):
    large = block(0, token_ids=list(range(20_000)))
    with (
        publishing(endpoint, hwm=1, replay_endpoint=f"{endpoint}-replay") as publisher,
        zmq_socket(zmq.SUB) as socket,
        zmq_socket(zmq.DEALER) as asker,
    ):
        socket.setsockopt(zmq.RCVHWM, 1)
        socket.subscribe("")
        socket.connect(endpoint)
        last = int.from_bytes(socket.recv_multipart()[1]) + 100
        for _ in range(100):
            publisher.publish([large])
        asker.connect(f"{endpoint}-replay")
        has_sent_all = False
        while not has_sent_all:
            asker.send_multipart([b"", last.to_bytes(8)])
            has_sent_all = bool(asker.recv_multipart()[-1])
        num_received = 0
        while socket.poll(300):
            socket.recv_multipart()
            num_received += 1
    assert num_received < 100


def test_it_connects_to_an_address_without_a_wildcard_and_sends_all_before_it_closes():
    with zmq_socket(zmq.SUB) as socket:
        socket.subscribe("")
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        subscriber = Subscriber(socket)
        with publishing(f"tcp://127.0.0.1:{port}") as publisher:
            subscriber.read()
            publisher.publish([block(1)])
        subscriber.read_until(lambda: subscriber.blocks)
    assert list(subscriber.blocks.values()) == [[1, 1]]


def test_instances_take_ranks_and_a_further_one_takes_over_from_the_first_that_ends(endpoint):
    ranks = {"rank_prefix": f"despina-test-{os.getpid()}-", "num_ranks": 2}
    with (
        publishing(endpoint, **ranks),
        publishing(endpoint, **ranks) as old,
        publishing(endpoint, **ranks) as new,
        subscribed(f"{endpoint}_dp1") as subscriber,
    ):
        new.publish([block(2)])
        old.publish([block(1)])
        subscriber.read_until(lambda: subscriber.blocks)
        assert list(subscriber.blocks.values()) == [[1, 1]]
        old.close()
        subscriber.read_until(lambda: list(subscriber.blocks.values()) == [[2, 2]])
    assert subscriber.ranks == {1}


def test_a_rank_is_added_to_a_fixed_port():
    assert endpoint_of_rank("tcp://[::1]:5557", 2) == "tcp://[::1]:5559"
    assert endpoint_of_rank("tcp://127.0.0.1:*", 2) == "tcp://127.0.0.1:*"


def test_an_address_in_use_is_refused(endpoint):
    (port,) = free_ports(1)
    replay_endpoint = f"tcp://127.0.0.1:{port}"
    with publishing(endpoint, replay_endpoint=replay_endpoint):
        with pytest.raises(LoadError, match=r"the `endpoint` ipc:.*in use"):
            publishing(endpoint)
        with pytest.raises(LoadError, match=r"the `replay_endpoint` tcp:.*in use"):
            publishing(f"{endpoint}-other", replay_endpoint=replay_endpoint)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"publisher": "kafka"}, "publisher"),
        ({"colour": 1}, "colour"),
        ({"hwm": -1}, "hwm"),
        ({"endpoint": "inproc://events"}, "`endpoint` is 'inproc"),
        ({"endpoint": "tcp://127.0.0.1"}, "must be tcp://HOST:PORT"),
        ({"replay_endpoint": "tcp://127.0.0.1:70000"}, "`replay_endpoint` is"),
        ({"endpoint": "ipc://same", "replay_endpoint": "ipc://same"}, "must differ"),
    ],
)
def test_a_bad_field_is_refused(fields, cause):
    with pytest.raises(LoadError, match=f"`kv_events_config`.*{cause}"):
        parse_settings({"model": "any", "kv_events_config": {"enable_kv_cache_events": True, **fields}})


def test_only_publishing_needs_pyzmq(endpoint):
    program = f"""
import sys
sys.modules["zmq"] = None
from despina.engine.frontend.block_feed import BlockFeed, KVEventsConfig
BlockFeed(print, KVEventsConfig(True, "null"), None, 1)
print("listens")
BlockFeed(print, KVEventsConfig(True, endpoint="{endpoint}"), None, 1)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.stdout == "listens\n"
    assert "LoadError: `kv_events_config` needs pyzmq" in finished.stderr
