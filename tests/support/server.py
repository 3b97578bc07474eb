"""A real tritonserver on loopback, and real clients for it."""

import base64
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

import httpx
import numpy as np
import psutil
import tritonclient.grpc as grpc

from despina.cli.children import GATEWAY_NAME
from tests.support.harness import SMALL
from tests.support.media import ROOT
from tests.support.oracle import assert_matches

DESPINA = str(Path(sys.executable).parent / "despina")
ENGINE_MODULE = "despina.engine.worker"
MODEL_PY = "from despina.model import TritonPythonModel\n"
TIMEOUT = 180
EVERY_OUTPUT = {
    f"return_{name}": True
    for name in ("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens")
}


def _unused_ports():
    """Triton binds only once its models have loaded, so each worker draws in turn from a range of its own.

    The ranges lie below those that the kernel hands out.
    """
    first = 12000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 20)
    for offset in itertools.count(os.getpid()):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port := first + offset % 1000)).close()
            yield port


_PORTS = _unused_ports()


def free_ports(count):
    return list(itertools.islice(_PORTS, count))


def wait_for(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def readings(processes, read):
    """Of those that still live: one may die between being listed and being read."""
    found = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found[process] = read(process)
    return found


def running(module, processes):
    return [
        process for process, words in readings(processes, psutil.Process.cmdline).items() if module in words
    ]


def add_model(repository, name, settings, backend="despina", config="", source=MODEL_PY):
    version = repository / name / "1"
    version.mkdir(parents=True)
    (version / "model.json").write_text(json.dumps(settings, default=str))
    (version.parent / "config.pbtxt").write_text(f'backend: "{backend}"\n{config}\n')
    if backend == "python":
        (version / "model.py").write_text(source)


def setting_constants(module, **values):
    """Python source that changes constants of `module`, such as a wait that no setting shortens."""
    lines = [f"import {module} as module"]
    for name, value in values.items():
        lines.append(f"assert hasattr(module, {name!r})")
        lines.append(f"module.{name} = {value!r}")
    return "\n".join(lines) + "\n"


def serve_with(module, **values):
    """The command `despina serve`, with these constants of `module` changed."""
    program = setting_constants(module, **values) + "from despina.cli.main import main\nmain()"
    return (sys.executable, "-c", program, "serve")


def tensor(name, value):
    if isinstance(value, np.ndarray):
        return grpc.InferInput(name, value.shape, grpc.np_to_triton_dtype(value.dtype)).set_data_from_numpy(
            value
        )
    items = value if isinstance(value, list) else [value]
    array = np.array(items, bool if isinstance(value, bool) else object)
    return grpc.InferInput(name, [len(items)], grpc.np_to_triton_dtype(array.dtype)).set_data_from_numpy(
        array
    )


def _plain(array):
    return [item.decode() if isinstance(item, bytes) else item for item in array.tolist()]


class Call:
    """One request on a gRPC stream of its own. A response is a dict of its tensors' single elements."""

    def __init__(self, url, model, inputs, parameters=None, **options):
        self._events = SimpleQueue()
        self._client = grpc.InferenceServerClient(url)
        self._client.start_stream(lambda result, error: self._events.put((result, error)))
        tensors = [tensor(name, value) for name, value in inputs.items()]
        self._client.async_stream_infer(
            model, tensors, parameters=parameters, enable_empty_final_response=True, **options
        )
        self.is_over = False

    def next(self, whole=False):
        """With `whole`, each tensor is a list, as for several choices."""
        result, error = self._events.get(timeout=TIMEOUT)
        if error:
            self._client.close()
            raise error
        response = result.get_response()
        self.is_over = response.parameters["triton_final_response"].bool_param
        if whole:
            return {output.name: _plain(result.as_numpy(output.name)) for output in response.outputs}
        assert all(list(output.shape) == [1] for output in response.outputs)
        return {output.name: _plain(result.as_numpy(output.name))[0] for output in response.outputs}

    def rest(self, whole=False):
        responses = []
        while not self.is_over:
            responses.append(self.next(whole))
        self._client.close()
        return responses

    def so_far(self):
        return [self.next() for _ in range(self._events.qsize())]

    @property
    def is_drained(self):
        """After `rest`, which waits for the stream to close: nothing came after the end."""
        return self._events.empty()

    def cancel(self):
        self._client.stop_stream(cancel_requests=True)
        self._client.close()


class Server:
    latest = None  # whose log goes into the report of a failed test

    def __init__(self, repository, *flags, command=(DESPINA, "serve"), **popen_options):
        self.repository = repository
        self._last_start = "Started HTTPService" if "--allow-metrics=false" in flags else "Started Metrics"
        self.ports = free_ports(3)
        self.http_url, self.grpc_url = f"127.0.0.1:{self.ports[0]}", f"127.0.0.1:{self.ports[1]}"
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115  (read after the exit too)
        ports = [
            f"--{name}-port={port}"
            for name, port in zip(("http", "grpc", "metrics"), self.ports, strict=True)
        ]
        self.process = subprocess.Popen(
            [*command, "--model-repository", repository, *ports, *flags],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            **popen_options,
        )
        self.make_latest()

    def make_latest(self):
        Server.latest = self

    def __enter__(self):
        self.client = grpc.InferenceServerClient(self.grpc_url)  # it connects on first use
        try:
            wait_for(lambda: self.process.poll() is not None or self._last_start in self.log)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.client.close()  # Triton waits for open connections
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def processes(self):
        """All that still live: Triton, all that it has started, and then `despina serve` and the gateway."""
        root = psutil.Process(self.process.pid)
        tree = [root, *root.children(recursive=True)]
        if triton := self.triton_process():
            with suppress(psutil.NoSuchProcess):
                tree = [triton, *triton.children(recursive=True), *tree]
        return [process for process in dict.fromkeys(tree) if not is_gone(process)]

    def _named(self, name):
        root = psutil.Process(self.process.pid)
        names = readings([root, *root.children(recursive=True)], psutil.Process.name)
        return [process for process in names if names[process] == name and not is_gone(process)]

    def triton_process(self):
        """None between two runs of it."""
        return next(iter(self._named("tritonserver")), None)

    def gateway_process(self):
        """None between two runs of it."""
        return next(iter(self._named(GATEWAY_NAME)), None)

    def stub_processes(self, model=None):
        """The stubs of `model`, or of all models."""
        stubs = readings(self._named("triton_python_backend_stub"), psutil.Process.cmdline)
        # One of a stub's arguments is its instance's name, such as tiny_0_0.
        instance = re.compile(rf"{re.escape(model)}(_\d+)+" if model else ".*")
        return {stub for stub, words in stubs.items() if any(map(instance.fullmatch, words))}

    @property
    def num_starts(self):
        """How often Triton has loaded its models and opened its ports."""
        return self.log.count(self._last_start)

    def engine_processes(self):
        return set(running(ENGINE_MODULE, self.processes()))

    def load(self, name, model, settings=SMALL, **options):
        add_model(self.repository, name, {"model": os.fspath(model), **settings}, **options)
        self.client.load_model(name)

    def load_proxy(self, name, target):
        """Load a copy of the shipped unary proxy, in front of the model `target`."""
        folder = shutil.copytree(ROOT / "model_repository/smolvlm_http", self.repository / name)
        config = folder / "config.pbtxt"
        config.write_text(config.read_text().replace('"smolvlm"', f'"{target}"'))
        self.client.load_model(name)

    @contextmanager
    def serving(self, name, model, settings=SMALL, **options):
        self.load(name, model, settings, **options)
        try:
            yield name
        finally:
            self.client.unload_model(name)

    def start(self, model, parameters=None, sampling=None, **inputs):
        if sampling is not None:
            inputs["sampling_parameters"] = json.dumps(sampling)
        return Call(self.grpc_url, model, inputs, parameters)

    def ask(self, model, **request):
        return self.start(model, **request).rest()

    def post(self, model, route, body):
        """The HTTP status, and the responses."""
        request = urllib.request.Request(
            f"http://{self.http_url}/v2/models/{model}/{route}", json.dumps(body).encode()
        )
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT) as reply:
                status, text = reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            status, text = error.code, error.read().decode()
        return status, [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line]

    def ask_by(self, route, model, case, **sampling):
        """Send a case over gRPC, `generate` or `generate_stream`, and ask for every output."""
        sampling |= {"logprobs": 5, **case.sampling}
        inputs = {"text_input": case.text, "sampling_parameters": json.dumps(sampling), **EVERY_OUTPUT}
        inputs |= {"stream": route != "generate", "exclude_input_in_output": True}
        for name, files in (("image", case.images), ("audio", case.audio), ("video", case.videos)):
            inputs |= {name: [base64.b64encode(file).decode() for file in files]} if files else {}
        if route == "grpc":
            return self.ask(model, **inputs)
        status, responses = self.post(model, route, inputs)
        assert status == 200, responses
        return responses

    def check(self, model, cases, oracle, **sampling):
        """Send the cases at once. Each must get transformers' tokens and log-probabilities."""

        def ask(case):
            return self.ask_by("grpc", model, case, max_tokens=8, ignore_eos=True, **sampling)

        with ThreadPoolExecutor(8) as pool:
            for case, responses in zip(cases, pool.map(ask, cases), strict=True):
                assert_responses_match(responses, oracle.answer(case, 8))


