import gc
import os
import subprocess
import sys
from contextlib import closing, nullcontext
from functools import cache

import pytest
import torch
from filelock import FileLock

from despina.engine.system.lifetime import freeze_gc

HAS_GPU = torch.cuda.is_available()
if HAS_GPU:
    os.environ["DESPINA_OPS"] = "kernels"  # a fallback fails the test
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # float32 is compared with the CPU's
pytest.register_assert_rewrite("tests.support")


SLOW_PATHS = (
    *(f"tests/{folder}/" for folder in ("backend", "cli", "gateway", "gpu_check", "released", "engine/ops")),
    "tests/dynamo/",
    "tests/engine/disaggregation/test_transfers.py",
    "tests/emulated/",
    "tests/test_scripts.py",
    # These load many models each.
    *(
        f"tests/engine/{folder}/"
        for folder in ("models", "parallel", "spec_decode", "startup", "quantization", "gguf")
    ),
    "tests/engine/lora/test_peft_files.py",
    "tests/engine/transcription/test_real_speech.py",
    "tests/engine/runner/test_fake_gpu.py",
    # These need FFmpeg and Poppler.
    "tests/multimodal/test_frames.py",
    "tests/multimodal/test_pdf.py",
)
SLOW_NAMES = (
    "test_engines_with_the_real_lmcache",
    "test_every_chunk_size",
    "test_forced_preemption",
    "test_input_past_each_default_limit",
    "test_loading_holds_no_second_copy",
    "test_no_block_leaks",
    "test_rank_0_drafts",
    "test_real_conversations",
)
LONGEST_FILES = ("test_parity", "test_quantized_models")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="no servers, real weights or GPU kernels")


def is_slow(item):
    return (
        item.nodeid.startswith(SLOW_PATHS)
        or item.name.startswith(SLOW_NAMES)
        or not {"kernels", "quantized"}.isdisjoint(item.fixturenames)
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the libraries' objects from the garbage collector, as the engine's processes do."""
    gc.disable()
    try:
        return (yield)
    finally:
        freeze_gc()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    from tests.support.groups import gather_groups

    if config.getoption("quick"):
        items[:] = [item for item in items if not is_slow(item)]
    # Long files first, so that both workers end together. But the emulated GPU comes last, since libraries
    # remember that they have seen a GPU.
    items.sort(
        key=lambda item: (
            item.nodeid.startswith("tests/emulated"),
            item.path.stem not in LONGEST_FILES,
            item.nodeid.startswith(("tests/engine", "tests/multi")),
        )
    )
    gather_groups(items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report, servers = (yield), sys.modules.get("tests.support.server")
    if report.failed and servers and (server := servers.Server.latest):
        title = f"The latest server's log ({server.repository}, exit status {server.process.poll()})"
        report.sections.append((title, server.log[-6000:]))
    if report.failed and (fleets := sys.modules.get("tests.support.fleet")):
        report.sections.extend(("A fleet's logs", fleet.logs()) for fleet in fleets.Fleet.running)
    return report


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in tests.support.checkpoints."""
    from tests.support.checkpoints import save_checkpoint

    return cache(lambda name: save_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def oracle(tiny):
    from tests.support.oracle import Oracle

    return cache(lambda name: Oracle(name if "/" in name else tiny(name.removesuffix("_mistral"))))


@pytest.fixture(scope="session")
def gguf_files(tmp_path_factory):
    """Tiny models as GGUF files, from llama.cpp's own tools."""
    from tests.support.gguf_models import GgufFiles

    return GgufFiles(tmp_path_factory.mktemp("gguf"))


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """The folder of the checkpoints of tests.support.quantized_checkpoints, shared by the workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "quantized"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            command = [sys.executable, "-m", "tests.support.quantized_checkpoints", base / "written"]
            subprocess.run(command, check=True)
            (base / "written").rename(folder)
    return folder


@pytest.fixture(scope="session", autouse=True)
def kernels_run_anywhere():
    """Without a GPU, the GPU kernels are compiled for an H100, and the emulator runs them on CPU tensors."""
    from tests.support.emulated_gpu import emulated_kernels

    with nullcontext() if HAS_GPU else emulated_kernels():
        yield


@pytest.fixture
def kernels(monkeypatch):
    """Engines use the GPU kernels, even on a CPU, and a slow path fails their load."""
    from despina.engine.ops import selection
    from despina.engine.quantization import at_load
    from despina.engine.startup import device

    monkeypatch.setenv("DESPINA_OPS", "kernels")
    monkeypatch.setattr(at_load, "_ON_A_CPU", {})
    monkeypatch.setattr(selection, "checked_cpu_kernels", selection.checked_kernels)
    monkeypatch.setattr(device, "cpu_kernels", lambda: None)


@pytest.fixture(scope="session")
def group_servers(request, tiny, tmp_path_factory):
    from tests.support.groups import GroupServers

    with closing(GroupServers(request.session, tiny, tmp_path_factory)) as servers:
        yield servers


@pytest.fixture(scope="module")
def server(request, group_servers):
    """A real Triton, started by `despina serve`. tests.support.groups says which models it starts with."""
    yield group_servers.server_for(request.path)
    group_servers.finish(request.path)
