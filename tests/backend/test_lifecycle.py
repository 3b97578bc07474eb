"""Loading, cancelling, failing and unloading, through the real server."""

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.checkpoints import edited_copy
from tests.support.server import is_gone, wait_for

ENDLESS = {"max_tokens": 900_000, "ignore_eos": True}
# With one seat, a request can only be answered once the one before it is gone.
ONE_SEAT = {"max_num_seqs": 1, "kv_cache_memory_bytes": 1 << 29, "disable_log_requests": "true"}


@pytest.fixture(scope="module")
def long_context(tiny, tmp_path_factory):
    return edited_copy(
        tiny("llama"), tmp_path_factory.mktemp("long"), "config.json", max_position_embeddings=1_000_000
    )


def load(server, name, folder, **options):
    """Returns the model's engine process."""
    before = server.engine_processes()
    server.load(name, folder, ONE_SEAT, **options)
    (process,) = server.engine_processes() - before
    return process


def start_endless(server, model):
    call = server.start(model, text_input="the", sampling=ENDLESS, stream=True)
    call.next()
    return call


def test_a_vllm_model_cancels_and_unloads(server, long_context):
    engine = load(
        server, "as_vllm", long_context, backend="vllm", config="instance_group [{ kind: KIND_MODEL }]"
    )
    assert "change nothing here: disable_log_requests" in server.log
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

    stub = engine.parent()
    server.client.unload_model("as_vllm")
    wait_for(
        lambda: is_gone(engine) and is_gone(stub) and "successfully unloaded 'as_vllm'" in server.log, 30
    )


def test_a_killed_engine_fails_open_and_later_requests(server, long_context):
    engine = load(server, "killed", long_context, config="instance_group [{ kind: KIND_CPU }]")
    call = start_endless(server, "killed")
    engine.kill()
    message = "^Model is unavailable due to unhealthy vLLM engine: .* killed by signal 9"
    with pytest.raises(InferenceServerException, match=message):
        call.rest()
    with pytest.raises(InferenceServerException, match=message):
        server.ask("killed", text_input="the")
    server.client.unload_model("killed")


def test_unloading_under_load_ends_the_open_request(server, long_context):
    engine = load(server, "busy", long_context)
    call = server.start(
        "busy",
        text_input="the",
        sampling=ENDLESS | {"max_tokens": 1500},
        stream=True,
        return_num_output_tokens=True,
    )
    first = call.next()
    server.client.unload_model("busy")
    try:
        assert sum(response["num_output_tokens"] for response in [first, *call.rest()]) == 1500
    except InferenceServerException as error:
        assert "the engine was closed" in error.message()
    wait_for(lambda: is_gone(engine) and "successfully unloaded 'busy'" in server.log, 30)


def test_a_load_error_reaches_the_operator(server, tiny, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}')
    before = server.engine_processes()
    with pytest.raises(
        InferenceServerException, match=r"GPT2LMHeadModel, is not supported.*LlamaForCausalLM"
    ):
        server.load("unsupported", tmp_path)
    assert server.engine_processes() <= before
