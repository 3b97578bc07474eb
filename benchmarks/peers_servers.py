"""Starts each server of peers.py on loopback, with every core."""

import ctypes.util
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.peers_install import CORES, checkpoint, gguf
from despina.bench.load import Client
from despina.bench.openai_client import OpenAIClient
from despina.bench.triton_client import TritonClient
from despina.errors import DespinaError

ONE_TILE = {"size": {"longest_edge": 512}, "do_image_splitting": False}
_START_SECONDS = 900


@dataclass(frozen=True)
class Launch:
    folder: Path  # of the peers
    model: str
    form: str  # vLLM's dtype, llama.cpp's type of weights, or Despina's `quantization`
    has_images: bool
    is_eager: bool
    vllm_executor: str

    @property
    def checkpoint(self) -> str:
        return checkpoint(self.model)

    @property
    def settings(self) -> dict:
        """Despina and vLLM name them alike."""
        common = {"max_model_len": 2048, "kv_cache_memory_bytes": 2 << 30}
        images = {"mm_processor_kwargs": ONE_TILE, "limit_mm_per_prompt": {"image": 1}}
        return common | (images if self.has_images else {})


@dataclass
class Server:
    process_id: int  # and that of its process group
    start_seconds: float
    _is_paused: bool = False

    def pause(self) -> None:
        os.killpg(self.process_id, signal.SIGSTOP)
        self._is_paused = True

    def resume(self) -> None:
        os.killpg(self.process_id, signal.SIGCONT)
        self._is_paused = False

    @contextmanager
    def awake(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._is_paused:
                self.resume()
                stack.callback(self.pause)
            time.sleep(0.2)  # for its overdue timers, and for the last engine's threads to stop spinning
            yield

    def memory(self) -> dict[str, float]:
        """Sum all its processes' GiB: with shared pages counted once (PSS), and in each process (RSS)."""
        first = psutil.Process(self.process_id)
        readings = [one.memory_full_info() for one in (first, *first.children(recursive=True))]
        return {name: sum(getattr(one, name) for one in readings) / 2**30 for name in ("pss", "rss")}


Started = Iterator[tuple[Client, Server]]


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [opened.getsockname()[1] for opened in sockets]


@contextmanager
def server_process(command: list, ready_url: str, log: Path, **variables: str) -> Iterator[Server]:
    # Each engine picks its own thread count, and none compiles its Python anew at every start.
    dropped = ("OMP_NUM_THREADS", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment |= {"CUDA_VISIBLE_DEVICES": "", **variables}
    with log.open("w") as output, httpx.Client(trust_env=False) as http:

        def is_ready() -> bool:
            try:
                # Triton's shutdown waits for open connections.
                return http.get(ready_url, headers={"Connection": "close"}).is_success
            except httpx.TransportError:
                return False

        start = time.perf_counter()
        process = subprocess.Popen(
            [*map(str, command)], env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            while not is_ready():
                if process.poll() is not None or time.perf_counter() > start + _START_SECONDS:
                    raise DespinaError(f"it did not start. {log} ends:\n{log.read_text()[-2000:]}")
                time.sleep(0.1)
            yield Server(process.pid, time.perf_counter() - start)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):  # a worker that stayed would slow the next engine
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def despina(launch: Launch) -> Started:
    http, grpc, metrics = free_ports(3)
    with tempfile.TemporaryDirectory() as repository:
        version = Path(repository, "model/1")
        version.mkdir(parents=True)
        settings = {"model": launch.checkpoint, "quantization": launch.form or None, **launch.settings}
        (version / "model.json").write_text(json.dumps(settings))
        config = 'backend: "despina"\ninstance_group [{ kind: KIND_CPU }]\n'
        (version.parent / "config.pbtxt").write_text(config)
        command = [Path(sys.executable).parent / "despina", "serve", "--model-repository", repository]
        command += [f"--http-port={http}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"]
        ready_url = f"http://127.0.0.1:{http}/v2/models/model/ready"
        with server_process(command, ready_url, launch.folder / f"despina{launch.form}.log") as server:
            yield TritonClient(f"127.0.0.1:{grpc}"), server


@contextmanager
def vllm(launch: Launch) -> Started:
    (port,), home = free_ports(1), launch.folder / "vllm"
    # The wheel's `vllm` command fails: it looks for a distribution of that name.
    command = [home / "bin/python", "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--model", launch.checkpoint, "--host=127.0.0.1", f"--port={port}", f"--dtype={launch.form}"]
    for name, value in launch.settings.items():
        command.append(
            f"--{name.replace('_', '-')}={json.dumps(value) if isinstance(value, dict) else value}"
        )
    command += [f"--distributed-executor-backend={launch.vllm_executor}", "--disable-uvicorn-access-log"]
    command += ["--enforce-eager"] * launch.is_eager
    # vLLM's CPU guide asks for both libraries.
    libraries = [ctypes.util.find_library("tcmalloc_minimal"), *home.glob("lib/libiomp5.so")]
    variables = {
        "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "LD_PRELOAD": ":".join(map(str, filter(None, libraries))),
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",  # or it keeps one core from its worker
        "VLLM_CACHE_ROOT": str(home / "cache"),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if launch.vllm_executor == "uni":  # vLLM then sets up no threads, and would switch back to `mp`
        variables |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": str(CORES)}
        variables |= {"KMP_BLOCKTIME": "5", "KMP_TPAUSE": "0"}  # as it does for a worker
    url = f"http://127.0.0.1:{port}"
    with server_process(command, f"{url}/health", launch.folder / "vllm.log", **variables) as server:
        yield OpenAIClient(url), server


@contextmanager
def llama_cpp(launch: Launch) -> Started:
    (port,), home = free_ports(1), launch.folder / "llama.cpp"
    command = [home / "build/bin/llama-server", "--model", gguf(home, launch.model, launch.form)]
    command += ["--host", "127.0.0.1", "--port", port, "--threads", CORES, "--threads-batch", CORES]
    # One KV pool lets any slots share a batch. No prompt repeats, so saving old ones would only cost.
    command += ["--parallel", 32, "--ctx-size", 32 * 320, "--kv-unified", "--cache-ram", 0]
    command += ["--ctx-checkpoints", 0]  # as would saving recurrent states
    url = f"http://127.0.0.1:{port}"
    with server_process(command, f"{url}/health", launch.folder / f"llama.cpp{launch.form}.log") as server:
        yield OpenAIClient(url), server
