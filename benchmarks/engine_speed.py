"""Decode and prefill speed of the step loop, on random weights. Needs no network and no server."""

import argparse
import gc
import itertools
import os
import random
import tempfile
import time

import torch
from transformers import LlamaConfig

from despina.engine.checkpoint import Checkpoint
from despina.engine.core.request import Prompt, Request
from despina.engine.models.registry import load_family
from despina.engine.settings import Settings
from despina.engine.step_loop import StepLoop, load_step_loop

# hidden, MLP, layers, heads, KV heads, vocabulary
SHAPES = {
    "llama-8b": (4096, 14336, 32, 32, 8, 128256),
    "llama-1b": (2048, 8192, 16, 32, 8, 128256),
    "smollm2-135m": (576, 1536, 30, 9, 3, 49152),
    "tiny": (64, 128, 2, 4, 2, 512),
}
_request_ids = itertools.count()


def load(shape: str, dtype: str, num_seats: int, token_budget: int) -> StepLoop:
    hidden, mlp, layers, heads, kv_heads, vocabulary = SHAPES[shape]
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        settings = Settings(
            model=folder,
            load_format="dummy",
            dtype=dtype,
            max_num_seqs=num_seats,
            max_num_batched_tokens=token_budget,
        )
        return load_step_loop(load_family(Checkpoint.open(settings)), settings, "auto")


def add_requests(loop: StepLoop, count: int, prompt_length: int, max_tokens: int) -> list[int]:
    vocabulary = range(loop.runner.model.decoder.spec.vocab_size)
    request_ids = list(itertools.islice(_request_ids, count))
    for request_id in request_ids:
        token_ids = random.Random(request_id).choices(vocabulary, k=prompt_length)
        loop.scheduler.add(Request(request_id, Prompt(token_ids), max_tokens))
    return request_ids


def tokens_in(loop: StepLoop, num_steps: int) -> tuple[int, float]:
    """A step ends by reading its tokens from the device, so the clock needs no other wait."""
    start = time.perf_counter()
    num_tokens = sum(len(loop.step().tokens) for _ in range(num_steps))
    return num_tokens, time.perf_counter() - start


def decode_speed(loop: StepLoop, batch_size: int, context: int, num_steps: int) -> float:
    request_ids = add_requests(loop, batch_size, context, loop.context_length - context)
    for _ in range(batch_size * context):
        if len(loop.step().tokens) == batch_size:
            break
    tokens_in(loop, 2)
    num_tokens, seconds = tokens_in(loop, num_steps)
    if num_tokens != batch_size * num_steps:
        raise SystemExit(f"{batch_size} requests of {context} tokens do not fit the KV pool")
    for request_id in request_ids:
        loop.scheduler.remove(request_id)
    return num_tokens / seconds


def prefill_speed(loop: StepLoop, length: int) -> float:
    times = []
    for _ in range(4):
        add_requests(loop, 1, length, max_tokens=1)
        times.append(tokens_in(loop, 1)[1])
    return length / sorted(times[1:])[1]  # the median, after a warm-up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--context", type=int, default=1024, help="prompt tokens of each decoding request")
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--prefill", type=int, default=4096, help="tokens of the prompt that is timed")
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        os.environ["DESPINA_OPS"] = "kernels"  # a fallback must fail, not be measured
    loop = load(arguments.shape, arguments.dtype, max(arguments.batch_sizes), arguments.prefill)
    gc.freeze()  # as the engine process does
    model = loop.runner.model
    device_name = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "CPU"
    print(f"{arguments.shape}, {model.dtype}, {device_name}")
    for batch_size in arguments.batch_sizes:
        speed = decode_speed(loop, batch_size, arguments.context, arguments.steps)
        print(f"decode, {batch_size} x {arguments.context} tokens: {speed:,.1f} tok/s")
    print(f"prefill, {arguments.prefill} tokens: {prefill_speed(loop, arguments.prefill):,.0f} tok/s")


if __name__ == "__main__":
    main()