@contextmanager
def with_gateway(repository, *flags, **options):
    """A server whose gateway answers at its `gateway_url`. OpenAI's client takes its `openai_url`."""
    (port,) = free_ports(1)
    with Server(repository, f"--openai-port={port}", *flags, **options) as server:
        server.openai_port = port
        server.gateway_url = f"http://127.0.0.1:{port}"
        server.openai_url = f"{server.gateway_url}/v1"
        wait_for(lambda: httpx.get(f"{server.gateway_url}/health", timeout=TIMEOUT).is_success)
        yield server


def text_of(responses):
    return "".join(response["text_output"] for response in responses)


def assert_responses_match(responses, expected):
    steps = [step for response in responses for step in json.loads(response["logprobs"])]
    logprobs = [{int(token_id): entry["logprob"] for token_id, entry in step.items()} for step in steps]
    assert_matches([next(iter(step)) for step in logprobs], logprobs, expected)  # the chosen token is first
    assert {response["num_input_tokens"] for response in responses} == {len(expected.prompt_ids)}


@contextmanager
def gateway_alone(triton_url, *flags, launcher=(), **options):
    """The process, and its port."""
    (port,) = free_ports(1)
    command = [
        *launcher,
        sys.executable,
        "-m",
        "despina.gateway",
        f"--openai-port={port}",
        f"--url={triton_url}",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, *flags], **pipes, **options) as gateway:
        try:
            assert str(port) in gateway.stderr.readline()
            yield gateway, port
        finally:
            gateway.kill()
