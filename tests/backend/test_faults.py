"""Faults in one request's media, overload and an engine that keeps dying, through the real server."""

import base64
import json

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.cases import CASES, SQUARE, TALL, WIDE
from tests.support.harness import SMALL
from tests.support.media import image_part, png_header, turn
from tests.support.metrics import parameter, read_metrics
from tests.support.server import ENGINE_MODULE, MODEL_PY, assert_responses_match, tensor, wait_for
from tests.support.shared_servers import with_long_context
from tests.support.web import Web

ENDLESS = {"max_tokens": 90_000, "ignore_eos": True}
# This breaks the processor on tall images, and the encoder on wide ones.
SABOTAGE = """
from despina.engine.models.native import idefics3

process, forward = idefics3.Idefics3.process, idefics3.SiglipEncoder.forward
idefics3.Idefics3.process = lambda self, image, options: (
    1 / 0 if image.height > image.width else process(self, image, options)
)
idefics3.SiglipEncoder.forward = lambda self, attention, pixel_values: (
    [][0] if len(pixel_values) % 5 == 3 else forward(self, attention, pixel_values)
)
"""
# Only the engine and the stub run it. Auto-complete and the fork servers would spend seconds on its imports.
IN_THE_ENGINE = """
import sys

if {module!r} in sys.orig_argv:
    exec({sabotage!r}, {{}})
"""
IN_THE_STUB = """
import sys

sys.path.insert(0, {hooks!r})

class TritonPythonModel(TritonPythonModel):
    def initialize(self, args):
        super().initialize(args)
        exec({sabotage!r}, {{}})
"""
# Triton 2.51 never calls `is_ready`, so each request does. The model has no lifeline, as under a plain
# Triton: `despina serve` would exit when its engine fails for good.
LOG_READINESS = """
import os
import triton_python_backend_utils as pb_utils

os.environ.pop("DESPINA_LIFELINE", None)

class TritonPythonModel(TritonPythonModel):
    def execute(self, requests):
        pb_utils.Logger.log_info(f"is_ready: {self.is_ready()}")
        super().execute(requests)
"""
# Without the garbage collector, whatever a cycle holds stays for good.
NO_COLLECTOR = """
import ctypes
import gc

ctypes.CDLL(None).mallopt(-3, 1 << 20)  # M_MMAP_THRESHOLD: a large block goes back to the system at once

class TritonPythonModel(TritonPythonModel):
    def execute(self, requests):
        gc.disable()
        super().execute(requests)
"""


@pytest.fixture(scope="module")
def model(server, tiny, tmp_path_factory):
    hooks = tmp_path_factory.mktemp("hooks")
    (hooks / "sitecustomize.py").write_text(IN_THE_ENGINE.format(module=ENGINE_MODULE, sabotage=SABOTAGE))
    source = MODEL_PY + IN_THE_STUB.format(hooks=str(hooks), sabotage=SABOTAGE) + LOG_READINESS + NO_COLLECTOR
    folder = with_long_context(tiny("idefics3"), tmp_path_factory.mktemp("long"))
    settings = SMALL | {"max_num_seqs": 2, "max_waiting_requests": 3, "num_gpu_blocks_override": 8192}
    settings |= {"allowed_media_domains": ["127.0.0.1"], "max_media_bytes": 6 << 20}
    options = {"backend": "python", "source": source, "config": parameter("REPORT_CUSTOM_METRICS")}
    with server.serving("faulty", folder, settings, **options) as name:
        yield name


def gauge(server, name):
    return read_metrics(server, "faulty")[f"vllm:{name}"]


def test_a_processor_or_an_encoder_that_raises_fails_its_request_alone(server, model, oracle):
    calls = [server.start(model, text_input="Why?", image=[image]) for image in (TALL, WIDE)]
    answer = server.ask_by("grpc", model, CASES["idefics3"][0], max_tokens=8, ignore_eos=True)
    assert_responses_match(answer, oracle("idefics3").answer(CASES["idefics3"][0], 8))
    for call, cause in zip(calls, ("image 0.*ZeroDivisionError", "encoder failed: IndexError"), strict=True):
        with pytest.raises(InferenceServerException, match=cause):
            call.rest()
    assert read_metrics(server, "faulty")["despina:engine_restarts_total"] == 0


