"""The checks of an offer, of its fingerprint and of the connector's options. These need no NIXL."""

import json
import shutil

import pytest

from despina import InvalidRequest, LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.disaggregation.fingerprint import fingerprint_of
from despina.engine.kv_offer import KVOffer, Peer, parse_offer
from tests.support.speculation import load_core

OFFER = KVOffer("digest", 3, {b"\xff\x00": 1, b"key": 7}, 8, [Peer(b"\x80agent", 0, 2**47, 64, 2**46, 2**61)])
DATA = json.loads(json.dumps(OFFER.to_json_data()))


def test_an_offer_survives_json():
    assert parse_offer(DATA) == OFFER


@pytest.mark.parametrize(
    "change",
    [
        {"num_pool_blocks": 7},
        {"blocks": {"a2V5": -1}},
        {"blocks": {"not base64": 0}},
        {"lease": 2**64},
        {"peers": []},
        {"peers": [DATA["peers"][0] | {"pool_address": "0x10"}]},
        {"remote_host": "elsewhere"},
    ],
)
def test_a_malformed_offer_is_refused(change):
    with pytest.raises(InvalidRequest, match="offer of KV is not valid"):
        parse_offer(DATA | change)


def test_every_byte_of_a_large_checkpoint_counts(tiny, tmp_path):
    runner = load_core(tiny("llama"), {}).runner
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    settings = parse_settings({"model": str(folder)})
    checkpoint = Checkpoint.open(settings)
    size = (65 << 20) + 3
    fingerprints = set()
    places = [0, 5000, (4 << 20) - 1, 4 << 20, (33 << 20) + 123_456, size - 1]
    with (folder / "model.safetensors").open("wb", buffering=0) as file:
        file.truncate(size)
        fingerprints.add(fingerprint_of(checkpoint, settings, runner))
        for place in places:
            file.seek(place)
            file.write(b"\x01")
            fingerprints.add(fingerprint_of(checkpoint, settings, runner))
    assert len(fingerprints) == 1 + len(places)
    assert fingerprint_of(checkpoint, settings, runner) in fingerprints


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("backends", ["GDS"]),
        ("backends", []),
        ("kv_lease_duration", 0),
        ("enforce_handshake_compat", False),
        ("bidirectional_kv_xfer", True),
        ("num_threads", 4),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(key, value):
    config = {"kv_connector": "NixlConnector", "kv_connector_extra_config": {key: value}}
    with pytest.raises(LoadError, match=key):
        parse_settings({"model": "any", "kv_transfer_config": config})
