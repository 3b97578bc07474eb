"""One model instance: joins Triton's requests to the engine, and the engine's answers to the sender."""

import gc
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton_python_backend_utils as pb_utils

from despina.backend.gates import closed_gates
from despina.backend.requests import read_request
from despina.backend.sender import Reply, Sender
from despina.engine.front import Front
from despina.engine.settings import parse_settings, read_model_json
from despina.errors import InvalidRequest, LoadError


def _device(args: dict[str, str]) -> str:
    kind = args["model_instance_kind"]
    return f"cuda:{args['model_instance_device_id']}" if kind == "GPU" else "cpu" if kind == "CPU" else "auto"


def _check_config(config: dict[str, Any]) -> None:
    if not pb_utils.using_decoupled_model_transaction_policy(config):
        raise LoadError("the model streams its answers: set `model_transaction_policy { decoupled: true }`")
    if config["max_batch_size"]:
        raise LoadError("the engine forms its own batches: set `max_batch_size: 0`")


class Service:
    def __init__(self, args: dict[str, str]) -> None:
        _check_config(json.loads(args["model_config"]))
        settings = parse_settings(read_model_json(Path(pb_utils.get_model_dir()) / "model.json"))
        torch.set_num_threads(1)  # for the media processors here; the cores are the step loop's
        self._closed_gates = closed_gates()
        self._front = Front(settings, _device(args), own_process=True)
        self._sender = Sender()
        gc.freeze()  # a full collection over all that torch imports would stall the streams

    @property
    def is_healthy(self) -> bool:
        return self._front.is_healthy

    def accept(self, request: Any) -> None:
        """Never raises: an exception out of `execute` would fail the other requests of that call."""
        reply = Reply(request.get_response_sender())
        try:
            question, params, reply.format = read_request(request, self._front._maker.prompts.settings)
            # A config.pbtxt may declare an input that auto-complete left out.
            for name, items in question.media.items():
                if items and name in self._closed_gates:
                    raise InvalidRequest(self._closed_gates[name])
            request_id = self._front.submit(question, params, partial(self._sender.put, reply))
        except Exception as error:
            self._sender.put(reply, error)
        else:
            reply.stop_work = partial(self._front.cancel, request_id)
            self._sender.put(reply)

    def close(self) -> None:
        self._front.close()
        self._sender.close()
