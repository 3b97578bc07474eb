"""`kv_events_config` under Triton, with two instances of a model."""

import json

from tests.support.harness import SMALL
from tests.support.kv_events import subscribed
from tests.support.server import wait_for

TWO_INSTANCES = "instance_group [{ count: 2, kind: KIND_CPU }]"


def test_each_instance_publishes_as_a_rank_through_a_restart_and_a_reload(server, tiny, tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('zmq')}/events"
    settings = SMALL | {"kv_events_config": {"enable_kv_cache_events": True, "endpoint": endpoint}}

    def fill_both(block_size):
        """Ask until each rank has reported blocks of `block_size`. Triton chooses the instance."""

        def has_blocks(subscriber):
            while subscriber.socket.poll(0):
                subscriber.read()
            return {len(tokens) for tokens in subscriber.blocks.values()} == {block_size}

        def ask_and_look():
            server.ask("events", text_input="the " * 20, sampling={"max_tokens": 1})
            return has_blocks(first) and has_blocks(second)

        wait_for(ask_and_look)

    others = server.engine_processes()
    with (
        server.serving("events", tiny("llama"), settings, config=TWO_INSTANCES),
        subscribed(endpoint) as first,
        subscribed(f"{endpoint}_dp1") as second,
    ):
        fill_both(block_size=16)
        assert first.blocks == second.blocks  # two processes give the same hashes

        for engine in server.engine_processes() - others:
            engine.kill()
        first.read_until(lambda: not first.blocks)
        second.read_until(lambda: not second.blocks)
        fill_both(block_size=16)

        settings |= {"model": str(tiny("llama")), "block_size": 8}
        (server.repository / "events/1/model.json").write_text(json.dumps(settings))
        server.client.load_model("events")
        fill_both(block_size=8)
    assert (first.ranks, second.ranks) == ({0}, {1})
