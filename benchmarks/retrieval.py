"""Embeddings through our server, beside sentence-transformers in process and Infinity's server.

python -m benchmarks.retrieval rate --folder ~/peers       texts a second, on 2,000 texts of mixed lengths
python -m benchmarks.retrieval latency --folder ~/peers    one short query at a time
python -m benchmarks.retrieval growth                      time and memory for ten times the inputs

The peers are installed in the folder. They then run without telemetry, where only loopback can be reached.
"""

import argparse
import base64
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.peers_install import TORCH, checkpoint
from benchmarks.peers_process import free_ports, server_process
from tests.support.isolation import bring_up_loopback

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"]
PACKAGES = {
    "sentence-transformers": ["sentence-transformers[onnx,openvino]==5.7.0"],
    "infinity": ["infinity-emb[server,torch,optimum]==0.0.78"],
}
QUIET = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}
OUR_FLAGS = {
    "float32": ["--dtype=float32"],
    "bfloat16": ["--dtype=bfloat16"],
    "int8": ["--dtype=float32", "--quantization=int8"],
}
BACKENDS = {"float32": ["torch", "onnx", "openvino"], "bfloat16": ["torch", "openvino"]}
BATCH_SIZES = (8, 16, 32, 64)
ROOT = Path(__file__).parents[1]
_INSIDE = "DESPINA_BENCHMARK_IS_ISOLATED"

Embedder = Callable[[list[str]], tuple[float, np.ndarray]]  # gives the seconds, and unit vectors


def mixed_texts(count: int, seed: int = 0) -> list[str]:
    """Return runs of our docs' words. Their lengths are log-normal: 3 to 180 words, with a median of 30."""
    prose = " ".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    words = [word for word in prose.split() if re.fullmatch(r"[A-Za-z']+[.,:;]?", word)]
    random = np.random.default_rng(seed)
    lengths = random.lognormal(np.log(30), 0.8, count).clip(3, 180).astype(int)
    starts = random.integers(0, len(words) - lengths)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def install_peer(folder: Path, packages: list[str]) -> None:
    if (folder / "installed").exists():
        return
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", f"torch=={TORCH}+cpu", *packages], check=True)
    subprocess.run([*pip, "uninstall", "--yes", "openvino-telemetry"], check=True)
    (folder / "installed").touch()


def over_http(http: httpx.Client, url: str, texts: list[str], **fields: object) -> tuple[float, np.ndarray]:
    """Ask as OpenAI's client does. The time includes reading the vectors."""
    start = time.perf_counter()
    reply = http.post(url, json={"model": "model", "input": texts, "encoding_format": "base64", **fields})
    entries = reply.raise_for_status().json()["data"]
    vectors = np.stack([np.frombuffer(base64.b64decode(entry["embedding"]), "<f4") for entry in entries])
    seconds = time.perf_counter() - start
    return seconds, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@contextmanager
def our_server(model: str, precision: str, scratch: Path) -> Iterator[Embedder]:
    port, http_port, grpc_port, metrics_port = free_ports(4)
    command = [Path(sys.executable).parent / "despina", "serve", model, "--served-model-name=model"]
    command += [f"--port={port}", f"--http-port={http_port}", f"--grpc-port={grpc_port}"]
    command += [f"--metrics-port={metrics_port}", *OUR_FLAGS[precision]]
    command += ['--pooler-config={"pooling_type": "MEAN"}']  # as the peers pool a bare BERT
    url = f"http://127.0.0.1:{port}"
    with (
        server_process(command, f"{url}/health", scratch / f"despina-{precision}.log"),
        httpx.Client(trust_env=False, timeout=None) as http,
    ):
        yield partial(over_http, http, f"{url}/v1/embeddings", truncate_prompt_tokens=-1)


