"""Writes the engine's outputs as Dynamo's `LLMEngineOutput`s. The front end makes the text from them."""

from collections.abc import Mapping
from typing import Any

from despina.dynamo.fields import section_of
from despina.dynamo.requests import stop_ids_of
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.outputs.output import Output, TokenLogprobs
from despina.engine.tokenization.tokenizer import Tokenizer

Chunk = dict[str, Any]


class ChunkWriter:
    """Writes the chunks of one request, for all its choices."""

    def __init__(self, request: Mapping[str, Any], params: SamplingParams, tokenizer: Tokenizer) -> None:
        self.num_unfinished = params.n
        self._stop_ids = stop_ids_of(request)
        self._num_tokens = 0

    def write(self, output: Output) -> Chunk:
        chunk: Chunk = {"token_ids": output.token_ids, "index": output.index}
        is_first = self._num_tokens == 0
        self._num_tokens += len(output.token_ids)
        if output.finish_reason:
            self.num_unfinished -= 1
            chunk["finish_reason"] = "length" if output.finish_reason == "length" else "stop"
        # The front end reads no further than a stop string, so the first chunk has the usage too.
        if is_first or output.finish_reason:
            chunk["completion_usage"] = self._usage(output)
        return chunk

    def _usage(self, output: Output) -> dict[str, Any]:
        return {
            "prompt_tokens": output.num_input_tokens,
            "completion_tokens": self._num_tokens,
            "total_tokens": output.num_input_tokens + self._num_tokens,
            "prompt_tokens_details": {"cached_tokens": output.num_cached_tokens},
        }
