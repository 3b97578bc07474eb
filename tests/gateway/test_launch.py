"""The gateway's process and its guards, beside a Triton that has no models."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import openai
import pytest

from despina.engine.system.lifetime import raise_open_file_limit
from tests.support.server import DESPINA, Server, free_ports, is_gone, serve_with, wait_for

KEY = {"Authorization": "Bearer sesame"}


@contextmanager
def serving(repository, *flags, host="127.0.0.1", **options):
    """The server, the gateway's process and its URL."""
    (port,) = free_ports(1)
    url = f"http://{host}:{port}/v1"
    with Server(repository, "--openai-port", str(port), f"--host={host}", *flags, **options) as server:
        wait_for(lambda: httpx.get(f"{url}/models", headers=KEY, timeout=30).is_success, 30)
        yield server, server.gateway_process(), url


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    flags = ["--openai-max-body-bytes=1000", "--grpc-address", "127.0.0.3"]
    environment = os.environ | {"DESPINA_API_KEY": "sesame"}
    with serving(tmp_path_factory.mktemp("empty"), *flags, host="127.0.0.2", env=environment) as served:
        yield served


def test_it_listens_on_the_host_alone_and_loads_no_torch(guarded):
    server, gateway, url = guarded
    (address,) = [entry.laddr for entry in gateway.net_connections() if entry.status == "LISTEN"]
    assert url == f"http://{address.ip}:{address.port}/v1" and url in server.log
    assert not [entry.path for entry in gateway.memory_maps() if "libtorch" in entry.path]


def test_every_route_needs_the_key(guarded):
    url = guarded[2]
    with openai.OpenAI(base_url=url, api_key="sesame") as client:
        assert client.models.list().data == []
        with pytest.raises(openai.AuthenticationError) as refusal:
            client.with_options(api_key="sesam").models.list()
    assert refusal.value.code == "invalid_api_key"
    for route in ("chat/completions", "completions", "embeddings", "audio/transcriptions"):
        assert httpx.post(f"{url}/{route}").status_code == 401
    for header in (b"Basic sesame", b"Bearer s\xe9same", b"Bearer"):
        assert httpx.get(f"{url}/models/any", headers={"Authorization": header}).status_code == 401


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("route", ["completions", "audio/transcriptions"])
def test_a_body_over_the_limit_is_refused(guarded, route, is_chunked):
    headers = KEY | {"Content-Type": "multipart/form-data; boundary=b"}
    start = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    for size, status in [(1000, 400), (1001, 413), (5_000_000, 413)]:
        body = start.ljust(size)
        content = iter([body[:600], body[600:]]) if is_chunked else body
        reply = httpx.post(f"{guarded[2]}/{route}", content=content, headers=headers)
        assert reply.status_code == status
    assert "over the limit of 1000 bytes" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.kill, signal.SIGTERM, 0), (os.killpg, signal.SIGINT, 0), (os.kill, signal.SIGKILL, -9)],
)
def test_it_ends_with_triton_and_does_not_hold_it_up(tmp_path, send, number, status):
    with serving(tmp_path, start_new_session=True) as (server, gateway, url), httpx.Client() as kept_open:
        assert kept_open.post(f"{url}/completions", json={"model": "a", "prompt": "b"}).status_code == 404
        send(server.process.pid, number)
        assert server.process.wait(8) == status and "Traceback" not in server.log
        wait_for(lambda: is_gone(gateway), 2)


def test_alone_it_is_unavailable_until_triton_answers(tmp_path):
    port, grpc_port = free_ports(2)
    flags = [f"--openai-port={port}", f"--url=127.0.0.1:{grpc_port}", "--openai-api-key=sesame"]
    command = [sys.executable, "-m", "despina.gateway", *flags]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as gateway,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", headers=KEY, timeout=30) as client,
    ):
        try:
            assert str(port) in gateway.stderr.readline()
            reply = client.post("completions", json={"model": "a", "prompt": "b", "stream": True})
            assert (reply.status_code, reply.json()["error"]["type"]) == (503, "server_error")
            assert client.get("models").status_code == 503
            assert client.get("models", headers={"Authorization": "Bearer other"}).status_code == 401
            with Server(tmp_path, f"--grpc-port={grpc_port}"):
                wait_for(lambda: client.get("models").is_success, 5)
        finally:
            gateway.kill()


def test_mistakes_fail_at_once_with_their_cause(tmp_path):
    hide_uvicorn = "import sys; sys.modules['uvicorn'] = None; from despina.cli.main import main; main()"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for program, flags, words in [
            ([DESPINA], [], f"cannot listen on 127.0.0.1:{port}: [Errno 98] Address already in use"),
            ([DESPINA], ["--openai-port=70000"], "cannot listen on 127.0.0.1:70000"),
            ([DESPINA], ["--allow-grpc=false"], "needs Triton's plain gRPC"),
            ([DESPINA], ["--openai-api-key="], "the API key is empty"),
            (
                [sys.executable, "-c", hide_uvicorn],
                [],
                "needs uvicorn: install Despina with its `openai` extra",
            ),
        ]:
            command = [*program, "serve", "--model-repository", tmp_path, f"--openai-port={port}", *flags]
            finished = subprocess.run(command, capture_output=True, text=True, timeout=30)
            assert finished.returncode == 1 and finished.stderr.startswith("despina: ")
            assert words in finished.stderr


def test_connections_that_send_no_request_are_closed_and_keep_nobody_out(tmp_path):
    raise_open_file_limit()
    command = serve_with("despina.gateway.connections", REQUEST_SECONDS=4)
    limited = ("prlimit", "--nofile=1024", *command)  # gRPC can abort a child that has a preexec_fn
    with serving(tmp_path, command=limited) as (server, _, url), ExitStack() as stack:
        address = ("127.0.0.1", httpx.URL(url).port)
        silent = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(1100)]
        silent[-2].sendall(b"GET /v1/models HTTP/1.1\r\nHost: a\r\n")
        silent[-3].sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        with httpx.Client() as client, ThreadPoolExecutor() as pool:
            upload = pool.submit(httpx.post, f"{url}/completions", content=slow_body(), timeout=60)
            assert client.get(f"{url}/models", timeout=60).is_success
            assert not wait_for_close(silent[-1], 0)  # so the answer did not have to wait for its timeout
            assert all(wait_for_close(connection, 60) for connection in silent)
            assert client.get(f"{url}/models").is_success
            assert upload.result().json()["error"]["message"] == "`model` is required"
        assert "Traceback" not in server.log


def slow_body():
    """Each pause is shorter than the gateway's patience, and all together are longer."""
    for part in (b"{", b" ", b"}"):
        yield part
        time.sleep(1.5)


def wait_for_close(connection, seconds):
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(1000 * seconds))