@contextmanager
def infinity_server(folder: Path, model: str, engine: str, scratch: Path) -> Iterator[Embedder]:
    (port,) = free_ports(1)
    command = ["env", f"--chdir={model}"]  # it finds a folder's ONNX file only by a relative path
    command += [folder / "infinity/bin/python", "-c", "from infinity_emb.cli import cli; cli()", "v2"]
    command += ["--model-id=.", "--served-model-name=model", f"--engine={engine}", "--device=cpu"]
    command += ["--dtype=float32", "--no-bettertransformer", "--host=127.0.0.1", f"--port={port}"]
    command += ["--no-model-warmup", "--log-level=warning"]
    url = f"http://127.0.0.1:{port}"
    log = scratch / f"infinity-{engine}.log"
    with (
        server_process(command, f"{url}/health", log, INFINITY_HOME=str(scratch), HF_HUB_CACHE=str(scratch)),
        httpx.Client(trust_env=False, timeout=None) as http,
    ):
        yield partial(over_http, http, f"{url}/embeddings")


@contextmanager
def in_process_peer(folder: Path, model: str, backend: str, precision: str, scratch: Path) -> Iterator:
    """Yield a function like an `Embedder` that also takes a batch size."""
    python = folder / "sentence-transformers/bin/python"
    command = [python, "-I", ROOT / "benchmarks/retrieval_peer.py", model, backend, precision, scratch]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (scratch / f"{backend}.log").open("w") as log,
        subprocess.Popen(command, stderr=log, **pipes) as peer,
    ):

        def embed(texts: list[str], batch_size: int = 32) -> tuple[float, np.ndarray]:
            print(json.dumps({"texts": texts, "batch_size": batch_size}), file=peer.stdin, flush=True)
            answer = peer.stdout.readline()
            if not answer:
                sys.exit(Path(log.name).read_text())
            return float(answer), np.load(scratch / "vectors.npy")

        embed(["a first text"])
        yield embed


