"""The OpenAI path, against a small server that streams in each of the known ways."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from despina.bench.load import run_load
from despina.bench.openai_client import OpenAIClient
from despina.bench.workload import Workload
from despina.errors import DespinaError

DONE = {"choices": [{"text": "", "finish_reason": "length"}]}


def usage(total):
    return {"usage": {"prompt_tokens": 9, "completion_tokens": total}}


def chunk(text, **choice):
    return {"choices": [{"text": text, **choice}]}


def delta(**fields):
    return {"choices": [{"delta": fields}]}


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": "only"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, body, self.headers["Authorization"]))
        if self.server.events is None:
            return self.reply(503, "too busy")
        events = [*map(json.dumps, self.server.events), "[DONE]"]
        self.reply(200, ": ping\n\n" + "".join(f"data: {event}\n\n" for event in events))

    def log_message(self, *_): ...


@pytest.fixture(scope="module")
def fake():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def trace_of(fake, events, job=None, **options):
    fake.events, fake.seen = events, []
    client = OpenAIClient(f"http://127.0.0.1:{fake.server_port}")
    return run_load(client, [job] if job else Workload().jobs(1), **options).traces[0]


@pytest.mark.parametrize(
    ("events", "counts"),
    [
        ([chunk("a") | usage(1), chunk("") | usage(2), DONE | usage(6)], [1, 1, 4]),
        ([delta(role="assistant") | usage(0), delta(content="abc") | usage(3), DONE | usage(3)], [3]),
        ([chunk("abc"), chunk("def"), DONE, {"choices": []} | usage(6)], [3, 3]),
        ([delta(role="assistant"), delta(content="a"), delta(content="b"), DONE | usage(2)], [1, 1]),
        ([DONE, usage(4)], [4]),
    ],
)
def test_tokens_are_counted_from_the_usage(fake, events, counts):
    trace = trace_of(fake, events)
    assert (trace.error, trace.counts, trace.input_tokens) == (None, counts, 9)


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (None, "HTTP 503: too busy"),
        ([chunk("a"), {"error": {"message": "it broke"}}], "it broke"),
        ([chunk("a") | usage(1)], "the stream ended before the output did"),
        ([chunk("a"), DONE], "the server reports no `usage`"),
    ],
)
def test_failures_keep_their_cause(fake, events, cause):
    assert trace_of(fake, events).error.startswith(cause)
    with pytest.raises(DespinaError, match=f"the warm-up failed: {cause}"):
        trace_of(fake, events, warm_up=1)


@pytest.mark.parametrize("media", [None, "image", "audio"])
def test_what_is_sent(fake, media, monkeypatch):
    monkeypatch.setenv("DESPINA_BENCH_API_KEY", "key")
    (job,) = Workload(media=media).jobs(1)
    trace_of(fake, [DONE | usage(1)], job)
    ((path, body, authorization),) = fake.seen
    wanted = {"model": "only", "max_tokens": job.max_tokens, "temperature": 0, "ignore_eos": True}
    assert body.items() >= wanted.items() and authorization == "Bearer key"
    if media:
        file, question = body["messages"][0]["content"]
        assert (path, question["text"]) == ("/v1/chat/completions", job.text)
        assert media in file["type"] and base64.b64encode(job.file).decode() in json.dumps(file)
    else:
        assert (path, body["prompt"]) == ("/v1/completions", job.text)
