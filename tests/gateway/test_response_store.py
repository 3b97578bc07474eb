import time

from despina.gateway.response_store import ResponseStore


def keep(store, response_id, size=10_000, key="key"):
    return store.keep(key, {"id": response_id, "output": [], "instructions": "a" * size}, [])


def kept(store, *response_ids):
    return [response_id for response_id in response_ids if store.find("key", response_id)]


def test_a_full_store_drops_what_was_used_longest_ago():
    store = ResponseStore(25_000, seconds=60)
    assert keep(store, "a") and keep(store, "b") and kept(store, "a") and keep(store, "c")
    assert kept(store, "a", "b", "c") == ["a", "c"]


def test_a_response_that_cannot_fit_drops_no_other():
    store = ResponseStore(25_000, seconds=60)
    assert keep(store, "a") and not keep(store, "b", size=25_000)
    assert kept(store, "a", "b") == ["a"]


def test_no_key_pushes_another_below_an_equal_share():
    store = ResponseStore(50_000, seconds=60)
    assert all(keep(store, response_id) for response_id in "abcd")
    assert all(keep(store, str(number), key="greedy") for number in range(20))
    assert not keep(store, "huge", size=40_000, key="greedy")
    assert kept(store, *"abcd") == ["c", "d"]
    assert [number for number in range(20) if store.find("greedy", str(number))] == [18, 19]


def test_an_id_is_given_once_to_each_key():
    store = ResponseStore(25_000, seconds=60)
    assert store.new_id("key", "a", is_stored=True) == store.new_id("other", "a", is_stored=True) == "a"
    assert store.new_id("key", "a", is_stored=True) != "a"  # while the first is being written
    assert keep(store, "a") and store.new_id("key", "a", is_stored=False) != "a"
    store.delete("key", "a")
    assert not kept(store, "a") and store.new_id("key", "a", is_stored=True) != "a"


def test_an_old_response_is_gone():
    store = ResponseStore(25_000, seconds=0.01)
    assert keep(store, "a")
    time.sleep(0.02)
    assert not kept(store, "a")


def test_a_store_with_no_room_or_no_time_is_off():
    for store in (ResponseStore(0, seconds=60), ResponseStore(25_000, seconds=0)):
        assert not store.is_on and not keep(store, "a", size=0)
