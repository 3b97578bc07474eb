"""The settings that ask for LMCache. The tests that import it run in a namespace that has only loopback."""

import json
import os
import sys
from pathlib import Path

import pytest

from despina import LoadError
from despina.engine.config.settings import parse_settings, read_model_json
from tests.support.isolation import run_tests_isolated

LIBRARIES = Path(sys.prefix) / "lmcache"
LMCACHE = {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


def connectors(**settings):
    return parse_settings({"model": "m", **settings}).connectors


@pytest.fixture
def is_installed(monkeypatch):
    monkeypatch.syspath_prepend(LIBRARIES)


@pytest.mark.usefixtures("is_installed")
def test_vllms_ways_to_ask_for_lmcache():
    as_backend = connectors(kv_offloading_backend="lmcache", kv_offloading_size=2)
    assert (as_backend.host_bytes, as_backend.lmcache.host_bytes) == (0, 2 << 30)
    assert not any(connectors(kv_offloading_backend="lmcache"))
    both = {"kv_connector": "PdConnector", "kv_connector_extra_config": {"connectors": [LMCACHE, NIXL]}}
    assert all(connectors(kv_transfer_config=both, kv_offloading_size=2))
    assert "lmcache" not in sys.modules


@pytest.mark.usefixtures("is_installed")
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"kv_connector_extra_config": {"use_native": True}}, "unknown key `use_native`"),
        ({"kv_buffer_device": "cuda"}, "remove `kv_buffer_device`"),
    ],
)
def test_what_the_connector_cannot_do_is_refused(config, cause):
    with pytest.raises(LoadError, match=cause):
        connectors(kv_transfer_config=LMCACHE | config)


def test_another_version_is_refused_and_a_model_json_opens_without_it(tmp_path, monkeypatch, caplog):
    (tmp_path / "lmcache").mkdir()
    (tmp_path / "lmcache-0.6.0.dist-info").mkdir()
    (tmp_path / "lmcache-0.6.0.dist-info/METADATA").write_text("Name: lmcache\nVersion: 0.6.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(LoadError, match=r"this is version 0\.6\.0"):
        connectors(kv_transfer_config=LMCACHE)
    path = tmp_path / "model.json"
    path.write_text(json.dumps({"kv_offloading_backend": "lmcache", "kv_offloading_size": 2}))
    assert not any(connectors(**read_model_json(path)))
    assert "this is version 0.6.0" in caplog.text


def test_engines_with_the_real_lmcache(request, tmp_path):
    files = [Path(__file__).with_name("inside_lmcache.py")]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LMCACHE_")}
    environment |= {"PYTHONPATH": str(LIBRARIES), "DO_NOT_TRACK": "1"}
    run_tests_isolated(files, environment, request.config.rootpath, tmp_path)
