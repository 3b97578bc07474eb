"""Start Triton on a model repository. Flags not listed here go to tritonserver."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from despina.cli.triton_install import find_triton, prepare_backends
from despina.errors import LoadError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model-repository", action="append", required=True, metavar="DIR")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument(
        "--backend-directory", type=Path, metavar="DIR", help="where Triton's own backends are"
    )


def run(arguments: argparse.Namespace, triton_flags: list[str]) -> None:
    """Becomes the server, so that signals and the exit status are Triton's own."""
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
    os.execve(install.binary, command, install.environment())
