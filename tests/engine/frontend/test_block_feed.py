"""The block events of a real engine, as its listeners and subscribers get them."""

import shutil
import threading

import pytest

from despina import Engine
from despina.engine.config.kv_events import UNPUBLISHED_EVENTS
from despina.engine.request import AllBlocksCleared, BlockEvicted, BlockStored
from tests.support.adapters import adapted_oracle
from tests.support.cases import CASES
from tests.support.harness import SMALL
from tests.support.kv_events import Mirror, subscribed
from tests.support.server import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
PICTURE = CASES["gemma3"][0]
PROMPT = list(range(20, 53))
LISTENED_TO = SMALL | {"kv_events_config": UNPUBLISHED_EVENTS}


def listen(engine):
    mirror = Mirror()
    engine._frontend.listen_to_blocks(mirror)
    return mirror


def ask(engine, token_ids=PROMPT, **sampling):
    return engine.stream(prompt_token_ids=token_ids, max_tokens=1, **sampling).result()


def test_a_stuck_or_failing_listener_holds_up_no_token_and_misses_no_event(tiny):
    may_go_on, stuck = threading.Event(), Mirror()

    def wait_and_fail(events):
        may_go_on.wait()
        stuck(events)
        raise RuntimeError("a listener's own fault")

    with Engine(tiny("llama"), **LISTENED_TO | {"num_gpu_blocks_override": 4, "max_model_len": 48}) as engine:
        engine._frontend.listen_to_blocks(wait_and_fail)
        mirror = listen(engine)
        try:
            for first in range(3):
                ask(engine, [first, *PROMPT])
            pool = engine._frontend.supervisor._client._server.core.scheduler.pool
            wait_for(lambda: mirror.blocks["device"].keys() == pool._block_by_hash.keys())
            assert not stuck.events
        finally:
            may_go_on.set()
    assert stuck.events == mirror.events
    assert {type(event) for event in mirror.events[:-1]} == {BlockStored, BlockEvicted}
    assert mirror.events[-1] == AllBlocksCleared()


def test_listening_needs_the_setting(tiny):
    with Engine(tiny("llama"), **SMALL) as engine, pytest.raises(ValueError, match="enable_kv_cache_events"):
        listen(engine)


def test_subscribers_tell_tenants_apart_and_see_no_salt_and_nothing_of_a_user(tiny, tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('zmq')}/events"
    config = {"enable_kv_cache_events": True, "endpoint": endpoint}
    salts = ["", "a secret", "another secret", "a long secret" * 100]
    with (
        Engine(tiny("llama"), kv_events_config=config, **SMALL) as engine,
        subscribed(endpoint) as subscriber,
    ):
        mirror = listen(engine)
        ask(engine, list(range(60, 93)), user="alice")
        for salt in salts:
            ask(engine, cache_salt=salt)
        engine.close()
        subscriber.read_until(lambda: subscriber.num_clearings == 2)
    stored = subscriber.events[1:-1]
    assert [event["token_ids"] for event in stored] == [PROMPT[:32]] * 4
    assert len({str(event["extra_keys"]) for event in stored}) == 4
    assert not any(b"secret" in payload for _, _, payload in subscriber.messages)
    *heard, shortened = [event.cache_salt for event in mirror.events[2:-1:2]]
    assert heard == salts[:3] and len(shortened) == 64


def test_two_engines_give_an_adapters_picture_the_same_keys_in_any_order_of_loads(tiny, tmp_path):
    for seed, name in enumerate(["doll", "sheep"]):
        adapted_oracle(tiny("gemma3"), tmp_path / name, seed, target_modules="all-linear")
    shutil.copytree(tmp_path / "doll", tmp_path / "same doll")

    def blocks_of(folders):
        """Return the blocks of one request with each of `folders`, all loaded under one name."""
        with Engine(tiny("gemma3"), runtime_lora_dir=str(tmp_path), block_size=4, **LISTENED_TO) as engine:
            batches = []
            engine._frontend.listen_to_blocks(batches.append)
            for folder in folders:
                engine._frontend.adapters.load("pet", folder, may_replace=True)
                engine.stream(PICTURE.text, images=PICTURE.images, lora_name="pet", max_tokens=1).result()
        return batches[:-1]

    doll, sheep = blocks_of(["doll", "sheep"])
    assert blocks_of(["sheep", "same doll"]) == [sheep, doll]
    assert {block.key for block in doll}.isdisjoint(block.key for block in sheep)
    assert {block.lora_name for block in doll} == {"pet"}
    assert {block.group.kind for block in doll} == {"full_attention", "sliding_window"}
    assert len({item.key for block in doll + sheep for item in block.media}) == 2 * len(PICTURE.images)
