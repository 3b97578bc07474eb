"""NixlConnector's `kv_connector_extra_config`. All but `kv_read_timeout` have vLLM's names."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.engine.config.parsing import field_types, parse_fields
from despina.errors import LoadError

_SOURCE = "settings: `kv_transfer_config`: NixlConnector"
_Seconds = Annotated[float, Meta(gt=0, le=1e6)]


class NixlOptions(msgspec.Struct, frozen=True, kw_only=True):
    """docs/disaggregation.md describes each."""

    backends: tuple[Literal["UCX", "LIBFABRIC"]] = ("UCX",)
    kv_lease_duration: _Seconds = 30.0
    kv_read_timeout: _Seconds = 10.0
    engine_ttl: _Seconds = 3600.0
    enforce_handshake_compat: bool = True
    bidirectional_kv_xfer: bool = False


def parse_nixl_options(values: Mapping[str, Any]) -> NixlOptions:
    """Check `values`, and refuse those that cannot be honoured."""
    options = NixlOptions(**parse_fields(values, field_types(NixlOptions), _SOURCE, LoadError))
    if not options.enforce_handshake_compat:
        raise LoadError(f"{_SOURCE}: another model's KV is never read; remove `enforce_handshake_compat`")
    if options.bidirectional_kv_xfer:
        raise LoadError(f"{_SOURCE}: KV goes only from prefill to decode; remove `bidirectional_kv_xfer`")
    return options
