"""Loading, cancelling, failing and unloading, through the real server."""

import json
import time

import pytest
from psutil import Process
from tritonclient.utils import InferenceServerException

from tests.support.checkpoints import edited_copy
from tests.support.metrics import parameter, read_metrics
from tests.support.server import MODEL_PY, TIMEOUT, Server, add_model, is_gone, setting_constants, wait_for

ENDLESS = {"max_tokens": 900_000, "ignore_eos": True}
# With `max_num_seqs` of 1, a request can only be answered once the one before it is gone.
ONE_REQUEST = {"max_num_seqs": 1, "kv_cache_memory_bytes": 1 << 29, "disable_log_requests": "true"}
ON_CPU = "instance_group [{ kind: KIND_CPU }]\n"


@pytest.fixture(scope="module")
def long_context(tiny, tmp_path_factory):
    return edited_copy(
        tiny("llama"), tmp_path_factory.mktemp("long"), "config.json", max_position_embeddings=1_000_000
    )


def load(server, name, folder, **options):
    """Returns the model's engine process."""
    before = server.engine_processes()
    server.load(name, folder, ONE_REQUEST, **options)
    (process,) = server.engine_processes() - before
    return process


def start_endless(server, model):
    call = server.start(model, text_input="the", sampling=ENDLESS, stream=True)
    call.next()
    return call


def start_long(server, model, num_tokens):
    """Returns a function that checks how the request has ended: in full, or with its engine."""
    sampling = ENDLESS | {"max_tokens": num_tokens}
    call = server.start(
        model, text_input="the", sampling=sampling, stream=True, return_num_output_tokens=True
    )
    first = call.next()

    def check_its_end():
        try:
            assert sum(response["num_output_tokens"] for response in [first, *call.rest()]) == num_tokens
        except InferenceServerException as error:
            assert "the engine was closed" in error.message()

    return check_its_end


def check_cancelling(server, engine):
    decoding = start_endless(server, "as_vllm")
    waiting = [
        server.start("as_vllm", text_input="the", sampling=ENDLESS, stream=stream) for stream in (False, True)
    ]
    for _ in range(50):
        decoding.next()
    for call in (waiting[1], decoding):
        call.cancel()
    wait_for(lambda: engine.cpu_percent(0.5) > 10)  # on the unstreamed one, which has sent nothing
    waiting[0].cancel()
    assert server.ask("as_vllm", text_input="the", return_finish_reason=True)[0]["finish_reason"] != "None"
    wait_for(lambda: engine.cpu_percent(0.3) < 10, seconds=10)


def test_a_vllm_model_cancels_and_is_reloaded_and_unloaded_under_load(server, long_context):
    """The reload changes it to float16, for which a CPU has only a slow path."""
    config = ON_CPU + parameter("REPORT_CUSTOM_METRICS")
    old_engine = load(server, "as_vllm", long_context, backend="vllm", config=config)
    assert "change nothing here: disable_log_requests" in server.log
    check_cancelling(server, old_engine)

    check_its_end = start_long(server, "as_vllm", 1500)
    settings = ONE_REQUEST | {"model": str(long_context), "dtype": "float16"}
    (server.repository / "as_vllm/1/model.json").write_text(json.dumps(settings))
    server.client.load_model("as_vllm")
    check_its_end()
    wait_for(lambda: is_gone(old_engine), 60)
    assert server.ask("as_vllm", text_input="the")
    (engine,) = server.engine_processes()
    wait_for(lambda: abs(read_metrics(server, "as_vllm")["vllm:kv_cache_usage_perc"]) < 1e-9, 10)

    wait_for(lambda: read_metrics(server, "as_vllm")["despina:slow_fallbacks"] == 1, 30)
    assert "slower ops run. To fix it, set `dtype` to auto" in server.log

    stub = engine.parent()
    log_start = len(server.log)
    check_its_end = start_long(server, "as_vllm", 500)
    server.client.unload_model("as_vllm")
    check_its_end()
    wait_for(lambda: is_gone(engine) and is_gone(stub), 30)
    wait_for(lambda: "successfully unloaded 'as_vllm'" in server.log[log_start:], 30)


def test_a_failed_engine_restarts_until_it_has_failed_too_often(server, long_context):
    config = ON_CPU + parameter("ENABLE_VLLM_HEALTH_CHECK")
    source = MODEL_PY + setting_constants("despina.engine.executor.core_client", _SILENCE_SECONDS=3)
    others = server.engine_processes()
    engine = load(server, "killed", long_context, backend="python", source=source, config=config)
    answer = server.ask("killed", text_input="the")
    unhealthy = "^Model is unavailable due to unhealthy vLLM engine: .*"
    for fail, cause in [(Process.kill, "killed by signal 9"), (Process.suspend, "has not answered for 3 s")]:
        calls = [start_endless(server, "killed"), server.start("killed", text_input="waiting")]
        time.sleep(0.5)
        fail(engine)
        for call in calls:
            with pytest.raises(InferenceServerException, match=unhealthy + cause):
                call.rest()
        assert server.ask("killed", text_input="the") == answer  # it waits for the new engine
        assert is_gone(engine)
        (engine,) = server.engine_processes() - others

    engine.kill()
    wait_for(lambda: server.engine_processes() - others - {engine})
    assert server.client.is_model_ready("killed")
    (server.engine_processes() - others - {engine}).pop().kill()  # while it loads
    wait_for(lambda: "successfully unloaded 'killed'" in server.log, 30)
    assert not server.client.is_model_ready("killed") and server.engine_processes() <= others


def test_an_engine_that_has_failed_for_good_ends_the_server_with_a_failure(long_context, tmp_path):
    """The model cannot unload itself, since the server is not in explicit mode."""
    config = parameter("ENABLE_VLLM_HEALTH_CHECK")
    add_model(tmp_path, "doomed", {"model": long_context, **ONE_REQUEST}, config=config)
    with Server(tmp_path) as own:
        processes = own.processes()
        killed = set()
        for _ in range(4):
            wait_for(lambda: own.engine_processes() - killed)
            (engine,) = own.engine_processes() - killed
            engine.kill()
            killed.add(engine)
        assert own.process.wait(TIMEOUT) == 1
    assert own.log.splitlines()[-1] == (
        "despina: the server has failed: the engine of the model 'doomed' has failed for good: "
        "the engine process was killed by signal 9"
    )
    assert "successfully unloaded 'doomed'" in own.log  # so its stub has not crashed
    wait_for(lambda: all(map(is_gone, processes)))


def test_a_load_error_reaches_the_operator(server, tiny, tmp_path):
    edited_copy(tiny("llama"), tmp_path, "config.json", num_hidden_layers=3)  # which only the engine notices
    before = server.engine_processes()
    with pytest.raises(InferenceServerException, match=r"missing: \S*layers\.2"):
        server.load("incomplete", tmp_path)
    assert server.engine_processes() <= before
