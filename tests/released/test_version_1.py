"""The files that users of the first release stored, and the calls that their programs make.

The folder `version_1` is frozen. A change that needs it edited breaks a user.
"""

import base64
import inspect
import json
import subprocess
import sys

import pytest

import despina
from despina.engine.config.settings import parse_settings, read_model_json
from tests.support.adapters import adapted_oracle
from tests.support.cases import TEXT_CASES
from tests.support.harness import SMALL
from tests.support.media import CAT
from tests.support.metrics import read_metrics
from tests.support.server import assert_responses_match, wait_for
from tests.support.shared_servers import RELEASED_MODELS


def test_the_rank_module_keeps_its_arguments():
    usage = subprocess.check_output([sys.executable, "-m", "despina.engine.rank", "--help"], text=True)
    assert "HOST:PORT" in usage and "--model" in usage


def test_the_library_keeps_its_calls(tiny, monkeypatch):
    for method in (despina.Engine.generate, despina.Engine.stream):
        inspect.signature(method).bind(None, text="", images=(), audio=(), messages=None, max_tokens=1)
    for error in (despina.LoadError, despina.InvalidRequest, despina.EngineError):
        assert issubclass(error, despina.DespinaError)
    monkeypatch.setenv("DESPINA_OPS", "reference")
    engine = despina.Engine(model=tiny("llama"), device="cpu", own_process=False, **SMALL)
    options = {"max_tokens": 3, "ignore_eos": True, "logprobs": 0}
    output, stream = engine.generate("the rain", **options), engine.stream("the rain", **options)
    assert next(stream).token_ids + stream.result().token_ids == output.token_ids
    assert output.logprobs[0][output.token_ids[0]]._fields == ("logprob", "rank", "decoded_token")
    stream.cancel()
    engine.close()
    with pytest.raises(despina.EngineError):
        engine.generate("the rain")


def test_a_stored_vllm_model_with_adapters_serves(server, tiny):
    version, case = server.repository / "lora/1", TEXT_CASES[0]
    (version / "checkpoint").symlink_to(tiny("llama"))
    folders = json.loads((version / "multi_lora.json").read_text())
    oracles = {
        name: adapted_oracle(tiny("llama"), version / folders[name], seed)
        for seed, name in enumerate(folders)
    }
    server.client.load_model("lora")
    for name, oracle in oracles.items():
        responses = server.ask_by("grpc", "lora", case, max_tokens=6, ignore_eos=True, lora_name=name)
        assert_responses_match(responses, oracle.answer(case, 6))
    wait_for(lambda: read_metrics(server, "lora")["vllm:generation_tokens_total"] == 12, 10)


def test_a_stored_python_model_serves_behind_its_proxy(server):
    server.client.load_model("smolvlm_http")
    body = {"text_input": "What is this?", "image": base64.b64encode(CAT).decode(), "max_tokens": 2}
    direct, proxied = (server.post(name, "generate", body) for name in ("smolvlm", "smolvlm_http"))
    assert direct[0] == proxied[0] == 200 and direct[1][0]["text_output"] == proxied[1][0]["text_output"]


@pytest.mark.parametrize("model", ["smollm2", "smolvlm", "whisper"])
def test_each_stored_setting_keeps_its_value(model):
    path = RELEASED_MODELS / model / "1/model.json"
    settings, stored = parse_settings(read_model_json(path)), json.loads(path.read_text())
    assert {key: getattr(settings, key) for key in stored} == stored
