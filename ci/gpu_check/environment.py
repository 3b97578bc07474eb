"""Set up the environment in which the parts run. As a program, print its GPU and versions as JSON."""

import json
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
_LIBRARIES = ("torch", "triton", "transformers", "numpy", "vllm")
# Without PYTHONDONTWRITEBYTECODE, only the first process compiles torch and transformers.
_UNSET = ("PYTHONDONTWRITEBYTECODE", "PYTEST_ADDOPTS", "TRITON_INTERPRET", "DESPINA_OPS")


def prepare_environment(packages: Path, hides_gpu: bool) -> dict[str, str]:
    """Make the source tree importable through `packages`, and return the parts' environment variables."""
    (packages / "despina").symlink_to(ROOT / "src")
    for name in ("benchmarks", "tests"):  # a namespace package would lose to an installed one of its name
        (packages / name).mkdir()
        (packages / name / "__init__.py").write_text(f"__path__ = [{str(ROOT / name)!r}]\n")
    inherited = {name: value for name, value in os.environ.items() if name not in _UNSET}
    path = os.pathsep.join(filter(None, [str(packages), inherited.get("PYTHONPATH")]))
    ours = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    return inherited | ours | ({"CUDA_VISIBLE_DEVICES": ""} if hides_gpu else {})


def describe_machine(environment: dict[str, str]) -> dict[str, Any]:
    """Return the card and the versions. A child asks torch, so that this process holds no GPU memory."""
    command = [sys.executable, "-m", __name__]
    finished = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    if finished.returncode:
        sys.exit(f"{sys.executable} could not ask torch for its GPU")
    return json.loads(finished.stdout.splitlines()[-1])


def _version_of(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _machine() -> dict[str, Any]:
    import torch

    card = None
    if torch.cuda.is_available():
        properties = torch.cuda.get_device_properties(0)
        card = {
            "name": properties.name,
            "architecture": f"sm_{properties.major}{properties.minor}",
            "processors": properties.multi_processor_count,
            "memory_gib": round(properties.total_memory / 2**30, 1),
        }
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    return {"card": card, "versions": versions | {name: _version_of(name) for name in _LIBRARIES}}


if __name__ == "__main__":
    print(json.dumps(_machine()))
