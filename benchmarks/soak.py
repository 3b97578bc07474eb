"""A bounded soak on loopback, through Triton's ports and the gateway, with kills and a rolling reload.

Run it from the repository's root: python -m benchmarks.soak
"""

import argparse
import itertools
import json
import os
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from tqdm import tqdm
from tritonclient.utils import InferenceServerException

from benchmarks.soak_clients import MODEL, GatewayClients, TritonClients, Unavailable
from tests.support.checkpoints import save_checkpoint
from tests.support.metrics import parameter, read_metrics
from tests.support.server import Server, add_model, free_ports, is_gone, readings, wait_for

SETTINGS = {
    "dtype": "float32",
    "num_gpu_blocks_override": 200,
    "max_num_seqs": 48,
    "max_grammar_seconds": 0.3,
}
KILLS_AT = (0.15, 0.35)  # of the requests, so that the second half is left to show the memory
KINDS = {  # in percent
    "good": 32,
    "bad": 8,
    "cancelled": 8,
    "dropped": 2,
    "slow grammar": 2,
    "large n": 2,
    "gateway's good": 28,
    "refused file": 6,
    "timeout": 12,
}
KINDS_BESIDE_FAULTS = {"good": 1, "gateway's good": 1, "timeout": 1}
CLIENTS_BESIDE_FAULTS = 4
# The words of the backend, of Triton, and of a tritonclient that cannot connect.
AFTER_A_KILL = ("Model is unavailable", "Stub process", "The stream is no longer in valid state")
MAX_GROWTH = 0.02
# Otherwise glibc keeps freed buffers for each of Triton's threads, which is bounded but looks like a leak.
NO_SPARE_BUFFERS = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
SHARED_MEMORY = ("/dev/", "/memfd:")
GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")


def own_memory(process: psutil.Process) -> int:
    """Return the process's share, in bytes, of memory that no file on disk backs.

    Its share of libraries is left out, since that grows whenever another program that uses them ends.
    """
    maps = process.memory_maps()
    return sum(one.pss for one in maps if not one.path.startswith("/") or one.path.startswith(SHARED_MEMORY))


def role_and_memory(process: psutil.Process) -> tuple[str, int]:
    modules = [word for word in process.cmdline() if word.startswith("despina.")]
    return modules[0] if modules else process.name(), own_memory(process)


def is_from_a_kill(error: InferenceServerException) -> bool:
    return error.status() == "StatusCode.UNAVAILABLE" or error.message().startswith(AFTER_A_KILL)


class Soak:
    def __init__(self, server: Server, gateway_url: str) -> None:
        self.server = server
        self.triton = TritonClients(server)
        self.gateway = GatewayClients(gateway_url)
        self.processes = set(server.processes())
        self.recovery_time = 0.0  # from the latest kill. A request that starts after it must not fail.
        self.num_hit = 0
        self._lock = threading.Lock()
        self._engine_lock = threading.Lock()
        self._senders = {
            "good": self.triton.good,
            "bad": self.triton.bad,
            "cancelled": self.triton.cancelled,
            "dropped": self.triton.dropped,
            "slow grammar": self.triton.slow_grammar,
            "large n": self.triton.large_n,
            "gateway's good": self.gateway.good,
            "refused file": self.gateway.refused_file,
            "timeout": self.gateway.timeout,
        }

    def send(self, number: int, kinds: dict[str, int]) -> str:
        """Send a request until it has its right answer, and return its kind. Only a kill may fail it."""
        while True:
            rng = random.Random(number)
            kind = rng.choices(list(kinds), kinds.values())[0]
            start = time.monotonic()
            try:
                self._senders[kind](rng)
                return kind
            except (Unavailable, InferenceServerException) as error:
                assert isinstance(error, Unavailable) or is_from_a_kill(error), (number, str(error))
                assert start < self.recovery_time, (number, str(error))
            with self._lock:
                self.num_hit += 1
            wait_for(lambda: self.recovery_time < time.monotonic() and self.gateway.is_ready())

    def send_numbered(self, number: int, kill_numbers: list[int]) -> str:
        if number in kill_numbers:
            self.kill_engine()
        return self.send(number, KINDS)

    def kill_engine(self) -> None:
        """Requests that come later wait for the new engine, so the outage is only until this is noticed."""
        with self._engine_lock:
            num_restarts = self.server.log.count("The engine has restarted")
            (engine,) = self.server.engine_processes()
            self.recovery_time = time.monotonic() + 2
            engine.kill()
            wait_for(lambda: self.server.log.count("The engine has restarted") > num_restarts)
            self.processes.update(self.server.processes())

    def kill(self, name: str, process: psutil.Process, restarts_triton: bool) -> None:
        num_starts = self.server.num_starts + restarts_triton
        kill_time = time.monotonic()
        self.recovery_time = float("inf")
        process.kill()
        try:
            wait_for(lambda: is_gone(process) and self.server.num_starts == num_starts)
            wait_for(self.gateway.is_ready)
            wait_for(self.triton.can_connect)
        finally:
            self.recovery_time = time.monotonic()
        self.processes.update(self.server.processes())
        print(f"Serving again {self.recovery_time - kill_time:.1f} s after a kill of {name}")

    def reload(self) -> None:
        """Change the model's settings, which Triton polls. The old instance must end by itself."""
        (old_stub,) = self.server.stub_processes()
        path = self.server.repository / MODEL / "1/model.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"max_num_seqs": 64}))
        wait_for(lambda: is_gone(old_stub))
        self.processes.update(self.server.processes())
        print("Reloaded, with no failed request")

    def suffer_faults(self) -> Counter[str]:
        """Kill each process but the engine's, and then reload the model, while a few clients go on."""
        numbers = itertools.count(-1, -1)
        is_over = threading.Event()

        def keep_sending() -> list[str]:
            kinds = []
            while not is_over.wait(0.05):
                kinds.append(self.send(next(numbers), KINDS_BESIDE_FAULTS))
            return kinds

        with ThreadPoolExecutor(CLIENTS_BESIDE_FAULTS) as pool:
            clients = [pool.submit(keep_sending) for _ in range(CLIENTS_BESIDE_FAULTS)]
            try:
                time.sleep(0.5)
                self.kill("the gateway", self.server.gateway_process(), restarts_triton=False)
                time.sleep(0.5)
                self.kill("the stub", *self.server.stub_processes(), restarts_triton=True)
                time.sleep(0.5)
                self.kill("Triton", self.server.triton_process(), restarts_triton=True)
                self.reload()
            finally:
                is_over.set()
        return Counter(kind for client in clients for kind in client.result())

    def fill_buffers(self, num_clients: int) -> None:
        """Have all clients send a large file at once. Triton's shared memory keeps the size of its peak."""
        with ThreadPoolExecutor(num_clients) as clients:
            list(clients.map(self.gateway.refused_file, map(random.Random, range(num_clients))))

    def memory_at_rest(self) -> Counter[str]:
        """Wait until all blocks are back. A slow grammar in flight would add its working memory."""
        self.triton.good(random.Random(0))
        time.sleep(1)  # for the engine's next report

        def is_idle() -> bool:
            metrics = read_metrics(self.server, MODEL)
            return all(abs(metrics[name]) < 1e-9 for name in GAUGES)

        wait_for(is_idle, 20)
        memory = Counter[str]()
        for role, size in readings(self.server.processes(), role_and_memory).values():
            memory[role] += size
        return memory

    def unload(self) -> None:
        (stub,) = self.server.stub_processes()
        shutil.rmtree(self.server.repository / MODEL)
        wait_for(lambda: is_gone(stub), 60)
        print("The model has unloaded")


