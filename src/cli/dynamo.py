"""Serve a MODEL as a worker of NVIDIA Dynamo, with the flags of `vllm serve`. Other flags are Dynamo's."""

import argparse
import os
import signal
import sys

from despina.cli.model_flags import read_model_flags
from despina.cli.serve_model import settle_model
from despina.engine.system.lifetime import raise_open_file_limit
from despina.errors import LoadError
from despina.gateway.flags import add_shutdown_timeout

_INSTALL = 'pip install "despina[dynamo]" && pip install --no-deps ai-dynamo==1.6.1'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `despina dynamo` to `parser`."""
    parser.usage = "%(prog)s MODEL [vLLM's flags] [Dynamo's flags] [options]"
    parser.add_argument(
        "--disaggregation-mode",
        choices=["agg", "prefill", "decode"],
        default="agg",
        help="whether this worker computes prompts, answers or both (default: %(default)s)",
    )
    add_shutdown_timeout(parser)


def run(arguments: argparse.Namespace, words: list[str]) -> None:
    """Serve until a signal has drained the worker."""
    try:
        import uvloop
        from dynamo.runtime.logging import configure_dynamo_logging

        from despina.dynamo.flags import read_options
        from despina.dynamo.settings import worker_settings
        from despina.dynamo.worker import serve
    except ModuleNotFoundError as error:
        raise LoadError(
            f"`despina dynamo` needs the module {error.name}. Install it with: {_INSTALL}"
        ) from error
    from despina.engine.executor.core_client import MPClient
    from despina.engine.executor.supervisor import Supervisor

    flags, runtime_words = read_model_flags(words)
    if not isinstance(flags.get("model"), str):
        raise LoadError("give one model, as in `despina dynamo MODEL`")
    if "port" in flags:
        raise LoadError("a worker has no --port. Dynamo's front end serves the clients, on its --http-port")
    model = settle_model(flags)
    options = read_options(runtime_words, arguments.disaggregation_mode, arguments.shutdown_timeout)
    values = model.settings
    settings = worker_settings(values, options)
    adapters = {name: os.path.abspath(folder) for name, folder in model.adapters.items()}

    configure_dynamo_logging()
    raise_open_file_limit()
    # There is nothing to drain during the load. A container's first process would ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    supervisor = Supervisor(MPClient())
    try:
        supervisor.begin(settings, model.device, adapters, num_instances=1, for_server=True)
        uvloop.run(serve(supervisor, options))
    finally:
        supervisor.close()