def refusals(url):
    """Requests that each carry or fetch 4 MiB, and fail at a different place, with their messages."""
    padding = bytes(4 << 20)
    corrupt = png_header(64, 64) + padding
    valid = SQUARE + padding
    chat = json.dumps([turn("user", image_part(corrupt))])
    asking = {"text_input": "Why?"}
    return [
        ("cannot be decoded", asking | {"image": [corrupt]}),
        ("not an image", asking | {"image": [b"\x01" + padding]}),
        ("max_image_pixels", asking | {"image": [png_header(20_000, 20_000) + padding]}),
        ("max_media_bytes", asking | {"image": [valid + padding]}),
        ("PDF is broken", asking | {"image": [b"%PDF-1.4" + padding]}),
        ("not base64", asking | {"image": [base64.b64encode(padding) + b"!!!!"]}),
        ("ZeroDivisionError", asking | {"image": [TALL + padding]}),
        ("encoder failed", asking | {"image": [WIDE + padding]}),
        ("placeholders", {"text_input": "<image><image>", "image": [valid]}),
        ("takes no `audio`", asking | {"audio": [padding]}),
        ("unknown key", asking | {"image": [valid], "sampling": {"colour": 1}}),
        ("outside the vocabulary", asking | {"image": [valid], "sampling": {"stop_token_ids": [10**7]}}),
        ("is not valid", asking | {"image": [valid], "sampling": {"structured_outputs": {"regex": "("}}}),
        ("UTF-8", {"text_input": padding + b"\xff"}),
        ("cannot be decoded", {"messages": chat}),
        ("messages", {"messages": chat[:-1]}),
        ("cannot be decoded", {"tokenizer_request": f'{{"messages": {chat}}}'}),
        ("embedding_request", {"embedding_request": chat}),
        ("max_media_bytes", asking | {"image": [f"{url}/endless"]}),
        ("cannot be fetched", asking | {"image": [valid, f"{url}/cut"]}),
        ("status 404", asking | {"image": [valid, f"{url}/missing"]}),
    ]


def test_no_kind_of_refusal_leaves_memory_or_descriptors_behind(server, model):
    (engine,) = server.engine_processes()
    stub = psutil.Process(engine.ppid())

    def refuse(message, request, count):
        for _ in range(count):
            with pytest.raises(InferenceServerException, match=message):
                server.ask(model, **request)
        memory = stub.memory_info()
        return memory.rss - memory.shared, stub.num_fds()

    with Web(SQUARE) as web:
        for message, request in refusals(web.url):
            # A first use or a late release shows in one round, but a leak shows in every round.
            last_bytes, last_descriptors = refuse(message, request, 1)
            for _ in range(6):
                num_bytes, num_descriptors = refuse(message, request, 2)
                if num_bytes - last_bytes < 1 << 20 and num_descriptors <= last_descriptors:
                    break
                last_bytes, last_descriptors = num_bytes, num_descriptors
            else:
                pytest.fail(f"the refusal with {message!r} of {list(request)} leaks")


def test_overload_is_refused_as_unavailable_and_cancelling_frees_everything(server, model):
    server.load_proxy("faulty_http", model)
    calls = []
    for is_running in (True, True, False, False, False):
        calls.append(server.start(model, text_input="Why?", image=[SQUARE], sampling=ENDLESS, stream=True))
        assert not is_running or calls[-1].next()
    wait_for(lambda: gauge(server, "num_requests_waiting") == 3, 30)
    for name in (model, "faulty_http"):
        _, (refusal,) = server.post(name, "generate", {"text_input": "the"})
        assert "3 requests are waiting (`max_waiting_requests`)" in refusal["error"]
    with pytest.raises(InferenceServerException) as caught:
        server.client.infer("faulty_http", [tensor("text_input", "the")])
    assert caught.value.status() == "StatusCode.UNAVAILABLE"
    server.client.unload_model("faulty_http")

    for call in calls:
        call.cancel()
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_for(lambda: all(abs(gauge(server, name)) < 1e-9 for name in gauges), 30)
    assert server.ask(model, text_input="the")


def test_cancelling_in_the_middle_of_a_prompt_stops_it_and_frees_its_blocks(server, model):
    call = server.start(model, text_input=" the" * 45_000, stream=True)
    wait_for(lambda: gauge(server, "kv_cache_usage_perc") > 0.5, 30)
    made = read_metrics(server, model)["vllm:generation_tokens_total"]
    call.cancel()
    wait_for(lambda: abs(gauge(server, "kv_cache_usage_perc")) < 1e-9, 10)
    assert read_metrics(server, model)["vllm:generation_tokens_total"] == made


def test_an_engine_that_keeps_dying_stays_down_and_is_not_ready(server, model):
    assert server.ask(model, text_input="the") and "is_ready: False" not in server.log
    seen = set()
    for _ in range(4):
        wait_for(lambda: server.engine_processes() - seen)
        (engine,) = server.engine_processes() - seen
        engine.kill()
        seen.add(engine)
    wait_for(lambda: "stopped for good" in server.log)
    with pytest.raises(InferenceServerException, match=r"^Model is unavailable.*killed by signal 9"):
        server.ask(model, text_input="the")
    wait_for(lambda: "is_ready: False" in server.log)
    assert not server.engine_processes()
