"""A model in transformers' code beside its own family: tokens a second, and what the proof adds to a load.

Run it from the repository's root: python -m benchmarks.model_impl [MODEL]
"""

import statistics
import subprocess
import sys
import time

from despina import Engine

MODEL, ROUNDS, NUM_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 5, 48
# A load from a cold start, in which each part of the proof is timed.
LOAD = """
import sys, time
start, spent = time.perf_counter(), []
from despina import Engine
from despina.engine.models.transformers import proof
from despina.engine.models.transformers import loader as hf_loader

def timed(function):
    def call(*arguments):
        begin, result = time.perf_counter(), function(*arguments)
        spent.append(time.perf_counter() - begin)
        return result
    return call

hf_loader.own_logits, hf_loader.trace_model = timed(hf_loader.own_logits), timed(hf_loader.trace_model)
proof.LogitsProof.check = timed(proof.LogitsProof.check)
with Engine(sys.argv[1], model_impl="transformers"):
    total = time.perf_counter() - start
parts = " + ".join(f"{one:.2f}" for one in spent)
print(f"A load takes {total:.1f} s. The proof, {parts} s, adds {sum(spent) / (total - sum(spent)):.0%}")
"""


def rate(engine, num_streams):
    start, options = time.perf_counter(), {"max_tokens": NUM_TOKENS, "ignore_eos": True}
    streams = [engine.stream(f"Story number {number} begins", **options) for number in range(num_streams)]
    return sum(len(stream.result().token_ids) for stream in streams) / (time.perf_counter() - start)


def compare(model, dtype):
    options = {"own_process": True, "dtype": dtype, "max_model_len": 1024, "enable_prefix_caching": False}
    with Engine(model, **options) as ours, Engine(model, model_impl="transformers", **options) as theirs:
        for num_streams in (1, 32):
            rounds = [[rate(engine, num_streams) for engine in (ours, theirs)] for _ in range(ROUNDS + 1)][1:]
            own, other = map(statistics.median, zip(*rounds, strict=True))
            rates = f"{own:.0f} tokens/s; transformers' {other:.0f}, {other / own:.0%}"
            print(f"dtype {dtype}, {num_streams:2} streams: {rates}")


def main():
    model = sys.argv[1] if sys.argv[1:] else MODEL
    for dtype in ("auto", "float32"):
        compare(model, dtype)
    subprocess.run([sys.executable, "-c", LOAD, model], check=True)


if __name__ == "__main__":
    main()