def at_best_batch_size(embed: Callable, texts: list[str]) -> tuple[int, Embedder]:
    """Try each size on runs of the texts sorted by length, which it pads as little as it would pad all."""
    by_length = sorted(texts, key=len)
    run = max(BATCH_SIZES)
    starts = [len(texts) * quarter // 4 for quarter in (1, 3)]
    sample = [text for start in starts for text in by_length[start : start + run]]
    embed(sample[:run])
    best = min(BATCH_SIZES, key=lambda size: embed(sample, size)[0])
    return best, partial(embed, batch_size=best)


def compare_rates(model: str, arguments: argparse.Namespace, scratch: Path) -> None:
    texts = mixed_texts(arguments.texts)
    embedders: dict[tuple[str, str], Embedder] = {}
    with ExitStack() as stack:
        for precision in arguments.precisions:
            ours = stack.enter_context(our_server(model, precision, scratch))
            ours(texts[:64])
            embedders[precision, "Despina's server"] = ours
            for backend in BACKENDS.get(precision, ()):
                peer = stack.enter_context(
                    in_process_peer(arguments.folder, model, backend, precision, scratch)
                )
                size, at_size = at_best_batch_size(peer, texts)
                embedders[precision, f"{backend}, batches of {size}"] = at_size
        times: dict[tuple[str, str], list[float]] = {key: [] for key in embedders}
        vectors = {}
        for _ in range(arguments.rounds):  # in turn
            for key, embed in embedders.items():
                time.sleep(0.5)  # for the last one's threads to stop spinning
                seconds, vectors[key] = embed(texts)
                times[key].append(seconds)

    rates = {key: len(texts) / statistics.median(spent) for key, spent in times.items()}
    peers = [key for key in rates if "Despina" not in key[1]]
    exact = vectors[next(key for key in peers if key[0] == "float32")]
    for (precision, name), rate in rates.items():
        cosine = (vectors[precision, name] * exact).sum(axis=1).min()
        line = f"{precision:10}{name:26}{rate:8.1f} texts/s   lowest cosine {cosine:.6f}"
        if "Despina" in name:
            compared = precision if precision in BACKENDS else "float32"
            best = max(rates[key] for key in peers if key[0] == compared)
            line += f"   {rate / best:.2f} times the best in {compared}"
        print(line, flush=True)


def compare_latencies(model: str, arguments: argparse.Namespace, scratch: Path) -> None:
    with in_process_peer(arguments.folder, model, "onnx", "float32", scratch):
        exported = str(scratch / "onnx-export")
    Path(exported, "onnx/model.onnx").rename(f"{exported}/model.onnx")  # where Infinity's optimum finds it
    queries = [" ".join(text.split()[:8]) for text in mixed_texts(100 * arguments.rounds, seed=1)]
    with ExitStack() as stack:
        servers = {
            "Despina": our_server(model, "float32", scratch),
            "Infinity, torch": infinity_server(arguments.folder, model, "torch", scratch),
            "Infinity, optimum": infinity_server(arguments.folder, exported, "optimum", scratch),
        }
        embedders = {name: stack.enter_context(server) for name, server in servers.items()}
        times: dict[str, list[float]] = {name: [] for name in embedders}
        for start in range(0, len(queries), 100):  # in turn
            for name, embed in embedders.items():
                time.sleep(0.5)
                embed(["a first text"])
                times[name] += [embed([query])[0] for query in queries[start : start + 100]]
    for name, spent in times.items():
        median, slow = 1000 * np.percentile(spent, [50, 90])
        print(f"{name:20}median {median:6.2f} ms   90% within {slow:6.2f} ms", flush=True)


@contextmanager
def peak_growth() -> Iterator[list[int]]:
    """Follow the resident memory of this process and its children. The list then holds the most it grew."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def resident() -> int:
        return sum(process.memory_info().rss for process in processes)

    before = resident()
    growth = [0]
    is_done = threading.Event()

    def follow() -> None:
        while not is_done.wait(0.05):
            growth[0] = max(growth[0], resident() - before)

    follower = threading.Thread(target=follow)
    follower.start()
    yield growth
    is_done.set()
    follower.join()
    growth[0] = max(growth[0], resident() - before)


def show_growth(model: str, arguments: argparse.Namespace, scratch: Path) -> None:
    from despina import Engine

    texts = mixed_texts(arguments.texts)
    with Engine(model, own_process=True, quantization="int8") as engine:
        engine.embed(texts, truncate_prompt_tokens=-1)
        for inputs in (texts, 10 * texts):
            with peak_growth() as growth:
                start = time.perf_counter()
                vectors = engine.embed(inputs, truncate_prompt_tokens=-1)
                seconds = time.perf_counter() - start
            memory = (
                f"peak {growth[0] / 2**20:6.1f} MiB higher, for vectors of {vectors.nbytes / 2**20:.1f} MiB"
            )
            print(f"{len(inputs):7} texts {seconds:7.2f} s   {memory}", flush=True)
            del vectors


def main() -> None:
    measures = {"rate": compare_rates, "latency": compare_latencies, "growth": show_growth}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--folder", type=Path, help="for the peers")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=OUR_FLAGS, default=["float32", "int8"])
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.folder = arguments.folder and arguments.folder.absolute()
    has_peers = arguments.what != "growth"
    if has_peers and not arguments.folder:
        parser.error("the peers need --folder")

    if has_peers and _INSIDE not in os.environ:
        for name, packages in PACKAGES.items():
            install_peer(arguments.folder / name, packages)
        folders = [checkpoint(model) for model in arguments.models]
        command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "benchmarks.retrieval"]
        command += [*sys.argv[1:], "--models", *folders]
        os.execvpe(command[0], command, os.environ | QUIET | {_INSIDE: "1"})
    if has_peers:
        bring_up_loopback()
    for model in arguments.models:
        print(model, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            measures[arguments.what](model, arguments, Path(scratch))


if __name__ == "__main__":
    main()
