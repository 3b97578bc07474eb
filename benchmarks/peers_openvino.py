"""Serves a GGUF file with OpenVINO GenAI's continuous batching, as streamed OpenAI completions.

peers.py runs this file in OpenVINO's own environment. It takes only the greedy requests that
`despina bench` sends. One thread reads requests between steps, so no thread competes with the engine's.
"""

import argparse
import itertools
import json
import select
import socket
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import openvino
import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_KV_GB = 2
# With a KV cache of 16 bits, this was faster than the defaults: 256 tokens and 8 bits.
_BATCHED_TOKENS = 1024
_ACTIVATION_GROUP = 32


def open_pipeline(arguments: argparse.Namespace) -> genai.ContinuousBatchingPipeline:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = _KV_GB
    scheduler.max_num_batched_tokens = _BATCHED_TOKENS
    properties = {
        "INFERENCE_NUM_THREADS": arguments.threads,
        "INFERENCE_PRECISION_HINT": arguments.precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": _ACTIVATION_GROUP,  # only integer weights heed it
        # The default of 8 bits is less precise than the other engines' caches.
        "KV_CACHE_PRECISION": "bf16" if arguments.precision == "bf16" else "f16",
    }
    if arguments.proposed_tokens:
        properties["prompt_lookup"] = True
    return genai.ContinuousBatchingPipeline(arguments.model, scheduler, "CPU", properties)


@dataclass
class Stream:
    """An open request."""

    connection: socket.socket
    handle: GenerationHandle
    prompt_tokens: int
    completion_tokens: int = 0
    decoder: DecodeStream = field(default_factory=lambda: DecodeStream(skip_special_tokens=True))

    def send_new_tokens(self, tokenizer: Tokenizer) -> bool:
        """Send what the last step made, and return whether the request goes on."""
        token_ids = []
        while self.handle.can_read():
            for output in self.handle.read().values():
                token_ids += output.generated_ids
        is_running = self.handle.get_status() == genai.GenerationStatus.RUNNING
        if is_running and not token_ids:
            return True
        self.completion_tokens += len(token_ids)
        text = "".join(self.decoder.step(tokenizer, token_id) or "" for token_id in token_ids)
        event = {
            "choices": [{"index": 0, "text": text, "finish_reason": None if is_running else "length"}],
            "usage": {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens},
        }
        ending = "" if is_running else "data: [DONE]\n\n"
        try:
            self.connection.sendall(f"data: {json.dumps(event)}\n\n{ending}".encode())
        except ConnectionError:
            self.handle.cancel()
            return False
        return is_running


class Handler(BaseHTTPRequestHandler):
    server: "Server"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        """List the model. This is also the check of health."""
        self.send_response_only(HTTPStatus.OK)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "model"}]}).encode())

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_greedy = body.get("temperature") == 0
        if self.path != "/v1/completions" or not (
            is_greedy and body.get("stream") and body.get("ignore_eos")
        ):
            self.send_error(HTTPStatus.BAD_REQUEST, "only streamed, greedy completions with ignore_eos")
            return
        self.server.add(self.connection, body["prompt"], body["max_tokens"])
        self.send_response_only(HTTPStatus.OK)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()


class Server(HTTPServer):
    request_queue_size = 128

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._pipeline = open_pipeline(arguments)
        self._tokenizer = Tokenizer.from_file(arguments.tokenizer)
        self._request_ids = itertools.count()
        self._streams: dict[socket.socket, Stream] = {}
        super().__init__(("127.0.0.1", arguments.port), Handler)

    def add(self, connection: socket.socket, prompt: str, max_tokens: int) -> None:
        config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
        if self._arguments.proposed_tokens:
            config.num_assistant_tokens = self._arguments.proposed_tokens
            config.max_ngram_size = self._arguments.ngram_size
        token_ids = self._tokenizer.encode(prompt).ids
        tensor = openvino.Tensor(np.array([token_ids], np.int64))
        handle = self._pipeline.add_request(next(self._request_ids), tensor, config)
        self._streams[connection] = Stream(connection, handle, prompt_tokens=len(token_ids))

    def shutdown_request(self, request: socket.socket) -> None:
        """Close a connection, unless its stream goes on."""
        if request not in self._streams:
            super().shutdown_request(request)

    def _has_new_request(self) -> bool:
        readable, _, _ = select.select([self], [], [], 0)
        return bool(readable)

    def run(self) -> None:
        while True:
            while not self._streams or self._has_new_request():
                self.handle_request()
            self._pipeline.step()
            for connection, stream in list(self._streams.items()):
                if not stream.send_new_tokens(self._tokenizer):
                    del self._streams[connection]
                    self.shutdown_request(connection)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a GGUF file")
    parser.add_argument("--tokenizer", required=True, help="the model's tokenizer.json")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--precision", choices=["f32", "bf16"], required=True)
    parser.add_argument("--proposed-tokens", type=int, default=0, help="turns on prompt lookup")
    parser.add_argument("--ngram-size", type=int, default=3)
    Server(parser.parse_args()).run()


if __name__ == "__main__":
    main()
