"""Turns a question into the requests that the step loop runs."""

from despina.engine.core.request import Prompt, Request, Sampling
from despina.engine.media_prompt import MediaPromptBuilder
from despina.engine.messages import Ready
from despina.engine.models.family import Family
from despina.engine.models.media_family import AudioFamily, MediaFamily
from despina.engine.prompt import Part, PromptBuilder
from despina.engine.sampling_params import GenerationDefaults, SamplingParams
from despina.engine.settings import Settings
from despina.engine.transcription import TranscriptionPromptBuilder
from despina.errors import InvalidRequest

_RAW_PROMPT_MAX_TOKENS = 16  # vLLM's default


def prompt_builder(family: Family, settings: Settings) -> PromptBuilder:
    if isinstance(family, AudioFamily) and family.transcribes:
        return TranscriptionPromptBuilder(family, settings)
    return (
        MediaPromptBuilder(family, settings)
        if isinstance(family, MediaFamily)
        else PromptBuilder(family, settings)
    )


class RequestMaker:
    def __init__(self, family: Family, settings: Settings) -> None:
        self.prompts = prompt_builder(family, settings)
        self.defaults = GenerationDefaults(family, settings, self.prompts.tokenizer.eos_id)
        self._vocab_size = family.decoder_spec().vocab_size

    def request(
        self, request_id: int, part: Part, params: SamplingParams, spare_seed: int, loop: Ready
    ) -> Request:
        if (largest := max(params.stop_token_ids, default=0)) >= self._vocab_size:
            raise InvalidRequest(
                f"`stop_token_ids` holds {largest}, outside the vocabulary of {self._vocab_size}"
            )
        self.prompts.check(part.prompt, loop.context_length)
        room = _room_after(part.prompt, loop)
        if part.is_probe:
            return Request(request_id, part.prompt, 1, Sampling(), filters=part.filters)
        max_tokens = (
            params.max_tokens
            or self.defaults.max_tokens
            or (_RAW_PROMPT_MAX_TOKENS if part.as_sent else room)
        )
        stop_ids = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos else self.defaults.end_token_ids
        )
        sampling = self.defaults.sampling(params, spare_seed)
        return Request(
            request_id,
            part.prompt,
            min(max_tokens, room),
            sampling,
            stop_ids,
            params.repetition_limit,
            part.filters,
        )


def _room_after(prompt: Prompt, loop: Ready) -> int:
    num_cross_blocks = loop.limits.num_cross_blocks(prompt)
    room = min(loop.context_length, loop.limits.max_tokens_with(num_cross_blocks)) - len(prompt.token_ids)
    if room < 1:
        raise InvalidRequest(
            f"the request can never fit the KV pool of {loop.limits.num_blocks} blocks: "
            f"its media need {num_cross_blocks}, and it has {len(prompt.token_ids)} tokens besides"
        )
    return room
