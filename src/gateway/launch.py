"""The gateway's startup. What can fail is checked before the web framework is imported."""

import argparse
import importlib.util
import socket
import sys

from despina.engine.system.lifetime import raise_open_file_limit, return_large_buffers
from despina.errors import LoadError
from despina.gateway.flags import add_arguments
from despina.gateway.options import read_options
from despina.gateway.tls import check_tls

__all__ = ["add_arguments", "listen", "run", "with_port"]

_MODULES = ("grpc", "ml_dtypes", "python_multipart", "starlette", "tritonclient", "uvicorn")


def with_port(host: str, port: int | str) -> str:
    """Join `host` and `port` as a URL has them, with brackets round an IPv6 address."""
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def listen(arguments: argparse.Namespace) -> socket.socket:
    """Check the gateway's flags and open its port, so that a mistake shows before a model loads."""
    if missing := [name for name in _MODULES if not importlib.util.find_spec(name)]:
        raise LoadError(f"--openai-port needs {', '.join(missing)}: install Despina with its `openai` extra")
    options = read_options(arguments)
    if options.tls:
        check_tls(options.tls)
    host = arguments.host.strip("[]")
    port = arguments.openai_port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise LoadError(f"--openai-port: cannot listen on {with_port(host, port)}: {error}") from error
    # Connections inherit it. asyncio sets it only on its own sockets, and without it tokens wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address = with_port(host, listener.getsockname()[1])
    scheme = "https" if options.tls else "http"
    print(f"despina: OpenAI's API is at {scheme}://{address}/v1", file=sys.stderr, flush=True)
    return listener


def run(arguments: argparse.Namespace, listener: socket.socket, triton_url: str) -> None:
    """Run the gateway on `listener` until it has drained."""
    import asyncio

    from despina.gateway import access_log
    from despina.gateway.app import serve
    from despina.gateway.log_writer import to_standard_output

    raise_open_file_limit()
    return_large_buffers()
    with to_standard_output(access_log.logger):
        asyncio.run(serve(listener, triton_url, read_options(arguments)))
