"""Reads the flags of Dynamo's runtime, and their `DYN_` variables, with Dynamo's own parser."""

import argparse
from typing import Any, Literal, NamedTuple

from dynamo.common.configuration.groups.runtime_args import DynamoRuntimeArgGroup, DynamoRuntimeConfig
from dynamo.common.utils.runtime import parse_endpoint

from despina.errors import LoadError

Mode = Literal["agg", "prefill", "decode"]

# Dynamo has these for its other engines. Each is refused unless it has the value that turns it off.
_UNMET_FLAGS: dict[str, Any] = {
    "connector": [],
    "dump_config_to": None,
    "engine_request_limit": None,
    "fpm_trace": False,
    "media_output_fs_url": "file:///tmp/dynamo_media",
    "media_output_http_url": None,
    "multimodal_embedding_cache_capacity_gb": 0,
    "multimodal_embedding_cache_publisher": False,
    "output_modalities": ["text"],
}


class Options(NamedTuple):
    """How a worker takes part in the fleet."""

    runtime: DynamoRuntimeConfig
    mode: Mode
    namespace: str
    component: str
    endpoint: str
    shutdown_seconds: float

    @property
    def has_local_indexer(self) -> bool:
        """Whether a new router can ask the worker for its blocks. Decode workers are not chosen by theirs."""
        return self.runtime.enable_local_indexer and self.mode != "decode"

    def path_of(self, endpoint: str) -> str:
        return f"{self.namespace}.{self.component}.{endpoint}"


def read_options(words: list[str], mode: Mode, shutdown_seconds: float) -> Options:
    """Return the options, of which `words` give the runtime's."""
    parser = argparse.ArgumentParser(prog="despina dynamo", usage=argparse.SUPPRESS, allow_abbrev=False)
    DynamoRuntimeArgGroup().add_arguments(parser)
    runtime = DynamoRuntimeConfig.from_cli_args(parser.parse_args(words))
    for name, off_value in _UNMET_FLAGS.items():
        if getattr(runtime, name) != off_value:
            raise LoadError(f"Dynamo's --{name.replace('_', '-')} is not supported by this worker")
    try:
        runtime.validate()
        component = "prefill" if mode == "prefill" else "backend"
        path = runtime.endpoint or f"{runtime.namespace}.{component}.generate"
        namespace, component, endpoint = parse_endpoint(path)
    except (ImportError, ValueError) as error:
        raise LoadError(f"Dynamo's flags: {error}") from error
    return Options(runtime, mode, namespace, component, endpoint, shutdown_seconds)
