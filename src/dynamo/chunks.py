"""Writes the engine's outputs as Dynamo's `LLMEngineOutput`s. The front end makes the text from them."""

from typing import Any

from despina.dynamo.fields import section_of
from despina.dynamo.migration import link_for
from despina.dynamo.requests import Request, stop_ids_of
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.outputs.output import Output, TokenLogprobs
from despina.engine.tokenization.tokenizer import Tokenizer

Chunk = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def _prompt_position(ranked: TokenLogprobs | None) -> dict[str, Any] | None:
    if ranked is None:
        return None
    entries = {}
    for token_id, entry in ranked.items():
        entries[str(token_id)] = entry._asdict() | {"logprob": max(entry.logprob, _LOWEST_LOGPROB)}
    return entries


class ChunkWriter:
    """Writes the chunks of one request, for all its choices."""

    def __init__(self, request: Request, params: SamplingParams, context: Any, tokenizer: Tokenizer) -> None:
        self.num_unfinished = params.n
        self._stop_ids = stop_ids_of(request)
        self._link = link_for(request, context)
        self._tokenizer = tokenizer
        self._num_top = params.logprobs
        self._names_ids = section_of(request, "output_options").get("return_tokens_as_token_ids")
        self._num_tokens = 0
        self._extra_fields = section_of(request, "extra_args.nvext").get("extra_fields") or ()
        self._engine_data: dict[str, Any] | None = None

    def write(self, output: Output) -> Chunk:
        token_ids = output.token_ids
        chunk: Chunk = {"token_ids": token_ids, "index": output.index}
        is_first = self._num_tokens == 0
        self._num_tokens += len(token_ids)
        if output.finish_reason:
            self.num_unfinished -= 1
            chunk["finish_reason"] = "length" if output.finish_reason == "length" else "stop"
        if output.finish_reason == "stop" and token_ids[-1] not in self._stop_ids:
            token_ids = token_ids[:-1]  # an end token that the front end does not know of, and would print
            chunk["token_ids"] = token_ids
        if output.logprobs:
            chunk |= self._logprobs(token_ids, output.logprobs)
        if output.prompt_logprobs:
            self._engine_data = {"prompt_logprobs": list(map(_prompt_position, output.prompt_logprobs))}
            chunk["engine_data"] = self._engine_data
        # For a chat the front end keeps them from any chunk, but for a completion only from a last one.
        if output.finish_reason and output.index == 0 and "prompt_logprobs" in self._extra_fields:
            chunk["engine_data"] = self._engine_data
        # The front end reads no further than a stop string, so the first chunk has the usage too.
        if is_first or output.finish_reason:
            chunk["completion_usage"] = self._usage(output)
            chunk["worker_trace_link"] = self._link
        return chunk

    def _usage(self, output: Output) -> dict[str, Any]:
        return {
            "prompt_tokens": output.num_input_tokens,
            "completion_tokens": self._num_tokens,
            "total_tokens": output.num_input_tokens + self._num_tokens,
            "prompt_tokens_details": {"cached_tokens": output.num_cached_tokens},
        }

    def _logprobs(self, token_ids: list[int], positions: list[TokenLogprobs]) -> Chunk:
        pairs = list(zip(token_ids, positions, strict=False))
        chosen = [max(ranked[token_id].logprob, _LOWEST_LOGPROB) for token_id, ranked in pairs]
        return {"log_probs": chosen, "top_logprobs": [self._likeliest(ranked) for _, ranked in pairs]}

    def _likeliest(self, ranked: TokenLogprobs) -> list[dict[str, Any]]:
        entries = []
        for token_id, entry in sorted(ranked.items(), key=lambda item: item[1].rank)[: self._num_top]:
            entries.append(
                {
                    "rank": entry.rank,
                    "token_id": token_id,
                    "token": f"token_id:{token_id}" if self._names_ids else entry.decoded_token,
                    "logprob": max(entry.logprob, _LOWEST_LOGPROB),
                    "bytes": list(self._tokenizer.token_bytes(token_id)),
                }
            )
        return entries
