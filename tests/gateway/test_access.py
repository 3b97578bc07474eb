"""Keys, TLS, CORS, the access log and tracing, on one real server with a mock collector."""

import fcntl
import json
import os
import socket
import ssl
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from tests.support.certificates import make_certificate
from tests.support.harness import SMALL
from tests.support.server import Server, add_model, free_ports, gateway_alone, wait_for

KEYS = ("sesame-one", "sesame-two")
ORIGIN = "https://app.example"
SECRET = "the rain"
SHORT = {"model": "tiny", "prompt": SECRET, "max_tokens": 10, "ignore_eos": True}
LONG = SHORT | {"n": 64, "max_tokens": 400, "stream": True}


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def collector():
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.posts = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("server"))


def trusting(certificate, own=None):
    context = ssl.create_default_context(cafile=certificate.file)
    if own:
        context.load_cert_chain(own.file, own.key_file)
    return context


@pytest.fixture(scope="module")
def served(tiny, certificate, collector, tmp_path_factory):
    repository = tmp_path_factory.mktemp("access")
    settings = {"stream_interval": 4, "max_num_queued_reqs": 64, "enable_log_requests": True}
    add_model(repository, "tiny", SMALL | {"model": tiny("llama"), **settings})
    (port,) = free_ports(1)
    flags = [
        f"--openai-port={port}",
        *("--api-key", *KEYS),
        f"--ssl-certfile={certificate.file}",
        f"--ssl_keyfile={certificate.key_file}",
        f'--allowed-origins=["{ORIGIN}"]',
        '--allowed-methods=["POST"]',
        "--allow-credentials",
        "--root-path=/llm",
        "--disable-access-log-for-endpoints=/version",
        f"--otlp-traces-endpoint=http://127.0.0.1:{collector.server_port}/v1/traces",
        "--trace-config=opentelemetry,bsp_schedule_delay=100",
    ]
    with Server(repository, *flags) as server:
        server.url = f"https://127.0.0.1:{port}"
        yield server
    assert server.process.returncode == 0 and "successfully unloaded 'tiny'" in server.log
    assert not [text for text in (*KEYS, SECRET, "Traceback") if text in server.log]


@pytest.fixture(scope="module")
def client(served, certificate):
    with httpx.Client(base_url=served.url, verify=trusting(certificate), timeout=120) as client:
        wait_for(lambda: client.get("/health").is_success)
        yield client


def headers(request_id, key=KEYS[0], **others):
    return {"Authorization": f"Bearer {key}", "X-Request-Id": request_id, **others}


def log_entries(server):
    return [json.loads(line) for line in server.log.split("\n")[:-1] if line.startswith('{"time"')]


def logged(server, request_id):
    """The one line of a request."""
    wait_for(lambda: request_id in [entry["request_id"] for entry in log_entries(server)])
    (entry,) = [entry for entry in log_entries(server) if entry["request_id"] == request_id]
    return entry


def test_each_key_opens_every_route_and_probes_need_none(served, client):
    for number, key in enumerate(KEYS, 1):
        assert client.get("/v1/models", headers=headers(f"key-{number}", key)).is_success
        assert logged(served, f"key-{number}")["key"] == number
    for path in ("/v1/models", "/llm/v1/models", "/tokenizer_info", "/healthy", "/v1/load_lora_adapter"):
        for key in ("sesame", " ".join(KEYS)):
            assert client.get(path, headers=headers("wrong", key)).status_code == 401
    for path in ("/health", "/health/live", "/health/ready/tiny", "/llm/health/", "/version", "/metrics"):
        assert client.get(path).status_code == 200, path
    assert not [word for word in served.triton_process().cmdline() if "sesame" in word]


def test_only_a_named_origin_is_allowed(client):
    def preflight(origin, method):
        asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": "authorization"}
        return client.options("/v1/completions", headers={"Origin": origin, **asked})

    allowed = preflight(ORIGIN, "POST")
    assert allowed.status_code == 200 and allowed.headers["access-control-allow-credentials"] == "true"
    assert preflight(ORIGIN, "DELETE").status_code == 400
    assert "access-control-allow-origin" not in preflight("https://other.example", "POST").headers
    refusal = client.post("/v1/completions", headers={"Origin": ORIGIN})  # a page can read why it was refused
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, ORIGIN)
    assert "X-Request-Id" in refusal.headers["access-control-expose-headers"]


def test_a_line_has_the_id_status_tokens_and_times_and_no_content(served, client):
    body = SHORT | {"stop": [SECRET], "seed": 7}
    reply = client.post("/llm/v1/completions", params={"q": SECRET}, json=body, headers=headers("req/1"))
    assert reply.headers["x-request-id"] == "req/1"
    entry = logged(served, "req/1")
    assert 0 < entry.pop("first_token_seconds") <= entry.pop("seconds") and entry.pop("time")
    assert entry == {
        "request_id": "req/1",
        "method": "POST",
        "path": "/v1/completions",
        "status": 200,
        "outcome": "ok",
        "client": "127.0.0.1",
        "key": 1,
        "model": "tiny",
        "prompt_tokens": reply.json()["usage"]["prompt_tokens"],
        "cached_tokens": 0,
        "completion_tokens": 10,
    }
    (line,) = [line for line in served.log.splitlines() if "Received request 'req/1" in line]
    assert "seed=7" in line and "stop" in line
    client.get("/version", headers=headers("quiet"))
    assert client.get("/v1/models", headers=headers("no-key", "other")).headers["x-request-id"] == "no-key"
    assert logged(served, "no-key")["outcome"] == "refused" and '"quiet"' not in served.log


