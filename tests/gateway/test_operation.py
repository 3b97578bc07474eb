"""Health, aborts and the drain of a gateway that stands alone, before a plain tritonserver.

The model has two instances, so a control message often reaches the one that does not hold the request.
"""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import httpx
import openai
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from despina.cli.triton_install import find_triton, prepare_backends
from despina.wire_parameters import CONTROL_PARAMETER
from tests.support.adapters import adapted_oracle
from tests.support.cases import TEXT_CASES
from tests.support.harness import SMALL
from tests.support.metrics import parameter, read_metrics
from tests.support.server import Server, add_model, free_ports, text_of, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says `openai` of /v1/completions

# Far more work than any test waits for.
ENDLESS = {"model": "pair", "prompt": "the", "n": 128, "max_tokens": 900, "extra_body": {"ignore_eos": True}}
TWO_INSTANCES = "instance_group [{ count: 2, kind: KIND_CPU }]\n"
ON_CPU = "instance_group [{ kind: KIND_CPU }]\n"
PROXY = "from despina.backend.http_front import TritonPythonModel\n"
# A streaming model with the vLLM backend's tensors, but not Despina's. It logs its prompts, and waits to be
# cancelled.
FOREIGN = """
import threading, time
import triton_python_backend_utils as pb_utils
from despina.backend import schema

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        del schema.INPUTS["tokenizer_request"]
        return schema.complete(config)

    def execute(self, requests):
        for request in requests:
            prompt = pb_utils.get_input_tensor_by_name(request, "text_input").as_numpy()[0].decode()
            pb_utils.Logger.log_info(f"the foreigner got '{prompt}'")
            threading.Thread(target=self.answer, args=(request.get_response_sender(), prompt)).start()

    def answer(self, sender, prompt):
        while prompt and not sender.is_cancelled():
            time.sleep(0.05)
        pb_utils.Logger.log_info(f"the foreigner ended '{prompt}'")
        response = pb_utils.InferenceResponse([], pb_utils.TritonError("no"))
        sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
PLAIN = """
class TritonPythonModel:
    def execute(self, requests):
        pass
