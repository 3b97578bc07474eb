"""What the host spends on a decode step when the model costs nothing.

That is all of the engine process's work but the decoder: scheduling, laying out the inputs, the sampler's
calls on a vocabulary of eight, reading the result, and pickling it for the frontend.
"""

import argparse
import pickle
import random
import statistics
import tempfile
import time

import torch
from transformers import LlamaConfig

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import Settings
from despina.engine.executor.core import EngineCore
from despina.engine.models.registry import load_family
from despina.engine.request import Prompt, Request
from despina.engine.startup.engine_core import load_engine_core
from despina.engine.system.lifetime import freeze_gc

NUM_ROUNDS = 10


def free_core(num_requests: int) -> EngineCore:
    sizes = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=8, **sizes).save_pretrained(folder)
        settings = Settings(
            model=folder,
            load_format="dummy",
            enforce_eager=True,
            max_num_seqs=num_requests,
            max_num_batched_tokens=8192,
            num_gpu_blocks_override=128 * num_requests,
        )
        core = load_engine_core(load_family(Checkpoint.open(settings)), settings, "cpu")
    core.runner.model.decoder.forward = lambda embeddings, *_: embeddings
    core.overlaps = True
    return core


def decoding_core(num_requests: int) -> EngineCore:
    core, rng = free_core(num_requests), random.Random(0)
    for request_id in range(num_requests):
        token_ids = rng.choices(range(8), k=rng.randint(100, 1024))
        core.scheduler.add(Request(request_id, Prompt(token_ids), 1000))
    while len(core.step().rows) < num_requests:
        pass
    return core


def step_milliseconds(core: EngineCore, num_steps: int) -> float:
    """The mean, so that the steps which take new blocks count too."""
    start, num_requests = time.perf_counter(), core.scheduler.num_running
    for _ in range(num_steps):
        pickle.dumps(output := core.step(), protocol=5)
        assert len(output.rows) == num_requests
    return 1000 * (time.perf_counter() - start) / num_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, nargs="+", default=[256, 2560])
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    engines = {count: decoding_core(count) for count in arguments.requests}
    freeze_gc()  # as the engine process does
    rounds: dict[int, list[float]] = {count: [] for count in engines}
    for _ in range(NUM_ROUNDS):  # in turn, so that a slow spell of the machine meets every size
        for count, core in engines.items():
            rounds[count].append(step_milliseconds(core, -(-arguments.steps // NUM_ROUNDS)))
    for count, times in rounds.items():
        mean = statistics.mean(times)
        ratio = mean / statistics.mean(rounds[arguments.requests[0]])
        print(
            f"{count} requests: {mean:.2f} ms a step (rounds from {min(times):.2f} to {max(times):.2f}), "
            f"{ratio:.1f} times the first"
        )


if __name__ == "__main__":
    main()
