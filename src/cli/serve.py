"""Serve a MODEL, with the flags of `vllm serve`, or a model repository. Other flags go to tritonserver."""

import argparse
import multiprocessing
import os
from dataclasses import replace
from pathlib import Path

from despina.cli.triton_install import find_triton, prepare_backends
from despina.engine.system.lifetime import die_with_parent, raise_open_file_limit
from despina.errors import LoadError
from despina.gateway import launch

_TRUE = ("true", "on", "1")  # as Triton reads a flag
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1", "[::]": "::1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    # MODEL is no positional argument, which would also take the value in Triton's `--http-port 8000`.
    parser.usage = "%(prog)s (MODEL [--port N] [vLLM's flags] | --model-repository DIR) [options]"
    add("--model-repository", action="append", metavar="DIR")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--backend-directory", type=Path, metavar="DIR", help="where Triton's own backends are")
    launch.add_arguments(parser)


def _grpc_url(host: str, triton_flags: list[str]) -> str:
    """Return the gRPC address that Triton will listen on. `triton_flags` are read, but not consumed."""
    parser = argparse.ArgumentParser(prog="despina serve", add_help=False, allow_abbrev=False)
    defaults = {"grpc-address": host, "grpc-port": "8001", "allow-grpc": "true", "grpc-use-ssl": "false"}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", default=default)
    flags, _ = parser.parse_known_args(triton_flags)
    if flags.allow_grpc.lower() not in _TRUE or flags.grpc_use_ssl.lower() in _TRUE:
        raise LoadError("--openai-port needs Triton's plain gRPC: leave out --allow-grpc and --grpc-use-ssl")
    return launch.with_port(_LOOPBACK_FOR.get(flags.grpc_address, flags.grpc_address), flags.grpc_port)


def _start_gateway(arguments: argparse.Namespace, triton_url: str) -> None:
    """Fork the gateway. It ends up as Triton's child, since Triton keeps our process id."""
    server_id = os.getpid()

    def run_gateway() -> None:
        die_with_parent(server_id)
        launch.run(arguments, listener, triton_url)

    with launch.listen(arguments) as listener:
        multiprocessing.get_context("fork").Process(target=run_gateway, name="gateway", daemon=True).start()


def run(arguments: argparse.Namespace, triton_flags: list[str]) -> None:
    """Replace this process with tritonserver, so that signals and the exit status are Triton's own."""
    if not arguments.model_repository:
        from despina.cli.serve_model import prepare_model

        triton_flags = prepare_model(arguments, triton_flags)
    elif triton_flags and not triton_flags[0].startswith("-"):
        raise LoadError(f"give the model {triton_flags[0]} or --model-repository, not both")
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
    addresses = [f"--{service}-address" for service in ("http", "grpc", "metrics")]
    command = [
        str(install.binary),
        *repositories,
        f"--backend-directory={backends}",
        *(f"{flag}={arguments.host}" for flag in addresses if flag not in given),
        *triton_flags,
    ]
    if arguments.openai_port is not None:
        _start_gateway(arguments, _grpc_url(arguments.host, triton_flags))
    raise_open_file_limit()
    os.execve(install.binary, command, install.environment())
