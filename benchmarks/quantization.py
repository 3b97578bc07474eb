"""What quantising costs and gains on the CPU: KL divergence from 16 bits, one stream's speed, and memory.

python -m benchmarks.quantization speed
python -m benchmarks.quantization divergence --peers ~/peers
"""

import argparse
import ctypes
import gc
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
from transformers import AutoTokenizer

from benchmarks import peers_install
from benchmarks.gpu.limits import decode_seconds
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.executor.core import EngineCore
from despina.engine.models.registry import load_family
from despina.engine.request import Prompt
from despina.engine.runner.dummy_steps import DummyBatch, all_logits, run_steps
from despina.engine.startup.engine_core import load_engine_core

# The Python Language Reference, as the standard library carries it.
TEXT = "\n".join(topics[name] for name in ("objects", "naming", "execmodel", "exceptions", "types"))
LENGTH, ROUNDS = 512, 5  # as in llama.cpp, the second half of each chunk is scored
WAYS = {kind: {"quantization": kind} for kind in ("int8", "fp8", "int4")}


def load(model: str, **settings: object) -> EngineCore:
    common = {"model": model, "dtype": "float32", "num_gpu_blocks_override": 40, "max_num_seqs": 1}
    parsed = parse_settings(common | {"max_model_len": 600} | settings)
    return load_engine_core(load_family(Checkpoint.open(parsed)), parsed, "cpu")


def resident_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # as the engine process does after its load
    return psutil.Process().memory_info().rss


def speed(model: str) -> None:
    load(model, load_format="dummy", hf_overrides={"num_hidden_layers": 1})  # so that imports do not count
    cores, sizes = {}, {}
    for name, settings in ({"16 bits": {}} | WAYS).items():
        before, cores[name] = resident_bytes(), load(model, **settings)
        pool = cores[name].runner.pool.cells.zero_()  # so that all of it is resident, and can be left out
        sizes[name] = resident_bytes() - before - pool.nbytes
    rounds = [[decode_seconds(core, [16], 24) for core in cores.values()] for _ in range(ROUNDS)]
    seconds = dict(zip(cores, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    stored = sum(file.stat().st_size for file in Path(model).glob("*.safetensors"))
    for name in cores:
        ratio = seconds["16 bits"] / seconds[name]
        print(
            f"{name}: {1 / seconds[name]:.1f} tokens/s, {ratio:.2f} times 16 bits; "
            f"{sizes[name] / 2**30:.2f} GiB resident, {sizes[name] / stored:.2f} of the checkpoint"
        )


def logprobs(core: EngineCore, chunks: list[list[int]]) -> torch.Tensor:
    rows = []
    for chunk in chunks:
        batch = DummyBatch(core.runner.pool.layout, core.runner.pool.num_blocks)
        batch.add(Prompt(chunk))
        logits = all_logits(core.runner, batch.prefill())
        run_steps(core.runner, [batch.release()])
        rows.append(logits[LENGTH // 2 : -1].log_softmax(dim=-1))
    return torch.cat(rows)


def divergence(model: str, num_chunks: int) -> None:
    tokens = AutoTokenizer.from_pretrained(model).encode(TEXT, add_special_tokens=False)
    chunks = [tokens[at * LENGTH : (at + 1) * LENGTH] for at in range(num_chunks)]
    base = logprobs(load(model), chunks)
    for name, settings in (WAYS | {"FP8 KV": {"kv_cache_dtype": "fp8"}}).items():
        other = logprobs(load(model, **settings), chunks)
        each, same = (base.exp() * (base - other)).sum(dim=-1), base.argmax(dim=-1) == other.argmax(dim=-1)
        print(
            f"{name}: KL {each.mean():.4f} ± {each.std() / len(each) ** 0.5:.4f}, "
            f"the same top token {same.float().mean():.1%}",
            flush=True,
        )


def llama_cpp_divergence(folder: Path, name: str, num_chunks: int) -> None:
    peers_install.install_llama_cpp(folder)
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text")).write_text(TEXT)
        command = [folder / "build/bin/llama-perplexity", "--file", text, "--ctx-size", LENGTH, "--no-escape"]
        command += ["--chunks", num_chunks, "--kl-divergence-base", Path(scratch, "logits")]
        command += ["--threads", peers_install.CORES, "--batch-size", LENGTH]
        for kind in ("F16", "Q8_0", "Q4_0"):
            own = ["--model", peers_install.gguf(folder, name, kind), *["--kl-divergence"] * (kind != "F16")]
            printed = subprocess.run([*map(str, command + own)], capture_output=True, text=True, check=True)
            for line in re.findall(r"Mean +KLD.*|Same top p:.*", printed.stdout + printed.stderr):
                print(f"llama.cpp {kind}: {line}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "divergence"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--chunks", type=int, default=4, help=f"of {LENGTH} tokens")
    parser.add_argument("--peers", type=Path, help="the folder of peers.py, to measure llama.cpp too")
    arguments = parser.parse_args()
    if arguments.what == "speed":
        return speed(peers_install.checkpoint(arguments.model))
    divergence(peers_install.checkpoint(arguments.model), arguments.chunks)
    if arguments.peers:
        llama_cpp_divergence(arguments.peers / "llama.cpp", arguments.model, arguments.chunks)


if __name__ == "__main__":
    main()
