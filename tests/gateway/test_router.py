"""The real vllm-router in front of two servers, one of which leaves without the router being told."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import openai

from tests.support.clients import FOLDER
from tests.support.harness import SMALL
from tests.support.server import TIMEOUT, Server, add_model, free_ports, wait_for

# What the `vllm-router` command does. The command also imports a web framework that this mode never uses.
ROUTER = """
import argparse
from vllm_router.router import Router
from vllm_router.router_args import RouterArgs

parser = argparse.ArgumentParser()
RouterArgs.add_cli_args(parser)
Router.from_args(RouterArgs.from_cli_args(parser.parse_args())).start()
"""
NO_TELEMETRY = {"OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
NUM_THREADS = 4
SHORT_TOKENS = 8
LONG_TOKENS = 800
LONG_CHOICES = 32  # the pool holds a few at a time, so a long stream lasts for many short requests


def is_healthy(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success


@contextmanager
def router_of(urls):
    port, metrics_port = free_ports(2)
    flags = ["--policy=round_robin", "--cb-failure-threshold=2", "--worker-urls", *urls]
    flags += ["--host=127.0.0.1", f"--port={port}"]
    flags += ["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"]
    environment = os.environ | NO_TELEMETRY | {"PYTHONPATH": str(FOLDER)}
    with subprocess.Popen([sys.executable, "-c", ROUTER, *flags], env=environment) as router:
        try:
            url = f"http://127.0.0.1:{port}"
            wait_for(lambda: router.poll() is not None or is_healthy(url))
            assert router.poll() is None
            yield url
        finally:
            router.kill()


def chat(client, name, num_tokens, **options):
    """The servers' access logs show its `name`."""
    return client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "the rain"}],
        max_tokens=num_tokens,
        extra_body={"ignore_eos": True, "request_id": name},
        **options,
    )


def open_stream(client, name, num_tokens, **options):
    return chat(client, name, num_tokens, stream=True, stream_options={"include_usage": True}, **options)


def num_tokens_in(stream):
    return list(stream)[-1].usage.completion_tokens


def chat_until(is_over, client, streams):
    while not is_over.is_set():
        if streams:
            assert num_tokens_in(open_stream(client, "short-stream", SHORT_TOKENS)) == SHORT_TOKENS
        else:
            assert chat(client, "short-plain", SHORT_TOKENS).usage.completion_tokens == SHORT_TOKENS


def test_chat_is_spread_over_two_servers_and_a_drain_fails_no_request(tiny, tmp_path):
    slowly = {"speculative_config": {"num_speculative_tokens": 0}}  # so that a long stream stays open
    add_model(tmp_path, "tiny", SMALL | slowly | {"model": tiny("llama"), "chat_template": TEMPLATE})
    ports = free_ports(2)
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    with ExitStack() as stack:
        leaving, staying = [stack.enter_context(Server(tmp_path, f"--openai-port={port}")) for port in ports]
        wait_for(lambda: all(map(is_healthy, urls)))
        url = stack.enter_context(router_of(urls))
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=TIMEOUT)
        stack.enter_context(client)
        pool = stack.enter_context(ThreadPoolExecutor(NUM_THREADS))
        is_over = threading.Event()
        stack.callback(is_over.set)

        # Each server gets one.
        long_streams = [open_stream(client, "long-stream", LONG_TOKENS, n=LONG_CHOICES) for _ in urls]
        loops = [pool.submit(chat_until, is_over, client, number % 2) for number in range(NUM_THREADS)]

        def wait_while_chatting(condition):
            wait_for(lambda: condition() or any(loop.done() for loop in loops))
            assert [loop.exception() for loop in loops if loop.done()] == []

        wait_while_chatting(lambda: all(server.log.count("short-") >= 4 for server in (leaving, staying)))
        assert "long-stream" not in leaving.log  # so it is still open
        leaving.process.terminate()
        assert [num_tokens_in(stream) for stream in long_streams] == [LONG_CHOICES * LONG_TOKENS] * 2
        assert leaving.process.wait(TIMEOUT) == 0 and "long-stream" in leaving.log

        num_served = staying.log.count("short-")
        wait_while_chatting(lambda: staying.log.count("short-") >= num_served + 20)
        is_over.set()
        assert [loop.exception() for loop in loops] == [None] * NUM_THREADS
