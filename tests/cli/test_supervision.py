"""`despina serve` restarts the parts that die, stops them in order, and leaves nothing behind."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.adapters import adapted_oracle
from tests.support.harness import SMALL
from tests.support.server import (
    DESPINA,
    TIMEOUT,
    Server,
    add_model,
    free_ports,
    is_gone,
    serve_with,
    tensor,
    wait_for,
)
from tests.support.shared_servers import save_reasoning_model
from tests.support.tool_models import new_tokenizer

PROXY = "from despina.backend.http_front import TritonPythonModel\n"
# A model that loads in a moment. Its request ends once the file that it names exists.
WAITER = """
import os, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils
from despina.backend import schema
from despina.backend.lifeline import Lifeline

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        return schema.complete(config)

    def initialize(self, args):
        self.lifeline = Lifeline(args["model_name"])
        self.threads = []
        self.lifeline.watch_requests(lambda: any(thread.is_alive() for thread in self.threads))
        with self.lifeline.loading():
            pb_utils.Logger.log_info("the waiter loads")
            while args["model_name"] == "endless_load":
                time.sleep(0.1)

    def execute(self, requests):
        for request in requests:
            path = pb_utils.get_input_tensor_by_name(request, "text_input").as_numpy()[0]
            pb_utils.Logger.log_info("the waiter has a request")
            sender = request.get_response_sender()
            self.threads.append(threading.Thread(target=self.answer, args=(sender, path)))
            self.threads[-1].start()

    def answer(self, sender, path):
        while not os.path.exists(path):
            time.sleep(0.05)
        text = pb_utils.Tensor("text_output", np.array([b"done"], object))
        sender.send(pb_utils.InferenceResponse([text]), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def finalize(self):
        self.lifeline.close()
"""
FOREIGN = """
from despina.backend import schema

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        return schema.complete(config)

    def execute(self, requests):
        pass
"""
NO_LIFELINE = "from unittest.mock import MagicMock; Lifeline = lambda name: MagicMock()"
ON_CPU = "instance_group [{ kind: KIND_CPU }]"
NEVER = "/no/such/file"
PATIENT = (DESPINA, "serve")
# It gives a Triton without requests 2 s, and one without clients 1 s.
IMPATIENT = serve_with("despina.cli.supervision", _READING_SECONDS=2, _UNLOAD_SECONDS=1)


def add_python_model(repository, name, source=WAITER, config=""):
    add_model(repository, name, {}, backend="python", source=source, config=f"{ON_CPU} {config}")


def start_waiting(server, path=NEVER):
    num_before = server.log.count("the waiter has a request")
    call = server.start("waiter", text_input=str(path))
    wait_for(lambda: server.log.count("the waiter has a request") > num_before)
    return call


@contextmanager
def nothing_left_of(server):
    """The present processes must be gone after the block, with the shared memory that they use."""
    processes = server.processes()
    if gateway := server.gateway_process():
        processes.remove(gateway)
    processes.remove(psutil.Process(server.process.pid))
    regions = [Path("/dev/shm", stub.cmdline()[2]) for stub in server.stub_processes()]
    assert regions and all("shm_region" in region.name for region in regions)
    yield
    wait_for(lambda: all(map(is_gone, processes)) and not any(map(Path.exists, regions)))


@contextmanager
def restart_of(server):
    num_starts = server.num_starts
    with nothing_left_of(server):
        yield
    wait_for(lambda: server.num_starts > num_starts)


def assert_fails_with(server, cause):
    assert server.process.wait(TIMEOUT) == 1
    assert server.log.splitlines()[-1].startswith("despina: the server has failed: " + cause)


def signal_everyone(server, number):
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def stream(url, max_tokens):
    """Yields the events of a completion."""
    body = {"model": "tiny", "prompt": "the", "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=TIMEOUT) as reply:
        assert reply.status_code == 200
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))


def wait_until_ready(url):
    wait_for(lambda: httpx.get(f"{url}/health/ready/tiny", timeout=TIMEOUT).is_success)


@contextmanager
def begun_request(port, route, **fields):
    """Yields once the gateway has taken the headers, with functions to send the body and read the reply."""
    body = json.dumps({"model": "tiny", **fields}).encode()
    with socket.create_connection(("127.0.0.1", port), TIMEOUT) as connection:
        head = f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n"
        connection.sendall(f"{head}Expect: 100-continue\r\nConnection: close\r\n\r\n".encode())
        reply = connection.makefile("rb")
        assert b" 100 " in reply.readline() and reply.readline()
        yield SimpleNamespace(
            send_body=lambda: connection.sendall(body),
            read=lambda: json.loads(reply.read().partition(b"\r\n\r\n")[2]),
        )


def test_a_real_model_outlasts_the_death_of_each_part_and_a_sigterm_to_every_process(tiny, tmp_path):
    folder = save_reasoning_model(tmp_path / "long", tiny, context_length=100_000)
    tokenizer = new_tokenizer("qwen3_5_think")
    settings = SMALL | {"model": folder, "num_gpu_blocks_override": 30_000, "runtime_lora_dir": tmp_path}
    adapted_oracle(tiny("llama"), tmp_path / "doll", 0)
    add_model(tmp_path / "models", "tiny", settings)
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    with Server(tmp_path / "models", f"--openai-port={port}") as server:
        mapped = [entry.path for entry in psutil.Process(server.process.pid).memory_maps()]
        assert not [path for path in mapped if "libtorch" in path]
        wait_until_ready(url)
        adapter = {"lora_name": "doll", "lora_path": "doll"}
        assert httpx.post(f"{url}/v1/load_lora_adapter", json=adapter, timeout=TIMEOUT).is_success
        events = stream(url, 90_000)
        next(events)
        engines = server.engine_processes()
        server.gateway_process().kill()
        with pytest.raises(httpx.TransportError):
            list(events)
        wait_until_ready(url)  # and no connection is refused meanwhile
        assert "despina: the gateway was killed by signal 9; restarting it" in server.log
        assert server.engine_processes() == engines

        events = stream(url, 90_000)
        sampling = {"max_tokens": 90_000, "ignore_eos": True}
        call = server.start("tiny", text_input="the", sampling=sampling, stream=True)
        assert next(events) and call.next()
        with restart_of(server):
            server.stub_processes("tiny").pop().kill()
            with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
                call.rest()
            assert "error" in list(events)[-1]
        assert "(stub) of the model 'tiny' was killed by signal 9; restarting Triton" in server.log

        wait_until_ready(url)
        assert server.ask("tiny", text_input="the", sampling={"max_tokens": 1, "lora_name": "doll"})
        events = stream(url, 300)
        sampling["max_tokens"] = 1500
        call = server.start(
            "tiny", text_input="the", sampling=sampling, stream=True, return_finish_reason=True
        )
        assert next(events) and call.next()
        (engine,) = server.engine_processes()
        engine.suspend()  # so that all requests are still open at the signal
        tokens = tokenizer.convert_tokens_to_ids(["H", "m", "</think>", "A"])
        in_order = {token: 100 - place for place, token in enumerate(tokens)}
        question = {
            "input": "Why?",
            "logit_bias": in_order,
            "repetition_penalty": 100,
            "max_output_tokens": 4,
        }
        with (
            nothing_left_of(server),
            begun_request(port, "/v1/embeddings", input=["the"] * 600) as long_list,
            begun_request(port, "/v1/responses", **question) as reasoning,
        ):
            signal_everyone(server, signal.SIGTERM)
            engine.resume()
            wait_for(lambda: httpx.get(f"{url}/health", timeout=TIMEOUT).status_code == 503)
            long_list.send_body()  # so each of its calls to Triton starts after the signal
            reasoning.send_body()  # whose tokens are counted by a second call
            assert len(long_list.read()["data"]) == 600
            response = reasoning.read()
            assert [item["content"][0]["text"] for item in response["output"]] == ["Hm", "A"]
            assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 2
            assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
            assert call.rest()[-1]["finish_reason"] == "length"
            assert server.process.wait(TIMEOUT) == 0
        assert "successfully unloaded 'tiny'" in server.log


def test_triton_comes_back_until_it_has_died_too_often(tmp_path):
    add_python_model(tmp_path, "waiter")
    add_python_model(tmp_path, "foreign", FOREIGN)  # whose shared memory only its name gives away
    add_python_model(
        tmp_path, "proxy", PROXY, 'parameters { key: "model" value: { string_value: "waiter" } }'
    )
    with Server(tmp_path, "--backend-config=python,shm-region-prefix-name=own_shm_region_") as server:
        assert all(stub.cmdline()[2].startswith("own_") for stub in server.stub_processes())
        with restart_of(server), ThreadPoolExecutor() as pool:
            unary = pool.submit(server.client.infer, "proxy", [tensor("text_input", NEVER)])
            wait_for(lambda: "the waiter has a request" in server.log)
            server.stub_processes("proxy").pop().kill()
            assert isinstance(unary.exception(TIMEOUT), InferenceServerException)
        assert "(stub) of the model 'proxy' was killed by signal 9; restarting Triton" in server.log
        for _ in range(2):
            with restart_of(server):
                server.triton_process().kill()
        assert server.log.count("despina: Triton was killed by signal 9; restarting Triton") == 2
        with nothing_left_of(server):
            server.triton_process().kill()
            assert_fails_with(server, "Triton was killed by signal 9, after 3 restarts in a row")


def test_a_gateway_that_keeps_dying_ends_the_server(tmp_path):
    with Server(tmp_path, f"--openai-port={free_ports(1)[0]}") as server:
        parent = psutil.Process(server.process.pid)
        parent.suspend()  # Ctrl-Z and `fg` are no reason to stop
        time.sleep(0.3)
        parent.resume()
        for _ in range(4):
            wait_for(server.gateway_process)
            gateway = server.gateway_process()
            gateway.kill()
            wait_for(lambda: is_gone(gateway))  # noqa: B023
        assert_fails_with(server, "the gateway was killed by signal 9, after 3 restarts in a row")


def test_in_explicit_mode_only_a_loaded_models_death_ends_the_server(tmp_path):
    add_python_model(tmp_path, "waiter")
    add_python_model(tmp_path, "endless_load")
    add_python_model(tmp_path, "misconfigured", PROXY)
    with Server(tmp_path, "--model-control-mode=explicit") as server, ThreadPoolExecutor() as pool:
        load = pool.submit(server.client.load_model, "endless_load")
        wait_for(lambda: "the waiter loads" in server.log)
        server.stub_processes("endless_load").pop().kill()
        assert isinstance(load.exception(TIMEOUT), InferenceServerException)
        with pytest.raises(InferenceServerException, match="name the streaming model"):
            server.client.load_model("misconfigured")
        server.client.load_model("waiter")
        (tmp_path / "waiter/1/model.json").touch()
        server.client.load_model("waiter")
        server.client.unload_model("waiter")
        wait_for(lambda: not server.stub_processes())
        server.client.load_model("waiter")
        (line,) = [line for line in server.log.splitlines() if line.startswith("despina: ")]
        assert "'endless_load' died while it loaded" in line

        call = start_waiting(server)
        with nothing_left_of(server):
            server.stub_processes("waiter").pop().kill()
            with pytest.raises(InferenceServerException):
                call.rest()
            assert_fails_with(server, "the Python process (stub) of the model 'waiter' was killed")
        assert "would lack the models that were loaded through its API" in server.log


def test_a_first_start_that_fails_is_not_tried_again(tmp_path):
    add_python_model(tmp_path, "misconfigured", PROXY)
    server = Server(tmp_path)
    assert_fails_with(server, "Triton exited with status 1")
    assert "name the streaming model" in server.log and "restarting" not in server.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_a_load_leaves_nothing(tmp_path, number):
    add_python_model(tmp_path, "endless_load")
    server = Server(tmp_path)
    try:
        wait_for(lambda: "the waiter loads" in server.log)
        with nothing_left_of(server):
            server.process.send_signal(number)
            assert server.process.wait(TIMEOUT) == (0 if number == signal.SIGTERM else -number)
    finally:
        server.process.kill()


@pytest.mark.parametrize(
    "ending", ["the request's end", "a second Ctrl-C", "the timeout", "a foreign timeout"]
)
def test_ctrl_c_waits_for_a_direct_clients_request(tmp_path, ending):
    source = WAITER
    if ending == "a foreign timeout":  # of a model that tells `despina serve` nothing
        source = WAITER.replace("from despina.backend.lifeline import Lifeline", NO_LIFELINE)
    add_python_model(tmp_path / "models", "waiter", source)
    timeout = 1 if "timeout" in ending else 1000
    command = PATIENT if "timeout" in ending else IMPATIENT
    server = Server(
        tmp_path / "models", f"--shutdown-timeout={timeout}", command=command, start_new_session=True
    )
    with server, nothing_left_of(server):
        call = start_waiting(server, tmp_path / "end")
        os.killpg(server.process.pid, signal.SIGINT)
        wait_for(lambda: "Waiting for in-flight requests" in server.log)
        if ending == "the request's end":
            wait_for(lambda: "Timeout 997: " in server.log)  # longer than a Triton without requests gets
            (tmp_path / "end").touch()
            assert call.rest() == [{"text_output": "done"}]
            assert server.process.wait(TIMEOUT) == 0
            return
        if ending == "a second Ctrl-C":
            os.killpg(server.process.pid, signal.SIGINT)
            assert server.process.wait(TIMEOUT) == 130
        else:
            assert_fails_with(server, "Triton ")
        with pytest.raises(InferenceServerException):
            call.rest()


def test_a_model_that_never_unloads_does_not_hold_up_a_server_without_clients(tmp_path):
    """The model keeps a cancelled request, as Triton 2.51 does one whose last response crosses that."""
    add_python_model(tmp_path, "waiter")
    with Server(tmp_path, "--shutdown-timeout=1000", command=IMPATIENT) as server, nothing_left_of(server):
        start_waiting(server).cancel()
        with httpx.Client() as scraper:  # which keeps its connection
            assert scraper.get(f"http://127.0.0.1:{server.ports[2]}/metrics").is_success
            server.process.terminate()
            assert server.process.wait(TIMEOUT) == 0
        assert "despina: Triton has no clients left" in server.log


@pytest.mark.parametrize(("timeout", "command"), [(1, PATIENT), (1000, IMPATIENT)], ids=["1", "1000"])
def test_idle_clients_do_not_hold_up_a_stop(tmp_path, timeout, command):
    add_python_model(tmp_path, "waiter")
    with (
        Server(tmp_path, f"--shutdown-timeout={timeout}", command=command) as server,
        nothing_left_of(server),
    ):
        call = server.start("waiter", text_input=str(tmp_path))
        assert call.next() == {"text_output": "done"}  # and the stream stays open
        time.sleep(0.5)  # a stub reports ten times a second, so the request may count as open until then
        with httpx.Client() as client:  # which keeps its connection
            assert client.get(f"http://{server.http_url}/v2/health/ready").is_success
            server.process.terminate()
            assert server.process.wait(TIMEOUT) == 0
        call.cancel()
