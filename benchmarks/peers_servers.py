"""Starts each server of peers.py on loopback, with every core."""

import ctypes.util
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers_engines import Engine
from benchmarks.peers_install import CORES, checkpoint, gguf
from benchmarks.peers_process import Server, free_ports, server_process
from despina.backend.schema import declared_tensors
from despina.bench.load import Client
from despina.bench.openai_client import OpenAIClient
from despina.bench.triton_client import TritonClient

ONE_TILE = {"size": {"longest_edge": 512}, "do_image_splitting": False}
_MAX_MODEL_LEN = 2048
_SLOTS = 32
_SLOT_TOKENS = 320
# For the peers' speculation. Their defaults are made for GPUs, or do not exist.
_NGRAM_SIZE = 3
_PROPOSED_TOKENS = 7

Started = tuple[Client, Server]


@dataclass(frozen=True)
class Setup:
    """What holds for all the servers of a run."""

    folder: Path  # of the peers
    has_bfloat16: bool
    vllm_eager: bool
    vllm_executor: str
    other_builds: dict[str, list[str]]  # the command of each other llama-server, by its name

    def llama_server(self, program: str) -> tuple[str, ...]:
        if program in self.other_builds:
            return tuple(self.other_builds[program])
        return (str(self.folder / "llama.cpp/build/bin/llama-server"),)

    def has_fixed_slots(self, engine: Engine) -> bool:
        """Return whether the engine divides its KV cache evenly among its slots."""
        return engine.is_llama_server and "--kv-unified" not in _help(self.llama_server(engine.program))


@functools.cache
def _help(command: tuple[str, ...]) -> str:
    return subprocess.run([*command, "--help"], capture_output=True, text=True).stdout


@dataclass(frozen=True)
class Launch:
    """How one server is started."""

    setup: Setup
    engine: Engine
    model: str
    has_images: bool = False
    speculates: bool = False
    has_one_slot: bool = False  # lets a server with fixed slots take a long prompt

    @property
    def weights(self) -> Path:
        """Return the GGUF file, or the checkpoint's folder."""
        if self.engine.reads_gguf:
            return gguf(self.setup.folder / "llama.cpp", self.model, self.engine.weights)
        return Path(checkpoint(self.model))

    @property
    def uses_bfloat16(self) -> bool:
        return self.setup.has_bfloat16 and not self.engine.is_float32

    @property
    def log(self) -> Path:
        return self.setup.folder / f"{self.engine}.log"

    @property
    def settings(self) -> dict:
        """Return the settings that Despina and vLLM name alike."""
        settings = {"max_model_len": _MAX_MODEL_LEN, "kv_cache_memory_bytes": 2 << 30}
        if self.has_images:
            settings |= {"mm_processor_kwargs": ONE_TILE, "limit_mm_per_prompt": {"image": 1}}
        return settings


def _despina_settings(launch: Launch) -> dict:
    settings = {"model": str(launch.weights), **launch.settings}
    if launch.engine.weights and not launch.engine.reads_gguf:
        settings["quantization"] = launch.engine.weights
    if launch.engine.is_float32:
        settings["dtype"] = "float32"
    if not launch.speculates:
        settings["speculative_config"] = {"num_speculative_tokens": 0}
    return settings


@contextmanager
def _despina(launch: Launch) -> Iterator[Started]:
    http, grpc, metrics = free_ports(3)
    with tempfile.TemporaryDirectory() as repository:
        version = Path(repository, "model/1")
        version.mkdir(parents=True)
        (version / "model.json").write_text(json.dumps(_despina_settings(launch)))
        config = 'backend: "despina"\ninstance_group [{ kind: KIND_CPU }]\n'
        (version.parent / "config.pbtxt").write_text(config + declared_tensors())
        command = [Path(sys.executable).parent / "despina", "serve", "--model-repository", repository]
        command += [f"--http-port={http}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"]
        command.append("--disable-auto-complete-config")  # as `despina serve MODEL` does; it saves a second
        ready_url = f"http://127.0.0.1:{http}/v2/models/model/ready"
        with server_process(command, ready_url, launch.log) as server:
            yield TritonClient(f"127.0.0.1:{grpc}"), server


@contextmanager
def _openai_server(launch: Launch, command: list, **variables: str) -> Iterator[Started]:
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    with server_process([*command, "--port", port], f"{url}/health", launch.log, **variables) as server:
        yield OpenAIClient(url), server