"""


@pytest.fixture(scope="module")
def adapter_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def triton(tiny, adapter_folder, tmp_path_factory):
    install = find_triton()
    flags = ["--model-control-mode=explicit", f"--backend-directory={prepare_backends(install)}"]
    flags += [f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")]
    options = {"command": [install.binary], "env": install.environment()}
    with Server(tmp_path_factory.mktemp("operated"), *flags, "--exit-timeout-secs=0", **options) as server:
        settings = SMALL | {"served_model_name": "org/pair", "runtime_lora_dir": adapter_folder}
        server.load(
            "pair", tiny("llama"), settings, config=TWO_INSTANCES + parameter("REPORT_CUSTOM_METRICS")
        )
        yield server
        server.process.kill()  # with a dead stub, Triton 2.51 cannot stop


@contextmanager
def gateway_before(triton, *flags, program=("-m", "despina.gateway")):
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    flags = [f"--openai-port={port}", f"--url={triton.grpc_url}", *flags]
    with (
        subprocess.Popen([sys.executable, *program, *flags]) as process,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=120) as client,
    ):
        try:
            process.client = client
            process.get = lambda path: httpx.get(url + path, timeout=120)
            wait_for(lambda: is_healthy(process))
            yield process
        finally:
            process.kill()


def is_healthy(gateway):
    with suppress(httpx.ConnectError):
        return gateway.get("/health").is_success


@pytest.fixture(scope="module")
def gateway(triton):
    with gateway_before(triton) as process:
        yield process


def num_open(triton):
    metrics = read_metrics(triton, "pair")
    return metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"]


def control(triton, message):
    return json.loads(text_of(triton.ask("pair", parameters={CONTROL_PARAMETER: message}, text_input="")))


def test_a_control_message_reaches_every_instance(triton):
    assert control(triton, '{"kind": "status"}') == [None, None]
    for message, cause in [('{"kind": "dance"}', "no control message `dance`"), ("[", "is not valid")]:
        with pytest.raises(InferenceServerException, match=cause):
            control(triton, message)


def test_both_instances_share_the_work(triton):
    before = {engine: engine.cpu_times().user for engine in triton.engine_processes()}
    sampling = {"max_tokens": 100, "ignore_eos": True, "temperature": 0}
    calls = [triton.start("pair", text_input="the", sampling=sampling) for _ in range(16)]
    assert len({text_of(call.rest()) for call in calls}) == 1
    assert [engine.cpu_times().user - seconds > 0.02 for engine, seconds in before.items()] == [True] * 2
    wait_for(lambda: num_open(triton) == 0, 30)


def test_a_failed_load_leaves_the_server_ready(triton, gateway):
    add_model(triton.repository, "bad", {}, backend="no_such_backend")
    with pytest.raises(InferenceServerException):
        triton.client.load_model("bad")
    assert not triton.client.is_server_ready()
    paths = ["", "/live", "/ready", "/ready/pair", "/ready/org/pair", "/ready/bad", "/ready/unknown"]
    assert [gateway.get(f"/health{path}").status_code for path in paths] == [200] * 5 + [503] * 2
    with pytest.raises(openai.NotFoundError):
        gateway.client.completions.create(model="bad", prompt="a")


def test_clients_that_leave_stop_their_work_on_either_instance(triton, gateway):
    streams = [gateway.client.completions.create(**ENDLESS, stream=True) for _ in range(4)]
    wait_for(lambda: num_open(triton) > 3 * ENDLESS["n"])
    for stream in streams:
        stream.close()
    wait_for(lambda: num_open(triton) == 0, 30)
    assert read_metrics(triton, "pair")["vllm:generation_tokens_total"] < 128 * 900


def test_a_unary_proxy_is_alive_whatever_its_count_and_passes_aborts_on(triton, gateway):
    target = 'parameters { key: "model" value: { string_value: "pair" } }'
    add_model(triton.repository, "proxy", {}, "python", TWO_INSTANCES.replace("2", "3") + target, PROXY)
    triton.client.load_model("proxy")
    assert gateway.get("/health/ready/proxy").status_code == 200
    with pytest.raises(openai.APITimeoutError):
        gateway.client.completions.create(**ENDLESS | {"model": "proxy"}, timeout=2)
    wait_for(lambda: num_open(triton) == 0, 30)
    triton.client.unload_model("proxy")
    wait_for(lambda: not triton.stub_processes("proxy"))


def test_another_streaming_model_gets_no_probe_and_is_cancelled(triton, gateway):
    add_model(triton.repository, "foreign", {}, "python", ON_CPU, FOREIGN)
    triton.client.load_model("foreign")
    assert [gateway.get(f"/health{path}").status_code for path in ("", "/live", "/ready/foreign")] == [
        200
    ] * 3
    assert "the foreigner got" not in triton.log
    with pytest.raises(openai.APITimeoutError):
        gateway.client.completions.create(model="foreign", prompt="hello", timeout=1)
    wait_for(lambda: "the foreigner ended 'hello'" in triton.log, 30)
    triton.client.unload_model("foreign")


def test_a_server_of_only_unary_models_is_ready(tmp_path):
    tensor = '[{ name: "x", data_type: TYPE_FP32, dims: [1] }]'
    add_model(tmp_path, "plain", {}, "python", f"{ON_CPU} input {tensor} output {tensor}", PLAIN)
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}/health"
    with Server(tmp_path, f"--openai-port={port}", "--model-control-mode=explicit") as server:
        server.client.load_model("plain")
        wait_for(lambda: httpx.get(url, timeout=120).is_success, 30)
        server.client.unload_model("plain")
        wait_for(lambda: httpx.get(url, timeout=120).status_code == 503, 30)


@pytest.mark.filterwarnings("ignore:::peft")
def test_adapters_load_and_unload_on_both_instances(triton, tiny, adapter_folder):
    case = TEXT_CASES[0]
    expected = {}
    for seed, name in enumerate(["doll", "sheep"]):
        answer = adapted_oracle(tiny("llama"), adapter_folder / name, seed).answer(case, 2)
        expected[name] = pytest.approx(answer.logprobs.max(dim=-1).values.tolist(), abs=1e-3)

    with gateway_before(triton, "--openai-api-key=unused") as gateway:

        def change(route, key="unused", **body):
            url = f"{gateway.client.base_url}{route}_lora_adapter"
            return httpx.post(url, json=body, headers={"Authorization": f"Bearer {key}"}, timeout=120)

        def complete(count, **options):
            options |= {"temperature": 0, "logprobs": 0, "max_tokens": 2, "extra_body": {"ignore_eos": True}}
            return gateway.client.completions.create(model="pet", prompt=[case.text] * count, **options)

        def scores(count):
            return [choice.logprobs.token_logprobs for choice in complete(count).choices]

        def names():
            return {model.id: model.parent for model in gateway.client.models.list()}

        assert change("load", "wrong", lora_name="pet", lora_path="doll").status_code == 401
        assert change("unload", "wrong", lora_name="pet").status_code == 401
        assert "pet" not in names()
        reply = change("load", lora_name="pet", lora_path="doll")
        assert reply.text == "Success: LoRA adapter 'pet' added successfully."
        assert names()["pet"] == "pair"
        assert scores(16) == [expected["doll"]] * 16
        for route, body, status, cause in [
            ("load", {"lora_name": "pet", "lora_path": "sheep"}, 400, "already been loaded"),
            ("load", {"lora_name": "org/pair", "lora_path": "sheep"}, 400, "belongs to the model"),
            ("load", {"lora_name": "cow", "lora_path": "../doll"}, 400, "leads outside"),
            ("load", {"lora_name": "cow", "lora_path": "org/kühe"}, 404, "No adapter found"),
            ("load", {"lora_name": "cow"}, 400, "`lora_path` is required"),
            ("unload", {"lora_name": "cow"}, 404, "cannot be found"),
        ]:
            reply = change(route, **body)
            assert reply.status_code == status and cause in reply.json()["error"]["message"]

        # Most of this list's calls to Triton begin after the replacement is asked for.
        stream = complete(150, stream=True)
        assert change("load", lora_name="pet", lora_path="sheep", load_inplace=True).is_success
        streamed = [[] for _ in range(150)]
        for chunk in stream:
            streamed[chunk.choices[0].index] += chunk.choices[0].logprobs.token_logprobs
        assert streamed == [expected["doll"]] * 150
        assert scores(16) == [expected["sheep"]] * 16

        reply = change("unload", lora_name="pet")
        assert reply.text == "Success: LoRA adapter 'pet' removed successfully."
        with pytest.raises(openai.NotFoundError):
            complete(1)
        assert "pet" not in names()


def test_the_gateway_frees_a_body_however_its_request_ends(triton):
    """Its garbage collector is off, since a few large requests make too few objects to start a collection."""
    program = "import gc, runpy; gc.disable(); runpy.run_module('despina.gateway', run_name='__main__')"
    size = 20 << 20  # over `max_text_bytes`
    short = {"model": "pair", "prompt": "a", "max_tokens": 1}
    endless = short | {"n": 128, "max_tokens": 900, "ignore_eos": True}
    long_input = {"model": "pair", "input": "a" * size}
    cases = {
        "answered": ("completions", short, 200),
        "streamed": ("completions", short | {"stream": True}, 200),
        "refused by the gateway": ("completions", short | {"echo": "maybe"}, 400),
        "unknown model": ("completions", short | {"model": "nobody"}, 404),
        "refused by the model": ("completions", short | {"prompt": "a" * size}, 400),
        "refused stream": ("responses", long_input | {"stream": True}, 400),
        "refused embedding": ("embeddings", long_input, 400),
        "dropped": ("completions", endless, None),
        "dropped stream": ("completions", endless | {"stream": True}, None),
    }
    with gateway_before(triton, program=("-c", program)) as gateway:
        process = psutil.Process(gateway.pid)
        most = process.memory_info().rss + size
        url = gateway.client.base_url
        for name, (route, body, status) in cases.items():
            print(name)  # for the report of a failure
            with closing(HTTPConnection(url.host, url.port, timeout=120)) as connection:
                connection.request("POST", f"/v1/{route}", json.dumps(body).ljust(size))
                if status:
                    reply = connection.getresponse()
                    assert (reply.status, bool(reply.read())) == (status, True)
                else:
                    wait_for(lambda: num_open(triton) > 0)
            wait_for(lambda: num_open(triton) == 0, 30)
            wait_for(lambda: process.memory_info().rss < most, 30)


def test_a_drain_finishes_a_long_list_and_refuses_new_requests(triton):
    """Most of the list's calls to Triton begin after the signal."""
    prompts = [f"prompt {number}" for number in range(600)]
    with gateway_before(triton) as gateway:
        options = {"model": "org/pair", "max_tokens": 1}
        holder = gateway.client.completions.create(**ENDLESS, stream=True)  # so that the drain lasts
        stream = gateway.client.completions.create(prompt=prompts, stream=True, **options)
        gateway.send_signal(signal.SIGTERM)
        wait_for(lambda: gateway.get("/health").status_code == 503)
        assert gateway.get("/health/live").status_code == 200
        with pytest.raises(openai.InternalServerError, match="stopping") as refusal:
            gateway.client.completions.create(prompt="a " * 2_000_000, **options)
        assert refusal.value.status_code == 503
        finished = [chunk.choices[0].index for chunk in stream if chunk.choices[0].finish_reason]
        assert sorted(finished) == list(range(600))
        holder.close()
        assert gateway.wait(60) == 0


def test_the_shutdown_timeout_ends_a_stream_with_its_cause(triton):
    with gateway_before(triton, "--shutdown-timeout=0") as gateway:
        stream = gateway.client.completions.create(**ENDLESS, stream=True)
        gateway.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="--shutdown-timeout"):
            list(stream)
        assert gateway.wait(60) == 0
    wait_for(lambda: num_open(triton) == 0, 30)


def test_a_killed_stub_fails_open_requests_and_every_health_route(triton, gateway):
    """Last, since Triton 2.51 does not replace a stub."""
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(gateway.client.completions.create, **ENDLESS) for _ in range(4)]
        wait_for(lambda: num_open(triton) > 3 * ENDLESS["n"])
        next(iter(triton.engine_processes())).parent().kill()
        for reply in replies:
            with pytest.raises(openai.InternalServerError, match="`pair` is dead"):
                reply.result()
    assert triton.client.is_model_ready("pair")  # so says Triton
    paths = ["", "/live", "/ready/org/pair"]
    assert [gateway.get(f"/health{path}").status_code for path in paths] == [503] * 3
