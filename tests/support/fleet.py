"""A real Dynamo front end and its workers, in a network namespace that has only loopback."""

import itertools
import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, STDOUT

import httpx
import psutil
from huggingface_hub import constants, snapshot_download

from tests.support.isolation import Namespace

WORKER = (Path(sys.executable).parent / "despina", "dynamo")
FRONT_END = (sys.executable, "-m", "dynamo.frontend", "--http-host=127.0.0.1")
KV_ROUTING = ("--router-mode=kv", "--migration-limit=2")
TIMEOUT = 300
_ENVIRONMENT = {
    # Only a CPU gives the same bits in any batch, and each worker would take most of a GPU's memory.
    "CUDA_VISIBLE_DEVICES": "",
    "DESPINA_OPS": "auto",
    "DYN_DISCOVERY_BACKEND": "file",
    "DYN_EVENT_PLANE": "zmq",
    "DYN_TCP_RPC_HOST": "127.0.0.1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OTEL_EXPORT_ENABLED": "0",
    "NIXL_TELEMETRY_ENABLE": "n",
    "DYN_SDK_DISABLE_ANSI_LOGGING": "1",
    # Otherwise each poll of the front end is a line of its log.
    "DYN_LOG": "info,dynamo_llm::http::service::service_v2=warn",
}


def download(model):
    """Put a model of the hub into the cache, since a fleet cannot reach the hub."""
    snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors", "*.txt"])


class Member:
    """One program of a fleet. A worker's `id` is Dynamo's, and is known once the worker is ready."""

    def __init__(self, process, log_path, port):
        self.process = process
        self.log_path = log_path
        self.port = port
        self.id = None
        self.is_meant_to_run = True
        self._killing = threading.Lock()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def kill(self):
        """End the program and its children at once, as the loss of their machine would."""
        self.is_meant_to_run = False
        with self._killing:
            if self.process.poll() is None:
                program = psutil.Process(self.process.pid)
                program.suspend()  # no token leaves while its children are looked up
                for process in [program, *program.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            self.process.wait()

    def terminate(self):
        """Send SIGTERM, which starts the drain."""
        self.is_meant_to_run = False
        self.process.terminate()

    def drain(self):
        """Send SIGTERM, and return the exit status."""
        self.terminate()
        return self.process.wait(TIMEOUT)


class FrontEnd(Member):
    """Dynamo's HTTP server and router. `http` is a client of it."""

    def __init__(self, process, log_path, port, http):
        super().__init__(process, log_path, port)
        self.http = http

    def _read(self, path):
        try:
            return self.http.get(path).json()
        except httpx.TransportError:
            return {}

    def instances(self):
        return self._read("/health").get("instances", [])

    def models(self):
        return [model["id"] for model in self._read("/v1/models").get("data", [])]

    def post(self, path, **body):
        """Return the JSON of an answer, which must be a success."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, path, **body):
        """Yield the chunks of an answer, which must be a success to its end."""
        with self.http.stream("POST", path, json={**body, "stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                assert not line.startswith("event: error"), line
                if line.startswith("data: "):
                    chunk = json.loads(line.removeprefix("data: "))
                    assert "error" not in chunk, chunk
                    yield chunk
        raise AssertionError("the stream broke off")


class Fleet:
    """Starts a front end with `flags`. On leaving its `with` block, every program is killed.

    `variables` go into the environment of all its programs. A test that fails shows their logs.
    """

    running = []  # noqa: RUF012

    def __init__(self, folder, flags=KV_ROUTING, **variables):
        self._folder = Path(folder)
        self._environment = os.environ | _ENVIRONMENT | {"DYN_FILE_KV": f"{folder}/discovery"} | variables
        self._namespace = Namespace()
        # A worker that is killed leaves its sockets there. Their paths must be short.
        self._environment["TMPDIR"] = self._namespace.folder.name
        self._ports = itertools.count(8000)
        self._clients = []
        self.members = []
        Fleet.running.append(self)
        self.front_end = self.add_front_end(*flags)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if error:
            error.add_note(self.logs())
        self.close()

    def close(self):
        Fleet.running.remove(self)
        for member in self.members:
            member.kill()
        for client in self._clients:
            client.close()
        self._namespace.close()

    def logs(self):
        return "\n".join(
            f"--- {member.log_path} (exit status {member.process.poll()})\n{member.log[-4000:]}"
            for member in self.members
        )

    def client(self, port):
        """Return an HTTP client of a port inside, such as a worker's `DYN_SYSTEM_PORT`."""
        transport = httpx.HTTPTransport(uds=self._namespace.way_in(port))
        client = httpx.Client(transport=transport, base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT)
        self._clients.append(client)
        return client

    def _start(self, name, command, variables):
        log_path = self._folder / f"{name}.log"
        with log_path.open("w") as log:
            process = self._namespace.start(
                command, env=self._environment | variables, stdin=DEVNULL, stdout=log, stderr=STDOUT
            )
        return process, log_path

    def add_front_end(self, *flags):
        """Start one more front end for the same workers."""
        port = next(self._ports)
        command = [*FRONT_END, f"--http-port={port}", *flags]
        # It copies each model's tokenizer into its home.
        variables = {"HOME": str(self._folder), "HF_HOME": constants.HF_HOME}
        process, log_path = self._start(f"front-end-{port}", command, variables)
        front_end = FrontEnd(process, log_path, port, self.client(port))
        self.members.append(front_end)
        return front_end

    def start_worker(self, *arguments, command=WORKER, **variables):
        """Start `despina dynamo` with `arguments`, and do not wait for it."""
        port = next(self._ports)
        variables["DYN_TCP_RPC_PORT"] = str(port)
        process, log_path = self._start(f"worker-{port}", [*command, *arguments], variables)
        worker = Member(process, log_path, port)
        self.members.append(worker)
        return worker

    def add_worker(self, *arguments, **options):
        """As `start_worker`, and wait until it is ready."""
        worker = self.start_worker(*arguments, **options)
        self.wait_until_ready(worker)
        return worker

    def live_workers(self):
        return [member for member in self.members if type(member) is Member and member.is_meant_to_run]

    def wait_until_ready(self, *workers):
        """Wait until the front end lists these workers, and a model."""
        for worker in workers:
            worker.id = self.wait_for(lambda worker=worker: self._id_of(worker))
        self.wait_for(self.front_end.models)

    def _id_of(self, worker):
        for instance in self.front_end.instances():
            if instance["endpoint"] == "generate" and f":{worker.port}/" in str(instance["transport"]):
                return instance["instance_id"]
        return None

    def wait_for(self, condition):
        """Return the first true value of `condition()`. Fail if a program ends that was not told to."""
        deadline = time.monotonic() + TIMEOUT
        while not (value := condition()):
            for member in self.members:
                has_ended = member.process.poll() is not None
                assert not (has_ended and member.is_meant_to_run), f"ended early:\n{member.log[-4000:]}"
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.1)
        return value
