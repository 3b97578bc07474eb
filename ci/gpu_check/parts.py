"""The parts of the check: their order, commands and time limits."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

from ci.gpu_check.environment import ROOT
from ci.gpu_check.results import LOG_VARIABLE

_PR_SET_PDEATHSIG = 1
_AGAINST_GENERATE = ("llama", "paligemma", "pixtral", "fuyu", "mllama")
_TARGETS = ("attention", "latent", "limits", "tower", "stall", "experts", "quantized", "speculation")
_QUANTIZED = ("qwen3_5", "gpt_oss", "gemma4", "products", "gguf")
GROUPS = {
    # Correctness from end to end and of each kernel, then every figure of the target table.
    "first": ("serve", "kernels", *_TARGETS),
    # These load dozens of tiny models or a very large one, compile many kernels, or wait for `generate`.
    "rest": ("graphs", "parity", "offload", "retrieval", "hybrid", *_QUANTIZED, *_AGAINST_GENERATE),
    "speed": (*_TARGETS, "offload", "retrieval", "hybrid", *_QUANTIZED, *_AGAINST_GENERATE),
}
NAMES = GROUPS["first"] + GROUPS["rest"]
# A part's folders of tests, and the few of them that the tiny form runs.
TESTS = {
    "kernels": (["tests/engine/ops"], "kernels_agree and plain"),
    "graphs": (
        [f"tests/engine/{name}" for name in ("runner", "startup", "spec_decode", "lora", "kv_cache")],
        "slots and graphs",
    ),
    "parity": (
        [f"tests/engine/{name}" for name in ("models", "pooling", "quantization", "transcription")],
        "16_bit and mllama",
    ),
}


def _end_with_this_script() -> None:
    """Have the kernel signal `timeout` if this script is killed. It passes that on to the part's group."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


@dataclass(frozen=True)
class Part:
    name: str
    command: list[str]
    limit_seconds: float
    variables: dict[str, str] = field(default_factory=dict)

    def run(self, environment: dict[str, str], log: Path) -> int:
        """Run the part, which writes its findings to `log`, and return its exit status.

        At the limit, `timeout` aborts the part's whole process group, and Python prints its stacks.
        """
        limit = ["timeout", "--signal=ABRT", "--kill-after=20", str(self.limit_seconds)]
        logging = {LOG_VARIABLE: str(log), "PYTEST_ADDOPTS": f"--report-log={log}", "PYTHONFAULTHANDLER": "1"}
        environment = environment | self.variables | logging
        process = subprocess.Popen(
            limit + self.command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            process_group=0,
            preexec_fn=_end_with_this_script,
        )
        try:
            return process.wait()
        finally:
            # What is left after Ctrl-C or a crash would hold the GPU's memory during the next part.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def marked_files(*folders: str) -> list[str]:
    """Find the test files that use the `device` or `gpu` mark. The others may import what GPU images lack."""
    files = sorted(file for folder in folders for file in (ROOT / folder).rglob("test_*.py"))
    return [
        str(file.relative_to(ROOT)) for file in files if re.search(r"mark\.(device|gpu)\b", file.read_text())
    ]


def pytest_part(name: str, selection: list[str], num_workers: int, limit_seconds: float) -> Part:
    """Make a part of the tests that the pytest arguments in `selection` choose."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
    command += ["-p", "no:cacheprovider", "-p", "pytest_reportlog.plugin"]
    if num_workers > 1 and find_spec("xdist"):  # they compile side by side, into Triton's one cache on disk
        command += ["-p", "xdist.plugin", f"--numprocesses={num_workers}", "--dist=worksteal"]
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "2"}
    return Part(name, command + selection, limit_seconds, variables)


def _part(name: str, is_tiny: bool, num_workers: int, limit_seconds: float | None) -> Part:
    # One early part that hangs must leave time for the others.
    limit_seconds = limit_seconds or (240 if name in GROUPS["first"] else 480)
    if name not in TESTS:
        command = [sys.executable, "-m", "benchmarks.gpu", name, *(["--tiny"] if is_tiny else [])]
        return Part(name, command, limit_seconds)
    folders, few = TESTS[name]
    selection = [*marked_files(*folders), "-m", "device or gpu", *(["-k", few] if is_tiny else [])]
    return pytest_part(name, selection, num_workers, limit_seconds)


def emulated_part(num_workers: int, limit_seconds: float | None) -> Part:
    """Make the part that runs the compiled kernels and whole loads on the emulated GPU."""
    part = pytest_part("emulated", ["tests/emulated"], num_workers, limit_seconds or 900)
    return replace(part, variables=part.variables | {"OMP_NUM_THREADS": "1"})


def select_parts(
    names: list[str], is_tiny: bool, num_workers: int, limit_seconds: float | None
) -> list[Part]:
    """Return the parts and groups in `names`, in that order and each once. No name means all."""
    chosen = dict.fromkeys(part for name in names or NAMES for part in GROUPS.get(name, [name]))
    return [_part(name, is_tiny, num_workers, limit_seconds) for name in chosen]
