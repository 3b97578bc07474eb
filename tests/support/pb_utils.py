"""A stand-in for `triton_python_backend_utils`, to drive one decoupled model where there is no server.

It has what generation needs, and no metrics or BLS. Names that Triton lacks are the server's side.
"""

import copy
import json
import threading
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
_NUMPY_TYPES = {"TYPE_STRING": np.object_, "TYPE_BOOL": np.bool_, "TYPE_INT32": np.int32}

model_dir = ""


class TritonModelException(Exception):
    pass


class TritonError:
    INTERNAL, INVALID_ARG, UNAVAILABLE, CANCELLED = range(4)

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        self._message, self._code = message, code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


class Logger:
    lines: ClassVar[list[tuple[str, str]]] = []

    @classmethod
    def _log(cls, level: str, text: str) -> None:
        cls.lines.append((level, text))
        print(f"{level}: {text}", flush=True)

    @classmethod
    def log_info(cls, text: str) -> None:
        cls._log("info", text)

    @classmethod
    def log_warn(cls, text: str) -> None:
        cls._log("warn", text)

    @classmethod
    def log_error(cls, text: str) -> None:
        cls._log("error", text)


class Tensor:
    def __init__(self, name: str, array: np.ndarray) -> None:
        self._name, self._array = name, array

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> np.ndarray:
        return self._array


class InferenceResponse:
    def __init__(self, output_tensors: list[Tensor], error: TritonError | None = None) -> None:
        self._arrays, self._error = {tensor.name(): tensor.as_numpy() for tensor in output_tensors}, error

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def first_of(self, output: str) -> Any:
        return self._arrays[output][0]


class ResponseSender:
    """Keeps all that it is sent, even after FINAL, so that a check can see it."""

    def __init__(self) -> None:
        self.sent: list[tuple[InferenceResponse, int]] = []
        self.finished = threading.Event()

    def send(self, response: InferenceResponse, flags: int = 0) -> None:
        self.sent.append((response, flags))
        if flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL:
            self.finished.set()

    def is_cancelled(self) -> bool:
        return False


@dataclass
class InferenceRequest:
    tensors: dict[str, Tensor]
    output_names: list[str]
    sender: ResponseSender = field(default_factory=ResponseSender)

    def get_response_sender(self) -> ResponseSender:
        return self.sender

    def requested_output_names(self) -> list[str]:
        return self.output_names

    def request_id(self):
        return ""

    def parameters(self) -> str:
        return "{}"


class ModelConfig:
    """A config.pbtxt with only an instance group of this `kind`, as `auto_complete_config` gets it."""

    def __init__(self, kind: str) -> None:
        group = {"kind": f"KIND_{kind}", "count": 1, "gpus": [0] if kind == "GPU" else []}
        self._kind = kind
        self._config = {"max_batch_size": 0, "input": [], "output": [], "instance_group": [group]}

    def as_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._config)

    def add_input(self, tensor: dict[str, Any]) -> None:
        self._config["input"].append(tensor)

    def add_output(self, tensor: dict[str, Any]) -> None:
        self._config["output"].append(tensor)

    def set_max_batch_size(self, size: int) -> None:
        self._config["max_batch_size"] = size

    def set_model_transaction_policy(self, policy: dict[str, bool]) -> None:
        self._config["model_transaction_policy"] = policy

    def initialize_args(self) -> dict[str, str]:
        return {
            "model_name": "model",
            "model_version": "1",
            "model_config": json.dumps(self._config),
            "model_instance_kind": self._kind,
            "model_instance_device_id": "0",
        }

    def request(self, **inputs: list[Any]) -> InferenceRequest:
        """Make a request for all outputs. As in Triton, each of its `inputs` must be in the config."""
        types = {tensor["name"]: _NUMPY_TYPES[tensor["data_type"]] for tensor in self._config["input"]}
        if unknown := inputs.keys() - types.keys():
            raise TritonModelException(f"the config has no input {', '.join(sorted(unknown))}")
        tensors = {name: Tensor(name, np.array(values, types[name])) for name, values in inputs.items()}
        return InferenceRequest(tensors, [tensor["name"] for tensor in self._config["output"]])


def get_model_dir() -> str:
    return model_dir


def get_input_tensor_by_name(request: InferenceRequest, name: str) -> Tensor | None:
    return request.tensors.get(name)


def using_decoupled_model_transaction_policy(config: dict[str, Any]) -> bool:
    return config.get("model_transaction_policy", {}).get("decoupled", False)
