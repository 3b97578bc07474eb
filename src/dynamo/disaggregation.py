"""A worker's role in Dynamo's disaggregated mode.

The front end sends a request to a prefill worker, and passes the `disaggregated_params` of its answer on to a
decode worker, as the same request's `prefill_result`.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from despina.dynamo.chunks import Chunk
from despina.dynamo.fields import section_of
from despina.dynamo.flags import Mode
from despina.engine.config.settings import Settings, parse_settings
from despina.engine.executor.supervisor import Supervisor
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.relay import Relay
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.outputs.output import Output
from despina.errors import InvalidRequest, LoadError

_OFFER = "despina_kv_offer"
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def settings_for_mode(values: Mapping[str, Any], mode: Mode) -> Settings:
    """Parse the settings' `values`. A prefill or decode worker gets NixlConnector, if they name none."""
    settings = parse_settings(values)
    if mode == "agg":
        return settings
    kv_role = _KV_ROLES[mode]
    given = settings.connectors.nixl
    if given and given.kv_role in (kv_role, "kv_both"):
        return settings
    if settings.kv_transfer_config:
        raise LoadError(
            f"--disaggregation-mode {mode} needs NixlConnector in `kv_transfer_config`, with the `kv_role` "
            f"{kv_role} or kv_both. Without a `kv_transfer_config`, it has that"
        )
    implied = {"kv_connector": "NixlConnector", "kv_role": kv_role}
    return parse_settings({**values, "kv_transfer_config": implied})


class Role:
    """A decode or aggregated worker's: it answers a request, from a prefill worker's KV if there is any."""

    def prepare(
        self, request: Mapping[str, Any], raw_input: RawInput, params: SamplingParams
    ) -> tuple[RawInput, SamplingParams]:
        """Return what the engine is to be asked for `request`."""
        if not request.get("prefill_result"):
            return raw_input, params
        handoff = section_of(request, "prefill_result.disaggregated_params")
        if _OFFER not in handoff:
            raise InvalidRequest("`prefill_result` is not from a prefill worker of Despina")
        return replace(raw_input, remote_kv=handoff[_OFFER]), params

    def complete(self, request: Mapping[str, Any], output: Output, chunk: Chunk) -> Chunk:
        """Return the `chunk` of `output` as it is to be sent."""
        # The KV that was read has been computed for this request, so the client must not see it as cached.
        details = section_of(request, "prefill_result.prompt_tokens_details")
        if details and "completion_usage" in chunk:
            chunk["completion_usage"]["prompt_tokens_details"] = details
        return chunk

    def is_quiescent(self) -> bool:
        """Return whether no other worker still needs this one, once its own streams have ended."""
        return True


class PrefillRole(Role):
    """Computes a prompt, and offers its KV. Its token is dropped: the decode worker samples them all."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._last_offer_time = 0.0

    def prepare(
        self, request: Mapping[str, Any], raw_input: RawInput, params: SamplingParams
    ) -> tuple[RawInput, SamplingParams]:
        relay = raw_input.relay
        unconstrained = Relay(earlier_output=relay.earlier_output, routing_token_ids=relay.routing_token_ids)
        for_prompt = msgspec.structs.replace(
            params,
            n=1,
            max_tokens=len(relay.earlier_output) + 1,
            min_tokens=0,
            logprobs=None,
            prompt_logprobs=None,
            structured_outputs=None,
        )
        is_probe = bool(request.get("_HEALTH_CHECK"))  # no decode worker follows it
        return replace(raw_input, relay=unconstrained, offers_kv=not is_probe), for_prompt

    def complete(self, request: Mapping[str, Any], output: Output, chunk: Chunk) -> Chunk:
        if output.kv_offer:
            self._last_offer_time = time.monotonic()
        return chunk | {
            "finish_reason": "length",  # after any other, the front end would skip the decode worker
            "disaggregated_params": {_OFFER: output.kv_offer},
        }

    def is_quiescent(self) -> bool:
        if self._supervisor.end_cause or self._supervisor.is_restarting:
            return True  # its offers were lost with the engine
        stats = self._supervisor.stats
        is_recent = stats.taken_time >= self._last_offer_time
        return is_recent and stats.num_ended_offers == stats.num_offers


def role_for(mode: Mode, supervisor: Supervisor) -> Role:
    """Return the role of a worker in this `mode`."""
    return PrefillRole(supervisor) if mode == "prefill" else Role()
