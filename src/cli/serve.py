"""Serve a MODEL, with the flags of `vllm serve`, or a model repository. Other flags go to tritonserver."""

import argparse
import math
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from despina.cli.children import Gateway, TritonCommand
from despina.cli.supervision import Supervision
from despina.cli.triton_flags import settle_flags
from despina.cli.triton_install import find_triton, prepare_backends
from despina.engine.system.lifetime import raise_open_file_limit
from despina.errors import LoadError
from despina.gateway import launch

_TRUE = ("true", "on", "1")  # as Triton reads a flag
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1", "[::]": "::1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `despina serve` to `parser`."""
    add = parser.add_argument
    # MODEL is no positional argument, which would also take the value in Triton's `--http-port 8000`.
    parser.usage = "%(prog)s (MODEL [--port N] [vLLM's flags] | --model-repository DIR) [options]"
    add("--model-repository", action="append", metavar="DIR")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--backend-directory", type=Path, metavar="DIR", help="where Triton's own backends are")
    launch.add_arguments(parser)


def _read_flags(host: str, triton_flags: list[str]) -> argparse.Namespace:
    """Return those of Triton's settings that matter here. `triton_flags` are read, but not consumed."""
    parser = argparse.ArgumentParser(prog="despina serve", add_help=False, allow_abbrev=False)
    defaults = {
        "grpc-address": host,
        "grpc-port": "8001",
        "allow-grpc": "true",
        "grpc-use-ssl": "false",
        "metrics-port": "8002",
        "allow-metrics": "true",
        "model-control-mode": "none",
    }
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", default=default)
    parser.add_argument("--backend-config", action="append", default=[])
    return parser.parse_known_args(triton_flags)[0]


def _grpc_url(flags: argparse.Namespace) -> str:
    """Return the gRPC address that Triton will listen on."""
    if flags.allow_grpc.lower() not in _TRUE or flags.grpc_use_ssl.lower() in _TRUE:
        raise LoadError("--openai-port needs Triton's plain gRPC: leave out --allow-grpc and --grpc-use-ssl")
    return launch.with_port(_LOOPBACK_FOR.get(flags.grpc_address, flags.grpc_address), flags.grpc_port)


def _region_prefix(flags: argparse.Namespace) -> str:
    """Return how the names of the Python backend's shared memory start."""
    prefix = "triton_python_backend_shm_region_"
    for setting in flags.backend_config:
        name, _, value = setting.partition("=")
        if name == "python,shm-region-prefix-name":
            prefix = value
    return prefix


def run(arguments: argparse.Namespace, triton_flags: list[str]) -> None:
    """Run Triton and the gateway until a signal stops them or they fail, and exit."""
    if not arguments.model_repository:
        from despina.cli.serve_model import prepare_model

        triton_flags = prepare_model(arguments, triton_flags)
    elif triton_flags and not triton_flags[0].startswith("-"):
        raise LoadError(f"give the model {triton_flags[0]} or --model-repository, not both")
    triton_flags = settle_flags(arguments, triton_flags)
    repositories = []
    for repository in arguments.model_repository:
        is_remote = "://" in repository
        if not is_remote and not os.path.isdir(repository):
            raise LoadError(f"the model repository {repository} is not a folder")
        repositories.append(f"--model-repository={repository if is_remote else os.path.abspath(repository)}")
    install = find_triton()
    if arguments.backend_directory:
        install = replace(install, backends=arguments.backend_directory.absolute())
    try:
        backends = prepare_backends(install)
    except OSError as error:
        raise LoadError(f"cannot prepare the backend directory ({error}); XDG_CACHE_HOME moves it") from error
    given = {flag.partition("=")[0] for flag in triton_flags}
    defaults = {f"--{service}-address": arguments.host for service in ("http", "grpc", "metrics")}
    defaults["--exit-timeout-secs"] = math.ceil(arguments.shutdown_timeout)
    words = [
        str(install.binary),
        *repositories,
        f"--backend-directory={backends}",
        *(f"{flag}={value}" for flag, value in defaults.items() if flag not in given),
        *triton_flags,
    ]
    flags = _read_flags(arguments.host, triton_flags)
    command = TritonCommand(
        words,
        install.environment(),
        is_explicit=flags.model_control_mode.lower() == "explicit",
        metrics_port=flags.metrics_port if flags.allow_metrics.lower() in _TRUE else None,
        region_prefix=_region_prefix(flags),
    )
    gateway = None
    if arguments.openai_port is not None:
        triton_url = _grpc_url(flags)
        listener = launch.listen(arguments)
        gateway = Gateway(listener, partial(launch.run, arguments, listener, triton_url))
    raise_open_file_limit()
    sys.exit(Supervision(command, gateway, arguments.shutdown_timeout).run())
