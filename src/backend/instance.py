"""The configuration of one model instance, from Triton's arguments and the model's folder."""

import json
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from despina.engine.config.settings import parse_settings, read_model_json, read_multi_lora_json
from despina.errors import LoadError


def _check_config(config: dict[str, Any]) -> None:
    if not pb_utils.using_decoupled_model_transaction_policy(config):
        raise LoadError("the model streams its responses: set `model_transaction_policy { decoupled: true }`")
    if config["max_batch_size"]:
        raise LoadError("the engine forms its own batches: set `max_batch_size: 0`")


def _device_name(instance_kind: str, gpu: int) -> str:
    if instance_kind == "GPU":
        return f"cuda:{gpu}"
    if instance_kind == "CPU":
        return "cpu"
    return "auto"


class Instance:
    """An instance's name, settings, adapters and device. A config that cannot serve raises LoadError."""

    def __init__(self, args: dict[str, str]) -> None:
        self.name = args["model_name"]
        self.version = args["model_version"]
        self._config = json.loads(args["model_config"])
        _check_config(self._config)

        folder = Path(pb_utils.get_model_dir())
        self.settings = parse_settings(read_model_json(folder / "model.json"))
        if self.settings.connectors.nixl:
            raise LoadError(
                "`kv_transfer_config`: NixlConnector moves KV only between the workers of `despina dynamo`"
            )
        listing = folder / "multi_lora.json"
        starts_with_none = self.settings.runtime_lora_dir and not listing.exists()
        self.adapters = {}
        if self.settings.enable_lora and not starts_with_none:
            self.adapters = read_multi_lora_json(listing)

        kind = args["model_instance_kind"]
        gpu = int(args["model_instance_device_id"])
        if kind == "GPU" and self.settings.tensor_parallel_size > 1:
            raise LoadError(
                f"KIND_GPU gives an instance one GPU, but `tensor_parallel_size` is "
                f"{self.settings.tensor_parallel_size}: set `instance_group [{{ kind: KIND_MODEL }}]`"
            )
        self.device = _device_name(kind, gpu)

        self.num_instances = 0  # of the model
        self.num_on_device = 0  # those that share this one's device, and so its memory
        for group in self._config["instance_group"]:
            self.num_instances += group["count"] * max(1, len(group["gpus"]))
            is_same_kind = group["kind"] == f"KIND_{kind}"
            if is_same_kind and (kind != "GPU" or gpu in group["gpus"]):
                self.num_on_device += group["count"]

    def is_on(self, parameter: str) -> bool:
        """Return whether `parameter` is "true" in config.pbtxt's `parameters`."""
        parameters = self._config.get("parameters", {})
        value = parameters.get(parameter, {}).get("string_value", "")
        return value.lower() == "true"
