import os
import shutil
import signal
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

from despina.cli.triton_install import cache_folder, find_triton
from despina.engine.config.settings import Settings, parse_settings, read_model_json
from tests.support.harness import SMALL
from tests.support.server import DESPINA, Server, add_model, free_ports, is_gone, wait_for


def test_the_server_listens_on_loopback_at_the_given_ports(server):
    listening = [entry for entry in server.triton_process().net_connections() if entry.status == "LISTEN"]
    assert {entry.laddr.port for entry in listening} == set(server.ports)
    assert {entry.laddr.ip.removeprefix("::ffff:") for entry in listening} == {"127.0.0.1"}


@pytest.fixture
def triton_on_path(tmp_path):
    """Stands in for an installed Triton. It prints its arguments."""
    for backend in ("python", "onnxruntime", "vllm"):
        (tmp_path / "triton/backends" / backend).mkdir(parents=True)
    binary = tmp_path / "triton/bin/tritonserver"
    binary.parent.mkdir()
    binary.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    binary.chmod(0o755)
    return os.environ | {
        "PATH": f"{binary.parent}:{os.environ['PATH']}",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }


def test_a_triton_on_path_is_preferred_and_left_untouched(triton_on_path, tmp_path):
    flags = ["--model-repository", ".", "--host=127.0.0.2", "--grpc-address=127.0.0.3", "--log-verbose", "1"]
    printed = subprocess.check_output([DESPINA, "serve", *flags], cwd=tmp_path, env=triton_on_path, text=True)
    (backends,) = (tmp_path / "cache/despina").iterdir()
    *passed, region_prefix = printed.splitlines()
    assert region_prefix.startswith("--backend-config=python,shm-region-prefix-name=")
    assert passed == [
        f"--model-repository={tmp_path}",
        f"--backend-directory={backends}",
        "--http-address=127.0.0.2",
        "--metrics-address=127.0.0.2",
        "--exit-timeout-secs=300",
        "--grpc-address=127.0.0.3",
        "--log-verbose",
        "1",
    ]
    assert (backends / "onnxruntime").resolve() == tmp_path / "triton/backends/onnxruntime"
    assert "despina.model" in (backends / "vllm/model.py").read_text()
    assert not list((tmp_path / "triton/backends/vllm").iterdir())


def test_mistakes_get_a_message_and_no_traceback():
    for command, message in [
        (["serve", "--model-repository=nowhere"], "the model repository nowhere is not a folder"),
        (["serve", "a", "--ssl-keyfile", "k"], "--ssl-keyfile needs --ssl-certfile"),
        (["serve"], "give one model"),
        (["serve", "a", "--model-repository=."], "give the model a or --model-repository, not both"),
        (["serve", "a", "-pp", "2"], "settings: `pipeline_parallel_size` cannot be '2'"),
        (["ask", "Hello", f"--url=127.0.0.1:{free_ports(1)[0]}"], "no server answers at 127.0.0.1"),
    ]:
        finished = subprocess.run([DESPINA, *command], capture_output=True, text=True)
        assert finished.returncode == 1 and finished.stderr.startswith(f"despina: {message}")


@pytest.fixture
def stock_triton(tmp_path):
    """The real server, laid out as NVIDIA installs it, with only the Python backend. Returns its binary."""
    install = find_triton()
    shutil.copytree(install.backends / "python", tmp_path / "stock/backends/python")
    if install.stub:
        shutil.copy(install.stub, tmp_path / "stock/backends/python")
    binary = tmp_path / "stock/bin/tritonserver"
    binary.parent.mkdir()
    libraries = install.environment()["LD_LIBRARY_PATH"]
    binary.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {install.binary} "$@"\n')
    binary.chmod(0o755)
    return binary


def test_a_vllm_model_runs_on_a_triton_from_path(stock_triton, tiny, tmp_path):
    add_model(tmp_path / "models", "model", {"model": tiny("llama"), **SMALL}, backend="vllm")
    (tmp_path / "despina").mkdir()
    for kernels in cache_folder().glob("kernels-*.so"):  # or the load would compile them again
        (tmp_path / "despina" / kernels.name).symlink_to(kernels)
    environment = os.environ | {
        "PATH": f"{stock_triton.parent}:{os.environ['PATH']}",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    with Server(tmp_path / "models", env=environment) as server:
        assert server.ask("model", text_input="the")[0]["text_output"].startswith("the")
    (backends,) = (tmp_path / "despina").glob("backends-*")
    assert (backends / "python").resolve() == tmp_path / "stock/backends/python"


def test_a_python_model_runs_on_plain_tritonserver_and_dies_with_its_stub(stock_triton, tiny, tmp_path):
    add_model(tmp_path / "models", "model", {"model": tiny("llama"), **SMALL}, backend="python")
    flags = [f"--{name}-address=127.0.0.1" for name in ("http", "grpc", "metrics")]
    flags.append(f"--backend-directory={tmp_path}/stock/backends")
    with Server(
        tmp_path / "models", *flags, command=[stock_triton], env=find_triton().environment()
    ) as server:
        assert server.ask("model", text_input="the")[0]["text_output"].startswith("the")
        (engine,) = server.engine_processes()
        started = server.processes()[1:]
        for process in started:  # as when a service manager signals every process
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGINT)
        assert server.ask("model", text_input="the") and not any(map(is_gone, started))
        engine.parent().kill()
        wait_for(lambda: all(map(is_gone, started)), seconds=30)
        assert "the engine process exits, since its parent has died" in server.log
        server.process.kill()


def test_vllms_flags_become_a_model_folder_and_others_go_to_triton(triton_on_path, tmp_path):
    (port,) = free_ports(1)
    flags = f"org/Name-7B --port {port} --max-model-len -1 -tp 2 --no-enable-prefix-caching --enforce-eager"
    flags += (
        " --limit-mm-per-prompt.image 2 --served-model-name a b --lora-modules doll=/doll --log-verbose 1"
    )
    flags += " --enable-auto-tool-choice --tool-call-parser=hermes --http-port 8123 --hf-overrides.a.b 1"
    printed = subprocess.check_output(
        [DESPINA, "serve", *flags.split()], env=triton_on_path, text=True
    ).split()
    version = Path(printed[0].removeprefix("--model-repository="), "Name-7B/1")
    expected = {
        "model": "org/Name-7B",
        "hf_overrides": {"a": {"b": 1}},
        "tensor_parallel_size": 2,
        "enable_prefix_caching": False,
    }
    expected |= {"enforce_eager": True, "limit_mm_per_prompt": {"image": 2}, "served_model_name": ["a", "b"]}
    assert parse_settings(read_model_json(version / "model.json")) == Settings(**expected, enable_lora=True)
    assert (version / "multi_lora.json").read_text() == '{"doll": "/doll"}'
    assert (
        printed[-5:-1] == ["--log-verbose", "1", "--http-port", "8123"] and "--allow-metrics=false" in printed
    )


def test_the_version():
    assert (
        subprocess.check_output([DESPINA, "--version"], text=True)
        == f"despina {metadata.version('despina')}\n"
    )