def _vllm_variables(home: Path, executor: str) -> dict[str, str]:
    # vLLM's CPU guide asks for both libraries.
    libraries = [ctypes.util.find_library("tcmalloc_minimal"), *home.glob("lib/libiomp5.so")]
    variables = {
        "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "LD_PRELOAD": ":".join(str(library) for library in libraries if library),
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",  # or it keeps one core from its worker
        "VLLM_CACHE_ROOT": str(home / "cache"),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if executor == "uni":  # vLLM then sets up no threads, and would switch back to `mp`
        variables |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": str(CORES)}
        variables |= {"KMP_BLOCKTIME": "5", "KMP_TPAUSE": "0"}  # as it does for a worker
    return variables


def _vllm(launch: Launch) -> AbstractContextManager[Started]:
    home = launch.setup.folder / "vllm"
    settings = launch.settings | {
        "model": launch.weights,
        "host": "127.0.0.1",
        "dtype": "bfloat16" if launch.uses_bfloat16 else "float32",
        "distributed_executor_backend": launch.setup.vllm_executor,
    }
    if launch.speculates:
        settings["speculative_config"] = {
            "method": "ngram",
            "num_speculative_tokens": _PROPOSED_TOKENS,
            "prompt_lookup_min": _NGRAM_SIZE,
            "prompt_lookup_max": 5,
        }
    # The wheel's `vllm` command fails: it looks for a distribution of that name.
    command = [home / "bin/python", "-m", "vllm.entrypoints.openai.api_server"]
    command.append("--disable-uvicorn-access-log")
    for name, value in settings.items():
        text = json.dumps(value) if isinstance(value, dict) else value
        command.append(f"--{name.replace('_', '-')}={text}")
    if launch.setup.vllm_eager:
        command.append("--enforce-eager")
    return _openai_server(launch, command, **_vllm_variables(home, launch.setup.vllm_executor))


def _openvino(launch: Launch) -> AbstractContextManager[Started]:
    command = [launch.setup.folder / "openvino/bin/python", Path(__file__).with_name("peers_openvino.py")]
    command += ["--model", launch.weights, "--tokenizer", Path(checkpoint(launch.model), "tokenizer.json")]
    command += ["--threads", CORES, "--precision", "bf16" if launch.uses_bfloat16 else "f32"]
    if launch.speculates:
        command += ["--ngram-size", _NGRAM_SIZE, "--proposed-tokens", _PROPOSED_TOKENS]
    return _openai_server(launch, command)


def _llama_server(launch: Launch) -> AbstractContextManager[Started]:
    command = [*launch.setup.llama_server(launch.engine.program), "--model", launch.weights]
    command += ["--host", "127.0.0.1", "--threads", CORES, "--threads-batch", CORES]
    # No prompt repeats, so saving old ones, or recurrent states, would only cost.
    command += ["--cache-ram", 0, "--ctx-checkpoints", 0]
    if launch.has_one_slot:
        command += ["--parallel", 1, "--ctx-size", _MAX_MODEL_LEN]
    else:
        command += ["--parallel", _SLOTS, "--ctx-size", _SLOTS * _SLOT_TOKENS]
    if not launch.setup.has_fixed_slots(launch.engine):
        command.append("--kv-unified")  # one pool lets any slots share a batch
    if launch.speculates:
        command += ["--spec-type", "ngram-simple", "--spec-draft-n-max", _PROPOSED_TOKENS]
        command += ["--spec-ngram-simple-size-n", _NGRAM_SIZE, "--spec-ngram-simple-size-m", _PROPOSED_TOKENS]
    return _openai_server(launch, command)


def _read_ahead(weights: Path) -> None:
    """Bring the weights into the page cache, so that no engine's start waits for the disk."""
    files = [weights] if weights.is_file() else weights.glob("*.safetensors")
    for file in files:
        with file.open("rb") as opened:
            while opened.read(1 << 20):
                pass


def start(launch: Launch) -> AbstractContextManager[Started]:
    """Return a context in which the server runs."""
    _read_ahead(launch.weights)
    if launch.engine.is_llama_server:
        return _llama_server(launch)
    starters = {"despina": _despina, "vllm": _vllm, "openvino": _openvino}
    return starters[launch.engine.program](launch)
