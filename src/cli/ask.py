"""Send a prompt to a running server, and print the output as it streams."""

import argparse
import json
import time
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from despina.errors import DespinaError

_CHECK_SECONDS = 5
_MEDIA = ("image", "audio", "video")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `despina ask` to `parser`."""
    add = parser.add_argument
    add("question", nargs="?", default="")
    for name in _MEDIA:
        add(f"--{name}", action="append", default=[], type=Path, metavar="FILE", help="may be repeated")
    add("--model", help="needed if the server has several")
    add("--url", default="127.0.0.1:8001", help="Triton's gRPC address (default: %(default)s)")
    add("--max-tokens", type=int, metavar="N")
    add("--temperature", type=float, metavar="T")
    add("--wait", type=float, default=0, metavar="SECONDS", help="for a server that is starting")


def _inputs(grpc: Any, arguments: argparse.Namespace) -> list[Any]:
    import numpy as np

    parameters = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    try:
        arrays = {
            "text_input": np.array([arguments.question.encode(errors="surrogateescape")], object),
            **{
                name: np.array([path.read_bytes() for path in getattr(arguments, name)], object)
                for name in _MEDIA
            },
            "sampling_parameters": np.array([json.dumps(parameters).encode()], object),
            "stream": np.array([True]),
        }
    except OSError as error:
        raise DespinaError(f"cannot read {error.filename}: {error.strerror}") from error
    return [
        grpc.InferInput(name, [len(array)], grpc.np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
        if len(array)
    ]


def _is_decoupled(client: Any, name: str) -> bool:
    config = client.get_model_config(name, client_timeout=_CHECK_SECONDS).config
    return config.model_transaction_policy.decoupled


def _ready_models(grpc: Any, url: str, wait: float, wanted: str | None) -> list[str]:
    """Return the ready models that stream or are named `wanted`. A repository's others are seldom ours."""
    deadline = time.monotonic() + wait
    while True:
        try:
            # A new channel each time: an old one backs off for up to two minutes.
            with grpc.InferenceServerClient(url) as client:
                index = client.get_model_repository_index(client_timeout=_CHECK_SECONDS)
                ready = sorted({model.name for model in index.models if model.state == "READY"})
                return [name for name in ready if name == wanted or _is_decoupled(client, name)]
        except grpc.InferenceServerException as error:
            if time.monotonic() >= deadline:
                raise DespinaError(f"no server answers at {url}; start one with `despina serve`") from error
        time.sleep(0.5)


def run(arguments: argparse.Namespace) -> None:
    """Carry out `despina ask`."""
    try:
        import tritonclient.grpc as grpc
    except (ImportError, RuntimeError) as error:
        raise DespinaError("`despina ask` needs a client: pip install 'tritonclient[grpc]'") from error
    inputs = _inputs(grpc, arguments)
    models = _ready_models(grpc, arguments.url, arguments.wait, arguments.model)
    model = arguments.model or (models[0] if len(models) == 1 else None)
    if model not in models:
        raise DespinaError(f"choose a model with --model; ready: {', '.join(models) or 'none'}")
    events: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
    client = grpc.InferenceServerClient(arguments.url)
    client.start_stream(lambda result, error: events.put((result, error)))
    try:
        client.async_stream_infer(model, inputs)
        _print_output(events)
    except (KeyboardInterrupt, OSError):
        # Not after the end: a cancellation that crosses the last response keeps Triton 2.51 from unloading.
        client.stop_stream(cancel_requests=True)
        raise
    finally:
        client.close()


def _print_output(events: SimpleQueue[tuple[Any, Any]]) -> None:
    has_begun = is_final = False
    while not is_final:
        result, error = events.get()
        if error:
            raise DespinaError(error.message())
        text = result.as_numpy("text_output")[0].decode()
        if text := text if has_begun else text.lstrip():
            has_begun = True
            print(text, end="", flush=True)
        is_final = result.get_response().parameters["triton_final_response"].bool_param
    print()