def run(folder: Path, num_requests: int, num_clients: int, kills_at: tuple[float, ...] = KILLS_AT) -> None:
    (repository := folder / "repository").mkdir()
    settings = SETTINGS | {"model": save_checkpoint("idefics3", folder / "checkpoint")}
    add_model(repository, MODEL, settings, config=parameter("REPORT_CUSTOM_METRICS"))
    (port,) = free_ports(1)
    flags = [f"--openai-port={port}", "--model-control-mode=poll", "--repository-poll-secs=1"]
    with Server(repository, *flags, env=os.environ | NO_SPARE_BUFFERS) as server:
        wait_for(lambda: httpx.get(f"http://127.0.0.1:{port}/health", timeout=60).is_success)
        soak = Soak(server, f"http://127.0.0.1:{port}")
        print(f"{soak.suffer_faults().total()} requests were answered meanwhile")
        soak.fill_buffers(num_clients)

        kill_numbers = [int(share * num_requests) for share in kills_at]
        start = time.monotonic()
        ends = Counter[str]()
        memory = []
        for half in (range(num_requests // 2), range(num_requests // 2, num_requests)):
            with ThreadPoolExecutor(num_clients) as clients:
                kinds = clients.map(soak.send_numbered, half, itertools.repeat(kill_numbers))
                ends.update(tqdm(kinds, total=len(half), mininterval=10))
            memory.append(soak.memory_at_rest())
        print(f"{ends.total()} requests in {time.monotonic() - start:.0f} s: {dict(sorted(ends.items()))}")
        print(f"{soak.num_hit} were hit by a kill, and were answered when they were sent again")
        assert soak.num_hit <= num_clients * len(kills_at) + 3 * CLIENTS_BESIDE_FAULTS

        metrics = read_metrics(server, MODEL)
        assert metrics["despina:engine_restarts_total"] == len(kills_at)
        print(f"All blocks are back, after {metrics['vllm:num_preemptions_total']:.0f} preemptions")

        growth = memory[1].total() - memory[0].total()
        total = sum(readings(server.processes(), lambda process: process.memory_full_info().pss).values())
        print(f"Memory grew by {growth / 2**20:.0f} MiB over the second half, to {total / 2**20:.0f} MiB")
        for role, size in memory[1].items():
            print(f"  {role}: {(size - memory[0][role]) / 2**20:+.1f} MiB")
        assert growth < MAX_GROWTH * (total - growth)
        soak.processes.update(server.processes())
        soak.unload()
        soak.gateway.http.close()
    wait_for(lambda: all(map(is_gone, soak.processes)), 30)
    print(f"No process is left; the server's exit status was {server.process.returncode}")
    assert server.process.returncode == 0 and "Traceback" not in server.log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch), arguments.requests, arguments.clients)


if __name__ == "__main__":
    main()