@pytest.mark.parametrize("unusable", [b"", b'a" b', b"a" * 129, b"caf\xe9"])
def test_a_client_cannot_forge_a_line(served, client, unusable):
    model = 'x"}\n{"time": "forged"}\u2028\x1b[2J'
    reply = client.post("/v1/completions", json=SHORT | {"model": model}, headers=headers(unusable))
    made_up = reply.headers["x-request-id"]
    assert len(made_up) == 32 and reply.is_client_error
    assert logged(served, made_up)["status"] == reply.status_code
    reply = client.get("/v1/models/a%0A%7B%22time%22:%22forged%22%7D%0A", headers=headers(unusable))
    assert "\n" in logged(served, reply.headers["x-request-id"])["path"]
    assert "forged" not in [entry["time"] for entry in log_entries(served)]


def test_a_full_engine_refuses_and_a_dropped_stream_is_logged(served, client):
    with client.stream("POST", "/v1/completions", json=LONG, headers=headers("left")):
        refusal = client.post("/v1/completions", json=SHORT, headers=headers("full"))
        assert refusal.status_code == 429 and "max_num_queued_reqs" in refusal.text
    entry = logged(served, "left")
    assert (entry["status"], entry["outcome"]) == (499, "dropped") and entry["completion_tokens"]
    wait_for(lambda: client.post("/v1/completions", json=SHORT, headers=headers("room")).is_success)


def test_the_trace_context_reaches_triton_and_a_bad_one_fails_nothing(served, client, collector):
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    parent = f"00-{trace_id}-00f067aa0ba902b7-01"
    for context in [
        {"traceparent": b"\xe9"},
        {"traceparent": parent.replace("4b", "5b"), "tracestate": b"\xe9"},
    ]:
        assert client.post("/v1/completions", json=SHORT, headers=headers("bad", **context)).is_success
    traced = headers("traced", traceparent=parent, tracestate="vendor=kept")
    assert client.post("/v1/completions", json=SHORT, headers=traced).is_success
    assert logged(served, "traced")["trace_id"] == trace_id

    def spans():
        return b"".join(body for path, body in collector.posts if path == "/v1/traces")

    wait_for(lambda: b"traced-" in spans(), 60)
    for sent_id in (trace_id, "00f067aa0ba902b7"):  # the trace's, and the client's span's
        assert sent_id.encode() in spans() or bytes.fromhex(sent_id) in spans()  # as JSON, or as protobuf
    assert SECRET.encode() not in spans()


def test_a_stream_that_fails_after_its_headers_is_logged_as_failed(served):
    environment = os.environ | {"DESPINA_API_KEYS": "\n".join(KEYS)}
    with gateway_alone(served.grpc_url, "--shutdown-timeout=0", env=environment) as (gateway, port):
        url = f"http://127.0.0.1:{port}/v1/completions"
        sent = headers("cut", KEYS[1], Origin=ORIGIN)
        with httpx.stream("POST", url, json=LONG, headers=sent, timeout=120) as reply:
            assert reply.status_code == 200 and "access-control-allow-origin" not in reply.headers
            gateway.terminate()
            assert b'"error"' in reply.read()
        entry = json.loads(gateway.communicate(timeout=60)[0])
    assert (entry["status"], entry["outcome"], entry["key"]) == (503, "failed", 2)


def test_a_log_that_nobody_reads_holds_up_no_request_and_no_exit(served):
    with (
        gateway_alone(served.grpc_url) as (gateway, port),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30) as client,
    ):
        fcntl.fcntl(gateway.stdout, fcntl.F_SETPIPE_SZ, 4096)
        statuses = [client.get(path).status_code for path in ("/health", "/metrics", "/health/ready/absent")]
        assert statuses == [200, 200, 503]
        assert json.loads(gateway.stdout.readline())["status"] == 503  # probes that pass have no line
        for _ in range(50):
            assert client.get("/version").is_success
        gateway.terminate()
        assert (gateway.wait(60), gateway.stderr.read()) == (0, "")


def test_tls_checks_clients_and_silent_ones_keep_nobody_out(served, certificate, tmp_path):
    known = make_certificate(tmp_path)
    flags = [f"--ssl-certfile={certificate.file}", f"--ssl-keyfile={certificate.key_file}"]
    flags += [f"--ssl-ca-certs={known.file}", "--ssl-cert-reqs=2", "--uvicorn-log-level=warning"]
    launcher = ("prlimit", "--nofile=256")
    with gateway_alone(served.grpc_url, *flags, launcher=launcher) as (gateway, port), ExitStack() as stack:
        url = f"https://127.0.0.1:{port}/version"
        for stranger in (None, certificate):
            with pytest.raises(httpx.TransportError):
                httpx.get(url, verify=trusting(certificate, stranger), timeout=60)
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", port), 60))
        pooling = stack.enter_context(httpx.Client(verify=trusting(certificate, known), timeout=45))
        assert pooling.get(url).is_success  # asyncio alone would wait 60 s for those handshakes
        gateway.terminate()
        output, errors = gateway.communicate(timeout=25)  # and 30 s for the pooled connection's goodbye
    assert (gateway.returncode, output, errors) == (0, "", "")
